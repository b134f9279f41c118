"""How the calls of one path differ from each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul, sub
from typing import NamedTuple

from instrument._analysis.summary import Node
from instrument._recording.table import Table


class Spread(NamedTuple):
    min: float
    median: float
    p95: float
    p99: float
    max: float
    stdev: float | None
    """None for a single call."""


def spread(values: Sequence[float], scale: float = 1) -> Spread:
    """Percentiles are by nearest rank, so each is a value that really occurred."""
    ordered, count = sorted(values), len(values)
    variance = (count * sum(map(mul, ordered, ordered)) - sum(ordered) ** 2) / (count * max(1, count - 1))
    low, median, p95, p99, high = (ordered[max(0, math.ceil(p * count) - 1)] / scale for p in (0, 0.5, 0.95, 0.99, 1))
    return Spread(low, median, p95, p99, high, math.sqrt(max(0, variance)) / scale if count > 1 else None)


def of_times(table: Table, node: Node) -> Spread:
    """In seconds."""
    ends, starts = map(table.ends.__getitem__, node.rows), map(table.starts.__getitem__, node.rows)
    return spread(list(map(sub, ends, starts)), 1e9)


def of_usage(table: Table, node: Node, field: str) -> Spread | None:
    usages = filter(None, map(table.usage, node.rows)) if node.usage else ()
    values = [value for usage in usages if (value := getattr(usage, field)) is not None]
    return spread(values) if values else None
