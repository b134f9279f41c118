"""What became of a batch, and when to try again after a failure that may pass."""

from __future__ import annotations

import random
import time
from typing import Literal, NamedTuple

# Seconds between attempts.
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0
_WORTH_WAITING_AT_EXIT = 2.2


class Outcome(NamedTuple):
    kind: Literal["accepted", "retry", "too_large", "unsupported", "rejected"]
    reason: str = ""
    """Safe to print: never a header, nor the path or credentials of a URL."""
    retry_after: float | None = None
    refused: int = 0
    """Items of an accepted batch that the backend did not keep."""
    down: bool = False
    """Nothing is listening, so there is no point in waiting at exit."""
    size: int = 0
    """The bytes of a request that was too large."""


ACCEPTED = Outcome("accepted")


class Backoff:
    def __init__(self) -> None:
        self.until = 0.0
        self.demanded = False
        """The backend named the time, so not even a flush may come sooner."""
        self._delay = _FIRST_DELAY

    def failed(self, outcome: Outcome) -> None:
        # A time of zero, or one in the past, must not turn into a tight loop.
        self.demanded = bool(outcome.retry_after)
        self.until = time.monotonic() + (outcome.retry_after or self._delay * random.uniform(0.8, 1.2))
        self._delay = min(2 * self._delay, _LONGEST_DELAY)

    def reset(self) -> None:
        """When someone is waiting."""
        self._delay = _FIRST_DELAY
        if not self.demanded:
            self.until = 0.0

    @property
    def is_long(self) -> bool:
        """The backend has asked for a longer pause than a process that is exiting would wait for."""
        return self.demanded and self.remaining > _WORTH_WAITING_AT_EXIT

    @property
    def remaining(self) -> float:
        return max(0.0, self.until - time.monotonic())
