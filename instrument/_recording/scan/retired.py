"""Keeps a walk to a bounded number of processes, however many workers a job goes through.

Past the bound, the least remarkable of the processes that have ended are retired: their spans stay in the totals, but
of the processes themselves only a count is left.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from instrument._recording.scan.source import Source


@dataclass
class Retired:
    """A checkpoint stores these fields by name."""

    processes: int = 0
    spans: int = 0
    """All that they had."""
    uncounted: int = 0
    """Those that were lost before they were read."""
    lost_until: int = 0
    last_time: int = 0
    journals: dict[str, int] = field(default_factory=dict)
    """The number of spans in each of their journals that is still in the run's folder, and must not be read again."""

    def add(self, source: Source) -> None:
        journal = source.journal
        self.processes += 1
        self.spans += source.spans
        self.uncounted += journal.dropped
        self.lost_until = max(self.lost_until, source.cursor.lost_until)
        self.last_time = max(self.last_time, journal.last_time)
        if journal.segments:
            self.journals[journal.name] = source.spans

    def forget_all_but(self, present: Container[str]) -> None:
        self.journals = {name: spans for name, spans in self.journals.items() if name in present}

    @property
    def removed_spans(self) -> int:
        """Of the journals that the size cap has removed."""
        return self.spans - sum(self.journals.values())


def least_remarkable(ended: list[Source], keep: int) -> list[Source]:
    """All but `keep` of them. The first to start stay, since the main processes are among those."""
    by_start = sorted(ended, key=lambda source: source.journal.process.start_time or 0)
    rankings: list[Callable[[Source], float]] = [_went_wrong, _peak_memory]
    staying = set(by_start[: keep // 4])
    for weight in rankings:
        staying.update(heapq.nlargest(keep // 4, filter(weight, by_start), key=weight))
    for source in sorted(ended, key=lambda source: -source.journal.last_time):
        if len(staying) >= keep:
            break
        staying.add(source)
    return [source for source in ended if source not in staying]


def _went_wrong(source: Source) -> int:
    """The more signs of it, the higher."""
    journal = source.journal
    was_killed = journal.process.state == "dead"
    return sum(map(bool, (was_killed, source.cursor.open.count, journal.facts.failure, journal.liveness.evidence)))


def _peak_memory(source: Source) -> float:
    return max(source.cursor.peak_memory, source.journal.process.peak_memory or 0)
