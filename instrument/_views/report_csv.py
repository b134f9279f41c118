"""`report --csv`: the rows of `report --json`, flat, and safe to open in a spreadsheet."""

from __future__ import annotations

import csv
from typing import Any, TextIO

from instrument._analysis.verdict import Verdict
from instrument._journal.usage import FIELDS
from instrument._units import printable

_COLUMNS = ("count", "errors", "killed", "open", "total_time", "self_time")


def _text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, and some split cells at a semicolon."""
    parts = printable(text).split(";")
    return ";".join(
        f"'{part}" if part.lstrip().lstrip('"').startswith(tuple("=+-@＝＋－＠")) else part for part in parts
    )


def write(rows: list[dict[str, Any]], verdict: Verdict, out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["path", "name", *_COLUMNS, *FIELDS, "gpu_rough", "gpu_notes", "status", "partial"])
    for row in rows:
        usage = row["usage"] or {}
        figures = [*(row[name] for name in _COLUMNS), *map(usage.get, FIELDS)]
        numbers = [f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else value for value in figures]
        caveats = _text(" ".join(row["gpu_rough"])), _text(". ".join(row["gpu_notes"]))
        writer.writerow(
            [
                _text(" > ".join(row["path"])),
                _text(row["path"][-1]),
                *numbers,
                *caveats,
                verdict.status,
                bool(verdict.partial),
            ]
        )
