"""The table of lines and programs, and the data from which lines.js draws it for the run, a path or a range."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from instrument._analysis import functions, gpu_waits, shares
from instrument._analysis.gpu_waits import GpuLoad
from instrument._analysis.source_text import SourceText
from instrument._analysis.summary import Node, Summary
from instrument._findings import causes
from instrument._findings import shares as wording
from instrument._recording.stacks import profile
from instrument._recording.stacks.profile import Profile
from instrument._stacks import origin
from instrument._views.html.index import Index, encode
from instrument._views.html.text import LONGEST_SOURCE, clip, section

# The rows that are kept for each of the three orders: of the run, and of one path or call.
_MOST_OF_THE_RUN, _MOST_OF_A_PART = 100, 8
_PATHS_BUDGET, _MOST_STACKS = 400_000, 200_000
PLACES_BUDGET = 400_000
"""The bytes of all labels and source texts."""
_LEAST_UNEXPLAINED = 0.005
_Line = TypeVar("_Line", shares.Line, profile.Line)


class Row(NamedTuple):
    """As lines.js reads it."""

    place: int
    share: float
    time: float
    cpu_time: float | None
    memory_growth: int
    states: Mapping[str, float]
    """Seconds. The state of another program is "program"."""
    words: str
    """What its time went on."""


def render(summary: Summary, way_back: str) -> str:
    """`way_back` is the button that brings the whole run's rows back."""
    found = shares.of(summary)
    if not (found.lines or found.programs):
        return ""
    headings = (
        '<th>line or program</th><th data-order="time" aria-sort="descending"><button>share</button></th>'
        '<th>time</th><th data-order="cpu"><button>CPU</button></th>'
        '<th data-order="memory"><button>memory growth</button></th><th>states</th>'
    )
    return section(
        "lines",
        "Lines",
        "Shares are of the wall clock, or of a chosen path's time. Time and CPU are summed over all threads.",
        '<p id="lines-scope" class="scope" aria-live="polite"></p>'
        f'<table id="line-table" class="lines"><thead><tr>{headings}</tr></thead><tbody></tbody></table>'
        '<p id="no-lines" class="hint" hidden></p><noscript>This table needs JavaScript.</noscript>'
        '<div class="controls"><button id="more-lines" hidden></button></div>',
        f'<div class="controls">{way_back}</div>',
    )


def build(summary: Summary, index: Index, stalled: Sequence[shares.Line]) -> dict[str, Any]:
    """The rows of the run, and of the paths that `index` has by now. The `stalled` lines are never folded away."""
    of_the_run = _of_the_run(summary, index, stalled)
    stalled_places = [index.lines.number(line.file, line.line, line.function, line.call) for line in stalled]
    return {"run": of_the_run, "ofPath": _of_paths(summary, index, of_the_run), "stalled": stalled_places}


def places(index: Index, sources: SourceText) -> list[tuple[str, str]]:
    """The label and the source text of each line that has a number by now. Text gets half of the budget at most."""
    found, bytes_left = [], PLACES_BUDGET
    for place in index.lines.values:
        is_wanted = place.file is not None and bytes_left > PLACES_BUDGET // 2
        code = sources.line(place.file or "", place.line, place.function) if is_wanted else ""
        entry = place.label, clip(code, LONGEST_SOURCE)
        bytes_left -= len(encode(entry))
        found.append(entry if bytes_left > 0 else ("…", ""))
    return found


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _row(
    place: int,
    share: float,
    line: shares.Line | profile.Line,
    time: float,
    states: Mapping[str, float],
    gpu: GpuLoad | None,
) -> Row:
    seconds = {state: float(f"{seconds:.3g}") for state, seconds in states.items()}
    words = causes.in_words(line.causes, gpu)
    if isinstance(line, shares.Line) and line.start_up_share > line.share / 2:
        words = ", ".join(filter(None, ("start-up", words)))
    elif isinstance(line, shares.Line) and line.followed > time / 2:
        words += "; its share goes to the work that it waits for"
    return Row(place, _rounded(share), _rounded(time), _rounded(line.cpu_time), line.memory_growth, seconds, words)


def _foremost(lines: Sequence[_Line], most: int) -> list[_Line]:
    """Those that would be among the first by time, by CPU or by memory growth. `lines` are in the order of time."""
    by_cpu: list[_Line] = heapq.nlargest(most, lines, key=lambda line: line.cpu_time)
    by_growth: list[_Line] = heapq.nlargest(most, lines, key=lambda line: line.memory_growth)
    kept = set(map(id, [*lines[:most], *by_cpu, *by_growth]))
    return [line for line in lines if id(line) in kept]


def _of_the_run(summary: Summary, index: Index, stalled: Sequence[shares.Line]) -> list[Row]:
    """With the report's shares."""
    found, rows = shares.of(summary), []
    longest = heapq.nlargest(_MOST_OF_A_PART, found.lines, key=lambda line: line.time)
    for line in dict.fromkeys([*_foremost(found.lines, _MOST_OF_THE_RUN), *longest, *stalled]):
        place = index.lines.number(line.file, line.line, line.function, line.call)
        states = {state.value: seconds for state, seconds in line.states.items()}
        rows.append(_row(place, line.share, line, line.time, states, line.gpu))
    for row in wording.rows(summary, full=True):
        if isinstance(row.of, shares.Program) or (row.of is None and row.share >= _LEAST_UNEXPLAINED):
            rows.append(_of_another(row, index))
    return sorted(rows, key=lambda row: -row.share)


def _of_another(row: wording.Row, index: Index) -> Row:
    """Of a program, or of what is not explained."""
    if row.of is None:
        state, words = "unknown", row.detail
    else:
        state, words = "program", ", ".join(filter(None, ("another program", row.detail)))
    return Row(index.lines.program(row.label), row.share, row.time, row.cpu_time, 0, {state: row.time}, words)


def rows_of(found: Profile, summary: Summary, index: Index, most: int = _MOST_OF_A_PART) -> list[Row]:
    """For a part of the run, such as a path or one call. Shares are of the time that was sampled in it."""
    whole, rows = found.time or 1.0, []
    for line in _foremost(found.lines, most):
        place = index.lines.number(origin.as_shown(line.file), line.line, line.name, line.call or None)
        states = {cause.state.value: cause.share * line.self_time for cause in line.causes}
        gpu = gpu_waits.at(summary, line.file, line.line, line.self_time)
        rows.append(_row(place, line.self_time / whole, line, line.self_time, states, gpu))
    return rows


def _of_paths(summary: Summary, index: Index, of_the_run: list[Row]) -> dict[int, list[Row]]:
    """The longest first, as far as the budgets go."""
    found = functions.of(summary)
    rows: dict[int, list[Row]] = {}
    stacks_left, bytes_left = _MOST_STACKS, _PATHS_BUDGET
    nodes: list[Node] = sorted(index.numbers, key=lambda node: -node.total_time) if found.samples else []
    for node in nodes:
        # The task of `instrument run` is the run, whose lines must not get a second set of shares.
        if list(summary.root.children.values()) == [node] and not found.is_span(node):
            rows[index.numbers[node]] = of_the_run
            continue
        below = [sample for each in node.walk() for sample in found.by_path.get(each, ())]
        stacks_left -= len(below)
        if stacks_left < 0 or bytes_left < 0:
            break
        inside = profile.profile([*found.by_path.get(node, ()), *below]) if below else found.in_path(node)
        rows[index.numbers[node]] = rows_of(inside, summary, index)
        bytes_left -= len(encode(rows[index.numbers[node]])) + 10
    return rows
