"""Keeps the I/O that we ourselves do in the program's process out of its tasks.

The kernel counts such I/O at once, and we mark it as ours only afterwards. So an edge on another thread may find some
in the process's counters that is not marked yet. That edge then marks it, and reads the counters again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from instrument._capture.usage.threads import TaskThread
from instrument._guard import pass_on_if_the_programs
from instrument._kernel.process import Io

_PATIENCE = 0.25

UnderWay = set["weakref.ref[Aside]"]
"""The blocks that an edge may have to catch up with. An interrupt can keep one from its end, so these are weak."""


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

    def give_way_on(self, thread: TaskThread) -> None:
        if self._thread is thread:
            self._before = None

    def _disown_up_to(self, now: Io | None) -> bool:
        thread, start = self._thread, self._before
        if thread is None or start is None or now is None:
            return False
        # Less than before if an enclosing block has been caught up with.
        counts = [max(0, after - before) for after, before in zip(now, start, strict=True)]
        for index, count in enumerate(counts):
            thread.disown(index, count)
        return any(counts)


class UnlockedAside(Aside):
    """The same for a block that other threads' edges need not wait for. It takes their lock only at its two ends."""

    def __init__(self, thread: TaskThread, edges_lock: Any, under_way: UnderWay) -> None:
        super().__init__(thread)
        self._lock = edges_lock
        self._under_way = under_way

    def __enter__(self) -> None:
        try:
            self._between_edges(self._begin)
        except BaseException:
            self._under_way.discard(weakref.ref(self))
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self._between_edges(self._end)
        finally:
            self._under_way.discard(weakref.ref(self))

    def _begin(self) -> None:
        super().__enter__()
        self._under_way.add(weakref.ref(self, self._under_way.discard))

    def _end(self) -> None:
        self._under_way.discard(weakref.ref(self))
        super().__exit__()

    def _between_edges(self, step: Callable[[], None]) -> None:
        """Or else during one. The lock's holder may be in a signal handler that waits for this very thread."""
        if self._lock._is_owned():
            step()
            return
        try:
            self._lock.acquire(timeout=_PATIENCE)
            step()
        finally:
            try:  # Asking first whether we have it would give an interrupt the chance to leave it held.
                self._lock.release()
            except RuntimeError as error:
                pass_on_if_the_programs(error)


def catch_up(under_way: UnderWay, reader: TaskThread) -> bool:
    """Whether any of these blocks had done I/O that was not yet marked as ours."""
    return sum(aside.catch_up(reader) for aside in _alive(under_way)) > 0


def give_way(under_way: UnderWay, thread: TaskThread) -> None:
    """The program opens a task on this thread, as a signal handler may. So what it does from here on is not ours."""
    for aside in _alive(under_way):
        aside.give_way_on(thread)


def _alive(under_way: UnderWay) -> list[Aside]:
    return [aside for reference in under_way.copy() if (aside := reference()) is not None]
