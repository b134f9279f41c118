"""How much of each path's time was spent waiting for a CPU, behind other jobs or a quota.

That part of a change is the machine's and not the code's. Where a span's thread was sampled, its state gives the wait.
That leaves the time in which the thread waited for others to compute, and the time before sampling began. For those,
the kernel tells how long the job's threads waited for each second of CPU that they got.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._analysis import functions
from instrument._analysis.curves import Curves
from instrument._analysis.summary import Node, Summary
from instrument._journal.model import Process, facts_of
from instrument._remote.states import State

# In these states a thread may be waiting for another thread or process of the job to get a CPU.
_WAITS_FOR_OTHERS = set(State) - {State.CPU, State.GC, State.RUNNABLE, State.SLEEP, State.DISK}
# A path with this many sampled seconds for each of its own has threads that ran side by side.
_SIDE_BY_SIDE = 1.25
# By what share a wait may be off, where it was sampled and where it is estimated.
_SAMPLING_ERROR, _ESTIMATE_ERROR = 0.01, 0.1


@dataclass
class _Seconds:
    total: float = 0.0
    runnable: float = 0.0
    for_others: float = 0.0

    def count(self, state: State, seconds: float) -> None:
        self.total += seconds
        if state is State.RUNNABLE:
            self.runnable += seconds
        elif state in _WAITS_FOR_OTHERS:
            self.for_others += seconds

    def add(self, other: _Seconds) -> None:
        self.total += other.total
        self.runnable += other.runnable
        self.for_others += other.for_others


@dataclass
class _Sampled:
    """The stack samples with a state, in a path and all below it."""

    of_threads: _Seconds = field(default_factory=_Seconds)
    of_the_clock: _Seconds = field(default_factory=_Seconds)
    """Their part of the run's wall clock, in which a wait for a worker has gone to that worker."""
    cpu: float = 0.0
    unsampled_cpu: float = 0.0
    """What the outermost tasks among them measured of themselves beyond `cpu`."""

    def add(self, other: _Sampled) -> None:
        self.of_threads.add(other.of_threads)
        self.of_the_clock.add(other.of_the_clock)
        self.cpu += other.cpu
        self.unsampled_cpu += other.unsampled_cpu


class _Crowding(NamedTuple):
    """The seconds for which threads ran in some stretch of the run, and those for which they waited to."""

    cpu: float
    wait: float

    @property
    def wait_per_second(self) -> float:
        return self.wait / self.cpu if self.cpu > 0 else 0.0


class Wait(NamedTuple):
    seconds: float
    error: float
    """By how much that may be off."""


def as_json(wait: Wait | None) -> dict[str, float | None]:
    """The fields that a path has for it in `report --json`, and in a summary."""
    return {"cpu_wait": wait and wait.seconds, "cpu_wait_error": wait and wait.error}


def by_path(summary: Summary, curves: Curves) -> dict[Node, Wait]:
    """Empty where the kernel does not tell."""
    return _Waits(summary, curves).by_path()


class _Waits:
    def __init__(self, summary: Summary, curves: Curves) -> None:
        self._summary, self._curves = summary, curves
        self._stacks = functions.of(summary)
        self._own = [process for process in summary.processes if summary.tree.is_the_jobs(process)]
        self._bins, self._running_totals = _running_totals(curves)
        self._whole_run = max(self._running_totals[-1], _of_main_threads(self._own), key=lambda each: each.cpu)
        self._cores = sum(
            max(process.cpu_affinity or process.cpu_count or 1 for process in allocation.processes)
            for allocation in curves.allocations
        )

    def by_path(self) -> dict[Node, Wait]:
        if not self._whole_run.cpu and not any(sample.state for sample in self._stacks.samples):
            return {}
        root = self._summary.root
        sampled: dict[Node, _Sampled] = {}
        for node in reversed([root, *root.walk()]):
            sampled[node] = self._sampled_in(node)
            for child in node.children.values():
                sampled[node].add(sampled[child])
            if (used := self._cpu_of_task(node)) is not None:
                sampled[node].unsampled_cpu = max(0.0, used - sampled[node].cpu)
        # The most CPU that can have been used for each path beyond what its samples show. A task knows that. Any
        # other span may have had whatever no task beside it accounts for.
        other_cpu = {root: self._cpu_outside_sampled_spans()}
        for node in (root, *root.walk()):
            unclaimed = max(0.0, other_cpu[node] - sum(sampled[each].unsampled_cpu for each in node.children.values()))
            for child in node.children.values():
                other_cpu[child] = sampled[child].unsampled_cpu + (
                    unclaimed if self._cpu_of_task(child) is None else 0.0
                )
        return {node: self._of_path(node, sampled[node], other_cpu[node]) for node in root.walk()}

    def _sampled_in(self, node: Node) -> _Sampled:
        found = _Sampled()
        for sample in self._stacks.by_path.get(node, ()):
            if sample.state is not None:
                found.of_threads.count(sample.state, sample.wall)
                found.of_the_clock.count(sample.state, sample.clock)
                found.cpu += sample.cpu if sample.state in (State.CPU, State.GC) else 0.0
        return found

    def _cpu_of_task(self, node: Node) -> float | None:
        """Not of a whole command, whose samples include the workers that the spans inside it wait for."""
        return _cpu_of(node) if self._stacks.is_span(node) else None

    def _cpu_outside_sampled_spans(self) -> float:
        used = self._summary.tree.cpu_time(self._curves.cpu_times) or 0.0
        if len(self._own) == len(self._summary.processes):
            used -= sum(_schedstat(facts_of(process).schedstat_at_start).cpu for process in self._own)
        in_spans = (each for each in self._stacks.samples if each.in_span)
        return max(0.0, used - sum(each.cpu for each in in_spans if each.state in (State.CPU, State.GC)))

    def _of_path(self, node: Node, sampled: _Sampled, other_cpu: float) -> Wait:
        time, around = node.total_time, self._around(node)
        if around is not None and _cpu_of(node) is None:
            other_cpu = min(other_cpu, max(0.0, around.cpu - sampled.cpu))
        seconds = sampled.of_threads
        if seconds.total > _SIDE_BY_SIDE * time:
            seconds = sampled.of_the_clock
            other_cpu += sampled.cpu
        in_doubt = seconds.for_others + max(0.0, time - seconds.total)
        estimated = _estimate(in_doubt, other_cpu, (around or self._whole_run).wait_per_second)
        # The job's threads also wait for each other. With the machine to itself it would still take this long.
        shortest = max(_cpu_of(node) or 0.0, sampled.cpu) / max(1, self._cores)
        wait = max(0.0, min(seconds.runnable + estimated, time - shortest))
        return Wait(wait, _SAMPLING_ERROR * seconds.runnable + _ESTIMATE_ERROR * estimated)

    def _around(self, node: Node) -> _Crowding | None:
        """From its first call to its last. None if the samples cover little of that."""
        zero, step = self._summary.start_time or 0, self._curves.step
        first, last = (int((moment - zero) / 1e9 / step) for moment in (node.first_start, node.last_end))
        start, end = bisect.bisect_left(self._bins, first), bisect.bisect_right(self._bins, last)
        before, after = self._running_totals[start], self._running_totals[max(start, end)]
        if 2 * (end - start) <= last - first or after.cpu <= before.cpu:
            return None
        scale = (last - first + 1) / (end - start)
        return _Crowding((after.cpu - before.cpu) * scale, (after.wait - before.wait) * scale)


def _cpu_of(node: Node) -> float | None:
    return usage.cpu_time if (usage := node.usage) else None


def _estimate(seconds: float, cpu: float, wait_per_second: float) -> float:
    """The wait within some seconds in which at most `cpu` was used."""
    return min(seconds / (1 + wait_per_second), cpu) * wait_per_second


def _running_totals(curves: Curves) -> tuple[list[int], list[_Crowding]]:
    """The bins in which waits were measured, and the totals before each of them and after the last."""
    bins = sorted({at for each in curves.allocations for at in each.waits if at in each.cores})
    totals = [_Crowding(0.0, 0.0)]
    for at in bins:
        measured = [each for each in curves.allocations if at in each.waits and at in each.cores]
        cpu, wait = sum(each.cores[at] for each in measured), sum(each.waits[at] for each in measured)
        totals.append(_Crowding(totals[-1].cpu + cpu * curves.step, totals[-1].wait + wait * curves.step))
    return bins, totals


def _of_main_threads(processes: list[Process]) -> _Crowding:
    """From each process's first span to its exit. A brief job may have no other evidence."""
    cpu = wait = 0.0
    for facts in map(facts_of, processes):
        first, last = _schedstat(facts.schedstat_at_start), _schedstat(facts.schedstat_at_exit)
        if first.cpu and last.cpu > first.cpu:
            cpu += last.cpu - first.cpu
            wait += max(0.0, last.wait - first.wait)
    return _Crowding(cpu, wait)


def _schedstat(stored: list[object] | None) -> _Crowding:
    numbers = [each / 1e9 for each in stored or () if type(each) is int and 0 <= each < 1 << 63]
    return _Crowding(*numbers) if len(numbers) == 2 else _Crowding(0.0, 0.0)
