"""A device's energy over a stretch of time: from its counter where that works, else from its power."""

# The counter moves in steps, up to this far apart. Over less time it gives nothing or a whole step,
# and power times time is nearer the truth.
COUNTER_STEP_NS = 100_000_000


class Energy:
    def __init__(self) -> None:
        self._first: int | None = None
        self._time = 0
        self._power: float | None = None
        self._counter: float | None = None
        self._counted = False
        # Each sum turns to None at a stretch for which nothing is known.
        self._settled: float | None = 0.0  # up to the counter's last move
        self._since: float | None = 0.0  # from power, after that
        self._pending = False  # the last reading had no counter

    def add(self, time_ns: int, power: float | None, counter: float | None) -> None:
        if self._first is None:
            if power is None and counter is None:
                return
            self._first = time_ns
        else:
            ends = [watts for watts in (self._power, power) if watts is not None]
            step = sum(ends) / len(ends) * (time_ns - self._time) / 1e9 if ends else None
            self._since = _plus(self._since, step)
        self._time, self._power, self._pending = time_ns, power, counter is None
        if counter is None or counter == self._counter:
            return
        if self._counter is not None and counter > self._counter:
            self._settled, self._counted = _plus(self._settled, counter - self._counter), True
        else:
            # The counter has just become ready, or a reload of the driver has reset it.
            self._settled = _plus(self._settled, self._since)
        self._counter, self._since = counter, 0.0

    def joules(self) -> float | None:
        if self._first is None or self._time == self._first:
            return None
        if self._time - self._first < COUNTER_STEP_NS and self._power is not None:
            return self._power * (self._time - self._first) / 1e9
        if self._counted and not self._pending:
            return self._settled  # A counter between two steps lags as much at the start as at the end.
        return _plus(self._settled, self._since) or None


def _plus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b
