"""What there is to say of a run without reading all of it."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from instrument._journal import layout
from instrument._journal.segments import NewerFormat
from instrument._recording import labels, status
from instrument._recording.journal import Journal, journals
from instrument._recording.processes import ProcessTree

RunStatus = Literal["running", "finished", "failed", "killed", "unknown", "unreadable"]


class Entry(NamedTuple):
    id: str
    name: str | None
    tags: dict[str, str]
    status: RunStatus
    start_time: float | None
    duration: float | None
    processes: int
    script: labels.Script | None = None
    attached: bool = False


def describe(folder: str) -> Entry:
    try:
        programs = [journal.skim() for journal in journals(folder, layout.PROGRAM)]
    except NewerFormat:
        programs = []
    if not programs:
        return Entry(os.path.basename(folder), None, {}, "unreadable", None, None, 0)
    tree = ProcessTree(folder, programs)
    found, named = status.judge(tree).status, labels.of(journal.process for journal in programs)
    script, attached = labels.script_of(journal.process for journal in programs), tree.attached is not None
    return Entry(os.path.basename(folder), *named, found, *extent(programs, found), tree.count, script, attached)


def extent(programs: Sequence[Journal], found: RunStatus) -> tuple[float | None, float | None]:
    """When the run's first process started, and the seconds from then to its end."""
    start = min(filter(None, (journal.process.start_time for journal in programs)), default=None)
    end = time.time_ns() if found == "running" else max(map(status.last_seen, programs), default=0)
    return start and start / 1e9, start and max(0, end - start) / 1e9


def is_running(folder: str) -> bool:
    states = {journal.judge() for journal in journals(folder, layout.PROGRAM)}
    # Only their heartbeats tell of processes that are elsewhere.
    return "running" in states or ("unknown" in states and describe(folder).status == "running")
