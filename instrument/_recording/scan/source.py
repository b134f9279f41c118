"""A program's journal as the scanner reads it. `Reader` still finds the segments and gets past damage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from instrument._journal import format, layout, segments
from instrument._journal.liveness import Liveness
from instrument._journal.segments import Segment
from instrument._kernel.refusals import tolerated
from instrument._recording import clocks
from instrument._recording.journal import Journal
from instrument._recording.scan.fields import i64
from instrument._recording.scan.scanner import FARTHEST, Cursor, Frame, Scanner

_LAST_RECORDS = 32
_TIME_AT = 6


class Source(Journal):
    def __init__(self, folder: str, name: str, segments: list[int], shifts: clocks.Shifts, scanner: Scanner) -> None:
        super().__init__(folder, name, segments, shifts)
        self.scanner, self._shifts = scanner, shifts
        self.cursor = scanner.cursors[name] = Cursor(self, name)
        self.progress: Callable[[], object] | None = None
        self.may_go_on = False
        """In a fold, a journal from another host may yet grow."""
        self.recorded: dict[str, Any] = {}
        self.others: list[bytes] = []
        """Its process's facts, and its last records that belong to no span. A checkpoint keeps both."""
        self.finished: tuple[Liveness, int] | None = None
        """How its process ended and how many spans it had, once a fold has read all of it."""
        self._steps: Iterator[object] | None = None
        self._base: int | None = None

    def opening(self) -> tuple[int, int]:
        """When its oldest segment was begun, and how many spans had ended by then."""
        oldest = Segment(self.folder, self.name, self.segments[0] if self.segments else 0)
        header, began = oldest.header_if_readable(), oldest.began()
        return min(max(0, (began or 0) - self.clock_ahead), FARTHEST), header.spans_before if header else 0

    @property
    def accounted(self) -> int:
        """The spans that it is known to have ended, whether they were read or not."""
        return self.iterator.place.ended + self.dropped

    @property
    def refused(self) -> bool:
        """Some of its records could not be written."""
        return self.iterator.place.was_refused or self.iterator.place.refused > 0

    def thread_key(self, ident: int) -> int:
        return self.thread_keys.get(ident, ident)

    def other(self, record: bytes) -> None:
        kind, _, _, _, payload = parsed = segments.parse(record)
        self._read_other(parsed, self.cursor.offset)
        if kind == format.PROCESS:
            self.recorded.update(layout.parse_json(payload))
        elif kind > format.PROCESS:
            self.others = [*self.others[1 - _LAST_RECORDS :], record]

    def refill(self) -> bool:
        """Give the cursor the next bytes. False at the journal's end."""
        if self._steps is None:
            self.scanner.busy[self.cursor] = None
            self.iterator.place.segment_is_over |= self.finished is not None
            self._steps = self.read(progress=self.progress) if self.segments else iter(())
        for _ in self._steps:
            return True
        self._finish()
        return False

    def read_segments(self, numbers: list[int], progress: Callable[[], object] | None = None) -> Iterator[Any]:
        for block in self.iterator.blocks(numbers, progress):
            if block.after_gap:
                self._discard(lambda frame: frame.doubtful)
                for frame in self.cursor.open.values():
                    frame.doubtful = True
            yield from self._records(block.data, block.base)

    def _records(self, data: bytes, base: int) -> Iterator[Any]:
        cursor, place, offset = self.cursor, self.iterator.place, self.offset
        cursor.data, cursor.at, self._base = data, place.offset - base, base
        cursor.offset = offset if abs(offset) <= FARTHEST else -FARTHEST
        if place.after_loss and format.whole_size(data, cursor.at):
            begun = i64(data, cursor.at + _TIME_AT) + cursor.offset
            place.after_loss, cursor.gap_end = False, min(max(cursor.gap_end, begun), FARTHEST)
        yield None
        self.catch_up()
        cursor.data, cursor.at, self._base = b"", 0, None

    def catch_up(self) -> None:
        """Take over what the scanner has counted."""
        cursor = self.cursor
        if self._base is not None:
            self.iterator.place.offset = self._base + cursor.at
        self.iterator.place.ended += cursor.ended
        self.iterator.place.missing += cursor.missing
        self.last_time = max(self.last_time, cursor.latest)
        cursor.ended = cursor.missing = 0

    def _discard(self, unwanted: Callable[[Frame], bool]) -> None:
        cursor = self.cursor
        for frame in [frame for frame in cursor.open.values() if unwanted(frame)]:
            self.scanner.end(cursor.open.pop(frame.id), -1)

    def _finish(self) -> None:
        cursor = self.cursor
        if self.finished and not (self.segments and self.liveness.state == "dead"):
            self.liveness = self.finished[0]
            self.process.state = "exited" if self.facts.exited else self.liveness.state
        elif not self.segments:
            self.liveness, self.iterator.place.incomplete = Liveness("dead"), True
            self.process.state = "exited" if self.facts.exited else "dead"
            self._discard(lambda frame: True)
        over = self.process.state in ("dead", "exited") and (self.liveness.certain or not self.may_go_on)
        if over or not self.may_go_on:
            self._discard(lambda frame: frame.doubtful)
        if self.incomplete:
            cursor.gap_end = max(cursor.gap_end, min(self.last_time + 1, FARTHEST))
        if over or (self.process.state == "unknown" and not self.may_go_on):
            self._detach()
        if over and self.may_go_on and self.segments and not self.finished:
            with tolerated():
                self.finished = self.liveness, Segment(self.folder, self.name, self.segments[-1]).count_spans()
        if not cursor.open:
            del self.scanner.busy[cursor]

    def _detach(self) -> None:
        """Spans that will never end must not go on covering their parents, nor be covered by their children."""
        died = self.liveness.time and max(self.last_time, self.liveness.time - self.clock_ahead)
        for frame in self.cursor.open.values():
            if died:
                frame.end = min(frame.end, died)
            if frame.parent is not None and not frame.detached:
                frame.parent.cover(frame.start, min(died or self.last_time, (1 << 63) - 1))
                frame.parent.active -= 1
            frame.detached = True

    # For a checkpoint.

    def place(self) -> list[Any]:
        self.catch_up()
        place = self.iterator.place
        numbers = place.segment, place.offset, place.ended, place.missing, place.refused, self.last_time
        return [*numbers, place.anchor, place.segment_is_over, place.incomplete, place.after_loss, place.was_refused]

    def resume(self, numbers: list[int], anchor: int | None, flags: list[bool]) -> None:
        place = self.iterator.place
        place.segment, place.offset, place.ended, place.missing, place.refused, self.last_time = numbers
        place.anchor = anchor
        place.segment_is_over, place.incomplete, place.after_loss, place.was_refused = flags
        # If its segment has gone since, the next one's header tells whether all of it had been read.
        place.segment_is_over |= place.segment not in self.segments
        self.cursor.offset = self.offset if abs(self.offset) <= FARTHEST else -FARTHEST

    def restate(self, facts: dict[str, Any], others: list[bytes]) -> None:
        """Learn again what it had learned before its place."""
        self.other(format.facts(format.PROCESS, 0, 0, facts))
        if not self.segments:  # Only now is its host known.
            self.facts.shift = self._shifts.get(clocks.clock_of(self.process), 0)
            self.clock_ahead = clocks.ahead(self.folder, self.process)
            self.other(format.facts(format.PROCESS, 0, 0, facts))
        for record in others:
            self.other(record)
