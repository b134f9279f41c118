"""What is kept of a run that has ended, in its `summary.json`."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

from instrument._analysis import catalog, functions, gate, verdict
from instrument._analysis.advice.request import need
from instrument._analysis.curves import Curves
from instrument._analysis.summary import Node, Summary
from instrument._recording import labels

_MOST_PATHS, _DEEPEST, _MOST_FUNCTIONS = 500, 40, 20
_USAGE = ("cpu_time", "peak_memory", "memory_growth")


class Digest(NamedTuple):
    id: str
    name: str | None = None
    tags: dict[str, str] = {}  # noqa: RUF012
    status: str = "unreadable"
    start_time: float | None = None
    duration: float | None = None
    processes: int = 0
    peak_memory: int | None = None
    cpu_time: float | None = None
    partial: bool = False
    whole: bool = False
    """It finished, lost no process and lacks nothing, so other runs can be compared with it."""
    needed_memory: int | None = None
    needed_cores: int | None = None
    ran_out: bool = False
    """Of memory, so that `needed_memory` is a guess."""
    spans: list[dict[str, Any]] = []  # noqa: RUF012
    functions: list[dict[str, Any]] = []  # noqa: RUF012
    """Both as in `report --json`, with only what `diff` needs."""
    all_paths: bool = True


def of(summary: Summary, curves: Curves, most_paths: int | None = _MOST_PATHS) -> Digest:
    ending = verdict.of(summary)
    needed, nodes = need(summary, curves, ending), list(summary.root.walk())
    shallow = [node for node in nodes if node.depth <= _DEEPEST or most_paths is None]
    longest = set(heapq.nlargest(most_paths or len(nodes), shallow, key=lambda node: node.total_time))
    rows = [_row(node) for node in nodes if node in longest]
    lost_work = any(death.path for death in ending.deaths)
    hottest: Any = functions.of(summary).run.functions[:_MOST_FUNCTIONS]
    return Digest(
        summary.id,
        *labels.of(summary.processes),
        ending.status,
        *catalog.extent(summary.journals, ending.status),
        summary.tree.count,
        max((max(allocation.peak or 0, allocation.held) for allocation in curves.allocations), default=0) or None,
        None if any(each.lacks_a_parent for each in curves.allocations) else summary.tree.cpu_time(curves.cpu_times),
        partial=bool(ending.partial),
        whole=ending.status == "finished" and not (ending.partial or lost_work),
        needed_memory=needed.memory,
        needed_cores=needed.cores,
        ran_out=needed.guess,
        spans=rows,
        functions=[function._asdict() for function in hottest],
        all_paths=len(rows) == len(nodes),
    )


def _row(node: Node) -> dict[str, Any]:
    row = {"path": list(node.path), "count": node.count, "total_time": node.total_time}
    return row | ({"usage": {name: getattr(usage, name) for name in _USAGE}} if (usage := node.usage) else {})


def parse(saved: dict[str, Any]) -> Digest | None:
    """None unless every figure is of its type: a recording may come from anywhere."""
    try:
        digest = Digest(**{name: saved[name] for name in Digest._fields})
    except KeyError:
        return None
    counts = (digest.peak_memory, digest.needed_memory, digest.needed_cores)
    times = (digest.start_time, digest.duration, digest.cpu_time)
    valid = (
        isinstance(digest.tags, dict)
        and all(type(text) is str for text in (digest.id, digest.name or "", digest.status, *digest.tags.values()))
        and all(count is None or (type(count) is int and 0 <= count < 1 << 63) for count in counts)
        and all(time is None or (type(time) in (int, float) and 0 <= time < 1e11) for time in times)
        and isinstance(digest.functions, list)
    )
    return digest if valid else None


def comparable(digest: Digest) -> bool:
    """Checking the rows takes longer than reading them, so only those who use them do."""
    return gate.fault_in({"spans": digest.spans}) is None
