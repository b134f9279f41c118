"""The thread that waits for a task to pass its limit. It runs only while some task has one."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
from collections import defaultdict
from types import FrameType
from typing import TYPE_CHECKING, Any

from instrument import _real
from instrument._capture.limits import debuggers, frames, threads
from instrument._capture.limits.threads import LimitedThread
from instrument._capture.session.state import session
from instrument._control import board, launch, limits
from instrument._control.rendezvous import Control
from instrument._guard import guarded, warn_once
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

if TYPE_CHECKING:
    from instrument._capture.limits.enforcement import Enforcement
    from instrument._capture.session.recorder import Recorder

_LOOK_EVERY = 1.0
_LOOK_FOR_DEBUGGERS_EVERY = 0.1
# While a task is overdue we look again after a quarter of the time that it has been so, within these bounds.
_FIRST_RETRY, _LAST_RETRY = 0.002, 0.1
_BOOT_WAIT = 120.0
# Asking whether the sampler listens wakes it, so thousands of tasks that open at once share one answer.
_TRUST_FOR = 0.1
_heard_at: dict[str, float] = {}
_waited_in_vain: set[str] = set()
_watchers: dict[Recorder, Watcher] = {}


def of(recorder: Recorder, control: Control) -> Watcher:
    """Hold the lock."""
    if recorder not in _watchers:
        for left in [each for each in _watchers if each not in session.recorders]:
            del _watchers[left]
        _watchers[recorder] = Watcher(recorder, control)
    return _watchers[recorder]


def wait_for_sampler(recorder: Recorder, control: Control) -> bool:
    """Whether the sampler listens. A leak does not wait for it to start, so the task must."""
    if time.monotonic() < _heard_at.get(control.path, -math.inf) + _TRUST_FOR:
        return True
    with recorder.edges.aside():
        if control.wake():
            _heard_at[control.path] = time.monotonic()
            return True
    if control.path not in _waited_in_vain and (launch.sampler_pid(control) or recorder.want_sampler()):
        _wait_while_booting(control)
    if control.wake():
        return True
    _waited_in_vain.add(control.path)
    return False


def _wait_while_booting(control: Control) -> None:
    began = time.monotonic()
    while not control.wake() and (launch.is_booting(control) or launch.sampler_pid(control)):
        waited = time.monotonic() - began
        if waited > _BOOT_WAIT:
            return
        # On a slow machine, looking often would only hold it up.
        time.sleep(0.005 + waited / 20)


class Watcher:
    def __init__(self, recorder: Recorder, control: Control) -> None:
        assert sys.platform != "win32" and recorder.board is not None
        self._recorder, self._control = recorder, control
        self._open: dict[Enforcement, None] = {}
        """In the order in which they were opened."""
        self._alarm_path = limits.alarm_path(control, recorder.sampler_link.member.name)
        self._alarm: int | None = None
        """The pipe that wakes the thread, while there is a thread."""
        self._wakes_at = self._used_at = 0.0
        self._loops_called: set[Any] = set()
        """The event loops that have yet to run our last call."""
        os.mkfifo(self._alarm_path, 0o600)
        recorder.board.set_flag(board.LIMITS)

    def add(self, limit: Enforcement) -> None:
        """Hold the lock."""
        self._used_at = limit.opened_at
        self._open[limit] = None
        if self._alarm is None:
            self._start()
        elif limit.deadline < self._wakes_at:
            self._wakes_at = limit.deadline
            with tolerated():
                os.write(self._alarm, b"!")

    def remove(self, limit: Enforcement) -> None:
        """Hold the lock."""
        self._open.pop(limit, None)

    def _start(self) -> None:
        assert sys.platform != "win32"
        alarm = os.open(self._alarm_path, os.O_RDWR | os.O_NONBLOCK)
        # The thread inherits this mask, so the program's signals still interrupt the program's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _real.thread.start_new_thread(self._run, (alarm,))
            self._alarm, self._wakes_at = alarm, 0.0
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    # On the watcher's thread.

    def _run(self, alarm: int) -> None:
        with guarded("enforcing a limit"):
            try:
                self._watch(alarm)
            finally:
                with threads.lock:
                    if self._alarm == alarm:
                        self._alarm = None
                os.close(alarm)

    def _watch(self, alarm: int) -> None:
        select = _real.module("select")
        poll = select.poll()
        poll.register(alarm, select.POLLIN)
        chores_due, was_woken = time.monotonic() + _LOOK_EVERY, False
        while self._look():
            # Each call that gives up the GIL costs a switch interval, so the pipe is emptied after the look that it
            # asked for. That may swallow a later alarm, and so another look follows.
            if was_woken:
                with tolerated():
                    os.read(alarm, 1 << 16)
                was_woken = False
                continue
            if time.monotonic() > chores_due:
                chores_due = time.monotonic() + _LOOK_EVERY
                self._do_chores()
            milliseconds = math.ceil((self._wakes_at - time.monotonic()) * 1000)
            was_woken = bool(poll.poll(max(0, milliseconds)))

    def _look(self) -> bool:
        """Act on every limit that has been passed, and choose when to look again. False if the thread can end."""
        cpu_before = time.thread_time()
        with threads.lock:
            now = time.monotonic()
            if not self._open and now > self._used_at + _LOOK_EVERY:
                self._alarm = None
                return False
            if self._open:
                next(iter(self._open)).note_look(now)
            by_thread: dict[LimitedThread, list[Enforcement]] = defaultdict(list)
            for limit in self._open:
                by_thread[limit.thread].append(limit)
            of_interest = [thread for thread, open_limits in by_thread.items() if _needs_look(thread, open_limits, now)]
            stacks = frames.stacks_of([thread.ident for thread in of_interest if thread.is_alive])
            for thread in of_interest:
                stack = stacks.get(thread.ident, []) if thread.is_alive else []
                _look_at_thread(thread, by_thread[thread], stack, now, has_neighbours=len(by_thread) > 1)
            overdue = [limit for limit in self._open if limit.is_overdue and not limit.thread.is_debugged]
            # With thousands of limits a look takes long, and their tasks need the time to stop.
            rest = 10 * (time.thread_time() - cpu_before)
            self._wakes_at = max(self._next_look(overdue, now), now + rest)
        self._cancel_coroutines(overdue)
        for limit in overdue:
            limit.end_subprocesses_if_due(now)
        return True

    def _next_look(self, overdue: list[Enforcement], now: float) -> float:
        wait = _LOOK_FOR_DEBUGGERS_EVERY if debuggers.may_be_in_use() else _LOOK_EVERY
        if overdue:
            latest = max(limit.due_since for limit in overdue)
            wait = min(max(_FIRST_RETRY, (now - latest) / 4), _LAST_RETRY)
        deadline = min((limit.deadline for limit in self._open if limit.deadline > now), default=math.inf)
        return min(now + wait, deadline)

    def _cancel_coroutines(self, overdue: list[Enforcement]) -> None:
        """With one call for each event loop, since every call gives up the GIL."""
        by_loop: dict[Any, list[Enforcement]] = defaultdict(list)
        for limit in overdue:
            if limit.is_due and (task := limit.asyncio_task) is not None:
                by_loop[task.get_loop()].append(limit)
        self._loops_called.intersection_update(by_loop)
        for loop in by_loop.keys() - self._loops_called:
            self._loops_called.add(loop)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._cancel_on_loop, loop, by_loop[loop])

    def _cancel_on_loop(self, loop: Any, due: list[Enforcement]) -> None:
        self._loops_called.discard(loop)
        for limit in due:
            limit.cancel()

    def _do_chores(self) -> None:
        if self._open and not (self._control.wake() or self._recorder.want_sampler()):
            warn_once("limits lost", "there is no sampler, so max_memory is not enforced and no task is killed.")
        for limit in self._open.copy():
            if limit.is_out_of_reach(time.monotonic()):
                message = f"{limit.name!r} has passed its limit in a call that cannot be interrupted"
                warn_once(message, f"{message}. It stops when that call returns.")


def _needs_look(thread: LimitedThread, open_limits: list[Enforcement], now: float) -> bool:
    # Without the GIL, reading a stack holds up every thread, which is too much for a mere chance of a debugger.
    if thread.is_debugged or debuggers.is_attached() or (frames.HAS_GIL and debuggers.may_be_in_use()):
        return True
    return any(limit.is_overdue or limit.find_breach(now) for limit in open_limits)


def _look_at_thread(
    thread: LimitedThread, open_limits: list[Enforcement], stack: list[FrameType], now: float, *, has_neighbours: bool
) -> None:
    was_debugged = thread.is_debugged
    is_at_prompt = debuggers.may_be_in_use() and debuggers.has_control(stack)
    thread.is_debugged = is_at_prompt or debuggers.is_attached()
    if thread.is_debugged or was_debugged:
        for limit in open_limits:
            limit.restart_clock(now, is_held=thread.is_debugged)
    if is_at_prompt:
        thread.remove_trap()
        return
    for limit in open_limits:
        limit.notice(now)
    running = thread.overdue_in(stack)
    has_moved = bool(running and stack) and thread.has_moved(stack[0])
    for limit in open_limits:
        if limit.is_overdue:
            limit.follow(now, is_running=limit in running, has_moved=has_moved, has_neighbours=has_neighbours)
    if stack:
        thread.interrupt(stack, now)


def _reset_after_fork() -> None:
    """The tasks that a child inherits are its parent's to stop."""
    threads.reset_after_fork()
    _watchers.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
