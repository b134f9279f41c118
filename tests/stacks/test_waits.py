"""What a blocked thread waits on, told from its system call."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("reads /proc", allow_module_level=True)

from instrument._kernel import system_calls
from instrument._remote.states import State
from instrument._remote.waits import Waits
from tests.missing import missing

BLOCKED = str(Path(__file__).with_name("blocked.py"))


@contextlib.contextmanager
def started(folder, *command):
    """The process, and the line of JSON that it printed."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"API_TOKEN": "hunter2hunter2"}}
    with subprocess.Popen(command, cwd=folder, **options) as process:
        yield process, json.loads(process.stdout.readline())


@pytest.fixture(scope="module")
def blocked(tmp_path_factory):
    with started(tmp_path_factory.mktemp("blocked"), sys.executable, "-S", BLOCKED) as (process, expected):
        yield process.pid, expected


def waits_of(pid, **options):
    def read_memory(address, size):
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    return Waits(pid, read_memory, **options)


def call_of(pid, thread):
    return Path(f"/proc/{pid}/task/{thread}/syscall").read_bytes()


def assert_comes_to(expected, find):
    """The threads take a moment to block, and a search may take several turns."""
    deadline = time.monotonic() + 60
    while (found := {name: find(name) for name in expected}) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def assert_causes(waits, expected, call):
    def find(name):
        thread = expected[name][0]
        state, waits_on, waits_for, _ = waits.cause(thread, call(thread))
        return [thread, state, waits_on, list(waits_for)]

    assert_comes_to(expected, find)


def test_each_kind_of_wait_has_its_state_its_name_and_the_process_at_the_other_end(blocked):
    pid, expected = blocked
    assert len(expected) >= 26
    assert_causes(waits_of(pid), expected, lambda thread: call_of(pid, thread))


def test_the_same_waits_are_told_from_the_numbers_of_aarch64(blocked):
    pid, expected = blocked
    numbers = {name: number for number, name in system_calls.NAMES["aarch64"].items()}
    newer = {"poll": "ppoll", "select": "pselect6", "epoll_wait": "epoll_pwait", "pause": "rt_sigsuspend"}

    def translated(thread):
        text = call_of(pid, thread)
        call = system_calls.parse(text)
        return b"%d %s" % (numbers[newer.get(call.name, call.name)], text.partition(b" ")[2]) if call else text

    # For this one the call is read a second time, as it really is.
    expected = {name: each for name, each in expected.items() if name != "opening a named pipe"}
    assert_causes(waits_of(pid, machine="aarch64"), expected, translated)


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_of_calls_are_those_of_the_kernels_headers(machine, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip(f"needs {path}")
    defined = {
        name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())
    }
    ours = {name: number for number, name in system_calls.NAMES[machine].items() if name in defined}
    assert len(ours) > 55 and ours.items() <= defined.items()


def test_without_the_call_the_kernels_function_gives_the_state(blocked):
    pid, expected = blocked
    assert_causes(waits_of(pid), {"sleep": expected["sleep"]}, lambda thread: call_of(pid, thread))
    if Path(f"/proc/{pid}/task/{expected['sleep'][0]}/wchan").read_text() == "0":
        pytest.skip("the kernel has no symbols")
    names = ["an event", "flock", "fcntl", "wait", "a full pipe", "a Unix socket", "accept", "a terminal"]
    if sys.version_info >= (3, 11):
        names.append("sleep")  # Before, it is a `select`, which only its arguments tell from any other.
    waits = waits_of(pid)
    assert_comes_to({name: expected[name][1] for name in names}, lambda name: waits.cause(expected[name][0], b"").state)


def test_arguments_that_changed_under_us_give_some_state_and_never_an_error(blocked):
    pid, expected = blocked
    chance, waits, states = random.Random(26), waits_of(pid), set()
    addresses = [
        int(call_of(pid, thread).split()[-1].replace(b"running", b"0"), 16) for thread, *_ in expected.values()
    ]
    values = [*range(60), *addresses, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    for _ in range(1500):
        number = chance.choice([-1, 999, *system_calls.NAMES["x86_64"]])
        text = " ".join([str(number), *(hex(chance.choice(values)) for _ in range(chance.choice((2, 8, 8, 8))))])
        states.add(waits.cause(pid, text.encode(), chance.random() < 0.2).state)
    assert states == {State.LOCK, State.CHILD, State.PIPE, State.SOCKET, State.DISK, State.SLEEP, State.OTHER}


SYNCING = """
import os, threading
def sync():
    with open("checkpoint.pt", "wb", buffering=0) as file:
        print(threading.get_native_id(), flush=True)
        while True:
            file.seek(0)
            file.write(bytes(1 << 20))
            os.fsync(file.fileno())
threading.Thread(target=sync, daemon=True).start()
os.read(0, 1)
"""


def test_a_wait_for_the_disk_names_the_file(tmp_path):
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip() in ("tmpfs", "ramfs"):
        pytest.skip("the temporary folder is in memory")
    with started(tmp_path, sys.executable, "-S", "-c", SYNCING) as (process, thread):
        waits = waits_of(process.pid)
        expected = {"fsync": ("disk", str(tmp_path / "checkpoint.pt"), (), "write")}
        assert_comes_to(expected, lambda _: waits.cause(thread, call_of(process.pid, thread)))
        page_fault = b"-1 0x7ffc00000000 0x7f0000000000\n"
        assert waits.cause(thread, page_fault) == ("disk", None, (), None)


IN_NAMESPACES = f"""
import fcntl, json, os, socket, struct, sys
sys.path.insert(0, {os.path.dirname(BLOCKED)!r})
import blocked

with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, with IFF_UP
ours, address, _ = blocked.connected(blocked.listener(), "127.0.0.1")
blocked.case("recv", lambda: ours.recv(1), "socket")
blocked.case("wait", blocked.child(["tail", "-f", "/dev/null"]).wait, "child")
print(json.dumps(address), flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.component
def test_a_process_in_other_namespaces_has_its_peer_and_its_child_named_by_our_pids(tmp_path):
    unshare = "unshare", "--user", "--map-root-user", "--net", "--pid", "--fork"
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        missing("needs user namespaces")

    def children(pid):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    with started(tmp_path, *unshare, sys.executable, "-S", "-c", IN_NAMESPACES) as (process, address):
        (pid,) = children(process.pid)
        sleep, tail = children(pid)
        _, receiving, waiting = map(int, os.listdir(f"/proc/{pid}/task"))
        expected = {"recv": [receiving, "socket", address, [sleep]], "wait": [waiting, "child", "tail", [tail]]}
        assert_causes(waits_of(pid), expected, lambda thread: call_of(pid, thread))
