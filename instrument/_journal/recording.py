"""A run in memory, as `instrument.load()` returns it."""

from __future__ import annotations

import bisect
import functools
from pathlib import Path

from instrument._journal.model import Mark, Process, Reading, Sample, Span
from instrument._journal.run import Run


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
        self._run = run = Run(folder)
        self.id, self.path = run.id, Path(folder)
        self.spans = sorted(run.spans(marks=True), key=lambda span: (span.start_time, -span.end_time))
        self.marks = sorted(run.marks, key=lambda mark: mark.time)
        self.processes, self.dropped, self.problems = run.processes, run.dropped, run.problems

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
        first, final = task._edge(task._notes.first), task._edge(task._notes.final)
        samples = self._sampled[0].get(task.process.id, [])
        start = bisect.bisect_left(samples, first.time if first else task.start_time, key=lambda s: s.time)
        end = bisect.bisect_right(samples, final.time if final else task.end_time, key=lambda s: s.time)
        return [sample for sample in (first, *samples[start:end], final) if sample is not None]

    @property
    def readings(self) -> list[Reading]:
        """Samples of whole hosts and of GPUs."""
        return self._sampled[1]

    def __repr__(self) -> str:
        return f"<Recording {self.id}: {len(self.spans)} spans, {len(self.processes)} processes>"
