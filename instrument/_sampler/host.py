"""Readings of the whole host, while any process has a `ResourceMonitor` running."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from instrument._control import board
from instrument._control.board import Board
from instrument._journal import format
from instrument._sampler.budget import Budget, Pace
from instrument._sampler.log import Log

if TYPE_CHECKING:
    from instrument._kernel.host import HostCounters


class HostReadings:
    """One series, at the shortest interval that any monitor of any process asks for."""

    def __init__(self) -> None:
        self._counters: HostCounters | None = None
        self._pace = Pace(light=True)

    def read_if_due(self, boards: Iterable[Board], log: Log, budget: Budget) -> tuple[Pace, float]:
        """Returns the series' pace and its interval, which is 0 while nobody asks."""
        asked = {each: each.number(board.HOST_ASKED) for each in boards if each.number(board.HOST_INTERVAL) > 0}
        interval = min((each.number(board.HOST_INTERVAL) for each in asked), default=0)
        if not interval:
            # A monitor that starts later does not look back over the gap.
            self._counters, self._pace = None, Pace(light=True)
            return self._pace, 0
        is_awaited = any(when > each.number(board.HOST_READ) for each, when in asked.items())
        if self._pace.take(interval, budget, anyway=is_awaited):
            self._read(interval, log, budget)
            for each, when in asked.items():
                each.set_number(board.HOST_READ, when)
        return self._pace, interval

    def _read(self, interval: float, log: Log, budget: Budget) -> None:
        from instrument._kernel.host import HostCounters  # psutil, which most runs do without

        cpu = time.process_time()
        self._counters = self._counters or HostCounters()
        now = time.monotonic_ns()
        values = {"interval": interval, **self._counters.read()}
        if self._pace.slowed:
            values["slowed"] = True
        log.write(format.facts(format.HOST, now, 0, values))
        budget.charge(interval, cpu, light=True)
