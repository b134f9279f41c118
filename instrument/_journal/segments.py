"""Opens segments, for every reader of a journal.

`Segment` answers questions about one file. `SegmentIterator` goes through all of a journal's files, gets past damage,
and counts the spans that are missing. Neither knows what a record means: that is left to whoever asks.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from zlib import crc32

from instrument._errors import InstrumentError
from instrument._journal import format, layout
from instrument._journal.format import HEAD, SMALLEST, WHOLE
from instrument._kernel.refusals import exists, tolerated
from instrument._real import os

# A kind, then flags and a size under 16 MiB.
_RECORD_START = re.compile(b"[\xe1-\xff](?=....\x00)", re.DOTALL)
# The search for a whole record after damage checks each byte at most this often, on average.
_CHECKS_PER_BYTE = 32
_SHORTEST_HOLE = 16
_MOST_PROBLEMS = 20
_TRIES_WHILE_WRITTEN = 5


class NewerFormat(InstrumentError):
    def __init__(self, path: str, version: int) -> None:
        super().__init__(
            f"{path} has format version {version}, and this release reads up to {format.VERSION}. "
            "Upgrade instrument to read it."
        )

    def __reduce__(self) -> tuple[type[InstrumentError], tuple[object, ...]]:
        return InstrumentError, self.args


class DamagedHeader(ValueError):
    """Its text completes a sentence that begins with the segment's name."""


class Header(NamedTuple):
    size: int
    anchor: int
    """Added to a record's time, this gives the wall clock of the writer's host."""
    spans_before: int
    """How many spans had ended when the segment was begun."""
    previous_end: int
    """The offset at which the records of the previous segment ended."""


class Record(NamedTuple):
    kind: int
    flags: int
    time: int
    """By the writer's monotonic clock."""
    subject: int
    payload: bytes


def parse(record: bytes) -> Record:
    """Takes apart one whole record."""
    kind, flags, _, time, subject = HEAD.unpack_from(record)
    return Record(kind, flags, time, subject, record[HEAD.size : -format.CHECKSUM.size])


def split(data: bytes, at: int = 0) -> Iterator[bytes]:
    """The records from `at` on, up to the first that is not whole."""
    while size := format.whole_size(data, at):
        yield data[at : at + size]
        at += size


class Segment:
    """One file of a journal, which may still be written, or be removed at any moment."""

    def __init__(self, folder: str, journal: str, number: int) -> None:
        self.path = layout.segment_path(folder, journal, number)
        self._read_to = format.RECORDS_AT

    def contents(self) -> bytes:
        """The whole file, for those who copy or search it. Raises OSError."""
        return layout.read_file(self.path, format.MAX_SEGMENT)

    def header(self) -> Header:
        """Raises OSError, DamagedHeader or NewerFormat."""
        data = layout.read_file(self.path, format.LOST_AT)
        if len(data) < format.LOST_AT or not data.startswith(format.MAGIC):
            raise DamagedHeader("is not a journal segment")
        _, version, *fields = format.HEADER.unpack_from(data)
        if crc32(data) != WHOLE or not version:
            raise DamagedHeader("has a damaged header")
        if version > format.VERSION:
            raise NewerFormat(self.path, version)
        return Header(*fields)

    def header_if_readable(self) -> Header | None:
        try:
            with tolerated():
                return self.header()
        except (DamagedHeader, NewerFormat):
            pass
        return None

    def claimed_version(self) -> int:
        """The format version that the file starts with, whether or not its header is whole. 0 if it has none."""
        with tolerated():
            data = layout.read_file(self.path, len(format.MAGIC) + 4)
            if data.startswith(format.MAGIC):
                return int.from_bytes(data[len(format.MAGIC) :], "little")
        return 0

    def refused(self) -> tuple[int, int]:
        """The records that could not be written after this segment, and the spans among them.

        Raises OSError or DamagedHeader.
        """
        # These are the only bytes that the writer changes in place, so a bad checksum may only mean bad timing.
        for _ in range(_TRIES_WHILE_WRITTEN):
            data = layout.read_file(self.path, format.RECORDS_AT - format.LOST_AT, format.LOST_AT)
            if len(data) > format.LOST.size and crc32(data) == WHOLE:
                records, spans = format.LOST.unpack_from(data)
                return records, spans
        raise DamagedHeader("has a damaged header")

    def first_record(self) -> Record | None:
        with tolerated():
            data = layout.read_file(self.path, layout.BLOCK, format.RECORDS_AT)
            size = HEAD.unpack_from(data)[2] if len(data) >= HEAD.size else 0
            if len(data) < size <= format.MAX_RECORD:
                data = layout.read_file(self.path, size, format.RECORDS_AT)
            return next(map(parse, split(data)), None)
        return None

    def facts(self) -> dict[str, Any]:
        """What the process knew of itself when it began this segment."""
        record = self.first_record()
        return layout.parse_json(record.payload) if record and record.kind == format.PROCESS else {}

    def began(self) -> int | None:
        """When the segment was begun, by the wall clock of the writer's host."""
        header, record = self.header_if_readable(), self.first_record()
        return header.anchor + record.time if header and record else None

    def new_records(self) -> Iterator[Record]:
        """The records that no earlier call gave, up to the first that is not whole. Nothing if the file is gone."""
        data = b""
        with tolerated():
            # A follower comes by often: spare it a megabyte of zeros when nothing is new.
            if any(layout.read_file(self.path, 1, self._read_to)):
                data = layout.read_file(self.path, 4 * format.MAX_RECORD, self._read_to)
        for record in split(data):
            self._read_to += len(record)
            yield parse(record)

    def count_spans(self) -> int:
        """All the spans that the journal has ever held, if this is its last segment. Raises OSError."""
        data = layout.read_file(self.path, 4 * format.MAX_RECORD)
        if len(data) < format.RECORDS_AT or crc32(data[: format.LOST_AT]) != WHOLE:
            return 0
        # The program waits for this count when it reaches the size cap, so the checksums are not checked.
        at, begun = format.RECORDS_AT, set()
        while at + SMALLEST <= len(data):
            kind, _, size, _, subject = HEAD.unpack_from(data, at)
            if size < SMALLEST:
                break
            if kind == format.BEGIN:
                begun.add(subject)
            at += size
        before: int = format.HEADER.unpack_from(data)[4]
        refused: int = format.LOST.unpack_from(data, format.LOST_AT)[1]
        return before + refused + len(begun)


@dataclass
class Place:
    """How far a journal has been read, and what was found to be missing on the way."""

    segment: int = 0
    offset: int = 0
    """Just past the last record that was read."""
    anchor: int | None = None
    """That of the latest segment with a whole header."""
    segment_is_over: bool = True
    """Nothing more can be read from this segment."""
    ended: int = 0
    """The spans whose ends were read."""
    missing: int = 0
    """The spans that ended, of which the size cap or damage took a part."""
    refused: int = 0
    """The spans that could not be written after this segment."""
    was_refused: bool = False
    """Spans could not be written after an earlier segment. `missing` has them."""
    incomplete: bool = False
    """Part of this segment is missing, so a span that seems open may well have ended."""
    after_loss: bool = False
    """Records were lost before this place. A reader that has taken note of it clears the flag."""


class Block(NamedTuple):
    """Bytes of a segment. The next record is at `place.offset - base`."""

    data: bytes
    base: int
    """The offset in the segment at which `data` begins."""
    after_gap: bool
    """It opens a segment that does not follow on from the last one read. Any open span may have ended in between."""


class SegmentIterator:
    """Hands out a journal's bytes in order, from where it last stopped.

    Parsing records is most of the cost of reading, so each reader does it in a loop of its own. It reads the whole
    records of a block, counts ends in `place.ended` or `place.missing`, and moves `place.offset` past them. From where
    it stopped, the iterator works out whether the rest is unwritten, torn by a kill, or damaged.
    """

    def __init__(self, folder: str, journal: str) -> None:
        self.place = Place()
        self.problems: list[str] = []
        self.block_size = format.MAX_RECORD
        """A reader that holds a block of many journals at once can ask for less. A longer record still comes whole."""
        self._folder, self._journal = folder, journal
        self._after_gap = False
        self._caught_up = False

    def blocks(self, numbers: Sequence[int], progress: Callable[[], object] | None = None) -> Iterator[Block]:
        """What has been written since the last call, given the numbers of the segments that there are now."""
        if not self.place.segment_is_over:
            yield from self._read_segment(sealed=bool(numbers) and numbers[-1] > self.place.segment)
        for number in numbers:
            if number > self.place.segment:
                yield from self._begin_segment(number, sealed=number != numbers[-1])
                if progress:
                    progress()

    def _segment(self, number: int) -> Segment:
        return Segment(self._folder, self._journal, number)

    def _begin_segment(self, number: int, sealed: bool) -> Iterator[Block]:
        """A segment is sealed if the writer has gone on to the next."""
        place = self.place
        previous, read_to = place.segment, place.offset
        follows_on = number == previous + 1 and not place.incomplete
        place.segment, place.offset = number, format.RECORDS_AT
        place.segment_is_over = place.incomplete = True
        header = self._header()
        if header is None:
            return
        if follows_on and read_to < header.previous_end:
            follows_on = False
            # If it is gone, the size cap took it while it was half read, which is no damage.
            if exists(self._segment(previous).path):
                self._report(f"lacks its records from offset {read_to}", previous)
        if not follows_on:
            place.missing = max(place.missing, header.spans_before - place.ended)
            place.was_refused = place.was_refused or place.refused > 0
            place.after_loss = self._after_gap = True
        place.anchor, place.refused = header.anchor, 0
        place.segment_is_over = place.incomplete = self._caught_up = False
        yield from self._read_segment(sealed, header.size)

    def _header(self) -> Header | None:
        """None if the current segment cannot be used."""
        try:
            return self._segment(self.place.segment).header()
        except OSError as error:
            self._give_up(error)
            return None
        except DamagedHeader as damage:
            self._report(str(damage))
        # The previous anchor will do. With none, the segment's times mean nothing.
        return None if self.place.anchor is None else Header(0, self.place.anchor, 0, 0)

    def _read_segment(self, sealed: bool, expected_size: int = 0) -> Iterator[Block]:
        segment = self._segment(self.place.segment)
        try:
            self._count_refused(segment)
            if expected_size:
                self._check_size(segment.path, expected_size)
            # A follower comes by often: spare it a megabyte of zeros when nothing is new.
            if sealed or not self._caught_up or any(layout.read_file(segment.path, SMALLEST, self.place.offset)):
                yield from self._read_blocks(segment.path, sealed)
                self._caught_up = True
        except OSError as error:
            self._give_up(error)

    def _count_refused(self, segment: Segment) -> None:
        try:
            records, self.place.refused = segment.refused()
        except DamagedHeader as damage:
            self._report(str(damage))
        else:
            self.place.incomplete |= records > 0

    def _check_size(self, path: str, expected: int) -> None:
        actual = os.path.getsize(path)
        if actual < expected:
            self._report(f"is truncated: {actual} of {expected} bytes")
            # If it ends in zeros, only padding was cut off.
            self.place.incomplete |= any(layout.read_file(path, SMALLEST, max(0, actual - SMALLEST)))

    def _read_blocks(self, path: str, sealed: bool) -> Iterator[Block]:
        place = self.place
        # The writer may be in the middle of a record, so bytes count as damaged only if an earlier read had seen them.
        seen_to = 0
        needs_a_long_block = False
        while True:
            size = format.MAX_RECORD if needs_a_long_block else self.block_size
            base = place.offset
            data = layout.read_file(path, size, base)
            reaches_the_end = len(data) < size
            after_gap, self._after_gap = self._after_gap, False
            yield Block(data, base, after_gap)
            if size < format.MAX_RECORD and not reaches_the_end:
                # The reader stopped at a record that the block cut in two, or at something that needs a longer look.
                needs_a_long_block = place.offset == base
                continue
            budget = _CHECKS_PER_BYTE * len(data)
            while place.offset < seen_to and (reaches_the_end or place.offset == base):
                stopped_at = place.offset - base
                found, budget = _find_record(data, stopped_at + 1, budget)
                if not found:
                    if sealed or not _is_torn(data[stopped_at:]):
                        self._report(f"is damaged from offset {place.offset}")
                        place.incomplete = True
                    return
                self._report(f"has {found - stopped_at} damaged bytes at offset {place.offset}")
                place.offset, place.incomplete = base + found, True
                yield Block(data, base, False)
            rest = data[place.offset - base :]
            if rest != bytes(len(rest)):
                seen_to = place.offset + len(rest.rstrip(b"\0"))
            elif reaches_the_end or place.offset == base:
                return

    def _give_up(self, error: OSError) -> None:
        self.place.segment_is_over = self.place.incomplete = True
        # If the size cap took it, the next header tells how many spans went with it.
        if not isinstance(error, FileNotFoundError):
            self._report(f"cannot be read ({error.strerror})")

    def _report(self, what: str, number: int = 0) -> None:
        self.place.after_loss = True
        problem = f"{layout.segment_path('', self._journal, number or self.place.segment)} {what}"
        if problem not in self.problems and len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(problem)


def _find_record(data: bytes, start: int, budget: int) -> tuple[int, int]:
    """Where the next whole record is, or 0, and what is left of a budget of bytes to check."""
    for match in _RECORD_START.finditer(data, start, len(data) - SMALLEST + 6):
        at = match.start()
        size = HEAD.unpack_from(data, at)[2]
        if at + size <= len(data):
            budget -= size
            if budget < 0:
                break
            if format.whole_size(data, at):
                return at, budget
    return 0, budget


def _is_torn(rest: bytes) -> bool:
    """Whether these last bytes are one record that a kill cut short, which is no damage."""
    if not any(rest[: HEAD.size]):
        return True
    size: int = HEAD.unpack_from(rest.ljust(HEAD.size, b"\0"))[2]
    size, written = max(size, SMALLEST), rest.rstrip(b"\0")
    # `memcpy` may store both ends of a record before its middle.
    has_a_hole = len(written) == size and bytes(_SHORTEST_HOLE) in written
    return (len(written) < size or has_a_hole) and size <= format.MAX_RECORD
