"""How far a journal has been acknowledged. Read and written under the journal's lock."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

from instrument._journal import layout
from instrument._journal.reader import Position

Scope = Literal["new", "unsent", "all"]
"""`unsent` adds what the backend once rejected, and `all` sends everything, even a provider's spans."""

# Spans that were open when the process died come after every segment.
AFTER_THE_END = 10**12
_MOST_HOLES = 1000


@dataclass
class Cursor:
    sent: Position = (0, 0)
    holes: list[tuple[Position, Position]] = field(default_factory=list)
    """Stretches before `sent` that the backend rejected. Only `instrument export` tries them again."""
    complete: bool = False

    @property
    def first_unsent(self) -> Position:
        return min((after for after, _ in self.holes), default=self.sent)

    def in_hole(self, position: Position) -> bool:
        return any(after < position <= last for after, last in self.holes)

    def advance(self, after: Position, last: Position, *, accepted: bool) -> None:
        """Note what became of the spans in (`after`, `last`]."""
        if accepted:
            pieces = (
                ((start, min(end, after)) for start, end in self.holes),
                ((max(s, last), e) for s, e in self.holes),
            )
            self.holes = sorted((start, end) for side in pieces for start, end in side if start < end)
        elif last > self.sent:
            joins = self.holes and (self.holes[-1][1] == self.sent or len(self.holes) >= _MOST_HOLES)
            self.holes.append((self.holes.pop()[0] if joins else self.sent, last))
        self.sent = max(self.sent, last)


def is_copy(folder: str, journal: str) -> bool:
    """It was gathered from a worker, whose own exporter sends it. Its cursor here may lag behind."""
    return os.path.exists(os.path.join(folder, f"{journal}.copy"))


def lock_path(folder: str, journal: str) -> str:
    return os.path.join(folder, f"{journal}.lock")


def load(folder: str, journal: str) -> Cursor:
    saved = layout.read_json(layout.cursor_path(folder, journal))
    try:
        holes = [((int(a), int(b)), (int(c), int(d))) for a, b, c, d in saved["holes"]]
        return Cursor((int(saved["segment"]), int(saved["offset"])), holes, saved["complete"] is True)
    except (KeyError, TypeError, ValueError, OverflowError):
        return Cursor()


def save(folder: str, journal: str, cursor: Cursor) -> None:
    holes = [[*start, *end] for start, end in cursor.holes]
    values = {"segment": cursor.sent[0], "offset": cursor.sent[1], "holes": holes, "complete": cursor.complete}
    layout.write_json(layout.cursor_path(folder, journal), values)
