"""The system calls and the parsing at a task's edges.

On Linux the compiled modules use their twins in `calls.h` instead.
"""

from __future__ import annotations

import operator
import sys
from math import isnan, nan
from typing import Any

from instrument._kernel import process
from instrument._kernel.files import raise_unless_the_kernels
from instrument._real import os, time

if sys.platform != "win32":
    from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

__all__ = [
    "add_to_word",
    "count_links",
    "has_children",
    "io_counts",
    "isnan",
    "keep_exit_status",
    "page_counts",
    "process_usage",
    "read_at",
    "reaped_usage",
    "set_word",
    "thread_cpu",
    "word_at",
]

_RUSAGE_THREAD = 1
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_ANY_CHILD = os.WEXITED | os.WNOHANG | os.WNOWAIT if hasattr(os, "waitid") else 0
_SHORT_FILE = 512


# The structs of `calls.h`. As named tuples they would add half a millisecond to a program's first span.


class Rusage:
    def __init__(self, user: float, system: float, peak: int, faults: int, voluntary: int, involuntary: int) -> None:
        self.user, self.system, self.peak, self.faults = user, system, peak, faults
        self.voluntary, self.involuntary = voluntary, involuntary


class Cpu:
    def __init__(self, user: float, system: float) -> None:
        self.user, self.system = user, system


class IoReading:
    def __init__(self, size: int, read: float, written: float, disk_read: float, disk_written: float) -> None:
        self.size = size
        """The bytes that were read to get it."""
        self.read, self.written, self.disk_read, self.disk_written = read, written, disk_read, disk_written


class Pages:
    def __init__(self, size: int, resident: float, files: float) -> None:
        self.size, self.resident, self.files = size, resident, files


# Of a memoryview of 64-bit integers.
word_at: Any = operator.getitem
set_word: Any = operator.setitem


def add_to_word(view: memoryview, index: int, count: int) -> None:
    view[index] += count


def read_at(descriptor: int, offset: int, size: int = 4096) -> bytes:
    """A part of an open file, whose position stays as it is. Empty at the end, and if it cannot be read."""
    try:
        return os.pread(descriptor, size, offset) if descriptor >= 0 else b""
    except OSError as error:
        raise_unless_the_kernels(error)
        return b""


def _numbers(text: bytes) -> list[int]:
    """The first 12 words, each as a whole number or as -1."""
    return [int(word) if word.isdigit() and len(word) <= 18 else -1 for word in text.split(None, 12)[:12]]


def io_counts(descriptor: int, ours: memoryview, spent: int) -> IoReading:
    """The counters in an `io` file, less `ours`, and less `spent` bytes of reads. NaN if it is no such file."""
    at = _numbers(text := read_at(descriptor, 0, _SHORT_FILE))
    if len(at) < 12 or min(at[1], at[3], at[9], at[11]) < 0 or not text.startswith(b"rchar:"):
        return IoReading(len(text), nan, nan, nan, nan)
    return IoReading(len(text), at[1] - ours[0] - spent, at[3] - ours[1], at[9] - ours[2], at[11] - ours[3])


def page_counts(descriptor: int) -> Pages:
    """The resident pages in a `statm` file, and those of them that are backed by files. NaN if it is no such file."""
    at = _numbers(text := read_at(descriptor, 0, _SHORT_FILE))
    if len(at) != 7 or at[4] or at[6] or min(at[1], at[2]) < 0:
        return Pages(len(text), nan, nan)
    return Pages(len(text), at[1], at[2])


def count_links(descriptor: int, inode: int) -> int:
    """0 unless the descriptor is open, on that inode."""
    try:
        info = os.fstat(descriptor)
    except OSError as error:
        raise_unless_the_kernels(error)
        return 0
    return info.st_nlink if info.st_ino == inode else 0


def _usage(who: int) -> Rusage:
    used = getrusage(who)
    return Rusage(used[0], used[1], used[2] * _MAXRSS_UNIT, used[6] + used[7], used[14], used[15])


def process_usage() -> Rusage:
    return Rusage(*os.times()[:2], 0, 0, 0, 0) if sys.platform == "win32" else _usage(RUSAGE_SELF)


def reaped_usage() -> Rusage:
    """Of the children that were waited for. The peak is the largest one's."""
    return Rusage(0.0, 0.0, 0, 0, 0, 0) if sys.platform == "win32" else _usage(RUSAGE_CHILDREN)


def thread_cpu(fresh: bool) -> Cpu:
    """`fresh` says that `process_usage` has just been called."""
    if sys.platform != "linux":
        return Cpu(time.thread_time(), 0.0)
    if not fresh:
        time.thread_time()  # Brings the kernel's figure up to date; it can be a scheduler tick behind.
    used = getrusage(_RUSAGE_THREAD)
    return Cpu(used[0], used[1])


def other_thread_cpu(native_id: int) -> float | None:
    """None once the thread has ended, and where the system cannot tell."""
    return process.clock(native_id, thread=True)


def has_children() -> bool:
    if not _ANY_CHILD:
        return True
    try:
        os.waitid(os.P_ALL, 0, _ANY_CHILD)
    except ChildProcessError:
        return False
    return True


def keep_exit_status(path: bytes) -> None:
    """Only C is told the status, through glibc's `on_exit`, after Python has finished. So this twin can do nothing."""
