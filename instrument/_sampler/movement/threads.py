"""Follows one Python thread from step to step: whether it has got anywhere, and whether that is the job's progress.

A sample can catch a poll at any line of its loop, so a line that is merely seen proves nothing. A place counts if the
thread stayed there, or if it was busy. Times are nanoseconds on the monotonic clock.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Container, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from instrument._kernel import system_calls
from instrument._remote.states import LISTENING, Cause, State
from instrument._stacks import origin, sources
from instrument._stacks.log import Thread
from instrument._stacks.origin import Stack

if TYPE_CHECKING:
    from instrument._remote import frames

# A loop that goes round no more than so many stacks stays where it is.
_FEW_PLACES = 4
_MOST_AWAITS = 256
# Shares of a step: for which a thread must wait at a place, and for which it must have a CPU to be busy. On a crowded
# machine a thread that never waits may get very little.
_STAYS, _BUSY, _BUSY_IF_IT_NEVER_WAITS = 0.1, 0.1, 0.02
# A timer may work in bursts. What a thread mostly does is judged over about this long.
_LATELY_NS, _BUSY_LATELY = 5e9, 0.05
# By so much a wake-up may be seen late.
_SEEN_LATE_NS = 200_000_000

_READY = State.CPU, State.GC, State.RUNNABLE, State.GIL
_FOR_DATA = State.PIPE, State.SOCKET, State.DISK, State.CHILD, State.AWAIT
_WITHOUT_A_TIMEOUT = {
    "read",
    "readv",
    "write",
    "writev",
    "recvfrom",
    "recvmsg",
    "sendto",
    "sendmsg",
    "accept",
    "accept4",
}
_TIMEOUT_IN_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
_TIMEOUT_BY_POINTER = {"futex": 3, "ppoll": 2, "select": 4, "pselect6": 4}
"""These two give the place of the timeout among a call's arguments."""


class Sample(NamedTuple):
    time: int
    stack: Stack
    cause: Cause | None


class _Wait(NamedTuple):
    """The system call in which a thread was blocked."""

    name: str
    ends_by_itself_after: float
    """The earliest moment at which its timeout can run out."""


class ThreadWatch:
    def __init__(self, remote: frames.Thread, thread: Thread, now: int) -> None:
        self.remote, self.thread = remote, thread
        self.place = Sample(now, (), None)
        """Where it mostly is, and since when. A poll is at its sleep."""
        self.awaits: Sequence[tuple[Stack, Cause]] = ()
        """All that it waits for, if it is an idle event loop."""
        self.met_at = self.ran_at = now
        self.has_advanced = False
        """In the latest step it reached other code, or was given what it was waiting for."""
        self.has_slept = False
        self._latest = self.place
        self._stepped_at = self._looked_at = now
        self._cpu, self._turns = remote.cpu_time, remote.turns
        self._wait: _Wait | None = None
        self._places: deque[Hashable] = deque(maxlen=_FEW_PLACES)
        self._known_awaits: set[Stack] = set()
        self._own_frame: origin.Frame | None = None
        self._lately_cpu = self._lately_for_data = 0.0
        """The shares of its recent time in which it had a CPU, and waited for data."""

    def step(self, now: int, samples: Sequence[Sample], awaits: Sequence[tuple[Stack, Cause]], looked_at: int) -> None:
        """`samples` are those since the last step, and `looked_at` is the time of the latest round."""
        length, cpu = max(1, now - self._stepped_at), self.remote.cpu_time - self._cpu
        has_run = cpu > 0 or self.remote.turns != self._turns
        self.has_advanced = self._was_woken_early(looked_at, has_run=has_run)
        if has_run:
            self.ran_at = now
        if awaits:
            self._note_awaits(now, awaits, samples if cpu >= _BUSY * length else ())
        elif has_run or samples or self._latest.stack != self.place.stack:
            self.awaits = ()
            self._note_places(now, samples, cpu / length)
        weight = min(1.0, length / min(_LATELY_NS, now - self.met_at or 1))
        self._lately_for_data += weight * ((self.state in _FOR_DATA) - self._lately_for_data)
        self._lately_cpu += min(1.0, length / _LATELY_NS) * (cpu / length - self._lately_cpu)
        self._latest = samples[-1] if samples else self._latest
        self._stepped_at, self._cpu, self._turns = now, self.remote.cpu_time, self.remote.turns

    @property
    def state(self) -> State | None:
        return self.place.cause.state if self.place.cause else None

    # Whether it has reached other code

    def _note_places(self, now: int, samples: Sequence[Sample], cpu_share: float) -> None:
        length = now - self._stepped_at
        lasted: dict[tuple[Stack, Cause | None], int] = defaultdict(int)
        ends = [*(sample.time for sample in samples), now]
        for sample, end in zip([self._latest, *samples], ends, strict=True):
            if sample.stack:
                lasted[sample.stack, sample.cause] += max(0, end - max(sample.time, self._stepped_at))
        waits = [each for each in lasted if each[1] is not None and each[1].state not in _READY]
        is_busy = cpu_share >= (_BUSY if waits else _BUSY_IF_IT_NEVER_WAITS)
        visited = list(lasted) if is_busy else [each for each in waits if lasted[each] >= _STAYS * length]
        for stack, _ in visited:
            self.has_advanced |= self._visit(stack, is_busy=is_busy)
        if visited or (lasted and not self.place.stack):
            stack, cause = max(visited or lasted, key=lasted.__getitem__)
            has_stayed = stack == self.place.stack or (self.place.stack and not self.has_advanced)
            arrival = next((sample.time for sample in samples if sample.stack == stack), self._latest.time)
            self.place = Sample(self.place.time if has_stayed else arrival, stack, cause)
            self.has_slept |= self.state is State.SLEEP

    def _visit(self, stack: Stack, *, is_busy: bool) -> bool:
        """Whether this is other code. For a busy thread, every other line of the user's is."""
        own = origin.own_frame(stack)
        frame = None if own is None else stack[own]
        if frame is not None and is_busy and frame[2] in _lines_that_do_nothing(frame[1]):
            return False
        earlier, self._own_frame = self._own_frame, frame
        is_elsewhere = frame != earlier if is_busy else _function(frame) != _function(earlier)
        return self._is_new(stack) or is_elsewhere

    def _is_new(self, place: Hashable) -> bool:
        if place in self._places:
            return False
        self._places.append(place)
        return True

    def _note_awaits(self, now: int, awaits: Sequence[tuple[Stack, Cause]], busy_at: Sequence[Sample]) -> None:
        """A loop's awaits take turns in its samples, so its place is all of them together."""
        stacks = {stack for stack, _ in awaits}
        # Of many tasks only a random few are read, so an await that was there before may be missing for a while.
        has_left = stacks.isdisjoint(stack for stack, _ in self.awaits)
        is_elsewhere = has_left or not stacks <= self._known_awaits
        if has_left or len(self._known_awaits) > _MOST_AWAITS:
            self._known_awaits.clear()
        self._known_awaits |= stacks
        has_worked = any(sample.cause and sample.cause.state in _READY for sample in busy_at)
        self.has_advanced |= is_elsewhere or has_worked
        self.awaits = awaits
        self.place = Sample(now if is_elsewhere else self.place.time, *awaits[0])

    # Whether it was given what it waited for

    def _was_woken_early(self, looked_at: int, *, has_run: bool) -> bool:
        """A thread that is back in a wait which no timeout can have ended has been handed something.

        Nothing else shows an item on a queue, or bytes on a socket, which the kernel leaves out of a thread's I/O.
        """
        earlier, began_after = self._wait, self._looked_at - _SEEN_LATE_NS
        self._looked_at = looked_at
        if not has_run:
            return False
        self._wait = _wait_in(self.remote.call, began_after)
        if earlier is None or self._wait is None or earlier.name != self._wait.name:
            return False
        return looked_at < earlier.ends_by_itself_after

    def forget_wait(self) -> None:
        """Its process was stopped. That wakes every thread, and gives it nothing."""
        self._wait = None

    # Whose thread it is

    @property
    def has_own_code(self) -> bool:
        return _whose(self.place.stack).has_own_code

    @property
    def is_joining(self) -> bool:
        """It waits for threads to end."""
        innermost = (frame for frame in self.place.stack[-3:] if origin.library(frame[1]) == "threading")
        return any(origin.plain_name(frame[0]) in ("join", "_shutdown") for frame in innermost)

    @property
    def waits_for_a_caller(self) -> bool:
        return self.place.cause is not None and (self.place.cause.waits_on or "").startswith(LISTENING)

    def does_chores(self, members: Container[int], *, has_children: bool) -> bool:
        """Whether it is a timer, a heartbeat or a launcher's poll. `members` are the pids of the run on this host."""
        if self._lately_cpu >= _BUSY_LATELY and self.state is not State.SLEEP:
            return False
        whose, cause = _whose(self.place.stack), self.place.cause
        waits_on_the_run = cause is not None and any(pid in members for pid in cause.waits_for)
        if self.thread.is_main:
            is_launcher = has_children and self.has_slept
            is_engines_loop = self.state is State.AWAIT and waits_on_the_run
            return not whose.has_own_code and (is_launcher or is_engines_loop)
        if whose.has_task or self._lately_cpu >= _BUSY_LATELY:
            return False
        if self._lately_for_data < 0.5 or cause is None or cause.waits_on is None:
            return True
        # What a library's thread gets from another member, such as a heartbeat, counts at the sender if at all.
        return waits_on_the_run and not whose.has_own_code


class _Whose(NamedTuple):
    has_own_code: bool
    has_task: bool
    """A library's loop, such as a pool's, has called the user's code."""


@functools.lru_cache(maxsize=1024)
def _whose(stack: Stack) -> _Whose:
    # A forked worker has the frames of its parent outside its own.
    inherited = max((at for at, frame in enumerate(stack) if origin.starts_worker(frame)), default=0)
    frames = origin.without_ours(stack[inherited:])
    has_own_code = origin.own_frame(frames) is not None
    return _Whose(has_own_code, has_own_code and not origin.is_the_users_thread(frames))


def _function(frame: origin.Frame | None) -> tuple[str, str] | None:
    return None if frame is None else frame[:2]


@functools.lru_cache(maxsize=256)
def _lines_that_do_nothing(file: str) -> frozenset[int]:
    """A spin such as `while not done: pass` may be written on two lines, and is still in one place."""
    statements = (line.partition("#")[0].strip() for line in sources.lines_of(file))
    return frozenset(number for number, text in enumerate(statements, 1) if text in ("pass", "continue", "..."))


def _wait_in(text: bytes, began_after: int) -> _Wait | None:
    """None unless it is blocked in a call whose timeout is known."""
    call = system_calls.parse(text)
    if call is None:
        return None
    if call.name in _TIMEOUT_IN_MILLISECONDS:
        milliseconds = call.integer(_TIMEOUT_IN_MILLISECONDS[call.name])
        return _Wait(call.name, math.inf if milliseconds < 0 else began_after + milliseconds * 1e6)
    has_no_timeout = call.name in _TIMEOUT_BY_POINTER and not call.arguments[_TIMEOUT_BY_POINTER[call.name]]
    return _Wait(call.name, math.inf) if has_no_timeout or call.name in _WITHOUT_A_TIMEOUT else None
