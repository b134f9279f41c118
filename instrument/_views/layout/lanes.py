"""Lays spans out for a timeline, where those on one track must nest."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable

from instrument._recording.table import Table


def in_order(table: Table, rows: Iterable[int]) -> list[int]:
    """By start. Rows are in order of their end, so reversed they put a parent before a child that starts with it."""
    ordered = sorted(rows, reverse=True)
    ordered.sort(key=table.starts.__getitem__)
    return ordered


def assign(table: Table, rows: Iterable[int], lanes: array[int]) -> int:
    """Fill in the lane of each of one thread's spans, and return how many lanes it took.

    A span goes under its parent if it fits there and no sibling is in the way. Otherwise, as for coroutines
    that overlap, it takes the first lane that is empty.
    """
    starts, ends, ids, parents = table.starts, table.ends, table.ids, table.parents
    stacks: list[list[int]] = []
    lane_of: dict[int, int] = {}
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for row in in_order(table, rows):
        start = starts[row]
        lane = lane_of.get(parents[row])
        if lane is not None:
            stack = stacks[lane]
            while stack and ends[stack[-1]] <= start and ids[stack[-1]] != parents[row]:
                lane_of.pop(ids[stack.pop()], None)
            if not stack or ids[stack[-1]] != parents[row] or ends[stack[-1]] < ends[row]:
                lane = None
        if lane is None:
            while busy and busy[0][0] < start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(len(stacks))
                stacks.append([])
            lane = heapq.heappop(free)
            heapq.heappush(busy, (ends[row], lane))
            while stacks[lane]:
                lane_of.pop(ids[stacks[lane].pop()], None)
        stacks[lane].append(row)
        lanes[row] = lane_of[ids[row]] = lane
    return len(stacks)
