"""One try of a Dask task, on the thread that runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.context import Context

from instrument._capture.core import context, nvtx
from instrument._capture.core.hot import put
from instrument._capture.task import Task
from instrument._guard import failed, guarded
from instrument.integrations.dask._result import describe

STATE = "instrument.dask.state"
_get_context = context.get

OnEnd = Callable[[dict[str, Any], str], None]
"""Called as the task ends, with its last attributes, to add to, and the link to its span."""


class DaskTry(Task):
    def __init__(self, name: str, attributes: dict[str, Any], links: Sequence[str], ending: OnEnd | None) -> None:
        self._prepare(name, attributes, None, None, None)
        self._links = links
        self._ending = ending
        self._range: Any = None
        self.result: Any = None

    def run(self, node: Any, data: Any, parent: Context) -> Any:
        """With `Under` spelled out, which saves three Python calls."""
        outer, self._may_await = _get_context(), False
        try:
            put(parent)
            with self:
                self.result = node(data)
        finally:
            put(outer)
        return self.result

    def __enter__(self) -> DaskTry:
        Task.__enter__(self)
        if self._span is not None and not self._span.recorder.plain:
            self._open_range(self._span.label)
        return self

    def _open_range(self, name: str) -> None:
        if self._span.recorder.nvtx is not None:
            with guarded("opening an NVTX range"):
                self._range = nvtx.domain("compute").open(name)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # A request to be run again later is no failure.
        rescheduled = error is not None and isinstance(error, getattr(sys.modules.get("distributed"), "Reschedule", ()))
        try:
            if self._range is not None:
                nvtx.domain("compute").close(self._range)
            if (span := self._span) is not None:
                last = describe(self.result) if error is None else {}
                last[STATE] = "memory" if error is None else "rescheduled" if rescheduled else "error"
                if self._ending is not None:
                    self._ending(last, span._link())
                self._conclude(last)
        except Exception as failure:
            failed("describing a Dask task", failure)
        finally:
            if rescheduled:
                kind = error = traceback = None
            Task.__exit__(self, kind, error, traceback)
