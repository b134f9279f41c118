"""The sampler's children: how one is started, reaped, replaced and stopped.

Whatever can block, crash or take long runs in a child: reading stacks and GPUs, folding, export, and the sampling of a
single task. Each is a `Child`, so none is left a zombie and none that keeps dying is started in a tight loop.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable

from instrument._guard import Restarts, guarded

Wanted = Callable[[], bool]
"""Turns false in the child if the sampler dies."""
Work = Callable[[Wanted], None]
Fork = Callable[[Work], int]

# Seconds to wait for a child to end. One that is stuck in a driver or on a hung mount may outlast even SIGKILL.
_PATIENCE = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01


def fork(descriptors: Iterable[int], work: Work) -> int:
    """Run `work` in a child and return its pid.

    `descriptors` are the sampler's lock and pipe, which must die with the sampler.
    """
    sampler, status = os.getpid(), 1
    if pid := os.fork():
        return pid
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        with guarded("a child of the sampler"):
            work(lambda: os.getppid() == sampler)
            status = 0
    finally:
        os._exit(status)


class Child:
    """One piece of work, and the process that is doing it now, if any."""

    def __init__(self) -> None:
        self.has_finished = False
        """The latest process ended of its own accord, and well."""
        self._pid: int | None = None
        self._restarts = Restarts()

    def is_running(self) -> bool:
        """This reaps a process that has ended."""
        if self._pid is not None:
            reaped, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if reaped:
                self._pid, self.has_finished = None, wait_status == 0
        return self._pid is not None

    def keep_running(self, start: Callable[[], int]) -> None:
        """Call `start`, which returns a pid, unless a process is running or too many have ended lately."""
        if self.is_running():
            return
        restarts = self._restarts.due(time.monotonic())
        if restarts is not None:
            self._restarts, self.has_finished = restarts, False
            self._pid = start()

    def stop(self, request: signal.Signals | None = None) -> None:
        """Kill it. With a `request`, send that first and give it time to finish."""
        if request is not None:
            self._signal_and_wait(request)
        self._signal_and_wait(signal.SIGKILL)
        self._restarts = Restarts()  # It did not fail, so its successor need not wait.

    def _signal_and_wait(self, number: signal.Signals) -> None:
        if self._pid is None:
            return
        os.kill(self._pid, number)
        deadline, pause = time.monotonic() + _PATIENCE, _FIRST_PAUSE
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
