"""Keeps the I/O that we ourselves do in the program's process out of its tasks.

The kernel counts such I/O at once, and we mark it as ours only afterwards. So an edge on another thread may find some
in the process's counters that is not marked yet. That edge then marks it, and reads the counters again.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from instrument._capture.usage.threads import TaskThread
from instrument._kernel.process import Io


class Aside:
    """Whatever I/O this thread does inside the block is ours. For a thread that holds the edges' lock throughout."""

    def __init__(self, thread: TaskThread | None) -> None:
        self._thread = thread
        self._before: Io | None = None

    def __enter__(self) -> None:
        if self._thread is not None:
            self._before = self._thread.read_io()

    def __exit__(self, *error: object) -> None:
        if self._thread is not None:
            self._disown_up_to(self._thread.read_io())

    def catch_up(self, reader: TaskThread) -> bool:
        """On another thread, mark what the block has done so far. Returns whether there was anything."""
        if self._thread is None or self._thread is reader:
            return False
        return self._disown_up_to(self._thread.peek_io(reader))

    def _disown_up_to(self, now: Io | None) -> bool:
        if self._thread is None or self._before is None or now is None:
            return False
        # Less than before if an enclosing block has been caught up with.
        counts = [max(0, after - before) for after, before in zip(now, self._before, strict=True)]
        for index, count in enumerate(counts):
            self._thread.disown(index, count)
        return any(counts)


class UnlockedAside(Aside):
    """The same for a block that other threads' edges need not wait for. It holds their lock only at its two ends.

    In between it is in `under_way`. That reference is weak, since an interrupt can keep a block from its end.
    """

    def __init__(self, thread: TaskThread, turn: Callable[[], Any], under_way: set[weakref.ref[Aside]]) -> None:
        super().__init__(thread)
        self._turn = turn
        self._under_way = under_way

    def __enter__(self) -> None:
        self._before = None
        with contextlib.suppress(TimeoutError), self._turn():
            super().__enter__()
            self._under_way.add(weakref.ref(self, self._under_way.discard))

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(TimeoutError), self._turn():
            self._under_way.discard(weakref.ref(self))
            super().__exit__()


def catch_up(under_way: set[weakref.ref[Aside]], reader: TaskThread) -> bool:
    """Whether any of these blocks had done I/O that was not yet marked as ours."""
    asides = [aside for reference in under_way.copy() if (aside := reference()) is not None]
    return sum(aside.catch_up(reader) for aside in asides) > 0
