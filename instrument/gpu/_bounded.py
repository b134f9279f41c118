"""Runs NVML calls for a task's edge without letting them hold the task up.

Any call can be slow: `nvmlInit` takes seconds without persistence mode, and the others wait for a driver that is
busy. A call cannot be interrupted, so it runs on a thread that lives only as long as the call, and the task waits a
short while for it. All the waiting together is held to a small share of the program's time.
"""

from collections.abc import Callable
from typing import Any

from instrument._real import os, thread, time

PATIENCE = 0.02
"""The most seconds that an edge waits."""
SHARE = 0.01
SAVED = 0.1
"""The most seconds of waiting that can be saved up."""
_FORK_PATIENCE = 1.0


class _Caller:
    def __init__(self) -> None:
        self._credit, self._credited_at = SAVED, time.monotonic()
        self._running: dict[Any, float] = {}
        """When each call began, by a lock that is held until it returns."""

    def run(self, call: Callable[[], None]) -> None:
        now = time.monotonic()
        self._credit, self._credited_at = min(SAVED, self._credit + SHARE * (now - self._credited_at)), now
        # More calls would only queue up behind one that is overdue.
        if self._credit <= 0 or now - min(self._running.copy().values(), default=now) >= PATIENCE:
            return
        done = thread.allocate_lock()
        done.acquire()
        try:
            thread.start_new_thread(self._work, (call, done, now))
        except RuntimeError:
            return  # The process is at its limit of threads, or is exiting.
        _wait(done, PATIENCE)
        self._credit -= time.monotonic() - now

    def _work(self, call: Callable[[], None], done: Any, began: float) -> None:
        self._running[done] = began
        try:
            call()
        finally:
            del self._running[done]
            done.release()

    def before_fork(self) -> None:
        """A child that was forked in mid-call would inherit NVML's locks held, and hang if it used NVML."""
        for done, began in self._running.copy().items():
            _wait(done, max(0.0, began + _FORK_PATIENCE - time.monotonic()))

    def after_fork(self) -> None:
        self._running.clear()


def _wait(done: Any, seconds: float) -> None:
    if done.acquire(timeout=seconds):
        done.release()


_caller = _Caller()
run = _caller.run
"""Start the call and wait briefly for it, or skip it. It hands over its own results, so a late one is still of use."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_caller.before_fork, after_in_child=_caller.after_fork)
