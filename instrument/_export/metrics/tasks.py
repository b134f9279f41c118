"""The tasks of one process, as metrics by name: how many are running or were killed, and what they used."""

from __future__ import annotations

import collections
import copy
import dataclasses
import re
from collections.abc import Iterator
from time import time_ns
from typing import Any, NamedTuple

from instrument._export import sources
from instrument._export.metrics import points
from instrument._export.metrics.data import Datum, Histogram, is_delta
from instrument._export.metrics.points import Metric, PointAttributes
from instrument._journal import format
from instrument._journal.model import Sample, Span, edges_of, notes_of
from instrument._journal.reader import Position
from instrument._journal.segments import Segment
from instrument._recording.journal import Journal

MAX_NAMES, _MAX_NAME = 200, 200
_MAX_ERROR_TYPES = 20
_OVERFLOW = "\0"
_OTHER_ERROR = "_OTHER"  # As the semantic conventions spell it.
_HISTOGRAMS = {
    "wall_time": points.TASK_DURATION,
    "cpu_time": points.TASK_CPU_TIME,
    "peak_memory": points.TASK_PEAK_MEMORY,
}
# The kind, no flags, and a size under 64 KiB.
_USAGE_RECORD = re.compile(b"%c\0..\0\0" % format.USAGE, re.DOTALL)


@dataclasses.dataclass
class _Named:
    """What the tasks of one name have added up to."""

    histograms: dict[str, dict[str, Histogram]] = dataclasses.field(default_factory=dict)
    """By the type of error, which is empty for a success, and then by field of `Usage`."""
    killed: int = 0

    def add(self, span: Span, *, may_grow: bool) -> None:
        error = (span.error_type or _OTHER_ERROR)[:_MAX_NAME] if span.status == "error" else ""
        is_full = len(self.histograms) >= _MAX_ERROR_TYPES or not may_grow
        if error and error not in self.histograms and is_full and not span.killed:
            error = _OTHER_ERROR
        self.killed += span.killed
        histograms, usage = self.histograms.setdefault(error, {}), span.usage
        for field, metric in _HISTOGRAMS.items():
            # The peak of a task that ran beside others is theirs too.
            if usage is None or (field == "peak_memory" and usage.overlapped):
                continue
            if (value := getattr(usage, field)) is not None:
                if field not in histograms:
                    histograms[field] = Histogram([0] * (len(metric.bounds) + 1))
                histograms[field].add(value, metric.bounds)

    def forget_deltas(self) -> None:
        """Once they have been sent, what is sent as a change starts again from nothing."""
        if is_delta(points.TASKS_KILLED):
            self.killed = 0
        if is_delta(points.TASK_DURATION):
            for histograms in self.histograms.values():
                histograms.clear()


class Tasks:
    def __init__(self, journal: Journal, saved: Any = None) -> None:
        self.journal = journal
        self._counted: Position = (0, 0)
        self._time = 0
        self._names: dict[str, _Named] = {}
        self._presumed_dead_at: Position | None = None
        """Where the journal ended when its open tasks were last sent as killed, on an inferred death."""
        if saved:
            self._counted, self._time = (int(saved["segment"]), int(saved["offset"])), int(saved["time"])
            if place := saved.get("presumed_dead_at"):
                self._presumed_dead_at = int(place[0]), int(place[1])
            for name, succeeded in saved["names"].items():
                by_error = {"": succeeded} | saved.get("failed", {}).get(name, {})
                self._names[name] = _Named(
                    {error: _restore(fields) for error, fields in by_error.items()},
                    int(saved.get("killed", {}).get(name, 0)),
                )
        self.series = sum(max(1, len(named.histograms)) for named in self._names.values())
        """About how many pairs of a name and an error type it holds."""
        self._most_series = 0

    def saved(self) -> dict[str, Any]:
        found = {
            name: {error: _save(fields) for error, fields in named.histograms.items()}
            for name, named in self._names.items()
        }
        return {
            "segment": self._counted[0],
            "offset": self._counted[1],
            "time": self._time,
            "presumed_dead_at": self._presumed_dead_at,
            "names": {name: by_error.pop("", {}) for name, by_error in found.items()},
            "failed": {name: by_error for name, by_error in found.items() if by_error},
            "killed": {name: named.killed for name, named in self._names.items() if named.killed},
        }

    def read(self, *, alive: bool, most_series: int) -> Sample | None:
        """Count the tasks that have ended since. Returns the process's counters as the last of them saw them."""
        journal, last = self.journal, None
        self._most_series = most_series
        first = max(self._counted[0], journal.position[0] + 1)
        # The latest segment has the tasks that are running. Of the others, most hold plain spans only.
        for span in journal.read(lambda number: number >= first and self._ends_a_task(number), alive=alive):
            if type(span) is Span and span.usage is not None and journal.position > self._counted:
                self._counted, last = journal.position, span
                self._count(span, self._names)
        return edges_of(last)[1] if last else None

    def _ends_a_task(self, number: int) -> bool:
        try:
            return bool(_USAGE_RECORD.search(Segment(self.journal.folder, self.journal.name, number).contents()))
        except OSError:
            return False

    def _count(self, span: Span, names: dict[str, _Named]) -> None:
        named = names[self._label(span.name, names)]
        before = max(1, len(named.histograms))
        named.add(span, may_grow=self.series < self._most_series)
        self.series += len(named.histograms) - before

    def _label(self, name: str, names: dict[str, _Named]) -> str:
        name = name[:_MAX_NAME]
        if name not in names and (len(names) >= MAX_NAMES or self.series >= self._most_series):
            name = _OVERFLOW
        if name not in names:
            names[name] = _Named()
            self.series += 1
        return name

    def take(self) -> Iterator[tuple[Metric, Datum]]:
        """The points for what has been read. Once the process has ended, call it no more."""
        journal, state = self.journal, self.journal.process.state
        # Of a process on another host, all that is known is what it last wrote.
        if state == "unknown" and journal.last_time <= self._time:
            return
        if state == "dead" and journal.position == self._presumed_dead_at:
            return
        now = time_ns() if state == "running" else journal.last_time
        still_open = () if state in ("dead", "exited") else journal.open.values()
        tasks = (span for span in still_open if notes_of(span).first is not None)
        running = collections.Counter(self._label(span.name, self._names) for span in tasks)
        # Backends keep milliseconds, and refuse a second value for the same moment.
        time = min(max(now, self._time + 1_000_000), (1 << 63) - 1)
        start = min(max(journal.process.start_time or time, 0), time)
        since, self._time = self._time or start, time
        for name, totals in (self._with_the_killed() if state == "dead" else self._names).items():
            yield from _points(name, totals, running[name], _Period(start, since, time))
        for totals in self._names.values():
            totals.forget_deltas()

    def _with_the_killed(self) -> dict[str, _Named]:
        names = self._names
        if not sources.end_is_known(self.journal):
            # If the process is only paused, its tasks will yet end. So that they count once, these go in a copy.
            names, self._presumed_dead_at = copy.deepcopy(names), self.journal.position
        for span in sources.open_spans(self.journal):
            if span.killed and span.usage is not None:
                self._count(span, names)
        return names


class _Period(NamedTuple):
    start: int
    """Of the process, where a cumulative point begins."""
    since: int
    """The time of the previous points, where a delta begins."""
    time: int

    def datum(self, metric: Metric, attributes: PointAttributes, value: float | Histogram) -> tuple[Metric, Datum]:
        return metric, Datum(attributes, self.since if is_delta(metric) else self.start, self.time, value)


def _points(name: str, totals: _Named, running: int, period: _Period) -> Iterator[tuple[Metric, Datum]]:
    named: PointAttributes = {"otel.metric.overflow": True} if name == _OVERFLOW else {"instrument.task.name": name}
    yield period.datum(points.TASKS_RUNNING, named, running)
    # Sent while it is 0 too: an alert sees no increase in a series that begins at 1.
    yield period.datum(points.TASKS_KILLED, named, totals.killed)
    for error, histograms in totals.histograms.items():
        attributes = {**named, "error.type": error} if error else named
        for field, histogram in histograms.items():
            snapshot = dataclasses.replace(histogram, buckets=histogram.buckets.copy())
            yield period.datum(_HISTOGRAMS[field], attributes, snapshot)


def _save(histograms: dict[str, Histogram]) -> dict[str, Any]:
    return {field: [list(each.buckets), each.sum, each.min, each.max] for field, each in histograms.items()}


def _restore(saved: dict[str, Any]) -> dict[str, Histogram]:
    """Without those whose buckets are an earlier version's."""
    return {
        field: Histogram([int(count) for count in buckets], *map(float, figures))
        for field, (buckets, *figures) in saved.items()
        if len(buckets) == len(_HISTOGRAMS[field].bounds) + 1
    }
