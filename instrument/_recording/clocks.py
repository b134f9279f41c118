"""The one correction for hosts whose clocks differ. It is applied as a journal is read, so all readers agree.

Where an engine's connection measured a host's clock, its note is subtracted. Beyond that a host is moved only when
its times are impossible: a span began before its parent on another host, or an engine's tasks began after the
program that submitted them ended.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from instrument._journal import engine, layout
from instrument._journal.model import Process, facts_of

if TYPE_CHECKING:
    from instrument._recording.scan.open_spans import OpenSpan

Clock = tuple[object, object]
Shifts = dict[Clock, int]
"""Nanoseconds to add to the times of each clock."""
# Less than this is within what clock synchronization promises, and not worth a remark.
_NOTICEABLE = 1_000_000
_MOST_PARENTS = 100
_ENGINE_KEY = engine.NAME.encode()


def clock_of(process: Process) -> Clock:
    return process.host, facts_of(process).pid_space


def ahead(folder: str, process: Process) -> int:
    """The nanoseconds to subtract from a process's times."""
    return noted_ahead(folder, facts_of(process).pid_space or "") - facts_of(process).shift


def noted_ahead(folder: str, pid_space: str) -> int:
    """The nanoseconds by which an engine found a host's clock to be ahead, or 0."""
    noted = layout.read_json(layout.clock_path(folder, pid_space)).get("ahead") if pid_space.isalnum() else 0
    return noted if type(noted) is int and abs(noted) < 1 << 62 else 0


@dataclass
class _Pair:
    """What is known of the spans on one clock whose parents are on another."""

    least: int
    """The least shift that starts every child after its parent."""
    first_task: float = math.inf
    """When the first of an engine's tasks began."""
    longest: dict[OpenSpan, int] = field(default_factory=dict)
    """For some of the parents, the duration of the longest child."""


class Crossings:
    """Collects, during a walk, the spans whose parents are on another clock."""

    def __init__(self) -> None:
        self._numbers: dict[Clock, int] = {}
        self._below: dict[int, dict[int, _Pair]] = defaultdict(dict)

    def number(self, process: Process) -> int:
        return self._numbers.setdefault(clock_of(process), len(self._numbers))

    def add(self, parent: OpenSpan, child: OpenSpan, end: int) -> None:
        pairs, clock = self._below[parent.cursor.clock], child.cursor.clock
        pair = pairs.get(clock) or pairs.setdefault(clock, _Pair(parent.start - child.start))
        pair.least = max(pair.least, parent.start - child.start)
        if child.usage is not None and child.start < pair.first_task and _ENGINE_KEY in child.call(end).records:
            pair.first_task = child.start
        if len(pair.longest) < _MOST_PARENTS or parent in pair.longest:
            pair.longest[parent] = max(end - child.start, pair.longest.get(parent, 0))

    def infer(self, ends: Iterable[tuple[Process, int]], known: Shifts) -> Shifts:
        """The shifts that make the times possible, given the end of each process's last span.

        The clocks in `known` were shifted before the walk, and stay as they are.
        """
        over: dict[int, float] = defaultdict(float)
        for process, end in ends:
            number = self.number(process)
            over[number] = max(over[number], end if process.state in ("exited", "dead") else math.inf)
        followers = {clock for pairs in self._below.values() for clock in pairs}
        settled = [number for clock, number in self._numbers.items() if number not in followers or clock in known]
        shifts = dict.fromkeys(settled := settled or [0], 0)
        for leader in settled:  # It grows as we go.
            for clock, pair in self._below[leader].items():
                if clock not in shifts:
                    settled.append(clock)
                    shifts[clock] = _shift(pair, shifts[leader], over[leader])
        found = {clock: shifts[number] for clock, number in self._numbers.items() if shifts.get(number)}
        return {clock: shift for clock, shift in found.items() if abs(shift) < 1 << 62} | known


def _shift(pair: _Pair, of_leader: int, over: float) -> int:
    """`over` is when the leader's last process ended."""
    least = pair.least + of_leader
    if least > _NOTICEABLE:
        return least
    parents_enclose = all(parent.end - parent.start >= longest for parent, longest in pair.longest.items())
    return least if parents_enclose and math.inf > pair.first_task > over + of_leader else 0
