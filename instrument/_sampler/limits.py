"""Holds tasks to their limits, from outside their process.

The process keeps its own time, but only we can measure its memory. We also step in when its threads cannot: with a
signal for a call that holds the GIL, and as the last resort by killing it.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

from instrument._control import board, limits
from instrument._control.board import Board, Limit
from instrument._control.limits import GRACE, Breach, Posting
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded
from instrument._journal import layout
from instrument._kernel import process, runaway
from instrument._kernel.process import Stat
from instrument._sampler.watched import Watched, state_of

# The kernel rounds a process's start down to its clock tick.
_TICK = 0.01
# Seconds. A process that has not looked at an overdue task for this long has a thread that holds the GIL.
_SILENCE = 0.25
# After one task is stopped for its memory, those beside it wait this long, or until memory grows by this much more.
_NEIGHBOURS_WAIT = 2.0
_NEIGHBOURS_SHARE, _NEIGHBOURS_BYTES = 0.1, 64 << 20

_Open = dict[Limit, Posting]


class _Reading(NamedTuple):
    memory: int
    time: float


class _LimitedProcess:
    """A process that has had a task with a limit."""

    def __init__(self, member: Member, its_board: Board, alarm_path: str) -> None:
        self.killed_for: str | None = None
        self._member, self._board, self._alarm_path = member, its_board, alarm_path
        state = state_of(member)
        began = process.created(state) if state else time.time()
        self._gauge = runaway.Gauge(began, member.facts.get("memory_cgroup"))
        self._lowest_limit = math.inf
        self._past_memory: dict[Limit, _Reading] = {}
        """The open tasks that have been told of their memory."""
        self._last_told = _Reading(0, -math.inf)
        self._looked_at = self._suspended_at = 0.0
        self._signalled_at: dict[float, float] = {}
        """By thread."""

    def check(self) -> float:
        """Returns when to check again."""
        now = time.monotonic()
        postings = ((limit, limits.read_posting(self._board, limit)) for limit in self._board.limits())
        open_limits = {limit: posting for limit, posting in postings if posting is not None}
        self._past_memory = {limit: seen for limit, seen in self._past_memory.items() if limit in open_limits}
        self._looked_at = max([self._looked_at, *(posting.looked_at for posting in open_limits.values())])
        if not open_limits:
            self._signalled_at.clear()
        limited_in_memory: _Open = {}
        for limit, posting in open_limits.items():
            if limit in self._past_memory:
                memory, passed_at = self._past_memory[limit]
                self._follow(limit, posting, passed_at, Breach("max_memory", posting.max_memory, memory), now)
            elif now >= posting.deadline:
                self._follow(limit, posting, posting.deadline, _time_breach(posting), now)
            elif posting.max_memory < math.inf:
                limited_in_memory[limit] = posting
        if not limited_in_memory:
            return math.inf
        # After the postings were read, so that no task is judged by the memory from before it began.
        self._check_memory(limited_in_memory, now)
        return self._gauge.due

    def _check_memory(self, open_limits: _Open, now: float) -> None:
        lowest = min(posting.max_memory for posting in open_limits.values())
        if now < self._gauge.due and lowest >= self._lowest_limit:
            return
        root = state_of(self._member)
        if root is None:
            return
        self._lowest_limit = lowest
        memory = self._gauge.read(root, lowest)
        passed = {limit: posting for limit, posting in open_limits.items() if memory > posting.max_memory}
        if self._neighbours_wait(memory, now):
            told_at = self._last_told.time
            passed = {limit: posting for limit, posting in passed.items() if posting.opened_at > told_at}
        if not passed:
            return
        self._last_told = _Reading(memory, now)
        for limit in _likeliest_causes(root, passed):
            self._past_memory[limit] = self._last_told
            self._board.answer_limit(limit, memory)
        self._sound_alarm()

    def _neighbours_wait(self, memory: int, now: float) -> bool:
        """All the tasks of a process share its memory, and stopping one may bring the rest back within their limits."""
        last = self._last_told
        if now > last.time + _NEIGHBOURS_WAIT:
            return False
        return memory < last.memory + max(_NEIGHBOURS_SHARE * last.memory, _NEIGHBOURS_BYTES)

    def _sound_alarm(self) -> None:
        with contextlib.suppress(OSError), open(self._alarm_path, "wb", 0, opener=_without_waiting) as pipe:
            pipe.write(b"!")

    def _follow(self, limit: Limit, posting: Posting, passed_at: float, breach: Breach, now: float) -> None:
        """For a task that is still open after it passed its limit."""
        if now > max(passed_at, self._looked_at, self._signalled_at.get(posting.thread, 0.0)) + _SILENCE:
            self._signalled_at[posting.thread] = now
            self._signal(posting, now)
        if now >= max(passed_at + GRACE, self._suspended_at + GRACE, posting.spared_until):
            self._kill(limit, posting, breach)

    def _signal(self, posting: Posting, now: float) -> None:
        """Some calls hold the GIL but look for signals, as regular expressions do. The handler lets our thread run."""
        root, number = state_of(self._member), int(posting.signal)
        if root is None:
            return
        if root.status == "stopped":
            self._suspended_at = now  # By Ctrl-Z, a scheduler or gdb. It gets its time to stop once it goes on.
        elif number and runaway.handles_signal(root.pid, number):
            runaway.send([root], number)

    def _kill(self, limit: Limit, posting: Posting, breach: Breach) -> None:
        root = state_of(self._member)
        if self.killed_for or root is None:
            return
        if posting.thread != root.pid:
            # A thread that is blocked neither leaks nor holds the GIL, so the other threads can live with it.
            thread = runaway.thread_state(root.pid, int(posting.thread))
            if thread is None or thread.status != "running":
                return
        subprocesses = _subprocesses(root, posting)
        if limits.read_posting(self._board, limit) is not None:
            self.killed_for = f"{breach}, and the task had not stopped {GRACE:.0f} s later"
            runaway.send([root], signal.SIGKILL)
            runaway.kill_trees(child.pid for child in subprocesses)


def _time_breach(posting: Posting) -> Breach:
    return Breach("max_time", posting.max_time, posting.max_time)


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_NONBLOCK)


def _subprocesses(root: Stat, posting: Posting) -> list[Stat]:
    """The children that are certainly the task's."""
    if posting.shares_thread:
        return []
    began = time.time() - (time.monotonic() - posting.opened_at) - _TICK
    children = map(process.stat, runaway.children_of_thread(root.pid, int(posting.thread)))
    return [child for child in children if child and process.created_exactly(child) > began]


def _likeliest_causes(root: Stat, passed: _Open) -> list[Limit]:
    """The tasks of the thread that has taken the most new memory since they began.

    The kernel does not say whose a page is, but it counts the page faults by which each thread got new ones.
    """
    if len(passed) == 1:
        return list(passed)
    states = {thread: runaway.thread_state(root.pid, int(thread)) for thread in {p.thread for p in passed.values()}}
    taken: dict[Limit, float] = {}
    for limit, posting in passed.items():
        state = states[posting.thread]
        faults = state.faults - posting.faults_before if state else 0
        in_subprocesses = runaway.resident_in_trees(_subprocesses(root, posting))
        taken[limit] = max(0, faults) * process.PAGE + in_subprocesses
    most = max(taken, key=taken.__getitem__)
    on_that_thread = [limit for limit, posting in passed.items() if posting.thread == passed[most].thread]
    return [limit for limit in on_that_thread if taken[limit] >= taken[most] / 2]


class Enforcer:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._processes: dict[str, _LimitedProcess] = {}

    def check(self, everyone: Iterable[Watched]) -> float:
        """Returns when to check again, on the monotonic clock."""
        due = math.inf
        for watched in everyone:
            if watched.board.flag(board.LIMITS):
                with guarded("enforcing a limit"):
                    due = min(due, self._process_of(watched).check())
        return due

    def _process_of(self, watched: Watched) -> _LimitedProcess:
        name = watched.member.name
        if name not in self._processes:
            alarm_path = limits.alarm_path(self._control, name)
            self._processes[name] = _LimitedProcess(watched.member, watched.board, alarm_path)
        return self._processes[name]

    def forget(self, member: Member) -> dict[str, object]:
        """What to add to the record of the process's death."""
        limited = self._processes.pop(member.name, None)
        if limited is None:
            return {}
        layout.remove(limits.alarm_path(self._control, member.name))
        return {"cause": "limit_exceeded", "reason": limited.killed_for} if limited.killed_for else {}
