"""Single calls that totals keep. They stay as their records until somebody wants a `Span`."""

from __future__ import annotations

from typing import NamedTuple

from instrument._journal import attributes, decode, format
from instrument._journal.model import Process, Span

_LAST_EVENTS = 16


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
    """Its records do not say what became of it."""

    whole: Span

    def span(self) -> Span:
        return self.whole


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


def compact(notes: list[bytes]) -> list[bytes]:
    """Notes that say the same of a span, but for its links and earlier events. A long span may get millions."""
    values: dict[str, attributes.Value] = {}
    events = []
    others: dict[tuple[int, int], bytes] = {}
    for note in notes:
        kind, flags, size, _, span = format.HEAD.unpack_from(note)
        if kind == format.ATTRIBUTES:
            if size >= format.SMALLEST + 4 and len(values) <= attributes.MOST:
                values.update(
                    attributes.decode(note[format.NOTE_HEAD.size + format.NOTE_HEAD.unpack_from(note)[5] : -4])
                )
        elif kind == format.EVENT:
            events.append(note)
        elif kind == format.FIRST:
            others.setdefault((kind, flags if size == format.SMALLEST else -1), note)
        elif kind != format.LINK:
            others[kind, 0] = note
    # Replacing bad UTF-8 can make a key longer than a record may say.
    values = {key[: format.MAX_NAME]: value for key, value in values.items()}
    merged = [format.note(format.ATTRIBUTES, 0, span, "", attributes.encode(values))] if values else []
    return [*merged, *others.values(), *events[-_LAST_EVENTS:]]
