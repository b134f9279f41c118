"""The change between two runs, path by path. It works on `report --json`, so a saved report can stand for a run."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from instrument._analysis import sensitivity
from instrument._analysis.sensitivity import SampledCpu, Sensitivity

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
    cpu_wait: Change
    """The part of its time that was spent waiting for a CPU."""
    cpu_wait_error: Change
    cpu_speed: Change
    """Of the cores that it ran on. Neither side has one unless they can be compared."""
    cpu_speed_unit: object
    computing_time: Change
    """The part of its time that depends on that speed."""
    sensitivity: Sensitivity
    """How much it does so, in the second run."""
    peaks_exact: tuple[bool, bool]
    """Otherwise that run's peak and growth are lower bounds."""
    hidden_memory: tuple[float, float]
    """The bytes by which each run's true peak may be higher than its figure. Infinite if that is not known."""


def number_in(holder: Any, *keys: str) -> float | None:
    for key in keys:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder if type(holder) in (int, float) and abs(holder) < 1e30 and math.isfinite(holder) else None


def value_of(row: Any, metric: Measure) -> float | None:
    return number_in(row, "total_time") if metric == "time" else number_in(row, "usage", FIELDS[metric])


def _change(before: Any, after: Any, metric: Measure) -> Change:
    change = Change(value_of(before, metric), value_of(after, metric))
    deviations = [number_in(row, "spread", FIELDS[metric], "stdev") for row in (before, after)]
    calls = number_in(before, "count")
    if not change.difference or not calls or deviations == [None, None]:
        return change
    # A peak is one call's. A total that moved with the number of calls has really moved.
    if metric not in SIZES and calls != number_in(after, "count"):
        return change
    each = abs(change.difference) / (1 if metric in SIZES else calls)
    return change._replace(within_spread=each <= max(deviation or 0 for deviation in deviations))


def _speeds(before: Any, after: Any) -> Change:
    if not before or not after or before.get("cpu_speed_unit") != after.get("cpu_speed_unit"):
        return Change(None, None)
    return Change(number_in(before, "cpu_speed"), number_in(after, "cpu_speed"))


def sensitivity_of(row: Any) -> Sensitivity:
    sampled = SampledCpu(number_in(row, "cpu_with_gil") or 0.0, number_in(row, "cpu_without_gil") or 0.0)
    return sensitivity.of(sampled, max(number_in(row, "computing_time") or 0.0, value_of(row, "cpu") or 0.0))


def _is_exact(row: Any) -> bool:
    """The first release's summaries do not say. Its tasks had exact peaks unless they were told not to."""
    return ((row or {}).get("usage") or {}).get("peak_exact") is not False


def hidden_memory(row: Any) -> float:
    """By how much a path's true peak may be above its figure.

    A task below its process's earlier high can hide a spike up to that high. A task with subprocesses is marked as a
    lower bound too, but has each process's own high-water mark in it, and no run could measure it better.
    """
    if _is_exact(row) or number_in(row, "usage", "max_children"):
        return 0.0
    at_most, peak = number_in(row, "peak_at_most"), value_of(row, "memory")
    return math.inf if at_most is None or peak is None else max(0.0, at_most - peak)


def by_path(rows: list[dict[str, Any]]) -> dict[Path, dict[str, Any]]:
    return {tuple(map(str, row["path"])): row for row in rows}


def compare(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[PathChange]:
    """From the `spans` of two reports. In the order of the second run's tree, with vanished paths in their place."""
    old, new = by_path(before), by_path(after)
    order: dict[Path, tuple[int, ...]] = {}
    for at, path in sorted(enumerate(dict.fromkeys([*new, *old])), key=lambda item: len(item[1])):
        order[path] = (*order.get(path[:-1], (0,) * (len(path) - 1)), at)
    paths = sorted(order, key=order.__getitem__)
    return [
        PathChange(
            path,
            "new" if path not in old else "vanished" if path not in new else "both",
            (int(number_in(old.get(path), "count") or 0), int(number_in(new.get(path), "count") or 0)),
            {metric: _change(old.get(path), new.get(path), metric) for metric in METRICS},
            Change(number_in(old.get(path), "cpu_wait"), number_in(new.get(path), "cpu_wait")),
            Change(number_in(old.get(path), "cpu_wait_error"), number_in(new.get(path), "cpu_wait_error")),
            _speeds(old.get(path), new.get(path)),
            new.get(path, {}).get("cpu_speed_unit"),
            Change(number_in(old.get(path), "computing_time"), number_in(new.get(path), "computing_time")),
            sensitivity_of(new.get(path)),
            (_is_exact(old.get(path)), _is_exact(new.get(path))),
            (hidden_memory(old.get(path)), hidden_memory(new.get(path))),
        )
        for path in paths
    ]
