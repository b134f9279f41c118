"""Stands in for a node of a Dask graph while it runs, so that it is measured on the thread that runs it."""

from __future__ import annotations

from asyncio import _get_running_loop
from collections.abc import Iterable, Sequence
from typing import Any

from dask._task_spec import GraphNode
from opentelemetry.context import Context

from instrument._capture import decorators, engines
from instrument._capture.core import context
from instrument._journal import engine
from instrument._kernel import process
from instrument.integrations.dask._try import DaskTry, OnEnd

DEPENDENTS = "instrument.dask.dependents"
MOST_DEPENDENTS = 128
"""One value that is broadcast may have a million."""
_HOST = process.host_name()


def attributes_of(key: object, dependencies: Iterable[object], dependents: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {engine.NAME: "dask", engine.TASK_ID: str(key), "host.name": _HOST}
    if names := tuple(sorted(map(str, dependencies))):
        found[engine.DEPENDENCIES] = names
    if dependents:
        found[DEPENDENTS] = tuple(dependents)
    return found


class RecordedNode(GraphNode):
    def __init__(
        self,
        node: Any,
        name: str,
        attributes: dict[str, Any],
        links: Sequence[str],
        parent: Context | engines.Carrier,
        ending: OnEnd | None = None,
        limits: engines.Limits | None = None,
    ) -> None:
        self.node, self.key, self._dependencies = node, node.key, node.dependencies
        self._name = name
        self._attributes = attributes
        self._links = links
        self._parent = parent
        self._ending = ending
        self._limits = limits

    @property
    def is_coro(self) -> bool:
        return bool(self.node.is_coro)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)

    def __repr__(self) -> str:
        return repr(self.node)

    def __reduce__(self) -> tuple[Any, ...]:
        """For an executor that is a process pool."""
        parent = self._parent
        if not isinstance(parent, engines.Carrier):
            with engines.Under(parent):
                parent = engines.carrier_for_workers()
        return RecordedNode, (self.node, self._name, self._attributes, self._links, parent, None, self._limits)

    def __call__(self, data: Any = ()) -> Any:
        attempt = DaskTry(self._name, self._attributes, self._links, self._ending)
        if _get_running_loop() is not None and self.node.is_coro:
            return self._await(attempt, data)
        try:
            node = self.node if self._limits is None else engines.limited(self.node.__call__, self._limits, self._name)
            if not isinstance(self._parent, engines.Carrier):
                return attempt.run(node, data, self._parent)
            with engines.Under(self._parent):
                return attempt.run(node, data, context.get())
        except BaseException as error:
            decorators.hide_our_frames(error)
            raise

    async def _await(self, attempt: DaskTry, data: Any) -> Any:
        async def run() -> None:
            attempt.result = await self.node(data)

        try:
            with engines.Under(self._parent):
                await decorators.wrap(engines.limited(run, self._limits, self._name), lambda: attempt, stepped=True)()
        except BaseException as error:
            decorators.hide_our_frames(error)
            raise
        return attempt.result
