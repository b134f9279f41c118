"""What the threads of one rank did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from instrument._analysis.stragglers import straggler
from instrument._analysis.stragglers.straggler import Where
from instrument._recording.processes import ProcessNode, ProcessTree
from instrument._recording.stacks.tracks import Observation, Seconds, Track
from instrument._recording.stacks.wait_graph import ProcessKey
from instrument._remote.states import FOR_OTHERS, State
from instrument._stacks.origin import Frame

Call = tuple[Frame, ...]
"""The outer part of a stack, outermost first. It stands for all stacks that begin so."""
_Totals = list[tuple[Observation, Seconds]]

FINISHED: Call = (("finished", "", 0, 0),)
"""Stands for the time after a rank's orderly end."""


@dataclass(eq=False)
class Rank:
    number: int
    nodes: list[ProcessNode] = field(default_factory=list)
    """Several if it was restarted."""
    mains: list[Track] = field(default_factory=list)
    helpers: list[Track] = field(default_factory=list)
    """Its other threads, and those of the processes below it."""
    finished_for: float = 0.0
    """The seconds from its orderly end to that of the last rank."""

    @cached_property
    def totals(self) -> _Totals:
        """Of its main thread. Importing is left out: whoever comes first reads the files for all."""
        return [item for track in self.mains for item in track.totals.items() if not item[0].place.is_start_up]

    @cached_property
    def outline(self) -> dict[object, float]:
        """Its seconds by line and innermost function: enough to tell which ranks are alike."""
        found: dict[object, float] = defaultdict(float, {FINISHED: self.finished_for})
        for observation, seconds in self.totals:
            found[observation.place.frame, observation.place.frames[0][:2]] += seconds.wall
        return found

    def inside(self, call: Call) -> _Totals:
        return [item for item in self.totals if call_of(item[0])[: len(call)] == call]

    def time_in(self, call: Call) -> float:
        return self.finished_for if call == FINISHED else sum(seconds.wall for _, seconds in self.inside(call))

    def needed_for(self, call: Call) -> float:
        """The time that it would have taken there on an idle machine."""
        return self.time_in(call) - sum(straggler.without_a_cpu(*item) for item in self.inside(call))

    def busy_time(self, waiting_at: Where | None) -> float:
        """Without its waits for others. `waiting_at` is a line that is known to be one, though it may spin."""
        waiting_line = waiting_at and (waiting_at.place.frame, waiting_at.place.call)
        return sum(
            seconds.wall
            for track in self.mains
            for observation, seconds in track.totals.items()
            if straggler.state_of(observation, seconds) not in (*FOR_OTHERS, State.SOCKET)
            and (observation.place.frame, observation.place.call) != waiting_line
        )

    @cached_property
    def helpers_work(self) -> _Totals:
        """What they did in the user's code, other than wait for each other."""
        items = (item for track in self.helpers for item in track.totals.items())
        return [
            (observation, seconds)
            for observation, seconds in items
            if observation.place.own and observation.state not in (*FOR_OTHERS, State.RUNNABLE)
        ]


class Side(NamedTuple):
    """One of two ranks, and the call in which it spends more time than the other."""

    rank: Rank
    call: Call


def call_of(observation: Observation) -> Call:
    return observation.place.frames[::-1]


def gather(tree: ProcessTree, tracks: Iterable[Track]) -> list[Rank]:
    """In order of their numbers."""
    ranks: dict[int, Rank] = {}
    owners: dict[ProcessKey, tuple[Rank, ProcessNode]] = {}
    for node in tree.nodes:
        if node.rank is not None and node.is_rank:
            rank = ranks.setdefault(node.rank, Rank(node.rank))
            rank.nodes.append(node)
            # Parents come first, so a rank that this one has started takes its own processes back.
            owners |= {(each.pid_space, each.pid): (rank, node) for each in node.walk()}
    for track in tracks:
        if track.process in owners:
            rank, node = owners[track.process]
            is_its_main_thread = track.is_main and track.process == (node.pid_space, node.pid)
            (rank.mains if is_its_main_thread else rank.helpers).append(track)
    ends = {rank: max(track.ends[-1] for track in rank.mains) for rank in ranks.values() if rank.mains}
    last_end = max(ends.values(), default=0)
    for rank, end in ends.items():
        if rank.nodes[-1].ending.status == "finished":
            rank.finished_for = (last_end - end) / 1e9
    return [ranks[number] for number in sorted(ranks)]
