import os
import shutil

import pytest

from instrument._export import manual
from tests.jobs import Job

SPANS = 41


@pytest.fixture(scope="session")
def _recorded(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("recorded")) as job:
        job.record(
            f"""
            with monitored("task"):
                for index in range({SPANS - 1}):
                    with profile("step", {{"index": index}}):
                        pass
            """
        )
    return job.runs()[0]


@pytest.fixture
def recorded(_recorded, tmp_path):
    """The folder of a finished run of `SPANS` spans, none of them exported."""
    return shutil.copytree(_recorded, tmp_path / ".instrument" / _recorded.name)


@pytest.fixture
def setenv(monkeypatch):
    def replace(variables):
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return replace


@pytest.fixture
def export(recorded, setenv):
    """What `instrument export` does, without the cost of an interpreter."""

    def run(variables, everything=False):
        setenv(variables)
        return manual.export(str(recorded), everything=everything, console=show, progress=lambda *counts: None)

    return run


def show(text):
    print(text, end="")
    return True


def warnings(done):
    """The lines that a program or a command printed on stderr."""
    return done.stderr.splitlines()


def once_each(spans):
    return len({span.span_id for span in spans}) == len(spans)
