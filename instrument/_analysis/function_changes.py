"""The functions that explain why one run took longer, or more memory, than another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from instrument._analysis.line_changes import LineChange

_MOST = 3
# A smaller change is within the error of sampling.
_LEAST = {"self_time": 0.1, "memory_growth": 16 << 20}
_LEAST_RATIO = 0.05


class FunctionChange(NamedTuple):
    name: str
    file: str
    line: int
    call: str | None
    measure: str
    before: float
    after: float


def _by_function(rows: Sequence[dict[str, Any]], measure: str) -> dict[tuple[str, str], float]:
    """Not by line, which an edit moves. A saved report may have been edited too."""
    totals: dict[tuple[str, str], float] = {}
    for row in rows:
        if type(value := row.get(measure)) in (int, float) and 0 <= row[measure] < 1e30:
            totals[_key(row)] = totals.get(_key(row), 0) + (value or 0)
    return totals


def _key(row: dict[str, Any]) -> tuple[str, str]:
    # Two checkouts or environments differ in all but the end of a path.
    return str(row.get("name")), str(row.get("file")).replace("\\", "/").rpartition("/")[2]


def grown(
    before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]], lines: Sequence[LineChange]
) -> list[FunctionChange]:
    """From the `functions` of two reports. Nothing unless both runs have stacks.

    A function's line is the one of `lines` that grew most, and without those its hottest.
    """
    found = []
    grew_most = {_key({"name": each.function, "file": each.file}): each for each in reversed(lines)}
    rows = {_key(row): row for row in reversed(after)}
    for measure, least in _LEAST.items() if before and after else ():
        old, new = _by_function(before, measure), _by_function(after, measure)
        least = max(least, _LEAST_RATIO * sum(old.values()))
        for key in sorted(new, key=lambda key: old.get(key, 0) - new[key])[:_MOST]:
            if new[key] - old.get(key, 0) > least:
                row = rows[key]
                line, call = row["line"] if type(row.get("line")) is int else 0, row.get("call") and str(row["call"])
                if measure == "self_time" and key in grew_most:
                    line, call = grew_most[key].line, grew_most[key].call
                found.append(
                    FunctionChange(key[0], str(row.get("file")), line, call, measure, old.get(key, 0), new[key])
                )
    return found
