"""Reads a file as evidence of how things stood when a run began."""

from __future__ import annotations

import os
import time

from instrument._guard import suppress
from instrument._journal import layout
from instrument._kernel.refusals import tolerated


def has_changed(path: str, since: int) -> bool:
    """`since` is in nanoseconds since the epoch. A time in the future is from a file server whose clock is ahead."""
    with tolerated():
        return since < os.stat(path).st_mtime_ns <= time.time_ns()
    return False


def text_of(path: str, limit: int = 1 << 20) -> str:
    """Up to `limit` bytes of it. Empty if it cannot be read."""
    with tolerated(), suppress(ValueError):
        return layout.read_file(path, limit).decode(errors="replace")
    return ""
