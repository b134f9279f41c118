"""Recorded spans as the SDK's objects, for the `console` exporter and for those of third parties."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util import BoundedList
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from instrument._export.spans.shape import Limits, shape
from instrument._journal import format, origin
from instrument._journal.attributes import Value
from instrument._journal.model import Span, flags_of, notes_of


def readable(resource: Mapping[str, Value], spans: Sequence[Span], limits: Limits) -> list[ReadableSpan]:
    source = Resource(resource)
    found = []
    for span in spans:
        shaped, notes = shape(span, limits), notes_of(span)
        state, scope = _state(shaped.trace_state), origin.decode(shaped.scope)
        remote = bool(flags_of(span) & format.REMOTE_PARENT)
        flags = TraceFlags(TraceFlags.SAMPLED | format.to_trace_flags(flags_of(span)))
        code = StatusCode[span.status.upper()]
        events = [Event(e.name, _attributes(e.attributes, dropped), e.time) for e, dropped in shaped.events]
        links = [
            Link(_target(link[:2], notes.link_flags.get(link[:2], 0), linked), _attributes(link.attributes, dropped))
            for link, dropped, linked in shaped.links
        ]
        found.append(
            ReadableSpan(
                span.name,
                SpanContext(span.trace_id, span.span_id, False, flags, state),
                SpanContext(span.trace_id, shaped.parent_id, remote, flags) if shaped.parent_id else None,
                source,
                _attributes(shaped.attributes, shaped.dropped_attributes),
                _items(events, shaped.dropped_events),
                _items(links, shaped.dropped_links),
                kind=SpanKind(shaped.kind),
                status=Status(code, notes.description or None if code is StatusCode.ERROR else None),
                start_time=span.start_time,
                end_time=span.end_time,
                instrumentation_scope=InstrumentationScope(*scope),
            )
        )
    return found


def _state(header: str) -> TraceState | None:
    return TraceState.from_header([header]) if header else None


def _target(ids: tuple[int, int], flags: int, state: str) -> SpanContext:
    remote = bool(flags & format.LINK_REMOTE)
    return SpanContext(*ids, remote, TraceFlags(flags & format.LINK_TRACE_FLAGS), _state(state))


def _attributes(kept: Mapping[str, Value], dropped: int) -> Any:
    """Exporters get the count of what was dropped from the SDK's bounded containers."""
    if not dropped:
        return kept
    bounded = BoundedAttributes(attributes=kept)
    bounded.dropped = dropped
    return bounded


def _items(kept: list[Any], dropped: int) -> Any:
    if not dropped:
        return kept
    bounded = BoundedList.from_seq(None, kept)
    bounded.dropped = dropped
    return bounded


def as_json(spans: Sequence[Any]) -> str:
    """What the SDK's console exporter prints. It would fail on an attribute that is bytes."""
    for span in spans:
        for holder in (span, *span.events, *span.links):
            holder._attributes = {k: repr(v) if _has_bytes(v) else v for k, v in (holder.attributes or {}).items()}
    return "".join(f"{span.to_json()}\n" for span in spans)


def _has_bytes(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, tuple) and any(isinstance(item, bytes) for item in value))
