"""Holds a sampler to a share of one core, by sampling less often when samples are dear."""

from __future__ import annotations

import time

# At the default interval. Whoever asks for a shorter one gets more in proportion.
_SHARE, _DEFAULT_INTERVAL, _MOST = 0.025, 0.1, 0.5
# CPU seconds that can be saved up, so that a short job is sampled at the full rate.
_SAVINGS = 0.05
# Forks and copies cost CPU too, but must not stop the samples for longer than this.
_LONGEST_PAUSE_FOR_OTHER_WORK = 1.0
SHORTEST_INTERVAL = 0.001


class Budget:
    def __init__(self) -> None:
        self.resume_at = 0.0
        """No sample should be taken before this time."""
        self._credit = _SAVINGS
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def settle(self, interval: float, cpu_before_samples: float) -> None:
        """Call this after sampling, to pay for all the CPU used since the last call."""
        share = min(_MOST, _SHARE * max(1.0, _DEFAULT_INTERVAL / interval))
        wall, cpu = time.monotonic(), time.process_time()
        credit = min(_SAVINGS, self._credit + (wall - self._wall) * share) - (cpu - self._cpu)
        self._credit = max(credit, -max(cpu - cpu_before_samples, _LONGEST_PAUSE_FOR_OTHER_WORK * share))
        self._wall, self._cpu = wall, cpu
        self.resume_at = wall - self._credit / share if self._credit < 0 else 0.0


class Pace:
    """When one series of samples is next due."""

    def __init__(self) -> None:
        self._last: float | None = None
        self.slowed = False
        """The budget held back the sample that is being taken."""

    def due(self, interval: float, budget: Budget) -> float:
        return max(budget.resume_at, 0.0 if self._last is None else self._last + max(interval, SHORTEST_INTERVAL))

    def take(self, interval: float, budget: Budget, *, anyway: bool = False) -> bool:
        """True if a sample is due, which then counts as taken."""
        now = time.monotonic()
        # A little early is better than a wake-up of its own for each series.
        if not anyway and now < max(budget.resume_at, self.due(interval, budget) - interval / 10):
            return False
        self.slowed = self._last is not None and min(now, budget.resume_at) > self._last + interval * 1.1
        self._last = now
        return True
