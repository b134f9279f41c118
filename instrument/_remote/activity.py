"""What a process and its threads are doing, from files of `/proc` that stay open between readings."""

from __future__ import annotations

from instrument._kernel.process import PAGE
from instrument._kernel.refusals import tolerated
from instrument._real import os

# How much of a thread's past counts towards the share of a CPU that it gets.
_FADING = 0.7
_MOST_AT_ONCE_NS = 100e6
# While a thread runs, its state says all but how much of a CPU it gets. So its counters skip this many readings.
_SKIPS = 3
_NO_COUNTERS = b"0 0 0\n"
# Fields of a thread's `stat`, counted from the one after the name.
_STATE, _RESIDENT = 0, 21


class _OpenFile:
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


class AnonymousMemory:
    def __init__(self, pid: int) -> None:
        self._file = _OpenFile(f"/proc/{pid}/statm")

    def read(self) -> int | None:
        pages = self._file.read().split()
        return (int(pages[1]) - int(pages[2])) * PAGE if pages and pages[1] != b"0" else None


class ThreadActivity:
    """Whether one thread has run, and is running."""

    def __init__(self, pid: int, thread: int) -> None:
        self._state = _OpenFile(f"/proc/{pid}/task/{thread}/stat")
        self._schedule = _OpenFile(f"/proc/{pid}/task/{thread}/schedstat")
        self._counters = b""
        self._ran = self._queued = 0.0
        """The nanoseconds of its whole life on a CPU, and waiting for one."""
        self._lately_ran = self._lately_ready = 0.0
        self._skips = 0
        self._share_while_running = 100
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
            self._skips -= 1
        else:
            counters = self._schedule.read()
            # They count each turn on a CPU as it begins. A kernel that keeps no count gives zeros or nothing.
            if not self.share and counters == self._counters and len(counters) > len(_NO_COUNTERS):
                return False
            self._count(counters)
        fields = self._state.read().rpartition(b") ")[2].split(b" ", _RESIDENT + 1)
        if not fields[_STATE]:
            self.gone = True
            return False
        self.share = self._share_while_running if fields[_STATE] == b"R" else 0
        self.resident = fields[_RESIDENT]
        return True

    def _count(self, counters: bytes) -> None:
        self._counters, self._skips = counters, _SKIPS
        ran, queued = map(float, counters.split()[:2]) if counters else (self._ran, self._queued)
        self.effort = ran - self._ran
        ready = self.effort + queued - self._queued
        self._ran, self._queued = ran, queued
        # The first reading holds the thread's whole life.
        weight = min(1.0, _MOST_AT_ONCE_NS / (ready + 1))
        self._lately_ran = self._lately_ran * _FADING + self.effort * weight
        self._lately_ready = self._lately_ready * _FADING + ready * weight
        if self._lately_ready:
            # In steps of 5, so that a steady thread repeats itself and takes no room.
            self._share_while_running = 5 * max(1, round(20 * self._lately_ran / self._lately_ready))

    def forget(self) -> None:
        """Have the next `has_run` say yes."""
        self._counters = b""
