"""The part in a Dask client: says with every graph whose it is, and which span submitted it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from instrument._capture import engines
from instrument._capture.core import context, propagation
from instrument._guard import guarded
from instrument.integrations.dask._scheduler import OWNER, SUBMITTER


def follow(client: Any, find_owner: Callable[[], str | None]) -> None:
    """Dask has no hook for a submission. Every one passes through this method, on the thread that submits.

    What a recorded task submits has that task's owner. For anything else `find_owner` is asked.
    """
    if not is_followed(client):
        client._send_to_scheduler = _Sender(client)
    client._send_to_scheduler.find_owner = find_owner


def is_followed(client: Any) -> bool:
    return isinstance(client._send_to_scheduler, _Sender)


class _Sender:
    find_owner: Callable[[], str | None]

    def __init__(self, client: Any) -> None:
        send = client._send_to_scheduler
        # Weakly, because a client closes when its last reference goes.
        self._send: Any = weakref.WeakMethod(send) if getattr(send, "__self__", None) is client else lambda: send
        self._last_packed: tuple[object, str] = None, ""

    def __call__(self, message: dict[str, Any]) -> Any:
        if message.get("op") == "update-graph":
            with guarded("passing the current span to Dask"):
                # Added after the keys are made and the graph is optimized, so it can change neither.
                message["annotations"].data.update(self._annotations())
        return self._send()(message)

    def _annotations(self) -> dict[str, Any]:
        owner = context.get().get(OWNER) or self.find_owner()
        if owner is None:
            return {}
        parent = engines.submitter("dask")
        if parent is None:
            return {OWNER: owner}
        if OWNER in parent:  # Not remembered, since a task's context holds its client's tokens.
            return {OWNER: owner, SUBMITTER: pack(propagation.inject(parent))}
        last = self._last_packed
        if last[0] is not parent:
            self._last_packed = last = parent, pack(propagation.inject(parent))
        return {OWNER: owner, SUBMITTER: last[1]}


def pack(headers: dict[str, str]) -> str:
    return "\n".join(headers.get(name, "") for name in propagation.CARRIED).rstrip()


def unpack(text: str) -> dict[str, str]:
    return dict(zip(propagation.CARRIED, text.split("\n"), strict=False))
