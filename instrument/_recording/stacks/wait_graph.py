"""Who holds a run up at one moment.

We begin at the topmost processes, and follow each wait on another member of the run to whoever is working or waiting on
the outside. Some waits name their other end: a child, a pipe, a socket. A lock, a poll and an idle event loop do not,
so there we look at the process's other threads and at its children. If none of those is doing anything, as in an idle
pool, the moment stays with the thread that waits.

So every thread has a `Claim` on the moment, and the best claims that can be reached share it.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._recording.stacks.places import BACKGROUND, MAIN, Stack
from instrument._recording.stacks.reader import StackSample
from instrument._remote.states import LISTENING, State
from instrument._stacks import origin

ProcessKey = tuple[str | None, int | None]
"""Its pid namespace and its pid."""

# The states of other programs are not sampled, so their CPU over their whole life stands in. In cores.
_BUSY_PROGRAM, _LEAST_WEIGHT = 0.05, 0.001
_DEEPEST = 100
_JUST_BEFORE_NS = 500_000_000


class Claim(enum.IntEnum):
    """The best first."""

    ACTIVE = enum.auto()
    """It works, or the user's code waits on the outside."""
    LIKELY = enum.auto()
    """An await or a library's poll in the user's code, or a library that waits for a peer or may be doing a chore."""
    POSSIBLE = enum.auto()
    """A wait in a background thread, or on a member that shows no sign of work."""
    OWN_MAIN = enum.auto()
    """A main thread that waits in the user's code for something not known."""
    MAIN = enum.auto()
    """The same in a library, as an idle worker or a launcher does."""
    NO_FRAMES = enum.auto()
    """A Python process without a stack."""
    IDLE_PROGRAM = enum.auto()
    """Another program that uses no CPU, and for which no thread is known to wait."""
    NONE = enum.auto()


class Look(enum.Enum):
    """Where to look for the reason of a wait."""

    NOWHERE = enum.auto()
    AT_ITS_OTHER_END = enum.auto()
    AROUND = enum.auto()
    """At the other threads and the children. Only a main thread does."""


class Situation(NamedTuple):
    """All that the division needs to know of a thread's samples. While it is the same, so is the division."""

    claim: Claim
    look: Look = Look.NOWHERE
    yields_to: Claim = Claim.ACTIVE
    """The worst claim to which it passes the moment on."""
    program_claim: Claim = Claim.IDLE_PROGRAM
    """The claim of an idle program, such as `sleep` or `curl`, that is reached through this wait."""
    waits_for: tuple[int, ...] = ()
    is_working: bool = False


AT_WORK = Situation(Claim.ACTIVE, is_working=True)
IDLE = Situation(Claim.NONE)


class _Code(NamedTuple):
    """What a stack tells of its thread."""

    is_main: bool
    is_own: bool
    """The user's code is on it."""
    ends_in_own: bool
    """The user's line made the system call itself."""
    is_background: bool


@functools.lru_cache(maxsize=1024)
def _code_of(stack: Stack) -> _Code:
    role, frames = stack[-1][0], stack[:-1]
    # A forked worker has the frames of its parent outside its own.
    inherited = next((at for at, frame in enumerate(frames) if origin.starts_worker(frame)), len(frames))
    outermost_first = frames[:inherited][::-1]
    own = origin.own_frame(outermost_first)
    # A pool's thread never ends either. But while it runs the user's code it has a task, unlike a heartbeat.
    has_task = own is not None and not origin.is_the_users_thread(outermost_first)
    return _Code(role == MAIN, own is not None, own == len(outermost_first) - 1, role == BACKGROUND and not has_task)


def has_own_code(stack: Stack) -> bool:
    return _code_of(stack).is_own


def waiting(sample: StackSample, members: tuple[int, ...]) -> Situation:
    """Of a thread that is not working. `members` are the processes that it waits for that belong to the run."""
    state, code = sample.state, _code_of(sample.stack)
    waits_for_a_signal = state is State.SLEEP and sample.waits_on is not None
    if waits_for_a_signal or (sample.waits_on or "").startswith(LISTENING):
        return _waiting_for_the_unknown(code)
    if state is State.SLEEP:
        return _sleeping(code, is_polling=bool(sample.waits_for))
    if members or state is State.CHILD:
        return _waiting_for_members(code, state, members)
    if state is State.SOCKET or (state is not State.AWAIT and sample.waits_on is not None):
        return _waiting_on_the_outside(code, has_peer=state is State.SOCKET and sample.waits_on is not None)
    if state is State.AWAIT and code.is_own and not code.is_background:
        return Situation(Claim.LIKELY, Look.AROUND)
    return _waiting_for_the_unknown(code)


def perhaps_at_work(sample: StackSample) -> Situation:
    """Of a thread that has only just woken, or that waits for the GIL.

    A library's own threads, such as a worker's event loop, wake all the time for chores. They queue for a CPU and the
    GIL behind the real work, and hold nothing up.
    """
    code = _code_of(sample.stack)
    if code.is_own and not code.is_background:
        return AT_WORK
    return Situation(Claim.LIKELY, Look.AROUND, is_working=True)


def _last_resort(code: _Code) -> Claim:
    if not code.is_main:
        return Claim.NONE
    return Claim.OWN_MAIN if code.is_own else Claim.MAIN


def _waiting_for_the_unknown(code: _Code) -> Situation:
    return Situation(_last_resort(code), Look.AROUND, Claim.POSSIBLE) if code.is_main else IDLE


def _sleeping(code: _Code, *, is_polling: bool) -> Situation:
    if code.is_background:
        return IDLE
    if code.ends_in_own:
        return Situation(Claim.ACTIVE, Look.AROUND if is_polling else Look.NOWHERE, Claim.LIKELY)
    if code.is_own:
        return Situation(Claim.LIKELY, Look.AROUND, Claim.POSSIBLE, Claim.ACTIVE)
    return Situation(Claim.MAIN, Look.AROUND, Claim.NO_FRAMES, Claim.ACTIVE) if code.is_main else IDLE


def _waiting_for_members(code: _Code, state: State | None, members: tuple[int, ...]) -> Situation:
    claim, yields_to = _last_resort(code), Claim.OWN_MAIN if code.is_own else Claim.MAIN
    if code.is_own and state is State.CHILD:
        claim = Claim.POSSIBLE
    elif code.is_own and state is State.SOCKET:
        claim, yields_to = Claim.POSSIBLE, Claim.LIKELY
    elif not code.is_main and state is not State.CHILD:
        yields_to = Claim.POSSIBLE  # The thread that serves a pool also waits for its workers when they are idle.
    program_claim = Claim.POSSIBLE if code.is_background else Claim.ACTIVE
    return Situation(claim, Look.AT_ITS_OTHER_END, yields_to, program_claim, members)


def _waiting_on_the_outside(code: _Code, *, has_peer: bool) -> Situation:
    if code.is_own:
        return Situation(Claim.POSSIBLE if code.is_background else Claim.ACTIVE)
    if has_peer and not code.is_background:
        return Situation(Claim.LIKELY, Look.AROUND)
    return _waiting_for_the_unknown(code)


@dataclass(eq=False)
class Party:
    """A thread, or a process as a whole."""

    situation: Situation = IDLE
    weight: float = 1.0
    is_program: bool = False
    since: int = 0
    """When a program started, or when a thread began to sleep where it last slept."""


def program(cores: float, started: int) -> Party:
    claim = Claim.ACTIVE if cores >= _BUSY_PROGRAM else Claim.IDLE_PROGRAM
    return Party(Situation(claim), min(max(cores, _LEAST_WEIGHT), 1.0), is_program=True, since=started)


@dataclass(eq=False)
class Process:
    key: ProcessKey
    parent: Process | None = None
    children: dict[Process, None] = field(default_factory=dict)
    itself: Party | None = None
    """What stands for it while it has no stack."""
    main: Party | None = None
    threads: dict[Party, None] = field(default_factory=dict)
    """The others, without the idle ones."""

    def is_below(self, other: Process) -> bool:
        above = self.parent
        while above is not None and above is not other:
            above = above.parent
        return above is other


class Found(NamedTuple):
    claim: Claim
    weights: dict[Party, float]
    """Those who share the moment."""
    followed: Sequence[Party] = ()
    """The threads whose waits led to them."""


_NOBODY = Found(Claim.NONE, {})


def _alone(party: Party | None) -> Found:
    if party is None or party.situation.claim is Claim.NONE:
        return _NOBODY
    return Found(party.situation.claim, {party: party.weight})


class Search:
    """One moment's. Each process is visited once, so waits that form a circle end."""

    def __init__(self, processes: dict[ProcessKey, Process]) -> None:
        self.steps = 0
        """A measure of the work that it took."""
        self.awaited: dict[Party, Party] = {}
        """For each other program that a thread above it waits for, that thread."""
        self._processes = processes
        self._results: dict[Process, Found] = {}
        self._path: set[Process] = set()
        """The processes through which we have come."""

    def from_the_top(self, roots: Iterable[Process]) -> Found:
        return self._best([self._in_process(root, None) for root in roots])

    def _best(self, results: list[Found]) -> Found:
        self.steps += len(results)
        if len(results) < 2:
            return results[0] if results else _NOBODY
        claim = min(each.claim for each in results)
        weights: dict[Party, float] = {}
        followed: dict[Party, None] = {}
        for each in results:
            if each.claim is claim:
                weights |= each.weights
                followed |= dict.fromkeys(each.followed)
        return Found(claim, weights, list(followed))

    def _in_process(self, process: Process, waiter: Party | None) -> Found:
        """`waiter` is a thread of a process above it that waits for it."""
        if waiter is not None and process.itself is not None and process.itself.is_program:
            self.awaited.setdefault(process.itself, waiter)
        if process not in self._results and len(self._path) < _DEEPEST:
            self._results[process] = _NOBODY
            self._path.add(process)
            if process.main is None:
                self._results[process] = self._without_main_thread(process, waiter)
            else:
                self._results[process] = self._from_main_thread(process, process.main)
            self._path.remove(process)
        return self._results.get(process, _NOBODY)

    def _without_main_thread(self, process: Process, waiter: Party | None) -> Found:
        """A shell, `make` or `instrument run` waits for its children, unless it is busy itself."""
        results = [self._in_thread(process, thread) for thread in process.threads]
        results += [self._in_process(child, waiter) for child in process.children]
        below = self._best(results)
        itself = _alone(process.itself)
        if itself.claim is Claim.IDLE_PROGRAM and below.claim is not Claim.NONE:
            return below
        return self._best([itself, below])

    def _from_main_thread(self, process: Process, main: Party) -> Found:
        if main.situation.look is Look.AROUND:
            results = [self._in_thread(process, thread) for thread in process.threads]
            results += [self._reached(child, main, process) for child in process.children]
            return self._passed_on(main, self._best(results))
        # Threads that work compete with the main one for the GIL and the cores, so they always count.
        working = [_alone(thread) for thread in process.threads if thread.situation.is_working]
        self.steps += len(process.threads)
        if main.situation.look is Look.NOWHERE:
            return self._best([_alone(main), *working])
        if self._waits_for_its_waiter(process, main):
            # A worker's main thread may only listen, while its pool's threads have the tasks and wait on the outside.
            active = [_alone(thread) for thread in process.threads if thread.situation.claim is Claim.ACTIVE]
            return self._best([Found(Claim.MAIN, {main: main.weight}), *working, *active])
        return self._passed_on(main, self._best([self._at_the_other_end(process, main), *working]))

    def _in_thread(self, process: Process, thread: Party) -> Found:
        if thread.situation.look is not Look.AT_ITS_OTHER_END:
            return _alone(thread)
        if self._waits_for_its_waiter(process, thread):
            return _NOBODY
        return self._passed_on(thread, self._at_the_other_end(process, thread))

    def _waits_for_its_waiter(self, process: Process, thread: Party) -> bool:
        """As a worker or a server does that has been given nothing to do."""
        ends = (self._processes.get((process.key[0], pid)) for pid in thread.situation.waits_for)
        return any(end in self._path and end is not process and end.main is not None for end in ends if end)

    def _at_the_other_end(self, process: Process, thread: Party) -> Found:
        space, pids = process.key[0], thread.situation.waits_for
        ends = [self._processes.get((space, pid)) for pid in pids] if pids else list(process.children)
        there = [end for end in ends if end is not None]
        if thread.situation.program_claim is Claim.POSSIBLE:
            # A program holds all of its parent's pipes until it calls `exec`, and may have been seen just then. So a
            # background thread whose pipe leads to Python processes, as a pool's does, is waiting for those.
            there = [end for end in there if end.main is not None] or there
        return self._best([self._reached(end, thread, process) for end in there])

    def _reached(self, other: Process, thread: Party, process: Process) -> Found:
        """What is found in another process, as it counts for this thread's wait."""
        claim = thread.situation.program_claim
        is_awaited = claim is not Claim.IDLE_PROGRAM
        if is_awaited and thread.situation.look is Look.AROUND:
            # A poll does not say which child it is for. One that was there long before it began is likelier a helper.
            is_awaited = other.itself is not None and other.itself.since > thread.since - _JUST_BEFORE_NS
        found = self._in_process(other, thread if is_awaited and other.is_below(process) else None)
        if found.claim is not Claim.IDLE_PROGRAM or not is_awaited:
            return found
        # Together they weigh as much as the thread that waits for them.
        total = sum(found.weights.values())
        return Found(claim, {party: weight / total for party, weight in found.weights.items()}, found.followed)

    @staticmethod
    def _passed_on(thread: Party, found: Found) -> Found:
        if found.claim <= thread.situation.yields_to:
            return Found(found.claim, found.weights, [*found.followed, thread])
        return _alone(thread)
