"""What there is to say of a run without reading all of it."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Literal, NamedTuple

from instrument._journal import fate, layout, reader
from instrument._journal.model import State

Status = Literal["running", "finished", "failed", "killed", "unknown", "unreadable"]


class Entry(NamedTuple):
    id: str
    path: str
    name: str | None
    """The program that started it."""
    status: Status
    start_time: float | None
    duration: float | None
    processes: int
    size: int


def describe(folder: str) -> Entry:
    size = 0
    for name in layout.names_in(folder):
        with contextlib.suppress(OSError):
            size += os.path.getsize(os.path.join(folder, name))
    journals, states, killed = [], set(), False
    try:
        for name, numbers in layout.journals(folder).items():
            if name.startswith(layout.PROGRAM):
                verdict = fate.judge(folder, reader.first_facts(folder, name, numbers[-1]))
                journals.append(journal := reader.last_segment(folder, name, numbers))
                journal.last_time = max(journal.last_time, verdict.time)
                states.add(state := fate.state_of(journal.process, verdict))
                killed = killed or (state == "dead" and bool(journal.open) and not journal.incomplete)
    except reader.NewerFormat:
        journals = []
    if not journals:
        return Entry(os.path.basename(folder), folder, None, "unreadable", None, None, 0, size)
    first = min((journal.process for journal in journals), key=lambda process: process.start_time or 1 << 63)
    start = first.start_time
    end = time.time_ns() if "running" in states else max(journal.last_time for journal in journals)
    return Entry(
        os.path.basename(folder),
        folder,
        first.name,
        _status(states, killed, {journal.process._fact("ending", "str") for journal in journals}),
        start and start / 1e9,
        start and max(0, end - start) / 1e9,
        len(journals),
        size,
    )


def _status(states: set[State], killed: bool, endings: set[str | None]) -> Status:
    """`endings` are what `instrument run` saw of its command."""
    if "running" in states:
        return "running"
    if killed or "killed" in endings:
        return "killed"
    if "failed" in endings:
        return "failed"
    return "unknown" if states == {"unknown"} else "finished"


def is_running(folder: str) -> bool:
    return any(
        fate.judge(folder, reader.first_facts(folder, name, numbers[-1])).state == "running"
        for name, numbers in layout.journals(folder).items()
        if name.startswith(layout.PROGRAM)
    )
