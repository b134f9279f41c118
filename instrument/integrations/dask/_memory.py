"""Records a worker's memory limit, and running totals of what that limit made it do.

They are facts of the process, which every segment restates, so they outlive the size cap and a kill.
"""

from __future__ import annotations

from typing import Any

from instrument._capture.session.current import current_recorder
from instrument._guard import guarded


def note_limit(worker: Any) -> None:
    """Only for a worker with a process of its own, which its nanny ends near this limit."""
    with guarded("recording a Dask worker's limit"):
        limit, recorder = worker.memory_manager.memory_limit, current_recorder()
        if limit and recorder is not None:
            facts = recorder.facts
            around = facts.get("cgroup_memory_limit" if "worker_memory_limit" in facts else "memory_limit")
            tightest = min(int(limit), around or int(limit))
            recorder.learn(memory_limit=tightest, worker_memory_limit=int(limit), cgroup_memory_limit=around)


def add(fact: str, count: int) -> None:
    if (recorder := current_recorder()) is not None:
        recorder.learn(**{fact: recorder.facts.get(fact, 0) + count})
