"""How a run differs from its history, and at which lines."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis import shares
from instrument._analysis.history.compare import History
from instrument._analysis.history.digest import Digest
from instrument._analysis.line_changes import LineChange
from instrument._analysis.summary import Summary
from instrument._findings.finding import Finding, Kind, SourceLine
from instrument._findings.labels import label_at
from instrument._stacks import origin
from instrument._units import printable

_MOST_LINES = 2
# A line is named if it accounts for this much of the run's change.
_NOTABLE = 0.2


def finding(history: History, summary: Summary) -> Finding | None:
    title = history.unlike()
    if title is None:
        return None
    departures = history.departures()
    named: list[tuple[SourceLine, str]] = []
    if times := departures.get("duration") or departures.get("cpu_time"):
        named += itertools.islice(_lines_behind_time(history, *times), _MOST_LINES)
    if peaks := departures.get("peak_memory"):
        named += itertools.islice(_lines_behind_memory(history, summary, *peaks), 1)
    return Finding(
        Kind.UNUSUAL,
        title,
        evidence=[words for _, words in named],
        remedy=f"See: {printable(history.diff_command)}",
        lines=list(dict.fromkeys(line for line, _ in named)),
    )


def label_of_change(line: LineChange) -> str:
    return label_at(line.function or "<module>", line.file, line.line, line.call)


def _lines_behind_time(history: History, usual: float, own: float) -> Iterator[tuple[SourceLine, str]]:
    for line in history.changed_lines():
        if (line.after - line.before) / (own - usual) >= _NOTABLE:
            place = SourceLine(line.file, line.line, line.function or "<module>")
            yield place, f"{label_of_change(line)} took {_change(line)}"


def _change(line: LineChange) -> str:
    """As a difference: its own figures leave out the wait for a CPU, and so are not those of the table of lines."""
    difference = line.after - line.before
    return f"{units.duration(abs(difference))} {'more' if difference > 0 else 'less'} than usual"


def _lines_behind_memory(
    history: History, summary: Summary, usual: float, own: float
) -> Iterator[tuple[SourceLine, str]]:
    """Of earlier runs only each function's growth is kept, so that is compared, and its largest line is named."""
    if own < usual or not all(run.functions for run in history.usual):
        return
    least = _NOTABLE * (own - usual)
    lines = sorted(shares.of(summary).lines, key=lambda line: -line.memory_growth)
    for line in (line for line in lines if line.memory_growth >= least):
        before = statistics.median(_growth_in(run, line) for run in history.usual)
        if line.memory_growth - before >= least:
            where = label_at(line.function, line.file, line.line, line.call)
            place = SourceLine(line.file, line.line, line.function)
            yield place, f"memory grew by {units.size(line.memory_growth)} at {where}"


def _growth_in(run: Digest, line: shares.Line) -> float:
    """In the function of that line."""
    rows = (row for row in run.functions if (row["name"], origin.as_shown(row["file"])) == (line.function, line.file))
    return sum(row["memory_growth"] for row in rows)
