"""The parties to a stall, and what kind of wait each is in. A party is a thread, an await or another program."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

from instrument._recording.movement.pauses import PausedProcess, PausedThread, Snapshot
from instrument._recording.stacks import places
from instrument._recording.stacks.places import Place
from instrument._remote.states import LISTENING, RUNNING, STOPPED, Action, Cause, State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

BUSY = 0.05
"""In cores. A poll or a timer uses less."""
# A thread that has this much of a core computes, whatever state it was caught in.
_MOSTLY_RUNS = 0.5
_UNKNOWN = Cause(State.OTHER)
_ON_A_DESCRIPTOR = State.PIPE, State.SOCKET, State.DISK
# The standard library's functions that wait until a thread has ended, or a pool or a queue has done its work.
_JOINS = {"join", "_shutdown", "_wait_for_tstate_lock"}
_POOLS = "/multiprocessing/pool.py", "/concurrent/futures/_base.py"
_BETWEEN_TASKS = "/asyncio/queues.py", "/asyncio/locks.py"


class Wait(enum.IntEnum):
    """Where nothing else tells two parties apart, the one whose wait comes first here is likelier to be the cause."""

    GONE = enum.auto()
    """Its process has ended."""
    STOPPED = enum.auto()
    OUTSIDE = enum.auto()
    """For a peer, a pipe, a file or a device."""
    SLEEP = enum.auto()
    """One long sleep."""
    LOCK = enum.auto()
    """The user's own line waits for a lock."""
    COMPUTING = enum.auto()
    HAND_OVER = enum.auto()
    """For a queue, an event or another lock of the standard library."""
    POLL = enum.auto()
    """It wakes now and then to look again, or waits for a signal."""
    PEER = enum.auto()
    """For another process of the run, or for a peer of a library's native code, which may well be one."""
    LONG_CALL = enum.auto()
    """It uses CPU inside a library. So does a rank that spins in a collective."""
    IN_LIBRARY = enum.auto()
    """A library waits for something that it does not name. So does a rank that sleeps in a collective."""
    JOIN = enum.auto()
    """For a thread to end, or for a pool's results."""
    LISTENING = enum.auto()


@dataclass(eq=False)
class Process:
    """A process of a snapshot, with its relatives there."""

    facts: PausedProcess
    parent: Process | None = None
    children: list[Process] = field(default_factory=list)
    parties: list[Party] = field(default_factory=list)
    is_rank: bool = False
    """Not a launcher, nor a worker that only inherited its rank's variables."""

    def ancestors(self) -> Iterator[Process]:
        above = self.parent
        while above is not None:
            yield above
            above = above.parent

    @property
    def rank(self) -> int | None:
        """Its own, or that of the rank for which it works."""
        return next((each.facts.rank for each in (self, *self.ancestors()) if each.is_rank), None)

    @property
    def is_topmost_python(self) -> bool:
        return self.facts.python and not any(above.facts.python for above in self.ancestors())


@dataclass(eq=False)
class Party:
    process: Process
    place: Place | None
    """None for a process that has no stacks."""
    cause: Cause
    is_main: bool = True
    since: int = 0
    cores: float = 0.0
    woke: bool = False
    """Its thread has run in the pause, as a timer does."""
    thread: PausedThread | None = None
    others: list[Process] = field(default_factory=list)
    """The other processes of the run that could end its wait."""
    wait: Wait = Wait.OUTSIDE
    is_idle: bool = False
    """It has nothing to do, as a pool's spare worker or a library's timer."""
    waits_for: list[Party] = field(default_factory=list)
    """Any one of these could end its wait."""

    @property
    def has_own_code(self) -> bool:
        return self.place is not None and self.place.own

    @property
    def calls(self) -> tuple[Frame, ...]:
        """The frames inside the user's line, innermost first. Without such a line, all of them."""
        if self.place is None:
            return ()
        return self.place.frames[: self.place.depth] if self.place.own else self.place.frames

    @property
    def waits_for_its_own_process(self) -> bool:
        """Nobody else has the other end of its pipe or socket, or holds its file's lock."""
        is_a_poll = self.cause.state is State.SLEEP
        return self.cause.waits_for == (self.process.facts.pid,) and not is_a_poll

    @property
    def waits_on_an_address(self) -> bool:
        """As a client does. The ends of a pair of sockets have none, and go by the names of their programs."""
        name = self.cause.waits_on or ""
        return self.cause.state in (State.SOCKET, State.AWAIT) and (":" in name or "/" in name)

    @property
    def is_in_native_library(self) -> bool:
        """Its innermost frame is that of an installed package, whose native code is what waits or computes."""
        return bool(self.calls) and origin.is_installed(self.calls[0][1])

    @property
    def waits_for_work(self) -> bool:
        """It listens to a process above it."""
        is_listening = self.cause.state in (State.PIPE, State.SOCKET, State.AWAIT)
        is_listening = is_listening and self.cause.action is not Action.WRITE
        return is_listening and any(above in self.others for above in self.process.ancestors())

    @property
    def loop_listens_to(self) -> str | None:
        """For an await of the main thread, the peer or the address from which its event loop may hear."""
        loop = self.process.facts.cause
        if loop is None or self.cause.state is not State.AWAIT or not self.is_main:
            return None
        return None if loop.waits_for == (self.process.facts.pid,) else loop.waits_on

    @property
    def waits_for_a_pool(self) -> bool:
        return any(frame[1].endswith(_POOLS) for frame in self.calls)

    @property
    def waits_at_a_barrier(self) -> bool:
        qualified = self.place.qualified[: len(self.calls)] if self.place else ()
        return self.wait is Wait.HAND_OVER and any(frame[0].startswith("Barrier.") for frame in qualified)

    @property
    def waits_for_an_event(self) -> bool:
        qualified = self.place.qualified[: len(self.calls)] if self.place else ()
        return self.wait is Wait.HAND_OVER and any(frame[0] == "Event.wait" for frame in qualified[-1:])

    def is_in(self, module: str) -> bool:
        """Whether its call goes through this module of the standard library."""
        return any(origin.library(frame[1]) == module for frame in self.calls)


def of(snapshot: Snapshot) -> list[Party]:
    """Every process has at least one."""
    known = [*snapshot.processes, *(thread.process for thread in snapshot.threads)]
    processes = {(facts.space, facts.pid): Process(facts) for facts in known}
    for process in processes.values():
        parent = processes.get((process.facts.space, process.facts.parent or 0))
        # Only a damaged recording makes a process its own ancestor.
        if parent is not None and process not in (parent, *parent.ancestors()):
            process.parent = parent
            parent.children.append(process)
    for thread in sorted(snapshot.threads, key=lambda thread: not thread.main):
        process = processes[thread.process.space, thread.process.pid]
        process.parties += _of_thread(thread, process)
    for process in processes.values():
        if not process.parties:
            process.parties.append(Party(process, None, process.facts.cause or _UNKNOWN, cores=process.facts.cores))
    _find_ranks(list(processes.values()))

    found = [party for process in processes.values() for party in process.parties]
    for party in found:
        ends = (processes.get((party.process.facts.space, pid)) for pid in party.cause.waits_for)
        party.others = [end for end in ends if end is not None and end is not party.process]
        if party.waits_on_an_address:
            # The children of the process that serves have only inherited its socket.
            party.others = [end for end in party.others if end.parent not in party.others]
        party.wait = _wait_of(party)
        party.is_idle = _is_idle(party)
    return found


def _of_thread(thread: PausedThread, process: Process) -> Iterator[Party]:
    for stack, cause in thread.awaits or [(thread.stack, thread.cause or _UNKNOWN)]:
        # A library's threads that only wake for their timers are not computing for this one, which waits on a futex.
        is_only_waiting = cause.state is State.NATIVE and max(thread.cores, process.facts.cores) < BUSY
        wait = Cause(State.LOCK) if is_only_waiting else cause
        if place := places.place(stack):
            yield Party(process, place, wait, thread.main, thread.since, thread.cores, thread.woke, thread)


def _find_ranks(processes: list[Process]) -> None:
    """Under `srun` a launcher has a rank's variables too. But it starts other ranks, and runs no code of the user's."""
    above_other_ranks = {
        above for each in processes for above in each.ancestors() if each.facts.rank not in (None, above.facts.rank)
    }
    for process in sorted(processes, key=lambda each: sum(1 for _ in each.ancestors())):
        rank = process.facts.rank
        is_launcher = process in above_other_ranks and not any(party.has_own_code for party in process.parties)
        is_wrapping_python = not process.facts.python and any(child.facts.python for child in process.children)
        process.is_rank = rank not in (None, process.rank) and not is_launcher and not is_wrapping_python


def _wait_of(party: Party) -> Wait:
    cause = party.cause
    if party.process.facts.stopped or cause.waits_on == STOPPED:
        return Wait.STOPPED
    if cause.state in RUNNING or party.cores >= (BUSY if party.place is None else _MOSTLY_RUNS):
        return Wait.LONG_CALL if party.is_in_native_library else Wait.COMPUTING
    if (cause.waits_on or "").startswith(LISTENING):
        return Wait.LISTENING
    if cause.state is State.SLEEP:
        return Wait.POLL if cause.waits_for or cause.waits_on else Wait.SLEEP
    if party.others or cause.state is State.CHILD:
        return Wait.PEER
    if cause.state is State.SOCKET and party.is_in_native_library:
        return Wait.PEER
    if cause.state in _ON_A_DESCRIPTOR or cause.waits_on is not None or party.place is None:
        return Wait.OUTSIDE
    return _unnamed_wait(party)


def _unnamed_wait(party: Party) -> Wait:
    """A lock does not say who holds it, and an await not who will end it. So only the calls tell what they are for."""
    calls = party.calls
    standard = [frame for frame in calls if not origin.is_installed(frame[1])]
    if party.waits_for_a_pool or any(frame[0] in _JOINS for frame in standard):
        return Wait.JOIN
    if party.cause.state is State.AWAIT:
        return _await(party)
    if len(standard) < len(calls) or party.cause.state not in (State.LOCK, State.GIL):
        return Wait.IN_LIBRARY
    if party.cause.action is Action.TIME_OUT and not party.is_main:
        return Wait.POLL
    return Wait.HAND_OVER if calls else Wait.LOCK


def _await(party: Party) -> Wait:
    """A server's main task only stays alive: it sleeps, or awaits an event or a bare future."""
    name, file = party.calls[0][:2] if party.calls else ("", "")
    only_stays = name in ("", "sleep", "wait")
    if name == "serve_forever" or (only_stays and (party.loop_listens_to or "").startswith(LISTENING)):
        return Wait.LISTENING
    if name == "sleep":
        return Wait.POLL if party.woke else Wait.SLEEP
    return Wait.HAND_OVER if not name or file.endswith(_BETWEEN_TASKS) else Wait.IN_LIBRARY


def _is_idle(party: Party) -> bool:
    if party.wait is Wait.STOPPED:
        return not party.is_main
    if party.has_own_code or party.place is None or (party.is_main and party.process.is_rank):
        return False
    if party.wait in (Wait.COMPUTING, Wait.LONG_CALL) or party.cause.action is Action.WRITE:
        return False
    if party.wait is Wait.OUTSIDE:
        is_unnamed_pipe = party.cause.state is State.PIPE and party.cause.waits_on is None
        return is_unnamed_pipe or party.waits_for_its_own_process or party.cause.state is State.OTHER
    if party.is_main and party.wait is Wait.PEER:
        # One that has started another program has a task. One that listens to other Pythons is their servant.
        waits_for_a_program = party.cause.state is not State.SOCKET and party.others
        return not waits_for_a_program or any(other.facts.python for other in party.others)
    return not (party.is_main and party.wait is Wait.SLEEP)
