"""`instrument spans` in a terminal."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from instrument import _units as units
from instrument._findings.cells import shorten
from instrument._units import printable
from instrument._views.screen import Cell, Screen


def show(rows: Sequence[dict[str, Any]], total: int, screen: Screen) -> None:
    """`rows` are the first of `total` calls, with the columns of `rows()`."""
    if not rows:
        screen.line("No call matches.")
        return
    runs = len({row["run_id"] for row in rows}) > 1
    ranks, tasks = (any(row[name] is not None for row in rows) for name in ("rank", "wall_time"))
    lines: list[list[Cell]] = []
    for row in rows:
        clock = time.strftime("%m-%d %H:%M:%S" if runs else "%H:%M:%S", time.localtime(row["start_time"] / 1e9))
        line: list[Cell] = [printable(row["path"]), clock, units.duration(row["duration"])]
        line += [units.UNKNOWN if row["rank"] is None else str(row["rank"])] * ranks
        lines.append(
            line + [units.duration(row["cpu_time"]), units.peak(row["peak_memory"], row["peak_exact"])] * tasks
        )
    headings = ["path", "started", "took", *["rank"] * ranks, *["CPU", "peak memory"] * tasks]
    notes = [_note(row, runs, screen.width - 2) for row in rows]
    screen.table(headings, lines, below=notes)
    if total > len(rows):
        screen.paragraph(
            f"… {total - len(rows):,} more. Narrow it with --under, --failed or --slowest, or use --json", "dim"
        )


def _note(row: dict[str, Any], with_run: bool, width: int) -> Text | None:
    attributes = {key: value for key, value in json.loads(row["attributes"]).items() if key != "error.type"}
    # A command's error type is its exit code, which the attributes give with its name.
    error = "" if (row["error_type"] or "").isdigit() else row["error_type"]
    fate = [] if row["status"] == "ok" else [error or row["status"]]
    words = [*fate, *[f"run {row['run_id']}"] * with_run, *(f"{key}={value}" for key, value in attributes.items())]
    return Text("  " + shorten(printable(" · ".join(words)), width), "red" if fate else "dim") if words else None
