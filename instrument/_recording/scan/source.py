"""Feeds the scanner the bytes of one program's journal, and deals with gaps in it and with its end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from instrument._journal import format, layout, segments
from instrument._journal.liveness import Liveness
from instrument._journal.segments import Block, Segment
from instrument._kernel.refusals import tolerated
from instrument._recording.journal import Journal
from instrument._recording.scan.open_spans import Cursor, Stage
from instrument._recording.scan.scanner import LATEST, NEVER, Scanner

_LAST_RECORDS = 32
# The journals that are being read at one moment share this many bytes, within these sizes for each.
_ALL_BLOCKS, _SMALLEST_BLOCK, _LARGEST_BLOCK = 8 << 20, 8 << 10, 256 << 10


class Finished(NamedTuple):
    """What a fold remembers of a journal that it has read to its very end."""

    liveness: Liveness
    spans: int


class Listener(NamedTuple):
    """What a walk wants to hear from its sources."""

    segment_read: Callable[[], object]
    bytes_read: Callable[[int], object]


def began(journal: Journal) -> int:
    """When the oldest segment that is left was begun, or 0."""
    found = Segment(journal.folder, journal.name, journal.segments[0]).began() if journal.segments else None
    return 0 if found is None else min(max(0, found - journal.clock_ahead), LATEST)


class Source:
    def __init__(self, journal: Journal, scanner: Scanner, listener: Listener, *, in_fold: bool) -> None:
        self.journal = journal
        self.place = journal.iterator.place
        self.cursor = scanner.cursors[journal.name] = Cursor(self)
        self.facts: dict[str, Any] = {}
        self.last_records: list[bytes] = []
        """Its process's facts as they were recorded, and its last records that belong to no span, for a checkpoint."""
        self.finished: Finished | None = None
        self.is_over = False
        """Its process has ended, and all that it wrote has been read."""
        self._scanner, self._listener, self._in_fold = scanner, listener, in_fold
        self._steps = self._read()
        self._base: int | None = None

    @property
    def spans(self) -> int:
        """How many it is known to have had, whether they were read or not."""
        return self.finished.spans if self.finished else self.place.ended + self.journal.dropped

    @property
    def was_refused(self) -> bool:
        """Some of its records could not be written."""
        return self.place.was_refused or self.place.refused > 0

    # What the scanner calls

    def refill(self) -> bool:
        """Give the cursor the next bytes. False at the journal's end."""
        return next(self._steps, False)

    def read_other(self, record: bytes) -> None:
        """A record that belongs to no open span."""
        parsed = segments.parse(record)
        self.journal.read_other(parsed, self.cursor.offset)
        if parsed.kind == format.PROCESS:
            self.facts.update(layout.parse_json(parsed.payload))
        elif parsed.kind > format.PROCESS:
            self.last_records = [*self.last_records[1 - _LAST_RECORDS :], record]

    # Reading

    def _read(self) -> Iterator[bool]:
        journal, cursor = self.journal, self.cursor
        self._scanner.busy[cursor] = None
        if journal.segments:
            looked_at = journal.look()
            self._set_block_size()
            for block in journal.iterator.blocks(journal.segments, self._listener.segment_read):
                self._hand_over(block)
                yield True
                self.update_place()
                scanned = cursor.at
                cursor.data, cursor.at, self._base = b"", 0, None
                self._set_block_size()
                self._listener.bytes_read(scanned)
            journal.conclude(looked_at)
        self._finish()

    def _set_block_size(self) -> None:
        share = _ALL_BLOCKS // max(1, len(self._scanner.busy))
        self.journal.iterator.block_size = min(max(_SMALLEST_BLOCK, share), _LARGEST_BLOCK)

    def _hand_over(self, block: Block) -> None:
        cursor, place = self.cursor, self.place
        if block.after_gap:
            self._discard(Stage.DOUBTFUL)
            for span in cursor.open.unordered():
                if span.stage == Stage.OPEN:
                    span.stage = int(Stage.DOUBTFUL)
        cursor.data, cursor.at, self._base = block.data, place.offset - block.base, block.base
        self.update_offset()
        if place.after_loss and (first := next(segments.split(block.data, cursor.at), None)):
            place.after_loss = False
            self._note_loss(segments.parse(first).time + cursor.offset)

    def update_offset(self) -> None:
        # An offset that cannot be right makes every time negative, and the scanner leaves such spans out.
        offset = self.journal.offset
        self.cursor.offset = offset if abs(offset) <= LATEST else -LATEST

    def update_place(self) -> None:
        """Take over what the scanner has counted."""
        cursor, place = self.cursor, self.place
        if self._base is not None:
            place.offset = self._base + cursor.at
        place.ended += cursor.ended
        place.missing += cursor.unmatched
        cursor.ended = cursor.unmatched = 0
        self.journal.last_time = max(self.journal.last_time, cursor.last_time)

    def _note_loss(self, until: int) -> None:
        self.cursor.lost_until = max(self.cursor.lost_until, min(until, LATEST))

    def _discard(self, *stages: Stage) -> None:
        """Close, without counting them, the spans whose ends were lost."""
        for span in self.cursor.open.unordered():
            if span.stage in stages:
                self._scanner.end(span, -1)

    # At the end of what there is

    def _finish(self) -> None:
        journal, cursor = self.journal, self.cursor
        self._recall_its_end()
        state = journal.process.state
        # A fold cannot be taken back, and the journal of a process that is only presumed dead may yet grow.
        self.is_over = state in ("dead", "exited") and (journal.liveness.certain or not self._in_fold)
        if self.is_over or not self._in_fold:
            self._discard(Stage.DOUBTFUL)
        if journal.incomplete:
            self._note_loss(journal.last_time + 1)
        if self.is_over or (state == "unknown" and not self._in_fold):
            self._orphan_open_spans()
        if self.is_over and self._in_fold and journal.segments and not self.finished:
            with tolerated():
                last = Segment(journal.folder, journal.name, journal.segments[-1])
                self.finished = Finished(journal.liveness, last.count_spans())
        if not cursor.open.count:
            del self._scanner.busy[cursor]

    def _recall_its_end(self) -> None:
        """With its segments, the size cap removes the files that tell how a process ended."""
        journal = self.journal
        if self.finished and not (journal.segments and journal.liveness.state == "dead"):
            journal.liveness = self.finished.liveness
        elif not journal.segments:
            # It went before a fold had read all of it, so nothing tells what became of its open spans.
            journal.liveness = Liveness("dead")
            self.place.incomplete = True
            self._discard(Stage.OPEN, Stage.DOUBTFUL, Stage.ORPHANED)
        else:
            return
        journal.process.state = "exited" if journal.facts.exited else journal.liveness.state

    def _orphan_open_spans(self) -> None:
        """Spans that will never end must not go on covering their parents, nor be covered by their children."""
        journal = self.journal
        last_seen = journal.last_time
        if journal.liveness.time:
            last_seen = max(last_seen, journal.liveness.time - journal.clock_ahead)
        last_seen = min(last_seen, NEVER)
        for span in self.cursor.open.in_order():
            if journal.liveness.time:
                span.end = min(span.end, last_seen)
            if span.parent is not None and span.stage != Stage.ORPHANED:
                self._scanner.cover(span.parent, span.start, last_seen)
                span.parent.covered.open_children -= 1
                span.parent.is_shared = True
            span.stage = int(Stage.ORPHANED)
            span.release_segment()
