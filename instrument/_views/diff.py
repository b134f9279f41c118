"""The change between two runs, in a terminal and as JSON."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rich.text import Text

from instrument import _units as units
from instrument._analysis import tolerance
from instrument._analysis.comparison import Comparison
from instrument._analysis.context import Difference
from instrument._analysis.diff import SIZES, Change, Measure, PathChange
from instrument._analysis.line_changes import LineChange
from instrument._analysis.tolerance import Judged, Limit, Outcome
from instrument._findings.labels import location
from instrument._findings.unusual import label_of_change
from instrument._remote.states import State
from instrument._units import plural, printable
from instrument._views.screen import Cell, Screen

_TITLES = {"time": "time", "cpu": "CPU", "memory": "peak memory", "growth": "memory growth"}
_AROUND = {"git_commit": "git commit", "python": "Python", "cpu_model": "CPU model", "cores": "cores"}
_NOTABLE = 0.05
_MOST_LISTED, _MOST_IGNORED, _MOST_LINES, _MOST_DIFFERENCES = 10, 3, 5, 20
# A smaller change of a line or a state is within the error of sampling: in seconds, and as a share of the run.
_LEAST_SECONDS, _LEAST_SHARE = 0.05, 0.01


def show(found: Comparison, metrics: Iterable[Measure], screen: Screen) -> None:
    screen.paragraph(f"From {printable(found.before.name)} to {printable(found.after.name)}", "bold")
    for metric in metrics:
        _show_paths(found.rows, metric, screen)
    if any(change.within_spread for row in found.rows for change in row.changes.values()):
        screen.line("~ within the calls' own spread: it may be noise", "dim")
    least = max(_LEAST_SECONDS, _LEAST_SHARE * sum(before for before, _ in found.states.values()))
    _show_lines(found.lines, least, screen)
    _show_states(found.states, least, screen)
    if found.doubt >= least:
        screen.paragraph(
            f"Before, sampling began {units.duration(found.doubt)} later, so the lines that ran first can seem to have "
            "grown by that much. `instrument run` samples from the start.",
            "dim",
        )
    _show_functions(found, screen)
    _show_differences(found.differences, screen)
    if found.limit is not None:
        _show_verdict(found, found.limit, screen)


def _table(headings: list[str], cells: list[list[Cell]], screen: Screen) -> None:
    if cells:
        screen.line()
        screen.table(headings, cells)


def _figures(row: PathChange, metric: Measure) -> list[str]:
    """Before and after."""
    values = row.changes[metric][:2]
    return list(map(units.peak, values, row.peaks_exact) if metric in SIZES else map(units.duration, values))


def _percent(change: Change) -> Text:
    if (ratio := change.ratio) is None:
        return Text("")
    text = f"{ratio + 1:,.0f}×" if ratio >= 9 else f"{ratio:+.0%}" if abs(ratio) >= 0.005 else "0%"
    if change.within_spread:
        return Text(f"~{text}", "dim")
    return Text(text, "" if abs(ratio) < _NOTABLE else "red" if ratio > 0 else "green")


def _seconds_more(seconds: float) -> Text:
    return Text(f"+{units.duration(seconds)}", "red") if seconds > 0 else Text(f"-{units.duration(-seconds)}", "green")


def _show_paths(rows: list[PathChange], metric: Measure, screen: Screen) -> None:
    rows = [row for row in rows if row.changes[metric][:2] != (None, None)]
    recounted = {row.path for row in rows if row.status == "both" and row.counts[0] != row.counts[1]}
    has_calls = metric == "time" and bool(recounted)
    cells: list[list[Cell]] = []
    for row in rows:
        if metric == "time":
            name = "  " * min(len(row.path) - 1, 10) + units.path(row.path[-1:])
        else:
            name = units.path(row.path[-2:])
        verdict = _percent(row.changes[metric]) if row.status == "both" else Text(row.status, "yellow")
        cells.append([name, *_figures(row, metric), verdict])
        if has_calls:
            cells[-1].append(f"{row.counts[0]:,} → {row.counts[1]:,}" if row.path in recounted else "")
    _table([_TITLES[metric], "before", "after", "change", *(["calls"] if has_calls else [])], cells, screen)


def _show_lines(lines: list[LineChange], least: float, screen: Screen) -> None:
    cells: list[list[Cell]] = []
    for each in lines[:_MOST_LINES]:
        if each.after - each.before >= least:
            figures = map(units.duration, (each.before, each.after))
            change = _seconds_more(each.after - each.before)
            cells.append([label_of_change(each), *figures, change, _state_that_grew(each)])
    _table(["lines that grew", "before", "after", "change", "in"], cells, screen)


def _state_that_grew(line: LineChange) -> str:
    states = line.states_after.keys() - {State.RUNNABLE.value}
    return printable(max(states, key=lambda state: line.states_after[state] - line.states_before.get(state, 0.0)))


def _show_states(states: dict[str, tuple[float, float]], least: float, screen: Screen) -> None:
    cells: list[list[Cell]] = [
        [printable(state), units.duration(before), units.duration(after), _seconds_more(after - before)]
        for state, (before, after) in states.items()
        if abs(after - before) >= least
    ]
    _table(["states that changed", "before", "after", "change"], cells, screen)


def _show_functions(found: Comparison, screen: Screen) -> None:
    """Their time is shown only where a run has no lines to compare. A function's hottest need not be what grew."""
    cells: list[list[Cell]] = []
    for each in found.functions:
        name = f"{printable(each.name)} ({location(each.file, 0).removesuffix(':0')})"
        if each.measure == "memory_growth":
            grown = Text(f"+{units.size(each.after - each.before)}", "red")
            cells.append([f"{name}, in memory", units.size(each.before), units.size(each.after), grown])
        elif not found.lines:
            figures = map(units.duration, (each.before, each.after))
            cells.append([name, *figures, _seconds_more(each.after - each.before)])
    _table(["functions that grew", "before", "after", "change"], cells, screen)


def _show_differences(differences: list[Difference], screen: Screen) -> None:
    if not differences:
        return
    screen.line()
    screen.line("What else differs", "bold")
    for kind, name, *values in differences[:_MOST_DIFFERENCES]:
        what = f"tag {name}" if kind == "tag" else name or _AROUND.get(kind, kind)
        before, after = (_spelled(kind, value) for value in values)
        screen.paragraph(printable(f"  {what}: {before} → {after}"), indent="    ")
    if len(differences) > _MOST_DIFFERENCES:
        screen.line(f"  … and {len(differences) - _MOST_DIFFERENCES:,} more; --json lists them", "dim")


def _spelled(kind: str, value: str | float | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, str):
        return value[:12] if kind == "git_commit" else value
    return f"{value:g}"


def _show_verdict(found: Comparison, limit: Limit, screen: Screen) -> None:
    over = found.regressions
    screen.line()
    screen.line(
        f"{plural(len(over), 'regression') if over else 'No regression'} over {limit.ratio * 100:g}%",
        "bold red" if over else "green",
    )
    _list(over, _MOST_LISTED, "", screen)
    for path in found.unsampled_regressions[:_MOST_IGNORED]:
        screen.paragraph(
            f"The line is not known: {units.path(path)} was over before sampling began. "
            "`instrument run` samples from the start."
        )
    reasons = {
        Outcome.TOO_SMALL: "Ignored as too small to matter (see --min-change):",
        Outcome.SLOWER_MACHINE: "Ignored, since the machine was slower and not the code:",
        Outcome.WITHIN_HISTORY: "Ignored as within the spread of the earlier runs:",
        Outcome.NOT_KNOWN: "Not checked, since the figure before is a lower bound:",
    }
    for outcome, reason in reasons.items():
        if ignored := [each for each in found.judged if each.outcome is outcome]:
            screen.line(reason, "dim")
            _list(ignored, _MOST_IGNORED, "dim", screen)
    if alone := sum(row.status != "both" for row in found.rows):
        screen.line(f"Not checked: {plural(alone, 'path')} that only one of the runs has", "yellow")
    if sampled := sum(tolerance.may_hide_a_spike(row, limit) for row in found.rows):
        screen.paragraph(f"Not checked: brief spikes of memory in {plural(sampled, 'path')} marked ≥", "yellow")
    if masked := [row for row in found.rows if tolerance.may_hide_slower_code(row, limit)]:
        deepest = units.path(max(masked, key=lambda row: len(row.path)).path)
        screen.paragraph(
            f"Not checked: this run had a faster CPU, which may hide slower code in {plural(len(masked), 'path')}, "
            f"such as {deepest}",
            "yellow",
        )


def _list(judged: list[Judged], most: int, style: str, screen: Screen) -> None:
    for row, metric, _ in judged[:most]:
        text = f"  {units.path(row.path)}: {_TITLES[metric]} {' → '.join(_figures(row, metric))}"
        waits = row.cpu_wait[:2]
        if metric == "time" and max(wait or 0.0 for wait in waits) > _NOTABLE * (row.changes[metric].before or 0.0):
            text += f", of which waiting for a CPU {' → '.join(map(units.duration, waits))}"
        if metric in ("time", "cpu") and (speed := row.cpu_speed.ratio) and abs(speed) > _NOTABLE:
            text += f", on a CPU that was {abs(speed):.0%} {'faster' if speed > 0 else 'slower'}"
        screen.paragraph(text, style, indent="    ")
    if len(judged) > most:
        screen.line(f"  … and {len(judged) - most:,} more; --json lists them", "dim")


def as_json(found: Comparison) -> dict[str, Any]:
    outcomes: dict[tuple[str, ...], dict[Measure, Outcome]] = {row.path: {} for row in found.rows}
    for row, metric, outcome in found.judged:
        outcomes[row.path][metric] = outcome
    caveats = [f"{side.name} {flaw}" for side in (found.before, found.after) for flaw in side.flaws]
    return {
        "version": 1,
        "before": found.before.name,
        "after": found.after.name,
        "partial": bool(caveats),
        "caveats": caveats,
        "regressions": len(found.regressions),
        "spans": [_path_as_json(row, outcomes[row.path]) for row in found.rows],
        "functions": [each._asdict() for each in found.functions],
        "lines": list(map(_line_as_json, found.lines)),
        "states": {state: _pair(seconds) for state, seconds in found.states.items()},
        "context": [each._asdict() for each in found.differences],
    }


def _pair(values: Iterable[object]) -> dict[str, object]:
    return dict(zip(("before", "after"), values, strict=True))


def _path_as_json(row: PathChange, outcomes: dict[Measure, Outcome]) -> dict[str, Any]:
    return {
        "path": list(row.path),
        "status": row.status,
        "count": _pair(row.counts),
        **{metric: _change_as_json(change) for metric, change in row.changes.items()},
        "cpu_wait": _pair(row.cpu_wait[:2]),
        "cpu_speed": _pair(row.cpu_speed[:2]),
        "peak_exact": _pair(row.peaks_exact) if row.changes["memory"][:2] != (None, None) else None,
        "regressed": [metric for metric, outcome in outcomes.items() if outcome is Outcome.REGRESSION],
        "ignored": {metric: outcome.value for metric, outcome in outcomes.items() if outcome is not Outcome.REGRESSION},
    }


def _change_as_json(change: Change) -> dict[str, Any] | None:
    if (change.before, change.after) == (None, None):
        return None
    return change._asdict() | {"change": change.difference, "ratio": change.ratio}


def _line_as_json(line: LineChange) -> dict[str, Any]:
    old, new = line.states_before, line.states_after
    return {
        "file": line.file,
        "line": line.line,
        "before": line.before,
        "after": line.after,
        "line_before": line.line_before,
        "function": line.function or None,
        "call": line.call,
        "states": {state: _pair((old.get(state, 0.0), new.get(state, 0.0))) for state in old | new},
    }
