"""Joins sampled stacks to the spans that were open on their threads, as a walk passes their time."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Iterator, Sequence

from instrument._recording.journal import Journal
from instrument._recording.scan.scanner import DONE, NEVER, Scanner
from instrument._recording.scan.totals import Node
from instrument._recording.stacks import reader as stack_reader
from instrument._recording.stacks.reader import StackSample

# While spans come and go, a stack that lasts is looked at no more often than it was sampled.
_SHORTEST_STEP, _MOST_STEPS = 10_000_000, 32

_Entry = tuple[int, int, int, StackSample, Sequence[int]]
"""The time from which a sample is yet to be joined, a tie-breaker, its segment, the sample, and its part's rounds."""


class StackFeed:
    def __init__(
        self, journal: Journal, scanner: Scanner, segment: int = 0, joined: int = 0, lost: bool = False
    ) -> None:
        """A fold has joined what came until the time `joined`, which is all that came before `segment`."""
        self.name = journal.name
        self.lost = lost or journal.segments[0] > max(segment, 1)
        """The size cap took stacks that had not been joined."""
        self._journal, self._scanner = journal, scanner
        self._since = max(joined, scanner.since)
        self._written = self._joined = joined
        self._order = itertools.count()
        self._coming = self._entries(segment)
        self._next: _Entry | None = None
        self._lasting: list[_Entry] = []
        self._stop = NEVER

    def start(self, stop: int) -> None:
        self._stop, self._next = stop, next(self._coming, None)
        if self._next is not None:
            self._scanner.schedule(self._next[0], self)

    def _entries(self, first: int) -> Iterator[_Entry]:
        for number in (number for number in self._journal.segments if number >= first):
            for part in stack_reader.StackSegment(self._journal, number).take_parts():
                for sample in part.samples():
                    end = _end(sample)
                    self._written = max(self._written, end)
                    if self._since < end < NEVER and sample.time <= self._scanner.until:
                        yield max(sample.time, self._since), next(self._order), number, sample, part.rounds

    def advance(self, limit: int) -> int:
        """No span begins or ends before `limit`."""
        moved = False
        while True:
            if self._next is not None and not (self._lasting and self._lasting[0] < self._next):
                heapq.heappush(self._lasting, self._next)
                self._next = next(self._coming, None)
            if not self._lasting:
                return DONE
            time, order, segment, sample, rounds = self._lasting[0]
            if time >= self._stop and (sample.wall or time > self._stop):
                return min(self._stop + 1, NEVER) if self._stop < NEVER else DONE
            if moved and time >= limit:
                return time
            moved, end = True, min(_end(sample), self._scanner.until)
            step = max(_SHORTEST_STEP * max(1, len(self._lasting) // 4), round(sample.wall * 1e9) // _MOST_STEPS)
            reached = min(end, self._stop, _next_round(rounds, max(limit, time + step)))
            self._add(sample, time, reached)
            if reached < end:
                heapq.heapreplace(self._lasting, (reached, order, segment, sample, rounds))
            else:
                heapq.heappop(self._lasting)

    def _add(self, sample: StackSample, start: int, end: int) -> None:
        share = (end - start) / (_end(sample) - sample.time) if _end(sample) > sample.time else 1.0
        stacks = self._node(sample, start).stacks
        figures = stacks.get(sample.stack) or stacks.setdefault(sample.stack, [0.0, 0.0, 0])
        figures[0] += sample.wall * share
        figures[1] += sample.cpu * share
        figures[2] += sample.memory

    def _node(self, sample: StackSample, time: int) -> Node:
        """With no span open on its thread, a stack belongs to the task of `instrument run`, if there is one."""
        scanner = self._scanner
        for name, thread in ((sample.process_id, sample.thread % 2**64), (sample.wrapper_id, 0)):
            if (cursor := scanner.cursors.get(name)) and (node := scanner.node_at(cursor, thread, time)):
                return node
        return scanner.root

    def place(self) -> list[int]:
        """The arguments with which to go on from here."""
        waiting = [entry[2] for entry in (*self._lasting, self._next) if entry]
        return [
            min(waiting, default=self._journal.segments[-1]),
            max(self._joined, min(self._stop, self._written)),
            self.lost,
        ]


def _next_round(rounds: Sequence[int], time: int) -> int:
    """A stack is joined only where it was read: between two rounds, its thread may have been in other spans."""
    at = bisect.bisect_left(rounds, time)
    return max(time, rounds[at]) if at < len(rounds) else time


def _end(sample: StackSample) -> int:
    return sample.time + round(sample.wall * 1e9)
