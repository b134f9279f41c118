"""Holds stack sampling to a share of one core, by sampling less often when samples are dear."""

from __future__ import annotations

from instrument._kernel.allowance import Allowance
from instrument._real import time

_DEFAULT_INTERVAL, _SHORTEST_INTERVAL, _LONGEST_SLOWED = 0.01, 0.0005, 1.0
_MOST = 0.5


class Pace:
    def __init__(self, wanted: float) -> None:
        self.wanted = wanted
        self.interval = max(wanted, _SHORTEST_INTERVAL)
        self._phase = 1  # Not `random`, whose state is the program's.
        self.samples = 0
        """Taken since the last `settle`."""
        self._allowance, self._cpu, self._cost = Allowance(), time.thread_time(), 0.0

    def step(self) -> float:
        """The time until the next sample. Uneven steps cannot fall in with the rhythm of the program."""
        self._phase = (self._phase * 1103515245 + 12345) % (1 << 31)
        return self.interval * (0.6 + 0.8 * self._phase / (1 << 31))

    def excuse(self, seconds: float) -> None:
        """This thread used that much CPU for something else."""
        self._cpu += seconds

    def settle(self, share: float) -> None:
        """Set `interval`. `share` is for the default interval: whoever asks for a shorter one gets more."""
        if not self.samples:
            self._cpu = time.thread_time()  # Starting up, or waiting for a process to read, is no cost of a sample.
            return
        wanted = max(self.wanted, _SHORTEST_INTERVAL)
        share = min(_MOST, share * max(1.0, _DEFAULT_INTERVAL / wanted))
        earlier, self._cpu = self._cpu, time.thread_time()
        self._allowance.spend(self._cpu - earlier)
        # The estimate of a sample's cost at most doubles at a time. Else one dear moment, such as making a segment,
        # would stretch the interval so far that a brief process has no sample at all.
        latest = min((self._cpu - earlier) / self.samples, 3 * max(self._cost, wanted * share))
        self._cost = (self._cost + latest) / 2
        # A little slower than it can afford, so that the debt is paid off.
        slowed = 0.0 if self._allowance.is_open(share) else min(_LONGEST_SLOWED, 1.25 * self._cost / share)
        self.interval, self.samples = max(wanted, slowed), 0
