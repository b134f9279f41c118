"""Only root may read the I/O of a zombie, or of a program that is setuid. CI also runs these as another user."""

import os

import pytest

from tests.accuracy.measuring import measure, mebibytes
from tests.jobs import MiB

WRITER = """
def writer(first=""):
    '''A child that has written 20 MiB, and that nobody has waited for.'''
    code = f"{first}\\nopen('/dev/null', 'wb').write(bytes(20 << 20)); print(flush=True)\\nif {bool(first)}: input()"
    child = subprocess.Popen([sys.executable, "-IS", "-c", code], stdin=-1, stdout=-1)
    child.stdout.readline()
    if not first:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    wait_for(lambda: open(f"/proc/{child.pid}/stat").read().split()[2] in "SZ")  # One that runs may be writing.
    return child
"""
# As a setuid program is.
UNDUMPABLE = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"


@pytest.mark.parametrize("first", ["", UNDUMPABLE], ids=["zombie", "setuid"])
@pytest.mark.parametrize("beside", [False, True], ids=["alone", "overlapped"])
def test_a_childs_io_is_its_own_tasks_or_unknown(job, first, beside):
    code = f"""
def steps():
    with task("starts"):
        child = writer({first!r})
    with task("between"):
        move(0, MiB)
    with task("reaps"):
        child.communicate(b"\\n")
with task("all"):
    stepping = instrument.bind(steps)
    with task("beside"):
        together(stepping) if {beside} else steps()
"""
    used, _ = measure(job, WRITER + code)
    written = {name: usage.write_bytes for name, usage in used.items() if name != "beside"}
    expected = {"starts": mebibytes(20), "between": MiB, "reaps": mebibytes(0), "all": mebibytes(21)}
    unknown = {name for name in ("starts", "reaps", *["all"] * beside) if os.geteuid() and written[name] is None}
    assert written == expected | dict.fromkeys(unknown)
