"""The top of the page: what died, the run's figures, where the time went, and the advice."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterator
from html import escape

from instrument import _units as units
from instrument._analysis import functions as analysis
from instrument._analysis.curves import Allocation, Curves
from instrument._analysis.deaths import Death
from instrument._analysis.failures import Failure
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._findings import shares
from instrument._findings.finding import Finding, Kind
from instrument._findings.labels import label
from instrument._findings.report import Report
from instrument._journal.model import facts_of
from instrument._units import plural
from instrument._views.html import details
from instrument._views.html.index import Index
from instrument._views.html.text import Colors, block, clip, meter, section, text

_MOST_PATHS, _MOST_TRACES, _MOST_THREADS, _MOST_NOTES = 5, 5, 8, 30


def render(report: Report, colors: Colors, index: Index) -> str:
    """Failures that the run survived are left to the list of failed calls, which leads to each one."""
    summary = report.summary
    parts = [_heading(report), *map(_ending, report.of_kind(Kind.ENDING)), _traces(summary, report.verdict, index)]
    parts += [
        _paragraphs(report, Kind.ANSWER, "answer"),
        _paragraphs(report, Kind.UNUSUAL, "caveat"),
        _paragraphs(report, Kind.CAVEAT, "caveat"),
        _paragraphs(report, Kind.NOTE, "caveat"),
    ]
    if not summary.count:
        return "".join(parts) + "<section><p>This run has no spans.</p></section>"
    parts.append(f'<div class="tiles">{"".join(_tiles(summary, report.curves))}</div>')
    parts.append(f'<div class="columns">{_time(report, colors, index)}{_advice(report)}</div>')
    return "".join(parts)


def _paragraphs(report: Report, kind: Kind, style: str) -> str:
    findings = report.of_kind(kind)[:_MOST_NOTES]
    return "".join(f'<p class="{style}">{text(finding.title, 600)}</p>' for finding in findings)


def _traceback(failure: Failure) -> str:
    if failure.spans and (found := details.traceback(failure.spans[-1])):
        return found
    uncaught = (failure.process and facts_of(failure.process).failure) or {}
    return details.relative(str(uncaught.get("stacktrace") or ""), failure.process) if failure.process else ""


def _last_stacks(death: Death) -> str:
    return "\n\n".join(
        f"{'Running' if thread.running else 'Waiting'} {where.role or 'thread'} (most recent call last):\n"
        + "\n".join(f"  {label(*frame[:3])}" for frame in reversed(where.frames))
        for thread, where, _ in (death.stacks.positions[:_MOST_THREADS] if death.stacks else ())
    )


def _traces(summary: Summary, ended: Verdict, index: Index) -> str:
    """The whole tracebacks and stacks that the notices above them give a line of."""
    fatal = [failure for failure in ended.failures if failure.fatal][:_MOST_TRACES]
    failed = [(f"Traceback of {each.type}", _traceback(each), each.spans, each.path) for each in fatal]
    died = [
        (f"Last stack of pid {each.stacks.positions[0].thread.process.pid}", _last_stacks(each), each.spans, each.path)
        for each in ended.deaths[:_MOST_TRACES]
        if each.stacks
    ]
    parts: list[str] = []
    for title, trace, spans, path in failed + died if ended.status == "failed" else died + failed:
        if not trace:
            continue
        node = next((node for node in summary.root.walk() if node.errors and node.path == path), None)
        lead = f"<button {index.leads_to(spans[-1], node)}>Show in the timeline</button>" if node and spans else ""
        parts.append(
            f"<details{' open' * (not parts and ended.status in ('failed', 'killed'))}><summary>{text(title)}</summary>"
            f'<pre tabindex="0">{escape(block(trace, 10_000))}</pre>'
            f'<div class="controls"><button class="copy">Copy</button>{lead}</div></details>'
        )
    return f'<section id="traces">{"".join(parts)}</section>' if parts else ""


def _heading(report: Report) -> str:
    summary, status = report.summary, report.verdict.status
    first = min(summary.processes, key=lambda process: process.start_time or 0, default=None)
    facts = [f"Run {clip(summary.id)}"]
    if (start := summary.start_time) is not None:
        facts.append(time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(start / 1e9)))
    facts += report.extent
    badges: list[tuple[str, str]] = [("bad", status)] if status in ("killed", "failed") else []
    failed = sum(node.errors - node.killed for node in filter(analysis.of(summary).is_span, summary.root.walk()))
    to_failures = f'<button class="badge bad" data-to="failures">{plural(failed, "span")} failed</button>'
    if status == "running":
        badges.append(("open", "still running"))
    elif unended := sum(not span.killed for span in summary.unended):
        badges.append(("open", f"{plural(unended, 'span')} open"))
    return (
        f"<header><h1>{text((first and first.name) or summary.id)}</h1>"
        + "".join(f'<span class="badge {kind}">{words}</span>' for kind, words in badges)
        + to_failures * (failed > 0)
        + f'<p class="hint">{escape(" · ".join(facts))}</p></header>'
    )


def _ending(finding: Finding) -> str:
    title, lines = escape(finding.title), "<br>".join(map(escape, finding.evidence))
    return f'<div class="{"death" if finding.fatal else "caveat"}"><b>{title}</b><p>{lines}</p></div>'


def _tile(label: str, value: str, note: str = "", share: float | None = None, alarm: bool = False) -> str:
    bar = "" if share is None else meter(share, "alarm" if alarm else "")
    return f'<div class="tile"><span>{label}</span><b>{value}</b><span>{text(note)}</span>{bar}</div>'


def _tiles(summary: Summary, curves: Curves) -> Iterator[str]:
    yield _tile("Time", units.duration(summary.duration), "from the first span to the last")
    largest = curves.allocations[0]
    process = largest.processes[0]
    where = f" on {largest.host}" if len({one.host for one in curves.allocations}) > 1 else ""
    ceiling = largest.memory_limit or process.memory_total
    if largest.peak is None:
        yield _tile("Peak memory", units.UNKNOWN, "not measured")
    elif ceiling:
        # A limit applies to what is charged, which includes files in memory and page tables.
        counted = (largest.charge if largest.memory_limit else None) or largest.peak
        share, whose = counted / ceiling, "the limit of" if largest.memory_limit else "the host's"
        note = f"{f'{share:.0%}' if share >= 0.01 else 'under 1%'} of {whose} {units.size(ceiling)}{where}"
        note = f"{units.size(counted)} charged, " * (counted != largest.peak) + note
        yield _tile("Peak memory", units.peak(largest.peak, largest.peak_exact), note, share, share >= 0.9)
    else:
        yield _tile("Peak memory", units.peak(largest.peak, largest.peak_exact), where)
    sampled = [one for one in curves.allocations if one.cores]
    if sampled:
        cores = sum(sum(one.cores.values()) for one in sampled) / len(set().union(*(one.cores for one in sampled)))
        have = {one.host: _cores(one) for one in sampled}
        total = sum(have.values())
        note = f"on average, of {total:g}" if total >= cores else "on average"
        yield _tile("CPU", f"{cores:.1f} cores", note, cores / total if total >= cores and total else None)
    if busy := [mean for device in curves.devices if device.held and (mean := device.mean_utilization) is not None]:
        mean = sum(busy) / len(busy)
        yield _tile("GPU busy", units.percent(mean), f"on average, over {plural(len(busy), 'device')}", mean)


def _cores(allocation: Allocation) -> float:
    mask = max(process.cpu_affinity or process.cpu_count or 0 for process in allocation.processes)
    return min(filter(None, (allocation.cpu_quota, mask)), default=0)


def _share(name: str, seconds: float, share: float, kind: str) -> str:
    figures = f"<span>{units.duration(seconds)}</span><span>{units.percent(share)}</span>"
    return f"<li>{name}{meter(share, kind)}{figures}</li>"


def _time(report: Report, colors: Colors, index: Index) -> str:
    summary = report.summary
    lines = shares.rows(summary)
    if lines and not any(map(analysis.of(summary).is_span, summary.root.walk())):
        hint = "Time summed over threads and processes, and share of the wall clock"
        rows = [
            _share(
                f"<span>{text(row.label)} <small>{text(row.detail or row.why)}</small></span>",
                row.time,
                row.share,
                "c1",
            )
            for row in lines
        ]
    else:
        hint, rows = "Self time, summed over threads and processes", []
        total = sum(node.self_time for node in summary.root.walk()) or 1.0
        for node in heapq.nlargest(_MOST_PATHS, summary.root.walk(), key=lambda node: node.self_time):
            inside = f"<small>in {text(node.path[-2], 30)}</small>" if node.depth > 1 else ""
            name = f'<button data-path="{index.path(node)}">{colors.swatch(node)}{text(node.name, 60)}{inside}</button>'
            rows.append(_share(name, node.self_time, node.self_time / total, f"c{colors.of(node)}"))
    remarks = _paragraphs(report, Kind.LINES, "remark")
    return section("time", "Where the time went", hint, f'<ol class="shares">{"".join(rows)}</ol>{remarks}')


def _advice(report: Report) -> str:
    items = []
    for one in (each for each in report.findings if each.kind in (Kind.CAUSE, Kind.RISK, Kind.REQUEST, Kind.ADVICE)):
        spellings = "".join(f"<dt>{system}</dt><dd><code>{flags}</code></dd>" for system, flags in one.spellings)
        spelled = f"<dl>{spellings}</dl>" if spellings else ""
        evidence = "".join(f'<p class="hint">{text(line, 600)}</p>' for line in [*one.evidence, one.remedy] if line)
        items.append(f"<li><b>{text(one.title, 400)}</b>{spelled}{evidence}</li>")
    heading = "<header><h2>Advice</h2></header>"
    return f'<section>{heading}<ul class="advice">{"".join(items)}</ul></section>' if items else ""
