"""Metrics as they are handed to a destination, and the standard variables that shape them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from instrument._export.metrics.points import Metric, Point, PointAttributes
from instrument._export.otlp import variables
from instrument._export.otlp.outcome import Outcome
from instrument._journal.attributes import Value
from instrument._settings import variable

_SHORTEST_INTERVAL = 0.05


@dataclass
class Histogram:
    buckets: list[int]
    sum: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    def add(self, value: float, bounds: Sequence[float]) -> None:
        self.buckets[bisect.bisect_left(bounds, value)] += 1
        self.sum += value
        self.min, self.max = min(self.min, value), max(self.max, value)


class Datum(NamedTuple):
    attributes: PointAttributes
    start: int
    time: int
    value: float | Histogram


class ResourceData(NamedTuple):
    resource: Mapping[str, Value]
    metrics: dict[Metric, list[Datum]]
    scope: str = "instrument"


MetricDestination = Callable[[Sequence[ResourceData]], Outcome]


@dataclass
class Counters:
    """Turns the successive points of one subject into data, as totals or as deltas."""

    start: int
    last: dict[str, tuple[int, float]]
    """The time and the total of each counter when it was last stamped."""

    def stamp(self, found: Mapping[str, Point], time: int, cumulative: bool = False) -> Iterator[tuple[Metric, Datum]]:
        self.start = self.start or time
        for key, point in found.items():
            since, before = self.last.get(key, (time, point.value))
            if point.metric.kind == "counter":
                self.last[key] = time, point.value
            if cumulative or not is_delta(point.metric):
                yield point.metric, Datum(point.attributes, self.start, time, point.value)
            elif time > since:
                yield point.metric, Datum(point.attributes, since, time, max(point.value, before) - before)


def interval(default: float = 5.0) -> float:
    """The SDK takes "inf" to mean only at a flush, and so does a very long one."""
    return max(variables.duration("OTEL_METRIC_EXPORT_INTERVAL", default), _SHORTEST_INTERVAL)


def is_delta(metric: Metric) -> bool:
    """Our counters are observed, not incremented, so `lowmemory` leaves them cumulative."""
    preference = variable("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE").lower()
    return metric.kind in {"delta": ("counter", "histogram"), "lowmemory": ("histogram",)}.get(preference, ())
