"""Joins sampled stacks to the spans that were open on their threads, as a walk passes their time.

A sample says that a thread stayed at one stack for a stretch of time, in which many spans may come and go. So the feed
takes turns with the journals, and at each turn gives the time until the next to the span that is open just then.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from instrument._recording.journal import Journal
from instrument._recording.scan import bounds
from instrument._recording.scan.scanner import DONE, NEVER, Scanner
from instrument._recording.scan.totals import Node
from instrument._recording.stacks import reader as stack_reader
from instrument._recording.stacks.places import Activity
from instrument._recording.stacks.reader import StackSample

# A stack that lasts is looked at no more often than it was sampled, and at most so many times.
_SHORTEST_STEP_NS, _MOST_STEPS = 10_000_000, 32
# With many threads, the step grows by the shortest one for every so many.
_THREADS_PER_STEP = 4


class StackPlace(NamedTuple):
    """How far a fold has joined one journal of stacks. A checkpoint stores these in this order."""

    segment: int = 0
    """All the segments before this one are joined."""
    joined_until: int = 0
    lost: bool = False
    """The size cap took stacks that had not been joined."""


class _Pending(NamedTuple):
    time: int
    """From here on, the sample is yet to be joined."""
    order: int
    segment: int
    sample: StackSample
    rounds: Sequence[int]
    """The times at which the sampler read stacks."""


class StackFeed:
    def __init__(
        self, journal: Journal, scanner: Scanner, place: StackPlace, stop: int, grew: Callable[[int], object]
    ) -> None:
        """`stop` is where a fold will stop. `grew` is told the bytes of each stack that is new to its node."""
        self.name = journal.name
        self.lost = place.lost or journal.segments[0] > max(place.segment, 1)
        self._journal, self._scanner, self._stop, self._grew = journal, scanner, stop, grew
        self._joined_until = self._written_until = place.joined_until
        self._since = max(place.joined_until, scanner.since)
        self._coming = self._read(place.segment)
        self._lasting: list[_Pending] = []
        """A heap of the samples that have begun."""
        self._next = next(self._coming, None)
        if self._next is not None:
            scanner.schedule(self._next.time, self)

    def _read(self, first_segment: int) -> Iterator[_Pending]:
        order = itertools.count()
        for number in self._journal.segments:
            if number < first_segment:
                continue
            for part in stack_reader.StackSegment(self._journal, number).take_parts():
                for sample in part.samples():
                    self._written_until = max(self._written_until, sample.end)
                    if self._since < sample.end < NEVER and sample.time <= self._scanner.until:
                        yield _Pending(max(sample.time, self._since), next(order), number, sample, part.rounds)

    def advance(self, limit: int) -> int:
        """Take a turn. No span begins or ends before `limit`."""
        has_joined = False
        while earliest := self._earliest():
            # A sample of no length, such as a growth of memory, still belongs to a fold that stops at its very moment.
            if earliest.time > self._stop or (earliest.time == self._stop and earliest.sample.wall):
                return self._stop + 1 if self._stop < NEVER else DONE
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
        sample = pending.sample
        end = min(sample.end, self._scanner.until)
        shortest_step = _SHORTEST_STEP_NS * max(1, len(self._lasting) // _THREADS_PER_STEP)
        step = max(shortest_step, (sample.end - sample.time) // _MOST_STEPS)
        reached = min(end, self._stop, _next_round(pending.rounds, max(limit, pending.time + step)))
        if reached < end:
            heapq.heapreplace(self._lasting, _Pending(reached, *pending[1:]))
        else:
            heapq.heappop(self._lasting)
        self._add(sample, pending.time, reached)

    def _add(self, sample: StackSample, start: int, end: int) -> None:
        length = sample.end - sample.time
        share = (end - start) / length if length > 0 else 1.0
        node = self._node(sample, start)
        known = len(node.stacks)
        activity = Activity(sample.stack, sample.state, sample.waits_on, sample.holds_gil)
        node.add_stack(activity, sample.wall * share, sample.cpu * share, sample.memory, sample.native_wait * share)
        if len(node.stacks) > known:
            self._grew(bounds.stack_size(activity))

    def _node(self, sample: StackSample, time: int) -> Node:
        """With no span open on its thread, a stack belongs to the task of `instrument run`, if there is one."""
        scanner = self._scanner
        for name, thread in ((sample.process_id, sample.thread % 2**64), (sample.wrapper_id, 0)):
            if (cursor := scanner.cursors.get(name)) and (node := scanner.node_at(cursor, thread, time)):
                return node
        return scanner.root

    def place(self) -> StackPlace:
        waiting = [pending.segment for pending in (*self._lasting, self._next) if pending]
        joined_until = max(self._joined_until, min(self._stop, self._written_until))
        return StackPlace(min(waiting, default=self._journal.segments[-1]), joined_until, self.lost)


def _next_round(rounds: Sequence[int], time: int) -> int:
    """A stack is joined only where it was read: between two rounds, its thread may have been in other spans."""
    at = bisect.bisect_left(rounds, time)
    return max(time, rounds[at]) if at < len(rounds) else time
