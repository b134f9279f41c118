"""`report --json`. Its fields are a contract: add, but never rename or remove."""

from __future__ import annotations

from typing import Any

from instrument._analysis.summary import Summary

VERSION = 1


def build(summary: Summary) -> dict[str, Any]:
    start = summary.start_time
    limits = [process.memory_limit for process in summary.processes if process.memory_limit]
    return {
        "version": VERSION,
        "run": {
            "id": summary.id,
            "dropped": summary.dropped,
            "start_time": None if start is None else start / 1e9,
            "duration": summary.duration,
            "processes": len(summary.processes),
            "memory_limit": min(limits, default=None),
            "problems": summary.problems,
        },
        "spans": [
            {
                "path": list(node.path),
                "count": node.count,
                "errors": node.errors,
                "killed": node.killed,
                "open": node.open,
                "total_time": node.total_time,
                "self_time": node.self_time,
                "usage": None if node.usage is None else vars(node.usage),
            }
            for node in summary.root.walk()
        ],
    }
