"""Time at a debugger's prompt does not count against `max_time`."""

import json
import socket
import sys
import time

import pytest

from tests.limits.test_tasks import program
from tests.missing import need_module

pytestmark = pytest.mark.slow

# Past the limit, and then also past the time at which a task that has not stopped is killed.
PAUSES = pytest.mark.parametrize("pause", [1.5, pytest.param(7, marks=pytest.mark.soak)])


def type_after_a_pause(process, pause):
    """Wait for pdb's prompt, leave it open, and then ask for a sum and go on."""
    seen = ""
    while not seen.endswith("(Pdb) "):
        seen += (letter := process.stdout.read(1))
        assert letter, seen + process.stderr.read()
    time.sleep(pause)
    return process.communicate("p 6 * 7\ncontinue\n", timeout=60)


@PAUSES
def test_debugging_goes_on_and_the_limit_holds_again_afterwards(job, pause):
    code = """
        import pdb
        @monitored(max_time=0.7)
        def task():
            breakpoint()
            print("went on")
            spin(20)
        stopped(task)
    """
    process = job.start(program(code))
    output, errors = type_after_a_pause(process, pause)
    assert (process.returncode, errors) == (0, "") and "42" in output and "went on" in output


def test_so_does_pytests_prompt_after_a_failure(job):
    job.script("def test_fails():\n    assert False", "test_it.py", prelude=False)
    conftest = """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol():
            with monitored(max_time=2):
                return (yield)
    """
    job.script(conftest, "conftest.py")
    process = job.spawn([sys.executable, "-m", "pytest", "--pdb", "-q"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    output, _ = type_after_a_pause(process, 2.5)
    assert process.returncode == 1 and "42" in output and "LimitExceeded" not in output, output


class Editor:
    """As much of the Debug Adapter Protocol as it takes to attach and to go on from a breakpoint."""

    def __init__(self, connection):
        self._file, self._sent = connection.makefile("rwb"), 0

    def send(self, command, **arguments):
        self._sent += 1
        body = json.dumps({"seq": self._sent, "type": "request", "command": command, "arguments": arguments}).encode()
        self._file.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._file.flush()

    def wait_for(self, event):
        while True:
            size = int(self._file.readline().split()[1])
            self._file.readline()
            message = json.loads(self._file.read(size))
            if message.get("event") == event:
                return message.get("body")


@pytest.mark.component
@pytest.mark.soak
def test_so_does_an_editors_breakpoint(job):
    need_module("debugpy")
    code = """
        import debugpy
        print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
        stopped(monitored(max_time=0.1)(spin))  # Nobody is debugging yet.
        print("stopped", flush=True)
        debugpy.wait_for_client()
        with monitored(max_time=0.5):
            debugpy.breakpoint()
            print("went on")
    """
    process = job.start(program(code), {"PYDEVD_DISABLE_FILE_VALIDATION": "1"})
    port = int(process.stdout.readline())
    assert process.stdout.readline() == "stopped\n"
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        editor = Editor(connection)
        editor.send("initialize", adapterID="test")
        editor.send("attach", justMyCode=True)
        editor.wait_for("initialized")
        editor.send("configurationDone")
        thread = editor.wait_for("stopped")["threadId"]
        time.sleep(7)
        editor.send("continue", threadId=thread)
        assert process.stdout.readline() == "went on\n"
    assert process.wait(60) == 0
