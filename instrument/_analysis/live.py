"""What a run is doing now, from the last segment of each journal."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from instrument._analysis import stalls
from instrument._analysis.stalls import Part, Stall
from instrument._analysis.stalls.parties import Party, Wait
from instrument._analysis.threads import Position
from instrument._journal.model import Process, Reading, Sample, Span, notes_of
from instrument._journal.reader import Item
from instrument._recording.journal import Journal, journals
from instrument._recording.movement import timeline
from instrument._recording.stacks.reader import StackProcess, StackThread
from instrument._remote.states import RUNNING

_RATE_OVER_NS = 1_000_000_000
_FRESH_NS = 10_000_000_000


class Activity(NamedTuple):
    """One innermost open span, or a live process that has none."""

    process: Process
    task: Span | None
    span: Span | None
    cores: float | None
    memory: int | None
    gpu_memory: int | None
    gpu_utilization: float | None
    age: float
    """Of those figures, in seconds, where that is more than a moment."""


class Live:
    """Call `look` again and again: each call reads only what is new."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._journals: dict[str, Journal] = {}
        self._seen: set[str] = set()
        self._samples: dict[str, deque[Sample]] = defaultdict(deque)
        self._gpus: dict[object, Reading] = {}
        self._stall: Stall | None = None

    def stall(self) -> Stall | None:
        """The one that the run is in. Its cause is looked for once, since that reads every process's journal."""
        pause, known = timeline.look(self.folder).stall, self._stall
        if pause is None:
            self._stall = None
        elif known is not None and known.pause.start_time == pause.start_time:
            self._stall = known._replace(pause=pause)
        else:
            self._stall = stalls.explain(pause, self.folder)
        return self._stall

    def look(self) -> list[Activity]:
        found = []
        self._journals |= {journal.name: journal for journal in journals(self.folder, skip=self._seen)}
        self._seen.update(self._journals)
        for journal in sorted(self._journals.values(), key=lambda journal: journal.is_program):  # Samplers first.
            if journal.judge() == "dead":
                del self._journals[journal.name]
                continue
            for item in _latest(journal):
                if isinstance(item, Sample):
                    self._remember(item)
                elif isinstance(item, Reading) and item.kind == "gpu":
                    self._gpus[str(item.values.get("uuid"))] = item
            if journal.is_program and journal.process.state in ("running", "unknown"):
                found += self._activities(journal)
        return sorted(found, key=lambda one: (one.span is None, one.span.start_time if one.span else 0))

    def _remember(self, sample: Sample) -> None:
        recent = self._samples[sample.process_id]
        recent.append(sample)
        while len(recent) > 2 and recent[1].time <= sample.time - _RATE_OVER_NS:
            recent.popleft()

    def _activities(self, journal: Journal) -> list[Activity]:
        process, recent, now = journal.process, self._samples[journal.name], time.time_ns()
        cores = memory = gpu_memory = busy = None
        # Another host's clock may differ, so only our own samples can be told to be stale.
        age = now - recent[-1].time if recent and process.state == "running" and journal.liveness.certain else 0
        # The sampler's budget can leave a large tree alone for a long while.
        if recent and age < _FRESH_NS * (30 if recent[-1].children else 1):
            memory, cores = recent[-1].memory, cores_between(recent[0], recent[-1])
            for reading in self._gpus.values():
                held = reading.values.get("process_memory")
                own = held.get(process.id) if isinstance(held, dict) else None
                if isinstance(own, int) and recent[-1].time - reading.time < _FRESH_NS:
                    gpu_memory = (gpu_memory or 0) + own
                    if isinstance(utilization := reading.values.get("utilization"), int | float):
                        busy = max(busy or 0.0, utilization)
        parents = {span.parent_id for span in journal.open.values()}
        leaves = [span for span in journal.open.values() if span.span_id not in parents]
        rows = [(_task_above(span, journal), span) for span in leaves] or [(None, None)]  # type: ignore[list-item]
        old = age / 1e9 if memory is not None and age >= _FRESH_NS else 0.0
        return [Activity(process, task, span, cores, memory, gpu_memory, busy, old) for task, span in rows]


def _latest(journal: Journal) -> Iterator[Item]:
    # Each segment restates the open spans. A sampler's last may have only just begun.
    return journal.read(lambda number: not journal.is_program and number == journal.segments[-2])


def cores_between(earlier: Sample, later: Sample) -> float | None:
    times = (earlier.cpu_user, earlier.cpu_system, later.cpu_user, later.cpu_system)
    if None in times or later.time <= earlier.time:
        return None
    a, b, c, d = (value or 0.0 for value in times)
    return max(0.0, c + d - a - b) / (later.time - earlier.time) * 1e9


def _task_above(span: Span, journal: Journal) -> Span | None:
    link: Span | None = span
    for _ in journal.open:
        if link is None or notes_of(link).first is not None:
            return link
        link = journal.open.get(link.parent_id or 0)
    return None


def positions_in(stall: Stall) -> list[list[Position]]:
    """Its groups of equal stacks, the likeliest cause first. Other programs and processes that had ended have none."""
    parties = [party for group in stall.groups for party in group.parties]
    processes = {party.process: _as_sampled(party) for party in parties}
    groups = []
    for part, alike in stall.groups:
        group = []
        for party in alike:
            if party.place is not None and party.wait is not Wait.GONE:
                thread = StackThread(processes[party.process], 0, 0, party.is_main, cause=party.cause)
                thread.running = party.cause.state in RUNNING
                thread.since, thread.seen = party.since, stall.pause.end_time
                group.append(Position(thread, party.place, idle=part is Part.IDLE))
        if group:
            groups.append(group)
    return groups


def _as_sampled(party: Party) -> StackProcess:
    facts = party.process.facts
    return StackProcess(facts.host, facts.space, facts.pid, facts.parent, party.process.rank)
