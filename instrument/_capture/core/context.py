"""The current OpenTelemetry context, reached by the shortest way that is known to work."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context

from instrument._journal import format

SPAN_KEY: str = next(iter(trace.set_span_in_context(trace.INVALID_SPAN, Context())))
TASK_KEY = "instrument-task"
# With a provider, other libraries' spans come between ours. This finds the nearest of ours above them.
OWN_SPAN_KEY = "instrument-span"
# Tells our processor that the provider's span is the twin of one that is recorded already.
TWIN_KEY = "instrument-twin"
# The span that `bind` was called in. It stays the parent even in a fork that outlives it.
BOUND_KEY = "instrument-bound"


class RemoteParent(trace.NonRecordingSpan):
    """A span of another process, with no trace state, in the form that the hot path needs."""

    def __init__(self, of: trace.SpanContext) -> None:
        super().__init__(of)
        flags = format.REMOTE_PARENT | format.from_trace_flags(of.trace_flags)
        self.ids = *divmod(of.trace_id, 1 << 64), of.span_id, flags


def _context_variable() -> contextvars.ContextVar[Context] | None:
    """The API's private variable, if setting it is seen to do what `attach` does."""
    variable = getattr(getattr(context, "_RUNTIME_CONTEXT", None), "_current_context", None)
    if not isinstance(variable, contextvars.ContextVar):
        return None
    probe = Context()

    def works() -> bool:
        variable.set(probe)
        return context.get_current() is probe

    return variable if contextvars.Context().run(works) else None


VARIABLE = _context_variable()
get: Callable[[], Context] = context.get_current if VARIABLE is None else VARIABLE.get


def _swap(new: Context) -> Context:
    old = context.get_current()
    context.attach(new)
    return old


set_bare: Callable[[Context], Any] = _swap if VARIABLE is None else VARIABLE.set
reset: Callable[[Any], Any] = context.attach if VARIABLE is None else VARIABLE.reset
"""Takes what `set_bare` returned. It raises ValueError in another thread or task than that was called in."""


# `PROVIDER_SLOT.get(PROVIDER_NAME, True)` is None while the program has set no provider.
PROVIDER_SLOT: dict[str, Any] = vars(trace)
PROVIDER_NAME = "_TRACER_PROVIDER"
own_provider: trace.TracerProvider | None = None
"""Ours, once the program has asked for it."""


def provider() -> trace.TracerProvider | None:
    """The program's own provider, if it has set one that makes spans."""
    found = PROVIDER_SLOT.get(PROVIDER_NAME) or trace.get_tracer_provider()
    if found is own_provider:
        return None
    # Not `isinstance`, which is slow for abstract classes.
    kinds = type(found).__mro__
    return None if trace.ProxyTracerProvider in kinds or trace.NoOpTracerProvider in kinds else found
