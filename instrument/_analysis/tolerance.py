"""Which changes fail `diff --fail-over`, and why the others that are over its percentage do not."""

from __future__ import annotations

import enum
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from instrument._analysis import cpu_speed, diff
from instrument._analysis.diff import SIZES, Measure, Path, PathChange

USUAL_LEAST: dict[Measure, float] = {"time": 0.1, "cpu": 0.1, "memory": 10 << 20, "growth": 1 << 20}
# Three standard deviations of a normal distribution, in median distances from the median.
_USUAL_DISTANCES = 4.5


class Outcome(enum.Enum):
    """Of a figure that grew by more than the percentage. The values are those of `diff --json`."""

    REGRESSION = "regression"
    TOO_SMALL = "too_small"
    SLOWER_MACHINE = "slower_machine"
    WITHIN_HISTORY = "within_history"
    NOT_KNOWN = "not_known"
    """The figure before is a lower bound, and the true one may have been as high."""


class Judged(NamedTuple):
    row: PathChange
    metric: Measure
    outcome: Outcome


class Limit(NamedTuple):
    ratio: float
    metrics: Sequence[Measure]
    least: Mapping[Measure, float]
    """The smallest change that counts. With 0, nothing is ignored: not a slower machine, nor the history's spread."""

    def is_over(self, before: float, after: float) -> bool:
        return after > before and after - before > self.ratio * before

    def is_strict(self, metric: Measure) -> bool:
        return self.least[metric] == 0

    def matters(self, metric: Measure, before: float, after: float) -> bool:
        return self.is_over(before, after) and after - before >= self.least[metric]


def judge(rows: list[PathChange], limit: Limit, history: Sequence[list[dict[str, Any]]]) -> list[Judged]:
    """`history` has the `spans` of each run of which the first side is the median."""
    earlier = [diff.by_path(spans) for spans in history]
    found = []
    for row in rows:
        for metric in limit.metrics:
            if outcome := _outcome(row, metric, limit, earlier):
                found.append(Judged(row, metric, outcome))
    return found


def _outcome(row: PathChange, metric: Measure, limit: Limit, earlier: list[dict[Path, Any]]) -> Outcome | None:
    before, after, _ = row.changes[metric]
    if before is None or after is None:
        return None
    is_strict, leaves_out_waits = limit.is_strict(metric), _leaves_out_waits(row, metric, limit)
    own_before, own_after = before, after
    if leaves_out_waits:
        own_before, own_after = _without_waits(row, before, after)
    if not is_strict:
        own_after = _at_the_baselines_speed(row, metric, own_after)

    if not limit.matters(metric, own_before, own_after):
        if limit.matters(metric, before, after):
            return Outcome.SLOWER_MACHINE
        return Outcome.TOO_SMALL if limit.is_over(before, after) else None
    usual = _values(row, metric, earlier, without_waits=leaves_out_waits)
    if own_after <= _usual_ceiling(usual) and not is_strict:
        return Outcome.WITHIN_HISTORY
    if metric in SIZES and not limit.matters(metric, before + row.hidden_memory[0], after):
        return Outcome.NOT_KNOWN
    return Outcome.REGRESSION


def _leaves_out_waits(row: PathChange, metric: Measure, limit: Limit) -> bool:
    """A baseline from a crowded machine must not hide slower code either, so the waits come off both sides."""
    return metric == "time" and row.cpu_wait.after is not None and not limit.is_strict(metric)


def _at_the_baselines_speed(row: PathChange, metric: Measure, after: float) -> float:
    """A slower CPU excuses the most that such code loses to one. A faster one counts for the least that it gains."""
    return after - max(_lost_to_the_cpu(row, metric, exponent) for exponent in row.sensitivity)


def _lost_to_the_cpu(row: PathChange, metric: Measure, exponent: float) -> float:
    computing = {"time": row.computing_time.after, "cpu": row.changes["cpu"].after}.get(metric)
    return cpu_speed.seconds_lost(computing, row.cpu_speed.after, row.cpu_speed.before, exponent)


def _without_waits(row: PathChange, before: float, after: float) -> tuple[float, float]:
    """The error of each wait is counted against finding a regression.

    That of the first counts only as far as it was the longer wait, since only then can it make one up. Then it
    counts twice: threads that take turns with the GIL all wait for a CPU, and their estimate is too high.
    """
    old_wait, new_wait = (seconds or 0.0 for seconds in row.cpu_wait[:2])
    old_error, new_error = (seconds or 0.0 for seconds in row.cpu_wait_error[:2])
    longer_by = 1 - new_wait / old_wait if old_wait > new_wait else 0.0
    return before - old_wait + 2 * old_error * longer_by, after - new_wait - new_error


def _values(row: PathChange, metric: Measure, earlier: list[dict[Path, Any]], *, without_waits: bool) -> list[float]:
    """Those of the earlier runs. One whose CPU was slower than the baseline's must not widen the spread."""
    found = []
    for old in (rows.get(row.path) for rows in earlier):
        value = diff.value_of(old, metric)
        if value is None:
            continue
        computing = {"time": diff.number_in(old, "computing_time"), "cpu": value}.get(metric)
        is_comparable = old is not None and old.get("cpu_speed_unit") == row.cpu_speed_unit
        speed = diff.number_in(old, "cpu_speed") if is_comparable else None
        lost = max(0.0, cpu_speed.seconds_lost(computing, speed, row.cpu_speed.before, diff.sensitivity_of(old).most))
        wait = diff.number_in(old, "cpu_wait") if without_waits else None
        found.append(value - lost - (wait or 0.0))
    return found


def _usual_ceiling(values: list[float]) -> float:
    """The top of their spread.

    One run that stands far above the rest does not raise it: that may be yesterday's regression, or a cold cache.
    """
    if len(values) < 2:
        return 0.0
    *_, second_highest, highest = sorted(values)
    median = statistics.median(values)
    distance = statistics.median(abs(value - median) for value in values)
    return max(second_highest, min(median + _USUAL_DISTANCES * distance, highest + distance))


def may_hide_a_spike(row: PathChange, limit: Limit) -> bool:
    """Whether a path passed on a lower bound, above which there is room for a regression."""
    for metric in set(limit.metrics).intersection(SIZES):
        before, after, _ = row.changes[metric]
        if before is None or after is None or limit.matters(metric, before, after):
            continue
        if limit.matters(metric, before, after + row.hidden_memory[1]):
            return True
    return False


def may_hide_slower_code(row: PathChange, limit: Limit) -> bool:
    """Whether a path passed on a faster CPU, and is a regression if it gained the most that such code does."""
    for metric in set(limit.metrics).difference(SIZES):
        before, after, _ = row.changes[metric]
        # A strict gate judges the figures as they were measured.
        if before is None or after is None or limit.is_strict(metric):
            continue
        if _leaves_out_waits(row, metric, limit):
            before, after = _without_waits(row, before, after)
        has_passed = not limit.matters(metric, before, _at_the_baselines_speed(row, metric, after))
        if has_passed and limit.matters(metric, before, after - _lost_to_the_cpu(row, metric, row.sensitivity.most)):
            return True
    return False
