"""The part in a Dask worker: records the tasks of the clients that asked for it, each in its client's run."""

from __future__ import annotations

import asyncio
import functools
import logging
import pickle
from typing import Any

from distributed.diagnostics.plugin import WorkerPlugin
from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import engines
from instrument._capture.session import callers
from instrument._guard import failed, guarded
from instrument._journal import engine
from instrument._kernel import process
from instrument._real import os
from instrument.integrations import _clock
from instrument.integrations.dask import _client, _scheduler
from instrument.integrations.dask._owner import Owner
from instrument.integrations.dask._scheduler import GRAPH, OWNER, SPAN
from instrument.integrations.dask._task import RecordedNode, attributes_of
from instrument.integrations.dask._transfers import TransferRecorder
from instrument.integrations.dask._try import STATE

MANAGED_MEMORY = "instrument.dask.managed_memory"
TASK_COUNT = "instrument.dask.task_count"
_PRELOAD = "preload"
"""The owner, on a preloaded worker, of the tasks whose client did not call `enable`."""
# In these states a task that began to execute is still running on its thread.
_STILL_RUNNING = frozenset({"executing", "long-running", "cancelled", "resumed"})


class ClientPlugin(WorkerPlugin):
    """What one client's `enable` sends to each worker. The scheduler keeps it for later workers."""

    def __init__(
        self,
        client_id: str,
        carrier: engines.Carrier,
        scheduler_ahead: _clock.Offset | None,
        limits: engines.Limits | None,
    ) -> None:
        self.name = _scheduler.plugin_name(client_id)
        self._client_id = client_id
        self._carrier = carrier
        self._scheduler_ahead = scheduler_ahead
        self._limits = None if carrier.folder is None else limits
        self._client_process = _this_process()

    async def setup(self, worker: Any) -> None:
        with guarded("preparing a Dask worker"):
            if _scheduler.NAME not in worker.plugins:
                await worker.plugin_add(plugin=TaskPlugin())
            in_client = self._client_process == _this_process()
            caller = self._caller_of_the_client() if in_client else self._carrier
            owner = Owner(worker, self._client_id, caller, self._limits, in_client=in_client)
            worker.plugins[_scheduler.NAME].admit(owner)
            # Awaited, so that starting the sampler is no part of the first task.
            await asyncio.wrap_future(owner.join())
            if owner.recorder is not None and self._scheduler_ahead is not None and not in_client:
                ahead = self._scheduler_ahead.less(await _scheduler.clock_ahead(worker.scheduler))
                _clock.note(owner.recorder.folder, process.pid_space(), ahead)

    def _caller_of_the_client(self) -> engines.Carrier | None:
        """A client's run is its process's own, unless the client is itself inside another program's task."""
        caller = callers.of_this_code()
        return caller if caller is not None and caller.folder == self._carrier.folder else None


def _this_process() -> tuple[str, int]:
    return process.pid_space(), os.getpid()


class OptionalPlugin(WorkerPlugin):
    """Unpickles as the plugin in it, or as one that does nothing. A worker that cannot load a plugin does not start."""

    def __init__(self, plugin: ClientPlugin) -> None:
        self.name = plugin.name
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


class TaskPlugin(WorkerPlugin):
    """One for each worker. It follows every task, since one that has no owner must stay out of the owners' runs."""

    name = _scheduler.NAME

    def __init__(self, *, preloaded: bool = False) -> None:
        self._preloaded = preloaded
        self._worker: Any = None
        self._owners: dict[str, Owner] = {}
        self._leaving: list[Owner] = []
        """Those whose client has gone, or has called `enable` again, and whose tasks still run."""
        self._running: dict[Any, Owner | None] = {}
        """By key. An actor counts as running for as long as it lives."""
        self._has_run_unowned = False
        self._results: set[Any] = set()
        """The keys of `worker.data`, whose own `len` is slow and takes two locks."""

    def setup(self, worker: Any) -> None:
        with guarded("preparing a Dask worker"):
            self._transfers = TransferRecorder(worker, self)
            worker._get_client = functools.partial(self._get_client, worker._get_client)
            worker.handlers[_scheduler.DISMISS] = self._dismiss
            self._worker, self._results = worker, set(worker.data)
            for key in {task.key for task in worker.state.all_running_tasks} | set(worker.state.actors):
                self._begin(key, None)
            # A preload joins its run at its first task, since every client may yet bring a run of its own.
            if self._preloaded and _settings.current().enabled:
                self._owners[_PRELOAD] = Owner(worker, _PRELOAD)

    def teardown(self, worker: Any) -> None:
        if self._worker is None:
            return
        self._worker = None
        with guarded("leaving a Dask worker"):
            vars(worker).pop("_get_client", None)
            self._transfers.stop()
            for key in list(self._running):
                self._end(key)
            for owner in self._owners.values():
                if owner.recorder is not None and owner.has_joined and not owner.in_client:
                    owner.recorder.learn(stopping=True)
                self._finish(owner, leave_run=False)

    # Clients come and go.

    def admit(self, owner: Owner) -> None:
        if owner.in_client:
            # The client's own code runs here all the time, and must not be taken for another client's task.
            callers.begin_call(owner.caller)
        replaced = self._owners.get(owner.name)
        self._owners[owner.name] = owner
        if replaced is not None:
            self._let_go(replaced)

    def _dismiss(self, client_id: str) -> None:
        """The scheduler says that this client has gone. Nothing of its settings or tokens stays here."""
        with guarded("leaving a Dask client's run"):
            if self._worker is not None and client_id in self._owners:
                self._worker.plugins.pop(_scheduler.plugin_name(client_id), None)
                self._let_go(self._owners.pop(client_id))

    def _let_go(self, owner: Owner) -> None:
        if owner in self._running.values():
            self._leaving.append(owner)
            return
        in_use = {other.caller.folder for other in (*self._owners.values(), *self._leaving) if other.caller}
        self._finish(owner, leave_run=owner.caller is not None and owner.caller.folder not in in_use)

    def _finish(self, owner: Owner, *, leave_run: bool) -> None:
        if owner.in_client:
            callers.end_call(owner.caller)
        owner.finish(leave_run=leave_run)

    @property
    def owners(self) -> list[Owner]:
        return list(self._owners.values())

    def owner_of(self, task: Any) -> Owner | None:
        owner = self._owners.get(task.annotations.get(OWNER)) if task.annotations else None
        return owner or self._owners.get(_PRELOAD)

    def owner_of_data(self, task: Any) -> tuple[Owner | None, Any]:
        """With the task that names the span to record under. A result from elsewhere has no annotations here."""
        if task.annotations is None:
            task = next((each for each in task.dependents if each.annotations is not None), task)
        # Scattered data that no task waits for can only be the one client's, if no other has been seen.
        if task.annotations is None and len(self._owners) == 1 and not self._has_run_unowned:
            return self.owners[0], task
        return self.owner_of(task), task

    def _get_client(self, get: Any, *args: Any, **kwargs: Any) -> Any:
        """Tasks that a task submits have its owner, and go under it."""
        # A new client's callbacks keep the context that it was made in, and it will serve other owners' tasks too.
        with engines.Under(Context()):
            client = get(*args, **kwargs)
        with guarded("following a worker's client"):
            if not _client.is_followed(client):
                _client.follow(client, self._only_running_owner)
        return client

    def _only_running_owner(self) -> str | None:
        """For a task that submits from another thread than its own, as joblib's backend does."""
        names = {None if owner is None else owner.name for owner in self._running.copy().values()}
        return names.pop() if len(names) == 1 else None

    # Tasks begin and end.

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if self._worker is None:
            return
        try:
            state = self._worker.state
            task = state.tasks.get(key)
            now = "forgotten" if task is None else task.state
            is_actor = key in state.actors
            if start == "memory":
                self._results.discard(key)
            if now == "memory" and not is_actor:
                self._results.add(key)
            if now == "executing" and key not in self._running:
                self._begin(key, self.owner_of(task))
            elif now not in _STILL_RUNNING and key in self._running:
                if task is not None and isinstance(task.run_spec, RecordedNode):
                    task.run_spec = task.run_spec.node
                if not (is_actor and now == "memory"):
                    self._end(key)
        except Exception as error:
            failed("recording a Dask task", error)

    def _begin(self, key: Any, owner: Owner | None) -> None:
        self._running[key] = owner
        callers.begin_call(None if owner is None else owner.caller)
        if owner is None:
            self._has_run_unowned = True
            return
        if not owner.has_joined:
            owner.join()
        self._record(self._worker.state.tasks[key], owner)

    def _end(self, key: Any) -> None:
        owner = self._running.pop(key)
        callers.end_call(None if owner is None else owner.caller)
        if owner is not None and owner in self._leaving:
            self._leaving.remove(owner)
            self._let_go(owner)

    def _record(self, task: Any, owner: Owner) -> None:
        """Dask has no hook on the thread that runs a task. It reads `run_spec` just after this transition."""
        worker = self._worker
        if known := task.annotations.get(GRAPH):
            attempt, links, dependents = known
        else:
            attempt, dependents = None, ()
            links = [each.metadata[SPAN] for each in task.dependencies if SPAN in each.metadata]
        attributes = attributes_of(task.key, [each.key for each in task.dependencies], dependents)
        attributes[engine.WORKER] = str(worker.name)
        if attempt is not None:
            attributes[engine.TRY] = attempt
        ending = functools.partial(_ending, worker, self._results, task)
        parent = owner.context_of(task)
        task.run_spec = RecordedNode(task.run_spec, task.prefix, attributes, links, parent, ending, owner.limits)


def _ending(worker: Any, results: set[Any], task: Any, attributes: dict[str, Any], link: str) -> None:
    if task.state == "cancelled":
        attributes[STATE] = "cancelled"
    managed_memory, task_count = worker.state.nbytes, len(results)
    # The worker takes the result in only after the span has ended, so it is added here.
    if attributes[STATE] == "memory":
        managed_memory += attributes.get(engine.RESULT_SIZE, 0)
        task_count += 1
    attributes[MANAGED_MEMORY], attributes[TASK_COUNT] = managed_memory, task_count
    task.metadata[SPAN] = link
