"""Another process that runs this same interpreter: where its runtime lies, and what its threads are doing."""

from __future__ import annotations

import sys

from instrument._kernel.files import number, read
from instrument._kernel.process import PAGE
from instrument._kernel.refusals import tolerated
from instrument._real import os

_CAP_SYS_PTRACE = 1 << 19
# How much of a thread's past counts towards the share of a CPU that it gets.
_FADING = 0.7
_MOST_AT_ONCE_NS = 100e6
_SKIPS = 3


def why_no_reader() -> str | None:
    """Why no process can be read from outside here. None if it can be tried."""
    if sys.platform != "linux":
        return "reading them from outside needs Linux"
    try:
        from instrument._kernel import frames
    except ImportError:
        return "this install has no compiled reader, which needs CPython 3.10 to 3.14, its headers and a C compiler"
    if sys.hexversion != frames.BUILT_FOR:
        return "the reader was compiled for another release of Python; install instrument again"
    if (scope := ptrace_scope()) > 1:
        return f"the system forbids reading a process (kernel.yama.ptrace_scope is {scope})"
    return None


def ptrace_scope() -> int:
    """Yama's restriction as it applies to this process: 0 for none, 1 for ancestors only, more for a refusal."""
    scope = number("/proc/sys/kernel/yama/ptrace_scope") or 0
    if scope in (1, 2):
        rights = (read("/proc/self/status") or b"").partition(b"CapEff:")[2].split()[:1]
        return 0 if rights and int(rights[0], 16) & _CAP_SYS_PTRACE else scope
    return scope


def _mappings(maps: bytes) -> list[tuple[int, int, bytes]]:
    """Each mapping of a file: its start, its end, and its offset, device and inode."""
    rows = (line.split(None, 5) for line in maps.splitlines())
    return [
        (int(row[0].partition(b"-")[0], 16), int(row[0].partition(b"-")[2], 16), b" ".join(row[2:5]))
        for row in rows
        if row[4] != b"0"
    ]


class Runtime:
    """`_PyRuntime` lies at the same distance from the start of its file in every process that maps that file."""

    def __init__(self, address: int) -> None:
        below = [mapping for mapping in _mappings(read("/proc/self/maps") or b"") if mapping[0] <= address]
        # It may be in the zeroed part that follows the file's last mapping.
        file = below[-1][2].partition(b" ")[2]
        start, _, self._first_mapping = next(mapping for mapping in below if mapping[2].endswith(b" " + file))
        self._distance = address - start

    def find(self, maps: bytes) -> int | None:
        """Its address in the process with these `maps`. None if that runs another build, or no Python."""
        if (at := maps.find(b" " + self._first_mapping + b" ")) < 0:
            return None
        return int(maps[maps.rfind(b"\n", 0, at) + 1 : at].partition(b"-")[0], 16) + self._distance


def maps(pid: int) -> bytes:
    return read(f"/proc/{pid}/maps") or b""


def program(pid: int) -> str:
    """The file that the process is running, or "" if that cannot be told."""
    with tolerated():
        return os.readlink(f"/proc/{pid}/exe")
    return ""


def arguments(pid: int) -> bytes:
    return read(f"/proc/{pid}/cmdline") or b""


def open_memory(pid: int) -> int:
    """A descriptor for reading only. The kernel checks the right to it now, and not at each read."""
    return os.open(f"/proc/{pid}/mem", os.O_RDONLY)


def environment(pid: int) -> dict[str, str]:
    """The variables that the process started with."""
    pairs = (os.fsdecode(entry).partition("=") for entry in (read(f"/proc/{pid}/environ") or b"").split(b"\0"))
    return {name: value.strip() for name, _, value in pairs}


def has_mapped(*names: bytes) -> bool:
    """Whether this process has loaded a file with one of these in its path."""
    own = read("/proc/self/maps") or b""
    return any(name in own for name in names)


def retitle(old: str, new: str) -> None:
    """Change one of this process's arguments as `ps` shows them, within the room that it had at first."""
    arguments, state = read("/proc/self/cmdline") or b"", (read("/proc/self/stat") or b"").rpartition(b")")[2].split()
    if (at := arguments.find(b"\0" + old.encode() + b"\0")) >= 0 and len(state) > 45:
        with tolerated(), open("/proc/self/mem", "wb", buffering=0) as memory:
            os.pwrite(memory.fileno(), new.encode().ljust(len(old), b"\0"), int(state[45]) + at + 1)


class OpenFile:
    """A file of `/proc` that is read a hundred times a second. Opening it costs more than reading it."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        with tolerated():
            self._descriptor = os.open(path, os.O_RDONLY)

    def read(self) -> bytes:
        """Empty if it is missing, or its process has gone."""
        try:
            return os.pread(self._descriptor, 512, 0)
        except OSError:
            return b""

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


class NewestPid:
    def __init__(self) -> None:
        self._file = OpenFile("/proc/loadavg")

    def read(self) -> bytes | None:
        """Changes whenever the system starts a process or thread. None under gVisor, which always says 0."""
        newest = (self._file.read() or b"0").split()[-1]
        return None if newest == b"0" else newest


class AnonymousMemory:
    def __init__(self, pid: int) -> None:
        self._file = OpenFile(f"/proc/{pid}/statm")

    def read(self) -> int | None:
        pages = self._file.read().split()
        return (int(pages[1]) - int(pages[2])) * PAGE if pages and pages[1] != b"0" else None


class ThreadActivity:
    """Whether one thread has run, and is running."""

    def __init__(self, pid: int, thread: int) -> None:
        self._state = OpenFile(f"/proc/{pid}/task/{thread}/stat")
        self._schedule = OpenFile(f"/proc/{pid}/task/{thread}/schedstat")
        self._counters = b""
        self._totals: tuple[float, ...] = 0.0, 0.0
        self._on_cpu = self._wanting = 0.0
        self._skips, self._share = 0, 100
        self.resident = b""
        """Changes when the size of its process does."""
        self.effort = 0.0
        """The nanoseconds that it ran between the last two readings of its counters."""
        self.gone = not self._state.read()
        self.share = 0
        """The percentage of the time that it is on a CPU: 0 while it waits, and under 100 if CPUs are short."""

    def has_run(self) -> bool:
        """Since the last call. This brings the attributes up to date."""
        if self.share and self._skips:
            self._skips -= 1  # While it runs, its state says all but how much of a CPU it gets.
        else:
            counters = self._schedule.read()
            # They count each turn on a CPU as it begins. A kernel that keeps no count gives zeros or nothing.
            if not self.share and counters == self._counters and len(counters) > len(b"0 0 0\n"):
                return False
            self._count(counters)
        if not (fields := self._state.read().rpartition(b") ")[2].split(b" ", 22))[0]:
            self.gone = True
            return False
        self.share, self.resident = self._share if fields[0] == b"R" else 0, fields[21]
        return True

    def _count(self, counters: bytes) -> None:
        self._counters, self._skips, (ran, queued) = counters, _SKIPS, self._totals
        self._totals = totals = (*map(float, counters.split()[:2]),) or self._totals
        self.effort, queued = totals[0] - ran, totals[1] - queued
        # The first reading holds the thread's whole life.
        weight = min(1.0, _MOST_AT_ONCE_NS / (self.effort + queued + 1))
        self._on_cpu = self._on_cpu * _FADING + self.effort * weight
        self._wanting = self._wanting * _FADING + (self.effort + queued) * weight
        # In steps of 5, so that a steady thread repeats itself and takes no room.
        self._share = 5 * max(1, round(20 * self._on_cpu / self._wanting)) if self._wanting else 100

    def forget(self) -> None:
        """Have the next `has_run` say yes."""
        self._counters = b""
