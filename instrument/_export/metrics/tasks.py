"""The tasks of one process, as metrics by name: how many are running, and what those that ended used."""

from __future__ import annotations

import collections
import copy
import re
from collections.abc import Iterator
from time import time_ns
from typing import Any

from instrument._export.metrics import points
from instrument._export.metrics.data import Datum, Histogram, is_delta
from instrument._export.metrics.points import Metric, PointAttributes
from instrument._journal import format, layout
from instrument._journal.model import Sample, Span, edges_of, notes_of
from instrument._journal.reader import Position
from instrument._recording.journal import Journal

MAX_NAMES, _MAX_NAME = 200, 200
_OVERFLOW = "\0"
_HISTOGRAMS = {
    "wall_time": points.TASK_DURATION,
    "cpu_time": points.TASK_CPU_TIME,
    "peak_memory": points.TASK_PEAK_MEMORY,
}
# The kind, no flags, and a size under 64 KiB.
_USAGE_RECORD = re.compile(b"%c\0..\0\0" % format.USAGE, re.DOTALL)


class Tasks:
    def __init__(self, journal: Journal, saved: Any = None) -> None:
        self.journal = journal
        self._counted: Position = (0, 0)
        self._time = 0
        self._names: dict[str, dict[str, Histogram]] = {}
        if saved:
            self._counted, self._time = (int(saved["segment"]), int(saved["offset"])), int(saved["time"])
            for name, histograms in saved["names"].items():
                self._names[name] = {field: _restore(field, *values) for field, values in histograms.items()}

    def saved(self) -> dict[str, Any]:
        names = {
            name: {field: [list(h.buckets), h.sum, h.min, h.max] for field, h in histograms.items()}
            for name, histograms in self._names.items()
        }
        return {"segment": self._counted[0], "offset": self._counted[1], "time": self._time, "names": names}

    def read(self, *, alive: bool) -> Sample | None:
        """Count the tasks that have ended since. Returns the process's counters as the last of them saw them."""
        journal, last = self.journal, None
        first = max(self._counted[0], journal.position[0] + 1)
        # The latest segment has the tasks that are running. Of the others, most hold plain spans only.
        for span in journal.read(lambda number: number >= first and self._ends_a_task(number), alive=alive):
            if type(span) is Span and span.usage is not None and journal.position > self._counted:
                self._counted, last, usage = journal.position, span, span.usage
                histograms = self._names[self._label(span.name)]
                for field, metric in _HISTOGRAMS.items():
                    if (value := getattr(usage, field)) is not None:
                        if field not in histograms:
                            histograms[field] = Histogram([0] * (len(metric.bounds) + 1))
                        histograms[field].add(value, metric.bounds)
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
            self._names.setdefault(name, {})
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
        for name, histograms in self._names.items():
            named: PointAttributes = (
                {"otel.metric.overflow": True} if name == _OVERFLOW else {"instrument.task.name": name}
            )
            yield points.TASKS_RUNNING, Datum(named, start, time, running[name])
            for field, histogram in list(histograms.items()):
                if is_delta(metric := _HISTOGRAMS[field]):
                    yield metric, Datum(named, since, time, histograms.pop(field))
                else:
                    yield metric, Datum(named, start, time, copy.deepcopy(histogram))


def _restore(field: str, buckets: list[Any], *figures: Any) -> Histogram:
    if len(buckets) != len(_HISTOGRAMS[field].bounds) + 1:
        raise ValueError("other buckets")
    return Histogram([int(count) for count in buckets], *map(float, figures))
