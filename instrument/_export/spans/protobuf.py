"""Recorded spans as an OTLP request, written straight in protobuf's wire format.

The SDK's objects and its encoder would cost more than all the rest of recording and export together.
A test holds the result equal to the official encoder's. The field numbers are those of `trace.proto` and
`common.proto`, which are stable.
"""

from __future__ import annotations

import collections
import functools
import struct
from collections.abc import Mapping, Sequence

from instrument._export.spans.shape import INTERNAL, SCOPE, Limits, Shape, shape
from instrument._journal import format, origin
from instrument._journal.attributes import Value
from instrument._journal.model import NO_NOTES, Span, head_of, notes_of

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


def _text(field: int, text: str) -> bytes:
    """Like a count of zero, an empty text is left out."""
    return _sized(field, text.encode()) if text else b""


def _count(field: int, number: int) -> bytes:
    return _key(field, _VARINT) + _varint(number) if number else b""


_TEXT, _BOOL, _INTEGER, _DOUBLE = _key(1, _SIZED), _key(2, _VARINT), _key(3, _VARINT), _key(4, _FIXED64)
_double = struct.Struct("<cd").pack


def _value(value: Value) -> bytes:
    if type(value) is str:
        data = value.encode()
        return _TEXT + _SMALL[len(data)] + data if len(data) < 2048 else _sized(1, data)
    if type(value) is int:
        return _INTEGER + (_SMALL[value] if 0 <= value < 2048 else _varint(value & _LATEST))
    if type(value) is float:
        return _double(_DOUBLE, value)
    if isinstance(value, tuple):
        return _sized(5, b"".join([_sized(1, _value(item)) for item in value]))
    return _sized(7, value) if isinstance(value, bytes) else _BOOL + _SMALL[bool(value)]


@functools.lru_cache(1024)
def _attribute_head(field: int, key: str, size: int) -> bytes:
    """All of an attribute but the `size` bytes of its value."""
    inner = _sized(1, key.encode()) + _key(2, _SIZED) + _varint(size)
    return _key(field, _SIZED) + _varint(len(inner) + size) + inner


def _attributes(field: int, attributes: Mapping[str, Value]) -> bytes:
    parts: list[bytes] = []
    for key, value in attributes.items():
        encoded = _value(value)
        parts += _attribute_head(field, key, len(encoded)), encoded
    return b"".join(parts)


# Ids are big-endian strings of bytes, each after its key and length. Times and flags are little-endian.
_TRACE_ID, _SPAN_ID, _PARENT_ID = (_key(field, _SIZED) + _SMALL[size] for field, size in ((1, 16), (2, 8), (4, 8)))
_root_ids = struct.Struct(">2sQQ2sQ").pack
_child_ids = struct.Struct(">2sQQ2sQ2sQ").pack
_START, _END = _key(7, _FIXED64), _key(8, _FIXED64)
_times = struct.Struct("<cQcQ").pack
# The low byte is W3C's trace flags. Only spans of sampled traces are sent.
_SAMPLED, _LOCAL, _REMOTE = 0x01, 0x100, 0x300
_flags = struct.Struct("<I").pack
_NO_STATUS = _sized(15, b"")
_SPANS = _key(2, _SIZED)


def _time(nanoseconds: int) -> int:
    return nanoseconds if 0 <= nanoseconds <= _LATEST else 0


@functools.lru_cache(1024)
def _outline(name: str, recorded_flags: int, kind: int) -> bytes:
    place = _REMOTE if recorded_flags & format.REMOTE_PARENT else _LOCAL
    flags = _key(16, _FIXED32) + _flags(_SAMPLED | format.to_trace_flags(recorded_flags) | place)
    return _sized(5, name.encode()) + _count(6, kind + 1) + flags


def _details(span: Span, shaped: Shape) -> bytes:
    attributes, notes = _attributes(9, shaped.attributes) + _count(10, shaped.dropped_attributes), notes_of(span)
    if notes is NO_NOTES:
        return attributes + _NO_STATUS
    parts = [attributes, _sized(3, shaped.trace_state.encode())]
    parts += _count(12, shaped.dropped_events), _count(14, shaped.dropped_links)
    for event, dropped in shaped.events:
        head = _key(1, _FIXED64) + struct.pack("<Q", _time(event.time)) + _sized(2, event.name.encode())
        parts.append(_sized(11, head + _attributes(3, event.attributes) + _count(4, dropped)))
    for link, dropped, state in shaped.links:
        flags = notes.link_flags.get(link[:2], 0)
        place = _REMOTE if flags & format.LINK_REMOTE else _LOCAL
        head = _root_ids(_TRACE_ID, *divmod(link.trace_id, 1 << 64), _SPAN_ID, link.span_id)
        tail = _count(5, dropped) + _key(6, _FIXED32) + _flags(place | flags & format.LINK_TRACE_FLAGS)
        parts.append(_sized(13, head + _text(3, state) + _attributes(4, link.attributes) + tail))
    status = _sized(2, notes.description.encode()) + _count(3, notes.status) if notes.status in (1, 2) else b""
    return b"".join(parts) + _sized(15, status)


def _scope(encoded: bytes) -> bytes:
    """The fields of a `ScopeSpans` other than its spans."""
    name, version, schema_url, attributes = origin.decode(encoded)
    scope = _sized(1, name.encode()) + _text(2, version) + _attributes(3, attributes)
    return _sized(1, scope) + _text(3, schema_url)


def encode(resource: Mapping[str, Value], spans: Sequence[Span], limits: Limits) -> bytes:
    scopes: collections.defaultdict[bytes, list[bytes]] = collections.defaultdict(list)
    for span in spans:
        high, low, parent, flags, detailed = head_of(span)
        if detailed:
            shaped = shape(span, limits)
            scope, parent = shaped.scope, shaped.parent_id
            rest = _outline(span.name, flags, shaped.kind) + _details(span, shaped)
        else:
            scope, rest = SCOPE, _outline(span.name, flags, INTERNAL) + _NO_STATUS
        if parent:
            ids = _child_ids(_TRACE_ID, high, low, _SPAN_ID, span.span_id, _PARENT_ID, parent)
        else:
            ids = _root_ids(_TRACE_ID, high, low, _SPAN_ID, span.span_id)
        try:
            body = ids + _times(_START, span.start_time, _END, span.end_time) + rest
        except struct.error:
            body = ids + _times(_START, _time(span.start_time), _END, _time(span.end_time)) + rest
        size = len(body)
        scopes[scope] += _SPANS, _SMALL[size] if size < 2048 else _varint(size), body
    groups = (_sized(2, _scope(scope) + b"".join(out)) for scope, out in scopes.items())
    return _sized(1, _sized(1, _attributes(1, resource)) + b"".join(groups))
