"""The part in Dask's scheduler: tells a worker what only the scheduler knows of a task or a client. It records nothing.

What concerns a task travels in the messages that Dask sends anyway: annotations to a worker, and metadata back.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from instrument._guard import failed
from instrument._real import time
from instrument.integrations._clock import Offset
from instrument.integrations.dask._task import MOST_DEPENDENTS

NAME = "instrument"
OWNER = "instrument.owner"
"""An annotation: the id of the client whose task this is, if that client has called `enable`."""
SUBMITTER = "instrument.submitter"
"""An annotation: the trace headers of the span that submitted the task."""
GRAPH = "instrument.graph"
"""An annotation: the try, the spans of the dependencies, and the dependents."""
SPAN = "instrument.span"
"""Metadata: the span that made the task's result."""
DISMISS = "instrument_dismiss"
"""A worker's handler: a client has gone."""
_MOST_LINKS = 1024
_UNFINISHED = frozenset({"waiting", "queued", "no-worker", "processing"})
_POLL_INTERVAL = 0.5


def plugin_name(client_id: str) -> str:
    return f"{NAME}-{client_id}"


class GraphPlugin(SchedulerPlugin):
    name = NAME
    idempotent = True

    def __init__(self, *, preloaded: bool = False) -> None:
        self._preloaded = preloaded

    async def start(self, scheduler: Any) -> None:
        self._tasks, self._workers, self._clients = scheduler.tasks, scheduler.workers, scheduler.clients
        self._ungathered: dict[str, dict[str, Any]] = {}
        """For each owner, by address, the workers that were given its tasks since it last gathered."""
        scheduler.handlers["instrument_departed"] = self._departed
        scheduler.handlers["instrument_time"] = _time

    def update_graph(self, scheduler: Any, *, tasks: Any, **rest: Any) -> None:
        """A preload describes every task. Otherwise those of clients that did not ask are left as they are."""
        if not self._preloaded:
            return
        # The message for a worker is made before `transition` is called, but shares this dict unless it is empty.
        for key in tasks:
            task = scheduler.tasks[key]
            if not task.annotations:
                task.annotations = {GRAPH: None}

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish != "processing":
            return
        try:
            task = self._tasks[key]
            if task.annotations and (self._preloaded or OWNER in task.annotations):
                self._note_worker(task)
                before = task.annotations.get(GRAPH)
                dependencies = itertools.islice(task.dependencies, _MOST_LINKS)
                task.annotations[GRAPH] = (
                    before[0] + 1 if before else 0,
                    [span for each in dependencies if each.metadata and (span := each.metadata.get(SPAN))],
                    sorted(str(each.key) for each in itertools.islice(task.dependents, MOST_DEPENDENTS)),
                )
        except Exception as error:
            failed("describing a Dask task", error)

    def _note_worker(self, task: Any) -> None:
        owner, worker = task.annotations.get(OWNER), task.processing_on
        if owner in self._clients and worker is not None:
            self._ungathered.setdefault(owner, {})[worker.address] = worker

    def _departed(self, client_id: str) -> list[tuple[str, int]]:
        """A client is about to gather. The name and pid of each worker that it comes too late for."""
        workers = self._ungathered.get(client_id, {})
        for address, worker in list(workers.items()):
            if self._workers.get(address) is worker and not worker.processing:
                del workers[address]
        gone = (worker for address, worker in workers.items() if self._workers.get(address) is not worker)
        return [(str(worker.name), worker.pid) for worker in gone]

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._ungathered.pop(client, None)


def departure_plugin(client_id: str) -> SchedulerPlugin:
    """Takes a client's plugin, which holds its tokens, off the cluster once the client has gone, however it went.

    The class is local so that it travels by value, and works on a scheduler where this package is not installed.
    """
    of_the_workers = plugin_name(client_id)

    class Departure(SchedulerPlugin):
        name = f"{of_the_workers}-departure"
        idempotent = True
        _removal: asyncio.Task[None] | None = None

        def remove_client(self, scheduler: Any, client: str) -> None:
            if client == client_id and self._removal is None:
                self._removal = asyncio.create_task(self._remove(scheduler))

        async def close(self) -> None:
            if self._removal is not None:
                self._removal.cancel()

        async def _remove(self, scheduler: Any) -> None:
            # Tasks that were given to `fire_and_forget`, or published, go on without their client.
            while unfinished := [task for task in scheduler.tasks.values() if self._is_unfinished(task)]:
                while unfinished:
                    await asyncio.sleep(_POLL_INTERVAL)
                    while unfinished and not self._is_unfinished(unfinished[-1]):
                        unfinished.pop()
            scheduler.worker_plugins.pop(of_the_workers, None)
            await asyncio.gather(*(self._tell(scheduler, worker) for worker in list(scheduler.workers)))
            scheduler.plugins.pop(self.name, None)

        def _is_unfinished(self, task: Any) -> bool:
            return task.state in _UNFINISHED and (task.annotations or {}).get(OWNER) == client_id

        async def _tell(self, scheduler: Any, worker: str) -> None:
            # The cluster is often closing along with its client, and `broadcast` would log each worker that is gone.
            with contextlib.suppress(Exception):
                await getattr(scheduler.rpc(worker), DISMISS)(client_id=client_id)

    return Departure()


def _time() -> int:
    return time.time_ns()


async def clock_ahead(scheduler: Any) -> Offset:
    """How far the scheduler's clock is ahead of ours, asked through this connection to it."""
    ahead = Offset()
    for _ in range(4):
        sent = time.time_ns()
        theirs = await scheduler.instrument_time()
        ahead = ahead.narrow(sent, theirs, theirs, time.time_ns())
    return ahead
