import functools

import pytest

from instrument.gpu import dcgm
from tests.gpu.dcgm import standin


@pytest.fixture(scope="session")
def build_libdcgm(tmp_path_factory):
    return functools.cache(functools.partial(standin.build, tmp_path_factory.mktemp("libdcgm")))


@pytest.fixture
def release():
    """DCGM 4.6. A test that parametrizes `release` gets those instead."""
    return 406


@pytest.fixture
def libdcgm(build_libdcgm, release, tmp_path, monkeypatch):
    library = standin.StandIn(build_libdcgm(release), tmp_path / "dcgm")
    for name, value in library.environ.items():
        monkeypatch.setenv(name, value)
    return library


@pytest.fixture
def engine(libdcgm):
    with dcgm.connect("stand-in", retry_for=0) as engine:
        yield engine
    # Whatever the test made and left open, closing the engine has freed.
    assert set(libdcgm.calls("dcgmDisconnect")) == {"dcgmDisconnect left=0"}
