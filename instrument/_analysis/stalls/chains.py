"""Follows the waits of a stall, from the main threads to where they end or close a circle.

Some waits name their other end: a child, a pipe, a socket, a file's lock. A lock, a queue and a poll do not, so there
we take the process's other threads and its children, those first that are likeliest to hold it up.

`_recording/stacks/wait_graph.py` divides the clock by like rules, at every moment of a run. It keeps no chain, and
gives the moment to whoever works. Here a rank that spins may be a victim, and a circle is the answer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from instrument._analysis.stalls.parties import Party, Process, Wait
from instrument._remote.states import Action, State
from instrument._stacks import origin

# A library's thread that has been waiting since this long before the main thread is not what that one waits for.
_JUST_BEFORE_NS = 1_000_000_000
_AT_WORK = {Wait.STOPPED, Wait.OUTSIDE, Wait.COMPUTING, Wait.LONG_CALL, Wait.PEER}
_HELD_UP = {*_AT_WORK, Wait.LOCK}
# For each wait that names no other end, the waits of the threads that may hold it up. The first set with any counts.
_HELD_UP_BY: dict[Wait, Sequence[set[Wait]]] = {
    Wait.LOCK: (_AT_WORK, {Wait.LOCK}, {Wait.SLEEP}),
    Wait.HAND_OVER: (_HELD_UP, {Wait.SLEEP}),
    Wait.IN_LIBRARY: (_HELD_UP, {Wait.SLEEP}, {Wait.HAND_OVER}),
    Wait.POLL: (_HELD_UP,),
    Wait.JOIN: (_HELD_UP, {Wait.SLEEP}, {Wait.HAND_OVER, Wait.IN_LIBRARY, Wait.JOIN}, {Wait.POLL}),
}


class Chains(NamedTuple):
    ends: list[Party]
    """Those that wait for no other party."""
    circles: list[list[Party]]
    """In each, a party waits for the next, and none of them for anyone who could go on."""
    waiters: list[Party]
    """Those that wait for an end or a circle, the nearest first."""


def follow(parties: Sequence[Party]) -> Chains:
    """This fills in `waits_for`, for the parties that the main threads lead to."""
    involved = reach(_starts(parties), _Links(parties))
    waited_for_by: dict[Party, list[Party]] = defaultdict(list)
    for party in involved:
        for other in party.waits_for:
            waited_for_by[other].append(party)

    explained: dict[Party, None] = {}

    def explain_by(causes: list[Party]) -> None:
        explained.update(dict.fromkeys(causes))
        queue = list(causes)
        for party in queue:
            new = [waiter for waiter in waited_for_by[party] if waiter not in explained]
            explained.update(dict.fromkeys(new))
            queue += new

    ends = [party for party in involved if not party.waits_for]
    explain_by(ends)
    circles = []
    for party in involved:
        if party not in explained:
            circles.append(_circle_behind(party))
            explain_by(circles[-1])
    causes = {*ends, *(party for circle in circles for party in circle)}
    return Chains(ends, circles, [party for party in explained if party not in causes])


def reach(starts: Iterable[Party], links: _Links | None = None) -> list[Party]:
    """These parties, and all that they wait for in turn."""
    seen = dict.fromkeys(starts)
    found = list(seen)
    for party in found:
        if links is not None:
            party.waits_for = links.of(party)
        new = [other for other in party.waits_for if other not in seen]
        seen.update(dict.fromkeys(new))
        found += new
    return found


def _starts(parties: Sequence[Party]) -> list[Party]:
    """The main threads of the ranks, and of the topmost Python processes. Failing those, the topmost programs."""
    starts = []
    for process in dict.fromkeys(party.process for party in parties):
        if process.is_rank:
            starts += [party for party in process.parties if party.is_main]
        elif process.is_topmost_python:
            starts += _front(process) or _listeners(process) or process.parties[:1]
    return starts or [party for party in parties if party.process.parent is None]


def _front(process: Process) -> list[Party]:
    """Who answers for a process: its main thread, or if that only waits, as a launcher's does, those behind it."""
    busy = [party for party in process.parties if not party.is_idle]
    if mains := [party for party in busy if party.is_main]:
        return mains
    below = [party for child in process.children for party in _front(child)]
    return [party for party in busy if party.wait in _HELD_UP] + [party for party in below if party.place]


def _listeners(process: Process) -> list[Party]:
    """Those of an installed server, which may leave the listening to its children."""
    everyone = (party for each in (process, *process.children) for party in each.parties)
    return [party for party in everyone if party.is_main and party.wait is Wait.LISTENING]


def _circle_behind(party: Party) -> list[Party]:
    """It begins with the topmost process, whose code set the others going."""
    trail: dict[Party, int] = {}
    while party not in trail:
        trail[party] = len(trail)
        party = party.waits_for[0]
    circle = list(trail)[trail[party] :]
    first = min(range(len(circle)), key=lambda at: sum(1 for _ in circle[at].process.ancestors()))
    return circle[first:] + circle[:first]


class _Links:
    """For whom each party waits."""

    def __init__(self, parties: Sequence[Party]) -> None:
        self._readers = {_line_in_its_family(party): party for party in parties if party.cause.state is State.PIPE}
        self._threads: dict[tuple[Process, Wait], list[Party]] = defaultdict(list)
        for party in parties:
            if not party.is_idle or party.wait is Wait.LISTENING:
                self._threads[party.process, party.wait].append(party)

    def of(self, party: Party) -> list[Party]:
        if party.wait in (Wait.STOPPED, Wait.COMPUTING, Wait.LONG_CALL):
            return []
        if party.wait is Wait.LISTENING:
            return self._handlers_of(party)
        if reader := self._queued_behind(party):
            return [reader]
        if party.others and party.waits_on_an_address:
            return _servers_of(party)
        if party.others:
            found = [other for process in party.others for other in self._at_the_other_end(party, process)]
            return list(dict.fromkeys(found))
        if party.cause.state is State.CHILD or (party.place is None and party.process.facts.cause is None):
            return [other for child in party.process.children for other in _front(child)]
        if party.waits_for_its_own_process:
            busy = self._first_among_its_threads(party, (_HELD_UP,))
            return [thread for thread in busy if not thread.waits_for_its_own_process]
        if party.wait not in _HELD_UP_BY:
            return []
        threads = self._first_among_its_threads(party, _HELD_UP_BY[party.wait])
        children = self._among_its_children(party)
        if children:
            threads = [thread for thread in threads if thread.wait in _HELD_UP]
        return [*threads, *children] or self._served_by(party)

    def _handlers_of(self, server: Party) -> list[Party]:
        """A server is idle only if none of the user's threads is held up in the midst of a request."""
        threads = self._first_among_its_threads(server, (_HELD_UP,)) if server.is_main else []
        return [thread for thread in threads if thread.has_own_code]

    def _queued_behind(self, party: Party) -> Party | None:
        """Of the workers that share a queue, one waits on its pipe, and the others for the lock that this one holds."""
        if party.wait is not Wait.HAND_OVER or not party.has_own_code or not party.is_in("multiprocessing"):
            return None
        return self._readers.get(_line_in_its_family(party))

    def _at_the_other_end(self, party: Party, process: Process) -> list[Party]:
        if party.cause.state is State.CHILD:
            awaited = _front(process) or process.parties[:1]
            return [*awaited, *_siblings_behind(awaited[0])]
        # Any of its threads may be the one that should read, write or let go.
        own = [each for each in process.parties if not each.is_idle and (each.is_main or each.wait in _HELD_UP)]
        if any(each.is_main for each in own) or process in party.process.ancestors():
            return own
        return _front(process)

    def _first_among_its_threads(self, party: Party, choices: Sequence[set[Wait]]) -> list[Party]:
        for waits in choices:
            threads = [each for wait in sorted(waits) for each in self._threads[party.process, wait]]
            if waits == {Wait.LOCK} and party in threads:
                # Which holds whose lock is not known, so each is taken to wait for the next.
                threads = [threads[(threads.index(party) + 1) % len(threads)]]
            found = [each for each in threads if each is not party and _may_hold_up(each, party)]
            if found:
                return found
        return []

    def _among_its_children(self, party: Party) -> list[Party]:
        if party.wait is Wait.LOCK or not (party.is_main or party.waits_for_a_pool):
            return []
        found = []
        for child in party.process.children:
            if not (child.is_rank and party.process.is_rank):
                found += [each for each in _front(child) if self._has_a_task(each, party)]
        return found

    def _has_a_task(self, child: Party, parent: Party) -> bool:
        if child.waits_for_work or self._queued_behind(child):
            return False
        if child.place is not None:
            return True
        # An idle program may be a helper that was started long ago.
        is_busy = child.wait in (Wait.COMPUTING, Wait.STOPPED) or child.cause.action is Action.WRITE
        return is_busy or parent.is_in("subprocess")

    def _served_by(self, party: Party) -> list[Party]:
        """A main thread that only stays alive, while another thread serves."""
        only_stays = party.wait in (Wait.JOIN, Wait.POLL) and not party.waits_for_a_pool
        waits_for_an_event = party.wait is Wait.HAND_OVER and all(frame[0] == "wait" for frame in party.calls)
        if party.process.is_rank or not (only_stays or waits_for_an_event):
            return []
        return self._threads[party.process, Wait.LISTENING]


def _servers_of(client: Party) -> list[Party]:
    """The threads that should answer it. One that only listens, or waits for its children, has not taken the call."""
    found = []
    for thread in (party for process in client.others for party in process.parties if not party.is_idle):
        is_at_work = thread.wait in (*_HELD_UP, Wait.SLEEP) and thread.cause.state is not State.CHILD
        is_a_ranks_main = thread.is_main and thread.process.is_rank and client.process.parent is not thread.process
        is_its_launcher = thread.is_main and thread.process in client.process.ancestors()
        if thread.place is not None and (is_a_ranks_main or (is_at_work and not is_its_launcher)):
            found.append(thread)
    return found


def _siblings_behind(worker: Party) -> list[Party]:
    """A parent joins its workers one by one, and the first may be waiting for another of the same function."""
    parent = worker.process.parent
    if parent is None or not worker.has_own_code or worker.others or worker.wait in (Wait.OUTSIDE, Wait.SLEEP):
        return []
    fronts = (party for child in parent.children for party in _front(child))
    return [party for party in fronts if party.has_own_code and _began_in(party) == _began_in(worker)]


def _began_in(party: Party) -> tuple[str, str] | None:
    """The outermost function of the user's."""
    frames = reversed(party.place.frames if party.place else ())
    return next((frame[:2] for frame in frames if origin.library(frame[1]) is None), None)


def _line_in_its_family(party: Party) -> object:
    return party.process.parent, party.place and party.place.frame


def _may_hold_up(thread: Party, waiter: Party) -> bool:
    if thread.cause.state is State.AWAIT and thread.is_main and waiter.is_main:
        return False  # Both are awaits of one loop, and were chosen as the ends of its chains.
    if thread.is_main and thread.wait is Wait.JOIN and waiter.waits_for_a_pool:
        return False  # A main thread does none of a pool's tasks.
    if thread.wait is Wait.HAND_OVER and waiter.wait is Wait.IN_LIBRARY:
        # Only a task that a library's pool runs. A thread of the user's own may be an idle consumer.
        frames = thread.place.frames[::-1] if thread.place else ()
        return thread.has_own_code and not origin.is_the_users_thread(frames)
    if thread.wait is Wait.HAND_OVER and thread.is_in("queue") and waiter.is_in("queue"):
        return False  # Its consumers have nothing left to take, so an item was not marked as done.
    if thread.has_own_code or thread.wait in (Wait.COMPUTING, Wait.LONG_CALL) or waiter.wait is Wait.JOIN:
        return True
    return waiter.wait is not Wait.IN_LIBRARY and thread.since > waiter.since - _JUST_BEFORE_NS
