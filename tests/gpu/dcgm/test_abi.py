"""Our ctypes declarations, the stand-in and DCGM's headers all agree with one table."""

import platform
import sys

import pytest

from tests.gpu.dcgm import abi, standin

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"),
    reason="DCGM is for 64-bit Linux",
)


def test_our_declarations_are_those_recorded_from_dcgms_headers():
    assert abi.ours() == abi.table()[0]


def test_the_stand_in_has_dcgms_signatures(tmp_path):
    standin.need_compiler()
    standin.write_layout(tmp_path)
    source = "#define RELEASE 406\n" + standin.SOURCE.read_text()
    functions = {name: figure for name, figure in abi.table()[0].items() if "signature" in figure}
    assert abi.measure(source, tmp_path, functions) == functions
