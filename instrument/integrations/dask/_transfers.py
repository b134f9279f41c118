"""Records a Dask worker's transfers, spills and pauses. Dask has no hook for them, so its methods are wrapped."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from instrument._capture import engines
from instrument._guard import guarded
from instrument._journal import engine
from instrument._real import time

if TYPE_CHECKING:
    from instrument.integrations.dask._owner import Owner
    from instrument.integrations.dask._worker import TaskPlugin

KEYS = "instrument.dask.keys"
BYTES = "instrument.dask.bytes"
SOURCE = "instrument.dask.source"
_MOST_KEYS = 128


class TransferRecorder:
    def __init__(self, worker: Any, plugin: TaskPlugin) -> None:
        self._worker = worker
        self._plugin = plugin
        self._gather_dep, worker.gather_dep = worker.gather_dep, self._transfer
        self._announce, worker._send_worker_status_change = worker._send_worker_status_change, self._status_changed
        data = worker.data
        # Without a memory limit the worker keeps its results in a plain dict.
        self._spills = hasattr(data, "slow_to_fast")
        if self._spills:
            self._to_memory, data.slow_to_fast = data.slow_to_fast, self._unspill
            self._to_disk, data.fast.on_evict = data.fast.on_evict, [self._spill]

    def stop(self) -> None:
        self._worker.gather_dep, self._worker._send_worker_status_change = self._gather_dep, self._announce
        if self._spills:
            self._worker.data.slow_to_fast = self._to_memory
            self._worker.data.fast.on_evict = self._to_disk

    async def _transfer(self, worker: str, *args: Any, **kwargs: Any) -> Any:
        start = time.time_ns()
        outcome = await self._gather_dep(worker, *args, **kwargs)
        # A peer that was busy or gone sent nothing.
        if keys := getattr(outcome, "data", None):
            self._record("dask.transfer", start, keys, {SOURCE: worker})
        return outcome

    def _status_changed(self, *args: Any, **kwargs: Any) -> None:
        self._announce(*args, **kwargs)
        with guarded("recording a Dask worker's pause"):
            if self._worker.status.name == "paused":
                for owner in self._plugin.owners:
                    owner.add("pauses", 1)

    def _spill(self, key: Any, value: Any) -> None:
        start = time.time_ns()
        for write in self._to_disk:
            write(key, value)
        self._record("dask.spill", start, [key], {})

    def _unspill(self, key: Any) -> Any:
        start = time.time_ns()
        value = self._to_memory(key)
        self._record("dask.unspill", start, [key], {})
        return value

    def _record(self, name: str, start: int, keys: Collection[Any], attributes: dict[str, Any]) -> None:
        end = time.time_ns()
        with guarded("recording a Dask worker's data"):
            # One transfer may bring the data of several clients. Each is told of its own.
            tasks_by_owner: dict[Owner, list[Any]] = {}
            parents: dict[Owner, Any] = {}
            for task in filter(None, map(self._worker.state.tasks.get, keys)):
                owner, parent = self._plugin.owner_of_data(task)
                if owner is not None:
                    tasks_by_owner.setdefault(owner, []).append(task)
                    parents.setdefault(owner, parent)
            for owner, tasks in tasks_by_owner.items():
                described = attributes | self._describe(tasks)
                if name == "dask.spill":
                    owner.add("spilled_bytes", described.get(BYTES, 0))
                    owner.note_highest("most_spilled", self._worker.data.spilled_total.memory)
                with owner.serving(parents[owner]):
                    engines.record(name, start, end, described)

    def _describe(self, tasks: list[Any]) -> dict[str, Any]:
        keys = sorted(str(task.key) for task in tasks)
        found: dict[str, Any] = {KEYS: tuple(keys[:_MOST_KEYS]), engine.WORKER: str(self._worker.name)}
        if all(task.nbytes is not None for task in tasks):
            found[BYTES] = sum(task.nbytes for task in tasks)
        return found
