"""What was running when a process died."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import threads
from instrument._analysis.summary import Summary
from instrument._journal import format
from instrument._journal.attributes import Value
from instrument._journal.model import Process, Span
from instrument._recording.journal import Journal
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.status import Outcome, last_seen

# Memory is still rising if it grew by this share over the last stretch, and also in the second half of that.
_RISE, _STRETCH_NS = 0.02, 10_000_000_000
# Deaths this close together have one cause.
_TOGETHER_NS = 3_000_000_000


class Death(NamedTuple):
    process: Process
    cause: str
    certain: bool
    evidence: str
    time: int
    """When it was last seen alive."""
    main: bool
    """False for a worker."""
    signal: str | None
    """Known under `instrument run`."""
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
    """One for each process. Those of the OOM killer come first, then the earliest: the others often follow from it."""
    killed: dict[Process, list[Span]] = defaultdict(list)
    for span in summary.all_unended:
        if span.killed:
            killed[span.process].append(span)
    mains = {main.journal for main in outcome.mains}
    by_id = {span.span_id: span for span in summary.all_unended}
    found = {each: _death(summary, each, killed[each.process], by_id, each in mains) for each in outcome.lost}
    for wrapper in [journal for journal in found if journal.facts.wrapper]:
        _give_way(wrapper, found)
    lookup = StackLookup(summary.folder)
    return [
        death._replace(stacks=threads.at_the_end(lookup, death.process, death.time))
        for death in sorted(found.values(), key=lambda death: (death.cause == "killed", death.time))
    ]


def _give_way(wrapper: Journal, found: dict[Journal, Death]) -> None:
    """`instrument run` stands for its command, unless the command's own processes tell of the same death."""
    outer = found[wrapper]
    for journal, death in list(found.items()):
        below = journal.facts.pid_space == wrapper.facts.pid_space and wrapper.process.pid in (
            journal.process.parent_pid,
            *(journal.facts.ancestors or ()),
        )
        is_command = below and journal.process.parent_pid == wrapper.process.pid
        if is_command or (below and death.cause == outer.cause and abs(death.time - outer.time) < _TOGETHER_NS):
            found.pop(wrapper, None)
        if is_command and outer.signal:
            # The wrapper saw it die, and so knows more than a guess from heartbeats does.
            if not journal.liveness.witnessed and death.cause != "limit_exceeded":
                death = death._replace(cause=outer.cause, certain=outer.certain, evidence=outer.evidence)
            elif outer.cause == "limit_exceeded":
                death = death._replace(cause=outer.cause, evidence=outer.evidence)
            found[journal] = death._replace(signal=outer.signal, certain=death.certain or death.cause == outer.cause)


def _death(summary: Summary, journal: Journal, killed: list[Span], by_id: dict[int, Span], main: bool) -> Death:
    parents = {span.parent_id for span in killed}
    leaves = sorted((span for span in killed if span.span_id not in parents), key=lambda span: -span.start_time)
    chain: dict[Span, None] = {}
    link = leaves[0] if leaves else None
    while link is not None and link not in chain:
        chain[link] = None
        link = by_id.get(link.parent_id or 0)
    paths = list(dict.fromkeys(summary.all_unended[span].path for span in leaves)) or [()]
    process, end = journal.process, journal.liveness
    usage = next((span.usage for span in chain if span.usage and span.process is process), None)
    peak = usage and usage.peak_memory
    seen = max((int(beat.memory or 0) for beat in end.vitals.beats), default=0)
    cause, certain, evidence, signal = end.cause, end.certain, end.evidence, None
    if journal.facts.ending == "killed" and leaves:  # The task of `instrument run`.
        attributes = leaves[0].attributes
        cause, signal = leaves[0].error_type or cause, str(attributes.get("instrument.signal") or "") or None
        certain, evidence = "instrument.inferred" not in attributes, journal.facts.limit_exceeded or ""
    elif not leaves and cause == "killed" and certain and not evidence and not journal.facts.lifetime:
        certain, evidence = False, "it ended without Python's exit handlers, as after a signal, os._exit or exec"
    series = [(use.time, use.used) for use in end.vitals.cgroup] if cause == "oom_killed" else []
    return Death(
        process,
        cause,
        certain,
        evidence,
        last_seen(journal),
        main,
        signal,
        tuple(reversed(chain)),
        paths[0],
        tuple(paths[1:]),
        peak or max(seen, 0 if journal.facts.wrapper else process.peak_memory or 0) or None,
        bool(peak and usage and usage.peak_exact),
        process.memory_limit,
        _growth(series or [(beat.time, beat.memory) for beat in end.vitals.beats]),
        int(max((use.used or 0 for use in end.vitals.cgroup if abs(use.time - end.time) < 1.5e9), default=0)) or None,
    )


def _growth(series: Sequence[tuple[int, float | None]]) -> float | None:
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
        return 0.0
    # It may have been level until a moment before the end.
    began, first = [point for point in points if point[1] <= first * (1 + _RISE / 2)][-1]
    return (last - first) / max(1, ended - began) * 1e9
