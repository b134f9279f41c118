"""Recorded spans as an OTLP request, written straight in protobuf's wire format.

The SDK's objects and its encoder cost over twenty times as much, and filling protobuf's own messages four times.
A test holds the result equal to the official encoder's. The field numbers are those of `trace.proto` and
`common.proto`, which are stable.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from instrument._export.shape import SCOPE, Limits, Shape, shape
from instrument._journal import format
from instrument._journal.attributes import Value
from instrument._journal.model import NO_NOTES, Span

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LATEST = (1 << 64) - 1


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


_SMALL = [_varint(number) for number in range(2048)]


def _key(field: int, kind: int) -> bytes:
    return _SMALL[field << 3 | kind]


def _sized(field: int, data: bytes) -> bytes:
    size = len(data)
    return _SMALL[field << 3 | _SIZED] + (_SMALL[size] if size < 2048 else _varint(size)) + data


def _count(field: int, number: int) -> bytes:
    return _key(field, _VARINT) + _varint(number) if number else b""


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return _sized(1, value.encode())
    if isinstance(value, bool):
        return _key(2, _VARINT) + _SMALL[value]
    if isinstance(value, int):
        return _key(3, _VARINT) + _varint(value & _LATEST)
    if isinstance(value, float):
        return _key(4, _FIXED64) + struct.pack("<d", value)
    if isinstance(value, bytes):
        return _sized(7, value)
    return _sized(5, b"".join([_sized(1, _value(item)) for item in value]))


def _attributes(field: int, attributes: Mapping[str, Value]) -> bytes:
    return b"".join([_sized(field, _sized(1, k.encode()) + _sized(2, _value(v))) for k, v in attributes.items()])


# Ids are big-endian strings of bytes, each after its key and length. Times and flags are little-endian.
_TRACE_ID, _SPAN_ID, _PARENT_ID = (_key(field, _SIZED) + _SMALL[size] for field, size in ((1, 16), (2, 8), (4, 8)))
_root_ids = struct.Struct(">2sQQ2sQ").pack
_child_ids = struct.Struct(">2sQQ2sQ2sQ").pack
_START, _END = _key(7, _FIXED64), _key(8, _FIXED64)
_times = struct.Struct("<cQcQ").pack
_LOCAL, _REMOTE = struct.pack("<I", 0x100), struct.pack("<I", 0x300)
_INTERNAL = _count(6, 1)
_SPANS = _key(2, _SIZED)


def _time(nanoseconds: int) -> int:
    return nanoseconds if 0 <= nanoseconds <= _LATEST else 0


def _description(span: Span, shaped: Shape | None) -> bytes:
    """All of a span but its ids and times."""
    notes = span._notes
    status = _sized(2, notes.description.encode()) + _count(3, notes.status) if notes.status in (1, 2) else b""
    flags = _key(16, _FIXED32) + (_REMOTE if span._flags & format.REMOTE_PARENT else _LOCAL)
    parts = [_sized(5, span.name.encode()), _INTERNAL, _sized(15, status), flags]
    if shaped is not None:
        parts += [_attributes(9, shaped.attributes), _count(10, shaped.dropped_attributes)]
        if notes is not NO_NOTES:
            parts += [_sized(3, shaped.trace_state.encode())]
            parts += [_count(12, shaped.dropped_events), _count(14, shaped.dropped_links)]
        for event, dropped in shaped.events:
            head = _key(1, _FIXED64) + struct.pack("<Q", _time(event.time)) + _sized(2, event.name.encode())
            parts.append(_sized(11, head + _attributes(3, event.attributes) + _count(4, dropped)))
        for link, dropped in shaped.links:
            head = _root_ids(_TRACE_ID, *divmod(link.trace_id, 1 << 64), _SPAN_ID, link.span_id)
            tail = _count(5, dropped) + _key(6, _FIXED32) + _LOCAL
            parts.append(_sized(13, head + _attributes(4, link.attributes) + tail))
    return b"".join(parts)


def encode(resource: Mapping[str, Value], spans: Sequence[Span], limits: Limits) -> bytes:
    scopes: dict[str, list[bytes]] = {}
    # Spans from one line of a program mostly differ only in their ids and times.
    known: dict[tuple[str, int, bytes], tuple[list[bytes], bytes]] = {}
    for span in spans:
        parent, plain = span._parent, span._notes is NO_NOTES
        likeness = span.name, span._flags, span._encoded
        if plain and likeness in known:
            out, description = known[likeness]
        else:
            shaped = shape(span, limits) if span._encoded or not plain else None
            scope, parent = (SCOPE, parent) if shaped is None else (shaped.scope, shaped.parent_id)
            out, description = scopes.setdefault(scope, []), _description(span, shaped)
            if plain:
                known[likeness] = out, description
        if parent:
            ids = _child_ids(_TRACE_ID, span._high, span._low, _SPAN_ID, span.span_id, _PARENT_ID, parent)
        else:
            ids = _root_ids(_TRACE_ID, span._high, span._low, _SPAN_ID, span.span_id)
        try:
            body = ids + _times(_START, span.start_time, _END, span.end_time) + description
        except struct.error:
            body = ids + _times(_START, _time(span.start_time), _END, _time(span.end_time)) + description
        size = len(body)
        out += _SPANS, _SMALL[size] if size < 2048 else _varint(size), body
    groups = (_sized(2, _sized(1, _sized(1, scope.encode())) + b"".join(out)) for scope, out in scopes.items())
    return _sized(1, _sized(1, _attributes(1, resource)) + b"".join(groups))
