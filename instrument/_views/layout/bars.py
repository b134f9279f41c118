"""A run's spans as a bounded number of bars in rows, for a picture of fixed size."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._journal.model import Process
from instrument._recording.table import Table
from instrument._views.layout import lanes
from instrument._views.layout.lanes import Bar

__all__ = ["MOST_BARS", "Bar", "Track", "lay_out"]

MOST_BARS, _MOST_LINES, _MOST_TRACKS, _MOST_UNENDED, _MOST_THREADS = 50_000, 400, 200, 2000, 16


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
    rows_of = table.rows_by_process
    order = list(rows_of)
    if len(order) > 1:
        order.sort(key=lambda each: (hosts[each.id], each.rank or 0, min(map(table.starts.__getitem__, rows_of[each]))))
    size = math.ceil(len(order) / _MOST_TRACKS) or 1
    groups = [order[at : at + size] for at in range(0, len(order), size)]
    lane_of = array("I", bytes(4 * len(table)))
    threads: dict[Process, dict[int, str]] = {process: {} for process in order}
    stacked = [
        [_by_thread(table, process, rows_of[process], lane_of, threads[process]) for process in group]
        for group in groups
    ]
    height = _share([max(map(len, group)) for group in stacked], _MOST_LINES)
    folded = [_fold(table, group, height) for group in stacked]
    width = _share([len(line) for lines in folded for line in lines], MOST_BARS)
    whole, errors = {*list(table.unended)[:_MOST_UNENDED], *table.failed, *apart}, set(table.errors)
    return [
        Track(
            group,
            [lanes.merge(table, line, width, whole, errors) for line in lines],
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
        return lanes.lines(table, rows, lane_of)
    rows_of = {thread: array("I") for thread in threads}
    for row in rows:
        rows_of[table.threads[row]].append(row)
    lines: list[array[int]] = []
    for thread, own in sorted(rows_of.items(), key=lambda item: min(map(table.starts.__getitem__, item[1]))):
        names[len(lines)] = process.threads.get(thread) or "thread"
        lines += lanes.lines(table, own, lane_of)
    return lines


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
