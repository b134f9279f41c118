"""What the SDK's spans let a program read, such as `end_time` and `events`, for our spans.

The API has none of these members, yet instrumentations read them. A span keeps its records anyway, so that a new
segment can restate it, and each member is decoded from those when it is asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from instrument._capture.core.hot import TRACED, LiveSpan
from instrument._journal import attributes as codec
from instrument._journal import format, origin

SCOPE = "instrument"
_OF_A_SNAPSHOT = "name context parent resource attributes events links kind status start_time end_time"


def member(span: LiveSpan, name: str) -> Any:
    """Under the program's own provider, that is its twin's to answer."""
    if span.recorder is None:
        raise AttributeError(f"a span has no {name!r} before it has begun")
    if span.details is not None and span.details.delegate is not None:
        return getattr(span.details.delegate, name)
    return getattr(_Readable(span), name)


@functools.cache
def resource() -> Any:
    from opentelemetry.sdk.resources import Resource

    return Resource.create()


class _Note(NamedTuple):
    flags: int
    time: int
    text: str
    attributes: dict[str, codec.Value]


class _Readable:
    """The SDK is slow to import, so only the members that are its own objects do that."""

    # The limits on counts apply at export.
    dropped_attributes = dropped_events = dropped_links = 0

    def __init__(self, span: LiveSpan) -> None:
        self._span = span
        self._wall_offset = span.recorder.writer.wall_offset
        _, self._flags, self._size, self._start, _, self._parent, *_, name_size = format.BEGIN_HEAD.unpack_from(
            span.record
        )
        self._name_end = format.BEGIN_HEAD.size + name_size

    def _notes(self, wanted: int) -> Iterator[_Note]:
        records, details = self._span._restated(), self._span.details
        if details is not None:
            records += b"".join([*(details.event_records or ()), *(details.link_records or ())])
        at = self._size
        while at < len(records):
            kind, _, size, _, _ = format.HEAD.unpack_from(records, at)
            if kind == wanted:
                _, flags, _, time, _, text_size = format.NOTE_HEAD.unpack_from(records, at)
                payload = records[at + format.NOTE_HEAD.size : at + size - format.CHECKSUM.size]
                yield _Note(flags, time, payload[:text_size].decode(), codec.decode(payload[text_size:]))
            at += size

    @property
    def name(self) -> str:
        first = self._span.record[format.BEGIN_HEAD.size : self._name_end].decode()
        return str([first, *(note.text for note in self._notes(format.RENAME))][-1])

    @property
    def attributes(self) -> dict[str, codec.Value]:
        found = codec.decode(self._span.record[self._name_end : self._size - format.CHECKSUM.size])
        for note in self._notes(format.ATTRIBUTES):
            found |= note.attributes
        return found

    _attributes = attributes

    @property
    def context(self) -> Any:
        return self._span.get_span_context()

    @property
    def parent(self) -> SpanContext | None:
        if not self._parent:
            return None
        own, is_remote = self.context, bool(self._flags & format.REMOTE_PARENT)
        return SpanContext(own.trace_id, self._parent, is_remote, own.trace_flags, own.trace_state)

    @property
    def kind(self) -> Any:
        return self._span.data.kind if self._span.flags & TRACED else SpanKind.INTERNAL

    @property
    def start_time(self) -> Any:
        return self._start + self._wall_offset

    @property
    def end_time(self) -> Any:
        if self._span in self._span.recorder.open:
            return None
        return self._span.ended_at + self._wall_offset

    @property
    def status(self) -> Status:
        given = [Status(StatusCode(note.flags), note.text or None) for note in self._notes(format.STATUS)]
        return given[-1] if given else Status()

    @property
    def events(self) -> tuple[Any, ...]:
        from opentelemetry.sdk.trace import Event

        notes = self._notes(format.EVENT)
        return tuple(Event(note.text, note.attributes, note.time + self._wall_offset) for note in notes)

    @property
    def links(self) -> tuple[Link, ...]:
        return tuple(map(_link, self._notes(format.LINK)))

    @property
    def resource(self) -> Any:
        return resource()

    @property
    def instrumentation_scope(self) -> Any:
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        if self._span.flags & TRACED:
            return InstrumentationScope(*origin.decode(self._span.data.scope))
        return InstrumentationScope(getattr(self._span.details, "scope", None) or SCOPE, "")

    # The deprecated form has the same fields.
    instrumentation_info = instrumentation_scope

    def to_json(self, indent: int | None = 4) -> str:
        from opentelemetry.sdk.trace import ReadableSpan

        return str(ReadableSpan(**{name: getattr(self, name) for name in _OF_A_SNAPSHOT.split()}).to_json(indent))


def _link(note: _Note) -> Link:
    attributes = dict(note.attributes)
    header = attributes.pop(format.LINK_STATE, None)
    state = TraceState.from_header([str(header)]) if header else trace.DEFAULT_TRACE_STATE
    trace_id, span_id = divmod(int(note.text, 16), 1 << 64)
    is_remote, flags = bool(note.flags & format.LINK_REMOTE), TraceFlags(note.flags & format.LINK_TRACE_FLAGS)
    return Link(SpanContext(trace_id, span_id, is_remote, flags, state), attributes)
