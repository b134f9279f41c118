"""What each thread did, in order of time.

A summary adds the stacks of all processes together, so comparing them takes a second pass over the journals of stacks.
Of a long run it reads only the end.
"""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._journal.segments import Segment
from instrument._kernel.refusals import tolerated
from instrument._recording.clocks import Shifts
from instrument._recording.journal import Journal
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import SEGMENT_OVERLAP_NS
from instrument._recording.stacks.places import MAIN, Place, Stack
from instrument._recording.stacks.reader import StackSample, StackSegment, stack_journals
from instrument._recording.stacks.wait_graph import ProcessKey
from instrument._recording.window import Window
from instrument._remote.states import State

# Of all hosts together, before each one's latest segment. A sample takes a few bytes.
_MOST_BYTES = 1 << 20


@dataclass(eq=False, frozen=True)
class Observation:
    """Where a thread was, and why. Equal ones are the same object."""

    place: Place
    state: State
    waits_on: str | None
    waits_for: tuple[int, ...]


@dataclass
class Seconds:
    wall: float = 0.0
    cpu: float = 0.0
    """With that of the native threads which worked for it."""
    native_wait: float = 0.0
    """For which those waited for a CPU."""


@dataclass(eq=False)
class Track:
    """One thread."""

    process: ProcessKey
    is_main: bool
    totals: dict[Observation, Seconds] = field(default_factory=lambda: defaultdict(Seconds))
    starts: array[int] = field(default_factory=lambda: array("q"))
    ends: array[int] = field(default_factory=lambda: array("q"))
    observations: list[Observation] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[int, int, Observation]]:
        return zip(self.starts, self.ends, self.observations, strict=True)

    def add(self, sample: StackSample, start: int, end: int, observation: Observation) -> None:
        """Add the part of a sample that lies between `start` and `end`."""
        part, total = (end - start) / (sample.end - sample.time), self.totals[observation]
        total.wall += sample.wall * part
        total.cpu += sample.cpu * part
        total.native_wait += sample.native_wait * part
        # Where time is divided between `cpu` and `runnable`, the first sample stands for both.
        if not self.starts or start > self.starts[-1]:
            self.starts.append(start)
            self.ends.append(end)
            self.observations.append(observation)


class Tracks(NamedTuple):
    threads: list[Track]
    cut_at: int | None
    """If earlier stacks were left out, or the size cap has taken them: the moment from which all are here."""


def length(threads: Sequence[Track]) -> float:
    """The seconds from the first one's start to the last one's end."""
    if not threads:
        return 0.0
    return (max(each.ends[-1] for each in threads) - min(each.starts[0] for each in threads)) / 1e9


def read(folder: str, shifts: Shifts, window: Window) -> Tracks:
    journals = stack_journals(folder, shifts)
    chosen = {journal: _latest_segments(journal, window, _MOST_BYTES // len(journals)) for journal in journals}
    cuts = [_began(journal, numbers[0]) for journal, numbers in chosen.items() if numbers and numbers[0] > 1]
    since = max([window.since, *cuts])
    tracks: dict[tuple[ProcessKey, int], Track] = {}
    observations = _Observations()
    for journal, numbers in chosen.items():
        for sample in _samples(journal, numbers):
            start, end = max(sample.time, since), min(sample.end, window.until)
            observation = observations.of(sample) if start < end else None
            if observation is None:
                continue
            process = journal.facts.pid_space, sample.pid
            if (process, sample.thread) not in tracks:
                tracks[process, sample.thread] = Track(process, is_main=sample.stack[-1][0] == MAIN)
            tracks[process, sample.thread].add(sample, start, end, observation)
    return Tracks(list(tracks.values()), since if since > window.since else None)


def _began(journal: Journal, number: int) -> int:
    return (Segment(journal.folder, journal.name, number).began() or 0) - journal.clock_ahead


def _latest_segments(journal: Journal, window: Window, room: int) -> list[int]:
    """Those that overlap the window, as far back from its end as `room` bytes allow."""
    numbers: list[int] = []
    for number in reversed(journal.segments):
        began = _began(journal, number)
        if began - SEGMENT_OVERLAP_NS > window.until:
            continue
        if numbers:  # The latest may have only just been made, and has its full size from the start.
            with tolerated():
                room -= os.path.getsize(Segment(journal.folder, journal.name, number).path)
        numbers.append(number)
        if began <= window.since or room <= 0:
            break
    return numbers[::-1]


def _samples(journal: Journal, numbers: list[int]) -> Iterator[StackSample]:
    for number in numbers:
        for part in StackSegment(journal, number).take_parts():
            yield from part.samples()


class _Observations:
    def __init__(self) -> None:
        self._places: dict[Stack, Place | None] = {}
        self._known: dict[tuple[object, ...], Observation | None] = {}

    def of(self, sample: StackSample) -> Observation | None:
        """None for a sample without a state or a stack."""
        key = sample.stack, sample.state, sample.waits_on, sample.waits_for
        try:
            return self._known[key]
        except KeyError:
            self._known[key] = self._new(sample)
            return self._known[key]

    def _new(self, sample: StackSample) -> Observation | None:
        if sample.state is None or places.stands_for_a_process(sample.stack):
            return None
        if sample.stack not in self._places:
            self._places[sample.stack] = places.place(sample.stack)
        place = self._places[sample.stack]
        return None if place is None else Observation(place, sample.state, sample.waits_on, sample.waits_for)
