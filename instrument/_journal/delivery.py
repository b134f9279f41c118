"""What a run's folder says about a journal's export: where it is meant to go, and how far it has got.

The exporter writes the cursor, under the journal's lock. The size cap reads it, to spare what has not been sent.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from instrument._journal import format, layout
from instrument._kernel.refusals import exists, tolerated
from instrument._real import os

Signal = Literal["TRACES", "METRICS"]
Scope = Literal["new", "unsent", "all"]
"""`unsent` adds what the backend once rejected, and `all` sends everything, even a provider's spans."""

Place = tuple[int, ...]
"""A span's place in the order of sending: the segment and the offset just past its end.

A span that its process left open has no end. It gets the place of the journal's last record and a third number, from 1.
So if a process that was taken for dead writes again, what it writes comes after those spans, and is still to be sent.
"""

UNKNOWN_DESTINATION = "unknown"
"""In place of a fingerprint, where a third party's code decides where the data goes."""

# Cursors of the first release have the spans that were left open in this segment.
_AFTER_THE_END = 10**12
_MOST_HOLES = 1000


def destinations(folder: str, journal: str) -> dict[str, object]:
    """For each signal that the journal's process exported, the fingerprint of its destination."""
    return layout.read_json(os.path.join(folder, f"{journal}.to"))


def note_destinations(folder: str, journal: str, fingerprints: dict[str, object]) -> None:
    with tolerated():
        layout.write_json(os.path.join(folder, f"{journal}.to"), fingerprints)


def is_copy(folder: str, journal: str) -> bool:
    """It was gathered from a worker, whose own exporter sends it. Its cursor here may lag behind."""
    return exists(os.path.join(folder, f"{journal}.copy"))


@dataclass
class Cursor:
    sent: Place = (0, 0)
    holes: list[tuple[Place, Place]] = field(default_factory=list)
    """Stretches before `sent` that the backend rejected. Only `instrument export` tries them again."""
    complete: bool = False
    """The process is known to have ended, and the backend has all its spans."""
    presumed_dead: bool = False
    """The backend has all the spans so far, with those that were open as killed. But the death is only inferred."""

    @property
    def first_unsent(self) -> Place:
        return min((after for after, _ in self.holes), default=self.sent)

    def in_hole(self, place: Place) -> bool:
        return any(after < place <= last for after, last in self.holes)

    def place_of_open_span(self, end_of_journal: Place, number: int) -> Place:
        if self.sent[0] == _AFTER_THE_END:
            return _AFTER_THE_END, number
        return *end_of_journal, number

    def advance(self, after: Place, last: Place, *, accepted: bool) -> None:
        """Note what became of the spans in (`after`, `last`]."""
        if accepted:
            before = [(start, min(end, after)) for start, end in self.holes]
            behind = [(max(start, last), end) for start, end in self.holes]
            self.holes = sorted((start, end) for start, end in before + behind if start < end)
        elif last > self.sent:
            joins_the_last_hole = self.holes and (self.holes[-1][1] == self.sent or len(self.holes) >= _MOST_HOLES)
            start = self.holes.pop()[0] if joins_the_last_hole else self.sent
            self.holes.append((start, last))
        self.sent = max(self.sent, last)
        self.presumed_dead = False


def cursor_path(folder: str, journal: str, *, elsewhere: bool = False) -> str:
    """What `instrument export` sends elsewhere than to the journal's destination has a cursor of its own."""
    return layout.cursor_path(folder, journal) + ("-elsewhere" if elsewhere else "")


def load_cursor(folder: str, journal: str, *, elsewhere: bool = False) -> Cursor:
    """What its own destination has accepted is not sent elsewhere again, so that cursor counts if it is ahead."""
    own = _read_cursor(cursor_path(folder, journal))
    if not elsewhere or own.complete:
        return own
    other = _read_cursor(cursor_path(folder, journal, elsewhere=True))
    return other if other.sent >= own.sent and other != Cursor() else own


def _read_cursor(path: str) -> Cursor:
    saved = layout.read_json(path)
    try:
        holes = [(_place(*hole[0:2], *hole[4:5]), _place(*hole[2:4], *hole[5:6])) for hole in saved.get("holes", ())]
        sent = _place(saved["segment"], saved.get("offset", 0), saved.get("open", 0))
        return Cursor(sent, holes, saved["complete"] is True, saved.get("presumed_dead") is True)
    except (KeyError, TypeError, ValueError, OverflowError):
        return Cursor()


def _place(segment: int, offset: int, number: int = 0) -> Place:
    return (int(segment), int(offset), int(number)) if number else (int(segment), int(offset))


def _number(place: Place) -> int:
    return place[2] if len(place) > 2 else 0


def save_cursor(path: str, cursor: Cursor) -> None:
    values = {
        "segment": cursor.sent[0],
        "offset": cursor.sent[1],
        "open": _number(cursor.sent),
        "holes": [[*start[:2], *end[:2], _number(start), _number(end)] for start, end in cursor.holes],
        "complete": cursor.complete,
        "presumed_dead": cursor.presumed_dead,
    }
    layout.write_json(path, values)


def is_all_sent(folder: str, journal: str, cursor: Cursor) -> bool:
    """Whether the process has ended, or seems to have, and nothing is left to send. It reads no span."""
    if cursor.complete:
        return True
    return cursor.presumed_dead and not _has_records_after(folder, journal, *cursor.sent[:2])


def _has_records_after(folder: str, journal: str, segment: int, offset: int) -> bool:
    if exists(layout.segment_path(folder, journal, segment + 1)):
        return True
    with tolerated():
        return any(layout.read_file(layout.segment_path(folder, journal, segment), format.SMALLEST, max(0, offset)))
    return True  # The size cap has taken that segment, so there were later ones.
