"""Locks between processes, which the kernel frees when their holder dies."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from instrument._kernel.refusals import tolerated


@contextlib.contextmanager
def locked(path: str, *, wait: bool | float = True) -> Iterator[bool]:
    """Hold a lock on a folder, or on a file that is made if need be. Yields False if another holds it.

    `wait` may be a number of seconds, for those who must go on even if the holder has been stopped.
    """
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT, 0o600)
    deadline, nap = time.monotonic() + wait, 0.001
    try:
        while True:
            held = True
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait is True else fcntl.LOCK_NB))
            except BlockingIOError:
                held = False
            except OSError as error:
                # Some network file systems have no locks; going on is better than never.
                if error.errno is None:
                    raise
            if held or time.monotonic() >= deadline:
                break
            time.sleep(nap := min(2 * nap, 0.05))
        yield held
    finally:
        # A child forked meanwhile shares the lock, so closing alone would not free it.
        with tolerated():
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
