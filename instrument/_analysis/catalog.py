"""What there is to say of a run without reading all of it."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Literal, NamedTuple

from instrument._journal import layout, reader
from instrument._journal.model import State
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
    states = {journal.process.state for journal in programs}
    killed = any(each.process.state == "dead" and each.open and not each.incomplete for each in programs)
    first = min((journal.process for journal in programs), key=lambda process: process.start_time or 1 << 63)
    start = first.start_time
    end = time.time_ns() if "running" in states else max(max(j.last_time, j.liveness.time) for j in programs)
    return Entry(
        os.path.basename(folder),
        folder,
        first.name,
        _status(states, killed, {journal.facts.ending for journal in programs}),
        start and start / 1e9,
        start and max(0, end - start) / 1e9,
        len(programs),
        size,
    )


def _status(states: set[State], killed: bool, endings: set[str | None]) -> RunStatus:
    """`endings` are what `instrument run` saw of its command."""
    if "running" in states:
        return "running"
    if killed or "killed" in endings:
        return "killed"
    if "failed" in endings:
        return "failed"
    return "unknown" if states == {"unknown"} else "finished"


def is_running(folder: str) -> bool:
    return any(journal.judge() == "running" for journal in journals(folder, layout.PROGRAM))
