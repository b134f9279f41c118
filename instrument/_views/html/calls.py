"""The lists of failed calls and of the slowest. Each entry leads to its span."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.deaths import own_attributes
from instrument._analysis.failures import wraps
from instrument._analysis.summary import Node, Summary
from instrument._analysis.verdict import Verdict
from instrument._journal.model import Span
from instrument._views.html import details, distinct
from instrument._views.html.index import Index
from instrument._views.html.text import section

_MOST_FAILURES, _MOST_SLOWEST, _MOST_ATTRIBUTES, _MOST_LEVELS = 200, 20, 4, 8
_LONGEST_TITLE, _LONGEST_FACT = 160, 60


class _Entry(NamedTuple):
    span: Span
    node: Node
    title: str
    figure: str
    facts: list[str]


def render(summary: Summary, ended: Verdict, index: Index) -> str:
    parts = _failures(summary, ended, index) + _slowest(summary, index)
    return f'<div class="columns">{parts}</div>' if parts else ""


def failure_count(summary: Summary, ended: Verdict) -> int:
    """An exception counts once, however many nested spans it leaves. The task of `instrument run` is no call."""
    is_span = functions.of(summary).is_span
    paths = {node.path for node in summary.root.walk() if node.errors and is_span(node)}
    deaths = sum(death.path in paths for death in ended.deaths if death.spans)
    return deaths + sum(failure.count for failure in ended.failures if failure.spans and failure.path in paths)


def _list(summary: Summary, entries: Sequence[_Entry], index: Index) -> str:
    """What tells one call from the others is often an attribute of a span around it, such as the name of a file."""
    attributes = [list(_attributes(summary, entry.span)) for entry in entries]
    counts = Counter(attribute for own in attributes for attribute in own)
    facts = []
    for entry, own in zip(entries, attributes, strict=True):
        rank = entry.span.process.rank
        rarest = sorted(own, key=counts.__getitem__)[:_MOST_ATTRIBUTES]
        facts.append([*entry.facts, *([] if rank is None else [f"rank {rank}"]), *sorted(rarest, key=own.index)])
    titles = distinct.shorten((entry.title for entry in entries), _LONGEST_TITLE)
    short = distinct.shorten((fact for own in facts for fact in own), _LONGEST_FACT)
    items = (
        f"<li><button {index.leads_to(entry.span, entry.node)}><b>{escape(titles[entry.title])}</b>"
        f"<span>{entry.figure}</span><small>{escape(' · '.join(short[fact] for fact in own))}</small></button></li>"
        for entry, own in zip(entries, facts, strict=True)
    )
    return f'<ol class="calls">{"".join(items)}</ol>'


def _attributes(summary: Summary, span: Span) -> Iterator[str]:
    """Its own, and then those of the spans around it."""
    seen = set()
    for _ in range(_MOST_LEVELS):
        for key, value in own_attributes(span).items():
            if key not in seen and not key.startswith(("instrument.", "process.")):
                seen.add(key)
                yield f"{key}={value!s}"
        row = summary.row_of.get(span.parent_id or 0)
        if row is None:
            return
        span = summary.table.span(row)


def _at(summary: Summary, moment: int) -> str:
    return f"at {units.duration(max(0, moment - summary.run_start) / 1e9)}"


def _failures(summary: Summary, ended: Verdict, index: Index) -> str:
    """What ended the run, one call of each other kind, and then as many more as fit."""
    nodes = {node.path: node for node in summary.root.walk() if node.errors}
    kinds = [(death.spans[-1], death.path, ended.status == "killed") for death in ended.deaths if death.spans]
    kinds += [(failure.spans[-1], failure.path, failure.fatal) for failure in ended.failures if failure.spans]
    found = {span.span_id: (span, nodes[path], fatal) for span, path, fatal in kinds if path in nodes}
    failed = summary.table.failed
    children: dict[int | None, list[Span]] = defaultdict(list)
    for span in failed.values():
        children[span.parent_id].append(span)
    for row, span in failed.items():
        began_inside = any(each.error_type == span.error_type or wraps(span, each) for each in children[span.span_id])
        if not began_inside and not span.killed:
            found.setdefault(span.span_id, (span, summary.nodes[row], False))
    # The task of `instrument run` only repeats the verdict.
    own = [each for each in found.values() if functions.of(summary).is_span(each[1])]
    listed = sorted(own[:_MOST_FAILURES], key=lambda each: (not each[2], each[0].end_time))
    if not listed:
        return ""
    entries = [
        _Entry(span, node, details.exception(span), _at(summary, span.end_time), ["/".join(node.path[-3:])])
        for span, node, _ in listed
    ]
    total = failure_count(summary, ended)
    hint = f"{len(listed):,} of {total:,}. To see more: instrument spans --failed" if total > len(listed) else ""
    return section("failures", "Failures", hint, _list(summary, entries, index))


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
        entries.append(_Entry(span, node, "/".join(node.path[-2:]), units.duration(span.duration), facts))
    if not entries:
        return ""
    return section("slowest", "Slowest calls", "At most five of each path", _list(summary, entries, index))
