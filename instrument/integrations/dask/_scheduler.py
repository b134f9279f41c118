"""The part in Dask's scheduler: tells a worker what only the scheduler knows of a task. It records nothing.

Everything travels in the messages that Dask sends anyway: annotations to a worker, and metadata back.
"""

from __future__ import annotations

import itertools
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from instrument._guard import failed
from instrument._real import time
from instrument.integrations._clock import Ahead
from instrument.integrations.dask._task import MOST_DEPENDENTS

NAME = "instrument"
SUBMITTER = "instrument.submitter"
"""An annotation: the trace headers of the span that submitted the task."""
GRAPH = "instrument.graph"
"""An annotation: the try, the spans of the dependencies, and the dependents."""
SPAN = "instrument.span"
"""Metadata: the span that made the task's result."""
_MOST_LINKS = 1024


class Graph(SchedulerPlugin):
    name = NAME
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._tasks = scheduler.tasks
        scheduler.handlers["instrument_time"] = _time

    def update_graph(self, scheduler: Any, *, tasks: Any, **rest: Any) -> None:
        # The message for a worker is made before `transition` is called, but shares this dict unless it is empty.
        for key in tasks:
            if not (task := scheduler.tasks[key]).annotations:
                task.annotations = {GRAPH: None}

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish != "processing":
            return
        try:
            task = self._tasks[key]
            if task.annotations:
                before = task.annotations.get(GRAPH)
                dependencies = itertools.islice(task.dependencies, _MOST_LINKS)
                task.annotations[GRAPH] = (
                    before[0] + 1 if before else 0,
                    [span for each in dependencies if each.metadata and (span := each.metadata.get(SPAN))],
                    sorted(str(each.key) for each in itertools.islice(task.dependents, MOST_DEPENDENTS)),
                )
        except Exception as error:
            failed("describing a Dask task", error)


def _time() -> int:
    return time.time_ns()


async def clock_ahead(scheduler: Any) -> Ahead:
    """How far the scheduler's clock is ahead of ours, asked through this connection to it."""
    ahead = Ahead()
    for _ in range(4):
        sent = time.time_ns()
        theirs = await scheduler.instrument_time()
        ahead = ahead.narrow(sent, theirs, theirs, time.time_ns())
    return ahead
