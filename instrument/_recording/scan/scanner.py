"""The loop over records: it opens a span at its begin record, and adds it to its node at its end record.

This file runs as plain Python, and Cython compiles it with the types in `scanner.pxd`. The journals take turns in
order of time, so a child in another process finds its parent open, just as a child in the same thread does. Where that
fails, or a parent is renamed after it had children, the scanner leaves `Hints`, and a second walk gets it right.
"""

from __future__ import annotations

from array import array
from collections import deque
from heapq import heappop, heappush, heappushpop
from typing import Any

from instrument._journal import decode, engine, format, segments
from instrument._recording import table
from instrument._recording.scan import kept
from instrument._recording.scan.fields import *  # noqa: F403
from instrument._recording.scan.open_spans import Cursor, OpenSpan, Stage
from instrument._recording.scan.totals import MAX_DEPTH, Node, UsageTotals

# ruff: noqa: F405
NEVER = (1 << 63) - 1
LATEST = (1 << 62) - 1
"""A time or an anchor beyond this comes only from a foreign recording. Below it, their sum cannot overflow."""
DONE = -1
"""In place of the time of a next turn."""
BATCH_ROWS = 1 << 15

# Compiled code keeps these in C variables, which other modules cannot import. Hence the copies.
_LATEST, _DONE, _BATCH_ROWS = LATEST, DONE, BATCH_ROWS
_OPEN, _DOUBTFUL, _ORPHANED, _ENDED, _COUNTED = map(int, Stage)
_BEGIN, _END, _EVENT, _STATUS, _RENAME = format.BEGIN, format.END, format.EVENT, format.STATUS, format.RENAME
_ATTRIBUTES, _FIRST, _FINAL, _USAGE = format.ATTRIBUTES, format.FIRST, format.FINAL, format.USAGE
_SAMPLE, _GPU, _MARK, _SMALLEST = format.SAMPLE, format.GPU, format.MARK, format.SMALLEST
_FAILED_ROW = table.FAILED
# The offsets of any record's fields, and of a begin record's name.
_FLAGS_AT, _SIZE_AT, _TIME_AT, _SUBJECT_AT, _NAME_SIZE_AT = 1, 2, 6, 14, 54
_SMALLEST_BEGIN = format.BEGIN_HEAD.size + format.CHECKSUM.size
_SMALLEST_NOTE = format.NOTE_HEAD.size + format.CHECKSUM.size
_STATUS_ERROR = 2
_MOST_NOTES, _MOST_NOTES_FOR_ROWS = 256, 4 * format.MAX_EVENTS
_MOST_CHILD_ERRORS, _MOST_SPARES, _DEEPEST_EARLY = 16, 64, 200
_ENGINE_KEY, _GPU_KEY = engine.NAME.encode(), f"{format.USAGE_PREFIX}gpu_".encode()


def _moment(recorded: int, offset: int) -> int:
    """A record's time on the run's clock. It is negative if it cannot be right."""
    return recorded + offset if -_LATEST <= recorded <= _LATEST else -1


class Hints:
    """What one walk learns for the next, by span id."""

    def __init__(self) -> None:
        self.missed: dict[int, int] = {}
        """Parents that were not open when a child began, each with the number of such children."""
        self.early: dict[int, tuple[str, bytes, int]] = {}
        """Parents that begin after a child, as when clocks differ: their journal, begin record and offset."""
        self.renamed: dict[int, str] = {}
        """Spans that were renamed after they had children, each with its last name."""


class Rows:
    """Collects single calls, a batch at a time."""

    def __init__(self, options: table.RowOptions) -> None:
        self.keeps_edges = options.edges
        self.marks_left = options.most_marks
        self._numbers: Any = array("Q", bytes(8 * table.NUMBER_COLUMNS * BATCH_ROWS))
        """One column after the other, in the order of `Table.numbers`."""
        self._start_batch()

    def _start_batch(self) -> None:
        self.count = 0
        self._nodes: list[Node] = []
        self._processes: list[Any] = []
        self._details: list[Any] = [None] * BATCH_ROWS
        self._marks: list[Any] = []

    def take(self) -> table.Table:
        """The rows since the last call."""
        numbers = memoryview(self._numbers).cast("B")
        starts = range(0, len(numbers), 8 * BATCH_ROWS)
        columns = [array("Q", numbers[start : start + 8 * self.count].tobytes()) for start in starts]
        batch = table.Table(columns, self._nodes, self._processes, self._details[: self.count], self._marks)
        self._start_batch()
        return batch

    def add(self, span: OpenSpan, end: int) -> None:
        row = self.count
        self._numbers[row] = span.id
        self._numbers[_BATCH_ROWS + row] = span.parent_id()
        self._numbers[2 * _BATCH_ROWS + row] = span.trace_high()
        self._numbers[3 * _BATCH_ROWS + row] = span.trace_low()
        self._numbers[4 * _BATCH_ROWS + row] = span.start
        self._numbers[5 * _BATCH_ROWS + row] = end
        self._numbers[6 * _BATCH_ROWS + row] = span.thread
        self._numbers[7 * _BATCH_ROWS + row] = span.flags | (_FAILED_ROW if span.failed else 0)
        self._nodes.append(span.node)
        self._processes.append(span.cursor.process)
        if span.rare_path is not None:
            self._details[row] = table.Detail(self._records(span), span.usage, span.rare_path)
        elif span.usage is not None:
            self._details[row] = table.Detail(self._records(span), span.usage)
        elif span.notes is not None or span.began_with_attributes():
            self._details[row] = self._records(span)
        self.count += 1

    def _records(self, span: OpenSpan) -> bytes:
        records = [span.begin_record()]
        for note in span.notes or ():
            kind = u8(note, 0)
            if kind != _USAGE and (self.keeps_edges or not _FIRST <= kind <= _FINAL):
                records.append(note)
        return b"".join(records)

    def add_mark(self, span: OpenSpan, event: bytes | None) -> None:
        """A mark is an event of the span that was open, or else a span of its own."""
        if event is None:
            mark: Any = decode.as_mark(span.call(span.start).span())
        else:
            holder = decode.whole_span(span.begin_record(), span.cursor.process, span.thread, span.offset, span.start)
            mark = decode.add_note(holder, segments.parse(event), span.cursor.offset)
        self._marks.append(mark)
        self.marks_left -= 1


class Scanner:
    def __init__(self, root: Node, hints: Hints, since: int, until: int) -> None:
        """Only the time between `since` and `until` is counted. The scanner uses its hints up."""
        self.root = root
        self.since, self.until = since, until
        self.given, self.found = hints, Hints()
        self.cursors: dict[str, Cursor] = {}
        self.busy: dict[Cursor, None] = {}
        """The cursors that may have open spans."""
        self.ended_parents: dict[int, OpenSpan] = {}
        """Spans that have ended, and that later spans name as their parent."""
        self.folded_parents: dict[int, Node] = {}
        """The nodes of spans that an earlier fold counted, in case they get children."""
        self.killed: list[tuple[Node, kept.Kept]] = []
        """Spans that ended, and say that a signal killed their command."""
        self.horizon = NEVER
        """A record from after this moment has a wrong time, and does not hold up its journal."""
        self.recent_ids = 0
        """How many of its latest calls' ids each node remembers, for a fold."""
        self.on_crossing: Any = None
        """Called with a parent, its child on another clock, and the child's end."""
        self.rows: Rows | None = None
        self._turns: list[tuple[int, int, Any]] = []
        self._scheduled = 0
        self._spares: list[OpenSpan] = []
        self._early_depth = 0

    # Taking turns

    def schedule(self, time: int, feed: Any) -> None:
        """Add a cursor, or anything else with `advance(limit)`, which returns the time of its next turn or `DONE`."""
        self._scheduled += 1
        heappush(self._turns, (time, self._scheduled, feed))

    def run(self, stop: int) -> bool:
        """Read what happened until `stop`. Returns False if it paused because a batch of rows is full."""
        turns = self._turns
        turn = heappop(turns) if turns else None
        while turn is not None:
            time, feed = turn[0], turn[2]
            if time > stop or self._batch_is_full():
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

    def _batch_is_full(self) -> bool:
        return self.rows is not None and self.rows.count == _BATCH_ROWS

    def _advance(self, cursor: Cursor, limit: int) -> int:
        while True:
            time = self._scan(cursor, limit)
            if time != _DONE:
                return time
            self._spares.clear()  # They hold on to the bytes that they last read.
            if not cursor.source.refill():
                return time

    def _scan(self, cursor: Cursor, limit: int) -> int:
        """Returns the time of the record that must wait for its turn, or `DONE` at the end of the whole records."""
        data, at = cursor.data, cursor.at
        length = len(data)
        while at + _SMALLEST <= length:
            kind, size = u8(data, at), u32(data, at + _SIZE_AT)
            if size < _SMALLEST or size > length - at:
                break
            if kind == _BEGIN and (size < _SMALLEST_BEGIN or size < _SMALLEST_BEGIN + u16(data, at + _NAME_SIZE_AT)):
                break
            recorded = i64(data, at + _TIME_AT)
            time = _moment(recorded, cursor.offset)
            # Only begins and ends wait. The order of a note among other journals' records makes no difference.
            if _BEGIN <= kind <= _END and (limit < time <= self.horizon or self._batch_is_full()):
                return max(time, 0)
            if not is_whole(data, at, at + size):
                break
            if kind == _BEGIN:
                self._begin(cursor, data, at, cursor.offset)
            elif kind == _END:
                self._read_end(cursor, u64(data, at + _SUBJECT_AT), recorded)
            else:
                self._read_other(cursor, data[at : at + size])
            # A program may give an event any time that it likes.
            if time > cursor.last_time and kind != _EVENT:
                cursor.last_time = time
            at += size
            cursor.at = at
        return _DONE

    # A span begins

    def _begin(self, cursor: Cursor, data: bytes, at: int, offset: int) -> OpenSpan:
        span = cursor.open.get(u64(data, at + _SUBJECT_AT))
        if span is not None:
            self._restate(span, data, at, offset)
            return span
        span = self.new_span(cursor, data, at, offset)
        if self.given.early:
            self.given.early.pop(span.id, None)
        parent_id = span.parent_id()
        parent = None
        above = self.root
        if parent_id and parent_id != span.id:
            parent = cursor.open.get(parent_id)
            if parent is None:
                parent = self._find_parent(cursor, parent_id)
            if parent is not None:
                above = parent.node
                span.parent = parent
                parent.has_children = True
                parent.covered.child_began(span.start)
            elif self.folded_parents:
                above = self.folded_parents.get(parent_id, above)
        if self.given.renamed and span.id in self.given.renamed:
            span.node = above.child(self.given.renamed[span.id])
        else:
            span.node = span.node_under(above)
        if span.node.is_rare and self.rows is not None:
            self._note_rare_path(span, above)
        cursor.open.add(span)
        if self.found.missed and span.id in self.found.missed:
            self._note_early(span)
        return span

    def _restate(self, span: OpenSpan, data: bytes, at: int, offset: int) -> None:
        """Each segment begins the open spans again."""
        if span.stage == _DOUBTFUL:
            span.stage = _OPEN
        if span.offset == offset and span.start == _moment(i64(data, at + _TIME_AT), offset):
            # The older segment's bytes can now be freed.
            span.data = data
            span.at = at

    def new_span(self, cursor: Cursor, data: bytes, at: int, offset: int) -> OpenSpan:
        """For a begin record that is known to be whole. The span has no parent or node yet."""
        span = self._spares.pop() if self._spares else OpenSpan()
        span.read_begin(cursor, data, at)
        span.stage = _OPEN
        span.offset = offset
        span.start = _moment(i64(data, at + _TIME_AT), offset)
        span.end = self.until
        span.covered.reset(max(span.start, self.since))
        return span

    def _find_parent(self, cursor: Cursor, parent_id: int) -> OpenSpan | None:
        """Among the spans of other journals, those that have ended, and those that are yet to begin."""
        if cursor.parent_cursor is not None:
            parent = cursor.parent_cursor.open.get(parent_id)
            if parent is not None:
                return parent
        if parent_id in self.ended_parents:
            return self._ended_parent(parent_id)
        # There may be many journals, so a search that has failed once is not made again.
        if parent_id not in self.found.missed or parent_id in self.found.early:
            for other in self.busy:
                parent = other.open.get(parent_id)
                if parent is not None:
                    cursor.parent_cursor = other
                    return parent
        if parent_id in self.given.early:
            parent = self._begin_early(parent_id)
            if parent is not None:
                return parent
        if parent_id not in self.folded_parents:
            self.found.missed[parent_id] = self.found.missed.get(parent_id, 0) + 1
        return None

    def _ended_parent(self, parent_id: int) -> OpenSpan:
        """It is let go after its last child, except in a fold, where more children may come later."""
        children_left = self.given.missed.get(parent_id, 0) - 1
        self.given.missed[parent_id] = children_left
        if children_left or self.recent_ids:
            return self.ended_parents[parent_id]
        return self.ended_parents.pop(parent_id)

    def _begin_early(self, parent_id: int) -> OpenSpan | None:
        """Open a parent ahead of its begin record, which will then pass for a restatement."""
        if self._early_depth >= _DEEPEST_EARLY:
            return None
        name, record, offset = self.given.early.pop(parent_id)
        cursor = self.cursors.get(name)
        if cursor is None:
            return None
        self.busy[cursor] = None
        self._early_depth += 1
        parent = self._begin(cursor, record, 0, offset)
        self._early_depth -= 1
        return parent

    def _note_early(self, span: OpenSpan | None) -> None:
        """A child has already asked for this span. The next walk will need it sooner, and its ancestors too."""
        while span is not None and span.stage < _ENDED and span.id not in self.found.early:
            self.found.early[span.id] = (span.cursor.name, span.begin_record(), span.offset)
            span = span.parent

    def _note_rare_path(self, span: OpenSpan, above: Node) -> None:
        """Its totals go to "(other)", but its row has its own names."""
        name = self.given.renamed.get(span.id) or decode.begin(span.begin_record(), span.cursor.process, 0).name
        path = above.path
        if span.parent is not None and span.parent.rare_path is not None:
            path = span.parent.rare_path
        span.rare_path = (*path[: MAX_DEPTH - 1], name)

    # A span is annotated

    def _read_other(self, cursor: Cursor, record: bytes) -> None:
        """A record that neither begins nor ends a span."""
        is_about_a_span = not _SAMPLE <= u8(record, 0) <= _GPU
        span = cursor.open.get(u64(record, _SUBJECT_AT)) if is_about_a_span else None
        if span is None:
            cursor.source.read_other(record)
        else:
            self.add_note(span, record)

    def add_note(self, span: OpenSpan, record: bytes) -> None:
        if span.notes is None:
            span.notes = []
        span.notes.append(record)
        if self.rows is None and len(span.notes) > _MOST_NOTES:
            span.notes = kept.compact(span.notes)
        elif len(span.notes) > _MOST_NOTES_FOR_ROWS:
            span.notes = kept.compact(span.notes, events=format.MAX_EVENTS, links=format.MAX_EVENTS)
        kind = u8(record, 0)
        if kind == _USAGE:
            span.usage = record
        elif len(record) < _SMALLEST_NOTE:
            return
        elif kind == _STATUS:
            span.failed = u8(record, _FLAGS_AT) == _STATUS_ERROR
        elif kind == _RENAME and span.id not in self.given.renamed:
            self._rename(span, decode.text_and_attributes(segments.parse(record).payload)[0][: format.MAX_NAME])
        elif kind == _EVENT and u8(record, _FLAGS_AT) & _MARK:
            self._add_mark(span, record, _moment(i64(record, _TIME_AT), span.cursor.offset))

    def _rename(self, span: OpenSpan, name: str) -> None:
        above = span.node.parent
        if above is None or name == span.node.name:
            return
        path = span.rare_path or span.node.path
        span.node = above.child(name)
        span.rare_path = (*path[:-1], name) if span.node.is_rare and self.rows is not None else None
        if span.has_children:
            self.found.renamed[span.id] = name

    def _add_mark(self, span: OpenSpan, event: bytes | None, time: int) -> None:
        if self.rows is not None and self.rows.marks_left and self.since <= time <= self.until:
            self.rows.add_mark(span, event)

    # A span ends

    def _read_end(self, cursor: Cursor, span_id: int, recorded: int) -> None:
        span = cursor.open.get(span_id)
        if span is None:
            cursor.unmatched += 1
            return
        cursor.ended += 1
        # The offset that it began under, so that a step of the wall clock is no duration.
        self.end(span, _moment(recorded, span.offset))
        if not (span.is_shared or span.covered.open_children) and len(self._spares) < _MOST_SPARES:
            if span.notes is not None or span.child_errors is not None or span.rare_path is not None:
                span.notes = span.usage = span.child_errors = span.rare_path = None
            self._spares.append(span)

    def end(self, span: OpenSpan, end: int) -> None:
        """Close a span, and count it unless `end` is negative. Its children may still be open."""
        parent, start = span.parent, span.start
        span.cursor.open.remove(span)
        if parent is not None and span.stage != _ORPHANED:
            parent.covered.open_children -= 1
        span.stage = _ENDED
        span.parent = None
        if self.given.missed and span.id in self.given.missed:
            self.ended_parents[span.id] = span
            span.is_shared = True
            span.release_segment()
        if start < 0 or end < 0:
            return
        if span.flags & _MARK:
            self._add_mark(span, None, start)
            return
        end = max(start, end)
        if parent is not None:
            self.cover(parent, start, end)
            if parent.cursor.clock != span.cursor.clock and self.on_crossing is not None:
                parent.is_shared = True
                self.on_crossing(parent, span, end)
        if self.recent_ids:
            if span.node.recent_ids is None:
                span.node.recent_ids = deque(maxlen=self.recent_ids)
            span.node.recent_ids.append(span.id)
        if start <= self.until and end >= self.since:
            self._count(span, parent, end)
        if span.is_shared:
            span.notes = None

    def cover(self, parent: OpenSpan, start: int, end: int) -> None:
        """Take a child's time out of its parent's self time."""
        before = parent.covered.total
        parent.covered.add(start, min(end, parent.end))
        if parent.stage == _COUNTED:
            parent.node.self_ns -= parent.covered.total - before

    def _count(self, span: OpenSpan, parent: OpenSpan | None, end: int) -> None:
        node, cursor = span.node, span.cursor
        duration = end - span.start
        counted_from = max(span.start, self.since)
        span.stage = _COUNTED
        span.end = min(end, self.until)
        span.covered.cut(span.end)
        node.add(counted_from, span.end, duration, span.covered.total)
        cursor.last_end = max(cursor.last_end, span.end)
        if counted_from < cursor.lost_until:
            node.doubtful_ns += min(span.end, cursor.lost_until) - counted_from
        if duration > node.slow_above:
            node.add_slow(duration, span.call(end))
        if span.usage is not None:
            self._count_usage(span, span.usage)
        if span.failed:
            self._count_failure(span, parent, end)
        if self.rows is not None:
            self.rows.add(span, end)

    def _count_usage(self, span: OpenSpan, usage: bytes) -> None:
        node, cursor = span.node, span.cursor
        if node.used is None:
            node.used = UsageTotals()
        peak = node.used.add(usage, cursor.name, span.start)
        if peak > cursor.peak_memory:
            cursor.peak_memory = peak
        # Searching the bytes for a key is far quicker than decoding the attributes.
        attributes = span.begin_record()
        for note in span.notes or ():
            if u8(note, 0) == _ATTRIBUTES:
                attributes += note
        if _ENGINE_KEY in attributes:
            node.engine_tasks += 1
        if _GPU_KEY in attributes:
            node.add_gpu_caveats(span.call(span.end).span())

    def _count_failure(self, span: OpenSpan, parent: OpenSpan | None, end: int) -> None:
        call = span.call(end)
        decoded = call.span()
        error = kept.error_of(decoded)
        span.node.errors += 1
        if decoded.killed:
            span.node.killed += 1
            self.killed.append((span.node, call))
        else:
            was_raised_here = span.child_errors is None or error not in span.child_errors
            span.node.add_failure(error, kept.Failure(1, int(was_raised_here), call))
        if parent is not None:
            if parent.child_errors is None or len(parent.child_errors) >= _MOST_CHILD_ERRORS:
                parent.child_errors = set()
            parent.child_errors.add(error)

    # For the stacks

    def node_at(self, cursor: Cursor, thread: int, time: int) -> Node | None:
        """The innermost span that is open on a thread. If coroutines have several open, their common ancestor.

        Thread 0 stands for any. Spans that began after `time` do not count.
        """
        spans = []
        parents = set()
        for span in cursor.open.unordered():
            if (not thread or span.thread_id() == thread) and span.start <= time and not span.flags & _MARK:
                spans.append(span)
                parents.add(span.parent)
        common = None
        for span in spans:
            if span not in parents:
                common = span.node if common is None else common.common_ancestor(span.node)
        return common
