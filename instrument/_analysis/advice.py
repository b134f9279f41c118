"""What to do about a run, in a few lines. docs/html.md lists the rules and their thresholds."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from instrument import _units as units
from instrument._analysis import verdict
from instrument._analysis.curves import Allocation, Curves, trace
from instrument._analysis.summary import Node, Summary
from instrument._journal.usage import Usage
from instrument._recording.run import Run

_MIB, _GIB = 1 << 20, 1 << 30
_SHORT, _LONG_ENOUGH_TO_IDLE = 2.0, 5.0
_TINY = 100 * _MIB
_HEADROOM = 1.25
_NEAR_LIMIT = 0.9
_LEAK, _FEWEST_CALLS, _MOST_CALLS = 32 * _MIB, 5, 400
_GPU_IDLE = 0.25
_THROTTLED = 0.1
_SLOWER = 1.1
_MOST_CORES = 1 << 16
# CPU time comes in ticks of 10 ms, so shorter windows would make one busy core look like more.
_CPU_WINDOW = 0.5


class Advice(NamedTuple):
    kind: str
    """request, task_request, near_limit, memory_growth, idle_cores, idle_gpu or throttled"""
    headline: str
    evidence: str
    spellings: tuple[tuple[str, str], ...] = ()
    """For a request, each scheduler's name and how it is written there."""

    @property
    def text(self) -> str:
        spelled = " · ".join(f"{system}: {flags}" for system, flags in self.spellings)
        return f"{self.headline} {spelled}".rstrip()


def advise(summary: Summary, run: Run, curves: Curves | None = None) -> list[Advice]:
    """Pass `curves` if you have them, to spare a reading of the samples."""
    curves = curves or trace(summary, run)
    return [
        *_request(summary, curves),
        *_task_request(summary),
        *_near_limit(summary, curves),
        *_memory_growth(summary),
        *_throttled(curves),
        *_idle_cores(curves),
        *_idle_gpu(curves),
    ]


def _name(node: Node) -> str:
    return node.name if len(node.name) <= 40 else node.name[:39] + "…"


def _on(allocation: Allocation, curves: Curves) -> str:
    return f" on {allocation.host}" if _several_hosts(curves) else ""


def _several_hosts(curves: Curves) -> bool:
    return len({allocation.host for allocation in curves.allocations}) > 1


def _round_up(size: float) -> int:
    unit = 64 * _MIB if size <= _GIB else 256 * _MIB if size <= 4 * _GIB else _GIB
    return math.ceil(size / unit) * unit


def _spell(memory: int, cores: int | None, ranks: int = 1) -> tuple[tuple[str, str], ...]:
    amount = f"{memory // _GIB}G" if memory % _GIB == 0 else f"{memory // _MIB}M"
    slurm, kubernetes, ray = f"--mem={amount}", f"memory: {amount}i", f"memory={memory}"
    if cores is not None:
        slurm += f" --cpus-per-task={math.ceil(cores / ranks)}"
        kubernetes += f", cpu: {cores}"
        ray += f", num_cpus={cores}"
    return ("Slurm", slurm), ("Kubernetes", kubernetes), ("Ray", ray)


def _amounts(memory: int, cores: int | None) -> str:
    size = f"{memory / _GIB:g} GiB" if memory >= _GIB else f"{memory // _MIB} MiB"
    return size if cores is None else f"{size} and {units.plural(cores, 'core')}"


def _whole_cores(cores: float) -> int:
    return max(1, math.ceil(cores - 0.15))


def _windows(allocation: Allocation, step: float) -> list[tuple[float, int]]:
    """The mean cores of each window, and how long it is in steps."""
    windows: dict[int, list[float]] = defaultdict(list)
    for index, cores in allocation.cores.items():
        windows[int(index * step / _CPU_WINDOW)].append(cores)
    return [(sum(values) / len(values), len(values)) for values in windows.values()]


def _use_of_cores(allocation: Allocation, step: float) -> str:
    most = max(mean for mean, _ in _windows(allocation, step))
    return f"{allocation.mean_cores:.1f} cores on average and {most:.1f} at most"


def _is_throttled(allocation: Allocation, step: float) -> bool:
    watched = len(allocation.cores) * step
    return allocation.cpu_quota is not None and watched >= _SHORT and allocation.throttled >= _THROTTLED * watched


def _cores_to_request(allocation: Allocation, step: float) -> int | None:
    """The fewest with which the job would be about as quick. A short, wide phase can hold most of the work."""
    if len(allocation.cores) * step < _SHORT / 2:
        return None
    windows = _windows(allocation, step)

    def enough(cores: int) -> bool:
        return sum(steps * max(1, mean / cores) for mean, steps in windows) <= _SLOWER * len(allocation.cores)

    cores = 1 + bisect.bisect_left(range(1, _MOST_CORES), True, key=enough)
    # Under a quota that held it back, what it used is less than what it wanted.
    beyond = math.floor(allocation.cpu_quota or 0) + 1 if _is_throttled(allocation, step) else 0
    return max(cores, beyond)


def _crashed(summary: Summary) -> bool:
    """Whether the run ended with the failure of a span that ran once. One call of many may fail and be handled."""
    table = summary.table
    last = max(table.ends, default=0)
    nodes = (summary.nodes[row] for row in table.errors if table.ends[row] == last)
    return any(node.count == 1 and not node.killed for node in nodes)


def _request(summary: Summary, curves: Curves) -> Iterator[Advice]:
    if not curves.allocations:
        return
    largest, died = curves.allocations[0], verdict.of(summary).deaths
    busiest = max(curves.allocations, key=lambda allocation: _cores_to_request(allocation, curves.step) or 0)
    cores = _cores_to_request(busiest, curves.step)
    ranks = len({process.rank for process in busiest.processes} - {None}) or 1
    each = " on each host" if _several_hosts(curves) else ""
    if died and died[0].cause == "oom_killed":
        victim = next(one for one in curves.allocations if died[0].process in one.processes)
        if reached := max(victim.memory_limit or 0, victim.peak or 0):
            memory = _round_up(2 * (victim.memory_limit or reached))
            what = "its limit of " if victim.memory_limit else ""
            yield Advice(
                "request",
                f"Request more memory: try {_amounts(memory, cores)}{each}.",
                f"It ran out of memory at {what}{units.size(victim.memory_limit or reached)}{_on(victim, curves)}. "
                "That is only a lower bound of what it needs, and twice as much is a guess.",
                _spell(memory, cores, ranks),
            )
        return
    running = any(span.process.state == "running" and not span.killed for span in summary.table.unended.values())
    # What a job had used when it crashed or was interrupted says little about what it needs.
    if running or _crashed(summary):
        return
    if summary.duration < _SHORT or not largest.peak or (largest.peak < _TINY and (cores or 1) == 1):
        return
    memory = _round_up(largest.peak * _HEADROOM)
    evidence = (
        f"All processes{_on(largest, curves)} together peaked at {units.peak(largest.peak, largest.peak_exact)}, "
        f"and this adds at least {_HEADROOM - 1:.0%}."
    )
    if cores is not None:
        evidence += f" They used {_use_of_cores(busiest, curves.step)}."
    if died:
        evidence += " A process was killed, so the whole job may need more."
    headline = f"Next time, request {_amounts(memory, cores)}{each}."
    yield Advice("request", headline, evidence, _spell(memory, cores, ranks))


def _task_request(summary: Summary) -> Iterator[Advice]:
    """An engine schedules call by call, so size its hungriest function."""
    table = summary.table
    calls: dict[str, list[int]] = defaultdict(list)
    for row in table.engine_tasks:
        calls[table.names[row]].append(row)
    found = []
    for rows in calls.values() if summary.duration >= _SHORT else ():
        peak, exact, cores = 0, True, None
        for row in rows:
            usage = table.usage(row) or Usage()
            # An overlapped peak is the whole process's, and a killed call's is a lower bound.
            if usage.overlapped or row in table.unended or usage.peak_memory is None:
                break
            peak, exact = max(peak, usage.peak_memory), exact and usage.peak_exact
            if usage.cpu_time is not None and usage.wall_time and usage.wall_time >= _CPU_WINDOW:
                cores = max(cores or 0, _whole_cores(usage.cpu_time / usage.wall_time))
        else:
            found.append((peak, exact, cores, rows))
    peak, exact, cores, rows = max(found, key=lambda one: one[0], default=(0, False, None, []))
    if peak >= 2 * _TINY:
        memory = _round_up(peak * _HEADROOM)
        yield Advice(
            "task_request",
            f"Give each call of {_name(summary.nodes[rows[0]])} {_amounts(memory, cores)}.",
            f"Over {units.plural(len(rows), 'call')}, each alone in its worker, "
            f"the worker peaked at {units.peak(peak, exact)}.",
            _spell(memory, cores),
        )


def _near_limit(summary: Summary, curves: Curves) -> Iterator[Advice]:
    if any(span.error_type == "oom_killed" for span in summary.table.unended.values()):
        return
    shares = [
        (one.peak / limit, limit, one)
        for one in curves.allocations
        if one.peak and (limit := one.memory_limit or one.processes[0].memory_total)
    ]
    share, limit, allocation = max(shares, key=lambda one: one[0], default=(0, 0, None))
    if allocation is not None and share >= _NEAR_LIMIT:
        whose = "the limit of" if allocation.memory_limit else "the host's"
        yield Advice(
            "near_limit",
            "Memory came close to the limit: a slightly larger input may get the job killed.",
            f"The peak{_on(allocation, curves)} was {units.peak(allocation.peak, allocation.peak_exact)}, "
            f"{share:.0%} of {whose} {units.size(limit)}.",
        )


def _memory_growth(summary: Summary) -> Iterator[Advice]:
    table = summary.table
    calls: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row in table.tasks:
        calls[table.names[row], table.process(row).id].append(row)
    found = []
    for rows in calls.values():
        if len(rows) < _FEWEST_CALLS:
            continue
        rows.sort(key=table.starts.__getitem__)
        # The first call fills caches and imports modules.
        looked_at = [*rows[1 : -1 : math.ceil(len(rows) / _MOST_CALLS)], rows[-1]]
        usages = filter(None, map(table.usage, looked_at))
        levels = [usage.start_memory for usage in usages if usage.start_memory and not usage.overlapped]
        if len(levels) < len(looked_at):
            continue
        # The lowest of each quarter, so that neither one step nor a sawtooth passes for growth.
        floors = [min(levels[len(levels) * part // 4 : len(levels) * (part + 1) // 4]) for part in range(4)]
        rise = levels[-1] - levels[0]
        if rise >= _LEAK and all(later - earlier >= rise / 10 for earlier, later in pairwise(floors)):
            found.append((rise, summary.nodes[rows[-1]], len(rows), levels[0], levels[-1]))
    if found:
        rise, node, count, first, last = max(found, key=lambda one: one[0])
        yield Advice(
            "memory_growth",
            f"Memory grows from call to call of {_name(node)}: look for something that is kept.",
            f"Call 2 began at {units.size(first)} and call {count:,} at {units.size(last)}, "
            f"about {units.size(rise / (count - 2))} more each time.",
        )


def _throttled(curves: Curves) -> Iterator[Advice]:
    held = [allocation for allocation in curves.allocations if _is_throttled(allocation, curves.step)]
    if held:
        worst = max(held, key=lambda allocation: allocation.throttled)
        yield Advice(
            "throttled",
            "The CPU quota slowed the job: raise it, or use fewer threads and processes.",
            f"A quota of {worst.cpu_quota:g} CPU{_on(worst, curves)} throttled its control group for "
            f"{units.duration(worst.throttled)}, summed over CPUs, "
            f"in {units.duration(len(worst.cores) * curves.step)}.",
        )


def _allotted(allocation: Allocation) -> float:
    """The cores that were set aside for it. Those of a whole machine are nobody's loss, unless Slurm gave it."""
    most = 0.0
    for process in allocation.processes:
        mask = process.cpu_affinity or process.cpu_count or 0
        if process.cpu_quota:
            most = max(most, min(process.cpu_quota, mask or process.cpu_quota))
        elif process.scheduler == "slurm" or mask < (process.cpu_count or 0):
            most = max(most, mask)
    return most


def _idle_cores(curves: Curves) -> Iterator[Advice]:
    for allocation in sorted(curves.allocations, key=_allotted, reverse=True):
        watched, allotted = len(allocation.cores) * curves.step, _allotted(allocation)
        needed = _cores_to_request(allocation, curves.step)
        if needed is not None and watched >= _LONG_ENOUGH_TO_IDLE and needed <= allotted / 2:
            yield Advice(
                "idle_cores",
                f"Cores sat idle{_on(allocation, curves)}: {needed} of the {allotted:g} would do. "
                "Request fewer, or do more in parallel.",
                f"Over {units.duration(watched)} it used {_use_of_cores(allocation, curves.step)}.",
            )
            return


def _idle_gpu(curves: Curves) -> Iterator[Advice]:
    watched = [d for d in curves.devices if d.held and len(d.utilization) * curves.step >= _LONG_ENOUGH_TO_IDLE]
    idle = [device for device in watched if (device.mean_utilization or 0) < _GPU_IDLE]
    if idle:
        worst = min(idle, key=lambda device: device.mean_utilization or 0)
        yield Advice(
            "idle_gpu",
            f"{worst.name if len(idle) == 1 else f'{len(idle)} of {len(watched)} GPUs'} sat mostly idle: "
            "look for waits on data, small batches or work left on the CPU.",
            f"{worst.name} was busy for {worst.mean_utilization:.0%} of "
            f"{units.duration(len(worst.utilization) * curves.step)}.",
        )
