"""What was running when a process died."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import threads
from instrument._analysis.summary import Summary
from instrument._journal import format
from instrument._journal.attributes import Value
from instrument._journal.model import Process, Span
from instrument._recording import blame
from instrument._recording.processes import ProcessNode
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.status import Outcome

# Memory is still rising if it grew by this share over the last stretch, and also in the second half of that.
_RISE, _STRETCH_NS = 0.02, 10_000_000_000
_LAST_MOMENTS_NS = 1_500_000_000
# The time of three heartbeats.
_STALE_NS = 3_000_000_000
EXITED = "exited"
"""The cause of a worker that was not killed, but left with an error status in the middle of its work."""


class Death(NamedTuple):
    node: ProcessNode
    process: Process
    """The one that died or, if that recorded nothing, the nearest above it that did."""
    pid: int | None
    rank: int | None
    program: str | None
    start_time: int | None
    """These four are always of the one that died."""
    recorded: bool
    """It has a journal, so it is known in which spans it was."""
    cause: str
    certain: bool
    evidence: str
    time: int
    """When it was last seen alive."""
    signal: str | None
    exit_code: int | None
    spans: tuple[Span, ...]
    """The open span that began last, after those around it."""
    path: tuple[str, ...]
    other_paths: tuple[tuple[str, ...], ...]
    """What its other threads or coroutines were in."""
    memory: int | None
    """The peak of the innermost open task, or else of the process."""
    exact: bool
    limit: int | None
    growth: float | None
    """Bytes a second at the end. 0 if memory was not rising, and None if that is not known."""
    charged: int | None
    """What its cgroup held and could not reclaim, at most, in its last moments."""
    main: bool = False
    """False for a worker."""
    stacks: threads.LastStacks | None = None

    @property
    def task(self) -> Span | None:
        """The innermost open task, or else span."""
        return next((span for span in reversed(self.spans) if span.usage), self.spans[-1] if self.spans else None)

    @property
    def attributes(self) -> dict[str, Value]:
        return {name: value for span in self.spans for name, value in own_attributes(span).items()}


def own_attributes(span: Span) -> dict[str, Value]:
    """Those that say which call this was, without those that only we added."""
    ours = (format.USAGE_PREFIX, "instrument.gpu", "instrument.inferred", "instrument.signal", "error.", "otel.")
    return {name: value for name, value in span.attributes.items() if not name.startswith(ours)}


def find(summary: Summary, outcome: Outcome) -> list[Death]:
    """One for each process. Those with a known cause come first, and then the first to go wrong."""
    cut_short: dict[Process, list[Span]] = defaultdict(list)
    for span in summary.all_unended:
        if span.status == "error":
            cut_short[span.process].append(span)
    by_id = {span.span_id: span for span in summary.all_unended}
    mains, lookup, found = {*outcome.mains, *outcome.steps}, StackLookup(summary.folder), []
    for node in blame.in_order(outcome.lost):
        if (journal := node.nearest_journal()) is None:
            continue
        spans = cut_short[journal.process] if node.journals or node.is_command else []
        # A command that handled the signal of a limit has closed its own spans.
        if not spans and node.is_command and node.parent and node.parent.journal and node.evidence.exit_record:
            spans = cut_short[node.parent.journal.process]
        death = _death(summary, node, journal.process, spans, by_id)
        stacks = threads.at_the_end(lookup, _as_stacks_know_it(node, journal.process), death.time)
        found.append(death._replace(main=node in mains, stacks=stacks))
    return sorted(found, key=lambda death: death.cause in ("killed", EXITED))


def _as_stacks_know_it(node: ProcessNode, nearest: Process) -> Process:
    """The wrapper stands for its command, whose stacks may be those of a process below it."""
    return nearest if node.journals or node.is_command else dataclasses.replace(nearest, id="-", pid=node.pid)


def _death(summary: Summary, node: ProcessNode, process: Process, spans: list[Span], by_id: dict[int, Span]) -> Death:
    parents = {span.parent_id for span in spans}
    leaves = sorted((span for span in spans if span.span_id not in parents), key=lambda span: -span.start_time)
    chain: dict[Span, None] = {}
    link = leaves[0] if leaves else None
    while link is not None and link not in chain:
        chain[link] = None
        link = by_id.get(link.parent_id or 0)
    paths = list(dict.fromkeys(summary.all_unended[span].path for span in leaves)) or [()]

    ending, vitals = node.ending, node.evidence.vitals
    usage = next((span.usage for span in chain if span.usage and span.process is process), None)
    task_peak = usage and usage.peak_memory
    sampled_peak = max((int(beat.memory or 0) for beat in vitals.beats), default=0)
    own_series = [(beat.time, beat.memory) for beat in vitals.beats]
    cgroup_series = [(use.time, use.used) for use in vitals.cgroup] if ending.cause == "oom_killed" else []
    last_beat = vitals.beats[-1].time if vitals.beats else 0
    charged = max((use.used or 0 for use in vitals.cgroup if abs(use.time - last_beat) < _LAST_MOMENTS_NS), default=0)
    # The first release did not record which process the command was.
    is_identified = bool(node.journals) or node.start is not None
    return Death(
        node=node,
        process=process,
        pid=node.pid if is_identified else process.pid,
        rank=process.rank if node.is_command and node.rank is None else node.rank,
        program=node.program,
        start_time=node.start_time,
        recorded=bool(node.journals),
        cause=ending.cause or ("killed" if ending.status == "unknown" else EXITED),
        certain=ending.certain and ending.status != "unknown",
        evidence=ending.reason,
        time=ending.time,
        signal=ending.signal,
        exit_code=ending.exit_code,
        spans=tuple(reversed(chain)),
        path=paths[0],
        other_paths=tuple(paths[1:]),
        memory=task_peak or max(sampled_peak, node.peak_memory or 0) or None,
        exact=bool(task_peak and usage and usage.peak_exact),
        limit=process.memory_limit,
        growth=_growth(cgroup_series or own_series, node.evidence.host_time),
        charged=int(charged) or None,
    )


def _growth(series: Sequence[tuple[int, float | None]], last_alive: int) -> float | None:
    points = [(time, value) for time, value in series if value]
    # The kill itself frees memory.
    while len(points) > 1 and points[-1][1] < points[-2][1] * 0.9 and points[-1][0] - points[-2][0] < 1e9:
        points.pop()
    points = [point for point in points if point[0] >= points[-1][0] - _STRETCH_NS]
    if len(points) < 3 or points[-1][0] <= points[0][0]:
        return None
    (began, first), (ended, last) = points[0], points[-1]
    middle = [value for time, value in points if time <= (began + ended) / 2][-1]
    if last - first < first * _RISE or last - middle < first * _RISE / 2:
        # A sampler that got no CPU towards the end has not seen what memory did then.
        return 0.0 if last_alive - ended < _STALE_NS else None
    # It may have been level until a moment before the end.
    began, first = [point for point in points if point[1] <= first * (1 + _RISE / 2)][-1]
    return (last - first) / max(1, ended - began) * 1e9
