"""Which of two ranks waits for the other.

Each spends in one call what the other spends in another, so one call is work and the other is a wait. CPU does not tell
which, since ranks may spin while they wait, and names do not either. `_TESTS` is the evidence that does.
"""

from __future__ import annotations

import bisect
import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from instrument._analysis.stragglers import straggler
from instrument._analysis.stragglers.rank import FINISHED, Call, Rank, Side, call_of
from instrument._recording.processes import ProcessTree
from instrument._recording.stacks import profile
from instrument._recording.stacks.tracks import Observation, Seconds
from instrument._remote.states import WORKING, State

# Ranks are sampled at slightly different moments, and a loop of two lines seems to leave each of them all the time.
_BLUR_NS = 30_000_000
# A rank may take this share of its wait to notice the end of it, as a poll on a crowded machine does.
_LATE_BY = 0.25
# The shares of a call's ends that come while the other rank stays where it is: at most in a wait, at least in work.
_RARELY, _OFTEN = 0.15, 0.35
_FEWEST_EXITS = 8
_NEARLY_ALL = 0.9
# The last rank to arrive spends less than this share of the others' time in their wait.
_HARDLY_WAITS = 0.03
_FEWEST_SAMPLES, _CLEARLY = 5, 5


class _Reason(enum.IntEnum):
    """Why a rank stays in a call. The likeliest to be a wait for another rank comes first."""

    FOR_A_RANK = enum.auto()
    """Another rank is at the other end of its pipe, socket or file lock. Or it has finished."""
    BLOCKED = enum.auto()
    """On a lock, or on something else that does not say who will end the wait."""
    PEER = enum.auto()
    """On a socket that may lead to a rank."""
    BUSY = enum.auto()
    """It computes, spins or polls."""
    OWN = enum.auto()
    """It waits for what no other rank can hasten: the disk, one sleep, its own workers, a server outside the run."""


class _Exits(NamedTuple):
    """How often either of two ranks was seen to leave a call."""

    total: int
    alone: int
    """The other rank stayed where it was."""

    @property
    def are_often_alone(self) -> bool:
        return self.total >= _FEWEST_EXITS and self.alone >= _OFTEN * self.total

    @property
    def are_in_step(self) -> bool:
        return self.alone <= _RARELY * self.total


class Direction(NamedTuple):
    slow: Side
    waiting: Side
    certain: bool


class Surroundings:
    """What the other end of a wait can be."""

    def __init__(self, ranks: Sequence[Rank], tree: ProcessTree) -> None:
        self._members = {(node.pid_space, node.pid) for node in tree.nodes}
        self._rank_of = {track.process: rank for rank in ranks for track in (*rank.mains, *rank.helpers)}
        self._is_one_host = len({node.pid_space for rank in ranks for node in rank.nodes}) == 1

    def reason(self, side: Side, other: Side) -> _Reason:
        if side.call == FINISHED:
            return _Reason.FOR_A_RANK
        seconds: dict[_Reason, float] = defaultdict(float)
        for observation, total in side.rank.inside(side.call):
            if observation.state is not State.RUNNABLE:
                seconds[self._reason_for(observation, total, side.rank)] += total.wall
        # The first sleep of a poll cannot be told from a sleep on its own.
        if seconds[_Reason.BUSY] > (1 - _NEARLY_ALL) * seconds[_Reason.OWN]:
            seconds[_Reason.BUSY] += seconds.pop(_Reason.OWN)
        reason = profile.heaviest(seconds) if any(seconds.values()) else _Reason.BUSY
        return _Reason.OWN if reason is _Reason.BLOCKED and waits_for_its_helpers(side, other) else reason

    def _reason_for(self, observation: Observation, seconds: Seconds, rank: Rank) -> _Reason:
        state, space = straggler.state_of(observation, seconds), rank.nodes[0].pid_space
        if state is State.SLEEP:
            is_a_poll = bool(observation.waits_for)
            return _Reason.BUSY if is_a_poll else _Reason.OWN
        if state in WORKING:
            return _Reason.OWN if state is State.DISK else _Reason.BUSY
        ends = [(space, pid) for pid in observation.waits_for]
        ranks = {self._rank_of[end] for end in ends if end in self._rank_of}
        if ranks - {rank}:
            return _Reason.FOR_A_RANK
        if ranks or state is State.CHILD:
            return _Reason.OWN
        if state is State.SOCKET and observation.waits_on is not None:
            is_outside = self._is_one_host and self._members.isdisjoint(ends)
            return _Reason.OWN if is_outside else _Reason.PEER
        return _Reason.BLOCKED


class _Facts(NamedTuple):
    """About one side."""

    side: Side
    reason: _Reason
    exits: _Exits
    others_share: float
    """The other rank's time in this side's call, as a share of its own."""
    others_samples: float
    is_unusual: bool
    """Most ranks are like the other side."""


def between(one: Side, other: Side, surroundings: Surroundings, rate: float, unusual: Rank | None) -> Direction | None:
    """`rate` is the samples in a second. `unusual` is the one of the two ranks that is in a minority, if either is."""
    first, second = (_facts(a, b, surroundings, rate, unusual) for a, b in ((one, other), (other, one)))
    for shows_it, is_certain in _TESTS:
        for slow, waiting in ((first, second), (second, first)):
            if slow.side.call != FINISHED and shows_it(slow, waiting):
                return Direction(slow.side, waiting.side, is_certain)
    return None


def _facts(side: Side, other: Side, surroundings: Surroundings, rate: float, unusual: Rank | None) -> _Facts:
    seconds = side.rank.time_in(side.call)
    others_seconds = other.rank.needed_for(side.call)
    return _Facts(
        side=side,
        reason=surroundings.reason(side, other),
        exits=_exits(side.call, side.rank, other.rank),
        others_share=others_seconds / seconds,
        others_samples=others_seconds * rate,
        is_unusual=side.rank is unusual,
    )


# Each test says whether its evidence shows that `waiting` waits for `slow`.


def _names_its_other_end(slow: _Facts, waiting: _Facts) -> bool:
    return waiting.reason is _Reason.FOR_A_RANK and slow.reason is not _Reason.FOR_A_RANK


def _ends_only_when_the_other_moves(slow: _Facts, waiting: _Facts) -> bool:
    """Work also ends while the other rank stays where it is."""
    return slow.exits.are_often_alone and waiting.exits.are_in_step and waiting.exits.total >= _FEWEST_EXITS


def _is_blocked_while_the_other_is_not(slow: _Facts, waiting: _Facts) -> bool:
    return waiting.reason < _Reason.BUSY and waiting.reason < slow.reason


def _is_all_that_can_be_a_wait(slow: _Facts, waiting: _Facts) -> bool:
    """Unless it often ends by itself: then the two just do different things."""
    return slow.reason is _Reason.OWN and waiting.reason is _Reason.BUSY and not waiting.exits.are_often_alone


def _the_last_to_arrive_never_waits(slow: _Facts, waiting: _Facts) -> bool:
    """Whereas the first to arrive has done its own part of the work, in the same call as the last."""
    has_done_its_part = slow.others_samples >= _FEWEST_SAMPLES and slow.others_share > _CLEARLY * waiting.others_share
    return waiting.reason <= slow.reason and waiting.others_share < _HARDLY_WAITS and has_done_its_part


def _most_ranks_are_there(slow: _Facts, waiting: _Facts) -> bool:
    return slow.is_unusual and waiting.reason <= slow.reason and waiting.exits.are_in_step


# The strongest evidence first, and whether it is certain.
_TESTS: Sequence[tuple[Callable[[_Facts, _Facts], bool], bool]] = (
    (_names_its_other_end, True),
    (_ends_only_when_the_other_moves, True),
    (_is_blocked_while_the_other_is_not, True),
    (_is_all_that_can_be_a_wait, True),
    (_the_last_to_arrive_never_waits, False),
    (_most_ranks_are_there, False),
)


def waits_for_its_helpers(side: Side, other: Side) -> bool:
    """Whether its own workers and threads had about as much more to do as it waited longer."""
    own, others = (sum(seconds.wall for _, seconds in each.rank.helpers_work) for each in (side, other))
    return own - others > (side.rank.time_in(side.call) - other.rank.time_in(side.call)) / 2


def _exits(call: Call, one: Rank, other: Rank) -> _Exits:
    visits = {rank: list(_visits(rank, len(call))) for rank in (one, other)}
    alone = left = 0
    for rank, beside in ((one, other), (other, one)):
        moves = sorted(end for _, end, _ in visits[beside])
        for start, end, visited in visits[rank]:
            if visited == call:
                leeway = max(_BLUR_NS, round((end - start) * _LATE_BY))
                left += 1
                alone += bisect.bisect_left(moves, end - leeway) == bisect.bisect_right(moves, end + _BLUR_NS)
    return _Exits(left, alone)


def _visits(rank: Rank, depth: int) -> Iterator[tuple[int, int, Call]]:
    """Its stays in each call of this depth, without those too short to be timed."""
    for track in rank.mains:
        calls = {observation: call_of(observation)[:depth] for observation in track.totals}
        stays: dict[Call, list[list[int]]] = defaultdict(list)
        for start, end, observation in track:
            earlier = stays[calls[observation]]
            if earlier and start - earlier[-1][1] < _BLUR_NS:
                earlier[-1][1] = end
            else:
                earlier.append([start, end])
        for call, each in stays.items():
            yield from ((start, end, call) for start, end in each if end - start >= _BLUR_NS)
