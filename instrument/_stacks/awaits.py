"""Turns the samples of an idle event loop into samples of the awaits that it is waiting for.

A thread has one stack at a time, so several awaits take turns at being its stack, each for its share of the time.
Readers then see ordinary samples, which add up to the thread's time.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from instrument._kernel import system_calls
from instrument._kernel.allowance import Allowance
from instrument._kernel.refusals import tolerated
from instrument._real import time
from instrument._remote.runtime import Interpreter
from instrument._remote.states import Cause, State
from instrument._remote.tasks import Tasks
from instrument._stacks.awaited import Await, awaited, handed_over
from instrument._stacks.log import Thread
from instrument._stacks.origin import Stack

if TYPE_CHECKING:
    from instrument._remote import frames

SHARE_FOR_TASKS = 0.008
"""Of a core, for reading tasks in all processes together."""

# The CPU seconds that each process can save up.
_SAVINGS = 0.03
# An allowance forgives a large debt. So a reading that takes more CPU seconds than this is paid for by a rest.
_DEAR = 0.015
# Turns grow with the wait, so that a loop that is idle for hours takes little room.
_SHORTEST_TURN_NS, _LONGEST_TURN_NS, _TURNS_PER_WAIT = 15_000_000, 10_000_000_000, 50
_MOST_OWED = 1024
_AWAIT = Cause(State.AWAIT)
_THE_LOOP_ITSELF = {Await((), on_a_descriptor=True): 1.0}

_with_a_loop: weakref.WeakSet[Awaits] = weakref.WeakSet()


@dataclass(eq=False)
class Idle:
    """A loop that has nothing to run."""

    stack: Stack
    """Its thread's, down to the loop."""
    shares: dict[Await, float]
    is_read: bool = False
    """Until its tasks have been read, `shares` are those of the time before."""
    turns: int = 0
    """Its thread's count of turns on a CPU, when it was last seen."""

    def at(self, shown: Await, call: Cause) -> tuple[Stack, Cause]:
        """The sample for one of its awaits. `call` is the cause of the loop's system call, which names its peers."""
        return self.stack + shown.stack, call._replace(state=State.AWAIT) if shown.on_a_descriptor else _AWAIT


class Awaits:
    """For the threads of one process."""

    def __init__(self, interpreter: Interpreter, excuse: Callable[[float], None]) -> None:
        """`excuse` is told the CPU seconds that reading tasks takes, since those have an allowance of their own."""
        self._tasks = Tasks(interpreter)
        self._excuse = excuse
        self._allowance = Allowance(_SAVINGS)
        self._rests_until = 0.0
        self._latest: dict[frames.Thread, Idle] = {}

    def on_block(self, thread: frames.Thread, stack: Stack) -> Idle | None:
        """Call it at the sample, for a thread that is blocked. None unless it is in an idle loop."""
        loops_stack = self._down_to_the_loop(thread, stack)
        if loops_stack is None:
            return None
        idle = self._latest.get(thread)
        if idle is None or idle.stack != loops_stack:
            idle = Idle(loops_stack, _THE_LOOP_ITSELF)
            _with_a_loop.add(self)
        elif idle.is_read and idle.turns != thread.turns:
            idle = Idle(loops_stack, idle.shares)
        idle.turns = thread.turns
        self._latest[thread] = idle
        self._read_if_affordable(thread, idle)
        return idle

    def catch_up(self) -> None:
        """Read the tasks that were too dear to read at the sample. A loop that stays idle is not sampled again."""
        for thread, idle in list(self._latest.items()):
            if thread.is_gone:
                del self._latest[thread]
            elif thread.look and thread.look[-1] is idle:
                self._read_if_affordable(thread, idle)

    def handed_over(self, thread: frames.Thread) -> list[tuple[Stack, Cause]]:
        """See `awaited.handed_over`. Nothing if the thread has no idle loop."""
        idle = self._latest.get(thread)
        if idle is not None:
            with tolerated():
                return [idle.at(each, _AWAIT) for each in handed_over(self._tasks, thread.address)]
        return []

    def _down_to_the_loop(self, thread: frames.Thread, stack: Stack) -> Stack | None:
        if len(stack) > 1 and stack[-1][1].endswith("selectors.py"):
            return stack[:-1] if stack[-2][0].endswith("_run_once") else None
        # A compiled loop has no frames, and is known by its system call.
        call = system_calls.parse(thread.call)
        if call is None or not call.name.startswith("epoll_"):
            return None
        with tolerated():
            return stack if self._tasks.is_compiled(self._tasks.running_loop(thread.address)) else None
        return None

    def _read_if_affordable(self, thread: frames.Thread, idle: Idle) -> None:
        share = SHARE_FOR_TASKS / len(_with_a_loop)
        if idle.is_read or time.monotonic() < self._rests_until or not self._allowance.is_open(share):
            return
        began = time.thread_time()
        # The kernel refuses once a process has changed its user.
        with tolerated():
            shares = awaited(self._tasks, thread.address)
            if shares is not None:
                idle.shares, idle.is_read = shares or _THE_LOOP_ITSELF, True
        spent = time.thread_time() - began
        self._allowance.spend(spent)
        if spent > _DEAR:
            self._rests_until = time.monotonic() + spent / share
        self._excuse(spent)


class Turns:
    """Records the idle times of one thread's loop."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._idle: Idle | None = None
        self._call = _AWAIT
        self._owed: dict[Await, float] = defaultdict(float)
        """By how many nanoseconds each await is short of its share so far. This carries over from wait to wait."""
        self._began = self._turn_began = self._turn_ends = 0
        self._shown: Await | None = None
        self._shares: dict[Await, float] = {}
        """Those that held when the turn began."""

    def begin(self, now: int, idle: Idle, call: Cause) -> None:
        """Call `end` first."""
        self._idle, self._began, self._call = idle, now, call
        self._take_turn(now, idle)

    def awaits(self) -> list[tuple[Stack, Cause]]:
        """The samples that are taking turns, the largest share first. Nothing unless the loop is idle."""
        if self._idle is None:
            return []
        shares = self._idle.shares
        return [self._idle.at(each, self._call) for each in sorted(shares, key=lambda each: -shares[each])]

    @property
    def only_waits_for_a_hand_over(self) -> bool:
        """No task was found that could end its waits, so any that do run are heartbeats or the like."""
        return self._idle is not None and all(each.is_handed_over for each in self._idle.shares)

    def advance(self, until: int) -> None:
        while self._idle is not None and self._turn_ends < until:
            self._settle(self._turn_ends)
            self._take_turn(self._turn_ends, self._idle)

    def end(self, now: int) -> None:
        self.advance(now)
        self._settle(now)
        self._idle = None

    def _take_turn(self, now: int, idle: Idle) -> None:
        length = min(max(_SHORTEST_TURN_NS, (now - self._began) // _TURNS_PER_WAIT), _LONGEST_TURN_NS)
        shares = self._shares = idle.shares
        shown = self._shown = max(shares, key=lambda each: self._owed[each] + shares[each] * length)
        self._turn_began, self._turn_ends = now, now + length
        stack, cause = idle.at(shown, self._call)
        self._thread.see(now, stack, 0, cause)

    def _settle(self, now: int) -> None:
        if self._shown is not None and len(self._shares) > 1:
            length = now - self._turn_began
            for each, share in self._shares.items():
                self._owed[each] += share * length
            self._owed[self._shown] -= length
        self._shown = None
        if len(self._owed) > _MOST_OWED:
            self._owed.clear()
