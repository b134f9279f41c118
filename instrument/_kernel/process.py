"""One process, seen from outside."""

import sys
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from instrument._kernel.files import HAS_PROC, field, kibibytes, raise_unless_the_kernels, read
from instrument._real import os, time

PAGE = os.sysconf("SC_PAGE_SIZE") if sys.platform != "win32" else 4096
_TICK = 1 / os.sysconf("SC_CLK_TCK") if sys.platform != "win32" else 0.01
_FORKED_WITHOUT_EXEC = 0x40
_STATES = {b"R": "running", b"S": "sleeping", b"D": "disk-sleep", b"T": "stopped", b"t": "stopped", b"I": "idle"}

Io = tuple[int, int, int, int]
"""Bytes through read calls, through write calls, from storage and to storage."""
NO_IO: Io = (0, 0, 0, 0)


def plus(a: Io, b: Io) -> Io:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


def minus(a: Io, b: Sequence[int]) -> Io:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]


class Stat(NamedTuple):
    pid: int
    start: int
    """In clock ticks after boot. Pids are reused, so a process is its pid and its start."""
    parent: int
    status: str
    user: float
    system: float
    reaped_user: float
    reaped_system: float
    threads: int
    resident: int
    virtual: int
    faults: int
    nice: int
    current_cpu: int | None = None
    reaped_faults: int = 0
    forked: bool = True
    """It has not called `exec`, or may not have, and so may share pages with its parent."""
    image: int = 0
    """Where its stack begins, which each `exec` chooses anew. 0 for a zombie, and for another user's process."""


class ProcessStatus(NamedTuple):
    peak: int | None = None
    voluntary_switches: int | None = None
    involuntary_switches: int | None = None


def stat(pid: int) -> Stat | None:
    """The process's state, or None when it is gone."""
    if not HAS_PROC:
        from instrument._kernel import portable

        return portable.stat(pid, Stat)
    return parse_stat(pid, read(f"/proc/{pid}/stat"))


def parse_stat(pid: int, text: bytes | None) -> Stat | None:
    if not text:
        return None
    # The name may hold spaces and brackets, so count from its end.
    at = text[text.rfind(b")") + 2 :].split(None, 37)
    threads = int(at[17])
    # A leader that has exited shows as a zombie while its other threads run on.
    status = _STATES.get(at[0]) or ("zombie" if threads <= 1 and at[0] in b"ZX" else "sleeping")
    return Stat(
        pid,
        int(at[19]),
        int(at[1]),
        status,
        int(at[11]) * _TICK,
        int(at[12]) * _TICK,
        int(at[13]) * _TICK,
        int(at[14]) * _TICK,
        threads,
        int(at[21]) * PAGE,
        int(at[20]),
        int(at[7]) + int(at[9]),
        int(at[16]),
        int(at[36]) if len(at) > 36 else None,
        int(at[8]),
        int(at[6]) & _FORKED_WITHOUT_EXEC != 0,
        int(at[25]),
    )


def clock(pid: int, *, thread: bool = False) -> float | None:
    """The CPU time of a process, or of one of our threads. While it runs, this can be a scheduler tick behind."""
    if sys.platform == "linux":
        try:
            return time.clock_gettime(~pid << 3 | (6 if thread else 2))
        except OSError as error:
            raise_unless_the_kernels(error)
    return None


def cpu(state: Stat) -> tuple[float, float]:
    """User and system seconds of the process and the children that it reaped."""
    user, system = state.user, state.system
    # `stat` counts in steps of 10 ms; the process's CPU clock is exact.
    if (exact := clock(state.pid)) is not None:
        system = exact * system / (user + system) if system else 0.0
        user = exact - system
    return user + state.reaped_user, system + state.reaped_system


def status(pid: int) -> ProcessStatus:
    if not HAS_PROC:
        from instrument._kernel import portable

        return ProcessStatus(None, *portable.switches(pid))
    text = read(f"/proc/{pid}/status")
    return ProcessStatus(
        kibibytes(text, b"VmHWM:"),
        field(text, b"voluntary_ctxt_switches:"),
        field(text, b"nonvoluntary_ctxt_switches:"),
    )


def other_threads(state: Stat) -> dict[int, ProcessStatus]:
    """The status of each thread but the main one. Without `/proc` there is none, and `status` covers them all."""
    return {thread: status(thread) for thread in _other_thread_ids(state)}


def _other_thread_ids(state: Stat) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{state.pid}/task") if HAS_PROC and state.threads > 1 else []
    except OSError as error:
        raise_unless_the_kernels(error)
        return []
    return [thread for thread in map(int, threads) if thread != state.pid]


def parse_io(text: bytes | None) -> Io | None:
    words = text.split() if text else []
    if len(words) < 12 or words[0] != b"rchar:":
        return None
    return int(words[1]), int(words[3]), int(words[9]), int(words[11])


def io(pid: int) -> Io | None:
    """I/O of the process and the children that it reaped."""
    return parse_io(read(f"/proc/{pid}/io"))


def is_waiting_for_a_child(state: Stat) -> bool:
    """Whether one of its threads is blocked in `wait` or its like."""
    threads = [state.pid, *_other_thread_ids(state)] if HAS_PROC else []
    return any(_is_in_wait(f"/proc/{state.pid}/task/{thread}") for thread in threads)


def _is_in_wait(thread_folder: str) -> bool:
    from instrument._kernel import system_calls  # The user's process imports this module, and never needs that one.

    # The first needs a kernel with symbols, and the second the right to trace the process.
    if (read(f"{thread_folder}/wchan") or b"").startswith((b"do_wait", b"kernel_wait")):
        return True
    call = system_calls.parse(read(f"{thread_folder}/syscall") or b"")
    return call is not None and call.name in ("wait4", "waitid")


def schedstat(folder: str) -> tuple[int, int] | None:
    """The nanoseconds for which a thread has run, and has waited for a CPU. `folder` is the thread's in /proc."""
    words = (read(f"{folder}/schedstat") or b"").split()
    return (int(words[0]), int(words[1])) if len(words) > 1 else None


def turns_on_a_cpu(folder: str) -> int:
    """How often a thread has been given one, or 0 if that is not known. `folder` is the thread's in /proc."""
    words = (read(f"{folder}/schedstat") or b"").split()
    return int(words[2]) if len(words) > 2 else 0


def sleeps_if_awake(pid: int, thread: str) -> int | None:
    """How often a thread has gone to sleep. None unless it is now on a CPU, or in the queue for one."""
    status = read(f"/proc/{pid}/task/{thread}/status") or b""
    return field(status, b"voluntary_ctxt_switches:") if b"\nState:\tR" in status else None


def is_alive(pid: int, start: int) -> bool:
    state = stat(pid)
    return state is not None and state.start == start and state.status != "zombie"


def created(state: Stat) -> float:
    """When the process started, in seconds since the epoch."""
    boot = field(read("/proc/stat"), b"btime ") if HAS_PROC else 0
    return (boot or 0) + state.start * _TICK


def created_exactly(state: Stat) -> float:
    """`created` is the same for everyone who asks, but up to a second early: `btime` is in whole seconds."""
    if sys.platform == "linux" and HAS_PROC:
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + state.start * _TICK
    return created(state)


def host_name() -> str:
    if sys.platform == "win32":
        return os.environ.get("COMPUTERNAME", "localhost")
    return os.uname().nodename


def pid_space() -> str:
    """Names this boot and pid namespace. A pid means something only where this is the same."""
    boot = read("/proc/sys/kernel/random/boot_id") or host_name().encode()
    try:
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError as error:
        raise_unless_the_kernels(error)
        namespace = 0
    return f"{zlib.crc32(boot):08x}{namespace:08x}"


def proc_is_ours() -> bool:
    """False in a pid namespace that kept its parent's `/proc`, where our pids name other processes."""
    try:
        return not HAS_PROC or os.readlink("/proc/self") == str(os.getpid())
    except OSError as error:
        raise_unless_the_kernels(error)
        return False


def untouched_in_arenas(pid: int) -> int:
    """The bytes that are not resident in mappings made with `MAP_NORESERVE`, as allocators make their arenas."""
    # Each mapping's entry ends with its flags, so they come at the start of the next piece.
    pieces = (read(f"/proc/{pid}/smaps") or b"").split(b"\nVmFlags:")
    untouched = 0
    for entry, following in pairwise(pieces):
        if b" nr " in following.partition(b"\n")[0]:
            untouched += (kibibytes(entry, b"Size:") or 0) - (kibibytes(entry, b"Rss:") or 0)
    return untouched
