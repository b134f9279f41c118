"""A whole run, read as a stream so that memory does not grow with it."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator

from instrument._journal import format, layout, reader
from instrument._journal.model import Mark, Process, Reading, Sample, Span
from instrument._journal.segments import NewerFormat, Segment
from instrument._recording import clocks, samples, unended
from instrument._recording.journal import Journal, journals
from instrument._recording.scan import checkpoint, walk
from instrument._recording.scan.checkpoint import Checkpoint
from instrument._recording.scan.loss import dropped_with_journals
from instrument._recording.scan.walk import Progress, Walk
from instrument._recording.window import WHOLE_RUN, Window

__all__ = ["Progress", "Run", "dropped_with_journals"]


class Run:
    """`processes`, `marks`, `dropped` and `problems` are complete once `spans()` has been read to its end."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.id = os.path.basename(folder)
        self.processes: list[Process] = []
        self.marks: list[Mark] = []
        self.dropped = 0
        self._problems: dict[str, None] = {}
        self._unused_walk: Walk | None = None
        self._refuse_newer(layout.journals(folder))

    def _refuse_newer(self, segments: dict[str, list[int]]) -> None:
        version = layout.version_of(self.folder) or 0
        files = (Segment(self.folder, name, n) for name, numbers in segments.items() for n in numbers)
        # One newer version among ours, in a header that is not whole, is more likely damage.
        claims = itertools.takewhile(lambda claim: claim > format.VERSION, map(Segment.claimed_version, files))
        if (newer := list(claims)) and len(newer) == sum(map(len, segments.values())):
            version = max(version, *newer)
        if version > format.VERSION:
            raise NewerFormat(self.folder, version)

    @property
    def problems(self) -> list[str]:
        return list(self._problems)

    def checkpoint(self) -> Checkpoint | None:
        """The totals that were folded before the size cap took their segments."""
        try:
            return checkpoint.load(self.folder)
        except ValueError as error:
            self._problems[str(error)] = None
            return None

    @functools.cached_property
    def shifts(self) -> clocks.Shifts:
        """What is added to the times of hosts whose clocks are off. With several hosts, finding out takes a walk."""
        saved = self.checkpoint()
        known = saved.shifts if saved else {}
        found = {clocks.clock_of(journal.process) for journal in journals(self.folder, layout.PROGRAM)}
        if len(found | known.keys()) < 2 or found <= known.keys():
            return known
        trial = walk.whole(self.folder, known, saved)
        if (shifts := trial.infer_shifts()) == known:
            self._unused_walk = trial
        return shifts

    def walk(self, window: Window = WHOLE_RUN, progress: Progress | None = None) -> Walk:
        """The totals of the whole run, or of the time in `window`."""
        shifts = self.shifts
        if self._unused_walk is not None and not window.is_timed:
            found, self._unused_walk = self._unused_walk, None
            return found
        return walk.whole(self.folder, shifts, self.checkpoint(), window=window, progress=progress)

    def journals(self, role: str) -> list[Journal]:
        return journals(self.folder, role, shifts=self.shifts)

    def spans(self, *, marks: bool = False, progress: Progress | None = None) -> Iterator[Span]:
        """Every span, journal by journal in the order that they ended, then those that did not."""
        programs = self.journals(layout.PROGRAM)
        self.processes, self.marks = [journal.process for journal in programs], []
        self.dropped = dropped_with_journals(self.folder)
        done, total = itertools.count(1), sum(len(journal.segments) for journal in programs)
        for journal in programs:
            for item in journal.read(progress=(lambda: progress(next(done), total)) if progress else None):
                if type(item) is Span and not item._flags & format.MARK:
                    yield item
                elif marks and (mark := _as_mark(item)):
                    self.marks.append(mark)
            self.dropped += journal.dropped
            self._problems.update(dict.fromkeys(journal.problems))
        yield from (span for span in unended.spans(programs, self.shifts) if not span._flags & format.MARK)

    def samples(self) -> Iterator[Sample | Reading]:
        """Everything that the samplers recorded, each sampler's in order. Past the size cap the oldest are thinned."""
        return samples.read(self.folder, self.shifts, self._problems)


def _as_mark(item: reader.Item) -> Mark | None:
    if isinstance(item, Span):
        return Mark(item.name, item.start_time, item.attributes, item.parent_id, item.process, item.thread)
    return item if isinstance(item, Mark) else None
