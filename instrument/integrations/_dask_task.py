"""Stands in for a node of a Dask graph while it runs, so that it is measured on the thread that runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask._task_spec import GraphNode
from opentelemetry.context import Context

from instrument._capture import nvtx, seam, wrap
from instrument._capture.hot import Span
from instrument._guard import failed, guarded
from instrument._journal import engine
from instrument._kernel import process
from instrument.integrations import _dask_result

STATE = "instrument.dask.state"
DEPENDENTS = "instrument.dask.dependents"
MOST_DEPENDENTS = 128
"""One value that is broadcast may have a million."""
_HOST = process.host_name()

Ending = Callable[[dict[str, Any], Span], None]
"""Called as the task ends, with its last attributes, to add to, and its span."""


def attributes_of(key: object, dependencies: Iterable[object], dependents: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {engine.NAME: "dask", engine.TASK_ID: str(key), "host.name": _HOST}
    if names := tuple(sorted(map(str, dependencies))):
        found[engine.DEPENDENCIES] = names
    if dependents:
        found[DEPENDENTS] = tuple(dependents)
    return found


class Recorded(GraphNode):
    def __init__(
        self,
        node: Any,
        name: str,
        attributes: dict[str, Any],
        links: Sequence[str],
        parent: Context | seam.Carrier,
        ending: Ending | None = None,
    ) -> None:
        self.node, self.key, self._dependencies = node, node.key, node.dependencies
        self._name = name
        self._attributes = attributes
        self._links = links
        self._parent = parent
        self._ending = ending

    @property
    def is_coro(self) -> bool:
        return bool(self.node.is_coro)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)

    def __repr__(self) -> str:
        return repr(self.node)

    def __reduce__(self) -> tuple[Any, ...]:
        """For an executor that is a process pool."""
        parent = self._parent if isinstance(self._parent, seam.Carrier) else seam.carrier(self._parent)
        return Recorded, (self.node, self._name, self._attributes, self._links, parent)

    def __call__(self, data: Any = ()) -> Any:
        if nvtx.running_loop() and self.node.is_coro:
            return self._await(data)
        try:
            with seam.Under(self._parent), _Try(self) as attempt:
                attempt.result = self.node(data)
        except BaseException as error:
            wrap.hide_our_frames(error)
            raise
        return attempt.result

    async def _await(self, data: Any) -> Any:
        attempt = _Try(self)

        async def run() -> None:
            attempt.result = await self.node(data)

        try:
            with seam.Under(self._parent):
                await wrap.wrap(run, lambda: attempt, stepped=True)()
        except BaseException as error:
            wrap.hide_our_frames(error)
            raise
        return attempt.result


class _Try(seam.EngineTask):
    result: Any = None
    _range: Any = None

    def __init__(self, recorded: Recorded) -> None:
        super().__init__(recorded._name, recorded._attributes, recorded._links)
        self._recorded = recorded

    def __enter__(self) -> _Try:
        super().__enter__()
        if self._span is not None and self._span.sink.nvtx is not None:
            with guarded("opening an NVTX range"):
                self._range = nvtx.domain("compute").open(self._recorded._name)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # A request to be run again later is no failure.
        rescheduled = error is not None and isinstance(error, getattr(sys.modules.get("distributed"), "Reschedule", ()))
        try:
            if self._range is not None:
                nvtx.domain("compute").close(self._range)
            if (span := self._span) is not None:
                last = _dask_result.describe(self.result) if error is None else {}
                last[STATE] = "memory" if error is None else "rescheduled" if rescheduled else "error"
                if self._recorded._ending is not None:
                    self._recorded._ending(last, span)
                self._conclude(last)
        except Exception as failure:
            failed("describing a Dask task", failure)
        finally:
            super().__exit__(*((None, None, None) if rescheduled else (kind, error, traceback)))
