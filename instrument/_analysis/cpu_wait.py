"""How much of each path's time was spent waiting for a CPU, behind other jobs or a quota.

That part of a change is the machine's and not the code's. Where a span's thread was sampled, its state gives the wait.
That leaves the time in which the thread waited for others to compute, and the time before sampling began. For those,
the kernel tells how long the job's threads waited for each second of CPU that they got.
"""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._analysis import functions
from instrument._analysis.curves import Curves
from instrument._analysis.summary import Node, Summary
from instrument._journal.model import Process, facts_of
from instrument._recording.stacks.places import MAIN, WORKER
from instrument._recording.stacks.profile import Weighted
from instrument._remote.states import State

# In these states a thread waits for others of the job, which may be waiting for a CPU. In any other it does so only
# for the time that was followed to them.
_FOR_OTHERS = {State.NATIVE, State.GIL, State.CHILD, State.PIPE}
# A path with this many sampled seconds for each of its own has threads that ran side by side.
_SIDE_BY_SIDE = 1.25
# A span may have had this many times the CPU that the samples around it show.
_BLUR = 1.25
# By what share a wait may be off: where it was sampled, where the kernel gave its total, and where it is another
# thread's, of which the kernel tells only now and then.
_SAMPLED_ERROR, _TOTAL_ERROR, _OTHERS_ERROR = 0.01, 0.1, 0.3


@dataclass
class _Seconds:
    total: float = 0.0
    runnable: float = 0.0
    for_others: float = 0.0
    blocked: float = 0.0
    """On something outside the job, so that a faster CPU would not have helped."""

    def count(self, state: State, seconds: float, followed: float = 0.0) -> None:
        self.total += seconds
        self.runnable += seconds if state is State.RUNNABLE else 0.0
        self.for_others += seconds if state in _FOR_OTHERS else followed
        if state not in _FOR_OTHERS and state not in (State.CPU, State.GC, State.RUNNABLE):
            self.blocked += seconds - followed

    def add(self, other: _Seconds) -> None:
        self.total += other.total
        self.runnable += other.runnable
        self.for_others += other.for_others
        self.blocked += other.blocked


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
    computing: float
    """The seconds in which the path got a CPU, or waited for others of the job that had one."""


def as_json(wait: Wait | None) -> dict[str, float | None]:
    """The fields that a path has for it in `report --json`, and in a summary."""
    return dict(zip(("cpu_wait", "cpu_wait_error", "computing_time"), wait or (None, None, None), strict=True))


def by_path(summary: Summary, curves: Curves) -> dict[Node, Wait]:
    """Empty where the kernel does not tell."""
    return _Waits(summary, curves).by_path()


class _Waits:
    def __init__(self, summary: Summary, curves: Curves) -> None:
        self._summary, self._curves = summary, curves
        self._stacks = functions.of(summary)
        self._own = [process for process in summary.processes if summary.tree.is_the_jobs(process)]
        self._bins, self._running_totals = _running_totals(curves)
        self._cpu_bins = sorted({at for each in curves.allocations for at in each.cores})
        in_bins = (sum(each.cores.get(at, 0.0) for each in curves.allocations) * curves.step for at in self._cpu_bins)
        self._cpu_totals = [0.0, *itertools.accumulate(in_bins)]
        self._is_wrapped = len(self._own) < len(summary.processes)
        self._main_threads = _of_main_threads(self._own)
        # Each misses something, so take the one that has seen the most CPU.
        self._whole_run = max(self._running_totals[-1], self._main_threads, _of_samples(self._stacks.samples))
        self._before_sampling = self._main_threads_before_sampling()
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
            claimed = sum(sampled[child].unsampled_cpu for child in node.children.values())
            for child in node.children.values():
                other_cpu[child] = sampled[child].unsampled_cpu
                if self._cpu_of_task(child) is None:
                    other_cpu[child] += max(0.0, other_cpu[node] - claimed)
        return {node: self._of_path(node, sampled[node], other_cpu[node]) for node in root.walk()}

    def _sampled_in(self, node: Node) -> _Sampled:
        found = _Sampled()
        for sample in self._stacks.by_path.get(node, ()):
            if sample.state is not None:
                found.of_threads.count(sample.state, sample.wall, sample.followed)
                found.of_the_clock.count(sample.state, sample.clock)
                found.cpu += _own_cpu(sample)
        return found

    def _cpu_of_task(self, node: Node) -> float | None:
        """Not of a whole command, whose samples include the workers that the spans inside it wait for."""
        return _cpu_of(node) if self._stacks.is_span(node) else None

    def _cpu_outside_sampled_spans(self) -> float:
        used = self._summary.tree.cpu_time(self._curves.cpu_times) or 0.0
        if not self._is_wrapped:
            used -= sum(_schedstat(facts_of(process).schedstat_at_start).cpu for process in self._own)
        return max(0.0, used - sum(_own_cpu(sample) for sample in self._stacks.samples if sample.in_span))

    def _main_threads_before_sampling(self) -> _Crowding | None:
        """The kernel's totals, less what the samples show. Under `instrument run` there is no such time."""
        if self._is_wrapped or not self._main_threads.cpu:
            return None
        # Outside the spans, a main thread may be that of another Python process, whose totals are not known.
        has_other_pythons = sum(node.is_python for node in self._summary.tree.nodes) > len(self._own)
        main = (sample for sample in self._stacks.samples if sample.place.role in (MAIN, WORKER))
        seen = _of_samples([sample for sample in main if sample.in_span or not has_other_pythons])
        return _Crowding(max(0.0, self._main_threads.cpu - seen.cpu), max(0.0, self._main_threads.wait - seen.wait))

    def _of_path(self, node: Node, sampled: _Sampled, other_cpu: float) -> Wait:
        time, used = node.total_time, _cpu_of(node)
        if used is None:
            other_cpu = min(other_cpu, max(0.0, self._most_cpu_around(node) - sampled.cpu))
        seconds = sampled.of_threads
        if seconds.total > _SIDE_BY_SIDE * time:
            seconds = sampled.of_the_clock
            other_cpu += sampled.cpu
        in_doubt, unsampled, own_unsampled = seconds.for_others, max(0.0, time - seconds.total), 0.0
        if self._before_sampling is not None and not (node.usage and node.usage.max_children):
            own_cpu = min(other_cpu, self._before_sampling.cpu)
            own_unsampled = _estimate(unsampled, own_cpu, self._before_sampling.wait_per_second)
        else:
            in_doubt += unsampled
        around = self._around(node)
        ratio = (around or self._whole_run).wait_per_second
        of_others = _estimate(in_doubt, other_cpu, ratio)

        # The job's threads also wait for each other, and would with the machine to themselves.
        if around is not None:
            of_others = min(of_others, in_doubt * max(0.0, 1 - around.cpu / max(1, self._cores)))
        shortest = max(used or 0.0, sampled.cpu) / max(1, self._cores)
        wait = max(0.0, min(seconds.runnable + own_unsampled + of_others, time - shortest))
        error_of_others = _OTHERS_ERROR * of_others / (1 + ratio)
        if used is not None and node.usage is not None:
            # A task knows its CPU, which shows when it computes more. So doubt all of the time beyond that.
            at_once = min(self._cores, node.usage.max_children or 1) or 1
            error_of_others = max(error_of_others, min(_OTHERS_ERROR * of_others, time - wait - used / at_once))
        error = _SAMPLED_ERROR * seconds.runnable + _TOTAL_ERROR * own_unsampled + error_of_others
        computing = min(time - wait - seconds.blocked, max(used or 0.0, sampled.cpu + other_cpu))
        return Wait(wait, error, max(0.0, computing))

    def _bins_of(self, node: Node) -> tuple[int, int]:
        """Those of its first call's start and of its last call's end."""
        zero, step = self._summary.start_time or 0, self._curves.step
        return int((node.first_start - zero) / 1e9 / step), int((node.last_end - zero) / 1e9 / step)

    def _most_cpu_around(self, node: Node) -> float:
        """What the whole job can have used meanwhile, so that a child that only sleeps is given no wait."""
        first, last = self._bins_of(node)
        start, end = bisect.bisect_left(self._cpu_bins, first), bisect.bisect_right(self._cpu_bins, last)
        unmeasured = max(0, last - first + 1 - (end - start)) * self._curves.step
        # The samples do not fall on its edges, and so give some of its CPU to the time beside it.
        return _BLUR * (self._cpu_totals[max(start, end)] - self._cpu_totals[start]) + unmeasured * self._cores

    def _around(self, node: Node) -> _Crowding | None:
        """In a mean second from its first call to its last. None if the samples cover little of that."""
        first, last = self._bins_of(node)
        start, end = bisect.bisect_left(self._bins, first), bisect.bisect_right(self._bins, last)
        before, after = self._running_totals[start], self._running_totals[max(start, end)]
        if 2 * (end - start) <= last - first or after.cpu <= before.cpu:
            return None
        seconds = (end - start) * self._curves.step
        return _Crowding((after.cpu - before.cpu) / seconds, (after.wait - before.wait) / seconds)


def _own_cpu(sample: Weighted) -> float:
    return sample.cpu if sample.state in (State.CPU, State.GC) else 0.0


def _of_samples(samples: list[Weighted]) -> _Crowding:
    waited = sum(sample.wall for sample in samples if sample.state is State.RUNNABLE)
    return _Crowding(sum(map(_own_cpu, samples)), waited)


def _cpu_of(node: Node) -> float | None:
    return usage.cpu_time if (usage := node.usage) else None


def _estimate(seconds: float, cpu: float, wait_per_second: float) -> float:
    """The wait within some seconds in which at most `cpu` was used."""
    return min(seconds / (1 + wait_per_second), cpu) * wait_per_second


def _running_totals(curves: Curves) -> tuple[list[int], list[_Crowding]]:
    """The bins in which waits were measured, and the totals before each of them and after the last."""
    bins = sorted({at for each in curves.allocations for at in each.granted})
    totals = [_Crowding(0.0, 0.0)]
    for at in bins:
        cpu = sum(each.granted.get(at, 0.0) for each in curves.allocations) * curves.step
        wait = sum(each.waits.get(at, 0.0) for each in curves.allocations) * curves.step
        totals.append(_Crowding(totals[-1].cpu + cpu, totals[-1].wait + wait))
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
