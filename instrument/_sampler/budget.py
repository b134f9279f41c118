"""Holds a sampler to a share of one core, by sampling less often when samples are dear."""

from __future__ import annotations

import math
import time

# At the default interval. Whoever asks for a shorter one gets more in proportion.
_SHARE, _DEFAULT_INTERVAL, _MOST = 0.025, 0.1, 0.5
# CPU seconds that can be saved up, so that a short job is sampled at the full rate.
_SAVINGS = 0.05
# One sample of a large tree can use up seconds of the budget. Light series may go on within this part of it.
_FOR_LIGHT = 0.4
# Forks and copies cost CPU too, but may not take more than this part from the samples.
_FOR_OTHER_WORK = 0.4
SHORTEST_INTERVAL = 0.001


class Budget:
    def __init__(self) -> None:
        self._credit = _SAVINGS
        self._wall, self._cpu = time.monotonic(), time.process_time()
        self._resume_at = self._light_at = 0.0
        self._cost = self._light_cost = 0.0
        self._shortest: float | None = None

    def resume_at(self, light: bool = False) -> float:
        """No sample should be taken before this time."""
        return min(self._resume_at, self._light_at) if light else self._resume_at

    def charge(self, interval: float, cpu_before: float, light: bool = False, *, exempt: float = 0.0) -> None:
        """Note a sample just taken. It counts from the next `settle`, so that all series of one tick fare alike.

        `exempt` is the seconds of it that have a budget of their own.
        """
        self.exempt(exempt)
        cost = time.process_time() - cpu_before - exempt
        self._cost += cost
        self._light_cost += cost * light
        self._shortest = min(interval, self._shortest or interval)

    def exempt(self, seconds: float) -> None:
        """So much CPU has a budget of its own, and must not hold the samples back."""
        self._cpu += seconds

    def settle(self) -> None:
        if self._shortest is None:
            return
        share = min(_MOST, _SHARE * max(1.0, _DEFAULT_INTERVAL / self._shortest))
        wall, cpu = time.monotonic(), time.process_time()
        earned = (wall - self._wall) * share
        other = min(cpu - self._cpu - self._cost, earned * _FOR_OTHER_WORK)
        self._credit = min(_SAVINGS, self._credit + earned - other) - self._cost
        self._resume_at = wall - self._credit / share if self._credit < 0 else 0.0
        if self._light_cost:
            self._light_at = wall + self._light_cost / (share * _FOR_LIGHT)
        self._wall, self._cpu, self._shortest = wall, cpu, None
        self._cost = self._light_cost = 0.0


class Pace:
    """When one series of samples is next due."""

    def __init__(self, *, light: bool = False) -> None:
        self._last: float | None = None
        self.light = light
        """Its samples cost about the same however large the job is."""
        self.slowed = False
        """The budget held back the sample that is being taken."""

    @property
    def has_begun(self) -> bool:
        return self._last is not None

    def due(self, interval: float, budget: Budget) -> float:
        return max(self._wanted(interval), budget.resume_at(self.light))

    def _wanted(self, interval: float) -> float:
        """The clock's next multiple of the interval that is not too close, so that one wake-up serves every series."""
        step = max(interval, SHORTEST_INTERVAL)
        return 0.0 if self._last is None else math.floor(self._last / step + 1.25) * step

    def take(self, interval: float, budget: Budget, *, anyway: bool = False) -> bool:
        """True if a sample is due, which then counts as taken."""
        now, wanted, allowed = time.monotonic(), self._wanted(interval), budget.resume_at(self.light)
        # A little early is better than a wake-up of its own.
        if not anyway and now < max(allowed, wanted - interval / 10):
            return False
        self.slowed = self._last is not None and min(now, allowed) > max(wanted, self._last + interval * 1.1)
        self._last = now
        return True
