"""Follows one journal while it is written, for the exporter and the live views, and gives each span as it ends.

Totals and rows of a whole run come from `_recording/scan`, which reads all of its journals together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from zlib import crc32

from instrument._journal import decode, format, layout, model, segments
from instrument._journal.format import BEGIN, BEGIN_HEAD, END, HEAD, SMALLEST, WHOLE
from instrument._journal.model import Mark, Process, Reading, Sample, Span
from instrument._journal.segments import Block, Record, Segment, SegmentIterator

Item = Span | Mark | Sample | Reading
Position = tuple[int, int]
"""A segment's number, and an offset in it."""

_MOST_THREADS = 10_000
_NAME_SIZE_AT = BEGIN_HEAD.size - 2
_SMALLEST_BEGIN = BEGIN_HEAD.size + format.CHECKSUM.size


class Reader:
    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self.iterator = SegmentIterator(folder, name)
        self.process = Process(name)
        self.open: dict[int, Span] = {}
        self.last_time = 0
        """When the journal was last written, as far as it has been read."""
        self.clock_ahead = 0
        """How far its host's wall clock is ahead of the run's. Every time is corrected by this."""
        self.thread_keys: dict[int, int] = {}
        """For each thread id that was used again, the key in `process.threads` of the thread that has it now."""
        self._doubtful: dict[int, Span] = {}
        """The spans that were open before a gap. The segment after it restates those that still are."""

    @property
    def position(self) -> Position:
        """Just past the last record that was read."""
        return self.iterator.place.segment, self.iterator.place.offset

    @property
    def dropped(self) -> int:
        """Spans that ended and are not in what was read: retention, damage or a full disk took them."""
        return self.iterator.place.missing + self.iterator.place.refused

    @property
    def incomplete(self) -> bool:
        """Part of the latest segment is missing, so a span that is open here may well have ended."""
        return self.iterator.place.incomplete

    @property
    def problems(self) -> list[str]:
        return self.iterator.problems

    @property
    def offset(self) -> int:
        """What turns the times in the current segment into those of the run."""
        return (self.iterator.place.anchor or 0) - self.clock_ahead

    def peek(self, number: int) -> Process:
        """Learn the facts that a segment opens with, without reading the rest of it."""
        self.learn(Segment(self.folder, self.name, number).facts())
        return self.process

    def learn(self, facts: Mapping[str, Any]) -> None:
        model.learn(self.process, facts)
        if "start_time" in facts and self.process.start_time is not None:
            self.process.start_time -= self.clock_ahead

    def name_thread(self, record: Record) -> None:
        """The system reuses the id of a thread that has ended, so a later thread gets a count above its 48 bits."""
        ident, name = record.subject, record.payload[: format.MAX_NAME].decode(errors="replace")
        names, key = self.process.threads, self.thread_keys.get(ident, ident)
        if names.get(key, name) != name:
            key = self.thread_keys[ident] = (ident + (len(names) << format.THREAD_BITS)) % 2**64
        if len(names) < _MOST_THREADS:
            names[key] = name

    def read_segments(self, numbers: list[int], progress: Callable[[], object] | None = None) -> Iterator[Item]:
        """What has been written since the last call, given the segments that there are now.

        A span comes when it ends. Those that have not ended are in `open`.
        """
        for block in self.iterator.blocks(numbers, progress):
            if block.after_gap:
                self._doubtful = self.open.copy()
                self.open.clear()
            yield from self._read_block(block)

    def _read_block(self, block: Block) -> Iterator[Item]:
        """The exporter's hot loop, so what it needs is in local names."""
        data, base, place, offset = block.data, block.base, self.iterator.place, self.offset
        open_spans, doubtful, process, thread_keys = self.open, self._doubtful, self.process, self.thread_keys
        read_head, begin = HEAD.unpack_from, decode.begin
        at, length, latest = place.offset - base, len(data), 0
        try:
            while at + SMALLEST <= length:
                kind, _, size, time, subject = read_head(data, at)
                if size < SMALLEST or at + size > length:
                    return
                record = data[at : at + size]
                if crc32(record) != WHOLE:
                    return
                item: Item | None = None
                if kind == BEGIN:
                    if size < _SMALLEST_BEGIN:
                        return
                    if size < _SMALLEST_BEGIN + record[_NAME_SIZE_AT] + 256 * record[_NAME_SIZE_AT + 1]:
                        return
                    if doubtful and subject in doubtful:
                        open_spans[subject] = doubtful.pop(subject)
                    elif subject not in open_spans:
                        span = open_spans[subject] = begin(record, process, offset)
                        if thread_keys:
                            span.thread = thread_keys.get(span.thread, span.thread)
                elif kind == END:
                    item = ended = open_spans.pop(subject, None) or doubtful.pop(subject, None)
                    if ended is None:
                        place.missing += 1
                    else:
                        place.ended += 1
                        # The anchor that it began under, so that a step of the wall clock is no duration.
                        finish = time + ended._offset
                        ended.end_time = finish if finish > ended.start_time else ended.start_time
                else:
                    item = self.read_other(segments.parse(record), offset)
                at += size
                # A program may give an event any time that it likes.
                if time > latest and kind != format.EVENT:
                    latest = time
                if item is not None:
                    place.offset = base + at
                    yield item
        finally:
            place.offset = base + at
            if latest:
                self.last_time = max(self.last_time, latest + offset)

    def read_other(self, record: Record, offset: int) -> Item | None:
        """A record that neither begins nor ends a span."""
        kind, time = record.kind, record.time + offset
        if kind == format.SAMPLE:
            values = format.parse_numbers(record.payload, len(model.SAMPLE_NUMBERS))
            return model.sample_from_numbers(f"{layout.PROGRAM}-{record.subject:016x}", time, values)
        if kind == format.HOST:
            return Reading("host", self.process.host, time, layout.parse_json(record.payload))
        if kind == format.GPU:
            return Reading("gpu", self.process.host, time, layout.parse_json(record.payload))
        if kind == format.PROCESS:
            self.learn(layout.parse_json(record.payload))
        elif kind == format.THREAD:
            self.name_thread(record)
        elif span := self.open.get(record.subject):
            return decode.add_note(span, record, offset)
        return None
