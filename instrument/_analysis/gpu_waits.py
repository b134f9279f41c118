"""The lines that may have been waiting for a GPU.

CUDA spins while it waits, so the kernel shows such a thread as running, and no sample can tell it from one that
computes. What is known is whether the thread had the GIL, whether its process held a GPU, and how busy that GPU was.
"""

from __future__ import annotations

import bisect
import weakref
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._analysis import curves, functions
from instrument._analysis.summary import Summary
from instrument._journal.model import Reading, facts_of
from instrument._recording import samples
from instrument._recording.stacks import tracks
from instrument._recording.stacks.places import Place
from instrument._remote.states import State
from instrument._stacks import origin

# CUDA spins or sleeps on a futex or its device file, and a framework may leave the wait to its own threads.
MAY_BE_A_WAIT = frozenset({State.CPU, State.RUNNABLE, State.NATIVE, State.LOCK, State.OTHER})
# Utilization is a mean over up to a second, so it says little about a line that took less.
_LEAST_TIME = 1.0
IDLE = 0.25
"""A GPU that is less busy than this is mostly idle."""

SourceLine = tuple[str, int]
"""A file as it is shown, and a line."""


class GpuLoad(NamedTuple):
    """Of the GPUs that a line's processes held while it ran."""

    names: tuple[str, ...]
    utilization: float


class _Device:
    """One GPU's utilization over time."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._times = array("q")
        self._busy = array("d")
        """At each of those times, the nanoseconds for which it had been busy since the first."""

    def add(self, time: int, utilization: float) -> None:
        """A reading stands for the time since the one before."""
        if not self._times or time > self._times[-1]:
            self._busy.append(self._busy[-1] + utilization * (time - self._times[-1]) if self._times else 0.0)
            self._times.append(time)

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
    busy: float = 0.0
    """The part of that in which it may have been waiting, and its GPU was busy."""
    devices: set[str] = field(default_factory=set)


def _compute(summary: Summary) -> dict[SourceLine, GpuLoad]:
    # This spares a run without a GPU two more passes over its journals.
    if not any(node.usage and node.usage.gpu_utilization for node in summary.root.walk()):
        return {}
    devices, hosts = _devices_by_process(summary), {facts_of(each).pid_space: each.host for each in summary.processes}
    overlaps: dict[SourceLine, _Overlap] = defaultdict(_Overlap)
    for track in tracks.read(summary.folder, summary.clock_shifts, summary.window).threads:
        space, pid = track.process
        held = devices.get((hosts.get(space), pid), ())
        for start, end, observation in track:
            overlap = overlaps[_line_of(observation.place)]
            overlap.time += end - start
            if held and observation.state in MAY_BE_A_WAIT:
                busy, name = max((device.busy_between(start, end), device.name) for device in held)
                overlap.busy += busy
                overlap.devices.update([name] if busy else [])
    in_python = _lines_that_held_the_gil(summary)
    return {
        line: GpuLoad(tuple(sorted(overlap.devices)), overlap.busy / overlap.time)
        for line, overlap in overlaps.items()
        if overlap.time >= _LEAST_TIME * 1e9 and overlap.busy >= IDLE * overlap.time and line not in in_python
    }


def _line_of(place: Place) -> SourceLine:
    return origin.as_shown(place.frame[1]), place.frame[2]


def _devices_by_process(summary: Summary) -> dict[tuple[str | None, int | None], set[_Device]]:
    """By host and pid, the GPUs on which the process held a context."""
    has_several_hosts = len({process.host for process in summary.processes}) > 1
    devices: dict[str, _Device] = {}
    held: dict[tuple[str | None, int | None], set[_Device]] = defaultdict(set)
    for item in samples.read(summary.folder, summary.clock_shifts):
        if not isinstance(item, Reading) or (utilization := curves.number_in(item, "utilization")) is None:
            continue
        name = curves.gpu_name(item, with_host=has_several_hosts)
        device = devices.get(name) or devices.setdefault(name, _Device(name))
        device.add(item.time, min(1.0, utilization))
        for pid in curves.pids_on(item):
            held[item.host, pid].add(device)
    return held


def _lines_that_held_the_gil(summary: Summary) -> set[SourceLine]:
    """For most of their time. Frameworks release it before they wait."""
    held: dict[SourceLine, float] = defaultdict(float)
    time: dict[SourceLine, float] = defaultdict(float)
    for sample in functions.of(summary).samples:
        held[_line_of(sample.place)] += sample.cpu_with_gil
        time[_line_of(sample.place)] += 0.0 if sample.state is State.RUNNABLE else sample.wall
    return {line for line in held if held[line] > time[line] / 2}


_known: weakref.WeakKeyDictionary[Summary, dict[SourceLine, GpuLoad]] = weakref.WeakKeyDictionary()


def at(summary: Summary, file: str, line: int) -> GpuLoad | None:
    """None unless the line may have been waiting for a GPU. Of a long run, only the end is looked at."""
    if summary not in _known:
        _known[summary] = _compute(summary)
    return _known[summary].get((origin.as_shown(file), line))
