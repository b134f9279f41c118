"""A run's spans as a bounded number of bars in rows, for a picture of fixed size."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._journal.model import Process
from instrument._recording.table import Table
from instrument._views.layout import lanes

MOST_BARS, _MOST_LINES, _MOST_TRACKS, _MOST_UNENDED, _MOST_THREADS = 50_000, 400, 200, 2000, 16


class Bar(NamedTuple):
    start: int
    end: int
    row: int
    """Its span in the table, or the longest of those that it stands for."""
    spans: int
    errors: int


@dataclass
class Track:
    """One process, or several where there are too many."""

    processes: list[Process]
    lines: list[list[Bar]]
    """From the top. Children are below their parents, and spans that overlap get lines of their own."""
    folded: bool
    """It ran out of lines, so spans lie over each other."""
    threads: dict[int, str]
    """By the line at which each begins, if threads have lines of their own."""


def lay_out(summary: Summary, apart: Iterable[int] = ()) -> list[Track]:
    """The rows in `apart` are never merged, nor are the first that failed or did not end."""
    table, hosts = summary.table, host_names(summary.processes)
    rows_of: dict[Process, array[int]] = defaultdict(lambda: array("I"))
    for process, stretch in table.stretches:
        rows_of[process].extend(stretch)
    order = sorted(rows_of, key=lambda p: (hosts[p.id], p.rank or 0, min(map(table.starts.__getitem__, rows_of[p]))))
    size = math.ceil(len(order) / _MOST_TRACKS) or 1
    groups = [order[at : at + size] for at in range(0, len(order), size)]
    lane_of = array("I", bytes(4 * len(table)))
    threads: dict[Process, dict[int, str]] = {process: {} for process in order}
    stacked = [
        [_by_thread(table, process, rows_of.pop(process), lane_of, threads[process]) for process in group]
        for group in groups
    ]
    height = _share([max(map(len, group)) for group in stacked], _MOST_LINES)
    folded = [_fold(table, group, height) for group in stacked]
    width = _share([len(line) for lines in folded for line in lines], MOST_BARS)
    whole, errors = {*list(table.unended)[:_MOST_UNENDED], *table.failed, *apart}, set(table.errors)
    return [
        Track(
            group,
            [list(_merge(table, line, width, whole, errors)) for line in lines],
            len(group) > 1 or len(stacks[0]) > height,
            threads[group[0]] if len(group) == 1 and len(stacks[0]) <= height else {},
        )
        for group, stacks, lines in zip(groups, stacked, folded, strict=True)
    ]


def _share(wishes: list[int], total: int) -> int:
    """The max-min fair cap: requests below it are met in full."""
    for served, wish in enumerate(sorted(wishes)):
        if wish > (fair := total // (len(wishes) - served)):
            return fair
        total -= wish
    return max(wishes, default=0)


def _by_thread(
    table: Table, process: Process, rows: array[int], lane_of: array[int], names: dict[int, str]
) -> list[array[int]]:
    """A process's lines. A few threads each get their own, and an entry in `names`. Many share them."""
    threads = set(map(table.threads.__getitem__, rows))
    if not 1 < len(threads) <= _MOST_THREADS:
        return _stack(table, rows, lane_of)
    rows_of = {thread: array("I") for thread in threads}
    for row in rows:
        rows_of[table.threads[row]].append(row)
    lines: list[array[int]] = []
    for thread, own in sorted(rows_of.items(), key=lambda item: min(map(table.starts.__getitem__, item[1]))):
        names[len(lines)] = process.threads.get(thread) or "thread"
        lines += _stack(table, own, lane_of)
    return lines


def _stack(table: Table, rows: array[int], lane_of: array[int]) -> list[array[int]]:
    """A line for each depth of each lane, with its rows in order of start."""
    starts, ends = table.starts, table.ends
    count = lanes.assign(table, rows, lane_of)
    open_ends: list[list[int]] = [[] for _ in range(count)]
    lines: list[list[array[int]]] = [[] for _ in range(count)]
    # Rows are in order of their end, so reversed they put a parent before a child that starts with it.
    for row in sorted(reversed(rows), key=starts.__getitem__):  # noqa: C414
        stack, own, start = open_ends[lane_of[row]], lines[lane_of[row]], starts[row]
        while stack and stack[-1] <= start:
            stack.pop()
        if len(stack) == len(own):
            own.append(array("I"))
        own[len(stack)].append(row)
        stack.append(ends[row])
    return [line for own in lines for line in own]


def _fold(table: Table, processes: list[list[array[int]]], height: int) -> list[array[int]]:
    parts: dict[int, list[array[int]]] = defaultdict(list)
    for lines in processes:
        for at, line in enumerate(lines):
            parts[min(at, height - 1)].append(line)
    return [
        lines[0]
        if len(lines) == 1
        else array("I", sorted((row for line in lines for row in line), key=table.starts.__getitem__))
        for lines in parts.values()
    ]


def _merge(table: Table, line: array[int], width: int, whole: set[int], errors: set[int]) -> Iterator[Bar]:
    """At most `width` bars, apart from those in `whole`: of the spans that start in one cell, the short make one bar
    and the long another."""
    starts, ends = table.starts, table.ends
    if len(line) <= width:
        yield from (Bar(starts[row], ends[row], row, 1, row in errors) for row in line)
        return
    first = starts[line[0]]
    cell = (starts[line[-1]] - first) // max(1, width // 2) + 1
    merged: dict[tuple[int, bool], list[int]] = {}
    for row in line:
        start, end = starts[row], ends[row]
        if row in whole:
            yield Bar(start, end, row, 1, row in errors)
        elif (bar := merged.get(key := ((start - first) // cell, end - start > cell))) is None:
            merged[key] = [start, end, row, 1, row in errors]
        else:
            if end > bar[1]:
                bar[1] = end
            if end - start > ends[bar[2]] - starts[bar[2]]:
                bar[2] = row
            bar[3] += 1
            bar[4] += row in errors
    yield from (Bar(*bar) for bar in merged.values())
