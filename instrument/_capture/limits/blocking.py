"""Gets a thread out of a call that blocks.

A signal does that for the main thread, where Python runs a handler in the middle of the call. On other threads Python
goes back into the call, so there we notify the condition that it waits for, or make its system call fail.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import signal
import sys
from collections.abc import Callable
from types import FrameType

from instrument import _real
from instrument._capture.limits.safe_points import module_of
from instrument._kernel.files import read

try:
    from instrument._kernel import blocked_calls
except ImportError:  # It needs a compiler, and x86-64.
    blocked_calls = None  # type: ignore[assignment]


class MainThreadSignal:
    """A real-time signal that the program does not use. Make it on the main thread."""

    def __init__(self, on_signal: Callable[[FrameType, bool], None]) -> None:
        """`on_signal` gets the frame, and whether a system call has just been interrupted."""
        self._on_signal = on_signal
        self._handler = self._handle
        self._number = 0
        self._errno = _errno_of_this_thread()

    @property
    def number(self) -> int:
        """0 if there was none to take, or the program has taken ours over."""
        return self._number if self._number and signal.getsignal(self._number) is self._handler else 0

    def claim(self) -> None:
        if self.number:
            return
        self._number = _unused_signal()
        with contextlib.suppress(ValueError):  # None is free, or Python is embedded and has another main thread.
            signal.signal(self._number, self._handler)

    def reset_after_fork(self) -> None:
        """The thread that forked is the child's main thread."""
        self._errno = _errno_of_this_thread()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        was_interrupted = self._errno.value == errno.EINTR
        try:
            if frame is not None:
                self._on_signal(frame, was_interrupted)
        finally:
            self._errno.value = 0


def _errno_of_this_thread() -> ctypes.c_int:
    locate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("__errno_location", ctypes.pythonapi))
    return ctypes.c_int.from_address(locate())


def _unused_signal() -> int:
    """0 if there is none."""
    assert sys.platform == "linux"
    numbers = range(signal.SIGRTMAX - 4, signal.SIGRTMIN, -1)  # Valgrind, QEMU and Java keep the last few.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return next((each for each in numbers if signal.getsignal(each) == signal.SIG_DFL and each not in blocked), 0)


def is_condition_wait(frame: FrameType) -> bool:
    """Queues, events, futures, semaphores, barriers and pools all wait in `threading.Condition.wait`."""
    return frame.f_code.co_name == "wait" and module_of(frame) == "threading" and "waiter" in frame.f_code.co_varnames


def end_condition_wait(frame: FrameType, before_waking: Callable[[], None]) -> None:
    """Notify this one waiter, unless it has been notified or the condition is in use just now."""
    condition, waiter = frame.f_locals.get("self"), frame.f_locals.get("waiter")
    if condition is None or waiter is None or not condition.acquire(False):
        return
    try:
        if waiter in condition._waiters:
            before_waking()
            condition._waiters.remove(waiter)
            waiter.release()
    finally:
        condition.release()


def cancel_system_call(thread: int) -> None:
    """If the thread is sleeping or waiting for I/O in one of Python's own functions, that raises ECANCELED."""
    if blocked_calls is None:
        return
    # The call's number, its six arguments, the stack pointer and the instruction pointer. Fewer if it is in no call.
    fields = (read(f"/proc/self/task/{thread}/syscall") or b"").split()
    if len(fields) == 9:
        call, first_argument, *_, stack, instruction = (int(field, 0) for field in fields)
        blocked_calls.cancel(thread, call, first_argument, stack, instruction)


def is_cancelled_call(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ECANCELED


def protect_joined_thread(frame: FrameType) -> None:
    """Call this before raising in a blocked frame.

    Until Python 3.13, a `Thread.join` that is interrupted releases the running thread's lock, so that thread passes
    for finished and nobody waits for it again. Give the frame another lock to release.
    """
    if frame.f_code.co_name == "_wait_for_tstate_lock" and module_of(frame) == "threading":
        frame.f_locals["lock"] = _real.thread.allocate_lock()
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
