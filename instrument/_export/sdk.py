"""Recorded spans as the SDK's objects, for the `console` exporter and for those of third parties."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

from instrument._export.shape import Limits, shape
from instrument._journal import format
from instrument._journal.attributes import Value
from instrument._journal.model import Span

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def readable(resource: Mapping[str, Value], spans: Sequence[Span], limits: Limits) -> list[ReadableSpan]:
    source = Resource(resource)
    found = []
    for span in spans:
        shaped, notes = shape(span, limits), span._notes
        state = TraceState.from_header([shaped.trace_state]) if shaped.trace_state else None
        remote = bool(span._flags & format.REMOTE_PARENT)
        code = StatusCode[span.status.upper()]
        found.append(
            ReadableSpan(
                span.name,
                SpanContext(span.trace_id, span.span_id, False, _SAMPLED, state),
                SpanContext(span.trace_id, shaped.parent_id, remote, _SAMPLED) if shaped.parent_id else None,
                source,
                shaped.attributes,
                [Event(event.name, event.attributes, event.time) for event in shaped.events],
                [Link(SpanContext(link.trace_id, link.span_id, False), link.attributes) for link in shaped.links],
                status=Status(code, notes.description or None if code is StatusCode.ERROR else None),
                start_time=span.start_time,
                end_time=span.end_time,
                instrumentation_scope=InstrumentationScope(shaped.scope),
            )
        )
    return found
