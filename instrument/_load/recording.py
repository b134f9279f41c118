"""A run in memory, as `instrument.load()` returns it."""

from __future__ import annotations

import bisect
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instrument._analysis.summary import summarize
from instrument._journal.model import Mark, Process, Reading, Sample, Span, edges_of
from instrument._load import rows
from instrument._recording.run import Run
from instrument._recording.table import RowOptions, Table
from instrument._units import plural

_BATCH = 1 << 14


class _Snapshot(Run):
    """A run whose samples are read only once, so that they stay as they were while the program goes on."""

    @functools.cached_property
    def _samples(self) -> list[Sample | Reading]:
        return list(super().samples())

    def samples(self) -> Iterator[Sample | Reading]:
        return iter(self._samples)


class Recording:
    id: str
    path: Path
    spans: list[Span]
    """In the order that they began, tasks and killed spans included."""
    marks: list[Mark]
    processes: list[Process]
    dropped: int
    """Spans that are missing, through the size cap, a full disk or damage."""
    problems: list[str]
    """What could not be read."""

    def __init__(self, folder: str) -> None:
        self._run = run = _Snapshot(folder)
        self._summary = summary = summarize(run, rows=RowOptions(most_marks=sys.maxsize, edges=True))
        self._by_start = summary.table.by_start()
        self._process_count = summary.tree.count
        self.id, self.path = run.id, Path(folder)
        self.spans = list(map(summary.table.span, self._by_start))
        self.marks = sorted(summary.table.marks, key=lambda mark: mark.time)
        self.processes, self.dropped, self.problems = summary.processes, summary.dropped, summary.problems
        # The samples of a run that has ended can wait until they are asked for.
        if summary.was_live:
            run.samples()

    @property
    def tasks(self) -> list[Span]:
        return [span for span in self.spans if span.usage is not None]

    def task(self, name: str) -> Span:
        """The latest task of this name."""
        for span in reversed(self.tasks):
            if span.name == name:
                return span
        raise KeyError(f"no task named {name!r} in run {self.id}")

    @functools.cached_property
    def _sampled(self) -> tuple[dict[str, list[Sample]], list[Reading]]:
        samples: dict[str, list[Sample]] = {}
        readings = []
        for item in sorted(self._run.samples(), key=lambda item: item.time):
            if isinstance(item, Sample):
                samples.setdefault(item.process_id, []).append(item)
            else:
                readings.append(item)
        return samples, readings

    def samples(self, task: Span | None = None) -> list[Sample]:
        """Every sample of the run, or those of one task between its first record and its final one."""
        if task is None:
            return sorted((s for samples in self._sampled[0].values() for s in samples), key=lambda s: s.time)
        first, final = edges_of(task)
        samples = self._sampled[0].get(task.process.id, [])
        start = bisect.bisect_left(samples, first.time if first else task.start_time, key=lambda s: s.time)
        end = bisect.bisect_right(samples, final.time if final else task.end_time, key=lambda s: s.time)
        return [sample for sample in (first, *samples[start:end], final) if sample is not None]

    @property
    def readings(self) -> list[Reading]:
        """Samples of whole hosts and of GPUs."""
        return self._sampled[1]

    def _batches(self) -> Iterator[Table]:
        for first in range(0, len(self._by_start), _BATCH):
            yield self._summary.table.select(self._by_start[first : first + _BATCH])

    def rows(self) -> list[dict[str, Any]]:
        """One flat dict for each span, in order of start, as for `pandas.DataFrame`."""
        return [row for batch in self._batches() for row in rows.of_spans(self.id, batch)]

    def table(self) -> Any:
        """The same as a `pyarrow.Table`, as for `polars.DataFrame`. It needs the extra `arrow`."""
        from instrument._load import arrow

        return arrow.whole(self.id, self._batches())

    def sample_rows(self, task: Span | None = None) -> list[dict[str, Any]]:
        """`samples(task)` as flat dicts."""
        return rows.of_samples(self.id, self.processes, self.samples(task))

    def __repr__(self) -> str:
        return f"<Recording {self.id}: {plural(len(self.spans), 'span')}, {plural(self._process_count, 'process')}>"

    def _repr_html_(self) -> str:
        from instrument._views.html import for_notebook

        return for_notebook(self._summary, self._run)
