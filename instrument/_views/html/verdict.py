"""The top of the page: what died, the run's figures, where the time went, and the advice."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterator
from html import escape

from instrument import _units as units
from instrument._analysis import verdict
from instrument._analysis.advice import Advice
from instrument._analysis.curves import Allocation, Curves
from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._units import plural
from instrument._views import endings, report
from instrument._views.html.text import Colors, clip, path_of, text

_MOST_PATHS = 5


def render(summary: Summary, curves: Curves, advice: list[Advice], colors: Colors) -> str:
    ended = verdict.of(summary)
    parts = [_heading(summary, ended.status), *map(_notice, endings.opening(ended))]
    parts += (f'<p class="caveat">{text(note, 400)}</p>' for note in report.caveats(summary))
    if not len(summary.table):
        return "".join(parts) + "<section><p>This run has no spans.</p></section>"
    parts.append(f'<div class="tiles">{"".join(_tiles(summary, curves))}</div>')
    parts.append(f'<div class="columns">{_time(summary, colors)}{_advice(advice)}</div>')
    return "".join(parts)


def _heading(summary: Summary, status: str) -> str:
    first = min(summary.processes, key=lambda process: process.start_time or 0, default=None)
    facts = [f"Run {clip(summary.id)}"]
    if (start := summary.start_time) is not None:
        facts.append(time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(start / 1e9)))
    facts += [plural(summary.count, "span"), plural(len(summary.processes), "process")]
    if (hosts := len(set(host_names(summary.processes).values()))) > 1:
        facts.append(plural(hosts, "host"))
    badges = [("bad", status)] * (status in ("killed", "failed"))
    if failed := sum(node.errors - node.killed for node in summary.root.walk()):
        badges.append(("bad", f"{plural(failed, 'span')} failed"))
    if status == "running":
        badges.append(("open", "still running"))
    elif unended := sum(not span.killed for span in summary.unended):
        badges.append(("open", f"{plural(unended, 'span')} open"))
    return (
        f"<header><h1>{text((first and first.name) or summary.id)}</h1>"
        + "".join(f'<span class="badge {kind}">{words}</span>' for kind, words in badges)
        + f'<p class="hint">{escape(" · ".join(facts))}</p></header>'
    )


def _notice(notice: endings.Notice) -> str:
    title, lines = escape(notice.title), "<br>".join(map(escape, notice.lines))
    return f'<div class="{"death" if notice.fatal else "caveat"}"><b>{title}</b><p>{lines}</p></div>'


def _tile(label: str, value: str, note: str = "", share: float | None = None, alarm: bool = False) -> str:
    meter = "" if share is None else _meter(share, "alarm" if alarm else "")
    return f'<div class="tile"><span>{label}</span><b>{value}</b><span>{text(note)}</span>{meter}</div>'


def _meter(share: float, kind: str) -> str:
    return f'<div class="meter"><i class="{kind}" style="width:{min(1.0, share):.1%}"></i></div>'


def _tiles(summary: Summary, curves: Curves) -> Iterator[str]:
    yield _tile("Time", units.duration(summary.duration), "from the first span to the last")
    largest = curves.allocations[0]
    process = largest.processes[0]
    where = f" on {largest.host}" if len({one.host for one in curves.allocations}) > 1 else ""
    ceiling = largest.memory_limit or process.memory_total
    if largest.peak is None:
        yield _tile("Peak memory", units.UNKNOWN, "not measured")
    elif ceiling:
        share, whose = largest.peak / ceiling, "the limit of" if largest.memory_limit else "the host's"
        note = f"{f'{share:.0%}' if share >= 0.01 else 'under 1%'} of {whose} {units.size(ceiling)}{where}"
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


def _time(summary: Summary, colors: Colors) -> str:
    total = sum(node.self_time for node in summary.root.walk()) or 1.0
    rows = "".join(
        f'<li><span title="{escape(path_of(node.path))}">{colors.swatch(node.name)}{text(node.name)}'
        f"<small>{escape('in ' + path_of(node.path[-3:-1])) if node.depth > 1 else ''}</small></span>"
        f"{_meter(node.self_time / total, f'c{colors.of(node.name)}')}"
        f"<span>{units.duration(node.self_time)}</span><span>{node.self_time / total:.0%}</span></li>"
        for node in heapq.nlargest(_MOST_PATHS, summary.root.walk(), key=lambda node: node.self_time)
    )
    return (
        '<section><header><h2>Where the time went</h2><p class="hint">Self time, summed over threads and processes</p>'
        f'</header><ol class="shares">{rows}</ol></section>'
    )


def _advice(advice: list[Advice]) -> str:
    items = []
    for one in advice:
        spellings = "".join(f"<dt>{system}</dt><dd><code>{flags}</code></dd>" for system, flags in one.spellings)
        spelled = f"<dl>{spellings}</dl>" if spellings else ""
        items.append(f'<li><b>{text(one.headline, 400)}</b>{spelled}<p class="hint">{text(one.evidence, 600)}</p></li>')
    heading = "<header><h2>Advice</h2></header>"
    return f'<section>{heading}<ul class="advice">{"".join(items)}</ul></section>' if items else ""
