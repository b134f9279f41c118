"""Keeps one kind of our own work to a share of a CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from instrument._real import time

T = TypeVar("T")

# CPU seconds that can be saved up, so that a short job or a burst is sampled at the full rate.
_SAVINGS = 0.02
# One dear moment, such as meeting many processes at once, holds the next back for no more than these seconds.
_LONGEST_DEBT = 2.0


class Allowance:
    """CPU time that is earned as a share of the time that passes."""

    def __init__(self, savings: float = _SAVINGS, longest_debt: float = _LONGEST_DEBT) -> None:
        self.spent = 0.0
        """CPU seconds, in all."""
        self._savings = self._credit = savings
        self._longest_debt = longest_debt
        self._at = time.monotonic()

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
        self.spent += seconds

    def is_open(self, share: float) -> bool:
        earlier, self._at = self._at, time.monotonic()
        credit = max(self._credit, -self._longest_debt * share)
        self._credit = min(self._savings, credit + (self._at - earlier) * share)
        return self._credit > 0


class SearchAllowance(Allowance):
    """For searches of the kernel's tables. One may take any time, so no debt is forgiven."""

    def __init__(self, share: float, savings: float) -> None:
        super().__init__(savings, longest_debt=math.inf)
        self._share = share

    def run(self, search: Callable[[], T]) -> T | None:
        """None if the allowance is used up."""
        if not self.is_open(self._share):
            return None
        began = time.thread_time()
        found = search()
        self.spend(time.thread_time() - began)
        return found
