"""The task graph in Graphviz's DOT language, with times and sizes, and the critical path in red."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from instrument import _units as units
from instrument._analysis import cluster
from instrument._recording.table import Table

_CRITICAL = ', color="#c0392b", penwidth=2'


def _label(*lines: str) -> str:
    escaped = (
        units.printable(line[:80]).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return 'label="' + "\\n".join(escaped) + '"'


def lines(table: Table) -> Iterator[str]:
    path = cluster.critical_path(table, needs := cluster.graph(table))
    on_path, steps = set(path), set(pairwise(path))
    yield "digraph tasks {\n  rankdir=LR\n  node [shape=box, style=rounded]\n"
    for row, needed in needs.items():
        task, usage = table.engine_tasks[row], table.usage(row)
        figures = [units.duration(table.duration(row))]
        if task.result_size is not None:
            figures.append(f"result {units.size(task.result_size)}")
        if usage and usage.peak_memory is not None and not usage.overlapped:
            figures.append(f"peak {units.peak(usage.peak_memory, usage.peak_exact)}")
        if (span := table.unended.get(row)) and span.killed:
            figures.append("killed")
        again = f" (try {task.attempt + 1})" if task.attempt else ""
        label = _label(table.names[row] + again, task.id, ", ".join(figures))
        yield f"  t{row} [{label}{_CRITICAL * (row in on_path)}]\n"
        for source in needed:
            size = table.engine_tasks[source].result_size
            label = _label("" if size is None else units.size(size))
            yield f"  t{source} -> t{row} [{label}{_CRITICAL * ((source, row) in steps)}]\n"
    yield "}\n"
