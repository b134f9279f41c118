"""The tasks of one process, as metrics by name: how many are running or were killed, and what they used."""

from __future__ import annotations

import collections
import copy
import dataclasses
import re
from collections.abc import Iterator
from time import time_ns
from typing import Any

from instrument._export.metrics import points
from instrument._export.metrics.data import Datum, Histogram, is_delta
from instrument._export.metrics.points import Metric, PointAttributes
from instrument._export.otlp import aftermath
from instrument._journal import format, layout
from instrument._journal.model import Sample, Span, edges_of, notes_of
from instrument._journal.reader import Position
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

    def add(self, span: Span) -> None:
        error = (span.error_type or _OTHER_ERROR)[:_MAX_NAME] if span.status == "error" else ""
        if error and error not in self.histograms and len(self.histograms) >= _MAX_ERROR_TYPES and not span.killed:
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


class Tasks:
    def __init__(self, journal: Journal, saved: Any = None) -> None:
        self.journal = journal
        self._counted: Position = (0, 0)
        self._time = 0
        self._names: dict[str, _Named] = {}
        self._kills_counted = False
        if saved:
            self._counted, self._time = (int(saved["segment"]), int(saved["offset"])), int(saved["time"])
            for name, succeeded in saved["names"].items():
                by_error = {"": succeeded} | saved.get("failed", {}).get(name, {})
                self._names[name] = _Named(
                    {error: _restore(fields) for error, fields in by_error.items()},
                    int(saved.get("killed", {}).get(name, 0)),
                )

    def saved(self) -> dict[str, Any]:
        found = {
            name: {error: _save(fields) for error, fields in named.histograms.items()}
            for name, named in self._names.items()
        }
        return {
            "segment": self._counted[0],
            "offset": self._counted[1],
            "time": self._time,
            "names": {name: by_error.pop("", {}) for name, by_error in found.items()},
            "failed": {name: by_error for name, by_error in found.items() if by_error},
            "killed": {name: named.killed for name, named in self._names.items() if named.killed},
        }

    def read(self, *, alive: bool) -> Sample | None:
        """Count the tasks that have ended since. Returns the process's counters as the last of them saw them."""
        journal, last = self.journal, None
        first = max(self._counted[0], journal.position[0] + 1)
        # The latest segment has the tasks that are running. Of the others, most hold plain spans only.
        for span in journal.read(lambda number: number >= first and self._ends_a_task(number), alive=alive):
            if type(span) is Span and span.usage is not None and journal.position > self._counted:
                self._counted, last = journal.position, span
                self._names[self._label(span.name)].add(span)
        if journal.process.state == "dead" and not self._kills_counted:
            self._kills_counted = True
            for span in aftermath.spans(journal):
                if span.killed and span.usage is not None:
                    self._names[self._label(span.name)].add(span)
        return edges_of(last)[1] if last else None

    def _ends_a_task(self, number: int) -> bool:
        path = layout.segment_path(self.journal.folder, self.journal.name, number)
        try:
            return bool(_USAGE_RECORD.search(layout.read_file(path, format.MAX_SEGMENT)))
        except OSError:
            return False

    def _label(self, name: str) -> str:
        name = name[:_MAX_NAME]
        if name not in self._names:
            name = name if len(self._names) < MAX_NAMES else _OVERFLOW
            self._names.setdefault(name, _Named())
        return name

    def take(self) -> Iterator[tuple[Metric, Datum]]:
        journal, state = self.journal, self.journal.process.state
        # Of a process on another host, all that is known is what it last wrote.
        if state == "unknown" and journal.last_time <= self._time:
            return
        now = time_ns() if state == "running" else journal.last_time
        spans = () if state in ("dead", "exited") else journal.open.values()
        running = collections.Counter(self._label(span.name) for span in spans if notes_of(span).first is not None)
        # Backends keep milliseconds, and refuse a second value for the same moment.
        time = min(max(now, self._time + 1_000_000), (1 << 63) - 1)
        start = min(max(journal.process.start_time or time, 0), time)
        since, self._time = self._time or start, time
        for name, totals in self._names.items():
            named: PointAttributes = (
                {"otel.metric.overflow": True} if name == _OVERFLOW else {"instrument.task.name": name}
            )
            yield points.TASKS_RUNNING, Datum(named, start, time, running[name])
            # Sent while it is 0 too: an alert sees no increase in a series that begins at 1.
            deltas = is_delta(points.TASKS_KILLED)
            yield points.TASKS_KILLED, Datum(named, since if deltas else start, time, totals.killed)
            if deltas:
                totals.killed = 0
            for error, histograms in totals.histograms.items():
                attributes = {**named, "error.type": error} if error else named
                for field, histogram in list(histograms.items()):
                    if is_delta(metric := _HISTOGRAMS[field]):
                        yield metric, Datum(attributes, since, time, histograms.pop(field))
                    else:
                        yield metric, Datum(attributes, start, time, copy.deepcopy(histogram))


def _save(histograms: dict[str, Histogram]) -> dict[str, Any]:
    return {field: [list(each.buckets), each.sum, each.min, each.max] for field, each in histograms.items()}


def _restore(saved: dict[str, Any]) -> dict[str, Histogram]:
    """Without those whose buckets are an earlier version's."""
    return {
        field: Histogram([int(count) for count in buckets], *map(float, figures))
        for field, (buckets, *figures) in saved.items()
        if len(buckets) == len(_HISTOGRAMS[field].bounds) + 1
    }
