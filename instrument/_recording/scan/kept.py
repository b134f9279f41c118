"""Single calls that totals keep. They stay as their records until somebody wants a `Span`."""

from __future__ import annotations

from typing import NamedTuple

from instrument._journal import attributes, decode, format, segments
from instrument._journal.model import Process, Span, notes_of
from instrument._journal.usage import FIELDS

_LAST_EVENTS = 16
_LONGEST_MESSAGE = 1000


class Call(NamedTuple):
    process: Process
    thread: int
    offset: int
    """What turns the times in `records` into those of the run."""
    end: int
    records: bytes
    """Its begin record, then its notes."""

    def span(self) -> Span:
        return decode.whole_span(self.records, self.process, self.thread, self.offset, self.end)


class Unended(NamedTuple):
    """A span that was killed or is still open. Its own records do not say what became of it."""

    whole: Span
    records: bytes

    def span(self) -> Span:
        return self.whole

    def as_call(self) -> Call:
        """With records made up for its fate and its last usage, so that a checkpoint can hold it."""
        span, notes = self.whole, notes_of(self.whole)
        added = [
            format.note(format.ATTRIBUTES, 0, span.span_id, "", attributes.encode(notes.attributes)),
            format.note(format.STATUS, 0, span.span_id, notes.description, flags=notes.status),
        ]
        if span.usage is not None:
            added.append(format.numbers(format.USAGE, 0, span.span_id, [getattr(span.usage, n) for n in FIELDS]))
        offset = span.start_time - format.HEAD.unpack_from(self.records)[3]
        return Call(span.process, span.thread, offset, span.end_time, b"".join([self.records, *added]))


Kept = Call | Unended


class Failure(NamedTuple):
    """The calls of one path that failed in the same way."""

    count: int  # type: ignore[assignment]
    own: int
    """Those in which no child failed that way."""
    latest: Kept

    @property
    def span(self) -> Span:
        return self.latest.span()


def error_of(span: Span) -> tuple[str, str]:
    """The type and message of a failed span's error."""
    kind, message = span.error_type, notes_of(span).description
    for event in reversed(span.events):
        if event.name == "exception" and kind in (None, event.attributes.get("exception.type")):
            kind = str(event.attributes.get("exception.type", ""))
            message = str(event.attributes.get("exception.message", ""))
            break
    return (kind or "")[:_LONGEST_MESSAGE], message[:_LONGEST_MESSAGE]


def compact(notes: list[bytes], *, events: int = _LAST_EVENTS, links: int = 0) -> list[bytes]:
    """Fewer notes that say the same of a span, but for its earlier events and later links. It may get millions."""
    values: dict[str, attributes.Value] = {}
    all_events, all_links = [], []
    single: dict[tuple[int, int], bytes] = {}
    span_id = 0
    for note in notes:
        kind, flags, _, span_id, payload = segments.parse(note)
        if kind == format.ATTRIBUTES:
            if len(note) >= format.NOTE_HEAD.size + format.CHECKSUM.size and len(values) <= attributes.MOST:
                values.update(decode.text_and_attributes(payload)[1])
        elif kind == format.EVENT:
            all_events.append(note)
        elif kind == format.LINK:
            all_links.append(note)
        elif kind == format.FIRST:
            # The earliest with numbers counts. One without numbers only carries its flags.
            single.setdefault((kind, -1 if payload else flags), note)
        else:
            single[kind, 0] = note
    merged = []
    if values:
        # Replacing bad UTF-8 can make a key longer than a record may say.
        values = {key[: format.MAX_NAME]: value for key, value in values.items()}
        merged.append(format.note(format.ATTRIBUTES, 0, span_id, "", attributes.encode(values)))
    return [*merged, *single.values(), *all_links[:links], *all_events[-events:]]


def shortened(call: Call, most_bytes: int) -> Call:
    """Without its longest notes, such as a traceback, if it has more than this."""
    if len(call.records) <= most_bytes:
        return call
    begin, *notes = segments.split(call.records)
    short_notes = [note for note in compact(notes) if len(note) <= most_bytes // 2]
    return call._replace(records=b"".join([begin, *short_notes]))
