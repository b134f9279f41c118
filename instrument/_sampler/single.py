"""`sampler="per-task"`: forks of the sampler that each serve one task, at that task's interval."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Collection

from instrument._control.board import Request
from instrument._sampler.budget import Budget, Pace
from instrument._sampler.child import Child, Fork, Wanted
from instrument._sampler.log import Log
from instrument._sampler.watched import Watched

_LONGEST_NAP = 0.1


class Singles:
    def __init__(self, fork: Fork) -> None:
        self._fork = fork
        self._children: dict[tuple[Watched, Request], Child] = {}

    def serve(self, watched: Watched, request: Request) -> bool:
        """Whether the task has a child of its own, which is forked if need be.

        If the child cannot be made or has died, the sampler serves the task itself.
        """
        if (watched, request) not in self._children:
            child = self._children[watched, request] = Child()
            with contextlib.suppress(OSError):
                child.keep_running(lambda: self._fork(functools.partial(_serve, watched, request)))
            watched.board.set_forked(request)
        return self._children[watched, request].is_running()

    def reap(self, alive: Collection[Watched]) -> None:
        """Stop the children whose tasks have ended."""
        for watched, request in list(self._children):
            if not (watched.board.is_open(request) and watched in alive):
                self._children.pop((watched, request)).stop()
                watched.board.set_forked(request, False)


def _serve(watched: Watched, request: Request, wanted: Wanted) -> None:
    log, budget, pace = Log(watched.member), Budget(), Pace()
    # A replacement for a sampler that was killed forks its own child for the task.
    while watched.board.is_open(request) and wanted():
        if pace.take(request.interval, budget):
            watched.sample([request], log, request.interval, pace, budget)
            budget.settle()
        time.sleep(min(_LONGEST_NAP, max(0.0, pace.due(request.interval, budget) - time.monotonic())))
