"""`sampler="per-task"`: a fork of the sampler that serves one task, at that task's interval."""

from __future__ import annotations

import os
import signal
import time

from instrument._control.board import Request
from instrument._sampler.budget import Budget
from instrument._sampler.log import Log
from instrument._sampler.watched import Watched

_LONGEST_NAP = 0.05


def fork(watched: Watched, request: Request, descriptors: list[int]) -> int:
    """Returns the child's pid. `descriptors` are the sampler's lock and pipe, which must die with the sampler."""
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in descriptors:
            os.close(descriptor)
        _serve(watched, request)
    finally:
        os._exit(0)


def _serve(watched: Watched, request: Request) -> None:
    log, budget, sampler = Log(watched.member), Budget(), os.getppid()
    due, slowed = 0.0, False
    # A replacement for a sampler that was killed forks its own child for the task.
    while watched.board.is_open(request) and os.getppid() == sampler and watched.state():
        if (now := time.monotonic()) >= due:
            watched.sample([request], log, request.interval, slowed)
            pause = budget.pause(request.interval)
            due, slowed = now + max(request.interval, pause), pause > request.interval
        time.sleep(min(_LONGEST_NAP, max(0.0, due - time.monotonic())))
