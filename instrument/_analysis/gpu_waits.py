"""The lines that may have been waiting for a GPU.

CUDA spins while it waits, so the kernel shows such a thread as running, and no sample can tell it from one that
computes. What is known is whether the thread had the GIL, whether its process held a GPU, and how busy that GPU was.
"""

from __future__ import annotations

import bisect
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._analysis import curves, functions
from instrument._analysis.summary import Summary, once_per_summary
from instrument._journal import format, layout
from instrument._journal.model import Reading
from instrument._recording.journal import journals
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.tracks import Observation
from instrument._recording.stacks.wait_graph import ProcessKey
from instrument._remote.states import State
from instrument._stacks import origin

MAY_BE_A_WAIT = frozenset({State.CPU, State.RUNNABLE, State.NATIVE, State.LOCK, State.OTHER})
"""CUDA spins, or sleeps on a futex or its device file. A framework may also leave the wait to its own threads."""
IDLE = 0.25
"""A GPU that is less busy than this is mostly idle."""
# Utilization is a mean over up to a second, so it says little about a line that took less.
_LEAST_TIME = 1.0
_NEARLY_ALL = 0.9

SourceLine = tuple[str, int]
"""A file as it is shown, and a line."""


class GpuLoad(NamedTuple):
    """Of the GPUs that a line's processes held while it ran."""

    names: tuple[str, ...]
    utilization: float | None
    """None for a part of the line's time, since they may have been busier or idler in that."""


class _Holding:
    """How busy one GPU was while one process held it."""

    def __init__(self) -> None:
        self._times = array("q")
        self._busy = array("d")
        """At each of those times, the nanoseconds for which it had been busy so far."""

    def add(self, start: int, end: int, utilization: float) -> None:
        if not self._times or start > self._times[-1]:
            self._busy.append(self._busy[-1] if self._times else 0.0)
            self._times.append(start)
        if end > self._times[-1]:
            self._busy.append(self._busy[-1] + utilization * (end - self._times[-1]))
            self._times.append(end)

    def busy_between(self, start: int, end: int) -> float:
        return self._busy_until(end) - self._busy_until(start)

    def _busy_until(self, time: int) -> float:
        after = bisect.bisect_right(self._times, time)
        if after in (0, len(self._times)):
            return self._busy[-1] if after else 0.0
        part = (time - self._times[after - 1]) / (self._times[after] - self._times[after - 1])
        return self._busy[after - 1] + part * (self._busy[after] - self._busy[after - 1])


@dataclass
class _Overlap:
    """Of one line, in nanoseconds."""

    time: int = 0
    busy: dict[ProcessKey, dict[str, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    """By process and the name of a GPU: for how long that was busy while the process may have been waiting."""

    def load(self) -> GpuLoad | None:
        """Each process counts with the busiest of its GPUs."""
        busiest = [max(by_name.items(), key=lambda item: item[1]) for by_name in self.busy.values()]
        utilization = sum(busy for _, busy in busiest) / self.time
        if self.time < _LEAST_TIME * 1e9 or utilization < IDLE:
            return None
        return GpuLoad(tuple(sorted({name for name, _ in busiest})), utilization)


class _Line(NamedTuple):
    load: GpuLoad
    time: float
    """Its seconds in all of the summary."""


@once_per_summary
def _lines(summary: Summary) -> dict[SourceLine, _Line]:
    holdings = _holdings(summary)
    if not holdings:
        return {}
    overlaps: dict[SourceLine, _Overlap] = defaultdict(_Overlap)
    for track in summary.tracks.threads:
        for start, end, observation in track:
            overlap = overlaps[_line_of(observation.place)]
            overlap.time += end - start
            if track.process in holdings and _may_be_a_wait(observation):
                for name, holding in holdings[track.process].items():
                    overlap.busy[track.process][name] += holding.busy_between(start, end)
    seconds, in_python = _seconds_by_line(summary)
    loads = {line: overlap.load() for line, overlap in overlaps.items() if line not in in_python}
    # Tracks know nothing of spans. So under one path, the summary has only a part of a line's time.
    return {line: _Line(load, max(seconds[line], overlaps[line].time / 1e9)) for line, load in loads.items() if load}


def _line_of(place: Place) -> SourceLine:
    return origin.as_shown(place.frame[1]), place.frame[2]


def _may_be_a_wait(observation: Observation) -> bool:
    waits_for_a_python_thread = origin.library(observation.place.frames[0][1]) == "threading"
    return observation.state in MAY_BE_A_WAIT and not waits_for_a_python_thread


def _holdings(summary: Summary) -> dict[ProcessKey, dict[str, _Holding]]:
    """By process, and by the name of each GPU on which it held a context."""
    has_several_hosts = len({process.host for process in summary.processes}) > 1
    found: dict[ProcessKey, dict[str, _Holding]] = defaultdict(lambda: defaultdict(_Holding))
    for journal in journals(summary.folder, layout.SAMPLER, shifts=summary.clock_shifts):
        read_at: dict[str, int] = {}
        for item in journal.read() if journal.process.name == format.GPU_JOURNAL else ():
            if not isinstance(item, Reading) or (utilization := curves.number_in(item, "utilization")) is None:
                continue
            name = curves.gpu_name(item, with_host=has_several_hosts)
            # A reading stands for the time since the one before.
            since, read_at[name] = read_at.get(name, item.time), item.time
            for pid in curves.pids_on(item):
                found[journal.facts.pid_space, pid][name].add(since, item.time, min(1.0, utilization))
    return found


def _seconds_by_line(summary: Summary) -> tuple[dict[SourceLine, float], set[SourceLine]]:
    """And the lines that held the GIL for most of the time that they had a CPU. Frameworks release it to wait."""
    seconds: dict[SourceLine, float] = defaultdict(float)
    queued: dict[SourceLine, float] = defaultdict(float)
    with_gil: dict[SourceLine, float] = defaultdict(float)
    for sample in functions.of(summary).samples:
        line = _line_of(sample.place)
        seconds[line] += sample.wall
        queued[line] += sample.wall if sample.state is State.RUNNABLE else 0.0
        with_gil[line] += sample.cpu_with_gil
    return seconds, {line for line in seconds if with_gil[line] > (seconds[line] - queued[line]) / 2}


def at(summary: Summary, file: str, line: int, seconds: float) -> GpuLoad | None:
    """None unless the line may have been waiting for a GPU. Of a long run, only the end is looked at.

    `seconds` is how much of the line's time the caller speaks of, such as that in one span.
    """
    found = _lines(summary).get((origin.as_shown(file), line))
    if found is None:
        return None
    return found.load if seconds >= _NEARLY_ALL * found.time else found.load._replace(utilization=None)
