"""The tasks that Dask, Ray or Parsl ran: by function, the outliers, and the critical path through their graph."""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import NamedTuple

from instrument._analysis import groups, spread, totals
from instrument._analysis.groups import Balance
from instrument._analysis.stragglers.straggler import noticeable
from instrument._analysis.summary import Summary
from instrument._journal.usage import Usage
from instrument._recording.table import Table

_MOST = 5
# A straggler takes this many times its function's median, among enough calls, and long enough to matter.
_STRAGGLES, _ENOUGH_CALLS, _OF_THE_RUN = 3.0, 5, 0.02
# A first call that reads this much more than the others is taken to import modules, for at most this long.
_IMPORTED, _LONGEST_IMPORT = 64 << 10, 30.0


class Function(NamedTuple):
    name: str
    calls: int
    retries: int
    total_time: float
    median_time: float
    cpu_time: float | None
    peak_memory: int | None
    """The most of any call that had its process to itself."""
    result_size: int | None


class Cluster(NamedTuple):
    """Tasks are given as rows of the summary's table."""

    functions: list[Function]
    workers: Balance
    slowest: list[int]
    largest: list[int]
    """By peak memory, among the tasks that had their process to themselves."""
    largest_results: list[int]
    stragglers: list[tuple[int, float]]
    """Each with the median time of its function."""
    critical_path: list[int]


def analyze(summary: Summary) -> Cluster | None:
    if not summary.engine_tasks or not (table := summary.table).engine_tasks:
        return None
    by_name: dict[str, list[int]] = defaultdict(list)
    peaks, functions = {}, []
    for row in table.engine_tasks:
        by_name[table.names[row]].append(row)
        if (usage := table.usage(row)) and not usage.overlapped and usage.peak_memory is not None:
            peaks[row] = usage.peak_memory
    sizes = {row: task.result_size for row, task in table.engine_tasks.items() if task.result_size is not None}
    retries = _retries(table)
    for name, rows in by_name.items():
        times = [table.duration(row) for row in rows]
        median = spread.spread(times).median
        results = [sizes[row] for row in rows if row in sizes]
        functions.append(
            Function(
                name,
                len(rows),
                sum(row in retries for row in rows),
                sum(times),
                median,
                totals.combine(table.usage(row) or Usage() for row in rows).cpu_time,
                max((peaks[row] for row in rows if row in peaks), default=None),
                sum(results) if results else None,
            )
        )
    stragglers = _stragglers(table, by_name, functions)
    return Cluster(
        sorted(functions, key=lambda function: -function.total_time),
        groups.balance(summary, "worker"),
        heapq.nlargest(_MOST, table.engine_tasks, key=table.duration),
        heapq.nlargest(_MOST, peaks, key=peaks.__getitem__),
        heapq.nlargest(_MOST, sizes, key=sizes.__getitem__),
        heapq.nlargest(_MOST, stragglers, key=lambda item: table.duration(item[0]) - item[1]),
        critical_path(table, graph(table, retries)),
    )


def _stragglers(table: Table, by_name: dict[str, list[int]], functions: list[Function]) -> list[tuple[int, float]]:
    starts, ends = (map(column.__getitem__, table.engine_tasks) for column in (table.starts, table.ends))
    delay = noticeable((max(ends) - min(starts)) / 1e9, _OF_THE_RUN)
    repeated = [function for function in functions if function.calls >= _ENOUGH_CALLS]
    # A quick function's slowest call holds nothing up while it is as short as the usual call of the main one.
    main = max(repeated, key=lambda function: function.median_time * function.calls, default=None)
    found = []
    for function in repeated:
        rows, median = by_name[function.name], function.median_time
        bar = max(median * _STRAGGLES, median + delay, main.median_time if main else 0)
        if slow := {row for row in rows if table.duration(row) > bar}:
            found += [(row, median) for row in sorted(slow - _warming_up(table, rows, slow))]
    return found


def _warming_up(table: Table, rows: list[int], slow: set[int]) -> set[int]:
    """A worker's first calls of a function, where they import what it needs or are slow on every worker."""
    by_process: dict[str, list[int]] = defaultdict(list)
    for row in rows:
        by_process[table.process(row).id].append(row)
    read = {row: (table.usage(row) or Usage()).read_bytes or 0 for row in rows}
    usual = spread.spread(list(read.values())).median
    firsts: list[int] = []
    importing: list[int] = []
    for calls in by_process.values():
        # Those on other threads wait for the same import.
        first_end = min(map(table.ends.__getitem__, calls))
        firsts += (first := [row for row in calls if table.starts[row] < first_end])
        if any(read[row] > usual + _IMPORTED for row in first):
            importing += (row for row in first if table.duration(row) < _LONGEST_IMPORT)
    return set(firsts if len(firsts) > 1 and slow.issuperset(firsts) else importing)


def _retries(table: Table) -> set[int]:
    """A try that follows a success is no retry: Dask computes a released input again, and reschedules in a shuffle."""
    failed, succeeded, found = {*table.errors, *table.unended}, set(), set()
    for row in sorted(table.engine_tasks, key=table.starts.__getitem__):
        task = table.engine_tasks[row]
        if task.attempt and task.id not in succeeded:
            found.add(row)
        if row in failed:
            succeeded.discard(task.id)
        else:
            succeeded.add(task.id)
    return found


def graph(table: Table, retries: set[int] | None = None) -> dict[int, list[int]]:
    """For each task, in order of start, the tasks that it needed: its inputs and its own previous try.

    An id may come again, in a retry or a later computation. An input is then the latest that began before.
    """
    latest: dict[str, int] = {}
    needs, retries = {}, _retries(table) if retries is None else retries
    for row in sorted(table.engine_tasks, key=table.starts.__getitem__):
        task = table.engine_tasks[row]
        wanted = (*task.dependencies, task.id) if row in retries else task.dependencies
        needs[row] = [latest[key] for key in dict.fromkeys(wanted) if key in latest]
        latest[task.id] = row
    return needs


def critical_path(table: Table, needs: dict[int, list[int]]) -> list[int]:
    """The chain of dependent tasks that ran longest: no number of workers makes the run shorter than this."""
    length: dict[int, float] = {}
    previous: dict[int, int | None] = {}
    for row, needed in needs.items():
        previous[row] = before = max(needed, key=length.__getitem__, default=None)
        # A task may begin on a generator's first item, long before that input has ended.
        length[row] = table.duration(row)
        if before is not None:
            length[row] = length[before] + groups.covered(table, (before, row)) - table.duration(before)
    path, last = [], max(length, key=length.__getitem__, default=None)
    while last is not None:
        path.append(last)
        last = previous[last]
    return path[::-1]
