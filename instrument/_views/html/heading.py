"""The page's heading, and the tiles with the run's figures."""

from __future__ import annotations

import time
from collections.abc import Iterator
from html import escape

from instrument import _units as units
from instrument._analysis.curves import Curves
from instrument._findings.report import Report
from instrument._recording.window import WHOLE_RUN
from instrument._units import plural
from instrument._views.html import calls
from instrument._views.html.text import clip, meter, text, whole

_NEAR_THE_LIMIT = 0.9


def render(report: Report) -> str:
    summary, status = report.summary, report.verdict.status
    first = min(summary.processes, key=lambda process: process.start_time or 0, default=None)
    facts = [f"Run {clip(summary.id)}"]
    if summary.start_time is not None:
        facts.append(time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(summary.run_start / 1e9)))
    facts += report.extent
    badges = []
    if status in ("killed", "failed"):
        badges.append(f'<span class="badge bad">{status}</span>')
    if status == "running":
        badges.append('<span class="badge open">still running</span>')
    elif unended := sum(not span.killed for span in summary.unended):
        badges.append(f'<span class="badge open">{plural(unended, "span")} open</span>')
    if failures := calls.failure_count(summary, report.verdict):
        badges.append(f'<button class="badge bad" data-to="failures">{plural(failures, "failure")}</button>')
    part = f'<p class="part">{escape(whole(summary))}</p>' if summary.window != WHOLE_RUN else ""
    return (
        f"<header><h1>{text((first and first.name) or summary.id)}</h1>{''.join(badges)}"
        f'<p class="hint">{escape(" · ".join(facts))}</p>{part}</header>'
    )


def tiles(report: Report) -> str:
    # The heading already says how long a stretch of time is, and usage is known of whole runs only.
    if report.summary.window.is_timed:
        return ""
    return f'<div class="tiles">{"".join([*_times(report), *_memory(report), *_gpus(report.curves)])}</div>'


def _tile(name: str, value: str, note: str, bar: str = "") -> str:
    return f'<div class="tile"><span>{name}</span><b>{value}</b><span>{text(note)}</span>{bar}</div>'


def _times(report: Report) -> Iterator[str]:
    figures = report.figures
    if figures.elapsed is not None:
        note = "so far" if report.verdict.status == "running" else "from its start to its end"
        yield _tile("Took", units.duration(figures.elapsed), note)
    if figures.spans_cover_less:
        yield _tile("Spans cover", units.duration(figures.span_time), "the timeline and the shares are of this")
    if figures.cpu_time is not None:
        yield _tile("CPU", units.duration(figures.cpu_time), "of all its threads and processes")


def _memory(report: Report) -> Iterator[str]:
    figures, allocations = report.figures, report.curves.allocations
    if figures.peak_memory is not None:
        several_hosts = len({each.host for each in allocations}) > 1
        note = f"resident, on {allocations[0].host}" if several_hosts else "resident"
        yield _tile("Peak memory", units.peak(figures.peak_memory, figures.peak_exact), note)
    if figures.charged_memory is None:
        return
    charged = units.size(figures.charged_memory)
    limit = max(allocations, key=lambda each: each.parts.total if each.parts else 0).memory_limit
    if limit:
        share = figures.charged_memory / limit
        bar = meter(share, "alarm" if share >= _NEAR_THE_LIMIT else "")
        yield _tile("Charged memory", charged, f"{units.percent(share)} of the limit of {units.size(limit)}", bar)
    else:
        yield _tile("Charged memory", charged, "as a limit counts it, instrument included")


def _gpus(curves: Curves) -> Iterator[str]:
    held = (device.mean_utilization for device in curves.devices if device.held)
    busy = [mean for mean in held if mean is not None]
    if busy:
        mean = sum(busy) / len(busy)
        yield _tile("GPU busy", units.percent(mean), f"on average, over {plural(len(busy), 'device')}", meter(mean))
