"""The limits of one call of a task, from their opening to the `LimitExceeded` that leaves the task."""

from __future__ import annotations

import enum
import gc
import itertools
import math
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from opentelemetry import trace

from instrument import _real, _settings
from instrument._capture.core import nvtx
from instrument._capture.limits import frames, safe_points, threads, watcher
from instrument._capture.limits.subprocesses import Subprocesses
from instrument._capture.session.current import current_recorder
from instrument._control import launch
from instrument._control.board import Board
from instrument._control.limits import GRACE, Breach, Limits, Posting, update_posting
from instrument._guard import guarded, is_our_frame, warn_once
from instrument._kernel import runaway
from instrument._limit_exceeded import LimitExceeded, TaskStopped
from instrument._real import os, time
from instrument._stacks import origin

# Seconds for a stop to be raised, before we end the subprocesses that the task may be waiting for.
_SUBPROCESS_PATIENCE = 0.05
# Seconds of clean-up after each stop but the first, which gets GRACE.
_LATER_CLEAN_UP = 0.5
_MOST_FRAMES = 64
_identities = itertools.count(1)


def obstacle(sampler: str | None = None) -> str | None:
    """Why no limit can be enforced with this process's settings, if so."""
    settings = _settings.current()
    if sys.platform != "linux":
        return "that needs Linux"
    if not settings.enabled:
        return "recording is off"
    if (sampler or settings.sampler) == "off":
        return 'the sampler is "off"'
    return None


def warn_unenforced(limits: Limits, whose: str, reason: str) -> None:
    message = f"{limits.names()} of {whose} cannot be enforced: {reason}."
    warn_once(message, message)


class Phase(enum.Enum):
    CLOSED = enum.auto()
    """Not open yet, not open any more, or not enforced."""
    WITHIN = enum.auto()
    """The task is within its limits."""
    DUE = enum.auto()
    """It has passed one, and is to be stopped at the first chance."""
    UNWINDING = enum.auto()
    """It has been stopped or cancelled. It is due again if it swallows that, or takes too long to clean up."""


class Enforcement:
    """A context manager, for inside the task's span."""

    def __init__(self, limits: Limits, name: str, sampler: str | None = None) -> None:
        self.limits, self.name, self._sampler = limits, name, sampler
        self._phase = Phase.CLOSED
        self._opener: FrameType | None = None
        self.anchor: FrameType | None = None
        """The frame of a task that shares its thread, such as a coroutine. It runs only while that is on the stack."""
        self.asyncio_task: Any = None
        self._breach: Breach | None = None
        self.due_since = 0.0
        self._stop: TaskStopped | None = None
        self._stopped_at: origin.Stack = ()
        self._first_stop_time = self._clean_up_until = math.inf
        self.has_swallowed_a_stop = False
        self._cancellations = self._earlier_cancellations = 0
        self._subprocesses_end_at = math.inf

    @property
    def is_due(self) -> bool:
        return self._phase is Phase.DUE

    @property
    def is_overdue(self) -> bool:
        return self._phase is Phase.DUE or self._phase is Phase.UNWINDING

    @property
    def can_wait(self) -> bool:
        """A late stop does no harm after a time limit, but a leak grows meanwhile."""
        return self._breach is not None and self._breach.name == "max_time"

    def frames_within(self, stack: list[FrameType]) -> list[FrameType]:
        """The part of a stack that is the task's, down to the frame with its `with` statement."""
        return stack[: stack.index(self._opener) + 1] if self._opener in stack else stack

    # Opening and closing.

    def __enter__(self) -> None:
        reason: str | None = "it failed to start"
        try:
            with guarded("starting a limit"):
                reason = obstacle(self._sampler) or self._open()
        except BaseException:
            self._withdraw()
            raise
        if reason:
            self._withdraw()
            warn_unenforced(self.limits, repr(self.name), reason)

    def _open(self) -> str | None:
        """Returns why the limits cannot be enforced, if so."""
        recorder = current_recorder()
        if recorder is None:
            return "recording could not start"
        control = recorder.control
        if control is None or recorder.board is None or launch.interpreter() is None:
            return "there is no sampler"
        if not watcher.wait_for_sampler(recorder, control):
            warn_unenforced(self.limits, repr(self.name), "not in full, until the sampler starts")
        self._pid, self._span = os.getpid(), trace.get_current_span()
        self._find_frames()
        with recorder.edges.aside():
            with threads.lock:
                self.thread = threads.current()
                threads.claim_signal(self.thread)
            self._subprocesses = Subprocesses(self.anchor)
            with threads.lock:
                self._watcher = watcher.of(recorder, control)
            with recorder.edges.turn():
                self._post(recorder.board)
            with threads.lock:
                self._watcher.add(self)
            if self.limits.max_memory < math.inf:
                control.wake()
        return None

    def _find_frames(self) -> None:
        self._opener = opener = frames.opener(sys._getframe())
        if frames.suspends(opener) or frames.in_greenlet():
            self.anchor = opener
        self._find_asyncio_task()
        if frames.in_greenlet() or (frames.may_await(opener) and self.asyncio_task is None):
            warn_unenforced(self.limits, repr(self.name), "while it waits, outside asyncio, nothing can wake it")

    def _find_asyncio_task(self) -> None:
        if self.anchor is None or not frames.may_await(self.anchor) or "asyncio" not in sys.modules:
            return
        task: Any = sys.modules["asyncio"].current_task() if nvtx.running_loop() else None
        if task is not self.asyncio_task:
            self.asyncio_task = task
            self._cancellations = 0
            self._earlier_cancellations = task.cancelling() if hasattr(task, "cancelling") else 0

    def _post(self, board: Board) -> None:
        resource = _real.module("resource")
        self.opened_at = time.monotonic()
        self.deadline = self.opened_at + self.limits.max_time
        # The process must not be killed for a task that is suspended, and so cannot hear that it should stop.
        self._spared_until = 0.0 if self.anchor is None else math.inf
        posting = Posting(
            max_memory=self.limits.max_memory,
            max_time=self.limits.max_time,
            opened_at=self.opened_at,
            deadline=self.deadline,
            thread=self.thread.native_id,
            shares_thread=self.anchor is not None,
            faults_before=resource.getrusage(resource.RUSAGE_THREAD).ru_minflt,
            signal=self.thread.signal_number,
            spared_until=self._spared_until,
        )
        self._board, self._slot = board, board.post_limit(next(_identities), posting)
        self._phase = Phase.WITHIN

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        """Raises LimitExceeded if the task has passed a limit."""
        if self._phase is Phase.CLOSED or self._pid != os.getpid():
            return
        asyncio_task = self.asyncio_task
        self._breach = self._breach or self._memory_breach()
        self._withdraw()
        if self._breach is None:
            return
        with guarded("ending a task's subprocesses"):
            self._subprocesses.end_all(frees_memory=not self.can_wait)
        failure = self._record_failure(self._breach, stack)
        is_ours = self._take_back_cancellations(asyncio_task, error) or self._is_replaced(error)
        if self._breach.name == "max_memory":
            with guarded("freeing a stopped task's memory"):
                _free_memory([error, self._stop])
        if self._stop is not None:
            _trim_our_frames(self._stop)
            self._stop = None
        if is_ours:
            raise failure from error

    def _withdraw(self) -> None:
        with threads.lock:
            if self._phase is Phase.CLOSED:
                return
            if self.is_overdue:
                self.thread.remove_overdue(self)
            self._phase = Phase.CLOSED
            self.thread.in_a_step.discard(self.anchor)
            self._watcher.remove(self)
            self._board.withdraw_limit(self._slot)
            self._subprocesses.close()
            self._opener = self.anchor = self.asyncio_task = None

    def _is_replaced(self, error: BaseException | None) -> bool:
        """Whether `LimitExceeded` takes this error's place. An interrupt, an exit or an outer task's stop goes on."""
        if error is None or error is self._stop:
            return True
        if isinstance(error, LimitExceeded):
            return self._first_stop_time < math.inf  # Otherwise an inner task has passed its limit first.
        return isinstance(error, Exception) or any(each is self._stop for each in _members(error))

    def _take_back_cancellations(self, task: Any, error: BaseException | None) -> bool:
        """Whether the error is a cancellation that only we asked for."""
        if not self._cancellations:
            return False
        others = 0
        if hasattr(task, "uncancel"):  # From Python 3.11.
            for _ in range(self._cancellations):
                task.uncancel()
            others = task.cancelling() - self._earlier_cancellations
        return _is_cancellation(error) and others <= 0

    def _record_failure(self, breach: Breach, unwound: TracebackType | None) -> LimitExceeded:
        stack = self._stopped_at
        if not stack:
            stack = frames.describe(frames.stack(sys._getframe()))
            stack += frames.describe_traceback(unwound and unwound.tb_next)
        message, file, line = f"{self.name}: {breach}", "", 0
        if stack:
            own = origin.own_frame(stack)
            function, file, line, _ = stack[-1 if own is None else own]
            message += f", at {file}:{line} in {function}"
        name, limit, value = breach
        if name == "max_memory":
            limit, value = int(limit), int(value)
        lines = [f"{frame[1]}:{frame[2]} in {frame[0]}" for frame in reversed(stack[-_MOST_FRAMES:])]
        with guarded("recording a limit"):
            self._span.add_event("limit_exceeded", {"name": name, "limit": limit, "value": value, "stack": lines})
        return LimitExceeded(message, name, limit, value, file, line)

    # For the watcher, which holds the lock.

    def find_breach(self, now: float) -> Breach | None:
        if now >= self.deadline:
            return Breach("max_time", self.limits.max_time, self.limits.max_time + now - self.deadline)
        return self._memory_breach()

    def _memory_breach(self) -> Breach | None:
        memory = self._board.memory_past(self._slot) if self.limits.max_memory < math.inf else None
        return None if memory is None else Breach("max_memory", self.limits.max_memory, memory)

    def note_look(self, now: float) -> None:
        self._update_posting("looked_at", now)

    def notice(self, now: float) -> None:
        """Become due, if a limit has been passed."""
        if self._phase is not Phase.WITHIN:
            return
        self._breach = self.find_breach(now)
        if self._breach is not None:
            self._phase, self.due_since = Phase.DUE, now
            self._subprocesses_end_at = now + _SUBPROCESS_PATIENCE
            self.thread.add_overdue(self)

    def follow(self, now: float, *, is_running: bool, has_moved: bool, has_neighbours: bool) -> None:
        """For a task that is overdue: end a clean-up that takes too long, and tell the sampler how long to wait."""
        if self._phase is Phase.UNWINDING and now > self._clean_up_until:
            self._phase, self.due_since = Phase.DUE, now
            self._subprocesses_end_at = now
        if not is_running:
            self._spare_until(math.inf)
            return
        has_resumed = self._spared_until == math.inf
        is_nearing_a_safe_point = has_moved and self._first_stop_time == math.inf
        is_cleaning_up = self._first_stop_time <= now < self._first_stop_time + GRACE
        others_would_die = has_neighbours or not self.thread.is_main
        if has_resumed or is_nearing_a_safe_point or is_cleaning_up or (others_would_die and self.can_wait):
            self._spare_until(now + GRACE)

    def restart_clock(self, now: float, *, is_held: bool) -> None:
        """Time in a debugger does not count. While the clock `is_held`, the sampler has no deadline to kill by."""
        if self._phase is Phase.DUE and self.can_wait and self._first_stop_time == math.inf:
            self.thread.remove_overdue(self)
            self._phase, self._breach = Phase.WITHIN, None
        self.deadline = now + self.limits.max_time
        self._update_posting("deadline", math.inf if is_held else self.deadline)
        self._spare_until(math.inf if is_held or self.anchor is not None else now + GRACE)

    def _spare_until(self, moment: float) -> None:
        if moment != self._spared_until:
            self._spared_until = moment
            self._update_posting("spared_until", moment)

    def _update_posting(self, field: str, number: float) -> None:
        update_posting(self._board, self._slot, field, number)

    # For the watcher, without the lock.

    def end_subprocesses_if_due(self, now: float) -> None:
        if now >= self._subprocesses_end_at and self.is_overdue:
            self._subprocesses_end_at = math.inf
            with guarded("ending a task's subprocesses"):
                if not self._subprocesses.interrupt(frees_memory=not self.can_wait):
                    self._subprocesses_end_at = now + _SUBPROCESS_PATIENCE

    def is_out_of_reach(self, now: float) -> bool:
        """Whether it has long been due, and is still running."""
        return self.is_due and now > self.due_since + GRACE + 1 and self.anchor is None and not self.thread.is_debugged

    # On the task's thread.

    def stop(self, stack: list[FrameType]) -> TaskStopped:
        """The exception to raise in the task, which is at `stack`."""
        self._begin_unwinding(stack)
        if self._stop is None:
            self._stop = TaskStopped(f"{self.name}: {self._breach}")
        return self._stop.with_traceback(None)

    def cancel(self) -> None:
        """Called between two steps of the event loop, so the task is suspended, and still open when it hears of it."""
        with threads.lock:
            if not self.is_due or self.anchor is None or self.asyncio_task is None:
                return
            if not frames.is_at_await(self.anchor):
                return
            stack = frames.suspended_frames(self.asyncio_task.get_coro())
            self._begin_unwinding(stack)
            # Any of these frames may swallow the cancellation.
            self.thread.set_trap(self.frames_within(stack))
            self._cancellations += self.asyncio_task.cancel()

    def _begin_unwinding(self, stack: list[FrameType]) -> None:
        now = time.monotonic()
        if self._first_stop_time == math.inf:
            self._first_stop_time, self._clean_up_until = now, now + GRACE
            self._stopped_at = frames.describe(stack)
            self._subprocesses_end_at = min(self._subprocesses_end_at, now)
        self._clean_up_until = max(self._clean_up_until, now + _LATER_CLEAN_UP)
        self._phase = Phase.UNWINDING

    def check_if_swallowed(self, frame: FrameType) -> None:
        """The task is about to run a statement in `frame`. Unless that is in a handler of the stop, it has gone on."""
        if self._phase is not Phase.UNWINDING:
            return
        for error in _being_handled():
            if error is self._stop or (self._cancellations and _is_cancellation(error)):
                return
        # asyncio's own code keeps a cancellation in a variable while it waits for other tasks, and raises it after.
        if self._cancellations and safe_points.is_standard_library(frame):
            return
        self._phase, self.due_since = Phase.DUE, time.monotonic()
        self.has_swallowed_a_stop = True

    # For `decorators.StepScope`, which drives generators and coroutines.

    def _stepped(self, *, awaits: bool) -> None:
        """Having this method is what asks for the calls below."""

    def _suspend(self) -> None:
        if self._phase is not Phase.CLOSED and self._pid == os.getpid():
            self.thread.in_a_step.discard(self.anchor)
            self._spare_until(math.inf)

    def _resume(self) -> None:
        if self._phase is Phase.CLOSED or self._pid != os.getpid():
            return
        if self.thread.ident != _real.thread.get_ident() or not self.thread.is_alive:
            self._move_to_this_thread()
        self.thread.in_a_step.add(self.anchor)
        if not self.thread.is_debugged:
            self._spare_until(time.monotonic() + GRACE)
        self._find_asyncio_task()

    def _move_to_this_thread(self) -> None:
        with threads.lock:
            earlier, self.thread = self.thread, threads.current()
            threads.claim_signal(self.thread)
            self._update_posting("thread", self.thread.native_id)
            self._update_posting("signal", self.thread.signal_number)
            if self.is_overdue:
                earlier.remove_overdue(self)
                self.thread.add_overdue(self)

    def _overdue(self, suspended: Any) -> TaskStopped | None:
        """The exception to throw into the generator or coroutine, in place of its next step."""
        if not self.is_overdue or self._pid != os.getpid() or self.thread.is_debugged:
            return None
        # asyncio's locks and queues expect a cancellation, and a coroutine may await as it cleans up.
        if frames.waits_for_something(suspended) and (self.asyncio_task is not None or not self.is_due):
            return None
        with threads.lock:
            return self.stop([*frames.suspended_frames(suspended), *frames.stack(sys._getframe())])


def _is_cancellation(error: BaseException | None) -> bool:
    return isinstance(error, sys.modules["asyncio"].CancelledError)


def _members(error: BaseException) -> Iterator[BaseException]:
    """The error itself, and those in it if it is a group."""
    yield error
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        for member in error.exceptions:  # type: ignore[attr-defined]
            yield from _members(member)


def _being_handled() -> Iterator[BaseException]:
    """The exception that this thread is handling, and those during whose handling it was raised."""
    error, seen = sys.exc_info()[1], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield from _members(error)
        error = error.__context__


def _trim_our_frames(stop: TaskStopped) -> None:
    """Its traceback should end at the program's line, and not in the trap."""
    entry = stop.__traceback__
    while entry is not None:
        while entry.tb_next is not None and is_our_frame(entry.tb_next.tb_frame):
            entry.tb_next = entry.tb_next.tb_next
        entry = entry.tb_next


def _free_memory(errors: list[BaseException | None]) -> None:
    """An engine keeps a failed task's traceback, whose frames would keep the leak, and fail the next task."""
    for error in filter(None, errors):
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Before Python 3.13 a frame may also have a copy of its variables. Reading it brings that up to date.
            frame.f_locals  # noqa: B018
    gc.collect()
    runaway.give_back_free_memory()
