"""What a Dask worker keeps for one client whose tasks it records. A cluster may have many clients at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from instrument._capture import engines
from instrument._capture.core import propagation
from instrument._capture.monitor import ResourceMonitor
from instrument._capture.session import callers
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument.integrations.dask import _client
from instrument.integrations.dask._scheduler import OWNER, SUBMITTER

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

_HOST_INTERVAL = 1.0
_NANNY_KILLS_AT = 0.95
# A monitor waits for a reading as it starts and stops, which the worker's event loop must not.
_aside = ThreadPoolExecutor(1, "instrument")


class Owner:
    """Without a `caller`, its tasks go into this process's own run."""

    def __init__(
        self,
        worker: Any,
        name: str,
        caller: engines.Carrier | None = None,
        limits: engines.Limits | None = None,
        *,
        in_client: bool = False,
    ) -> None:
        self.name = name
        self.caller = caller
        self.limits = limits
        self.in_client = in_client
        """The worker has no process of its own: it runs in that of this client."""
        self.recorder: Recorder | None = None
        self._worker = worker
        self._monitor: ResourceMonitor | None = None
        self._joined = False
        self._context = functools.lru_cache(maxsize=256)(self._make_context)

    def context_of(self, task: Any) -> Context:
        """With the span that submitted the task."""
        annotations = task.annotations if task is not None else None
        return self._context(annotations.get(SUBMITTER, "") if annotations else "")

    def _make_context(self, submitter: str) -> Context:
        parent = propagation.extract(_client.unpack(submitter))
        return Context({**parent, OWNER: self.name, callers.CALLER_KEY: self.caller})

    @contextlib.contextmanager
    def serving(self, task: Any = None) -> Iterator[None]:
        """What the block records goes into this client's run, under the span that submitted `task`."""
        callers.begin_call(self.caller)
        try:
            with engines.Under(self.context_of(task)):
                yield
        finally:
            callers.end_call(self.caller)

    @property
    def has_joined(self) -> bool:
        """A process stays in only a few runs at a time, so it may have to join this one again."""
        return self._joined and (self.recorder is None or self.recorder in session.recorders)

    def join(self) -> Future[None]:
        """Start recording in this client's run. The future is done when the host's monitor has its first reading."""
        self._joined = True
        with self.serving():
            self.recorder = current_recorder()
        if self.recorder is not None and not self.in_client:
            self._describe_worker(self.recorder)
        return _aside.submit(self._start_monitor)

    def _describe_worker(self, recorder: Recorder) -> None:
        # Its nanny ends it with the same signal whether it is closed or over its memory limit.
        recorder.learn(worker=str(self._worker.name), lifetime="announced", stopping=False)
        if limit := int(self._worker.memory_manager.memory_limit or 0):
            facts = recorder.facts
            of_cgroup = facts.get("cgroup_memory_limit" if "worker_memory_limit" in facts else "memory_limit")
            tightest = min(limit, of_cgroup or limit)
            recorder.learn(memory_limit=tightest, worker_memory_limit=limit, cgroup_memory_limit=of_cgroup)
            manager = self._worker.memory_manager
            # Each of them is False where the user has turned it off.
            shares = manager.memory_target_fraction, manager.memory_spill_fraction, manager.memory_pause_fraction
            recorder.learn(spill_share=min(filter(None, shares), default=_NANNY_KILLS_AT))

    def _start_monitor(self) -> None:
        self._stop_monitor()
        if self.recorder is not None and self.recorder.settings.sampler != "off":
            self._monitor = ResourceMonitor(max(_HOST_INTERVAL, self.recorder.settings.interval))
            with self.serving():
                self._monitor.start()

    def _stop_monitor(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()

    def add(self, fact: str, count: int) -> None:
        """Add to a running total. It is a fact of the process, so it outlives the size cap and a kill."""
        if self.recorder is not None and self.has_joined:
            self.recorder.learn(**{fact: self.recorder.facts.get(fact, 0) + count})

    def note_highest(self, fact: str, value: int) -> None:
        if self.recorder is not None and self.has_joined and value > self.recorder.facts.get(fact, 0):
            self.recorder.learn(**{fact: value})

    def finish(self, *, leave_run: bool) -> None:
        # At exit no thread can be had, and the monitor ends with the process.
        with contextlib.suppress(RuntimeError):
            _aside.submit(self._finish, leave_run)

    def _finish(self, leave_run: bool) -> None:
        with guarded("leaving a Dask client's run"):
            self._stop_monitor()
            if self.caller is None or self.in_client:
                return
            if leave_run:
                callers.forget(self.caller)
            # asyncio keeps a copy of a task's context with each callback that the task left behind.
            if self.caller.variables is not None:
                self.caller.variables.clear()
