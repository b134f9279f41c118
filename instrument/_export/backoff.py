"""When to try again after a failure that may pass."""

from __future__ import annotations

import random
import time

from instrument._export.outcome import Outcome

_FIRST, _LONGEST = 0.25, 30.0


class Backoff:
    def __init__(self) -> None:
        self.until = 0.0
        self.demanded = False
        """The backend named the time, so not even a flush may come sooner."""
        self._delay = _FIRST

    def failed(self, outcome: Outcome) -> None:
        self.demanded = outcome.retry_after is not None
        wait = self._delay * random.uniform(0.8, 1.2) if outcome.retry_after is None else outcome.retry_after
        self.until = time.monotonic() + max(wait, 0.05)
        self._delay = min(2 * self._delay, _LONGEST)

    def reset(self) -> None:
        """After a success, or when someone is waiting."""
        self._delay = _FIRST
        if not self.demanded:
            self.until = 0.0

    @property
    def remaining(self) -> float:
        return max(0.0, self.until - time.monotonic())
