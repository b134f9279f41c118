"""Ways to keep what we look up in the kernel to a small share of a CPU, however large its tables are."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from instrument._real import time

T = TypeVar("T")


class Answers(Generic[T]):
    """Remembers answers that may change. Each is kept for as long as it has been asked for, within bounds.

    So an answer about a new pipe or child is soon checked again, when an `exec` is still likely, and an old one seldom.
    """

    def __init__(self, shortest: float, longest: float, most: int) -> None:
        self._shortest, self._longest, self._most = shortest, longest, most
        self._kept: dict[Hashable, tuple[T, float, float]] = {}
        """The answer, when it was first asked for, and until when it holds. The longest unchecked comes first."""

    def get(self, key: Hashable, find: Callable[[T | None], T]) -> T:
        """`find` is given the answer that has run out, if there is one."""
        now = time.monotonic()
        before, since, until = self._kept.get(key) or (None, now, now)
        if before is not None and now < until:
            return before
        answer = find(before)
        self._kept.pop(key, None)
        self._kept[key] = answer, since, now + min(self._longest, max(self._shortest, now - since))
        if len(self._kept) > self._most:
            del self._kept[next(iter(self._kept))]
        return answer


class Reused(Generic[T]):
    """Remembers results for a multiple of what they cost. A cheap one is always fresh, and a dear one still cheap."""

    _TIMES_ITS_COST, _LONGEST = 300, 3.0

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: dict[Hashable, tuple[T, float]] = {}
        """The result, and until when it is used."""

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        now = time.monotonic()
        kept = self._kept.get(key)
        if kept is not None and now < kept[1]:
            return kept[0]
        began = time.thread_time()
        result = compute()
        if len(self._kept) >= self._most:
            self._kept.clear()
        self._kept[key] = result, now + min(self._LONGEST, self._TIMES_ITS_COST * (time.thread_time() - began))
        return result
