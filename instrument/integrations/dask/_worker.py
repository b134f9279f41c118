"""The part in a Dask worker: records its tasks, and the host that it runs on."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from distributed.diagnostics.plugin import WorkerPlugin
from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import engines
from instrument._capture.core import propagation
from instrument._capture.monitor import ResourceMonitor
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._guard import failed, guarded
from instrument._journal import engine
from instrument._kernel import process
from instrument._real import os
from instrument.integrations import _clock
from instrument.integrations.dask import _client, _memory, _scheduler
from instrument.integrations.dask._data import Movements
from instrument.integrations.dask._scheduler import GRAPH, SPAN, SUBMITTER
from instrument.integrations.dask._task import Recorded, attributes_of
from instrument.integrations.dask._try import STATE

MANAGED_MEMORY = "instrument.dask.managed_memory"
TASK_COUNT = "instrument.dask.task_count"
_HOST_INTERVAL = 1.0
# A monitor waits for a reading as it starts and stops, which the worker's event loop must not.
_aside = ThreadPoolExecutor(1, "instrument")


class TaskPlugin(WorkerPlugin):
    """Without a carrier it is a preload's, and the worker's own settings say where it records."""

    name = _scheduler.NAME

    def __init__(
        self,
        carrier: engines.Carrier | None = None,
        scheduler_ahead: _clock.Ahead | None = None,
        limits: engines.Limits | None = None,
    ) -> None:
        self._carrier = carrier
        self._limits = limits
        self._scheduler_ahead = scheduler_ahead
        self._variables = engines.ExportVariables() if carrier else None
        self._client_process = (process.pid_space(), os.getpid()) if carrier else None
        self._worker: Any = None
        self._monitor: Any = None
        self._movements: Movements | None = None
        self._started = False
        self._results: set[Any] = set()
        """The keys of `worker.data`, whose own `len` is slow and takes two locks."""

    async def setup(self, worker: Any) -> None:
        with guarded("preparing a Dask worker"):
            self._in_client = self._client_process == (process.pid_space(), os.getpid())
            if self._carrier is not None and self._variables is not None and not self._in_client:
                self._variables.adopt()
                self._carrier.adopt()
            if not _settings.current().enabled:
                return
            self._worker, self._results = worker, set(worker.data)
            self._movements = Movements(worker, self._parent_of)
            worker._get_client = functools.partial(_get_client, worker._get_client)
            # A preload waits for its first task: a client may yet name another run.
            if self._carrier is not None:
                await self._note_clock()
                # Awaited, so that starting the sampler is no part of the first task.
                await asyncio.wrap_future(self._start())

    async def _note_clock(self) -> None:
        if self._scheduler_ahead is not None and not self._in_client:
            ahead = self._scheduler_ahead.less(await _scheduler.clock_ahead(self._worker.scheduler))
            if (recorder := current_recorder(sampled=False)) is not None:
                _clock.note(recorder.folder, process.pid_space(), ahead)

    def _start(self) -> Future[None]:
        self._started = True
        if not self._in_client:
            engines.name_worker(str(self._worker.name))
            _memory.note_limit(self._worker)
            # Its nanny ends it with the same signal whether it is closed or over its memory limit.
            if (recorder := current_recorder()) is not None:
                recorder.learn(lifetime="announced", stopping=False)
        if (settings := _settings.current()).sampler != "off":
            self._monitor = ResourceMonitor(max(_HOST_INTERVAL, settings.interval))
        return _aside.submit(self._monitor.start if self._monitor else lambda: None)

    def teardown(self, worker: Any) -> None:
        if self._worker is None:
            return
        self._worker = None
        with guarded("leaving a Dask worker"):
            for recorder in () if self._in_client else session.recorders:
                recorder.learn(stopping=True)
            vars(worker).pop("_get_client", None)
            if self._movements is not None:
                self._movements.stop()
            # At exit no thread can be had, and the monitor ends with the process.
            if self._monitor is not None:
                with contextlib.suppress(RuntimeError):
                    _aside.submit(self._monitor.stop)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if self._worker is None:
            return
        try:
            state = self._worker.state
            if start == "memory":
                self._results.discard(key)
            if (task := state.tasks.get(key)) is None:
                return
            if task.state == "memory" and key not in state.actors:
                self._results.add(key)
            if task.state == "executing":
                if not isinstance(task.run_spec, Recorded):
                    self._record(task)
            elif task.state not in ("long-running", "cancelled", "resumed") and isinstance(task.run_spec, Recorded):
                task.run_spec = task.run_spec.node
        except Exception as error:
            failed("recording a Dask task", error)

    def _record(self, task: Any) -> None:
        """Dask has no hook on the thread that runs a task. It reads `run_spec` just after this transition."""
        if not self._started:
            self._start()
        worker = self._worker
        if known := task.annotations.get(GRAPH):
            attempt, links, dependents = known
        else:
            attempt, links, dependents = None, [d.metadata[SPAN] for d in task.dependencies if SPAN in d.metadata], ()
        attributes = attributes_of(task.key, [each.key for each in task.dependencies], dependents)
        attributes[engine.WORKER] = str(worker.name)
        if attempt is not None:
            attributes[engine.TRY] = attempt
        ending = functools.partial(_ending, worker, self._results, task)
        task.run_spec = Recorded(
            task.run_spec, task.prefix, attributes, links, self._parent_of(task), ending, self._limits
        )

    def _parent_of(self, task: Any) -> Context:
        """The span that submitted the task, or, for a result from elsewhere, one that waits for it."""
        if task is None:
            return _context("")
        if task.annotations is None:
            task = next((each for each in task.dependents if each.annotations), task)
        return _context((task.annotations or {}).get(SUBMITTER, ""))


class Parcel(WorkerPlugin):
    """Unpickles as the plugin in it, or as one that does nothing. A worker that cannot load a plugin does not start."""

    name = _scheduler.NAME

    def __init__(self, plugin: TaskPlugin) -> None:
        self._pickled = pickle.dumps(plugin)

    def __reduce__(self) -> tuple[Any, ...]:
        # A local function travels by value, so it needs nothing of ours on the worker.
        def unpack(pickled: bytes) -> Any:
            try:
                return pickle.loads(pickled)
            except Exception as error:
                message = "instrument: this worker does not record (%s). Install the client's release of instrument."
                logging.getLogger("instrument").warning(message, error)
                return WorkerPlugin()

        return unpack, (self._pickled,)


@functools.lru_cache(maxsize=256)
def _context(submitter: str) -> Context:
    return propagation.extract(_client.unpack(submitter))


def _ending(worker: Any, results: set[Any], task: Any, attributes: dict[str, Any], link: str) -> None:
    if task.state == "cancelled":
        attributes[STATE] = "cancelled"
    # The worker takes the result in only after the span has ended, so it is added here.
    kept = attributes[STATE] == "memory"
    attributes[MANAGED_MEMORY] = worker.state.nbytes + kept * attributes.get(engine.RESULT_SIZE, 0)
    attributes[TASK_COUNT] = len(results) + kept
    task.metadata[SPAN] = link


def _get_client(get: Any, *args: Any, **kwargs: Any) -> Any:
    """Tasks that a task submits go under it."""
    client = get(*args, **kwargs)
    with guarded("following a worker's client"):
        _client.follow(client)
    return client
