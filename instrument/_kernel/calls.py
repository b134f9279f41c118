"""The system calls and the parsing at a task's edges.

On Linux the compiled modules use their twins in `calls.h` instead.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from instrument._kernel.files import raise_unless_the_kernels

if sys.platform != "win32":
    from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

__all__ = ["count_links", "has_children", "process_usage", "read_start", "reaped_usage", "thread_cpu", "word_numbers"]

_RUSAGE_THREAD = 1
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_ANY_CHILD = os.WEXITED | os.WNOHANG | os.WNOWAIT if hasattr(os, "waitid") else 0

Rusage = tuple[float, float, int, int, int, int]
"""User and system seconds, peak resident bytes, page faults, voluntary and involuntary switches."""


def read_start(descriptor: int) -> bytes:
    """The first page of an open file, whose position stays as it is. Empty if it cannot be read."""
    try:
        return os.pread(descriptor, 4096, 0)
    except OSError as error:
        raise_unless_the_kernels(error)
        return b""


def word_numbers(text: bytes) -> tuple[Any, ...]:
    """The first 16 words, each as a whole number or as None."""
    return tuple([int(word) if word.isdigit() and len(word) <= 18 else None for word in text.split(None, 16)[:16]])


def count_links(descriptor: int, inode: int) -> int:
    """0 unless the descriptor is open, on that inode."""
    try:
        info = os.fstat(descriptor)
    except OSError as error:
        raise_unless_the_kernels(error)
        return 0
    return info.st_nlink if info.st_ino == inode else 0


def process_usage() -> Rusage:
    if sys.platform == "win32":
        return (*os.times()[:2], 0, 0, 0, 0)
    used = getrusage(RUSAGE_SELF)
    return used[0], used[1], used[2] * _MAXRSS_UNIT, used[6] + used[7], used[14], used[15]


def reaped_usage() -> tuple[float, float, int, int]:
    """As the start of `Rusage`, for the children that were waited for. The peak is the largest one's."""
    if sys.platform == "win32":
        return (0.0, 0.0, 0, 0)
    used = getrusage(RUSAGE_CHILDREN)
    return used[0], used[1], used[2] * _MAXRSS_UNIT, used[6] + used[7]


def thread_cpu(fresh: bool) -> tuple[float, float]:
    """User and system seconds of this thread. `fresh` says that `process_usage` has just been called."""
    if sys.platform != "linux":
        return time.thread_time(), 0.0
    if not fresh:
        time.thread_time()  # Brings the kernel's figure up to date; it can be a scheduler tick behind.
    used = getrusage(_RUSAGE_THREAD)
    return used[0], used[1]


def other_thread_cpu(native_id: int) -> float | None:
    """None once the thread has ended, and where the system cannot tell."""
    if sys.platform == "linux":
        try:
            return time.clock_gettime(~native_id << 3 | 6)
        except OSError as error:
            raise_unless_the_kernels(error)
    return None


def has_children() -> bool:
    if not _ANY_CHILD:
        return True
    try:
        os.waitid(os.P_ALL, 0, _ANY_CHILD)
    except ChildProcessError:
        return False
    return True
