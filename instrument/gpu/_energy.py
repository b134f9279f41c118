"""A device's energy over a stretch of time: from its counter where that works, else from its power."""

# The counter moves in steps, up to this far apart, so its difference can be off by a whole step.
COUNTER_STEP_NS = 100_000_000
# Over less time than this, a step is so large a part that integrated power is likely to be nearer the truth.
_SHORT_NS = 10 * COUNTER_STEP_NS


class Energy:
    def __init__(self) -> None:
        self._first: int | None = None
        self._time = 0
        self._power: float | None = None
        self._counter: float | None = None
        self._first_power: float | None = None
        self._moved_at = self._counted_ns = 0
        # Each sum turns to None at a stretch for which nothing is known.
        self._settled: float | None = 0.0  # up to the counter's last move
        self._since: float | None = 0.0  # from power, after that
        self._integral: float | None = 0.0  # from power, all of it
        self._pending = False  # the last reading had no counter

    def add(self, time_ns: int, power: float | None, counter: float | None) -> None:
        if self._first is None:
            if power is None and counter is None:
                return
            self._first, self._first_power = time_ns, power
        else:
            ends = [watts for watts in (self._power, power) if watts is not None]
            step = sum(ends) / len(ends) * (time_ns - self._time) / 1e9 if ends else None
            self._since, self._integral = _plus(self._since, step), _plus(self._integral, step)
        self._time, self._power, self._pending = time_ns, power, counter is None
        if counter is None or counter == self._counter:
            return
        if self._counter is not None and counter > self._counter:
            self._settled = _plus(self._settled, counter - self._counter)
            self._counted_ns += time_ns - self._moved_at
        else:
            # The counter has just become ready, or a reload of the driver has reset it.
            self._settled = _plus(self._settled, self._since)
        self._counter, self._since, self._moved_at = counter, 0.0, time_ns

    def joules(self) -> float | None:
        if self._first is None or self._time == self._first:
            return None
        # A counter between two steps lags, on average, as much at the start as at the end.
        total = self._settled if self._counted_ns and not self._pending else _plus(self._settled, self._since) or None
        elapsed = self._time - self._first
        if elapsed >= _SHORT_NS or not self._integral:
            return total
        if elapsed < COUNTER_STEP_NS or total is None:
            return self._integral
        # If the two differ by more than the counter's lag explains, the readings of power missed a burst or a pause.
        early, late = ((watts or 0) * COUNTER_STEP_NS / 1e9 for watts in (self._first_power, self._power))
        return self._integral if total - early <= self._integral <= total + late else total

    def counted(self) -> float:
        """The seconds that the counter is sure to have covered."""
        return max(0, self._counted_ns - COUNTER_STEP_NS) / 1e9


def _plus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b
