"""A task of Dask, Ray or Parsl that took far longer than the other calls of its function."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.cluster import Cluster
from instrument._analysis.summary import Summary
from instrument._findings.cells import shorten
from instrument._findings.finding import Finding, Kind
from instrument._recording.table import Table
from instrument._units import printable

_LEAST_SHARE = 0.05


def findings(cluster: Cluster, summary: Summary) -> Iterator[Finding]:
    """The one that held the run up longest, if that was for long enough to matter."""
    table = summary.table
    delays = [(_delay(table, row, median), row, median) for row, median in cluster.stragglers]
    delay, row, median = max(delays, default=(0.0, 0, 0.0))
    if delay <= _LEAST_SHARE * summary.duration:
        return
    name, task = shorten(printable(table.names[row]), 30), shorten(printable(table.engine_tasks[row].id), 50)
    yield Finding(
        Kind.CAUSE,
        f"One call of {name} took {units.duration(table.duration(row))}, where most take {units.duration(median)}.",
        evidence=[f"The task {task} held the run up for about {units.duration(delay)}."],
        remedy=f"Split its input, or start it first. "
        f"See it with: instrument spans --under {shlex.quote(name)} --slowest 1",
        share=delay / summary.duration,
    )


def _delay(table: Table, row: int, median: float) -> float:
    """The seconds by which a task overran, divided among all the tasks that ran meanwhile."""
    start, end = table.starts[row] + round(median * 1e9), table.ends[row]
    busy = sum(max(0, min(end, table.ends[each]) - max(start, table.starts[each])) for each in table.engine_tasks)
    tasks_at_once = busy / (end - start)
    return (end - start) / 1e9 / tasks_at_once
