"""What the integrations need beyond the public API: a given parent, times and a worker's name."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import spans
from instrument._capture.bind import Carrier, Under, carrier
from instrument._capture.core import context
from instrument._capture.core.hot import Span, profile
from instrument._capture.session import current as recorder
from instrument._capture.task import Task
from instrument._guard import guarded

__all__ = [
    "Carrier",
    "EngineTask",
    "ExportVariables",
    "Under",
    "carrier",
    "name_worker",
    "record",
    "submitter",
    "under",
]


class ExportVariables:
    """This process's standard `OTEL_*` variables, to be pickled for workers. They may hold tokens: never store one."""

    _offered: ClassVar[dict[str, str]] = {}
    _taken: ClassVar[dict[str, str]] = {}

    def __init__(self) -> None:
        self._values = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}

    def __repr__(self) -> str:
        return f"<ExportVariables {', '.join(sorted(self._values))}>"

    def adopt(self) -> None:
        """Set those that this process lacks. Call it before the first span: the exporter inherits them."""
        if self._values == ExportVariables._offered:
            return
        # A worker outlives its clients, and one client's spans must not go to another's backend.
        for name, value in ExportVariables._taken.items():
            if os.environ.get(name) == value:
                del os.environ[name]
        # A worker with a destination of its own must not send it the tokens that are meant for another.
        own_destination = _settings.exporting()
        taken = {
            name: value
            for name, value in self._values.items()
            if not _settings.variable(name) and not (own_destination and "_EXPORTER" in name)
        }
        os.environ.update(taken)
        ExportVariables._offered, ExportVariables._taken = self._values, taken


class EngineTask(Task):
    @property
    def span(self) -> Span | None:
        """While the task is open and recorded."""
        span: Span | None = self._span
        return span


@contextlib.contextmanager
def under(parent: Carrier | None) -> Iterator[None]:
    """Join the carrier's run, with its span as the current one."""
    with contextlib.nullcontext() if parent is None else Under(parent):
        yield


_anchors: dict[tuple[str, str], Context] = {}
_anchors_lock = threading.Lock()


def submitter(engine: str) -> Context | None:
    """The context for tasks that are submitted now, or None while recording is off.

    Outside any span they go under one empty span named after the engine, so that they still form one trace.
    """
    if (sink := recorder.current()) is None:
        return None
    if context.SPAN_KEY in (current := context.get()):
        return current
    if context.SPAN_KEY in sink.inherited:
        return Context({**sink.inherited, **current}) if current else sink.inherited
    with _anchors_lock:
        if (key := (engine, sink.place.folder)) not in _anchors:
            with profile(engine) as span:
                _anchors[key] = Context({context.SPAN_KEY: span})
    return Context({**current, **_anchors[key]}) if current else _anchors[key]


def record(name: str, start: int, end: int, attributes: Mapping[str, Any] | None = None) -> None:
    """Record a span that is already over, under the current one. Times are nanoseconds since the epoch."""
    with guarded("recording a span"):
        if (sink := recorder.current()) is not None:
            span = profile(name, attributes)
            spans.details_of(span).start_time = start
            spans.leave(spans.enter(span, sink, context.get()), None, end)


def name_worker(name: str) -> None:
    """Say which of the engine's workers this process is."""
    with guarded("recording a worker's name"):
        if (sink := recorder.current()) is not None and sink.facts.get("worker") != name:
            sink.learn(worker=name)
