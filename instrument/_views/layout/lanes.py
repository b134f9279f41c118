"""Lays spans out for a timeline: on lanes where they nest, on lines by their depth, and merged into bars.

These are the loops over every span of a run. The file runs as plain Python, and Cython compiles it with the types in
`lanes.pxd`.
"""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

from instrument._recording.table import Table


class Bar(NamedTuple):
    start: int
    end: int
    row: int
    """Its span in the table, or the longest of those that it stands for."""
    spans: int
    errors: int


def in_order(table: Table, rows: Iterable[int]) -> array[int]:
    """By start. Rows are in order of their end, so reversed they put a parent before a child that starts with it."""
    ordered = sorted(rows, reverse=True)
    ordered.sort(key=table.starts.__getitem__)
    return array("I", ordered)


def assign(table: Table, ordered: array[int], lanes: array[int]) -> int:
    """Fill in the lane of each of one thread's spans, given `in_order`, and return how many lanes it took.

    A span goes under its parent if it fits there and no sibling is in the way. Otherwise, as for coroutines
    that overlap, it takes the first lane that is empty.
    """
    starts, ends, ids, parents = table.starts, table.ends, table.ids, table.parents
    stacks: list[list[int]] = []
    lane_of: dict[int, int] = {}
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for at in range(len(ordered)):
        row = ordered[at]
        start, parent = starts[row], parents[row]
        lane = lane_of.get(parent, -1)
        if lane >= 0:
            stack = stacks[lane]
            top = stack[-1]
            while ids[top] != parent and ends[top] <= start and len(stack) > 1:
                lane_of.pop(ids[top], None)
                stack.pop()
                top = stack[-1]
            if ids[top] != parent or ends[top] < ends[row]:
                lane = -1
        if lane < 0:
            while busy and busy[0][0] < start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(len(stacks))
                stacks.append([])
            lane = heapq.heappop(free)
            heapq.heappush(busy, (ends[row], lane))
            for top in stacks[lane]:
                lane_of.pop(ids[top], None)
            stacks[lane].clear()
        stacks[lane].append(row)
        lanes[row] = lane
        lane_of[ids[row]] = lane
    return len(stacks)


def lines(table: Table, rows: Iterable[int], lanes: array[int]) -> list[array[int]]:
    """A line for each depth of each lane, with its rows in order of start. `lanes` is filled in on the way."""
    starts, ends, ordered = table.starts, table.ends, in_order(table, rows)
    count = assign(table, ordered, lanes)
    open_rows: list[list[int]] = [[] for _ in range(count)]
    found: list[list[array[int]]] = [[] for _ in range(count)]
    for at in range(len(ordered)):
        row = ordered[at]
        stack, own = open_rows[lanes[row]], found[lanes[row]]
        while stack:
            top = stack[-1]
            if ends[top] > starts[row]:
                break
            stack.pop()
        if len(stack) == len(own):
            own.append(array("I"))
        own[len(stack)].append(row)
        stack.append(row)
    return [line for own in found for line in own]


def merge(table: Table, line: array[int], width: int, whole: set[int], errors: set[int]) -> list[Bar]:
    """At most `width` bars, apart from one for each row in `whole`.

    The line is cut into cells of equal time. Of the spans that start in one cell, the short make one bar and the long
    another.
    """
    starts, ends = table.starts, table.ends
    if len(line) <= width:
        return [Bar(starts[row], ends[row], row, 1, row in errors) for row in line]
    first = starts[line[0]]
    cell_length = (starts[line[len(line) - 1]] - first) // max(1, width // 2) + 1
    apart = []
    merged: list[Any] = []
    current_cell, short_bar, long_bar = -1, None, None
    for at in range(len(line)):
        row = line[at]
        start, end = starts[row], ends[row]
        if whole and row in whole:
            apart.append(Bar(start, end, row, 1, row in errors))
            continue
        if (start - first) // cell_length != current_cell:
            current_cell, short_bar, long_bar = (start - first) // cell_length, None, None
        is_long = end - start > cell_length
        bar = long_bar if is_long else short_bar
        if bar is None:
            bar = _Growing(start)
            merged.append(bar)
            if is_long:
                long_bar = bar
            else:
                short_bar = bar
        bar.add(row, start, end, bool(errors) and row in errors)
    return apart + [Bar(each.start, each.end, each.row, each.spans, each.errors) for each in merged]


class _Growing:
    """A bar that spans are still being added to."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.row = self.spans = self.errors = 0
        self.longest = -1

    def add(self, row: int, start: int, end: int, failed: bool) -> None:
        self.end = max(self.end, end)
        self.spans += 1
        self.errors += failed
        if end - start > self.longest:
            self.longest, self.row = end - start, row
