"""Recorded spans as an OTLP request, filled directly: the SDK's objects and encoder cost twenty times as much.

A test holds the result equal to the official encoder's.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from instrument._export.shape import SCOPE, Limits, shape
from instrument._journal import format
from instrument._journal.attributes import Value
from instrument._journal.model import NO_NOTES, Span

_INTERNAL = 1
_PARENT_IS_LOCAL, _PARENT_IS_REMOTE = 0x100, 0x300
_LATEST = (1 << 64) - 1
_FIELDS = {
    str: "string_value",
    bool: "bool_value",
    int: "int_value",
    float: "double_value",
    bytes: "bytes_value",
}
_trace_id = struct.Struct(">QQ").pack
_span_id = struct.Struct(">Q").pack


def fill_attributes(target: Any, attributes: Mapping[str, Value]) -> None:
    for key, value in attributes.items():
        slot = target.add(key=key).value
        if isinstance(value, tuple):
            slot.array_value.SetInParent()
            for item in value:
                setattr(slot.array_value.values.add(), _FIELDS[type(item)], item)
        else:
            setattr(slot, _FIELDS[type(value)], value)


def _time(nanoseconds: int) -> int:
    return nanoseconds if 0 <= nanoseconds <= _LATEST else 0


def encode(resource: Mapping[str, Value], spans: Sequence[Span], limits: Limits) -> bytes:
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    fill_attributes(group.resource.attributes, resource)
    scopes: dict[str, Any] = {}
    for span in spans:
        shaped = shape(span, limits) if span._encoded or span._notes is not NO_NOTES else None
        scope, parent = (SCOPE, span._parent) if shaped is None else (shaped.scope, shaped.parent_id)
        if scope not in scopes:
            scopes[scope] = group.scope_spans.add(scope={"name": scope}).spans.add
        out = scopes[scope](
            trace_id=_trace_id(span._high, span._low),
            span_id=_span_id(span.span_id),
            parent_span_id=_span_id(parent) if parent else None,
            name=span.name,
            kind=_INTERNAL,
            start_time_unix_nano=_time(span.start_time),
            end_time_unix_nano=_time(span.end_time),
            flags=_PARENT_IS_REMOTE if span._flags & format.REMOTE_PARENT else _PARENT_IS_LOCAL,
        )
        out.status.SetInParent()
        if shaped is None:
            continue
        out.trace_state = shaped.trace_state
        out.dropped_attributes_count, out.dropped_events_count, out.dropped_links_count = shaped[-3:]
        if span._notes.status in (1, 2):
            out.status.code, out.status.message = span._notes.status, span._notes.description
        fill_attributes(out.attributes, shaped.attributes)
        for event in shaped.events:
            fill_attributes(
                out.events.add(name=event.name, time_unix_nano=_time(event.time)).attributes, event.attributes
            )
        for link in shaped.links:
            ids = {"trace_id": link.trace_id.to_bytes(16, "big"), "span_id": _span_id(link.span_id)}
            fill_attributes(out.links.add(**ids, flags=_PARENT_IS_LOCAL).attributes, link.attributes)
    return request.SerializeToString()
