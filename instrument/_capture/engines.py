"""What the integrations need beyond the public API: a given parent, times and a worker's name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import spans
from instrument._capture.bind import Carrier, Under, carrier
from instrument._capture.core import context
from instrument._capture.core.hot import LiveSpan, profile
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._capture.task import Task
from instrument._guard import guarded
from instrument._real import os

if TYPE_CHECKING:
    from instrument._control.limits import Limits

__all__ = [
    "Carrier",
    "ExportVariables",
    "Limits",
    "TaskWithSpan",
    "Under",
    "carrier",
    "limited",
    "limits_for",
    "name_rank",
    "name_worker",
    "record",
    "submitter",
    "under",
]


class ExportVariables:
    """This process's standard `OTEL_*` variables, to be pickled for workers. They may hold tokens: never store one."""

    def __init__(self) -> None:
        self._values = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}

    def __repr__(self) -> str:
        return f"<ExportVariables {', '.join(sorted(self._values))}>"

    def adopt(self) -> None:
        """Set those that this process lacks. Call it before the first span: the exporter inherits them."""
        if self._values == session.offered_variables:
            return
        # A worker outlives its clients, and one client's spans must not go to another's backend.
        for name, value in session.taken_variables.items():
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
        session.offered_variables, session.taken_variables = self._values, taken


class TaskWithSpan(Task):
    @property
    def span(self) -> LiveSpan | None:
        """While the task is open and recorded."""
        span: LiveSpan | None = self._span
        return span


@contextlib.contextmanager
def under(parent: Carrier | None) -> Iterator[None]:
    """Join the carrier's run, with its span as the current one."""
    with contextlib.nullcontext() if parent is None else Under(parent):
        yield


def submitter(engine: str) -> Context | None:
    """The context for tasks that are submitted now, or None while recording is off.

    Outside any span they go under one empty span named after the engine, so that they still form one trace.
    """
    if (recorder := current_recorder()) is None:
        return None
    if context.SPAN_KEY in (current := context.get()):
        return current
    if context.SPAN_KEY in recorder.inherited:
        return Context({**recorder.inherited, **current}) if current else recorder.inherited
    with session.engine_roots_lock:
        if (key := (engine, recorder.folder)) not in session.engine_roots:
            with profile(engine) as span:
                session.engine_roots[key] = Context({context.SPAN_KEY: span})
    return Context({**current, **session.engine_roots[key]}) if current else session.engine_roots[key]


def record(name: str, start: int, end: int, attributes: Mapping[str, Any] | None = None) -> None:
    """Record a span that is already over, under the current one. Times are nanoseconds since the epoch."""
    with guarded("recording a span"):
        if (recorder := current_recorder()) is not None:
            span = profile(name, attributes)
            spans.details_of(span).start_time = start
            spans.begin(span, recorder, context.get())
            spans.end(span, end)


def limits_for(engine: str, max_memory: object, max_time: object) -> Limits | None:
    """Workers take this process's settings, so say here if those rule a limit out. A worker's log is seldom read."""
    if max_memory is None and max_time is None:
        return None
    from instrument._capture.limits import enforcement
    from instrument._control.limits import parse

    if (limits := parse(max_memory, max_time)) and (reason := enforcement.obstacle()):
        enforcement.warn_unenforced(limits, f"{engine}'s tasks", reason)
    return limits


def limited(function: Any, limits: Limits | None, name: str) -> Any:
    """`function`, with each call held to `limits`. Call the result inside the task's span."""
    if limits is None:
        return function
    from instrument._capture.limits import task

    return task.limited(function, limits, name)


def name_worker(name: str) -> None:
    """Say which of the engine's workers this process is."""
    with guarded("recording a worker's name"):
        if (recorder := current_recorder()) is not None and recorder.facts.get("worker") != name:
            recorder.learn(worker=name)


def name_rank(rank: int) -> None:
    """For a framework that starts its own ranks, and sets no variable that names them."""
    with guarded("recording a rank"):
        if (recorder := current_recorder()) is not None and recorder.facts.get("rank") != rank:
            recorder.learn(rank=rank)
