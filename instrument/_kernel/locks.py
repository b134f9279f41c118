"""Locks between processes, which the kernel frees when their holder dies."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator

from instrument._kernel.refusals import tolerated
from instrument._real import module, os, time

_system = module("msvcrt" if sys.platform == "win32" else "fcntl")


@contextlib.contextmanager
def locked(path: str, *, wait: bool | float = True) -> Iterator[bool]:
    """Hold a lock on a folder, or on a file that is made if need be. Yields False if another holds it.

    `wait` may be a number of seconds, for those who must go on even if the holder has been stopped.
    """
    if sys.platform == "win32" and (path.endswith(os.sep) or os.path.isdir(path)):
        yield True  # Windows cannot lock a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT, 0o600)
    deadline, nap = time.monotonic() + (math.inf if wait is True else wait), 0.001
    try:
        while not (held := _take(descriptor, block=wait is True)) and time.monotonic() < deadline:
            time.sleep(nap := min(2 * nap, 0.05))
        yield held
    finally:
        # A child forked meanwhile shares the lock, so closing alone would not free it.
        with tolerated():
            _free(descriptor)
        os.close(descriptor)


def _take(descriptor: int, *, block: bool) -> bool:
    try:
        if sys.platform == "win32":
            _system.locking(descriptor, _system.LK_NBLCK, 1)
        else:
            _system.flock(descriptor, _system.LOCK_EX | (0 if block else _system.LOCK_NB))
    except OSError as error:
        if error.errno is None:
            raise
        # Some network file systems have no locks; going on is better than never.
        return not isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    return True


def _free(descriptor: int) -> None:
    if sys.platform == "win32":
        _system.locking(descriptor, _system.LK_UNLCK, 1)
    else:
        _system.flock(descriptor, _system.LOCK_UN)
