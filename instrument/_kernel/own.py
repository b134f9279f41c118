"""This process's own counters, read at the edges of every task, and so as cheaply as the kernel allows."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

from instrument._kernel import process
from instrument._kernel.files import HAS_PROC, kibibytes
from instrument._kernel.process import PAGE, Io

if sys.platform != "win32":
    from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

_RUSAGE_THREAD = 1
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_ANY_CHILD = os.WEXITED | os.WNOHANG | os.WNOWAIT if sys.platform == "linux" else 0

Rusage = tuple[float, float, int, int, int, int]
"""User and system seconds, peak resident bytes, page faults, voluntary and involuntary switches."""


class ProcFile:
    """A `/proc` file that stays open, since opening it costs three times as much as reading it.

    The program may close our descriptor and reuse its number. `pread` leaves such a file as it was, and
    `recover` tells that it is no longer ours.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = -1
        self._identity = (0, 0)
        self._open()

    def _open(self) -> None:
        self._descriptor = -1
        if HAS_PROC:
            with contextlib.suppress(OSError):
                descriptor = os.open(self._path, os.O_RDONLY)
                self._identity, self._descriptor = _identity(descriptor), descriptor

    def read(self) -> bytes:
        if self._descriptor < 0:
            return b""
        try:
            return os.pread(self._descriptor, 4096, 0)
        except OSError:
            return b""

    def recover(self) -> bool:
        """After a read that made no sense: open the file again if it was taken from us."""
        if self._descriptor < 0 or _identity(self._descriptor) == self._identity:
            return False
        self._open()
        return True

    def __del__(self, close: Any = os.close, fstat: Any = os.fstat) -> None:
        # Bound as defaults, because a finalizer may run after the module's names are gone.
        try:
            info = fstat(self._descriptor)
            if (info.st_dev, info.st_ino) == self._identity:
                close(self._descriptor)
        except OSError:
            pass


def _identity(descriptor: int) -> tuple[int, int]:
    try:
        info = os.fstat(descriptor)
    except OSError:
        return (0, 0)
    return info.st_dev, info.st_ino


class Own:
    """Reads the counters. `spent` is the bytes that doing so has added to the kernel's count of reads."""

    def __init__(self) -> None:
        self.spent = 0
        self._io = ProcFile("/proc/self/io")
        self._statm = ProcFile("/proc/self/statm")
        self._status = ProcFile("/proc/self/status")
        # `ru_maxrss` is the peak mark, but never less than the size of whatever called `exec` to start us.
        self._floor = -1

    def _read(self, file: ProcFile) -> bytes:
        text = file.read()
        self.spent += len(text)
        return text

    def io(self) -> Io | None:
        """I/O of the process and the children that it reaped."""
        file = self._io
        found = process.parse_io(self._read(file))
        return process.parse_io(self._read(file)) if found is None and file.recover() else found

    def memory(self) -> tuple[int, int] | None:
        """Resident bytes, and those of them that are backed by files."""
        if not HAS_PROC:
            state = process.stat(os.getpid())
            return (state.resident, 0) if state else None
        words = self._read(self._statm).split()
        if len(words) != 7 and self._statm.recover():
            words = self._read(self._statm).split()
        return (int(words[1]) * PAGE, int(words[2]) * PAGE) if len(words) == 7 else None

    def peak(self, maxrss: int) -> int | None:
        """The kernel's peak mark, given a fresh `ru_maxrss`, which mostly spares reading it."""
        if 0 <= self._floor < maxrss:
            return maxrss
        mark = kibibytes(self._read(self._status), b"VmHWM:")
        if mark is None and self._status.recover():
            mark = kibibytes(self._read(self._status), b"VmHWM:")
        if mark is not None:
            self._floor = maxrss if maxrss > mark else 0
        return mark

    def threads(self) -> int | None:
        if HAS_PROC:
            with contextlib.suppress(OSError):
                if (links := os.stat("/proc/self/task").st_nlink) > 2:
                    return links - 2
        state = process.stat(os.getpid())
        return state.threads if state else None


def reset_peak() -> bool:
    """Lower the peak mark to what is resident now. Writes one byte."""
    # Opened each time: a write through a descriptor that the program has reused would damage its file.
    try:
        descriptor = os.open("/proc/self/clear_refs", os.O_WRONLY)
    except OSError:
        return False
    try:
        return os.write(descriptor, b"5") == 1
    except OSError:
        return False
    finally:
        os.close(descriptor)


def thread_io_file() -> ProcFile:
    return ProcFile("/proc/thread-self/io")


def _rusage(who: int) -> Rusage:
    used = getrusage(who)
    return used[0], used[1], used[2] * _MAXRSS_UNIT, used[6] + used[7], used[14], used[15]


def process_usage() -> Rusage:
    if sys.platform == "win32":
        return (*os.times()[:2], 0, 0, 0, 0)
    return _rusage(RUSAGE_SELF)


def reaped_usage() -> Rusage:
    if sys.platform == "win32":
        return (0.0, 0.0, 0, 0, 0, 0)
    return _rusage(RUSAGE_CHILDREN)


def thread_cpu(*, fresh: bool) -> tuple[float, float]:
    """User and system seconds of this thread. `fresh` says that `process_usage` has just been called."""
    if sys.platform != "linux":
        return time.thread_time(), 0.0
    if not fresh:
        time.thread_time()  # Brings the kernel's figure up to date; it can be a scheduler tick behind.
    used = getrusage(_RUSAGE_THREAD)
    return used[0], used[1]


def other_thread_cpu(native_id: int) -> float | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return time.clock_gettime(~native_id << 3 | 6)
    return None


def has_children() -> bool:
    if sys.platform != "linux":
        return True
    try:
        os.waitid(os.P_ALL, 0, _ANY_CHILD)
    except ChildProcessError:
        return False
    return True
