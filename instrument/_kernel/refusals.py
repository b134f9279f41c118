"""Tells the system's errors from the program's own.

A signal handler runs wherever the thread happens to be, and the `TimeoutError` that it raises is an `OSError` too.
It mostly has no error number, and must reach the program.
"""

from __future__ import annotations

from instrument._guard import pass_on_if_the_programs
from instrument._real import os


class tolerated:
    """`with tolerated():` goes on after the block if the system refuses something in it."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, OSError) or error.errno is None:
            return False
        pass_on_if_the_programs(error)
        return True


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, this catches nothing."""
    return os.access(path, os.F_OK, effective_ids=os.access in os.supports_effective_ids)


def is_gone(path: str) -> bool:
    """False also for what this process may no longer look at, as after `setuid`."""
    with tolerated():
        try:
            os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return True
    return False
