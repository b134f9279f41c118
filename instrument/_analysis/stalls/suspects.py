"""Which of the parties at the ends of a stall's chains is likeliest to be its cause.

Ranks wait for each other inside native code, where no chain can be followed. So there the suspect is the one that
stands apart from the crowd, then the one whose wait cannot be a collective, and last the one that stopped first.
Where no process is known to be a rank, as under `torch.multiprocessing.spawn`, the processes are compared alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis.stalls.chains import Chains, reach
from instrument._analysis.stalls.parties import Party, Wait

_LIKE_A_COLLECTIVE = Wait.LONG_CALL, Wait.IN_LIBRARY
# However many ranks are in one of these, they are not waiting for the rest.
_UNLIKE_A_COLLECTIVE = Wait.STOPPED, Wait.OUTSIDE, Wait.SLEEP


class Suspects(NamedTuple):
    causes: list[Party]
    """The likeliest first."""
    circle: list[Party]
    """The first of `causes`, if they wait for each other."""
    waiters: list[Party]
    """Those that wait for them, the nearest first. Whatever started the ranks is last."""


def among(chains: Chains) -> Suspects:
    candidates = [*(party for circle in chains.circles for party in circle), *chains.ends]
    involved = [*candidates, *chains.waiters]
    of_ranks = set(reach(party for party in involved if party.process.is_rank))
    sizes = _sizes([party for party in candidates if party in of_ranks or not of_ranks])
    crowd = _crowd(sizes)
    in_circle = {party: circle for circle in chains.circles for party in circle}

    def doubt(party: Party) -> tuple[int, ...]:
        position, wait = _position(party), _wait_at_the_end(party)
        return (
            party.wait is not Wait.STOPPED,
            party not in of_ranks,
            party.wait is Wait.LISTENING,
            party not in in_circle,
            position == crowd and wait not in _UNLIKE_A_COLLECTIVE,
            position in sizes and wait in _LIKE_A_COLLECTIVE,
            sizes.get(position, 0),
            wait,
            not party.has_own_code,
            party.since,
        )

    ordered = sorted(candidates, key=doubt)
    if not ordered:
        return Suspects([], [], [])
    first = ordered[0]
    circle = in_circle.get(first, [])
    causes, other_ranks = list(circle), []
    for party in ordered:
        if in_circle.get(party) is circle:
            continue
        is_elsewhere = party.process.rank != first.process.rank and _position(party) != _position(first)
        may_wait_for_it = _wait_at_the_end(party) not in _UNLIKE_A_COLLECTIVE or _position(party) == crowd
        if party in of_ranks and is_elsewhere and may_wait_for_it and party.wait is not Wait.STOPPED:
            other_ranks.append(party)
        else:
            causes.append(party)
    inner = [party for party in chains.waiters if party in of_ranks]
    outer = [party for party in chains.waiters if party not in of_ranks]
    waiters = [*inner, *other_ranks, *outer]
    if not first.process.facts.python and (caller := _caller_of(first, chains.waiters)):
        # Another program has no line to give, so the one that waits for it is named first.
        waiters.remove(caller)
        causes.insert(0, caller)
    return Suspects(causes, circle, waiters)


def _wait_at_the_end(party: Party) -> Wait:
    """A peer that is no rank, and at which the chain does not go on, is as good as outside the run."""
    is_for_a_rank = party.is_in_native_library or any(process.is_rank for process in party.others)
    return Wait.OUTSIDE if party.wait is Wait.PEER and not is_for_a_rank else party.wait


def _caller_of(program: Party, waiters: Sequence[Party]) -> Party | None:
    """The nearest thread that waits for it, perhaps through a shell."""
    behind = {program}
    for party in waiters:
        if not behind.isdisjoint(party.waits_for):
            if party.place is not None:
                return party
            behind.add(party)
    return None


def _position(party: Party) -> object:
    """Parties with the same one are taken to be doing the same. One that spins may be seen at any line of its loop."""
    if party.place is None:
        return party.process.facts.program
    if party.wait is Wait.COMPUTING:
        return party.place.frame[:2], party.wait
    return party.place.frame, party.place.call, party.wait


def _sizes(compared: Sequence[Party]) -> dict[object, int]:
    """How many ranks, or else processes, are at each position."""
    members: dict[object, set[object]] = defaultdict(set)
    for party in compared:
        rank = party.process.rank
        members[_position(party)].add(party.process if rank is None else rank)
    return {position: len(found) for position, found in members.items()}


def _crowd(sizes: dict[object, int]) -> object:
    """The position with more ranks than any other, or None."""
    largest = max(sizes.values(), default=0)
    positions = [position for position, size in sizes.items() if size == largest]
    return positions[0] if len(positions) == 1 and largest > 1 else None
