"""A whole run, read as a stream so that memory does not grow with it."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator

from instrument._journal import fate, format, layout, reader
from instrument._journal.model import Mark, Process, Reading, Sample, Span
from instrument._journal.reader import Journal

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
        self._journals = layout.journals(folder)
        self._refuse_newer()

    def _refuse_newer(self) -> None:
        version = layout.version_of(self.folder) or 0
        paths = (layout.segment_path(self.folder, name, n) for name, numbers in self._journals.items() for n in numbers)
        # One newer version among ours, in a header that is not whole, is more likely damage.
        claims = itertools.takewhile(lambda claim: claim > format.VERSION, map(reader.claimed_version, paths))
        if (newer := list(claims)) and len(newer) == sum(map(len, self._journals.values())):
            version = max(version, *newer)
        if version > format.VERSION:
            raise reader.NewerFormat(self.folder, version)

    @property
    def problems(self) -> list[str]:
        return list(self._problems)

    def journals(self, role: str) -> dict[str, list[int]]:
        return {name: numbers for name, numbers in self._journals.items() if name.startswith(role)}

    def spans(self, *, marks: bool = False, progress: Progress | None = None) -> Iterator[Span]:
        """Every span, journal by journal in the order that they ended, then those that did not."""
        self.processes, self.marks = [], []
        self.dropped = dropped_with_journals(self.folder)
        journals = self.journals(layout.PROGRAM)
        verdicts = {
            name: fate.judge(self.folder, reader.first_facts(self.folder, name, numbers[-1]))
            for name, numbers in journals.items()
        }
        # Listed again: a process may have begun a segment between the first listing and its death.
        self._journals = layout.journals(self.folder)
        done, total = 0, sum(map(len, journals.values()))
        unended = []
        for name, verdict in verdicts.items():
            journal = Journal(self.folder, name)
            numbers = self._journals.get(name, [])
            for count in range(len(numbers)):
                for item in journal.read(numbers[count : count + 1]):
                    if type(item) is Span and not item._flags & format.MARK:
                        yield item
                    elif marks and (mark := _as_mark(item)):
                        self.marks.append(mark)
                done += 1
                if progress:
                    progress(done, total)
            journal.process.state = fate.state_of(journal.process, verdict)
            self.processes.append(journal.process)
            self.dropped += journal.dropped
            self._problems.update(dict.fromkeys(journal.problems))
            if journal.open:
                unended.append(journal)
        yield from self._unended(unended, verdicts)

    def _unended(self, journals: list[Journal], verdicts: dict[str, fate.Fate]) -> Iterator[Span]:
        summaries = self.sample_summaries(journals) if journals else {}
        for journal in journals:
            spans = fate.close_open_spans(journal, verdicts[journal.name], summaries[journal.name], time.time_ns())
            yield from (span for span in spans if not span._flags & format.MARK)

    def sample_summaries(self, journals: list[Journal]) -> dict[str, list[Sample]]:
        """For each journal, the few samples that its open spans need: the last, and each that holds a maximum."""
        kept: dict[str, dict[str, list[Sample]]] = {journal.name: {} for journal in journals}
        for sample in self.samples():
            if isinstance(sample, Sample) and (stacks := kept.get(sample.process_id)) is not None:
                for name in ("memory", "peak_memory", "children", "threads", "time"):
                    stack, value = stacks.setdefault(name, []), getattr(sample, name) or 0
                    while stack and stack[-1].time <= sample.time and (getattr(stack[-1], name) or 0) <= value:
                        stack.pop()
                    stack.append(sample)
        return {name: [s for stack in stacks.values() for s in stack] for name, stacks in kept.items()}

    def samples(self) -> Iterator[Sample | Reading]:
        """Everything that the samplers recorded, each sampler's in order."""
        for name, numbers in self.journals(layout.SAMPLER).items():
            journal = Journal(self.folder, name)
            yield from (item for item in journal.read(numbers) if isinstance(item, Sample | Reading))
            self._problems.update(dict.fromkeys(journal.problems))


def dropped_with_journals(folder: str) -> int:
    """Spans of journals that retention removed altogether, here or on a host that they were gathered from."""
    names = (name for name in layout.names_in(folder) if name.startswith(layout.DROPPED) and not name.endswith(".tmp"))
    return sum(layout.read_count(os.path.join(folder, name), "spans") for name in names)


def _as_mark(item: reader.Item) -> Mark | None:
    if isinstance(item, Span):
        return Mark(item.name, item.start_time, item.attributes, item.parent_id, item.process, item.thread)
    return item if isinstance(item, Mark) else None
