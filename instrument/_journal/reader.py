"""Reads one journal, whether its process is long gone or still writing. Every view reads through this."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from zlib import crc32

from instrument._errors import InstrumentError
from instrument._journal import attributes, format, layout, model
from instrument._journal.format import BEGIN, BEGIN_HEAD, END, HEAD, SMALLEST, WHOLE
from instrument._journal.model import NO_NOTES, Event, Link, Mark, Process, Reading, Sample, Span

Item = Span | Mark | Sample | Reading
Position = tuple[int, int]

# A kind, then flags and a size under 16 MiB.
_RECORD_START = re.compile(b"[\xe1-\xff](?=....\x00)", re.DOTALL)
_SEARCH_BUDGET = 256 << 20  # bytes read or summed in one segment, looking for the end of damage
_MAX_PROBLEMS = 20
_MAX_THREADS = 10_000


class NewerFormat(InstrumentError):
    pass


class Journal:
    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self.process = Process(name)
        self.open: dict[int, Span] = {}
        self.problems: list[str] = []
        self.last_time = 0
        """When the journal was last written, as far as it has been read."""
        self.incomplete = False
        """The end of the journal is missing, so a span that is open here may well have ended."""
        self._number = self._at = 0
        self._done = True
        self._wall_offset = 0
        self._ended = self._missing = self._lost = 0
        self._search_budget = 0
        self._followed = False

    @property
    def position(self) -> Position:
        """Just past the last record that `read` has dealt with."""
        return self._number, self._at

    @property
    def dropped(self) -> int:
        """Spans that ended and are not in what was read: retention, damage or a full disk took them."""
        return self._missing + self._lost

    def read(self, numbers: list[int]) -> Iterator[Item]:
        """What has been written since the last call, given the segments that there are now.

        A span comes when it ends. Those that have not ended are in `open`.
        """
        if not self._done:
            yield from self._read_segment(sealed=bool(numbers) and numbers[-1] > self._number)
        for number in numbers:
            if number > self._number:
                gap = self.incomplete or number != self._number + 1
                self._number, self._at, self._done = number, 0, False
                if gap:
                    self.open.clear()  # Some may have ended in the gap. This segment restates the others.
                yield from self._read_segment(sealed=number != numbers[-1])

    def _read_segment(self, sealed: bool) -> Iterator[Item]:
        path = layout.segment_path(self.folder, self.name, self._number)
        try:
            if not self._read_header(path):
                self._done = self.incomplete = True
                return
            # A follower comes by often: spare it a megabyte of zeros when nothing is new.
            if self._followed and not sealed and not any(layout.read_file(path, SMALLEST, self._at)):
                return
            self._search_budget = _SEARCH_BUDGET
            stuck_at = -1
            while True:
                base = self._at
                data = layout.read_file(path, format.MAX_SEGMENT, base)
                yield from self._records(data, base)
                rest = data[self._at - base :]
                if rest.count(0) == len(rest):
                    break
                if self._at != stuck_at:
                    stuck_at = self._at  # The writer may have been in mid-store: look once more.
                    continue
                # Each look costs a read of the rest, so a segment that is damaged all over is given up.
                self._search_budget -= len(data)
                if skip := self._find_next_record(rest):
                    self._problem(f"{skip} damaged bytes at offset {self._at}")
                    self._at += skip
                    continue
                if sealed or not _is_torn(rest):
                    self._problem(f"damaged from offset {self._at}")
                    self.incomplete = True
                break
            self._followed = True
        except FileNotFoundError:
            self._done = self.incomplete = True  # Retention took it. The next header tells how many spans.
        except OSError as error:
            self._problem(f"cannot be read ({error.strerror})")
            self._done = self.incomplete = True

    def _read_header(self, path: str) -> bool:
        data = layout.read_file(path, format.RECORDS_AT)
        if len(data) < format.RECORDS_AT or not data.startswith(format.MAGIC):
            self._problem("is not a journal segment")
            return False
        _, version, size, wall_offset, spans_before = format.HEADER.unpack_from(data)
        if version > format.VERSION:
            raise NewerFormat(
                f"{path} has format version {version}, and this release reads up to {format.VERSION}. "
                "Upgrade instrument to read it."
            )
        if crc32(data[: format.LOST_AT]) != WHOLE:
            self._problem("has a damaged header")
            return False
        lost_records, self._lost = format.LOST.unpack_from(data, format.LOST_AT)
        if self._at == 0:
            self._at, self._wall_offset, self._followed = format.RECORDS_AT, wall_offset, False
            self._missing = max(self._missing, spans_before - self._ended)
            self.incomplete = False
            if (actual := os.path.getsize(path)) < size:
                self._problem(f"is truncated: {actual} of {size} bytes")
                self.incomplete = any(layout.read_file(path, SMALLEST, max(0, actual - SMALLEST)))
        self.incomplete = self.incomplete or lost_records > 0
        return True

    def _find_next_record(self, data: bytes) -> int:
        for match in _RECORD_START.finditer(data, 1, len(data) - SMALLEST + 6):
            at = match.start()
            size = HEAD.unpack_from(data, at)[2]
            if at + size <= len(data):
                self._search_budget -= size + 64
                if self._search_budget < 0:
                    return 0
                if format.whole_size(data, at):
                    return at
        return 0

    def _problem(self, what: str) -> None:
        problem = f"{os.path.basename(layout.segment_path('', self.name, self._number))} {what}"
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)

    def _records(self, data: bytes, base: int) -> Iterator[Item]:
        """The hot loop of every report and export: spans are dealt with inline."""
        open_spans, process, offset = self.open, self.process, self._wall_offset
        read_head, read_begin, new = HEAD.unpack_from, BEGIN_HEAD.unpack_from, Span.__new__
        names: dict[bytes, str] = {}
        at, length, name_at = 0, len(data), BEGIN_HEAD.size
        latest = 0
        try:
            while at + SMALLEST <= length:
                if data[at] == BEGIN and at + name_at <= length:
                    _, flags, size, time, subject, parent, high, low, thread, name_size = read_begin(data, at)
                    end = at + size
                    if size < name_at + name_size + 4 or end > length or crc32(data[at:end]) != WHOLE:
                        return
                    if subject not in open_spans:
                        span = open_spans[subject] = new(Span)
                        name_end = at + name_at + name_size
                        raw = data[at + name_at : name_end]
                        name = names.get(raw)
                        if name is None:
                            name = names[raw] = raw.decode(errors="replace")
                        span.name = name
                        span.span_id = subject
                        span.start_time = time + offset
                        span.process = process
                        span.thread = thread
                        span._parent = parent
                        span._high = high
                        span._low = low
                        span._flags = flags
                        span._offset = offset
                        span._encoded = data[name_end : end - 4]
                        span._notes = NO_NOTES
                    at = end
                    if time > latest:
                        latest = time
                    continue
                kind, flags, size, time, subject = read_head(data, at)
                end = at + size
                if size < SMALLEST or end > length or crc32(data[at:end]) != WHOLE:
                    return
                item: Item | None
                if kind == END:
                    item = ended = open_spans.pop(subject, None)
                    if ended is not None:
                        self._ended += 1
                        # The anchor that it began under, so that a step of the wall clock is no duration.
                        finish = time + ended._offset
                        ended.end_time = finish if finish > ended.start_time else ended.start_time
                else:
                    item = self._other(kind, flags, time + offset, subject, data[at + HEAD.size : end - 4])
                at = end
                if time > latest and kind != format.EVENT:
                    latest = time
                if item is not None:
                    self._at = base + at
                    yield item
        finally:
            self._at = base + at
            if latest:
                self.last_time = max(self.last_time, latest + offset)

    def _other(self, kind: int, flags: int, time: int, subject: int, payload: bytes) -> Item | None:
        if kind == format.SAMPLE:
            values = format.parse_numbers(payload, len(model.SAMPLE_NUMBERS))
            return model.sample_from_numbers(f"{layout.PROGRAM}-{subject:016x}", time, values)
        if kind in (format.HOST, format.GPU):
            return Reading(
                "host" if kind == format.HOST else "gpu", self.process.host, time, layout.parse_json(payload)
            )
        if kind == format.PROCESS:
            self.process._learn(layout.parse_json(payload))
        elif kind == format.THREAD:
            if len(self.process.threads) < _MAX_THREADS:
                self.process.threads[subject] = payload[: format.MAX_NAME].decode(errors="replace")
        elif span := self.open.get(subject):
            if kind == format.FIRST:
                span._annotate().first = span._annotate().first or (time, payload)
            elif kind == format.FINAL:
                span._annotate().final = time, payload
            elif kind == format.USAGE:
                span._annotate().used = payload
            elif format.ATTRIBUTES <= kind <= format.LINEAGE and len(payload) >= 4:
                text_end = 4 + struct.unpack_from("<I", payload)[0]
                text = payload[4:text_end].decode(errors="replace")
                return _note(span, kind, flags, time, text, attributes.decode(payload[text_end:]))
        return None


def _is_torn(rest: bytes) -> bool:
    """Whether these last bytes are one record that a kill cut short, which is no damage."""
    size = HEAD.unpack_from(rest.ljust(HEAD.size, b"\0"))[2]
    return len(rest.rstrip(b"\0")) < size <= format.MAX_RECORD or not any(rest[: HEAD.size])


def _note(span: Span, kind: int, flags: int, time: int, text: str, values: dict[str, attributes.Value]) -> Mark | None:
    notes = span._annotate()
    if kind == format.ATTRIBUTES:
        if len(notes.attributes) <= 2 * format.MAX_ATTRIBUTES:
            notes.attributes.update(values)
    elif kind == format.STATUS:
        notes.status, notes.description = flags, text
    elif kind == format.RENAME:
        span.name = text[: format.MAX_NAME]
    elif kind == format.LINEAGE:
        notes.lineage = values
    elif kind == format.LINK:
        if len(notes.links) >= format.MAX_EVENTS:
            notes.dropped_links += 1
        elif re.fullmatch("[0-9a-f]{48}", text):
            notes.links.append(Link(int(text[:32], 16), int(text[32:], 16), values))
    else:
        # The newest stay, as in the SDK: the last event is often the exception.
        if len(notes.events) >= format.MAX_EVENTS:
            del notes.events[0]
            notes.dropped_events += 1
        notes.events.append(Event(text, time, values))
        if flags & format.MARK:
            return Mark(text, time, values, span.span_id, span.process, span.thread)
    return None


def last_segment(folder: str, name: str, numbers: list[int]) -> Journal:
    """A journal read from its last segment alone, which has the process's facts and its open spans."""
    journal = Journal(folder, name)
    for _ in journal.read(numbers[-1:]):
        pass
    return journal


def first_facts(folder: str, name: str, number: int) -> Process:
    """The facts that a segment opens with, without reading the rest of it."""
    process = Process(name)
    try:
        data = layout.read_file(layout.segment_path(folder, name, number), 16 << 10, format.RECORDS_AT)
    except OSError:
        return process
    if (size := format.whole_size(data, 0)) and data[0] == format.PROCESS:
        process._learn(layout.parse_json(data[HEAD.size : size - 4]))
    return process
