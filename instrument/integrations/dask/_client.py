"""Makes a Dask client send, with every graph, the span that submitted it."""

from __future__ import annotations

import weakref
from typing import Any

from instrument._capture import engines
from instrument._capture.core import propagation
from instrument._guard import guarded
from instrument.integrations.dask._scheduler import SUBMITTER


def follow(client: Any) -> None:
    """Dask has no hook for a submission. Every one passes through this method, on the thread that submits."""
    if not isinstance(client._send_to_scheduler, _Sender):
        client._send_to_scheduler = _Sender(client)


class _Sender:
    def __init__(self, client: Any) -> None:
        send = client._send_to_scheduler
        # Weakly, because a client closes when its last reference goes.
        self._send: Any = weakref.WeakMethod(send) if getattr(send, "__self__", None) is client else lambda: send
        self._last: tuple[object, str] = None, ""

    def __call__(self, message: dict[str, Any]) -> Any:
        if message.get("op") == "update-graph":
            with guarded("passing the current span to Dask"):
                # Added after the keys are made and the graph is optimized, so it can change neither.
                if (parent := engines.submitter("dask")) is not None:
                    if (last := self._last)[0] is not parent:
                        self._last = last = parent, pack(propagation.inject(parent))
                    message["annotations"].data[SUBMITTER] = last[1]
        return self._send()(message)


def pack(headers: dict[str, str]) -> str:
    return "\n".join(headers.get(name, "") for name in propagation.CARRIED).rstrip()


def unpack(text: str) -> dict[str, str]:
    return dict(zip(propagation.CARRIED, text.split("\n"), strict=False))
