"""Divides each moment of a run's wall clock among the threads and programs that held the run up.

The samples of all hosts pass through here in order of time, and come out in the same order with their part of the
clock. `wait_graph` says who gets one moment. It is asked again only when some thread's situation has changed.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._journal.processes import ProcessRecord
from instrument._recording.stacks import places, wait_graph
from instrument._recording.stacks.places import Stack
from instrument._recording.stacks.reader import StackSample
from instrument._recording.stacks.wait_graph import IDLE, Claim, Party, Process, ProcessKey, Search, Situation
from instrument._remote.states import WORKING, Gil, State
from instrument._stacks import origin

# The processes of one round are read within about this time of each other.
_SHORTEST_STEP_NS = 1_000_000
# Past so many steps of searching, each further step buys this long a rest. That bounds the cost of a second of the run,
# whatever the number of threads. In a run that long, fewer moments still give the same shares.
_FREE_STEPS, _REST_NS_PER_STEP = 300_000, 2_000_000
_STEPS_OF_ANY_SEARCH = 30
# On a crowded machine, a thread that wakes for a chore may take this long to get back to sleep.
_CHORE_NS = 250_000_000
_NO_THREAD = StackSample(0, "", 0, (), 0.0, 0.0, 0, "", 0, None, State.OTHER, None, (), Gil.NOT_KNOWN, 0.0)


@dataclass(eq=False, slots=True)
class Stretch:
    """A time for which a thread stayed as it was, or a piece of a process's life."""

    start: int
    end: int
    process: ProcessKey
    parent_pid: int | None
    samples: list[StackSample] = field(default_factory=list)
    """A thread has several where its time is divided, as between `cpu` and `runnable`."""
    rounds: Sequence[int] = ()
    """The times at which its sampler read stacks."""
    record: ProcessRecord | None = None
    started: int = 0
    """When the process of `record` did, which may be before the part that is being read."""
    clock: float = 0.0
    counted: int = 0
    followed: int = 0
    delegated: float = 0.0
    """Nanoseconds: see `Divided`."""
    member: _Member | None = None


class Divided(NamedTuple):
    """A sample with its part of the run, in seconds."""

    sample: StackSample
    start: int
    end: int
    """The part of its time that is being read, and that the figures are of."""
    rounds: Sequence[int]
    clock: float
    """Of the wall clock. Over all samples, this adds up to the time that can be explained."""
    counted: float
    """The part of its own time in which it held the run up: by itself, or by waiting for another program."""
    followed: float
    """The part in which its wait led to other threads, which are counted in its place."""
    delegated: float
    """Of the wall clock, what went to threads with none of the user's code while this line of the user's waited."""
    process: ProcessKey


@dataclass(eq=False, slots=True)
class _Member:
    """A party, and what it has been given since the latest division."""

    party: Party
    process: Process
    thread: int | None
    """None for a process as a whole."""
    is_main: bool = False
    latest: Stretch | None = None
    next_situation: Situation = IDLE
    credited: Stretch | None = None
    """After a change of situation this stays the earlier stretch, until the moment is divided again."""
    credited_until: int = 0
    share: float = 0.0
    is_counted: bool = False
    is_followed: bool = False
    works_for: _Member | None = None
    """While it has a share, the main thread that waits for it in the user's code."""
    started_by: StackSample | None = None
    is_starter_settled: bool = False
    """These two are of another program."""
    clock_while_starting: float | None = None
    """Of a Python process, until it is first seen in its script."""
    slept_at: Stack = ()
    last_wait: StackSample | None = None
    last_waited_as: Situation = IDLE

    def credit(self, now: int) -> None:
        length, self.credited_until = now - self.credited_until, now
        if self.credited is None:
            return
        self.credited.clock += length * self.share
        if self.clock_while_starting is not None:
            self.clock_while_starting += length * self.share
        if self.is_counted:
            self.credited.counted += length
        elif self.is_followed:
            self.credited.followed += length
        waiting = self.works_for.credited if self.works_for is not None else None
        if waiting is not None and not _is_in_own_code(self.credited):
            waiting.delegated += length * self.share


class Division:
    def __init__(self, listed: Container[ProcessKey], is_wrapper: Callable[[str], bool]) -> None:
        """`listed` are the processes that are known to belong to the run. `is_wrapper` is asked about a journal."""
        self._listed, self._is_wrapper = listed, is_wrapper
        self._processes: dict[ProcessKey, Process] = {}
        self._roots: dict[Process, None] = {}
        self._parent_keys: dict[Process, ProcessKey] = {}
        self._members: dict[Process, dict[int | None, _Member]] = {}
        self._by_party: dict[Party, _Member] = {}
        self._waiting: deque[Stretch] = deque()
        self._ends: list[tuple[int, int, Stretch]] = []
        self._order = itertools.count()
        self._changed: dict[_Member, None] = {}
        self._involved: list[_Member] = []
        self._now = self._due = self._rest_until = self._steps = 0

    def add(self, stretch: Stretch) -> list[Divided]:
        """Take the next stretch. Gives the earlier samples whose part is now known."""
        self._advance(max(stretch.start, self._now))
        self._waiting.append(stretch)
        has_state = stretch.record is not None or stretch.samples[0].state is not None
        if has_state and stretch.end > self._now:
            self._begin(stretch)
        known: list[Divided] = []
        while self._waiting and not _is_in_use(self._waiting[0]):
            known += self._results(self._waiting.popleft())
        return known

    def finish(self, end: int) -> Iterator[Divided]:
        """Gives the rest. Nothing counts after `end`."""
        self._advance(max(end, self._now))
        for member in self._involved:
            member.credit(self._now)
        for stretch in self._waiting:
            stretch.end = min(stretch.end, max(end, stretch.start))
            yield from self._results(stretch)

    # Keeping track of who is there

    def _advance(self, now: int) -> None:
        while self._ends and self._ends[0][0] < now:
            end, _, stretch = heapq.heappop(self._ends)
            if stretch.member is not None and stretch.member.latest is stretch:
                self._divide_if_due(end)
                self._now = max(self._now, end)
                stretch.member.latest = None
                self._note_change(stretch.member, IDLE)
        self._divide_if_due(now)
        self._now = now

    def _begin(self, stretch: Stretch) -> None:
        member = stretch.member = self._member_of(stretch)
        member.latest = stretch
        heapq.heappush(self._ends, (stretch.end, next(self._order), stretch))
        situation = self._situation_in(stretch, member) if stretch.samples else member.party.situation
        if member.credited is None or member in self._changed or situation != member.party.situation:
            self._note_change(member, situation)
        else:
            member.credit(self._now)
            member.credited = stretch
        if stretch.samples:
            self._note_sample(member, stretch.samples[0])

    def _note_sample(self, member: _Member, sample: StackSample) -> None:
        if sample.state is State.SLEEP and sample.stack != member.slept_at:
            member.slept_at, member.party.since = sample.stack, self._now
            if sample.time < self._now:
                # It began before the part that is being read. If it is a poll, it is likeliest for the newest child.
                children = (self._members[child].get(None) for child in member.process.children)
                member.party.since = max((child.party.since for child in children if child), default=self._now)
            if member.process.children and member not in self._changed:
                self._note_change(member, member.party.situation)  # This poll may be for another child.
        itself = self._members[member.process].get(None) if member.is_main else None
        if itself is not None and itself.clock_while_starting is not None and _is_in_its_script(sample):
            # Only now is it known that the process was starting, and not just unreadable.
            itself.credit(self._now)
            start_up = _NO_THREAD._replace(time=self._now, end=self._now, stack=(places.STARTING,))
            stretch = Stretch(self._now, self._now, member.process.key, None, [start_up])
            stretch.clock, itself.clock_while_starting = itself.clock_while_starting, None
            self._waiting.append(stretch)

    def _situation_in(self, stretch: Stretch, member: _Member) -> Situation:
        first = stretch.samples[0]
        if first.state not in WORKING:
            member.last_wait, member.last_waited_as = first, self._situation_of_a_wait(stretch)
            return member.last_waited_as
        if member.last_wait is not None and _is_waking_up(first, member.last_wait):
            return member.last_waited_as
        has_just_woken = member.last_wait is not None and first.time < member.last_wait.end + _CHORE_NS
        return wait_graph.perhaps_at_work(first) if has_just_woken or first.state is State.GIL else wait_graph.AT_WORK

    def _situation_of_a_wait(self, stretch: Stretch) -> Situation:
        space, members = stretch.process[0], stretch.samples[0].waits_for
        if members:
            members = tuple(pid for pid in members if (space, pid) in self._processes or (space, pid) in self._listed)
        situations = (wait_graph.waiting(sample, members) for sample in stretch.samples)
        return min(situations, key=lambda situation: situation.claim)

    def _note_change(self, member: _Member, situation: Situation) -> None:
        if not self._changed:
            self._due = max(self._now, self._rest_until)
        member.next_situation = situation
        self._changed[member] = None

    def _member_of(self, stretch: Stretch) -> _Member:
        process = self._processes.get(stretch.process) or self._add_process(stretch)
        thread = stretch.samples[0].thread if stretch.samples else None
        members = self._members[process]
        if thread not in members:
            party = Party() if stretch.record is None else self._party_of(stretch.record, stretch.started)
            is_main = bool(stretch.samples) and stretch.samples[0].stack[-1][0] == places.MAIN
            members[thread] = self._by_party[party] = _Member(party, process, thread, is_main)
            # One that records has run its script, though perhaps before the sampler was there to see it.
            if stretch.record is not None and stretch.record.python and stretch.record.journal is None:
                members[thread].clock_while_starting = 0.0
        return members[thread]

    def _party_of(self, record: ProcessRecord, start: int) -> Party:
        if record.helper or (record.journal is not None and self._is_wrapper(record.journal)):
            return Party()
        return Party(Situation(Claim.NO_FRAMES)) if record.python else wait_graph.program(_cores(record), start)

    def _add_process(self, stretch: Stretch) -> Process:
        process = self._processes[stretch.process] = Process(stretch.process)
        self._members[process] = {}
        self._parent_keys[process] = stretch.process[0], stretch.parent_pid
        self._set_parent(process, self._processes.get(self._parent_keys[process]))
        # At the start of a window, a child may come before its parent.
        for child in [root for root in self._roots if self._parent_keys[root] == process.key]:
            self._set_parent(child, process)
        return process

    def _set_parent(self, process: Process, parent: Process | None) -> None:
        if parent is not None and (parent is process or parent.is_below(process)):
            parent = None  # Only a damaged recording or a reused pid says so.
        self._siblings(process).pop(process, None)
        process.parent = parent
        self._siblings(process)[process] = None

    def _siblings(self, process: Process) -> dict[Process, None]:
        return self._roots if process.parent is None else process.parent.children

    def _apply_change(self, member: _Member) -> None:
        party, process, is_there = member.party, member.process, member.latest is not None
        member.credit(self._due)
        member.credited, party.situation = member.latest, member.next_situation
        if member.thread is None:
            process.itself = party if is_there else None
        elif member.is_main and is_there:
            process.main = party
        elif process.main is party:  # After an `exec`, another thread may be the main one already.
            process.main = None
        elif party.situation == IDLE:
            process.threads.pop(party, None)
        else:
            process.threads[party] = None
        if not is_there:
            self._remove(member)

    def _remove(self, member: _Member) -> None:
        process = member.process
        del self._members[process][member.thread], self._by_party[member.party]
        if self._members[process]:
            return
        for child in list(process.children):
            self._set_parent(child, process.parent)
        del self._siblings(process)[process], self._processes[process.key]
        del self._members[process], self._parent_keys[process]

    # Dividing

    def _divide_if_due(self, now: int) -> None:
        if not self._changed or self._due >= now:
            return
        for member in self._involved:
            member.credit(max(self._due, member.credited_until))
            member.share, member.is_counted, member.is_followed, member.works_for = 0.0, False, False, None
        for member in self._changed:
            self._apply_change(member)
        self._changed.clear()
        search = Search(self._processes)
        found = search.from_the_top(self._roots)
        self._give(found)
        self._note_starters(search.awaited, found)
        steps = search.steps + _STEPS_OF_ANY_SEARCH
        self._steps += steps
        rest = steps * _REST_NS_PER_STEP if self._steps > _FREE_STEPS else 0
        self._rest_until = self._due + max(_SHORTEST_STEP_NS, rest)

    def _give(self, found: wait_graph.Found) -> None:
        total = sum(found.weights.values())
        only_programs = all(party.is_program for party in found.weights)
        self._involved = [self._by_party[party] for party in dict.fromkeys((*found.weights, *found.followed))]
        for member in self._involved:
            member.credited_until = self._due
            member.share = found.weights.get(member.party, 0.0) / total
            member.is_counted = member.party in found.weights or only_programs
            member.is_followed = not member.is_counted
        for member in self._involved:
            if member.share and member.thread is not None:
                member.works_for = self._own_waiter(member.process)

    def _own_waiter(self, process: Process | None) -> _Member | None:
        """The nearest main thread, of this process or one above it, whose wait in the user's code was followed."""
        while process is not None:
            main = None if process.main is None else self._by_party[process.main]
            if main is not None and main.is_followed and main.credited and _is_in_own_code(main.credited):
                return main
            process = process.parent
        return None

    def _note_starters(self, awaited: dict[Party, Party], found: wait_graph.Found) -> None:
        """Starting a program takes too little time to be sampled, so the first line to wait for it stands in."""
        programs = dict.fromkeys(awaited)
        for party in found.weights:
            process: Process | None = self._by_party[party].process
            while process is not None and process.itself is not None and process.itself.is_program:
                programs[process.itself] = None
                process = process.parent
        for party in programs:
            member = self._by_party[party]
            if member.is_starter_settled:
                continue
            waiter = self._sample_of(awaited.get(party))
            if waiter is None or not wait_graph.has_own_code(waiter.stack):
                waiter = self._own_line_above(member.process, found) or waiter
            if waiter is None:
                continue
            member.started_by = waiter
            # At first a wait that names no child may be that of the line before, which has yet to be sampled again.
            is_current = bool(waiter.waits_on) or self._due > party.since + _CHORE_NS
            member.is_starter_settled = is_current and wait_graph.has_own_code(waiter.stack)

    def _own_line_above(self, process: Process, found: wait_graph.Found) -> StackSample | None:
        """The user's line that waits for a program by a poll, or through a library's thread."""
        above = process.parent
        while above is not None and above.main is None:
            above = above.parent
        sample = self._sample_of(above.main) if above is not None and above.main in found.followed else None
        if sample is None or not wait_graph.has_own_code(sample.stack):
            return None
        # An event loop's tasks take turns as its stack, and most may have nothing to do with a program.
        awaits_a_program = any(frame[1].endswith("asyncio/subprocess.py") for frame in sample.stack)
        return sample if sample.state is not State.AWAIT or awaits_a_program else None

    def _sample_of(self, thread: Party | None) -> StackSample | None:
        stretch = None if thread is None else self._by_party[thread].credited
        return None if stretch is None else stretch.samples[0]

    # What comes out

    def _results(self, stretch: Stretch) -> Iterable[Divided]:
        if stretch.record is not None:
            return self._of_a_life(stretch, stretch.record)
        results = []
        for sample in stretch.samples:
            length = sample.end - sample.time
            seconds_per_ns = sample.wall / length if length > 0 else 1e-9
            clock, delegated = stretch.clock * seconds_per_ns, stretch.delegated * seconds_per_ns
            counted, followed = stretch.counted * seconds_per_ns, stretch.followed * seconds_per_ns
            times = stretch.start, stretch.end, stretch.rounds
            results.append(Divided(sample, *times, clock, counted, followed, delegated, stretch.process))
        return results

    def _of_a_life(self, stretch: Stretch, record: ProcessRecord) -> list[Divided]:
        """A process stands in the totals as a frame of its own, which for a program is below the line that ran it."""
        member, wall = stretch.member, (stretch.end - stretch.start) / 1e9
        if member is None or (record.python and not stretch.clock):
            return []
        sample = _NO_THREAD._replace(time=stretch.start, end=stretch.end, wall=wall, pid=record.pid)
        if record.python:
            sample = sample._replace(stack=(places.NO_FRAMES,), wall=stretch.clock / 1e9)
        else:
            sample = sample._replace(stack=(places.program_frame(record.program or "?"),), cpu=wall * _cores(record))
        if (by := member.started_by) is not None:
            stack = (*sample.stack, *by.stack)
            sample = sample._replace(stack=stack, process_id=by.process_id, thread=by.thread, wrapper_id=by.wrapper_id)
        clock, counted = stretch.clock / 1e9, stretch.counted / 1e9
        return [Divided(sample, stretch.start, stretch.end, (), clock, counted, 0.0, 0.0, stretch.process)]


def _is_in_use(stretch: Stretch) -> bool:
    member = stretch.member
    return member is not None and (member.latest is stretch or member.credited is stretch)


def _is_in_own_code(stretch: Stretch) -> bool:
    return wait_graph.has_own_code(stretch.samples[0].stack)


def _is_waking_up(sample: StackSample, last_wait: StackSample) -> bool:
    """On a crowded machine a poll spends much of its time in the queue for a CPU. It is still a poll, and not work."""
    has_yet_to_run = sample.state in (State.RUNNABLE, State.GIL)
    is_back_from_a_sleep = sample.state is State.CPU and last_wait.state is State.SLEEP
    return (has_yet_to_run or is_back_from_a_sleep) and sample.stack == last_wait.stack


def _is_in_its_script(sample: StackSample) -> bool:
    """As opposed to the interpreter's own start, which imports `site`."""
    if len(sample.stack) < 2:
        return False
    name, file, *_ = sample.stack[-2]
    return origin.library(file) == "runpy" or (name == "<module>" and not file.startswith("<frozen"))


def _cores(record: ProcessRecord) -> float:
    life = ((record.seen_time or 0) - (record.start_time or 0)) / 1e9
    return ((record.cpu_user or 0.0) + (record.cpu_system or 0.0)) / life if life > 0 else 0.0
