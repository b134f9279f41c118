"""The lists of failed calls and of the slowest. Each entry leads to its span."""

from __future__ import annotations

import heapq
from html import escape

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.deaths import own_attributes
from instrument._analysis.summary import Node, Summary
from instrument._analysis.verdict import Verdict
from instrument._findings import endings
from instrument._journal.model import Span
from instrument._views.html import details
from instrument._views.html.index import Index
from instrument._views.html.text import clip, path_of, section, text

_MOST_FAILURES, _MOST_SLOWEST, _MOST_ATTRIBUTES = 200, 20, 4


def render(summary: Summary, ended: Verdict, index: Index) -> str:
    parts = _failures(summary, ended, index) + _slowest(summary, index)
    return f'<div class="columns">{parts}</div>' if parts else ""


def _entry(span: Span, node: Node, index: Index, title: str, figure: str, facts: list[str]) -> str:
    items = [item for item in own_attributes(span).items() if not item[0].startswith(("instrument.", "process."))]
    facts = facts + [f"rank {span.process.rank}"] * (span.process.rank is not None)
    facts += [clip(f"{key}={value!s}", 50) for key, value in items[:_MOST_ATTRIBUTES]]
    return (
        f"<li><button {index.leads_to(span, node)}><b>{text(title, 200)}</b><span>{figure}</span>"
        f"<small>{text(' · '.join(facts), 240)}</small></button></li>"
    )


def _at(summary: Summary, moment: int) -> str:
    return f"at {units.duration(max(0, moment - (summary.start_time or 0)) / 1e9)}"


def _failures(summary: Summary, ended: Verdict, index: Index) -> str:
    """What ended the run, one call of each other kind, and then as many more as fit."""
    nodes = {node.path: node for node in summary.root.walk() if node.errors}
    kinds = [(death.spans[-1], death.path, ended.status == "killed") for death in ended.deaths if death.spans]
    kinds += [(failure.spans[-1], failure.path, failure.fatal) for failure in ended.failures if failure.spans]
    found = {span.span_id: (span, nodes[path], fatal) for span, path, fatal in kinds if path in nodes}
    failed = summary.table.failed
    passed_on = {(span.parent_id, span.error_type) for span in failed.values()}
    for row, span in failed.items():
        if (span.span_id, span.error_type) not in passed_on and not span.killed:
            found.setdefault(span.span_id, (span, summary.nodes[row], False))
    # The task of `instrument run` only repeats the verdict.
    own = [each for each in found.values() if functions.of(summary).is_span(each[1])]
    listed = sorted(own[:_MOST_FAILURES], key=lambda each: (not each[2], each[0].end_time))
    if not listed:
        return ""
    entries = "".join(
        _entry(span, node, index, details.exception(span), _at(summary, span.end_time), [path_of(node.path[-3:])])
        for span, node, _ in listed
    )
    total = sum(bool(death.spans) for death in ended.deaths) + sum(
        failure.count for failure in ended.failures if failure.spans
    )
    cut = len(own) > len(listed) or len(failed) < len(summary.table.errors) or summary.dropped
    hint = (
        f"{len(listed):,} of {total:,}. To see more: instrument spans --failed" if total > len(listed) and cut else ""
    )
    counted = "".join(f"<li>{escape(line)}</li>" for line in endings.handled(ended))
    counts = f'<ul class="kinds">{counted}</ul>' * any(failure.count > 1 for failure in ended.failures)
    return section("failures", "Failures", hint, f'{counts}<ol class="calls">{entries}</ol>')


def _slowest(summary: Summary, index: Index) -> str:
    """A span that ran once around others is long because they are, so it is left out."""
    is_span = functions.of(summary).is_span
    nodes = (node for node in summary.root.walk() if node.longest and (node.count > 1 or not node.children))
    longest = heapq.nlargest(_MOST_SLOWEST, filter(is_span, nodes), key=lambda node: node.longest[0][0])
    calls = ((span, node) for node in longest for span in node.slowest)
    entries = []
    for span, node in heapq.nlargest(_MOST_SLOWEST, calls, key=lambda call: call[0].duration):
        facts = [_at(summary, span.start_time)]
        if node.count > 2 and (usual := node.spread()) and usual.median:
            times = span.duration / usual.median
            facts.append(f"{times:,.{int(times < 10)}f}× the median of {node.count:,} calls")
        entries.append(_entry(span, node, index, path_of(node.path[-2:]), units.duration(span.duration), facts))
    content = f'<ol class="calls">{"".join(entries)}</ol>'
    return section("slowest", "Slowest calls", "At most five of each path", content) if entries else ""
