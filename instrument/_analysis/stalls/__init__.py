"""Who is the cause of a stall, and on what. `_recording/movement/` says when there was one.

`parties.py` says what each thread was waiting for, `chains.py` follows the waits, and `suspects.py` puts their ends in
order. `departures.py` adds a process that is no longer there. `stuck.py` is for a run that did not stall.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis.stalls import chains, departures, parties, suspects
from instrument._analysis.stalls.departures import Departure
from instrument._analysis.stalls.parties import BUSY, Party, Wait
from instrument._recording.movement.pauses import Pause
from instrument._recording.processes import ProcessTree
from instrument._recording.stacks.places import Place
from instrument._remote.states import Action, State


class Nature(enum.Enum):
    """What the facts show. The values are those of `report --json`."""

    DEADLOCK = "deadlock"
    """Its threads or processes wait for each other."""
    HUNG = "hung"
    """Nobody is left who could end its wait."""
    BLOCKED = "blocked"
    """It waits for something that may yet come."""
    COMPUTING = "computing"
    """A long call, or a loop that spins. They look the same."""
    WAITING = "waiting"
    """A server that nobody calls."""
    NOT_KNOWN = "unknown"


class Part(enum.Enum):
    """That which a party plays in a stall."""

    CAUSE = "cause"
    WAITER = "waiter"
    BYSTANDER = "bystander"
    """It is in the user's code, but nobody is known to wait for it."""
    IDLE = "idle"


class Alike(NamedTuple):
    """Parties with equal stacks, in the same state. The likeliest cause among them is first."""

    part: Part
    parties: list[Party]


class Stall(NamedTuple):
    pause: Pause
    groups: list[Alike]
    """The likeliest cause first, then those that wait for it."""
    nature: Nature
    is_certain: bool = False
    """Of a deadlock or a hang. A thread that we cannot see may yet release a lock."""
    circle: Sequence[Party] = ()
    """Each waits for the next."""
    departure: Departure | None = None
    """The first group's only party, if that is a process which has ended."""
    ended_thread: Place | None = None
    """Where the cause waits for a queue or an event, the last line of a thread that ended as that wait began."""

    @property
    def is_hang(self) -> bool:
        return self.nature in (Nature.DEADLOCK, Nature.HUNG)


def explain(pause: Pause, folder: str, tree: ProcessTree | None = None) -> Stall:
    """`folder` is the run's. Its tree of processes is read from there, unless the caller has it already."""
    everyone = parties.of(pause.snapshot)
    found = suspects.among(chains.follow(everyone))
    if not found.causes:
        return Stall(pause, [], Nature.NOT_KNOWN)
    # In a circle the topmost process comes first, which is the one that may have lost a worker.
    departure = departures.find(pause, found.causes[0], everyone, tree or ProcessTree.read(folder), folder)
    if departure is not None:
        groups = _groups([departure.party], [*found.causes, *found.waiters], everyone)
        lost_a_task = found.causes[0].waits_for_a_pool and not pause.ended
        return Stall(pause, groups, Nature.HUNG if lost_a_task else Nature.BLOCKED, departure=departure)
    nature, is_certain = _nature(found, everyone)
    if pause.ended and nature in (Nature.DEADLOCK, Nature.HUNG):
        nature, is_certain = Nature.BLOCKED, False  # Something did end the wait.
    groups = _groups(found.causes, found.waiters, everyone)
    needs_a_thread = found.causes[0].wait is Wait.HAND_OVER and not pause.ended
    ended = departures.last_thread_to_end(pause, found.causes[0], folder) if needs_a_thread else None
    return Stall(pause, groups, nature, is_certain, found.circle, ended_thread=ended)


def _groups(causes: Sequence[Party], waiters: Sequence[Party], everyone: Sequence[Party]) -> list[Alike]:
    parts = dict.fromkeys(causes, Part.CAUSE) | dict.fromkeys(waiters, Part.WAITER)
    for party in sorted(everyone, key=lambda party: (not party.has_own_code, party.wait)):
        if party.place is not None:
            parts.setdefault(party, Part.BYSTANDER if party.has_own_code else Part.IDLE)
    groups: dict[object, Alike] = {}
    for party, part in parts.items():
        stack = party.place.frames if party.place else party.process.facts.program
        groups.setdefault((part, stack, party.cause.state, party.wait), Alike(part, [])).parties.append(party)
    return list(groups.values())


def _nature(found: suspects.Suspects, everyone: Sequence[Party]) -> tuple[Nature, bool]:
    """And whether that is certain."""
    first = found.causes[0]
    if found.circle:
        return _nature_of_a_circle(found.circle)
    if first.wait is Wait.LISTENING:
        return Nature.WAITING, False
    if first.wait in (Wait.COMPUTING, Wait.LONG_CALL):
        return Nature.COMPUTING, False
    return (Nature.HUNG if _is_abandoned(found, everyone) else Nature.BLOCKED), False


def _is_abandoned(found: suspects.Suspects, everyone: Sequence[Party]) -> bool:
    """Whether the causes wait to be woken, and all who could wake them wait too."""
    first = found.causes[0]
    if first.process.facts.cores >= BUSY or not all(map(_can_only_be_woken, found.causes)):
        return False
    # A lock of multiprocessing can be released from any process.
    could_help = everyone if first.is_in("multiprocessing") else first.process.parties
    waiters = set(found.waiters)
    return all(party in waiters or _can_only_be_woken(party) for party in could_help)


def _nature_of_a_circle(circle: Sequence[Party]) -> tuple[Nature, bool]:
    if any(party.cause.action is Action.TIME_OUT or party.process.facts.cores >= BUSY for party in circle):
        return Nature.BLOCKED, False
    # A socket may be served by a native thread, and a lock be held by one.
    names_its_end = all(party.others and party.cause.state is not State.SOCKET for party in circle)
    is_alone = all(other in circle or not other.has_own_code for party in circle for other in party.process.parties)
    return Nature.DEADLOCK, names_its_end and is_alone


def _can_only_be_woken(party: Party) -> bool:
    """It waits without a timeout, for another thread or task of Python's."""
    if party.waits_for_its_own_process:
        return party.cause.state in (State.PIPE, State.LOCK) and party.has_own_code
    if party.loop_listens_to:
        return False
    has_timeout = party.cause.action is Action.TIME_OUT
    return party.wait in (Wait.HAND_OVER, Wait.JOIN) and party.cause.state is not State.GIL and not has_timeout
