"""Fixtures for `nvml_standin`. A conftest that wants them imports all three."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.components.location import need, need_program
from tests.gpu import nvml_standin
from tests.missing import missing


@pytest.fixture(scope="session")
def nvml_libraries(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in NVML is built for Linux only")
    need_program("cc")
    return nvml_standin.build(tmp_path_factory.mktemp("nvml"), need("nvml/include/nvml.h"))


@pytest.fixture
def machine(nvml_libraries, tmp_path):
    """A machine with a driver and no GPU yet."""
    return nvml_standin.Machine(tmp_path / "machine", nvml_libraries)


@pytest.fixture(scope="session")
def containers():
    """For a test that runs a program with `container=True`."""
    command = ["unshare", "-rpf", "--mount-proc", "true"]
    if not shutil.which("unshare") or subprocess.run(command, stderr=subprocess.DEVNULL).returncode:
        missing("a pid namespace cannot be made here with: " + " ".join(command))


def on_the_host():
    """False if the tests themselves run in a container, where no pid can be trusted."""
    return sys.platform == "linux" and os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
