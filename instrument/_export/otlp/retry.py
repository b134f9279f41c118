"""When to try again after a failure that may pass."""

from __future__ import annotations

import random
import time

from instrument._export.otlp.outcome import Outcome

_FIRST, _LONGEST = 0.25, 30.0
_WORTH_WAITING = 2.2


class Backoff:
    def __init__(self) -> None:
        self.until = 0.0
        self.demanded = False
        """The backend named the time, so not even a flush may come sooner."""
        self._delay = _FIRST

    def failed(self, outcome: Outcome) -> None:
        # A time of zero, or one in the past, must not turn into a tight loop.
        self.demanded = bool(outcome.retry_after)
        self.until = time.monotonic() + (outcome.retry_after or self._delay * random.uniform(0.8, 1.2))
        self._delay = min(2 * self._delay, _LONGEST)

    def reset(self) -> None:
        """When someone is waiting."""
        self._delay = _FIRST
        if not self.demanded:
            self.until = 0.0

    @property
    def is_long(self) -> bool:
        """The backend has asked for a longer pause than a process that is exiting would wait for."""
        return self.demanded and self.remaining > _WORTH_WAITING

    @property
    def remaining(self) -> float:
        return max(0.0, self.until - time.monotonic())
