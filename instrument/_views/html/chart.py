"""The timeline's section, and the data that chart.js draws. Every part has a budget, so that the page stays small."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from itertools import compress
from typing import Any

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.curves import Allocation, Curve, Curves
from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._findings import stalls
from instrument._findings.report import Report
from instrument._journal.model import Mark, Span
from instrument._recording.processes import ProcessTree
from instrument._recording.table import RowOptions
from instrument._views.html import flame, states
from instrument._views.html.details import Details
from instrument._views.html.index import Index, Pool, encode
from instrument._views.html.text import Colors, clip, section
from instrument._views.layout import bars

_MOST_CURVES, _MOST_MARKS, _MOST_ATTRIBUTES = 8, 1000, 12
_MARK_BUDGET, _MOST_DIGITS = 200_000, 7  # bytes
ROWS = RowOptions(most_marks=_MOST_MARKS + 1, slices=True)
"""One mark more than is drawn, to tell whether some are left out."""
_HELD = 2.0  # seconds
_DETAIL = 3
"""Where a bar's or a call's numbers have that of its details."""


def build(report: Report, colors: Colors, index: Index, room: int) -> tuple[dict[str, Any], str]:
    """The data of the timeline and the flame graph, in at most `room` bytes, and the timeline's markup."""
    summary, curves = report.summary, report.curves
    table, zero, nodes = summary.table, summary.run_start, summary.nodes
    listed = {span.span_id for span, _ in index.calls}
    tracks = bars.lay_out(summary, compress(range(len(table)), map(listed.__contains__, table.ids)))
    drawn = [bar for track in tracks for line in track.lines for bar in line]
    drawn.sort(key=lambda bar: (bar.row not in table.unended, not bar.errors, bar.start - bar.end))
    single = [bar.row for bar in drawn if bar.spans == 1]
    marks = table.marks

    def numbers(bar: bars.Bar) -> list[int]:
        fate, node = _fate(table.unended.get(bar.row) if bar.spans == 1 else None), nodes[bar.row]
        times = bar.start - zero, bar.end - bar.start
        return [*times, index.path(node), 0, colors.of(node), bar.spans, int(bar.errors), fate]

    of_row = {bar.row: numbers(bar) for bar in drawn}
    hosts = host_names(summary.processes)
    track_of = {process.id: at for at, track in enumerate(tracks) for process in track.processes}
    # The task of `instrument run` is the whole run, and must not have other shares than that.
    is_span, tops = functions.of(summary).is_span, list(summary.root.children.values())
    marked = Pool(_MARK_BUDGET, "…")
    calls = [
        [
            *(span.start_time - zero, span.end_time - span.start_time, index.path(node), 0, colors.of(node), 1),
            *(int(span.status == "error"), _fate(span), track_of.get(span.process.id, -1)),
        ]
        for span, node in index.calls
    ]
    data: dict[str, Any] = {
        "duration": summary.duration,
        "hasSpans": any(map(is_span, summary.root.walk())),
        "jobPath": index.path(tops[0]) if len(tops) == 1 and not is_span(tops[0]) else None,
        "stalls": _stalls(report, zero),
        "tracks": [
            {
                "label": _label(track, summary.tree, hosts),
                "threads": {at: clip(name, 60) for at, name in track.threads.items()},
            }
            for track in tracks
        ],
        "calls": calls,
        "marks": [
            [track_of.get(mark.process.id, 0), (mark.time - zero) / 1e9, marked.number(_mark(mark))]
            for mark in marks[: _MOST_MARKS if tracks else 0]
        ],
        "markTexts": marked.values,
        "paths": index.paths,
        "names": index.names.values,
        "step": curves.step,
        "panels": [panel for panel in _panels(summary, curves) if panel["curves"]],
    }
    room -= len(encode([data, list(of_row.values())])) + _MOST_DIGITS * (len(single) + len(calls))
    data["stacks"] = states.build(summary, index, zero, room // 2)
    data["extent"] = _extent(summary, data["stalls"], zero)
    room -= len(encode(data["stacks"]))
    details, known = Details(summary, index, room), {}
    for call, (span, node) in zip(calls, index.calls, strict=True):
        known[span.span_id] = call[_DETAIL] = details.number(node, span)
    for row in single:
        if (number := known.get(table.ids[row])) is None:
            number = details.number(nodes[row], table.span(row))
        of_row[row][_DETAIL] = number
    for track, entry in zip(tracks, data["tracks"], strict=True):
        entry["lines"] = [[number for bar in line for number in of_row[bar.row]] for line in track.lines]
    data |= {"details": details.records.values, "texts": details.texts.values}

    notes = []
    if len(drawn) < len(table):
        notes.append(f"{len(table):,} spans are merged into {len(drawn):,} bars, each coloured as its longest span.")
    if any(track.folded for track in tracks):
        notes.append("Too many spans ran at once for each to have a line, so some lie over each other.")
    if len(marks) > _MOST_MARKS or any(
        pool.overflowed for pool in (index.names, details.texts, details.records, marked)
    ):
        notes.append("Some names, attributes or marks are left out.")
    if notes:
        notes.append("The command instrument timeline writes them all.")
    if summary.detail_since is not None and summary.detail_since > (summary.start_time or 0):
        since = units.duration((summary.detail_since - zero) / 1e9)
        notes.append(f"The size cap has removed spans from before {since}.")
    notes += states.notes(summary, data["stacks"], zero)
    if max(len(curves.allocations), len(curves.devices)) > _MOST_CURVES:
        notes.append(f"Each plot shows at most {_MOST_CURVES} hosts or GPUs.")
    if not data["panels"]:
        notes.append("There are no curves: the run was too short to be sampled, or sampling was off.")
    return data, _section(summary, data["stalls"], " ".join(notes))


def _extent(summary: Summary, marked: list[dict[str, Any]], zero: int) -> tuple[float, float]:
    """In seconds after `zero`. A program may go on, or hang, long after its last span."""
    sampled_until = summary.slices.end if summary.window.under is None else 0
    end = (max(summary.end_time or 0, sampled_until) - zero) / 1e9
    return ((summary.start_time or 0) - zero) / 1e9, max([end, *(stall["to"] for stall in marked)])


def _stalls(report: Report, zero: int) -> list[dict[str, Any]]:
    """In the order of `Report.stalls`, with the report's sentences."""
    window, marked = report.summary.window, []
    for stall in report.stalls:
        pause = stall.pause
        finding = stalls.finding(stall, is_live=not report.verdict.has_ended, run_start=zero)
        marked.append(
            {
                "from": max(0, max(pause.start_time, window.since) - zero) / 1e9,
                "to": (min(pause.end_time, window.until) - zero) / 1e9,
                "label": f"Stall of {units.duration(pause.duration)}",
                "words": [clip(sentence, 600) for sentence in (finding.title, *finding.evidence)],
            }
        )
    return marked


def _section(summary: Summary, marked: list[dict[str, Any]], notes: str) -> str:
    buttons = "".join(
        f'<button data-stall="{at}">{escape(stall["label"])}, from {units.duration(stall["from"])}</button>'
        for at, stall in enumerate(marked)
    )
    return section(
        "timeline",
        "Timeline",
        '<span class="mouse">Click a span or a moment. Drag to choose a range, and Shift-drag to move it.</span>'
        '<span class="touch">Tap a span or a moment. Pinch to choose a range, and swipe sideways to move it.</span>'
        '<span class="keys">Arrows choose, Enter fits a span, + and − zoom, [ and ] crop, Escape resets.</span>',
        (f'<div id="stalls" class="controls">{buttons}</div>' if buttons else "")
        + '<div class="beside"><div><p id="selected" aria-live="polite"></p><ul id="legend" class="legend"></ul>'
        '<div id="chart" tabindex="0" role="application" '
        'aria-label="Timeline. The arrow keys choose a span, and below the spans a thread and a moment.">'
        '<canvas id="bars"></canvas><div id="plot"></div><noscript>The timeline needs JavaScript.</noscript></div>'
        f'<p class="hint">{escape(notes)}</p></div>'
        '<aside id="panel" tabindex="0" aria-label="What is chosen in the timeline"></aside></div>'
        '<div id="tip" hidden></div>',
        '<div class="controls"><button id="zoom-in" aria-label="Zoom in">+</button>'
        f'<button id="zoom-out" aria-label="Zoom out">−</button>{flame.way_back(summary, "reset")}</div>',
    )


def _fate(span: Span | None) -> int:
    """KILLED and OPEN of page.js, or 0."""
    return 0 if span is None else 1 if span.killed else 0 if span.ended else 2


def _mark(mark: Mark) -> str:
    lines = [f"{clip(key, 40)}: {clip(str(value))}" for key, value in list(mark.attributes.items())[:_MOST_ATTRIBUTES]]
    more = len(mark.attributes) - len(lines)
    return "\n".join([clip(mark.name), *lines, *[f"… and {more} more"] * (more > 0)])


def _label(track: bars.Track, tree: ProcessTree, hosts: dict[str, str]) -> str:
    process = track.processes[0]
    own = f"rank {process.rank}" if process.rank is not None else process.worker or f"pid {process.pid}"
    if not tree.is_the_jobs(process):
        own = "instrument run"
    more = f" +{len(track.processes) - 1}" if len(track.processes) > 1 else ""
    return clip(own, 60) + more + (f" · {clip(hosts[process.id], 60)}" if len(set(hosts.values())) > 1 else "")


def _curve(name: str, curve: Curve, scale: float = 1) -> list[dict[str, Any]]:
    if not curve:
        return []
    values = [round(float(f"{curve[at] * scale:.4g}"), 4) if at in curve else None for at in range(max(curve) + 1)]
    return [{"name": clip(name, 60), "values": values}]


def _sizes(title: str, curves: list[tuple[str, Curve]], levels: dict[str, float | None]) -> dict[str, Any]:
    most = max((value for _, curve in curves for value in curve.values()), default=0)
    unit, scale = ("GiB", 2.0**-30) if most >= 1 << 30 else ("MiB", 2.0**-20)
    return {
        "title": title,
        "unit": unit,
        "curves": [one for name, curve in curves for one in _curve(name, curve, scale)],
        "levels": [
            {"label": f"{word} {units.size(size)}", "value": size * scale, "limit": word != "peak"}
            for word, size in levels.items()
            if size
        ],
    }


def _until_killed(summary: Summary, allocation: Allocation, step: float) -> Curve:
    """Its memory, with the last level held to its death, or the picture would show memory that was given back."""
    processes, memory = set(allocation.processes), allocation.memory
    ends = [span.end_time for span in summary.unended if span.killed and span.process in processes]
    if not (ends and memory):
        return memory
    last, end = max(memory), int((max(ends) - (summary.start_time or 0)) / 1e9 / step)
    return memory | dict.fromkeys(range(last, end + 1), memory[last]) if (end - last - 1) * step < _HELD else memory


def _panels(summary: Summary, curves: Curves) -> Iterator[dict[str, Any]]:
    shown, largest = curves.allocations[:_MOST_CURVES], curves.allocations[0]
    several = len({one.host for one in shown}) > 1
    names = [one.host if several else f"pid {one.processes[0].pid}" for one in shown]
    missed = (largest.peak or 0) > 1.05 * max(largest.memory.values(), default=0)
    yield _sizes(
        "Memory",
        [(name, _until_killed(summary, one, curves.step)) for name, one in zip(names, shown, strict=True)],
        {"limit": largest.memory_limit, "peak": largest.peak if missed else None},
    )
    quota = largest.cpu_quota
    yield {
        "title": "CPU",
        "unit": "cores",
        "curves": [curve for name, one in zip(names, shown, strict=True) for curve in _curve(name, one.cores)],
        "levels": [{"label": f"quota {quota:g}", "value": quota, "limit": True}] if quota and quota < 1e6 else [],
    }
    devices = sorted(curves.devices, key=lambda device: not device.held)[:_MOST_CURVES]
    busy = [curve for device in devices for curve in _curve(device.name, device.utilization, 100)]
    yield {"title": "GPU busy", "unit": "%", "curves": busy, "levels": [], "top": 100}
    total = max((device.memory_total or 0 for device in devices), default=0)
    yield _sizes("GPU memory", [(device.name, device.memory) for device in devices], {"total": total})
