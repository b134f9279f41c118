"""Holds a sampler to a share of one core, by sampling less often when samples are dear."""

from __future__ import annotations

import time

# At the default interval. Whoever asks for a shorter one gets more in proportion.
_SHARE, _DEFAULT_INTERVAL, _MOST = 0.025, 0.1, 0.5
# CPU seconds that can be saved up, so that a short job is sampled at the full rate.
_SAVINGS = 0.05


class Budget:
    def __init__(self) -> None:
        self._credit = _SAVINGS
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def pause(self, interval: float) -> float:
        """How long to hold off sampling in order to pay for the CPU used since the last call."""
        share = min(_MOST, _SHARE * max(1.0, _DEFAULT_INTERVAL / interval))
        wall, cpu = time.monotonic(), time.process_time()
        self._credit = min(_SAVINGS, self._credit + (wall - self._wall) * share) - (cpu - self._cpu)
        self._wall, self._cpu = wall, cpu
        return max(0.0, -self._credit / share)
