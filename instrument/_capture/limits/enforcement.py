"""The limits of one call of a task, and how `LimitExceeded` reaches that call and no other.

- On the main thread a signal's handler raises it, after a look at the stack.
- On another thread it is sent through `PyThreadState_SetAsyncExc`, and closing the limit waits for it to arrive.
- A coroutine that is waiting is cancelled, and the cancellation becomes the exception.
- A generator that is suspended gets it when it next runs.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from opentelemetry import trace

from instrument import _real, _settings
from instrument._capture.core import nvtx
from instrument._capture.limits import frames, watcher
from instrument._capture.limits.subprocesses import Subprocesses
from instrument._capture.session.current import current_recorder
from instrument._control import launch
from instrument._control.limits import Breach, Entry, Limits
from instrument._guard import guarded, is_our_frame, warn_once
from instrument._kernel import runaway
from instrument._limit_exceeded import LimitExceeded
from instrument._real import os, time
from instrument._stacks import origin

# For this long the task gets the chance to end its subprocesses itself, and our own code is not interrupted.
_PATIENCE = 0.05
_FIRST_RETRY, _LAST_RETRY = 0.002, 0.1
_MOST_FRAMES = 64


def obstacle(sampler: str | None = None) -> str | None:
    """Why no limit can be enforced with this process's settings, if so."""
    settings = _settings.current()
    if sys.platform != "linux":
        return "that needs Linux"
    if not settings.enabled:
        return "recording is off"
    return 'the sampler is "off"' if (sampler or settings.sampler) == "off" else None


def warn_unenforced(limits: Limits, whose: str, reason: str) -> None:
    message = f"{limits.names()} of {whose} cannot be enforced: {reason}."
    warn_once(message, message)


class SureExit:
    """An `__exit__` that is run again if a sent exception arrives at its first instruction, which no `try` covers.

    A `with` statement drops the callable that it got from here as soon as the call has failed.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, owner: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._method
        call = functools.partial(self._method, manager)
        manager._last_exit = weakref.ref(call, functools.partial(self._dropped, weakref.ref(manager)))
        return call

    def _dropped(self, reference: Callable[[], Any], call: object) -> None:
        if (manager := reference()) is not None and (error := manager._missed_by_exit()) is not None:
            self._method(manager, type(error), error, error.__traceback__)


class Enforcement:
    """A context manager, for inside the task's span."""

    def __init__(self, limits: Limits, name: str, sampler: str | None = None) -> None:
        self.limits = limits
        self.thread = 0
        self._name, self._sampler = name, sampler
        self._watcher: watcher.Watcher | None = None
        self._breach: Breach | None = None
        self._noticed_at = self._retry_at = 0.0
        self._stack: origin.Stack = ()
        self._error: LimitExceeded | None = None
        self._sent = self._cancelled = self._told = self._killed = self._again = False
        self._is_stepped = self._suspended = False
        self._anchor: FrameType | None = None
        """The frame of a generator or coroutine. The task is running only while that is on the stack."""
        self._async_task: Any = None

    def __enter__(self) -> None:
        self.thread = _real.thread.get_ident()
        for outer in watcher.open_on(self.thread):
            # Code that caught the exception of the task around it has gone on to its next piece of work.
            if outer._error is not None and sys.exc_info()[1] is None and outer._is_running(sys._getframe()):
                outer._again = True
                raise outer._error.with_traceback(None)
        reason: str | None = "it failed to start"
        try:
            with guarded("starting a limit"):
                reason = obstacle(self._sampler) or self._open()
        except BaseException:
            self._close()
            raise
        if reason:
            self._close()
            warn_unenforced(self.limits, repr(self._name), reason)

    def _open(self) -> str | None:
        if (recorder := current_recorder()) is None:
            return "recording could not start"
        if (control := recorder.control) is None or recorder.board is None or launch.interpreter() is None:
            return "there is no sampler"
        if not watcher.sampler_listens(recorder, control):
            warn_unenforced(self.limits, repr(self._name), "not in full, until the sampler starts")
        self._pid, self._span = os.getpid(), trace.get_current_span()
        opener = frames.opener(sys._getframe())
        self._anchor = opener if frames.suspends(opener) or frames.in_greenlet() else None
        self._find_async_task()
        if frames.in_greenlet() or (frames.may_await(opener) and self._async_task is None):
            warn_unenforced(self.limits, repr(self._name), "while it waits, outside asyncio, nothing can wake it")
        watcher.claim_signal()
        _send_exception()  # Its import would otherwise delay the first stop.
        with recorder.edges.aside(), watcher.lock:
            self._subprocesses = Subprocesses(self._anchor)
            self._watcher = watcher.of(recorder, control)
            self._entry: Entry = self._watcher.add(self, 0 if self._anchor else _real.thread.get_native_id())
            if self.limits.max_memory < math.inf:
                control.wake()
        if self._anchor is not None and not (frames.HAS_GIL or watcher.signal_for(self.thread)):
            # Nothing can tell whether it is running, so it must not be killed for a consumer's time.
            self._seen_running(False)
            warn_unenforced(self.limits, repr(self._name), "on this thread, without the GIL, not while it computes")
        return None

    def _find_async_task(self) -> None:
        if self._anchor is not None and frames.may_await(self._anchor) and "asyncio" in sys.modules:
            self._async_task = nvtx.running_loop() and sys.modules["asyncio"].current_task()

    def close(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        """Raises LimitExceeded if the task has passed a limit and has not heard of it yet."""
        if self._watcher is None or self._pid != os.getpid():
            return
        try:
            with watcher.lock:
                self._notice(None)
                self._close()
            _await_arrival(self)
        except LimitExceeded:
            self._close()
            self._clear_up()
            raise
        for outer in watcher.open_on(self.thread):
            # Whoever catches it around this task takes it for this task's, and goes on.
            outer._again = outer._again or (error is not None and error is outer._error)
        if self._breach is None:
            return
        # Another limit's exception, an interrupt or an exit goes first.
        ordinary = isinstance(error, Exception) and not isinstance(error, LimitExceeded)
        replaces = error is None or ordinary or (self._cancelled and type(error).__name__ == "CancelledError")
        due = (replaces and not self._told) or (self._again and error is None)
        failure = self.exception(None, stack) if due else None
        self._clear_up(stack)
        if failure is not None:
            raise failure from (None if self._uncancel() else error)

    __exit__ = SureExit(close)

    def _missed_by_exit(self) -> LimitExceeded | None:
        """The exception, also that of a task around this one, that may have kept `__exit__` from running."""
        if self._watcher is None or not self._is_running(sys._getframe()):
            return None
        return next((each.exception(None) for each in watcher.open_on(self.thread)[::-1] if each._sent), None)

    def _close(self) -> None:
        with watcher.lock:
            if self._watcher is not None:
                self._watcher.remove(self)
                self._watcher = None
                if self._breach is not None:
                    self._kill_subprocesses()
                self._subprocesses.close()

    def _clear_up(self, stack: TracebackType | None = None) -> None:
        """An engine keeps a failed task's traceback, whose frames would keep the leak, and fail the next task."""
        if self._breach is not None and self._breach.name == "max_memory":
            with guarded("freeing a stopped task's memory"):
                traceback.clear_frames(stack)
                traceback.clear_frames(self._error.__traceback__ if self._error else None)
                gc.collect()
                runaway.give_back_free_memory()

    # On the watcher's thread, with the lock held.

    @property
    def is_within(self) -> bool:
        return self._breach is None

    def look(self, now: float) -> float:
        """Returns when to look again."""
        self._notice(now)
        if self._breach is None:
            return self._entry.began + self.limits.max_time
        waited = now - self._noticed_at
        if self._told or self._cancelled:
            return math.inf
        if now >= self._retry_at:
            self._retry_at = now + min(max(_FIRST_RETRY, waited / 4), _LAST_RETRY)
            if waited > _PATIENCE and not self._killed:
                self._kill_subprocesses()
            if not self._sent:
                self._interrupt(now)
        return self._retry_at

    def _notice(self, now: float | None) -> None:
        if self._breach is None and self._watcher is not None:
            answer = self._watcher.table.answered(self._entry)
            breach = answer[0] if answer else self.limits.breach(0, now - self._entry.began) if now else None
            self._noticed_at, self._breach = time.monotonic(), breach

    def _interrupt(self, now: float) -> None:
        assert sys.platform != "win32"
        number = watcher.signal_for(self.thread)
        frame = sys._current_frames().get(self.thread) if frames.HAS_GIL else None
        at = -1 if frame is None else frame.f_lasti
        running = self._is_running(frame) if frames.HAS_GIL else not (self._is_stepped and self._suspended)
        if self._anchor is not None:
            if frames.HAS_GIL:
                self._seen_running(running)
            if self._async_task is not None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self._async_task.get_loop().call_soon_threadsafe(self._cancel)
        if not running:
            return
        if number:
            signal.pthread_kill(self.thread, number)
        elif any(each._sent and not each._told for each in watcher.open_on(self.thread)):
            return  # A thread has room for one.
        elif frame is None:
            if self._anchor is None and not frames.HAS_GIL:
                self._send(None, at)
        elif self.may_interrupt(frame) and (self._anchor is None or frames.raises_in_place(frame, at)):
            self._stack = frames.described(frame)
            self._send(frame, at)

    def _send(self, frame: FrameType | None, at: int) -> None:
        # Only a class can be sent. The thread calls it to make the exception, and gets ours.
        made = type("LimitExceeded", (LimitExceeded,), {"__new__": lambda *_: self.exception(sys._getframe())})
        send, thread = _send_exception(), self.thread
        # No other thread can run between this test and the call, so the task is still where it was seen.
        if frame is None or frame.f_lasti == at:
            self._sent = True
            send(thread, made)

    def _is_running(self, frame: FrameType | None) -> bool:
        return self._anchor is None or any(each is self._anchor for each in frames.stack(frame))

    def _seen_running(self, running: bool) -> None:
        if not self._is_stepped and running == self._suspended:
            self._set_suspended(not running)

    def may_interrupt(self, frame: FrameType) -> bool:
        if self._breach is None or self._told or self._cancelled:
            return False
        self._seen_running(running := self._is_running(frame))
        if not running or frames.is_enforcing(frame):
            return False
        return not is_our_frame(frame) or time.monotonic() > self._noticed_at + _PATIENCE

    def _kill_subprocesses(self) -> None:
        self._killed = True
        with guarded("ending a task's subprocesses"):
            self._subprocesses.kill()

    # On the task's thread.

    def exception(self, frame: FrameType | None, stack: TracebackType | None = None) -> LimitExceeded:
        """Record where the task is, and end its subprocesses. The caller raises the result."""
        if self._error is None:
            assert self._breach is not None
            self._told, (name, limit, value) = True, self._breach
            if not self._stack or (frame is not None and not self._sent):
                self._stack = frames.described(frame or sys._getframe()) + tuple(_unwound(stack))
            own = origin.own_frame(self._stack)
            function, file, line, _ = self._stack[-1 if own is None else own] if self._stack else ("", "", 0, 0)
            message = f"{self._name}: {self._breach}" + (f", at {file}:{line} in {function}" if file else "")
            if name == "max_memory":
                limit, value = int(limit), int(value)
            self._error = LimitExceeded(message, name, limit, value, file, line)
            if self._watcher is not None:
                self._kill_subprocesses()
            lines = [f"{each[1]}:{each[2]} in {each[0]}" for each in self._stack[::-1][:_MOST_FRAMES]]
            with guarded("recording a limit"):
                self._span.add_event("limit_exceeded", {"name": name, "limit": limit, "value": value, "stack": lines})
        return self._error

    def _cancel(self) -> None:
        """Between two steps of the loop, so the task is suspended, and still open when it hears of this."""
        anchor, task = self._anchor, self._async_task
        waits = anchor is not None and task is not None and frames.awaits(anchor)
        if waits and self._watcher is not None and not (self._told or self._cancelled):
            self._set_suspended(False)
            self._cancelled = task.cancel()
            self._kill_subprocesses()

    def _uncancel(self) -> bool:
        cancelled, self._cancelled = self._cancelled, False
        if cancelled and hasattr(self._async_task, "uncancel"):
            self._async_task.uncancel()
        return cancelled

    def _set_suspended(self, suspended: bool) -> None:
        """The time before the kill runs only while the task can hear that it should stop."""
        if self._watcher is not None and not (self._cancelled or (self._told and self._async_task)):
            self._suspended = suspended
            self._watcher.table.set_running_since(self._entry, math.inf if suspended else time.monotonic())

    # For `decorators.StepScope`, which drives generators and coroutines.

    def _stepped(self, *, awaits: bool) -> None:
        self._is_stepped = True

    def _suspend(self) -> None:
        self._set_suspended(True)

    def _resume(self) -> None:
        self.thread = _real.thread.get_ident()
        self._set_suspended(False)
        if not self._cancelled:
            self._find_async_task()

    def _overdue(self, suspended: Any) -> LimitExceeded | None:
        """The exception to throw into the generator or coroutine, in place of its next step."""
        if self._watcher is None or self._pid != os.getpid():
            return None
        if self._told:
            # A generator caught it and yielded. A coroutine may await as it clears up.
            return None if self._anchor is None or frames.may_await(self._anchor) else self._error
        self._notice(time.monotonic())
        if self._breach is None:
            return None
        self._uncancel()
        self._stack = frames.suspended_at(suspended)
        return self.exception(None)


def _await_arrival(enforcement: Enforcement) -> None:
    """An exception that was sent is raised at a call or a loop's next turn. It must not come after the task."""
    for _ in range(1000):
        if enforcement._sent and not enforcement._told:
            time.sleep(0)
        else:
            return


def _unwound(stack: TracebackType | None) -> Iterator[origin.Frame]:
    for frame, line in traceback.walk_tb(stack):
        if not is_our_frame(frame):
            yield frame.f_code.co_name, frame.f_code.co_filename, line or 0, 0


@functools.cache
def _send_exception() -> Any:
    import ctypes

    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
    return signature(("PyThreadState_SetAsyncExc", ctypes.pythonapi))
