"""The whole tracebacks and stacks of which the findings give a line."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from instrument import _units as units
from instrument._analysis.deaths import Death
from instrument._analysis.failures import Failure
from instrument._analysis.source_text import SourceText
from instrument._analysis.stalls import Alike, Part
from instrument._findings import causes
from instrument._findings.labels import label
from instrument._findings.report import Report
from instrument._journal.model import facts_of
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.profile import Cause
from instrument._stacks import origin
from instrument._views.html import details
from instrument._views.html.index import Index
from instrument._views.html.text import LONGEST_SOURCE, block, clip, text

_MOST_TRACES, _MOST_THREADS, _LONGEST_TRACE = 5, 8, 10_000


class _Trace(NamedTuple):
    title: str
    text: str
    lead: str
    """The attribute of a button that shows it in the timeline, or ""."""
    is_the_end: bool
    """It tells how the run ended."""


def render(report: Report, sources: SourceText, index: Index) -> str:
    traces = [trace for trace in [*_stalls(report, sources), *_endings(report, sources, index)] if trace.text]
    unfolded = next((trace for trace in traces if trace.is_the_end), None)
    parts = []
    for trace in traces:
        lead = f"<button {trace.lead}>Show in the timeline</button>" if trace.lead else ""
        parts.append(
            f"<details{' open' if trace is unfolded else ''}><summary>{text(trace.title)}</summary>"
            f'<pre tabindex="0">{escape(block(trace.text, _LONGEST_TRACE))}</pre>'
            f'<div class="controls"><button class="copy">Copy</button>{lead}</div></details>'
        )
    return f'<section id="traces">{"".join(parts)}</section>' if parts else ""


def _endings(report: Report, sources: SourceText, index: Index) -> Iterator[_Trace]:
    ended = report.verdict
    fatal = [failure for failure in ended.failures if failure.fatal][:_MOST_TRACES]
    failed = [(f"Traceback of {each.type}", _traceback(each), each.spans, each.path) for each in fatal]
    died = []
    for death in ended.deaths[:_MOST_TRACES]:
        # The stall's stacks are the last ones too, and they say which process is the cause.
        repeats_the_stall = death.main and any(not stall.pause.ended and stall.groups for stall in report.stalls)
        if death.stacks and not repeats_the_stall:
            title = f"Last stack of pid {death.stacks.positions[0].thread.process.pid}"
            died.append((title, _last_stacks(death, sources), death.spans, death.path))
    for title, trace, spans, path in failed + died if ended.status == "failed" else died + failed:
        node = next((node for node in report.summary.root.walk() if node.errors and node.path == path), None)
        lead = index.leads_to(spans[-1], node) if trace and node and spans else ""
        yield _Trace(title, trace, lead, is_the_end=ended.status in ("failed", "killed"))


def _traceback(failure: Failure) -> str:
    if failure.spans and (found := details.traceback(failure.spans[-1])):
        return found
    uncaught = (failure.process and facts_of(failure.process).failure) or {}
    return details.relative(str(uncaught.get("stacktrace") or ""), failure.process) if failure.process else ""


def _last_stacks(death: Death, sources: SourceText) -> str:
    stacks = []
    for thread, where, _ in death.stacks.positions[:_MOST_THREADS] if death.stacks else ():
        stacks.append(_stack(f"{'Running' if thread.running else 'Waiting'} {where.role or 'thread'}", where, sources))
    return "\n\n".join(stacks)


def _stalls(report: Report, sources: SourceText) -> Iterator[_Trace]:
    """The one in which the run ended, and then the longest."""
    ranked = sorted(enumerate(report.stalls), key=lambda each: (each[1].pause.ended, -each[1].pause.duration))
    for number, stall in ranked[:_MOST_TRACES]:
        groups = [group for group in stall.groups if group.part is not Part.IDLE]
        stacks = [_stack_of_a_group(group, sources) for group in groups[:_MOST_THREADS]]
        if len(groups) > _MOST_THREADS:
            stacks.append(f"… and {len(groups) - _MOST_THREADS:,} more; report --json lists them")
        title = f"Stacks in the stall of {units.duration(stall.pause.duration)}, the likeliest cause first"
        yield _Trace(title, "\n\n".join(stacks), f'data-stall="{number}"', is_the_end=not stall.pause.ended)


def _stack_of_a_group(group: Alike, sources: SourceText) -> str:
    first = group.parties[0]
    process = first.process.facts
    who = f"Pid {process.pid}" if process.rank is None else f"Rank {process.rank}"
    if first.place is None:
        return f"{who} ({process.program}) has no Python stack"
    who += f", {first.place.role or 'thread'}"
    if len(group.parties) > 1:
        who += f", and {len(group.parties) - 1:,} more like it"
    state = causes.in_words([Cause(first.cause.state, first.cause.waits_on, 1.0)])
    return _stack(f"{who}, {state}", first.place, sources)


def _stack(title: str, where: Place, sources: SourceText) -> str:
    """In the form of a traceback."""
    lines = [f"{title} (most recent call last):"]
    for function, file, number, _first_line in reversed(where.frames):
        lines.append(f"  {label(function, file, number)}")
        # A deep stack has dozens of libraries' files, which would use up what may be read.
        if origin.library(file) is None and (source := sources.line(origin.as_shown(file), number, function)):
            lines.append(f"    {clip(source, LONGEST_SOURCE)}")
    return "\n".join(lines)
