"""Follows one Python thread from step to step: whether it has got anywhere, and whether that is the job's progress.

A sample can catch a poll at any line of its loop, so a line that is merely seen proves nothing. A place counts if the
thread stayed there, if it was busy, or if it is one of more places than a poll has. Times are nanoseconds on the
monotonic clock.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Container, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from instrument._remote.states import LISTENING, Action, Cause, State
from instrument._sampler.movement.wakes import WakeWatch
from instrument._stacks import origin, sources
from instrument._stacks.log import Thread
from instrument._stacks.origin import Stack

if TYPE_CHECKING:
    from instrument._remote import frames

# A loop that goes round no more than so many stacks stays where it is.
_FEW_PLACES = 4
_MOST_AWAITS = 256
# A loop that mostly waits is caught elsewhere only now and then. It is more than a poll if, within this time, that was
# at more than so many stacks. Fewer will do if it also uses more CPU than a poll, both in all and each time it wakes.
_GLIMPSES_LAST_NS, _STACKS_OF_A_POLL = 30_000_000_000, 8
_STACKS_OF_A_POLL_THAT_WORKS, _SHARE_OF_A_POLL, _TURN_OF_A_POLL_NS = 1, 0.005, 250_000
# Shares of a step: for which a thread must wait at a place, and for which it must have a CPU to be busy. On a crowded
# machine a thread that never waits may get very little.
_STAYS, _BUSY, _BUSY_IF_IT_NEVER_WAITS = 0.1, 0.1, 0.02
# A timer may work in bursts, or be held up. So whether a thread is busy, and what it mostly waits for, are each judged
# over about so long.
_LATELY_NS, _BUSY_LATELY = 5e9, 0.05
_HABIT_NS = 60e9
# A poll may block for a moment anywhere in its loop. It has left the loop once it has not rested for this long.
_LONGEST_ROUND_NS = 2_000_000_000

_READY = State.CPU, State.GC, State.RUNNABLE, State.GIL
_FOR_DATA = State.PIPE, State.SOCKET, State.DISK, State.CHILD, State.AWAIT


class Sample(NamedTuple):
    time: int
    stack: Stack
    cause: Cause | None


class ThreadWatch:
    def __init__(self, remote: frames.Thread, thread: Thread, wakes: WakeWatch, now: int) -> None:
        self.remote, self.thread, self.wakes = remote, thread, wakes
        self.place = Sample(now, (), None)
        """Where it mostly is, and since when. A poll is at its sleep."""
        self.awaits: Sequence[tuple[Stack, Cause]] = ()
        """All that it waits for, if it is an idle event loop."""
        self.met_at = self.ran_at = now
        self.longest_wait = 0
        """The longest time for which it did not run, of those that have ended."""
        self.has_come_back = False
        """It has woken at its place and is there again, whatever it did between, as a timer is."""
        self.has_advanced = self.was_woken = False
        """In the latest step it reached other code, or its wait ended early."""
        self.advanced_at = now
        """When that was. That it has left a poll is known only later."""
        self.has_slept = False
        self.runs_only_side_tasks = False
        """It is an event loop whose main task is held up. What it writes comes from the others."""
        self._latest = self.place
        self._stepped_at = now
        self._cpu, self._turns = remote.cpu_time, remote.turns
        self._places: deque[Hashable] = deque(maxlen=_FEW_PLACES)
        self._loop: Stack = ()
        """Where it last waited for a timer."""
        self._glimpses: dict[Stack, int] = {}
        """When it was last seen in passing at each stack, the oldest first."""
        self._known_awaits: set[Stack] = set()
        self._own_frame: origin.Frame | None = None
        self._seemed_elsewhere = self._works = False
        self._at_rest_at = 0
        """When it was last seen waiting for a timer, or in an idle event loop."""
        self._lately_cpu = 0.0
        """The share of its recent time in which it had a CPU."""
        self._leaning = 0.0
        """Above 0 if it has waited longer for data than for timers."""

    def step(self, now: int, samples: Sequence[Sample], awaits: Sequence[tuple[Stack, Cause]], looked_at: int) -> None:
        """`samples` are those since the last step, and `looked_at` is the time of the latest round."""
        length, cpu = max(1, now - self._stepped_at), self.remote.cpu_time - self._cpu
        has_run = cpu > 0 or self.remote.turns != self._turns
        self.was_woken = self.wakes.was_woken_early(looked_at)
        self.has_advanced, self.advanced_at = False, now
        has_woken, earlier_place = has_run and self.ran_at < self._stepped_at, self.place.stack
        if has_run:
            self.longest_wait = max(self.longest_wait, self._stepped_at - self.ran_at)
            self.ran_at = now
        if awaits:
            self._note_awaits(now, awaits)
            is_busy = cpu >= _BUSY * length
            self.has_advanced |= is_busy and any(sample.cause and sample.cause.state in _READY for sample in samples)
        elif has_run or samples or self._latest.stack != self.place.stack:
            self._note_places(now, samples, cpu / length)
        self.has_come_back = self.place.stack == earlier_place and (has_woken or self.has_come_back)
        leaning = (self.state in _FOR_DATA) - _is_a_timer(self.place.cause)
        self._leaning += min(1.0, length / _HABIT_NS) * (leaning - self._leaning)
        self._lately_cpu += min(1.0, length / _LATELY_NS) * (cpu / length - self._lately_cpu)
        self._latest = samples[-1] if samples else self._latest
        self._stepped_at, self._cpu, self._turns = now, self.remote.cpu_time, self.remote.turns

    @property
    def state(self) -> State | None:
        return self.place.cause.state if self.place.cause else None

    @property
    def is_running(self) -> bool:
        return self.state in _READY

    # Whether it has reached other code

    def _note_places(self, now: int, samples: Sequence[Sample], cpu_share: float) -> None:
        length = now - self._stepped_at
        lasted: dict[tuple[Stack, Cause | None], int] = defaultdict(int)
        ends = [*(sample.time for sample in samples), now]
        for sample, end in zip([self._latest, *samples], ends, strict=True):
            # One with no frames is starting, or its interpreter is shutting down.
            if sample.cause is not None:
                lasted[sample.stack, sample.cause] += max(0, end - max(sample.time, self._stepped_at))
        waits = [each for each in lasted if each[1] is not None and each[1].state not in _READY]
        is_busy = cpu_share >= (_BUSY if waits else _BUSY_IF_IT_NEVER_WAITS)
        resting = [each for each in waits if _is_a_timer(each[1]) or _is_an_await(each[1])]
        if resting:
            self._at_rest_at = now
        if now < self._at_rest_at + _LONGEST_ROUND_NS:
            waits = resting
        elif not is_busy and (_is_a_timer(self.place.cause) or _is_an_await(self.place.cause)):
            self.advanced_at = self._at_rest_at
        visited = list(lasted) if is_busy else [each for each in waits if lasted[each] >= _STAYS * length]
        visited = [each for each in visited if not _is_an_await(each[1])]
        for stack, _ in visited:
            self.has_advanced |= self._visit(stack, is_busy=is_busy)
        if visited or (lasted and self.place.cause is None):
            stack, cause = max(visited or lasted, key=lasted.__getitem__)
            has_stayed = stack == self.place.stack or (self.place.stack and not self.has_advanced)
            arrival = next((sample.time for sample in samples if sample.stack == stack), self._latest.time)
            self.place = Sample(self.place.time if has_stayed else arrival, stack, cause)
            self.awaits, self.runs_only_side_tasks = (), False
            self.has_slept |= self.state is State.SLEEP
        if _is_a_timer(self.place.cause) and self.place.stack != self._loop:
            # What was seen on the way here says nothing of this loop.
            self._loop, self._glimpses = self.place.stack, {}
        elif not is_busy:
            self.has_advanced |= self._goes_round_much_code(now, samples, cpu_share)

    def _goes_round_much_code(self, now: int, samples: Sequence[Sample], cpu_share: float) -> bool:
        """As a training loop does that waits for its data nearly all the time."""
        resting = self.place.stack
        # All that happens below the user's line at which it rests is part of that one call.
        own = origin.own_frame(resting)
        if own is None or self.state is State.AWAIT:
            return False
        elsewhere = [each.stack for each in samples if each.stack and each.stack[: own + 1] != resting[: own + 1]]
        for stack in elsewhere:
            self._glimpses.pop(stack, None)
            self._glimpses[stack] = now
        latest = list(self._glimpses.items())[-_STACKS_OF_A_POLL - 1 :]
        self._glimpses = {stack: seen for stack, seen in latest if seen > now - _GLIMPSES_LAST_NS}
        if elsewhere and len(self._glimpses) > _STACKS_OF_A_POLL:
            return True
        cpu_in_a_turn = (self.remote.cpu_time - self._cpu) / max(1, self.remote.turns - self._turns)
        # Twice in a row, since a virtual machine's hiccup is charged to whoever was running.
        worked, self._works = self._works, cpu_share >= _SHARE_OF_A_POLL and cpu_in_a_turn >= _TURN_OF_A_POLL_NS
        return worked and self._works and len(self._glimpses) > _STACKS_OF_A_POLL_THAT_WORKS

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
        is_new = place not in self._places
        if not is_new:
            self._places.remove(place)
        self._places.append(place)
        return is_new

    def _note_awaits(self, now: int, awaits: Sequence[tuple[Stack, Cause]]) -> None:
        """A loop's awaits take turns in its samples, so its place is all of them together."""
        self._at_rest_at = now
        stacks = {stack for stack, _ in awaits}
        # Of many tasks only a random few are read, so an await that was there before may be missing for a while.
        has_left = stacks.isdisjoint(stack for stack, _ in self.awaits)
        is_elsewhere = has_left or not stacks <= self._known_awaits
        # A loop that wakes while its tasks are being read may seem to wait for others. So it must be seen twice.
        is_in_doubt, self._seemed_elsewhere = is_elsewhere and not self._seemed_elsewhere, is_elsewhere
        if is_in_doubt and self.awaits:
            return
        if has_left or len(self._known_awaits) > _MOST_AWAITS:
            self._known_awaits.clear()
        self._known_awaits |= stacks
        self.has_advanced |= is_elsewhere
        self.awaits, self._seemed_elsewhere = awaits, False
        self.place = Sample(now if is_elsewhere else self.place.time, *awaits[0])

    # Whose thread it is

    @property
    def has_own_code(self) -> bool:
        return _whose(self.place.stack).has_own_code

    @property
    def does_the_users_work(self) -> bool:
        """It is in the user's code, as a main thread or with a pool's task."""
        whose = _whose(self.place.stack)
        return whose.has_own_code if self.thread.is_main else whose.has_task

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
        if self._leaning <= 0 or cause is None or cause.state not in _FOR_DATA or cause.waits_on is None:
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


def _is_a_timer(cause: Cause | None) -> bool:
    return cause is not None and (cause.state is State.SLEEP or cause.action is Action.TIME_OUT)


def _is_an_await(cause: Cause | None) -> bool:
    return cause is not None and cause.state is State.AWAIT


def _function(frame: origin.Frame | None) -> tuple[str, str] | None:
    return None if frame is None else frame[:2]


@functools.lru_cache(maxsize=256)
def _lines_that_do_nothing(file: str) -> frozenset[int]:
    """A spin such as `while not done: pass` may be written on two lines, and is still in one place."""
    statements = (line.partition("#")[0].strip() for line in sources.lines_of(file))
    return frozenset(number for number, text in enumerate(statements, 1) if text in ("pass", "continue", "..."))
