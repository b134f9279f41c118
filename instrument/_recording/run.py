"""A whole run, read as a stream so that memory does not grow with it."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator

from instrument._journal import format, layout, reader
from instrument._journal.model import Mark, Process, Reading, Sample, Span
from instrument._recording import clocks, unended
from instrument._recording.journal import Journal, journals
from instrument._recording.table import Table

Progress = Callable[[int, int], None]
"""Called with the segments read so far, and all of them."""


class Run:
    """`processes`, `marks`, `dropped` and `problems` are complete once `spans()` has been read to its end."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.id = os.path.basename(folder)
        self.processes: list[Process] = []
        self.marks: list[Mark] = []
        self.dropped = 0
        self._problems: dict[str, None] = {}
        self._refuse_newer(layout.journals(folder))

    def _refuse_newer(self, segments: dict[str, list[int]]) -> None:
        version = layout.version_of(self.folder) or 0
        paths = (layout.segment_path(self.folder, name, n) for name, numbers in segments.items() for n in numbers)
        # One newer version among ours, in a header that is not whole, is more likely damage.
        claims = itertools.takewhile(lambda claim: claim > format.VERSION, map(reader.claimed_version, paths))
        if (newer := list(claims)) and len(newer) == sum(map(len, segments.values())):
            version = max(version, *newer)
        if version > format.VERSION:
            raise reader.NewerFormat(self.folder, version)

    @property
    def problems(self) -> list[str]:
        return list(self._problems)

    @functools.cached_property
    def shifts(self) -> clocks.Shifts:
        """What is added to the times of hosts whose clocks are off. With several hosts, finding out takes a reading."""
        programs = journals(self.folder, layout.PROGRAM)
        if len({clocks.clock_of(journal.process) for journal in programs}) < 2:
            return {}
        ended = (item for journal in programs for item in journal.read() if type(item) is Span)
        return clocks.infer(Table(itertools.chain(ended, unended.spans(programs))))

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
        """Everything that the samplers recorded, each sampler's in order."""
        for journal in self.journals(layout.SAMPLER):
            yield from (item for item in journal.read() if isinstance(item, Sample | Reading))
            self._problems.update(dict.fromkeys(journal.problems))


def dropped_with_journals(folder: str) -> int:
    """Spans of journals that retention removed altogether, here or on a host that they were gathered from."""
    names = (name for name in layout.names_in(folder) if name.startswith(layout.DROPPED) and not name.endswith(".tmp"))
    return sum(layout.read_count(os.path.join(folder, name), "spans") for name in names)


def _as_mark(item: reader.Item) -> Mark | None:
    if isinstance(item, Span):
        return Mark(item.name, item.start_time, item.attributes, item.parent_id, item.process, item.thread)
    return item if isinstance(item, Mark) else None
