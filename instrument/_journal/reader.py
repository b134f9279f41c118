"""Parses the segments of one journal, whether its process is long gone or still writing."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from zlib import crc32

from instrument._errors import InstrumentError
from instrument._journal import attributes, format, layout, model
from instrument._journal.format import BEGIN, BEGIN_HEAD, END, HEAD, SMALLEST, WHOLE
from instrument._journal.model import NO_NOTES, Event, Link, Mark, Process, Reading, Sample, Span
from instrument._kernel.refusals import tolerated
from instrument._real import os

Item = Span | Mark | Sample | Reading
Position = tuple[int, int]

# A kind, then flags and a size under 16 MiB.
_RECORD_START = re.compile(b"[\xe1-\xff](?=....\x00)", re.DOTALL)
_MAX_PROBLEMS = 20
_MAX_THREADS = 10_000


class NewerFormat(InstrumentError):
    def __init__(self, path: str, version: int) -> None:
        super().__init__(
            f"{path} has format version {version}, and this release reads up to {format.VERSION}. "
            "Upgrade instrument to read it."
        )

    def __reduce__(self) -> tuple[type[InstrumentError], tuple[object, ...]]:
        return InstrumentError, self.args


class Reader:
    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self.process = Process(name)
        self.open: dict[int, Span] = {}
        self.problems: list[str] = []
        self.last_time = 0
        """When the journal was last written, as far as it has been read."""
        self.incomplete = False
        """Part of the latest segment is missing, so a span that is open here may well have ended."""
        self.clock_ahead = 0
        """How far its host's wall clock is ahead of the run's. Every time is corrected by this."""
        self._number = self._at = 0
        self._done = True
        self._wall_offset: int | None = None
        self._ended = self._missing = self._lost = 0
        self._doubtful: dict[int, Span] = {}
        self._followed = False
        self._threads: dict[int, int] = {}

    @property
    def position(self) -> Position:
        """Just past the last record that was read."""
        return self._number, self._at

    @property
    def dropped(self) -> int:
        """Spans that ended and are not in what was read: retention, damage or a full disk took them."""
        return self._missing + self._lost

    def peek(self, number: int) -> Process:
        """Learn the facts that a segment opens with, without reading the rest of it."""
        path = layout.segment_path(self.folder, self.name, number)
        with tolerated():
            data = layout.read_file(path, 4096, format.RECORDS_AT)
            if len(data) >= HEAD.size and len(data) < (size := HEAD.unpack_from(data)[2]) <= format.MAX_RECORD:
                data = layout.read_file(path, size, format.RECORDS_AT)
            if (size := format.whole_size(data, 0)) and data[0] == format.PROCESS:
                self._other(format.PROCESS, 0, 0, 0, data[HEAD.size : size - 4])
        return self.process

    def read_segments(self, numbers: list[int], progress: Callable[[], object] | None = None) -> Iterator[Item]:
        """What has been written since the last call, given the segments that there are now.

        A span comes when it ends. Those that have not ended are in `open`.
        """
        if not self._done:
            yield from self._read_segment(sealed=bool(numbers) and numbers[-1] > self._number)
        for number in numbers:
            if number > self._number:
                yield from self._begin_segment(number, sealed=number != numbers[-1])
                if progress:
                    progress()

    def _begin_segment(self, number: int, sealed: bool) -> Iterator[Item]:
        whole_so_far, end = not self.incomplete and number == self._number + 1, self._at
        previous, self._number, self._at = self._number, number, format.RECORDS_AT
        self._done = self.incomplete = True
        try:
            header = self._read_header()
        except OSError as error:
            return self._unreadable(error)
        if header is None and self._wall_offset is None:
            return  # With no anchor, its times mean nothing.
        size, self._wall_offset, spans_before, previous_end = header or (0, self._wall_offset, 0, 0)
        if whole_so_far and end < previous_end:
            self._problem(f"lacks its records from offset {end}", previous)
        if not whole_so_far or end < previous_end:
            self._missing = max(self._missing, spans_before - self._ended)
            self._doubt_open_spans()
        self._done = self.incomplete = self._followed = False
        self._lost = 0
        yield from self._read_segment(sealed, size)

    def _doubt_open_spans(self) -> None:
        """Some may have ended in the gap. The next segment restates the others."""
        self._doubtful = self.open.copy()
        self.open.clear()

    def _read_segment(self, sealed: bool, size: int = 0) -> Iterator[Item]:
        path = layout.segment_path(self.folder, self.name, self._number)
        try:
            self._read_lost(path)
            if size and (actual := os.path.getsize(path)) < size:
                self._problem(f"is truncated: {actual} of {size} bytes")
                self.incomplete |= any(layout.read_file(path, SMALLEST, max(0, actual - SMALLEST)))
            # A follower comes by often: spare it a megabyte of zeros when nothing is new.
            if not self._followed or sealed or any(layout.read_file(path, SMALLEST, self._at)):
                yield from self._read_records(path, sealed)
                self._followed = True
        except OSError as error:
            self._unreadable(error)

    def _unreadable(self, error: OSError) -> None:
        self._done = self.incomplete = True
        # If retention took it, the next header tells how many spans went with it.
        if not isinstance(error, FileNotFoundError):
            self._problem(f"cannot be read ({error.strerror})")

    def _read_records(self, path: str, sealed: bool) -> Iterator[Item]:
        # The writer may be in mid-store, so bytes count as damaged only if an earlier look had seen them.
        seen = 0
        while True:
            base = self._at
            data = layout.read_file(path, format.MAX_RECORD, base)
            at_the_end, budget = len(data) < format.MAX_RECORD, 32 * len(data)
            yield from self._records(data, base)
            while self._at < seen and (at_the_end or self._at == base):
                found, budget = _find_record(data, self._at - base + 1, budget)
                if not found:
                    if sealed or not _is_torn(data[self._at - base :]):
                        self._problem(f"is damaged from offset {self._at}")
                        self.incomplete = True
                    return
                self._problem(f"has {base + found - self._at} damaged bytes at offset {self._at}")
                self._at, self.incomplete = base + found, True
                yield from self._records(data, base)
            if data.count(0, self._at - base) < len(data) - (self._at - base):
                seen = base + len(data.rstrip(b"\0"))
            elif at_the_end or self._at == base:
                return

    def _read_header(self) -> tuple[int, int, int, int] | None:
        path = layout.segment_path(self.folder, self.name, self._number)
        data = layout.read_file(path, format.LOST_AT)
        if len(data) < format.LOST_AT or not data.startswith(format.MAGIC):
            self._problem("is not a journal segment")
            return None
        _, version, size, wall_offset, spans_before, previous_end = format.HEADER.unpack_from(data)
        if crc32(data) != WHOLE or not version:
            self._problem("has a damaged header")
            return None
        if version > format.VERSION:
            raise NewerFormat(path, version)
        return size, wall_offset, spans_before, previous_end

    def _read_lost(self, path: str) -> None:
        for _ in range(5):  # The writer may be changing them.
            data = layout.read_file(path, format.RECORDS_AT - format.LOST_AT, format.LOST_AT)
            if len(data) > format.LOST.size and crc32(data) == WHOLE:
                records, self._lost = format.LOST.unpack_from(data)
                self.incomplete = self.incomplete or records > 0
                return
        self._problem("has a damaged header")

    def _problem(self, what: str, number: int = 0) -> None:
        problem = f"{layout.segment_path('', self.name, number or self._number)} {what}"
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)

    def _records(self, data: bytes, base: int) -> Iterator[Item]:
        """The hot loop of every report and export: spans are dealt with inline."""
        open_spans, doubtful, process, threads = self.open, self._doubtful, self.process, self._threads
        offset = (self._wall_offset or 0) - self.clock_ahead
        read_head, read_begin, new = HEAD.unpack_from, BEGIN_HEAD.unpack_from, Span.__new__
        names: dict[bytes, str] = {}
        at, length, name_at = self._at - base, len(data), BEGIN_HEAD.size
        latest = 0
        try:
            while at + SMALLEST <= length:
                if data[at] == BEGIN and at + name_at <= length:
                    _, flags, size, time, subject, parent, high, low, thread, name_size = read_begin(data, at)
                    end = at + size
                    if size < name_at + name_size + 4 or end > length or crc32(data[at:end]) != WHOLE:
                        return
                    if doubtful and subject in doubtful:
                        open_spans[subject] = doubtful.pop(subject)
                    elif subject not in open_spans:
                        span = open_spans[subject] = new(Span)
                        name_end = at + name_at + name_size
                        raw = data[at + name_at : name_end]
                        name = names.get(raw)
                        if name is None:
                            name = names[raw] = raw.decode(errors="replace")[: format.MAX_NAME]
                        span.name = name
                        span.span_id = subject
                        span.start_time = time + offset
                        span.process = process
                        span.thread = threads.get(thread, thread) if threads else thread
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
                    item = ended = open_spans.pop(subject, None) or doubtful.pop(subject, None)
                    if ended is None:
                        self._missing += 1
                    else:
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
            model.learn(self.process, facts := layout.parse_json(payload))
            if "start_time" in facts and self.process.start_time is not None:
                self.process.start_time -= self.clock_ahead
        elif kind == format.THREAD:
            self._name_thread(subject, payload[: format.MAX_NAME].decode(errors="replace"))
        elif span := self.open.get(subject):
            if kind == format.FIRST and not payload:
                span._annotate().shares |= flags
            elif kind == format.FIRST:
                span._annotate().first = span._annotate().first or (time, payload)
            elif kind == format.FINAL:
                span._annotate().final = time, payload
            elif kind == format.USAGE:
                span._annotate().used = payload
            elif kind == format.ORIGIN:
                span._annotate().origin = flags, payload[4:]
            elif format.ATTRIBUTES <= kind <= format.LINEAGE and len(payload) >= 4:
                text_end = 4 + struct.unpack_from("<I", payload)[0]
                text = payload[4:text_end].decode(errors="replace")
                return _note(span, kind, flags, time, text, attributes.decode(payload[text_end:]))
        return None

    def _name_thread(self, ident: int, name: str) -> None:
        """The system reuses the id of a thread that has ended, so a later thread gets a count above its 48 bits."""
        names, key = self.process.threads, self._threads.get(ident, ident)
        if names.get(key, name) != name:
            key = self._threads[ident] = ident + (len(names) << 48)
        if len(names) < _MAX_THREADS:
            names[key] = name


def _find_record(data: bytes, start: int, budget: int) -> tuple[int, int]:
    """Where the next whole record is, or 0, and what is left of a budget of bytes to sum."""
    for match in _RECORD_START.finditer(data, start, len(data) - SMALLEST + 6):
        at = match.start()
        size = HEAD.unpack_from(data, at)[2]
        if at + size <= len(data):
            if (budget := budget - size) < 0:
                break
            if format.whole_size(data, at):
                return at, budget
    return 0, budget


def _is_torn(rest: bytes) -> bool:
    """Whether these last bytes are one record that a kill cut short, which is no damage."""
    size = HEAD.unpack_from(rest.ljust(HEAD.size, b"\0"))[2]
    return len(rest.rstrip(b"\0")) < max(size, SMALLEST) <= format.MAX_RECORD or not any(rest[: HEAD.size])


def _note(span: Span, kind: int, flags: int, time: int, text: str, values: dict[str, attributes.Value]) -> Mark | None:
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
        elif re.fullmatch("[0-9a-f]{48}", text):
            notes.links.append(Link(int(text[:32], 16), int(text[32:], 16), values))
            notes.link_flags[notes.links[-1][:2]] = flags
    else:
        # The newest stay, as in the SDK: the last event is often the exception.
        if len(notes.events) >= format.MAX_EVENTS:
            del notes.events[0]
            notes.dropped_events += 1
        text = text[: format.MAX_NAME]
        notes.events.append(Event(text, time, values))
        if flags & format.MARK:
            return Mark(text, time, values, span.span_id, span.process, span.thread)
    return None


def count_spans(folder: str, name: str, number: int) -> int:
    """All the spans that a journal has ever held, from its last segment and without building any."""
    data = layout.read_file(layout.segment_path(folder, name, number), 4 * format.MAX_RECORD)
    if len(data) < format.RECORDS_AT or crc32(data[: format.LOST_AT]) != WHOLE:
        return 0
    at, begun = format.RECORDS_AT, set()
    while at + SMALLEST <= len(data) and (head := HEAD.unpack_from(data, at))[2] >= SMALLEST:
        if head[0] == BEGIN:
            begun.add(head[4])
        at += head[2]
    before: int = format.HEADER.unpack_from(data)[4] + format.LOST.unpack_from(data, format.LOST_AT)[1]
    return before + len(begun)


def claimed_version(path: str) -> int:
    """The format version that a segment starts with, whether or not its header is whole. 0 if it has none."""
    try:
        data = layout.read_file(path, len(format.MAGIC) + 4)
    except OSError:
        return 0
    return int.from_bytes(data[len(format.MAGIC) :], "little") if data.startswith(format.MAGIC) else 0
