"""A run in memory, as `instrument.load()` returns it."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instrument._journal.model import Mark, Process, Reading, Sample, Span, edges_of
from instrument._load import rows
from instrument._recording.processes import ProcessTree
from instrument._recording.run import Progress, Run
from instrument._units import plural


class _Snapshot(Run):
    """A run whose spans are read once, so that everything made from them agrees while the program goes on."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._spans = list(super().spans(marks=True))

    def spans(self, *, marks: bool = False, progress: Progress | None = None) -> Iterator[Span]:
        return iter(self._spans)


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
        self.id, self.path = run.id, Path(folder)
        self.spans = sorted(run.spans(), key=lambda span: (span.start_time, -span.end_time))
        self.marks = sorted(run.marks, key=lambda mark: mark.time)
        self.processes, self.dropped, self.problems = run.processes, run.dropped, run.problems
        self._process_count = ProcessTree.read(folder).count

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

    def rows(self) -> list[dict[str, Any]]:
        """One flat dict for each span, for `pandas.DataFrame` or `polars.DataFrame`."""
        return rows.of_spans(self._run)

    def table(self) -> Any:
        """The same as a `pyarrow.Table`, in order of start. It needs the extra `arrow`."""
        from instrument._load import arrow

        return arrow.table(rows.in_order(self._run))

    def sample_rows(self, task: Span | None = None) -> list[dict[str, Any]]:
        """`samples(task)` as flat dicts."""
        return rows.of_samples(self._run, self.samples(task))

    def __repr__(self) -> str:
        return f"<Recording {self.id}: {plural(len(self.spans), 'span')}, {plural(self._process_count, 'process')}>"

    def _repr_html_(self) -> str:
        from instrument._analysis.summary import summarize
        from instrument._views.html import for_notebook

        return for_notebook(summarize(self._run), self._run)
