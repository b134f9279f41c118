"""What each thread and process of a run did, as stretches of time in order, cut to the part that is being read."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from instrument._journal.processes import ProcessRecord
from instrument._real import time
from instrument._recording.journal import Journal
from instrument._recording.stacks.division import Stretch
from instrument._recording.stacks.reader import Part, StackSegment

# A process's life comes in pieces, so that the samples behind one need not wait for long to be given their share.
_SHORTEST_PIECE_NS, _LONGEST_PIECE_NS, _PIECES = 1_000_000_000, 10_000_000_000, 256
# The sampler writes a live process's record again when it is a tenth older, within these bounds.
_OLDER_BY, _REWRITTEN_SOONEST_NS, _REWRITTEN_LATEST_NS = 0.1, 1_000_000_000, 60_000_000_000
# Rounds that are further apart than this had no Python process to read between them.
_LONGEST_GAP_NS = 1_500_000_000


class StackPlace(NamedTuple):
    """How far a fold has joined one journal of stacks. A checkpoint stores these in this order."""

    segment: int = 0
    """All the segments before this one are joined."""
    joined_until: int = 0
    lost: bool = False
    """The size cap took stacks that had not been joined."""


class HostStacks:
    """Reads one journal of stacks."""

    def __init__(self, journal: Journal, place: StackPlace, since: int, until: int) -> None:
        self.name = journal.name
        self.lost = place.lost or journal.segments[0] > max(place.segment, 1)
        self.written_until = place.joined_until
        self.rounds = self.sampled_ns = 0
        """How many times stacks were read, and over how long."""
        self._journal, self._from = journal, place
        self._since, self._until = max(since, place.joined_until), until
        self._first_unfinished: int | None = None
        """The first segment that has samples after `until`."""
        self._last_round = 0

    def stretches(self) -> Iterator[Stretch]:
        for number in self._journal.segments:
            if number < self._from.segment:
                continue
            for part in StackSegment(self._journal, number).take_parts():
                self._count_rounds(part.rounds)
                for stretch in _by_thread(part, self._journal.facts.pid_space):
                    self.written_until = max(self.written_until, stretch.end)
                    if stretch.end > self._until:
                        self._first_unfinished = self._first_unfinished or number
                    if stretch.start > self._until:
                        return
                    # A growth of memory takes no time, and belongs to the part that ends at its very moment.
                    start, end = max(stretch.start, self._since), min(stretch.end, self._until)
                    if start < end or self._since < stretch.start == stretch.end:
                        stretch.start, stretch.end = start, end
                        yield stretch

    def _count_rounds(self, rounds: Sequence[int]) -> None:
        for moment in rounds[: bisect.bisect_right(rounds, self._until)]:
            gap, self._last_round = moment - self._last_round, moment
            if moment > self._since and 0 < gap < _LONGEST_GAP_NS:
                self.rounds += 1
                self.sampled_ns += gap

    def place(self) -> StackPlace:
        """Once all its stretches have been taken."""
        joined_until = max(self._from.joined_until, min(self._until, self.written_until))
        return StackPlace(self._first_unfinished or self._journal.segments[-1], joined_until, self.lost)


def _by_thread(part: Part, space: str | None) -> Iterator[Stretch]:
    """The samples that divide one thread's time come one after another, and make one stretch."""
    parents = {process.pid: process.parent for process in part.processes.values()}
    stretch, last = None, None
    for sample in part.samples():
        which = sample.time, sample.end, sample.thread, sample.pid
        if stretch is not None and which == last:
            stretch.samples.append(sample)
            continue
        if stretch is not None:
            yield stretch
        process = space, sample.pid
        stretch, last = Stretch(sample.time, sample.end, process, parents[sample.pid], [sample], part.rounds), which
    if stretch is not None:
        yield stretch


def lives(
    records: Iterable[ProcessRecord], clocks_ahead: Mapping[str | None, int], since: int, until: int, *, is_live: bool
) -> Iterator[Stretch]:
    """Of the processes in the sampler's list. `clocks_ahead` has each host's, by its pid namespace.

    `is_live` says that the sampler is known to be running, so that a process whose end it has not listed is there.
    """
    of_each = []
    for record in records:
        if record.pid is None or not record.start_time or not record.seen_time:
            continue
        ahead = clocks_ahead.get(record.pid_space, 0)
        start, end = record.start_time - ahead, record.seen_time - ahead
        if not record.ended:
            stale_by = min(max(_REWRITTEN_SOONEST_NS, round((end - start) * _OLDER_BY)), _REWRITTEN_LATEST_NS)
            end = until if is_live else end + stale_by
        of_each.append(_pieces(record, start, max(since, start), min(until, end, time.time_ns())))
    return heapq.merge(*of_each, key=attrgetter("start"))


def _pieces(record: ProcessRecord, started: int, start: int, end: int) -> Iterator[Stretch]:
    length = min(max(_SHORTEST_PIECE_NS, (end - start) // _PIECES), _LONGEST_PIECE_NS)
    # A damaged record may claim a life of centuries.
    length = max(length, (end - start) // (_PIECES * _PIECES))
    for at in range(start, end, length):
        yield Stretch(
            at, min(end, at + length), (record.pid_space, record.pid), record.parent, record=record, started=started
        )
