"""What was running when a process died."""

from __future__ import annotations

from typing import NamedTuple

from instrument._analysis.summary import Summary
from instrument._journal.model import Span


class Death(NamedTuple):
    span: Span
    """A killed span with no killed span inside it."""
    path: tuple[str, ...]
    task: str
    """The name of the innermost killed task around it, or its own."""
    age: float
    """How long that had run."""
    peak_memory: int | None
    peak_exact: bool
    signal: str | None
    """Known under `instrument run`."""


def find(summary: Summary) -> list[Death]:
    """Those of the OOM killer first, then the earliest: the others often follow from it."""
    killed = {span: node for span, node in summary.unended.items() if span.killed}
    by_id = {span.span_id: span for span in killed}
    parents = {span.parent_id for span in killed}
    signals = {
        span.process.pid: str(name)
        for span in killed
        if span.ended and (name := span.attributes.get("instrument.signal"))
    }
    found = []
    for span, node in killed.items():
        if span.span_id in parents:
            continue
        task = span
        for _ in range(node.depth):
            if task.usage is not None or (above := by_id.get(task.parent_id or 0)) is None:
                break
            task = above
        task = task if task.usage else span
        peak = task.usage and task.usage.peak_memory
        exact = bool(peak and task.usage and task.usage.peak_exact)
        signal = signals.get(span.process.pid if span.ended else span.process.parent_pid)
        found.append(Death(span, node.path, task.name, task.duration, peak or span.process.peak_memory, exact, signal))
    return sorted(found, key=lambda death: (death.span.error_type != "oom_killed", death.span.end_time))
