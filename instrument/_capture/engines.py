"""What the integrations need beyond the public API: a given parent, times and a worker's name."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from instrument._capture import spans
from instrument._capture.bind import Under, carrier
from instrument._capture.core import context
from instrument._capture.core.hot import LiveSpan, profile
from instrument._capture.session import callers
from instrument._capture.session.callers import Carrier, ExportVariables
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._capture.task import Task
from instrument._guard import guarded
from instrument._real import os

if TYPE_CHECKING:
    from instrument._control.limits import Limits

__all__ = [
    "Carrier",
    "Limits",
    "TaskWithSpan",
    "Under",
    "carrier",
    "carrier_for_workers",
    "limited",
    "limits_for",
    "name_rank",
    "name_worker",
    "record",
    "submitter",
]


def carrier_for_workers(current: Context | None = None, *, reread: bool = True) -> Carrier:
    """With the `OTEL_*` variables. Inside a task those are its client's, and not the worker's own.

    Going through the environment costs more than the rest of a submission. Without `reread` it is done once a run.
    """
    found, caller = carrier(current), callers.of_this_code()
    if caller is not None and caller.variables is not None:
        return found._replace(variables=caller.variables)
    if reread:
        _own_variables.cache_clear()
    return found._replace(variables=_own_variables(found.folder))


@functools.lru_cache(maxsize=1)
def _own_variables(folder: str | None) -> ExportVariables:
    return ExportVariables({name: value for name, value in os.environ.items() if name.startswith("OTEL_")})


class TaskWithSpan(Task):
    @property
    def span(self) -> LiveSpan | None:
        """While the task is open and recorded."""
        span: LiveSpan | None = self._span
        return span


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
