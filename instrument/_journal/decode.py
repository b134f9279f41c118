"""Makes spans out of their records."""

from __future__ import annotations

import re
import struct

from instrument._journal import attributes, format, segments
from instrument._journal.attributes import Value
from instrument._journal.model import NO_NOTES, Event, Link, Mark, Process, Span

_TEXT_SIZE = struct.Struct("<I")
_LINK_IDS = re.compile(f"[0-9a-f]{{{format.LINK_IDS}}}")
_read_begin, _NAME_AT, _CHECKSUM_SIZE = format.BEGIN_HEAD.unpack_from, format.BEGIN_HEAD.size, format.CHECKSUM.size


def begin(record: bytes, process: Process, offset: int) -> Span:
    """The span that a whole begin record opens. `offset` turns the record's time into the run's."""
    span = Span.__new__(Span)
    _, span._flags, _, time, span.span_id, span._parent, span._high, span._low, span.thread, size = _read_begin(record)
    span.name = record[_NAME_AT : _NAME_AT + size].decode("utf-8", "replace")[: format.MAX_NAME]
    span.start_time = time + offset
    span.process = process
    span._offset = offset
    span._encoded = record[_NAME_AT + size : -_CHECKSUM_SIZE]
    span._notes = NO_NOTES
    return span


def whole_span(records: bytes, process: Process, thread: int, offset: int, end: int) -> Span:
    """From a begin record and the notes that follow it, all known to be whole."""
    at = format.HEAD.unpack_from(records)[2]
    span = begin(records[:at], process, offset)
    span.thread, span.end_time = thread, end
    for record in segments.split(records, at):
        add_note(span, segments.parse(record), offset)
    return span


def plain_span(
    name: str, head: tuple[int, int, int, int, int], process: Process, thread: int, start: int, end: int
) -> Span:
    """A span with no attributes or notes. `head` has its id, its parent's, the halves of its trace's, and its flags."""
    span = Span.__new__(Span)
    span.span_id, span._parent, span._high, span._low, span._flags = head
    span.name, span.process, span.thread = name, process, thread
    span.start_time, span.end_time = start, end
    span._offset, span._encoded, span._notes = 0, b"", NO_NOTES
    return span


def as_mark(span: Span) -> Mark:
    """A mark that was made outside any span is recorded as a span of no length."""
    return Mark(span.name, span.start_time, span.attributes, span.parent_id, span.process, span.thread)


def add_note(span: Span, note: segments.Record, offset: int) -> Mark | None:
    """Add to a span what a later record says of it. Returns the mark, if the record is one."""
    kind, flags, time, _, payload = note
    time += offset
    if kind == format.FIRST and not payload:
        span._annotate().shares |= flags
    elif kind == format.FIRST:
        notes = span._annotate()
        notes.first = notes.first or (time, payload)
    elif kind == format.FINAL:
        span._annotate().final = time, payload
    elif kind == format.USAGE:
        span._annotate().used = payload
    elif kind == format.ORIGIN:
        span._annotate().origin = flags, payload[_TEXT_SIZE.size :]
    elif format.ATTRIBUTES <= kind <= format.LINEAGE and len(payload) >= _TEXT_SIZE.size:
        return _add_text_note(span, kind, flags, time, *text_and_attributes(payload))
    return None


def text_and_attributes(payload: bytes) -> tuple[str, dict[str, Value]]:
    text_end = _TEXT_SIZE.size + _TEXT_SIZE.unpack_from(payload)[0]
    return payload[_TEXT_SIZE.size : text_end].decode(errors="replace"), attributes.decode(payload[text_end:])


def _add_text_note(span: Span, kind: int, flags: int, time: int, text: str, values: dict[str, Value]) -> Mark | None:
    notes = span._annotate()
    if kind == format.ATTRIBUTES:
        if len(notes.attributes) <= attributes.MOST:
            notes.attributes.update(values)
    elif kind == format.STATUS:
        notes.status, notes.description = flags, text[: format.MAX_VALUE]
    elif kind == format.RENAME:
        span.name = text[: format.MAX_NAME]
    elif kind == format.LINEAGE:
        notes.lineage = values
    elif kind == format.LINK:
        if len(notes.links) >= format.MAX_EVENTS:
            notes.dropped_links += 1
        elif _LINK_IDS.fullmatch(text):
            link = Link(int(text[:32], 16), int(text[32:], 16), values)
            notes.links.append(link)
            notes.link_flags[link.trace_id, link.span_id] = flags
    else:
        # The newest events stay, as in the SDK: the last one is often the exception.
        if len(notes.events) >= format.MAX_EVENTS:
            del notes.events[0]
            notes.dropped_events += 1
        name = text[: format.MAX_NAME]
        notes.events.append(Event(name, time, values))
        if flags & format.MARK:
            return Mark(name, time, values, span.span_id, span.process, span.thread)
    return None
