"""What the scanner holds of a span from its begin record to its end record.

This file runs as plain Python, and Cython compiles it with the types in `open_spans.pxd`. Most spans live for a few
records only, so nothing here allocates memory for each one: the objects are used again.
"""

from __future__ import annotations

from array import array
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from instrument._recording.scan import kept
from instrument._recording.scan.fields import *  # noqa: F403
from instrument._recording.scan.totals import Node

if TYPE_CHECKING:
    from instrument._recording.scan.source import Source

# ruff: noqa: F405
# The offsets of a begin record's fields, as in `format.BEGIN_HEAD`.
_FLAGS_AT, _SIZE_AT, _SUBJECT_AT, _PARENT_AT = 1, 2, 14, 22
_TRACE_HIGH_AT, _TRACE_LOW_AT, _THREAD_AT, _NAME_SIZE_AT, _NAME_AT = 30, 38, 46, 54, 56
_CHECKSUM_SIZE = 4
_FIRST_INTERVALS, _MOST_INTERVALS = 4, 256
_SLOTS = 32  # A power of two.


class Stage(IntEnum):
    OPEN = 0
    DOUBTFUL = 1
    """It was open before a gap in its journal. Unless the next segment restates it, it ended in the gap."""
    ORPHANED = 2
    """Its process is gone, so it will never end."""
    ENDED = 3
    """It has ended outside the time that is being read, or with a time that cannot be right."""
    COUNTED = 4
    """It has ended, and is in its node's totals."""


class Coverage:
    """The time in which at least one child of a span ran. The rest is the span's self time.

    Children overlap, and end in any order, so this is a union of intervals. Only the latest intervals are remembered:
    an earlier one would matter only to a child that is recorded long after the fact.
    """

    def __init__(self) -> None:
        self.edges: Any = None
        """The start and the end of each interval, in order of time. No two intervals touch."""
        self.reset(0)

    def reset(self, start: int) -> None:
        self.total = 0
        self.count = 0
        self.settled_until = start
        """The time before this is in `total` or not, and no child can change that."""
        self.open_children = 0
        self.busy_since = 0
        """From when at least one child has been open."""

    def child_began(self, start: int) -> None:
        if not self.open_children or start < self.busy_since:
            self.busy_since = start
        self.open_children += 1

    def add(self, start: int, end: int) -> None:
        self._unite(start, end)
        if self.count > _MOST_INTERVALS:
            self.settle(_MOST_INTERVALS // 2)

    def _unite(self, start: int, end: int) -> None:
        start = max(start, self.settled_until)
        if end <= start:
            return
        # The new interval takes the place of those that it touches: from `first` up to, but not including, `after`.
        after = self.count
        while after and self.edges[2 * after - 2] > end:
            after -= 1
        first = after
        while first and self.edges[2 * first - 1] >= start:
            first -= 1
            start = min(start, self.edges[2 * first])
            end = max(end, self.edges[2 * first + 1])
            self.total -= self.edges[2 * first + 1] - self.edges[2 * first]
        self._move(after, first + 1)
        self.edges[2 * first] = start
        self.edges[2 * first + 1] = end
        self.total += end - start

    def _move(self, source: int, target: int) -> None:
        """Move the intervals from `source` on, so that they begin at `target`, which is at most one further up."""
        moved = 2 * (self.count - source)
        self.count += target - source
        if self.edges is None or 2 * self.count > len(self.edges):
            self._grow()
        if target < source:
            for edge in range(moved):
                self.edges[2 * target + edge] = self.edges[2 * source + edge]
        elif target > source:
            for edge in range(moved - 1, -1, -1):
                self.edges[2 * target + edge] = self.edges[2 * source + edge]

    def _grow(self) -> None:
        if self.edges is None:
            self.edges = array("q", bytes(16 * _FIRST_INTERVALS))
        else:
            self.edges = array("q", bytes(self.edges) * 2)

    def settle(self, keep: int) -> None:
        """Forget all but the latest intervals."""
        # A child that is still open will cover the gaps between them, and by then it would be too late.
        if self.open_children and self.count:
            self._unite(self.busy_since, self.edges[2 * self.count - 1])
        forgotten = self.count - keep
        if forgotten > 0:
            self.settled_until = self.edges[2 * forgotten - 1]
            self._move(forgotten, 0)

    def cut(self, end: int) -> None:
        """Take out the time after `end`: a child may outlast its parent."""
        while self.count and self.edges[2 * self.count - 2] >= end:
            self.count -= 1
            self.total -= self.edges[2 * self.count + 1] - self.edges[2 * self.count]
        if self.count and self.edges[2 * self.count - 1] > end:
            self.total -= self.edges[2 * self.count - 1] - end
            self.edges[2 * self.count - 1] = end

    def intervals(self) -> list[tuple[int, int]]:
        return [(self.edges[2 * at], self.edges[2 * at + 1]) for at in range(self.count)]


class OpenSpan:
    """A span that is open, or that has ended and may yet get children. Times are on the run's clock."""

    id: int
    order: int
    """Counts up as the spans of one journal begin."""
    cursor: Cursor
    node: Node
    start: int
    end: int
    """Until it has ended, the end of the time that is being read."""
    offset: int
    """What turns the times in its records into those of the run."""
    thread: int
    """A key of `Process.threads`."""
    data: bytes
    at: int
    """Where its begin record is in `data`."""
    flags: int
    stage: int
    failed: bool
    has_children: bool
    is_shared: bool
    """Something else holds on to it after its end, so the object cannot be used again."""

    def __init__(self) -> None:
        self.covered = Coverage()
        self.parent: OpenSpan | None = None
        self.notes: list[bytes] | None = None
        """Its records since the begin."""
        self.usage: bytes | None = None
        self.child_errors: set[tuple[str, str]] | None = None
        """The types and messages with which its latest children failed."""
        self.rare_path: tuple[str, ...] | None = None
        """Its own path, if rows are wanted and its node stands for many rare ones."""

    def read_begin(self, cursor: Cursor, data: bytes, at: int) -> None:
        """Become the span of a begin record that is known to be whole."""
        self.cursor = cursor
        self.data = data
        self.at = at
        self.id = u64(data, at + _SUBJECT_AT)
        self.flags = u8(data, at + _FLAGS_AT)
        self.thread = u64(data, at + _THREAD_AT)
        if cursor.thread_keys:
            self.thread = cursor.thread_keys.get(self.thread, self.thread)
        self.failed = self.has_children = self.is_shared = False

    def parent_id(self) -> int:
        return u64(self.data, self.at + _PARENT_AT)

    def trace_high(self) -> int:
        return u64(self.data, self.at + _TRACE_HIGH_AT)

    def trace_low(self) -> int:
        return u64(self.data, self.at + _TRACE_LOW_AT)

    def thread_id(self) -> int:
        """As Python numbers it, and as a sampled stack has it."""
        return u64(self.data, self.at + _THREAD_AT)

    def node_under(self, above: Node) -> Node:
        """The child of `above` that has the name with which this span began."""
        return above.child_at(self.data, self.at + _NAME_AT, u16(self.data, self.at + _NAME_SIZE_AT))

    def began_with_attributes(self) -> bool:
        return u32(self.data, self.at + _SIZE_AT) > _NAME_AT + u16(self.data, self.at + _NAME_SIZE_AT) + _CHECKSUM_SIZE

    def begin_record(self) -> bytes:
        return self.data[self.at : self.at + u32(self.data, self.at + _SIZE_AT)]

    def release_segment(self) -> None:
        """Keep only its own record, so that the segment around it can be freed."""
        self.data = self.begin_record()
        self.at = 0

    def call(self, end: int) -> kept.Call:
        records = self.begin_record()
        if self.notes is not None:
            records += b"".join(self.notes)
        return kept.Call(self.cursor.process, self.thread, self.offset, end, records)


class OpenSpans:
    """The open spans of one journal, by id.

    A dictionary alone would do, but making a Python integer of each id took a third of the scanner's time. So a span
    goes into the slot that the last bits of its id name, and into the dictionary only if that slot is taken.
    """

    def __init__(self) -> None:
        self._slots: list[OpenSpan | None] = [None] * _SLOTS
        self._others: dict[int, OpenSpan] = {}
        self._begun = 0
        self.count = 0

    def get(self, span_id: int) -> OpenSpan | None:
        span = self._slots[span_id & (_SLOTS - 1)]
        if span is not None and span.id == span_id:
            return span
        return self._others.get(span_id) if self._others else None

    def add(self, span: OpenSpan) -> None:
        self.count += 1
        self._begun += 1
        span.order = self._begun
        slot = span.id & (_SLOTS - 1)
        if self._slots[slot] is None:
            self._slots[slot] = span
        else:
            self._others[span.id] = span

    def remove(self, span: OpenSpan) -> None:
        self.count -= 1
        slot = span.id & (_SLOTS - 1)
        if self._slots[slot] is span:
            self._slots[slot] = None
        else:
            del self._others[span.id]

    def unordered(self) -> list[OpenSpan]:
        found = [span for span in self._slots if span is not None]
        found.extend(self._others.values())
        return found

    def in_order(self) -> list[OpenSpan]:
        """As they began, so parents come before their children."""
        return sorted(self.unordered(), key=attrgetter("order"))


class Cursor:
    """The scanner's state for one journal. Its source supplies the bytes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.journal.name
        self.process = source.journal.process
        self.thread_keys = source.journal.thread_keys
        self.open = OpenSpans()
        self.data = b""
        self.at = 0
        """Where the next record is in `data`."""
        self.offset = 0
        """What turns the times in `data` into those of the run."""
        self.ended = 0
        self.unmatched = 0
        """The end records that did and did not find their span open, since the source last took these counts."""
        self.last_time = 0
        self.last_end = 0
        """Of any record, and of any span that was counted."""
        self.lost_until = 0
        """Records were lost before this moment."""
        self.peak_memory = 0.0
        """Of any task."""
        self.clock = 0
        """The same number for all the journals of one host."""
        self.parent_cursor: Cursor | None = None
        """Where a parent in another journal was last found. The next is likely to be there too."""
