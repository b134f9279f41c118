import os
import signal

import pytest

from tests.components.guest import boot
from tests.jobs import Job
from tests.receiver import Receiver

# A developer's own settings must not reach the tests, and the tests must not reach a developer's backend.
for name in list(os.environ):
    if name.startswith(("OTEL_", "INSTRUMENT_", "SLURM_", "TRACEPARENT")) and name != "INSTRUMENT_TEST_COMPONENTS":
        del os.environ[name]
os.environ["_INSTRUMENT_STRICT"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of interpreters start here.
os.environ["NO_PROXY"] = "127.0.0.1,localhost"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a guest, or a module's cluster or recording, go to one process, so that it is set up once."""
    for item in items:
        if "guest" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("guest"))
        elif any(found[-1].scope == "module" for found in item._fixtureinfo.name2fixturedefs.values()):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


@pytest.fixture
def job(tmp_path):
    """Runs programs in a folder of their own, and fails the test if a process of ours outlives them."""
    with Job(tmp_path) as runner:
        yield runner


@pytest.fixture(scope="session")
def guest():
    """A Linux guest with cgroup v2."""
    with boot() as machine:
        yield machine


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def _default_signals():
    """Under `nohup` or `&` these are ignored, and programs would inherit that. They do not inherit a handler."""
    ignored = [n for n in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *arguments: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
