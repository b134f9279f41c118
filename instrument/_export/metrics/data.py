"""Metrics as they are handed to a destination, and the standard variables that shape them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from instrument._export.metrics.points import Attributes, Metric
from instrument._journal.attributes import Value
from instrument._settings import variable

_DEFAULT_INTERVAL, _SHORTEST_INTERVAL = 5.0, 0.05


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
    attributes: Attributes
    start: int
    time: int
    value: float | Histogram


class Group(NamedTuple):
    """The metrics of one resource."""

    resource: Mapping[str, Value]
    metrics: dict[Metric, list[Datum]]


def interval() -> float:
    try:
        seconds = float(variable("OTEL_METRIC_EXPORT_INTERVAL")) / 1000
    except ValueError:
        return _DEFAULT_INTERVAL
    # The SDK takes "inf" to mean only at a flush.
    return min(max(seconds, _SHORTEST_INTERVAL), 1e6) if seconds > 0 else _DEFAULT_INTERVAL


def is_delta(metric: Metric) -> bool:
    """Our counters are observed, not incremented, so `lowmemory` leaves them cumulative."""
    preference = variable("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE").lower()
    return metric.kind in {"delta": ("counter", "histogram"), "lowmemory": ("histogram",)}.get(preference, ())
