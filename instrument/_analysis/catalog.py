"""What there is to say of a run without reading all of it."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Literal, NamedTuple

from instrument._journal import layout, reader
from instrument._recording import status
from instrument._recording.journal import journals

RunStatus = Literal["running", "finished", "failed", "killed", "unknown", "unreadable"]


class Entry(NamedTuple):
    id: str
    path: str
    name: str | None
    """The program that started it."""
    status: RunStatus
    start_time: float | None
    duration: float | None
    processes: int
    size: int


def describe(folder: str) -> Entry:
    size = 0
    for name in layout.names_in(folder):
        with contextlib.suppress(OSError):
            size += os.path.getsize(os.path.join(folder, name))
    try:
        programs = [journal.skim() for journal in journals(folder, layout.PROGRAM)]
    except reader.NewerFormat:
        programs = []
    if not programs:
        return Entry(os.path.basename(folder), folder, None, "unreadable", None, None, 0, size)
    outcome = status.judge(folder, programs)
    first = min((journal.process for journal in programs), key=lambda process: process.start_time or 1 << 63)
    start = first.start_time
    end = time.time_ns() if outcome.status == "running" else max(map(status.last_seen, programs))
    return Entry(
        os.path.basename(folder),
        folder,
        first.name,
        outcome.status,
        start and start / 1e9,
        start and max(0, end - start) / 1e9,
        len(programs),
        size,
    )


def is_running(folder: str) -> bool:
    states = {journal.judge() for journal in journals(folder, layout.PROGRAM)}
    # Only their heartbeats tell of processes that are elsewhere.
    return "running" in states or ("unknown" in states and describe(folder).status == "running")
