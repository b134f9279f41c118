"""What the next run of a job will need, judged from what its runs have needed so far.

Memory and wall time are forecast alike, from one value for each run, the oldest first.
`benchmarks/next_request.py` shows how often the result holds the next run, and how much it wastes.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

COVERED_RUNS = 10
# A run is an outlier if it needed this many times as much as any other.
_OUTLIER, _FEWEST_OTHERS = 1.5, 4
# Three runs often rise by chance, so they make a trend only if their two steps are within this factor of each other.
_FEWEST_FOR_A_TREND, _EVEN_STEPS = 3, 1.2
# Over its runs a trend rises by this share of the first, and this share of all pairs of runs show the rise.
_LEAST_RISE, _PAIRS_THAT_RISE = 0.1, 0.9


class Trend(NamedTuple):
    runs: int
    first: float
    latest: float
    next: float

    @property
    def per_run(self) -> float:
        return (self.latest - self.first) / (self.runs - 1)


class Forecast(NamedTuple):
    """Runs are given by their index."""

    covered: list[int]
    """The recent runs, any of which the next may be like."""
    largest: int
    """Of those."""
    outlier: int | None
    """A recent run that is not covered."""
    trend: Trend | None


def forecast(values: Sequence[float], least_rise: float) -> Forecast:
    """Growth of less than `least_rise` in all is no trend."""
    recent = list(range(len(values)))[-COVERED_RUNS:]
    outlier = _outlier(values)
    covered = [index for index in recent if index != outlier]
    largest = max(reversed(covered), key=values.__getitem__)
    trend = _trend([(index, values[index]) for index in covered], least_rise)
    return Forecast(covered, largest, outlier if outlier in recent else None, trend)


def _outlier(values: Sequence[float]) -> int | None:
    """A large run that has come twice, such as a weekly one, is no outlier. So all of the history counts here."""
    if len(values) <= _FEWEST_OTHERS:
        return None
    largest, second = sorted(range(len(values)), key=values.__getitem__, reverse=True)[:2]
    # The latest run may be the first of a new size.
    has_passed = largest < len(values) - 1
    stands_alone = values[largest] >= _OUTLIER * values[second]
    return largest if stands_alone and has_passed else None


_Points = Sequence[tuple[int, float]]
"""Each run's index and value."""


def _trend(points: _Points, least_rise: float) -> Trend | None:
    """The longest steady rise that goes on to the latest run."""
    for start in range(len(points) - _FEWEST_FOR_A_TREND + 1):
        rising = points[start:]
        first, latest = rising[0][1], rising[-1][1]
        # Among noisy runs a few rise by chance. They do not also leave all the earlier ones behind.
        passed = max((value for _, value in points[:start]), default=0)
        if latest - max(first, passed) >= max(least_rise, _LEAST_RISE * first) and _rises_steadily(rising):
            return Trend(rising[-1][0] - rising[0][0] + 1, first, latest, _one_ahead(rising))
    return None


def _slopes(points: _Points) -> list[float]:
    return [(after - before) / (last - first) for (first, before), (last, after) in itertools.combinations(points, 2)]


def _rises_steadily(points: _Points) -> bool:
    """Unlike one step up, or a rise that has levelled off."""
    slopes = _slopes(points)
    if len(points) == _FEWEST_FOR_A_TREND:
        return 0 < max(slopes) <= _EVEN_STEPS * min(slopes)
    least = statistics.median(slopes) / 3
    still_rising = statistics.median(_slopes(points[-3:])) >= least
    return least > 0 and still_rising and sum(slope >= least for slope in slopes) >= _PAIRS_THAT_RISE * len(slopes)


class _Line(NamedTuple):
    """A straight line by Theil and Sen's method, which one stray point does not tilt."""

    slope: float
    intercept: float

    @classmethod
    def through(cls, points: _Points) -> _Line:
        slope = statistics.median(_slopes(points))
        return cls(slope, statistics.median(value - slope * index for index, value in points))

    def at(self, index: int) -> float:
        return self.intercept + self.slope * index


def _one_ahead(points: _Points) -> float:
    """A job grows by an amount each run, or by a factor. Whichever fits its runs better is taken."""
    _, value = points[-1]
    line = _Line.through(points)
    logarithmic = _Line.through([(index, math.log(each)) for index, each in points])
    off_the_line = sum(abs(each - line.at(index)) for index, each in points)
    off_the_curve = sum(abs(each - math.exp(logarithmic.at(index))) for index, each in points)
    if off_the_curve < off_the_line:
        return value * math.exp(logarithmic.slope)
    return value + line.slope
