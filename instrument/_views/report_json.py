"""`report --json`. Its fields are a contract: add, but never rename or remove."""

from __future__ import annotations

from typing import Any

from instrument._analysis import gpu
from instrument._analysis.cluster import Cluster
from instrument._analysis.groups import Balance
from instrument._analysis.summary import Node, Summary
from instrument._recording import labels
from instrument._recording.table import Table
from instrument._views import coverage, endings, functions
from instrument._views.findings import Report

VERSION = 1


def build(report: Report) -> dict[str, Any]:
    found = measurements(report)
    found["run"]["unlike"] = report.history and report.history.unlike()
    return found | {
        "advice": [{"kind": a.kind, "text": a.text, "evidence": a.evidence, **a.figures} for a in report.advice],
        "by": report.balance and _balance(report.balance),
        "cluster": report.cluster and _cluster(report.cluster, report.summary.table),
    }


def measurements(report: Report) -> dict[str, Any]:
    """The part that `diff` compares, which needs no other run and no row for each span."""
    summary, ended = report.summary, report.verdict
    start = summary.start_time
    limits = [process.memory_limit for process in summary.processes if process.memory_limit]
    return {
        "version": VERSION,
        "run": {
            "id": summary.id,
            **labels.of(summary.processes)._asdict(),
            "status": ended.status,
            "partial": bool(ended.partial),
            "partial_causes": list(ended.partial),
            "dropped": summary.dropped,
            "uncounted": summary.uncounted,
            "detail_since": summary.detail_since and summary.detail_since / 1e9,
            "window": coverage.window_as_json(summary.window),
            "start_time": None if start is None else start / 1e9,
            "duration": summary.duration,
            "processes": report.process_count,
            "memory_limit": min(limits, default=None),
            "problems": summary.problems,
        },
        **endings.as_json(ended),
        "functions": functions.as_json(summary),
        "stack_notes": functions.caveats(summary),
        "spans": rows(summary),
    }


def rows(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            "path": list(node.path),
            "count": node.count,
            "errors": node.errors,
            "killed": node.killed,
            "open": node.open,
            "total_time": node.total_time,
            "self_time": node.self_time if node.self_whole else None,
            "usage": (usage := node.usage) and vars(usage),
            "gpu_rough": gpu.rough(node),
            "gpu_notes": gpu.notes(node),
            "spread": _spread(node),
            "functions": functions.of_path_as_json(summary, node),
        }
        for node in summary.root.walk()
    ]


def _spread(node: Node) -> dict[str, Any]:
    return {name: found._asdict() for name in ("time", "cpu_time", "peak_memory") if (found := node.spread(name))}


def _balance(balance: Balance) -> dict[str, Any]:
    return {
        "key": balance.by,
        "groups": [group._asdict() | {"usage": group.usage and vars(group.usage)} for group in balance.groups],
        "straggler": balance.straggler and balance.straggler._asdict(),
    }


def _cluster(cluster: Cluster, table: Table) -> dict[str, Any]:
    def task(row: int) -> dict[str, Any]:
        found, usage = table.engine_tasks[row], table.usage(row)
        return {
            "name": table.names[row],
            "task_id": found.id,
            "try": found.attempt,
            "time": table.duration(row),
            "peak_memory": usage.peak_memory if usage and not usage.overlapped else None,
            "result_size": found.result_size,
        }

    return {
        "functions": [function._asdict() for function in cluster.functions],
        "workers": _balance(cluster.workers),
        "slowest": list(map(task, cluster.slowest)),
        "largest": list(map(task, cluster.largest)),
        "largest_results": list(map(task, cluster.largest_results)),
        "stragglers": [task(row) | {"median_time": median} for row, median in cluster.stragglers],
        "critical_path": list(map(task, cluster.critical_path)),
    }
