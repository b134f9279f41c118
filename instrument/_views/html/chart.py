"""The timeline's section, and the data that chart.js draws. Every part has a budget, so that the page stays small."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from itertools import compress
from typing import Any

from instrument import _units as units
from instrument._analysis.curves import Allocation, Curve, Curves
from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._journal.model import Mark, Span
from instrument._recording.processes import ProcessTree
from instrument._recording.table import RowOptions
from instrument._views.html.details import Details
from instrument._views.html.index import Index, Pool, encode
from instrument._views.html.text import Colors, clip, section
from instrument._views.layout import bars

_MOST_CURVES, _MOST_MARKS, _MOST_ATTRIBUTES = 8, 1000, 12
_MARK_BUDGET, _MOST_DIGITS = 200_000, 7  # bytes
ROWS = RowOptions(most_marks=_MOST_MARKS + 1)
"""One mark more than is drawn, to tell whether some are left out."""
_HELD = 2.0  # seconds
_DETAIL = 3
"""Where a bar's or a call's numbers have that of its details."""


def build(summary: Summary, curves: Curves, colors: Colors, index: Index, room: int) -> tuple[dict[str, Any], str]:
    """The data, in at most `room` bytes, and the markup."""
    table, zero, nodes = summary.table, summary.start_time or 0, summary.nodes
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
    details, known = Details(summary, room), {}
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
    if max(len(curves.allocations), len(curves.devices)) > _MOST_CURVES:
        notes.append(f"Each plot shows at most {_MOST_CURVES} hosts or GPUs.")
    if not data["panels"]:
        notes.append("There are no curves: the run was too short to be sampled, or sampling was off.")
    return data, _section(" ".join(notes))


def _section(notes: str) -> str:
    return section(
        "timeline",
        "Timeline",
        '<span class="mouse">Drag to zoom, Shift-drag to move, click a span to select it.</span>'
        '<span class="touch">Tap a span to select it. Pinch to zoom, swipe sideways to move.</span>'
        '<span class="keys">Arrows select, Enter fits it, + and − zoom, Shift-arrows move, Escape resets.</span>',
        '<div class="beside"><div><p id="selected" aria-live="polite"></p>'
        '<div id="chart" tabindex="0" role="application" aria-label="Timeline. The arrow keys select a span.">'
        '<canvas id="bars"></canvas><div id="plot"></div><noscript>The timeline needs JavaScript.</noscript></div>'
        f'<p class="hint">{escape(notes)}</p></div>'
        '<aside id="panel" tabindex="0" aria-label="The selected span"></aside></div><div id="tip" hidden></div>',
        '<div class="controls"><button id="zoom-in" aria-label="Zoom in">+</button>'
        '<button id="zoom-out" aria-label="Zoom out">−</button><button id="reset" disabled>Whole run</button></div>',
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
    values = [float(f"{curve[at] * scale:.4g}") if at in curve else None for at in range(max(curve) + 1)]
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
