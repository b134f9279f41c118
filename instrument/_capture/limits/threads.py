"""A thread of the program that has limits open, and how a stop is raised on it."""

from __future__ import annotations

import opcode
import signal
import sys
from collections import Counter
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, NamedTuple

from instrument import _real
from instrument._capture.limits import blocking, debuggers, frames, safe_points, traps
from instrument._capture.limits.safe_points import Hazard
from instrument._control.limits import GRACE
from instrument._guard import is_our_frame
from instrument._real import os, time

if TYPE_CHECKING:
    from instrument._capture.limits.enforcement import Enforcement

# Seconds to wait for a hazard to pass, before raising at a loop's turn or in a blocked call all the same.
_PATIENCE = 0.1
_IMPORT_PATIENCE = 2.0
# Seconds of the thread's own CPU before any statement will do. On a crowded host, time passes while it gets nowhere.
_CPU_PATIENCE = 0.5
# A loop that has turned this often is not about to end, however little time has passed.
_MANY_TURNS = 200
# A call that has survived so many attempts cannot be cancelled, and the signals might only pile up.
_MOST_CANCELS = 30

lock = _real.thread.RLock()
"""Held to open, close or look at a limit, and to set or remove a trap."""
_local = _real.thread._local()
_signal: blocking.MainThreadSignal | None = None


class _Position(NamedTuple):
    """A thread that is found at the same position twice has been inside one call in between."""

    frame: FrameType
    offset: int
    instructions_run: int


class LimitedThread:
    def __init__(self) -> None:
        self.ident: int = _real.thread.get_ident()
        self.native_id: int = _real.thread.get_native_id()
        self.is_alive = True
        self.is_debugged = False
        self.in_a_step: set[FrameType | None] = set()
        """The anchors of decorated generators and coroutines that are running. A `throw` leaves them off the stack."""
        self._overdue: dict[FrameType | None, list[Enforcement]] = {}
        """The limits that have been passed, by their anchors."""
        self._trap = traps.Trap(self._on_instruction, self._on_exception)
        self._trap_set_at = 0.0
        self._instructions_run = 0
        self._position: _Position | None = None
        self._blocked_since = 0.0
        self._cancels_sent = 0
        self._last_seen: tuple[int, int, int] | None = None
        self._cpu_at_first_hazard: float | None = None
        self._turns: Counter[tuple[FrameType, int]] = Counter()
        self._woken: tuple[FrameType, Enforcement] | None = None
        """A `Condition.wait` that we have ended, and which must not return as if it had been notified."""

    @property
    def is_main(self) -> bool:
        return self.native_id == os.getpid()

    @property
    def signal_number(self) -> int:
        """The signal that interrupts this thread's calls, or 0."""
        return _signal.number if _signal is not None and self.is_main else 0

    # With the lock held.

    def add_overdue(self, limit: Enforcement) -> None:
        self._overdue[limit.anchor] = [*self._overdue.get(limit.anchor, ()), limit]
        if limit.anchor is not None:
            self.set_trap([limit.anchor])  # It may be suspended, and resume before the watcher's next look.

    def remove_overdue(self, limit: Enforcement) -> None:
        others = [each for each in self._overdue.pop(limit.anchor, ()) if each is not limit]
        if others:
            self._overdue[limit.anchor] = others
        self._forget_waiting()
        if not self._overdue:
            self.remove_trap()

    def _forget_waiting(self) -> None:
        self._position = self._cpu_at_first_hazard = None
        self._turns.clear()

    def has_moved(self, innermost: FrameType) -> bool:
        """Whether it has run any Python since the watcher last asked."""
        before, self._last_seen = self._last_seen, (id(innermost), innermost.f_lasti, self._instructions_run)
        return before is not None and before != self._last_seen

    def set_trap(self, chosen: Iterable[FrameType]) -> None:
        if self.is_alive:
            self._trap_set_at = time.monotonic()
            self._trap.set(chosen)

    def remove_trap(self) -> None:
        self._woken = None
        self._trap.remove()

    def interrupt(self, stack: list[FrameType], now: float) -> None:
        """For the watcher: see to it that a task which is due to stop, and is running, comes to a trap."""
        due = [limit for limit in self.overdue_in(stack) if limit.is_due]
        if not due:
            if now > self._trap_set_at + 2 * GRACE:
                self.remove_trap()  # A generator may stay suspended for good, and a trap slows its thread.
            return
        self.set_trap(_without_our_callees(due[0].frames_within(stack)))
        if number := self.signal_number:
            assert sys.platform != "win32"
            signal.pthread_kill(self.ident, number)
        elif self._is_blocked(stack[0], now) and self._may_end_call(due[0], stack, now):
            self._end_call(due[0], stack[0])

    def _end_call(self, limit: Enforcement, frame: FrameType) -> None:
        def note_woken() -> None:
            self._woken = frame, limit

        if blocking.is_condition_wait(frame):
            blocking.end_condition_wait(frame, note_woken)
        elif self._cancels_sent < _MOST_CANCELS:
            self._cancels_sent += 1
            self._trap.report_exceptions(True)
            blocking.cancel_system_call(self.native_id)
        else:
            self._trap.report_exceptions(False)

    # On any thread.

    def overdue_in(self, stack: list[FrameType]) -> list[Enforcement]:
        """The passed limits whose tasks are running in this stack, outermost first."""
        found = [limit for anchor in {None, *stack, *self.in_a_step} for limit in self._overdue.get(anchor, ())]
        return sorted(found, key=lambda limit: limit.opened_at)

    def _is_blocked(self, frame: FrameType, now: float) -> bool:
        position = _Position(frame, frame.f_lasti, self._instructions_run)
        if position == self._position:
            return True
        self._position, self._blocked_since, self._cancels_sent = position, now, 0
        return False

    def _may_end_call(self, limit: Enforcement, stack: list[FrameType], now: float) -> bool:
        hazard = safe_points.hazard_while_blocked(limit.frames_within(stack))
        if hazard is Hazard.NONE and not is_our_frame(stack[0]):
            return True
        return not _must_wait(hazard, limit, now) and now > self._blocked_since + _PATIENCE

    # On this thread. What these methods raise is raised in the program.

    def _on_instruction(self, frame: FrameType, offset: int) -> None:
        self._instructions_run += 1
        if self._woken is not None and self._woken[0] is frame:
            self._leave_woken_wait(frame, offset, self._woken[1])
            return
        points = safe_points.points_in(frame.f_code)
        if offset not in points.statements and offset not in points.loops:
            return
        stack = list(frames.stack(frame))
        for limit in self.overdue_in(stack):
            limit.check_if_swallowed(frame)
            if limit.is_due and self._may_stop_at(limit, stack, points, offset):
                self._stop(limit, stack)

    def _on_exception(self, frame: FrameType, error: BaseException) -> None:
        """The error of a system call that we have cancelled is an `Exception`, so the stop takes its place."""
        if not blocking.is_cancelled_call(error):
            return
        stack = list(frames.stack(frame))
        for limit in self.overdue_in(stack):
            if limit.is_due:
                # Python has already added this frame to the error's traceback, and will not add it again.
                self._stop(limit, stack, error.__traceback__)

    def _leave_woken_wait(self, frame: FrameType, offset: int, limit: Enforcement) -> None:
        # Not before it returns, since it first takes the condition's lock back for its caller to release.
        if opcode.opname[frame.f_code.co_code[offset]].startswith("RETURN_"):
            self._woken = None
            self._stop(limit, list(frames.stack(frame)))

    def _may_stop_at(self, limit: Enforcement, stack: list[FrameType], points: safe_points.Points, offset: int) -> bool:
        now = time.monotonic()
        hazard = safe_points.hazard_while_running(limit.frames_within(stack))
        if _must_wait(hazard, limit, now):
            return False
        if offset in points.statements and (hazard is Hazard.NONE or self._cpu_spent_waiting() > _CPU_PATIENCE):
            return True
        if offset not in points.loops:
            return False
        # The turn of a loop that swallows the stop may be its only place outside the `try`.
        if limit.has_swallowed_a_stop and safe_points.hazard_while_blocked(limit.frames_within(stack)) is Hazard.NONE:
            return True
        self._turns[stack[0], offset] += 1
        turns = self._turns[stack[0], offset]
        return turns > _MANY_TURNS or (turns > 1 and now > limit.due_since + _PATIENCE)

    def _cpu_spent_waiting(self) -> float:
        if self._cpu_at_first_hazard is None:
            self._cpu_at_first_hazard = time.thread_time()
        return time.thread_time() - self._cpu_at_first_hazard

    def on_signal(self, frame: FrameType, was_interrupted: bool) -> None:
        stack, now = list(frames.stack(frame)), time.monotonic()
        due = [limit for limit in self.overdue_in(stack) if limit.is_due]
        if not due or debuggers.has_control(stack):
            return
        # A signal may arrive in the handler of the one before it, and that says nothing of where the program is.
        if safe_points.hazard_while_blocked(due[0].frames_within(stack)) is Hazard.CERTAIN:
            return
        if not self._is_blocked(frame, now):
            with lock:
                # Without a trap in this frame, a loop that came back to the same place would pass for blocked.
                self.set_trap(due[0].frames_within(stack))
            return
        # The handler also runs just after a call has returned, and by then an `acquire` holds its lock.
        points = safe_points.points_in(frame.f_code)
        may_have_locked = frame.f_lineno in points.locking_lines and frame.f_lasti not in points.inline_bodies
        if may_have_locked and not was_interrupted:
            return
        if self._may_end_call(due[0], stack, now):
            blocking.protect_joined_thread(frame)
            self._stop(due[0], stack)

    def _stop(self, limit: Enforcement, stack: list[FrameType], traceback: TracebackType | None = None) -> None:
        with lock:
            # Any of these frames may swallow the stop.
            self.set_trap(limit.frames_within(stack))
            self._trap.report_exceptions(False)
            self._forget_waiting()
            raise limit.stop(stack).with_traceback(traceback)


def _without_our_callees(stack: list[FrameType]) -> list[FrameType]:
    """The thread may be in our signal handler, and a trap in what that calls would only slow it down."""
    ours = [index for index, frame in enumerate(stack) if safe_points.module_of(frame) == __name__]
    return stack[ours[-1] :] if ours else stack


def _must_wait(hazard: Hazard, limit: Enforcement, now: float) -> bool:
    if hazard is Hazard.IMPORT:
        return limit.can_wait and now < limit.due_since + _IMPORT_PATIENCE
    return hazard is Hazard.CERTAIN


class _Lifetime:
    """Lives in a thread's local storage, which Python clears just before it frees the thread's state."""

    def __init__(self) -> None:
        self.thread = LimitedThread()

    def __del__(self) -> None:
        # A generator's limit can outlive its thread, and a trap must not be set in a state that has been freed.
        if hasattr(self, "thread") and not sys.is_finalizing() and self.thread.ident == _real.thread.get_ident():
            with lock:
                self.thread.remove_trap()
                self.thread.is_alive = False


def current() -> LimitedThread:
    if not hasattr(_local, "lifetime"):
        _local.lifetime = _Lifetime()
    thread: LimitedThread = _local.lifetime.thread
    return thread


def claim_signal(thread: LimitedThread) -> None:
    global _signal
    if thread.is_main:
        _signal = _signal or blocking.MainThreadSignal(_on_signal)
        _signal.claim()


def _on_signal(frame: FrameType, was_interrupted: bool) -> None:
    if hasattr(_local, "lifetime"):
        current().on_signal(frame, was_interrupted)


def reset_after_fork() -> None:
    global lock
    lock = _real.thread.RLock()
    traps.reset_after_fork()
    vars(_local).clear()
    if _signal is not None:
        _signal.reset_after_fork()
