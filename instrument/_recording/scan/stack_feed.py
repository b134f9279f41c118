"""Joins sampled stacks to the spans that were open on their threads, as a walk passes their time.

The samples of all hosts first go through one `Division`, which gives each its part of the wall clock. A sample says
that a thread stayed at one stack for a stretch of time, in which many spans may come and go. So the feed takes turns
with the journals, and at each turn gives the time until the next to the span that is open just then.
"""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from instrument._journal import processes as process_list
from instrument._recording.checkpoint import Checkpoint
from instrument._recording.journal import Journal
from instrument._recording.scan import bounds
from instrument._recording.scan.scanner import DONE, NEVER, Scanner
from instrument._recording.scan.slices import Slicer
from instrument._recording.scan.totals import Node
from instrument._recording.stacks import stretches
from instrument._recording.stacks.division import Divided, Division
from instrument._recording.stacks.places import Activity, Figures
from instrument._recording.stacks.reader import StackSample, is_stack_journal
from instrument._recording.stacks.stretches import HostStacks, StackPlace

# A stack that lasts is looked at no more often than it was sampled, and at most so many times.
_SHORTEST_STEP_NS, _MOST_STEPS = 10_000_000, 32
# With many threads, the step grows by the shortest one for every so many.
_THREADS_PER_STEP = 4


class Sampling(NamedTuple):
    """What a walk knows of the stacks of all hosts together. A checkpoint stores these in this order."""

    divided_until: int = 0
    rounds: int = 0
    sampled_ns: int = 0
    """How many times stacks were read, and over how long."""


class _Pending(NamedTuple):
    time: int
    """From here on, the sample is yet to be joined."""
    order: int
    divided: Divided


class StackFeed:
    def __init__(
        self,
        journals: Sequence[Journal],
        scanner: Scanner,
        saved: Checkpoint | None,
        stop: int,
        grew: Callable[[int], object],
    ) -> None:
        """`journals` are the samplers', and `stop` is where a fold will stop.

        `grew` is told the bytes of each stack that is new to its node.
        """
        self._scanner, self._stop, self._grew = scanner, stop, grew
        self.slicer: Slicer | None = None
        """Set it before the walk runs, to learn also when each stack was seen."""
        self._until = self._divided_until = min(stop, scanner.until)
        self._before = Sampling(*saved.sampling) if saved else Sampling()
        places = saved.stacks if saved else {}
        self.hosts = [
            HostStacks(journal, StackPlace(*places.get(journal.name, ())), scanner.since, self._until)
            for journal in filter(is_stack_journal, journals)
        ]
        self._coming = (_Pending(each.start, order, each) for order, each in enumerate(self._divide(journals)))
        self._lasting: list[_Pending] = []
        """A heap of the samples that have begun."""
        self._next = next(self._coming, None)
        if self._next is not None:
            scanner.schedule(self._next.time, self)

    def _divide(self, journals: Sequence[Journal]) -> Iterator[Divided]:
        records = process_list.read(journals[0].folder) if journals else []
        clocks_ahead = {journal.facts.pid_space: journal.clock_ahead for journal in journals}
        since = max(self._before.divided_until, self._scanner.since)
        lives = stretches.lives(records, clocks_ahead, since, self._until, is_live=self._stop < NEVER)
        division = Division({(record.pid_space, record.pid) for record in records}, self._is_wrapper)
        life = next(lives, None)
        for stretch in heapq.merge(*(host.stretches() for host in self.hosts), key=attrgetter("start")):
            while life is not None and life.start <= stretch.start:
                yield from division.add(life)
                life = next(lives, None)
            yield from division.add(stretch)
        if self._stop < NEVER:
            # Stacks are written late. A moment is divided only once, so a fold goes no further than they have got.
            written_until = max((host.written_until for host in self.hosts), default=0)
            self._divided_until = min(self._until, written_until)
        while life is not None and life.start < self._divided_until:
            yield from division.add(life)
            life = next(lives, None)
        yield from division.finish(self._divided_until)

    def _is_wrapper(self, journal: str) -> bool:
        cursor = self._scanner.cursors.get(journal)
        return cursor is not None and bool(cursor.source.journal.facts.wrapper)

    def sampling(self) -> Sampling:
        """At the end of the walk."""
        return Sampling(
            max(self._before.divided_until, self._divided_until),
            self._before.rounds + sum(host.rounds for host in self.hosts),
            self._before.sampled_ns + sum(host.sampled_ns for host in self.hosts),
        )

    def advance(self, limit: int) -> int:
        """Take a turn. No span begins or ends before `limit`."""
        has_joined = False
        while earliest := self._earliest():
            if has_joined and earliest.time >= limit:
                return earliest.time
            self._join_one_step(earliest, limit)
            has_joined = True
        return DONE

    def _earliest(self) -> _Pending | None:
        if self._next is not None and not (self._lasting and self._lasting[0] < self._next):
            heapq.heappush(self._lasting, self._next)
            self._next = next(self._coming, None)
        return self._lasting[0] if self._lasting else None

    def _join_one_step(self, pending: _Pending, limit: int) -> None:
        sample, _, end, rounds, *_ = pending.divided
        shortest_step = _SHORTEST_STEP_NS * max(1, len(self._lasting) // _THREADS_PER_STEP)
        step = max(shortest_step, (sample.end - sample.time) // _MOST_STEPS)
        reached = min(end, _next_round(rounds, max(limit, pending.time + step)))
        if reached < end:
            heapq.heapreplace(self._lasting, _Pending(reached, *pending[1:]))
        else:
            heapq.heappop(self._lasting)
        self._add(pending.divided, pending.time, reached)

    def _add(self, divided: Divided, start: int, end: int) -> None:
        sample = divided.sample
        of_sample = (end - start) / (sample.end - sample.time) if end > start else 1.0
        of_division = (end - start) / (divided.end - divided.start) if end > start else 1.0
        figures = Figures(
            sample.wall * of_sample,
            sample.cpu * of_sample,
            sample.memory,
            sample.native_wait * of_sample,
            divided.clock * of_division,
            divided.counted * of_division,
            divided.followed * of_division,
            divided.delegated * of_division,
            sample.cpu_with_gil * of_sample,
            sample.cpu_without_gil * of_sample,
        )
        node = self._node(sample, start)
        known = len(node.stacks)
        activity = Activity(sample.stack, sample.state, sample.waits_on, sample.holds_gil)
        node.add_stack(activity, figures)
        if len(node.stacks) > known:
            self._grew(bounds.stack_size(activity))
        if self.slicer is not None:
            self.slicer.add(divided, node, start, end, figures)

    def _node(self, sample: StackSample, time: int) -> Node:
        """With no span open on its thread, a stack belongs to the task of `instrument run`, if there is one."""
        scanner = self._scanner
        for name, thread in ((sample.process_id, sample.thread % 2**64), (sample.wrapper_id, 0)):
            if (cursor := scanner.cursors.get(name)) and (node := scanner.node_at(cursor, thread, time)):
                return node
        return scanner.root


def _next_round(rounds: Sequence[int], time: int) -> int:
    """A stack is joined only where it was read: between two rounds, its thread may have been in other spans."""
    at = bisect.bisect_left(rounds, time)
    return max(time, rounds[at]) if at < len(rounds) else time
