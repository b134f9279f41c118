"""The change between two runs, in a terminal and as JSON."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rich.text import Text

from instrument import _units as units
from instrument._analysis import function_changes
from instrument._analysis.diff import SIZES, Change, Limit, Measure, PathChange
from instrument._analysis.gate import Side
from instrument._findings.lines import label, location
from instrument._units import plural, printable
from instrument._views.screen import Cell, Screen

_TITLES = {"time": "time", "cpu": "CPU", "memory": "peak memory", "growth": "memory growth"}
_NOTABLE, _MOST_LISTED = 0.05, 10


def _figure(metric: Measure, value: float | None) -> str:
    return units.size(value) if metric in SIZES else units.duration(value)


def _percent(change: Change) -> Text:
    if (ratio := change.ratio) is None:
        return Text("")
    text = f"{ratio + 1:,.0f}×" if ratio >= 9 else f"{ratio:+.0%}" if abs(ratio) >= 0.005 else "0%"
    if change.within_spread:
        return Text(f"~{text}", "dim")
    return Text(text, "" if abs(ratio) < _NOTABLE else "red" if ratio > 0 else "green")


def show(
    sides: tuple[Side, Side], rows: list[PathChange], metrics: Iterable[Measure], limit: Limit | None, screen: Screen
) -> None:
    screen.paragraph(f"From {printable(sides[0].name)} to {printable(sides[1].name)}", "bold")
    for metric in metrics:
        cells: list[list[Cell]] = []
        for row in rows:
            change = row.changes[metric]
            if (change.before, change.after) == (None, None):
                continue
            indent = "  " * min(len(row.path) - 1, 10) if metric == "time" else ""
            calls = (
                f"{row.counts[0]:,} → {row.counts[1]:,}" if row.status == "both" and len(set(row.counts)) > 1 else ""
            )
            verdict = _percent(change) if row.status == "both" else Text(row.status, "yellow")
            figures: list[Cell] = [_figure(metric, change.before), _figure(metric, change.after), verdict]
            label = units.path(row.path[-1:] if metric == "time" else row.path[-2:])
            cells.append([indent + label, *figures, *([calls] if metric == "time" else [])])
        if cells:
            screen.line()
            counted = metric == "time" and any(line[-1] for line in cells)
            screen.table(
                [_TITLES[metric], "before", "after", "change", *["calls"] * counted],
                [line[: 4 + counted] for line in cells],
            )
    if any(change.within_spread for row in rows for change in row.changes.values()):
        screen.line("~ within the calls' own spread: it may be noise", "dim")
    _show_functions(sides, screen)
    if limit is None:
        return
    over = [(row, metric) for row in rows for metric in limit.exceeded(row)]
    screen.line()
    screen.line(
        f"{plural(len(over), 'regression') if over else 'No regression'} over {limit.ratio * 100:g}%",
        "bold red" if over else "green",
    )
    if alone := sum(row.status != "both" for row in rows):
        screen.line(f"Not checked: {plural(alone, 'path')} that only one of the runs has", "yellow")
    for row, metric in over[:_MOST_LISTED]:
        change = row.changes[metric]
        figures_text = f"{_TITLES[metric]} {_figure(metric, change.before)} → {_figure(metric, change.after)}"
        screen.paragraph(f"  {units.path(row.path)}: {figures_text}", indent="    ")


def _show_functions(sides: tuple[Side, Side], screen: Screen) -> None:
    cells: list[list[Cell]] = []
    for each in function_changes.grown(sides[0].functions, sides[1].functions):
        figure = units.duration if each.measure == "self_time" else units.size
        change = Text(f"+{figure(each.after - each.before)}", "red")
        # Its hottest line need not be the one that took the memory.
        in_memory = f"{printable(each.name)} ({location(each.file, 0).removesuffix(':0')}), in memory"
        cells.append(
            [
                label(*each[:4]) if each.measure == "self_time" else in_memory,
                figure(each.before),
                figure(each.after),
                change,
            ]
        )
    if cells:
        screen.line()
        screen.table(["functions that grew", "before", "after", "change"], cells)


def as_json(sides: tuple[Side, Side], rows: list[PathChange], limit: Limit | None) -> dict[str, Any]:
    def figures(change: Change) -> dict[str, Any] | None:
        if (change.before, change.after) == (None, None):
            return None
        return change._asdict() | {"change": change.difference, "ratio": change.ratio}

    spans: list[dict[str, Any]] = [
        {
            "path": list(row.path),
            "status": row.status,
            "count": dict(zip(("before", "after"), row.counts, strict=True)),
            **{metric: figures(change) for metric, change in row.changes.items()},
            "regressed": limit.exceeded(row) if limit else [],
        }
        for row in rows
    ]
    regressions = sum(len(span["regressed"]) for span in spans)
    caveats = [f"{side.name} {flaw}" for side in sides for flaw in side.flaws]
    return {
        "version": 1,
        "before": sides[0].name,
        "after": sides[1].name,
        "partial": bool(caveats),
        "caveats": caveats,
        "regressions": regressions,
        "spans": spans,
        "functions": [each._asdict() for each in function_changes.grown(sides[0].functions, sides[1].functions)],
    }
