"""Records the spans of the program's own SDK provider, which goes on sending them itself."""

from __future__ import annotations

import weakref
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from instrument._capture import spans
from instrument._capture.core import context, values
from instrument._capture.core.hot import LiveSpan, profile, random_id
from instrument._capture.provider import MANY_OPEN, encode_scope, end_abandoned
from instrument._capture.readable import SCOPE
from instrument._capture.session.current import current_recorder
from instrument._guard import guarded
from instrument._journal import attributes as codec
from instrument._journal import format
from instrument._secrets import mask

_MOST_SCOPES = 256
_CAPTURED = ("exception.message", "exception.stacktrace")


class Processor(SpanProcessor):
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._provider = provider
        self._scopes: dict[int, tuple[object, bytes]] = {}
        """By the `id` of the SDK's scope, which is held so that the number stays its own."""
        self._open = spans.processed = {}
        self._sweep_above = MANY_OPEN

    def on_start(self, span: Any, parent_context: Context | None = None) -> None:
        outer = context.get() if parent_context is None else parent_context
        if context.TWIN_KEY not in outer:
            with guarded("recording a span of the program's TracerProvider"):
                self._begin(span, outer)

    def _begin(self, source: Any, outer: Context) -> None:
        if (recorder := current_recorder()) is None:
            return
        if len(self._open) > self._sweep_above:
            self._end_abandoned()
        recorder.tracer(self._provider, SCOPE)  # Records the resource, for a span that is killed.
        own, parent = source.context, source.parent
        span: LiveSpan = profile(values.name(source.name))
        # The SDK draws from `random`, so after `random.seed()` it can repeat the id of an open span.
        span.id = random_id() if own.span_id in recorder.delegated else own.span_id
        span.high, span.low = divmod(own.trace_id, 1 << 64)
        remote = parent is not None and parent.is_remote
        span.flags = format.DELEGATED | format.from_trace_flags(own.trace_flags) | format.REMOTE_PARENT * remote

        lineage: dict[str, codec.Value] = {"trace_state": own.trace_state.to_header()} if own.trace_state else {}
        above: Any = outer.get(context.SPAN_KEY)
        if parent is not None and type(above) is not LiveSpan and id(parent) in self._open:
            above = self._open[id(parent)].span
        parent_id = above.id if type(above) is LiveSpan else 0 if parent is None else parent.span_id
        if parent is None and recorder.root_parent:
            # In the report it belongs under the span that started the program. For the backend it is a root.
            lineage["parent"], parent_id = "0", recorder.root_parent

        span.data = values.clean(values.as_in_opentelemetry(source.attributes))
        span._open(recorder, recorder.monotonic(source.start_time), parent_id, span.label, codec.encode(span.data))
        recorder.delegated.add(span.id)
        self._open[id(own)] = spans.Processed(own, span, weakref.ref(source))
        span.record += span._note(format.ORIGIN, "", self._scope(source.instrumentation_scope), source.kind.value)
        if lineage:
            span.record += span._note(format.LINEAGE, "", codec.encode(lineage))

    def _end_abandoned(self) -> None:
        """The SDK frees a span that a library drops without ending it, and tells no processor."""
        for key, entry in self._open.copy().items():
            if entry.source() is None and self._open.pop(key, None) is not None:
                entry.span.recorder.delegated.discard(entry.span.id)
                end_abandoned(entry.span)
        self._sweep_above = max(MANY_OPEN, 2 * len(self._open))

    def _scope(self, scope: Any) -> bytes:
        known = self._scopes.get(id(scope))
        if known is None:
            if len(self._scopes) >= _MOST_SCOPES:
                self._scopes.clear()  # Older SDKs make a new one for each `get_tracer`.
            known = scope, encode_scope(scope.name, scope.version, scope.schema_url, scope.attributes)
            self._scopes[id(scope)] = known
        return known[1]

    def on_end(self, span: ReadableSpan) -> None:
        if (found := self._open.pop(id(span.context), None)) is not None:
            with guarded("recording a span of the program's TracerProvider"):
                _end(found.span, span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Each span is in the journal already. Before SDK 1.42 the inherited `None` would skip later processors."""
        return True


def _end(span: LiveSpan, source: ReadableSpan) -> None:
    try:
        known, final = span.data, values.as_in_opentelemetry(source.attributes)
        span.set_attributes({key: value for key, value in final.items() if known.get(key) != value})
        for event in source.events:
            span.add_event(event.name, _masked(event.attributes), event.timestamp)
        for link in source.links:
            span.add_link(link.context, values.as_in_opentelemetry(link.attributes))
        if source.name != span.label:
            span.update_name(source.name)
        span.set_status(source.status)
    finally:
        span.recorder.delegated.discard(span.id)
        span.end(source.end_time)


def _masked(attributes: Any) -> dict[str, Any]:
    """An event's attributes, without the secrets in the text that the SDK took from an exception."""
    items = values.as_in_opentelemetry(attributes).items()
    return {key: mask(value) if key in _CAPTURED and isinstance(value, str) else value for key, value in items}
