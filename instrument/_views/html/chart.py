"""The data that chart.js draws. Every part has a budget, so that the page stays small whatever the run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from instrument import _units as units
from instrument._analysis.curves import Curve, Curves
from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._journal.format import USAGE_PREFIX
from instrument._journal.model import Mark, facts_of, notes_of
from instrument._recording.run import Run
from instrument._views.html.text import Colors, clip
from instrument._views.layout import bars

_MOST_CURVES, _MOST_MARKS, _MOST_ATTRIBUTES = 8, 1000, 12
_NAME_BUDGET, _DETAIL_BUDGET, _MARK_BUDGET = 400_000, 1_000_000, 200_000  # bytes
# Attributes and marks take a second reading of the run.
_READ_TWICE_UP_TO = 250_000


class _Texts:
    """Each distinct text once, until the budget is spent. Number 0 stands for the rest."""

    def __init__(self, budget: int, rest: str) -> None:
        self.numbers = {rest: 0}
        self.left = budget

    def number(self, text: str) -> int:
        if text not in self.numbers and self.left > 0:
            self.left -= len(json.dumps(text)) + 5 * text.count("<") + 4
            self.numbers[text] = len(self.numbers)
        return self.numbers.get(text, 0)


def build(summary: Summary, run: Run, curves: Curves, colors: Colors) -> tuple[dict[str, Any], list[str]]:
    """The data, and what a reader should know about the parts that were left out."""
    table, zero, tracks = summary.table, summary.start_time or 0, bars.lay_out(summary)
    drawn = [bar for track in tracks for line in track.lines for bar in line]
    drawn.sort(key=lambda bar: (bar.row not in table.unended, not bar.errors, bar.start - bar.end))
    names, details = _Texts(_NAME_BUDGET, "…"), _Texts(_DETAIL_BUDGET, "")
    attributes, marks = _read_again(summary, run, {table.ids[bar.row] for bar in drawn if bar.spans == 1})
    described = {}
    for bar in drawn:
        detail = "\n".join(_details(summary, bar.row, attributes)) if bar.spans == 1 else ""
        described[bar.row] = names.number(clip(table.names[bar.row])), details.number(detail)

    def numbers(bar: bars.Bar) -> tuple[int, ...]:
        span = table.unended.get(bar.row) if bar.spans == 1 else None
        fate = 0 if span is None else 1 if span.killed else 2
        color = colors.of(table.names[bar.row])
        return bar.start - zero, bar.end - bar.start, *described[bar.row], color, bar.spans, int(bar.errors), fate

    hosts = host_names(summary.processes)
    track_of = {process.id: at for at, track in enumerate(tracks) for process in track.processes}
    marked = _Texts(_MARK_BUDGET, "…")
    data = {
        "duration": summary.duration,
        "tracks": [
            {
                "label": _label(track, hosts),
                "lines": [[n for bar in line for n in numbers(bar)] for line in track.lines],
            }
            for track in tracks
        ],
        "marks": [
            [
                track_of.get(mark.process.id, 0),
                (mark.time - zero) / 1e9,
                marked.number("\n".join([clip(mark.name), *_lines(mark.attributes)])),
            ]
            for mark in marks[:_MOST_MARKS]
        ],
        "names": list(names.numbers),
        "details": list(details.numbers),
        "markTexts": list(marked.numbers),
        "step": curves.step,
        "panels": [panel for panel in _panels(curves) if panel["curves"]],
    }
    notes = []
    if len(drawn) < len(table):
        notes.append(f"{len(table):,} spans are merged into {len(drawn):,} bars, each coloured as its longest span.")
    if any(track.folded for track in tracks):
        notes.append("Too many spans ran at once for each to have a line, so some lie over each other.")
    if len(table) > _READ_TWICE_UP_TO:
        notes.append("Attributes and marks are left out.")
    elif min(names.left, details.left, marked.left) <= 0 or len(marks) > _MOST_MARKS:
        notes.append("Some names, attributes or marks are left out.")
    if notes:
        notes.append("The command instrument timeline writes them all.")
    if max(len(curves.allocations), len(curves.devices)) > _MOST_CURVES:
        notes.append(f"Each plot shows at most {_MOST_CURVES} hosts or GPUs.")
    if not data["panels"]:
        notes.append("There are no curves: the run was too short to be sampled, or sampling was off.")
    return data, [" ".join(notes)] if notes else []


def _read_again(summary: Summary, run: Run, wanted: set[int]) -> tuple[dict[int, str], list[Mark]]:
    if len(summary.table) > _READ_TWICE_UP_TO:
        return {}, []
    found = {
        span.span_id: "\n".join([*_lines(span.attributes), clip(notes_of(span).description)]).strip()
        for span in run.spans(marks=True)
        if span.span_id in wanted
    }
    return found, run.marks


def _lines(attributes: Mapping[str, Any]) -> list[str]:
    own = [(key, value) for key, value in attributes.items() if not key.startswith(USAGE_PREFIX)]
    lines = [f"{clip(key, 40)}: {clip(str(value))}" for key, value in own[:_MOST_ATTRIBUTES]]
    return lines + [f"… and {len(own) - len(lines)} more"] * (len(own) > len(lines))


def _details(summary: Summary, row: int, attributes: dict[int, str]) -> Iterator[str]:
    if usage := summary.table.usage(row):
        peak = units.peak(usage.peak_memory, usage.peak_exact) + " (the whole process's)" * usage.overlapped
        yield f"CPU {units.duration(usage.cpu_time)} · peak memory {peak}"
    if found := attributes.get(summary.table.ids[row]):
        yield found


def _label(track: bars.Track, hosts: dict[str, str]) -> str:
    process = track.processes[0]
    own = f"rank {process.rank}" if process.rank is not None else process.worker or f"pid {process.pid}"
    if facts_of(process).wrapper:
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


def _panels(curves: Curves) -> Iterator[dict[str, Any]]:
    shown, largest = curves.allocations[:_MOST_CURVES], curves.allocations[0]
    several = len({one.host for one in shown}) > 1
    names = [one.host if several else f"pid {one.processes[0].pid}" for one in shown]
    missed = (largest.peak or 0) > 1.05 * max(largest.memory.values(), default=0)
    yield _sizes(
        "Memory",
        [(name, one.memory) for name, one in zip(names, shown, strict=True)],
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
