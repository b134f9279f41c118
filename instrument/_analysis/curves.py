"""A run's samples as curves over one grid of time, in memory that does not grow with the run's length."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from instrument._analysis.groups import host_names
from instrument._analysis.live import cores_between
from instrument._analysis.summary import Summary
from instrument._journal.model import Process, Reading, Sample, facts_of
from instrument._recording.run import Run

_MOST_BINS, _FEWEST_BINS, _MOST_CELLS = 1000, 20, 100_000

Curve = dict[int, float]
"""A value for each bin in which it is known."""


@dataclass
class Allocation:
    """The processes of one host that share a memory limit, with their descendants, each counted once."""

    host: str
    processes: list[Process]
    memory: Curve = field(default_factory=dict)
    cores: Curve = field(default_factory=dict)
    peak: int | None = None
    """Also from the kernel's peak marks, so it can be above the curve."""
    peak_exact: bool = False
    throttled: float = 0.0
    """Seconds for which a CPU quota held it back."""

    @property
    def memory_limit(self) -> int | None:
        return self.processes[0].memory_limit

    @property
    def cpu_quota(self) -> float | None:
        return max((process.cpu_quota or 0 for process in self.processes), default=0) or None

    @property
    def mean_cores(self) -> float | None:
        return sum(self.cores.values()) / len(self.cores) if self.cores else None


@dataclass
class GpuCurves:
    name: str
    held: bool = False
    """The run is known to use it. A `ResourceMonitor` also reads the GPUs of others."""
    memory_total: float | None = None
    memory: Curve = field(default_factory=dict)
    utilization: Curve = field(default_factory=dict)

    @property
    def mean_utilization(self) -> float | None:
        return sum(self.utilization.values()) / len(self.utilization) if self.utilization else None


@dataclass(frozen=True)
class Curves:
    step: float
    """The width of a bin in seconds. Bin 0 begins with the run's first span."""
    allocations: list[Allocation]
    """The one with the highest peak first."""
    devices: list[GpuCurves]


class _Gauge:
    """The highest level and the mean rate in each bin, of one process or device."""

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self.first, self.last = math.inf, -math.inf
        self.levels: Curve = {}
        self._rates: dict[int, list[float]] = {}
        self._before: tuple[float, float | None] | None = None

    def add(self, at: float, level: float | None, rate: float | None) -> None:
        """`at` is in bins, and `rate` held since the call before."""
        before, self._before = self._before, (at, level)
        self.first, self.last = min(self.first, at), max(self.last, at)
        if level is not None and 0 <= at < self._bins:
            self.levels[int(at)] = max(level, self.levels.get(int(at), 0))
        if before is None or before[0] >= at:
            return
        since, old = before
        for index in range(max(0, int(since)), min(self._bins, math.ceil(at))):
            if rate is not None:
                weight, cell = min(at, index + 1) - max(since, index), self._rates.setdefault(index, [0.0, 0.0])
                cell[0] += rate * weight
                cell[1] += weight
            if level is not None and old is not None and int(since) < index < int(at):
                self.levels.setdefault(index, old + (level - old) * (index + 0.5 - since) / (at - since))

    @property
    def rates(self) -> Curve:
        return {index: total / weight for index, (total, weight) in self._rates.items() if weight > 0}


def trace(summary: Summary, run: Run) -> Curves:
    zero = summary.start_time or 0
    bins = max(_FEWEST_BINS, min(_MOST_BINS, _MOST_CELLS // max(1, len(summary.processes))))
    step = max(summary.duration, 1e-6) / bins
    gauges = {process.id: _Gauge(bins) for process in summary.processes}
    hosts = {process.host for process in summary.processes}
    previous: dict[str, Sample] = {}
    throttled: dict[str, tuple[float, float]] = {}
    devices: dict[str, tuple[GpuCurves, _Gauge]] = {}
    monitored = False
    for item in run.samples():
        if isinstance(item, Sample):
            if (gauge := gauges.get(item.process_id)) is None:
                continue
            before, previous[item.process_id] = previous.get(item.process_id), item
            at = (item.time - zero) / 1e9 / step
            gauge.add(at, item.memory, cores_between(before, item) if before else None)
            if (total := item.throttled_time) is not None:
                low, high = throttled.get(item.process_id, (total, total))
                throttled[item.process_id] = min(low, total), max(high, total)
        elif item.kind == "host":
            monitored = True
        else:
            key = str(item.values.get("uuid"))
            device, gauge = devices.get(key) or devices.setdefault(key, (_device(item, len(hosts) > 1), _Gauge(bins)))
            device.held = device.held or bool(item.values.get("process_memory"))
            at = (item.time - zero) / 1e9 / step
            gauge.add(at, _number(item, "memory_used"), _number(item, "utilization"))
    for device, gauge in devices.values():
        device.memory, device.utilization, device.held = gauge.levels, gauge.rates, device.held or not monitored
    allocations = _allocations(summary)
    ends: dict[Process, float] = {}
    for process, rows in summary.table.stretches:
        last = (max(summary.table.ends[rows.start : rows.stop]) - zero) / 1e9 / step
        ends[process] = max(last, ends.get(process, 0))
    for allocation in allocations:
        _fill_curves(allocation, gauges, ends)
        _fill_peak(allocation, summary)
        spans = (throttled.get(process.id, (0.0, 0.0)) for process in allocation.processes)
        allocation.throttled = max(high - low for low, high in spans)
    allocations.sort(key=lambda allocation: -(allocation.peak or 0))
    return Curves(step, allocations, sorted((device for device, _ in devices.values()), key=lambda d: d.name))


def _number(reading: Reading, key: str) -> float | None:
    value = reading.values.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1e30 else None


def _device(reading: Reading, with_host: bool) -> GpuCurves:
    numbers = (_number(reading, key) for key in ("index", "mig_index"))
    name = "GPU " + ":".join(f"{number:.0f}" for number in numbers if number is not None)
    return GpuCurves(name + f" on {reading.host}" * with_host, memory_total=_number(reading, "memory_total"))


def _allocations(summary: Summary) -> list[Allocation]:
    hosts = host_names(summary.processes)
    found: dict[object, Allocation] = {}
    for process in summary.processes:
        # Slurm gives each rank a group of its own, below the job's, which holds the limit.
        apart = process.memory_limit and process.scheduler != "slurm"
        key = hosts[process.id], process.memory_limit, facts_of(process).memory_cgroup if apart else None
        found.setdefault(key, Allocation(hosts[process.id], [])).processes.append(process)
    return list(found.values())


def _ancestors(process: Process, by_pid: dict[int | None, list[Process]]) -> list[Process]:
    """Those that record. Their samples include this process."""
    pids = [pid for pid in facts_of(process).ancestors or () if isinstance(pid, int)]
    pids += filter(None, [process.parent_pid])
    found: list[Process] = []
    seen = {process.pid}
    for pid in pids:  # It grows as we go.
        if pid not in seen:
            seen.add(pid)
            found += by_pid.get(pid, ())
            pids += (above.parent_pid for above in by_pid.get(pid, ()) if above.parent_pid)
    return found


def _add_up(parts: list[tuple[_Gauge, Curve]]) -> Curve:
    """In a long run one bin holds processes that followed each other. Only those alive together add up."""
    changes: dict[int, list[tuple[float, bool, float]]] = defaultdict(list)
    for gauge, curve in parts:
        for index, value in curve.items():
            changes[index] += (gauge.first, False, value), (gauge.last, True, -value)
    return {index: max(accumulate(change for *_, change in sorted(found))) for index, found in changes.items()}


def _fill_curves(allocation: Allocation, gauges: dict[str, _Gauge], ends: dict[Process, float]) -> None:
    """`ends` has the bin of each process's last span."""
    by_pid: dict[int | None, list[Process]] = defaultdict(list)
    for process in allocation.processes:
        by_pid[process.pid].append(process)
    memory, cores = [], []
    for process in allocation.processes:
        gauge = gauges[process.id]
        # While an ancestor lives, only its samples count shared pages once.
        sampled = (above for above in _ancestors(process, by_pid) if gauges[above.id].levels)
        alone = max((max(gauges[above.id].last, ends.get(above, 0)) for above in sampled), default=-1)
        memory.append((gauge, {index: value for index, value in gauge.levels.items() if index > alone}))
        cores.append((gauge, {index: value for index, value in gauge.rates.items() if index > alone}))
    allocation.memory, allocation.cores = _add_up(memory), _add_up(cores)


def _fill_peak(allocation: Allocation, summary: Summary) -> None:
    table, own = summary.table, set(allocation.processes)
    peaks = [int(max(allocation.memory.values(), default=0))]
    peaks += [process.peak_memory or 0 for process in own if not facts_of(process).wrapper]
    for process, rows in table.stretches:
        if process in own:
            usages = filter(None, map(table.usage, filter(table.tasks.__contains__, rows)))
            peaks.append(max((usage.peak_memory or 0 for usage in usages), default=0))
    allocation.peak = max(peaks) or None
    # Only a task around the whole run can vouch for its peak. A sample may differ from it by a few pages.
    outermost = [node.usage if node.count == 1 else None for node in summary.root.children.values()]
    usage = outermost[0] if len(outermost) == 1 else None
    if usage and usage.peak_memory and 0.99 * max(peaks) <= usage.peak_memory <= max(peaks):
        allocation.peak, allocation.peak_exact = usage.peak_memory, usage.peak_exact
