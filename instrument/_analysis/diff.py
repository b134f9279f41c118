"""The change between two runs, path by path. It works on `report --json`, so a saved report can stand for a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

Measure = Literal["time", "cpu", "memory", "growth"]
METRICS: tuple[Measure, ...] = ("time", "cpu", "memory", "growth")
USUAL_METRICS = METRICS[:3]
SIZES: tuple[Measure, ...] = ("memory", "growth")
Path = tuple[str, ...]
FIELDS = {"time": "time", "cpu": "cpu_time", "memory": "peak_memory", "growth": "memory_growth"}


class Change(NamedTuple):
    before: float | None
    after: float | None
    within_spread: bool = False
    """The change for each call is no more than the standard deviation of the calls of either run."""

    @property
    def difference(self) -> float | None:
        return None if self.before is None or self.after is None else self.after - self.before

    @property
    def ratio(self) -> float | None:
        """0.1 for a tenth more."""
        return self.difference / self.before if self.difference is not None and self.before else None


class PathChange(NamedTuple):
    path: Path
    status: Literal["both", "new", "vanished"]
    counts: tuple[int, int]
    changes: dict[Measure, Change]


class Limit(NamedTuple):
    ratio: float
    metrics: Iterable[Measure]
    least: Mapping[Measure, float]

    def exceeded(self, row: PathChange) -> list[Measure]:
        found = []
        for metric in self.metrics:
            change = row.changes[metric]
            grown = change.difference or 0
            if grown > 0 and grown >= self.least.get(metric, 0) and grown > self.ratio * (change.before or 0):
                found.append(metric)
        return found


def _number(holder: Any, *keys: str) -> float | None:
    for key in keys:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder if type(holder) in (int, float) and abs(holder) < 1e30 and math.isfinite(holder) else None


def _value(row: Any, metric: Measure) -> float | None:
    return _number(row, "total_time") if metric == "time" else _number(row, "usage", FIELDS[metric])


def _change(before: Any, after: Any, metric: Measure) -> Change:
    change = Change(_value(before, metric), _value(after, metric))
    deviations = [_number(row, "spread", FIELDS[metric], "stdev") for row in (before, after)]
    calls = _number(before, "count")
    if not change.difference or not calls or deviations == [None, None]:
        return change
    # A peak is one call's. A total that moved with the number of calls has really moved.
    if metric not in SIZES and calls != _number(after, "count"):
        return change
    each = abs(change.difference) / (1 if metric in SIZES else calls)
    return change._replace(within_spread=each <= max(deviation or 0 for deviation in deviations))


def _by_path(rows: list[dict[str, Any]]) -> dict[Path, dict[str, Any]]:
    return {tuple(map(str, row["path"])): row for row in rows}


def compare(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[PathChange]:
    """From the `spans` of two reports. In the order of the second run's tree, with vanished paths in their place."""
    old, new = _by_path(before), _by_path(after)
    order: dict[Path, tuple[int, ...]] = {}
    for at, path in sorted(enumerate(dict.fromkeys([*new, *old])), key=lambda item: len(item[1])):
        order[path] = (*order.get(path[:-1], (0,) * (len(path) - 1)), at)
    paths = sorted(order, key=order.__getitem__)
    return [
        PathChange(
            path,
            "new" if path not in old else "vanished" if path not in new else "both",
            (int(_number(old.get(path), "count") or 0), int(_number(new.get(path), "count") or 0)),
            {metric: _change(old.get(path), new.get(path), metric) for metric in METRICS},
        )
        for path in paths
    ]
