"""The loop over records: it keeps the open spans, and adds each that ends to its node.

This file runs as plain Python, and Cython compiles it with the types in `scanner.pxd`. The journals take turns in
order of time, so a child in another process finds its parent open just as a child in the same thread does. Where
that fails, or a parent is renamed, the scanner leaves `Hints`, and a second walk with those gets it right.
"""

from __future__ import annotations

from array import array
from collections import deque
from heapq import heappop, heappush, heappushpop
from typing import TYPE_CHECKING, Any

from instrument._journal import engine, format
from instrument._journal.model import Span, notes_of
from instrument._recording.scan import kept
from instrument._recording.scan.fields import *  # noqa: F403
from instrument._recording.scan.totals import Node, UsageTotals

if TYPE_CHECKING:
    from instrument._recording.scan.source import Source

# ruff: noqa: F405
NEVER = (1 << 63) - 1
DONE = -1
BATCH_ROWS, BATCH_COLUMNS = 1 << 15, 7
_DONE, _ROWS = DONE, BATCH_ROWS
# A time or an anchor beyond this comes only from a foreign recording. Below it, their sum cannot overflow.
_LATEST = FARTHEST = (1 << 62) - 1
_BEGIN, _END, _EVENT, _STATUS, _RENAME = format.BEGIN, format.END, format.EVENT, format.STATUS, format.RENAME
_USAGE, _SAMPLE, _GPU, _MARK = format.USAGE, format.SAMPLE, format.GPU, format.MARK
_ATTRIBUTES, _SMALLEST = format.ATTRIBUTES, format.SMALLEST
# Offsets in any record, then in a begin, then in a note.
_FLAGS_AT, _SIZE_AT, _TIME_AT, _SUBJECT_AT = 1, 2, 6, 14
_PARENT_AT, _HIGH_AT, _LOW_AT, _THREAD_AT, _NAME_SIZE_AT, _NAME_AT = 22, 30, 38, 46, 54, 56
_TEXT_SIZE_AT, _TEXT_AT = 22, 26
_ERROR = 2
_MOST_INTERVALS, _MOST_NOTES, _MOST_FAILED_CHILDREN, _LONGEST_MESSAGE = 256, 256, 16, 1000
_DEEPEST_EARLY = 200
_ENGINE_KEY, _GPU_KEY = engine.NAME.encode(), f"{format.USAGE_PREFIX}gpu_".encode()
_make_call = tuple.__new__
_Call = kept.Call
_NO_NODE: Any = None


def _moment(recorded: int, offset: int) -> int:
    """A record's time on the run's clock. It is negative if it cannot be right."""
    return recorded + offset if -_LATEST <= recorded <= _LATEST else -1


class Hints:
    """What one walk learns for the next, by span id."""

    def __init__(self) -> None:
        self.missed: dict[int, int] = {}
        """Parents that were not open as a child began, and how many such children each has."""
        self.early: dict[int, tuple[str, bytes, int]] = {}
        """Spans that are needed before they begin, as when clocks differ: their journal, begin record and anchor."""
        self.names: dict[int, str] = {}
        """Spans that were renamed after they had children."""


class Interval:
    """A stretch of time in which children ran. They are linked from the latest backwards, and never touch."""

    __slots__ = ("before", "end", "start")
    start: int
    end: int
    before: Interval | None


class Frame:
    """A span that is open, or has ended and may yet hear from its children."""

    id: int
    cursor: Cursor
    parent: Frame | None
    node: Node
    start: int
    end: int
    """Until it has ended, the end of what is being read."""
    offset: int
    data: bytes
    at: int
    """Where its begin record is in `data`."""
    floor: int
    """What its children covered before this is settled."""
    since: int
    """From when at least one child has been open."""
    notes: list[bytes] | None
    usage: bytes | None
    latest: Interval | None
    failed_children: set[tuple[str, str]] | None
    covered: int
    intervals: int
    active: int
    flags: int
    failed: bool
    ended: bool
    counted: bool
    has_children: bool
    doubtful: bool
    detached: bool

    def reset(self) -> None:
        self.parent = self.notes = self.usage = self.latest = self.failed_children = None
        self.covered = self.intervals = self.active = self.since = 0
        self.failed = self.ended = self.counted = self.has_children = False
        self.doubtful = self.detached = False

    def cover(self, start: int, end: int) -> None:
        """Add a child's time to the union of all its children's."""
        if start < self.floor:
            start = self.floor
        if end > self.end:
            end = self.end
        if end <= start:
            return
        later, found, before = None, self.latest, self.covered
        while found is not None and found.start > end:
            later, found = found, found.before
        while found is not None and found.end >= start:
            start, end = min(start, found.start), max(end, found.end)
            self.covered -= found.end - found.start
            self.intervals -= 1
            found = found.before
        new = Interval.__new__(Interval)
        new.start, new.end, new.before = start, end, found
        self.covered += end - start
        self.intervals += 1
        if later is None:
            self.latest = new
        else:
            later.before = new
        if self.counted:
            self.node.self_ns -= self.covered - before
        if self.intervals > _MOST_INTERVALS:
            self.intervals = 0  # Settling covers too.
            self.settle(_MOST_INTERVALS // 2)

    def settle(self, keep: int) -> None:
        """Forget all but the latest intervals. Only a child that is recorded long after the fact could need more."""
        if self.active and self.latest is not None:
            self.cover(self.since, self.latest.end)
        found, count = self.latest, 1
        while found is not None and count < keep:
            found, count = found.before, count + 1
        self.intervals = count
        if found is not None and found.before is not None:
            self.floor, found.before = found.before.end, None

    def cut(self, end: int) -> None:
        self.end, found = end, self.latest
        while found is not None and found.start >= end:
            self.covered -= found.end - found.start
            self.intervals -= 1
            found = self.latest = found.before
        if found is not None and found.end > end:
            self.covered -= found.end - end
            found.end = end

    def begin_record(self) -> bytes:
        return self.data[self.at : self.at + u32(self.data, self.at + _SIZE_AT)]

    def thread(self) -> int:
        return u64(self.data, self.at + _THREAD_AT)

    def call(self, end: int) -> kept.Call:
        records, thread = self.begin_record(), self.thread()
        if self.notes is not None:
            records += b"".join(self.notes)
        source = self.cursor.source
        return _make_call(_Call, (source.process, source.thread_key(thread), self.offset, end, records))


class Cursor:
    """The scanner's place in one journal. Its source supplies the bytes."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        self.name = name
        self.open: dict[int, Frame] = {}
        self.data, self.at = b"", 0
        self.offset = 0
        """What turns the times in `data` into those of the run."""
        self.latest = self.ended = self.missing = 0
        self.gap_end = 0
        """Records were lost before this moment."""
        self.last_end = 0
        self.peak = 0.0
        self.clock = 0
        self.above: Cursor | None = None
        """Where the last parent in another journal was found."""
        self.innermost: Frame | None = None


class Scanner:
    def __init__(self, root: Node, hints: Hints, since: int, until: int) -> None:
        self.root = root
        self.since, self.until = since, until
        self.given, self.found = hints, Hints()
        self.cursors: dict[str, Cursor] = {}
        self.busy: dict[Cursor, None] = {}
        """Those that may have open spans."""
        self.gone: dict[int, Frame] = {}
        """Spans that have ended, and that later spans name as their parent."""
        self.folded: dict[int, Node] = {}
        """The same, for those that ended in an earlier fold."""
        self.killed: list[tuple[Node, kept.Call]] = []
        """Spans that ended, and say that a signal killed their command."""
        self.horizon = NEVER
        """A record from after this moment has a wrong time, and does not hold up its journal."""
        self.remember = 0
        """The length of each node's `recent`."""
        self.crossing: Any = None
        """Called with a parent and its child on another clock."""
        self.rows = -1
        """How many single calls are in the batch, or -1 if none are wanted."""
        self.columns: Any = None
        self.nodes: list[Node] = []
        self.owners: list[Any] = []
        self.details: dict[int, kept.Call] = {}
        self._turns: list[tuple[int, int, Any]] = []
        self._opening = 0

    def schedule(self, time: int, feed: Any) -> None:
        """Add a cursor, or anything else with `advance(limit)`, which returns its next time or `DONE`."""
        heappush(self._turns, (time, len(self._turns), feed))

    def new_batch(self) -> None:
        self.columns = array("Q", bytes(8 * BATCH_COLUMNS * BATCH_ROWS))
        self.rows, self.nodes, self.owners, self.details = 0, [], [], {}

    def run(self, stop: int) -> bool:
        """Read what happened until `stop`. Returns False if it paused because the batch is full."""
        turns = self._turns
        turn = heappop(turns) if turns else None
        while turn is not None:
            time, feed = turn[0], turn[2]
            if time > stop or self.rows == _ROWS:
                heappush(turns, turn)
                return time > stop
            limit = turns[0][0] if turns else stop
            limit = min(limit, stop)
            time = self._advance(feed, limit) if type(feed) is Cursor else feed.advance(limit)
            if time != _DONE:
                turn = heappushpop(turns, (time, turn[1], feed))
            elif turns:
                turn = heappop(turns)
            else:
                break
        return True

    def _advance(self, cursor: Cursor, limit: int) -> int:
        while True:
            time = self._scan(cursor, limit)
            if time != _DONE or not cursor.source.refill():
                return time

    def _scan(self, cursor: Cursor, limit: int) -> int:
        """Returns the time of the record that must wait, or `DONE` at the end of the whole records."""
        data, at = cursor.data, cursor.at
        length = len(data)
        while at + _SMALLEST <= length:
            kind, size = u8(data, at), u32(data, at + _SIZE_AT)
            if size < _SMALLEST or size > length - at:
                break
            recorded = i64(data, at + _TIME_AT)
            time = _moment(recorded, cursor.offset)
            begins = kind == _BEGIN and at + _NAME_AT <= length
            if (begins or kind == _END) and (limit < time <= self.horizon or self.rows == _ROWS):
                return max(time, 0)
            if begins and size < _NAME_AT + u16(data, at + _NAME_SIZE_AT) + 4:
                break
            if not is_whole(data, at, at + size):
                break
            key = u64(data, at + _SUBJECT_AT)
            if begins:
                self._begin(cursor, key, data, at, cursor.offset)
            elif kind == _END:
                frame = cursor.open.pop(key, None)
                if frame is None:
                    cursor.missing += 1
                else:
                    cursor.ended += 1
                    # The anchor that it began under, so that a step of the wall clock is no duration.
                    self.end(frame, _moment(recorded, frame.offset))
            else:
                frame = None if _SAMPLE <= kind <= _GPU else cursor.open.get(key)
                if frame is None:
                    cursor.source.other(data[at : at + size])
                else:
                    self.note(frame, data[at : at + size])
            if time > cursor.latest and kind != _EVENT:
                cursor.latest = time
            cursor.at = at = at + size
        return _DONE

    def _begin(self, cursor: Cursor, key: int, data: bytes, at: int, offset: int) -> Frame:
        frame = self.frame(cursor, data, at, offset)
        known = cursor.open.setdefault(key, frame)
        if known is not frame:
            # Restated. The older segment's bytes can now go.
            known.doubtful = False
            if known.start == frame.start and known.offset == offset:
                known.data, known.at = data, at
            return known
        number, parent = u64(data, at + _PARENT_AT), cursor.innermost
        above = self.root
        if not number or number == frame.id:
            parent = None
        elif parent is None or parent.id != number or parent.ended:
            parent = cursor.open.get(number)
            if parent is None:
                parent = self._find_parent(cursor, number)
            if parent is None and self.folded:
                above = self.folded.get(number, above)
        if parent is not None and parent.node is None:
            parent = None  # Repeated ids can make a cycle.
        if parent is not None:
            above, frame.parent, parent.has_children = parent.node, parent, True
            if not parent.active or frame.start < parent.since:
                parent.since = frame.start
            parent.active += 1
        if self.given.names and key in self.given.names:
            frame.node = above.child(self.given.names[key])
        else:
            frame.node = above.child_at(data, at + _NAME_AT, u16(data, at + _NAME_SIZE_AT))
        if self.found.missed and key in self.found.missed:
            self._note_early(frame)
        if self.given.early:
            self.given.early.pop(key, None)
        cursor.innermost = frame
        return frame

    def frame(self, cursor: Cursor, data: bytes, at: int, offset: int) -> Frame:
        """For a begin record that is known to be whole. It has no parent or node yet."""
        frame = Frame.__new__(Frame)
        frame.reset()
        recorded = i64(data, at + _TIME_AT)
        frame.id, frame.flags = u64(data, at + _SUBJECT_AT), u8(data, at + _FLAGS_AT)
        frame.cursor, frame.data, frame.at, frame.offset = cursor, data, at, offset
        frame.start = _moment(recorded, offset)
        frame.floor, frame.end, frame.node = max(frame.start, self.since), self.until, _NO_NODE
        return frame

    def _find_parent(self, cursor: Cursor, key: int) -> Frame | None:
        """Among the spans of other journals, those that have ended, and those that are yet to begin."""
        frame = None if cursor.above is None else cursor.above.open.get(key)
        if frame is not None:
            return frame
        if key in self.gone:
            self.given.missed[key] = left = self.given.missed.get(key, 0) - 1
            return self.gone[key] if left or self.remember else self.gone.pop(key)
        if key not in self.found.missed or key in self.found.early:
            for other in self.busy:
                frame = other.open.get(key)
                if frame is not None:
                    cursor.above = other
                    return frame
        if key in self.given.early and self._opening < _DEEPEST_EARLY:
            name, record, offset = self.given.early.pop(key)
            if name in self.cursors:
                other = self.cursors[name]
                self.busy[other] = None
                self._opening += 1
                frame = self._begin(other, key, record, 0, offset)
                self._opening -= 1
                return frame
        if key not in self.folded:
            self.found.missed[key] = self.found.missed.get(key, 0) + 1
        return None

    def _note_early(self, frame: Frame | None) -> None:
        while frame is not None and not frame.ended and frame.id not in self.found.early:
            self.found.early[frame.id] = (frame.cursor.name, frame.begin_record(), frame.offset)
            frame = frame.parent

    def note(self, frame: Frame, record: bytes) -> None:
        kind, size = u8(record, 0), len(record)
        if frame.notes is None:
            frame.notes = [record]
        else:
            frame.notes.append(record)
            if len(frame.notes) > _MOST_NOTES and (self.rows < 0 or len(frame.notes) > 16 * _MOST_NOTES):
                frame.notes = kept.compact(frame.notes)
        if kind == _USAGE:
            frame.usage = record
        elif kind == _STATUS and size >= _SMALLEST + 4:
            frame.failed = u8(record, _FLAGS_AT) == _ERROR
        elif kind == _RENAME and size >= _SMALLEST + 4 and frame.id not in self.given.names:
            text = record[_TEXT_AT : min(size - 4, _TEXT_AT + u32(record, _TEXT_SIZE_AT))]
            name = text.decode("utf-8", "replace")[: format.MAX_NAME]
            if name != frame.node.name and frame.node.parent is not None:
                frame.node = frame.node.parent.child(name)
                if frame.has_children:
                    self.found.names[frame.id] = name

    def end(self, frame: Frame, end: int) -> None:
        """Add a span to its node. Its children may still be open."""
        parent, cursor, start = frame.parent, frame.cursor, frame.start
        frame.ended, frame.parent = True, None
        cursor.innermost = parent if parent is not None and parent.cursor is cursor else None
        if parent is not None and not frame.detached:
            parent.active -= 1
        if self.given.missed and frame.id in self.given.missed:
            self.gone[frame.id] = frame
            frame.data, frame.at = frame.begin_record(), 0
        if start < 0 or end < 0 or frame.flags & _MARK:
            return
        end = max(start, end)
        if parent is not None:
            parent.cover(start, end)
            if parent.cursor.clock != cursor.clock and self.crossing is not None:
                self.crossing(parent, frame, end)
        node = frame.node
        if self.remember:
            if node.recent is None:
                node.recent = deque(maxlen=self.remember)
            node.recent.append(frame.id)
        if start > self.until or end < self.since:
            return
        frame.counted = True
        frame.cut(min(end, self.until))
        node.add(max(start, self.since), frame.end, end - start, frame.covered)
        if frame.end > cursor.last_end:
            cursor.last_end = frame.end
        if max(start, self.since) < cursor.gap_end:
            node.doubt_ns += min(frame.end, cursor.gap_end) - max(start, self.since)
        if end - start > node.bar:
            node.add_slow(end - start, frame.call(end))
        if frame.usage is not None:
            self._add_usage(frame, frame.usage)
        if frame.failed:
            self._add_failure(frame, parent, end)
        if self.rows >= 0:
            self._add_row(frame, end)
        frame.notes = None

    def _add_usage(self, frame: Frame, record: bytes) -> None:
        node, cursor = frame.node, frame.cursor
        if node.used is None:
            node.used = UsageTotals()
        peak = node.used.add(record, cursor.name, frame.start)
        if peak > cursor.peak:
            cursor.peak = peak
        records = frame.begin_record()
        for note in frame.notes or ():
            if u8(note, 0) == _ATTRIBUTES:
                records += note
        if _ENGINE_KEY in records:
            node.engine_tasks += 1
        if _GPU_KEY in records:
            node.add_gpu_caveats(frame.call(frame.end).span())

    def _add_failure(self, frame: Frame, parent: Frame | None, end: int) -> None:
        call = frame.call(end)
        span = call.span()
        kind = failure_of(span)
        frame.node.errors += 1
        if span.killed:
            frame.node.killed += 1
            self.killed.append((frame.node, call))
        else:
            frame.node.add_failure(kind, call, frame.failed_children is None or kind not in frame.failed_children)
        if parent is not None:
            if parent.failed_children is None or len(parent.failed_children) >= _MOST_FAILED_CHILDREN:
                parent.failed_children = set()
            parent.failed_children.add(kind)

    def _add_row(self, frame: Frame, end: int) -> None:
        data, at, row = frame.data, frame.at, self.rows
        self.columns[row] = frame.id
        self.columns[_ROWS + row] = u64(data, at + _PARENT_AT)
        self.columns[2 * _ROWS + row] = u64(data, at + _HIGH_AT)
        self.columns[3 * _ROWS + row] = u64(data, at + _LOW_AT)
        self.columns[4 * _ROWS + row] = frame.start
        self.columns[5 * _ROWS + row] = end
        self.columns[6 * _ROWS + row] = frame.cursor.source.thread_key(frame.thread())
        self.nodes.append(frame.node)
        self.owners.append(frame.cursor.source.process)
        if frame.notes is not None or u32(data, at + _SIZE_AT) > _NAME_AT + u16(data, at + _NAME_SIZE_AT) + 4:
            self.details[row] = frame.call(end)
        self.rows += 1

    def node_at(self, cursor: Cursor, thread: int, time: int) -> Node | None:
        """The innermost span that is open on a thread. If coroutines have several open, their common ancestor.

        Thread 0 stands for any. Spans that began after `time` do not count.
        """
        frames = []
        parents = set()
        for frame in cursor.open.values():
            if (not thread or frame.thread() == thread) and frame.start <= time and not frame.flags & _MARK:
                frames.append(frame)
                parents.add(frame.parent)
        common = None
        for frame in frames:
            if frame not in parents:
                node = frame.node
                if common is not None:
                    while node is not common and node.parent is not None and common.parent is not None:
                        if node.depth > common.depth:
                            node = node.parent
                        else:
                            common = common.parent
                    node = node if node is common else self.root
                common = node
        return common


def failure_of(span: Span) -> tuple[str, str]:
    """The type and message of a failed span's error."""
    kind, message = span.error_type, notes_of(span).description
    for event in reversed(span.events):
        if event.name == "exception" and kind in (None, event.attributes.get("exception.type")):
            kind = str(event.attributes.get("exception.type", ""))
            message = str(event.attributes.get("exception.message", ""))
            break
    return (kind or "")[:_LONGEST_MESSAGE], message[:_LONGEST_MESSAGE]
