"""A run's samples as curves over one grid of time, in memory that does not grow with the run's length."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from instrument._analysis.charged import Charged, Parts
from instrument._analysis.groups import host_names
from instrument._analysis.live import cores_between
from instrument._analysis.summary import Summary
from instrument._journal.model import Process, Reading, Sample, facts_of
from instrument._journal.usage import Usage
from instrument._recording.processes import ProcessTree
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
    waits: Curve = field(default_factory=dict)
    """How many of its threads were waiting for a CPU."""
    granted: Curve = field(default_factory=dict)
    """How many of the same threads were running. Unlike `cores`, it misses all that `waits` misses."""
    thread_demand: Curve = field(default_factory=dict)
    """How many cores its threads would have kept busy, had each had one. Threads that only spin count too."""
    process_demand: Curve = field(default_factory=dict)
    """The same, but a process counts for no more than one core, or than it got."""
    speed_readings: Curve = field(default_factory=dict)
    speed_sums: Curve = field(default_factory=dict)
    """Divided by `speed_readings`, the speed of its cores."""
    speed_unit: int | None = None
    reserved: Curve = field(default_factory=dict)
    """The memory that it has asked for: see `Sample.reserved_memory`."""
    charged: Charged = field(default_factory=Charged)
    parts: Parts | None = None
    """The peak of what a scheduler charges. `memory` and `peak` are resident memory."""
    levels: list[tuple[float, float]] = field(default_factory=list)
    """Seconds since the epoch and bytes of the charge or, where that was not recorded, of `memory`."""
    lacks_a_parent: bool = False
    """Only the workers of a program recorded, so their own figures do not add up to the job's."""

    @property
    def charge(self) -> int | None:
        return self.parts.total if self.parts else self.peak

    @property
    def held(self) -> int:
        """The peak of the job's own part of the charge, or 0."""
        return self.parts.total - self.parts.own - self.parts.page_tables if self.parts else 0

    @property
    def memory_limit(self) -> int | None:
        return _shared_limit(self.processes[0])

    @property
    def cpu_quota(self) -> float | None:
        return max((process.cpu_quota or 0 for process in self.processes), default=0) or None

    @property
    def mean_cores(self) -> float | None:
        return sum(self.cores.values()) / len(self.cores) if self.cores else None


@dataclass(eq=False)
class GpuCurves:
    name: str
    held: bool = False
    """The run is known to use it. A `ResourceMonitor` also reads the GPUs of others."""
    memory_total: float | None = None
    memory: Curve = field(default_factory=dict)
    utilization: Curve = field(default_factory=dict)
    own_utilization: Curve = field(default_factory=dict)
    """The same, but 0 while another job may have been on it."""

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
    cpu_times: dict[str, float] = field(default_factory=dict)
    """By a process's id, the CPU of it and its descendants at their last sample."""
    start: float = 0.0
    """When bin 0 begins, in seconds since the epoch."""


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


class _RateOfTotal(_Gauge):
    """Of a running total that only some samples have."""

    _latest: tuple[int, float] | None = None

    def add_total(self, at: float, time: int, total: float | None) -> None:
        if total is None:
            return
        since, before = self._latest or (time, total)
        self.add(at, None, max(0.0, total - before) * 1e9 / (time - since) if time > since else None)
        self._latest = time, total


class _ProcessGauges:
    """All that is followed of one process with its descendants."""

    def __init__(self, bins: int) -> None:
        self.usage = _Gauge(bins)
        """Its levels are memory, and its rates cores."""
        self.reserved = _Gauge(bins)
        self.waits, self.granted, self.thread_demand, self.process_demand = (_RateOfTotal(bins) for _ in range(4))
        self.speed_readings, self.speed_sums = _RateOfTotal(bins), _RateOfTotal(bins)
        self.speed_unit: int | None = None

    def add(self, at: float, before: Sample | None, sample: Sample) -> None:
        # Only a process that has just died has no memory.
        self.usage.add(at, sample.memory or None, cores_between(before, sample) if before else None)
        if sample.reserved_memory:
            self.reserved.add(at, sample.reserved_memory, None)
        self.waits.add_total(at, sample.time, sample.cpu_wait)
        self.granted.add_total(at, sample.time, sample.cpu_granted)
        self.thread_demand.add_total(at, sample.time, sample.thread_demand)
        self.process_demand.add_total(at, sample.time, sample.process_demand)
        self.speed_readings.add_total(at, sample.time, sample.speed_readings)
        self.speed_sums.add_total(at, sample.time, sample.speed_sum)
        self.speed_unit = sample.speed_unit or self.speed_unit


def trace(summary: Summary, run: Run) -> Curves:
    zero = summary.start_time or 0
    bins = max(_FEWEST_BINS, min(_MOST_BINS, _MOST_CELLS // max(1, len(summary.processes))))
    step = max(summary.duration, 1e-6) / bins
    gauges = {process.id: _ProcessGauges(bins) for process in summary.processes}
    allocations = _allocations(summary)
    charges = {process.id: allocation.charged for allocation in allocations for process in allocation.processes}
    hosts = {process.host for process in summary.processes}
    previous: dict[str, Sample] = {}
    throttled: dict[str, tuple[float, float]] = {}
    devices: dict[str, tuple[GpuCurves, _Gauge]] = {}
    own_work: dict[GpuCurves, _Gauge] = defaultdict(lambda: _Gauge(bins))
    monitored = False
    for item in run.samples():
        if isinstance(item, Sample):
            if item.process_id not in gauges:
                # A retired worker has no curve, but its samples may be the only ones to have seen the job's peak.
                if summary.retired_processes and len(allocations) == 1:
                    allocations[0].charged.add(item._replace(process_id=""))
                continue
            before, previous[item.process_id] = previous.get(item.process_id), item
            gauges[item.process_id].add((item.time - zero) / 1e9 / step, before, item)
            charges[item.process_id].add(item)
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
            gauge.add(at, number_in(item, "memory_used"), number_in(item, "utilization"))
            own_work[device].add(at, None, number_in(item, "utilization") if _is_the_runs_alone(item) else 0.0)
    for device, gauge in devices.values():
        device.memory, device.utilization, device.held = gauge.levels, gauge.rates, device.held or not monitored
        device.own_utilization = own_work[device].rates
    ends = {name: (end - zero) / 1e9 / step for name, end in summary.ends.items()}
    for allocation in allocations:
        _fill_curves(allocation, summary.tree, gauges, ends)
        resident = [(zero / 1e9 + index * step, level) for index, level in sorted(allocation.memory.items())]
        allocation.levels = allocation.charged.levels or resident
        _fill_peak(allocation, summary)
        spans = (throttled.get(process.id, (0.0, 0.0)) for process in allocation.processes)
        allocation.throttled = max(high - low for low, high in spans)
    allocations.sort(key=lambda allocation: -(allocation.peak or 0))
    cpu_times = {name: (last.cpu_user or 0) + (last.cpu_system or 0) for name, last in previous.items()}
    gpus = sorted((gpu for gpu, _ in devices.values()), key=lambda gpu: gpu.name)
    return Curves(step, allocations, gpus, cpu_times, zero / 1e9)


def number_in(reading: Reading, key: str) -> float | None:
    value = reading.values.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1e30 else None


def pids_on(reading: Reading) -> list[int]:
    """The run's processes that held a context on the GPU."""
    pids = reading.values.get("pids")
    return [pid for pid in pids if isinstance(pid, int)] if isinstance(pids, list) else []


def gpu_name(reading: Reading, *, with_host: bool) -> str:
    numbers = (number_in(reading, key) for key in ("index", "mig_index"))
    name = "GPU " + ":".join(f"{number:.0f}" for number in numbers if number is not None)
    return name + f" on {reading.host}" * with_host


def _device(reading: Reading, with_host: bool) -> GpuCurves:
    return GpuCurves(gpu_name(reading, with_host=with_host), memory_total=number_in(reading, "memory_total"))


def _is_the_runs_alone(reading: Reading) -> bool:
    """Whether the GPU's list of processes shows that its work was the run's."""
    listed = number_in(reading, "process_count")
    return listed is not None and 0 < listed <= len(pids_on(reading))


def _shared_limit(process: Process) -> int | None:
    """Dask's limit is for one worker alone."""
    facts = facts_of(process)
    return facts.cgroup_memory_limit if facts.worker_memory_limit else process.memory_limit


def _allocations(summary: Summary) -> list[Allocation]:
    hosts = host_names(summary.processes)
    found: dict[object, Allocation] = {}
    for process in summary.processes:
        # Slurm gives each rank a group of its own, below the job's, which holds the limit.
        apart = (limit := _shared_limit(process)) and process.scheduler != "slurm"
        key = hosts[process.id], limit, facts_of(process).memory_cgroup if apart else None
        found.setdefault(key, Allocation(hosts[process.id], [])).processes.append(process)
    for allocation in found.values():
        allocation.lacks_a_parent = any(map(summary.tree.lacks_its_program, allocation.processes))
    return list(found.values())


def _add_up(parts: list[tuple[_Gauge, Curve]]) -> Curve:
    """In a long run one bin holds processes that followed each other. Only those alive together add up."""
    changes: dict[int, list[tuple[float, bool, float]]] = defaultdict(list)
    for gauge, curve in parts:
        for index, value in curve.items():
            changes[index] += (gauge.first, False, value), (gauge.last, True, -value)
    return {index: max(accumulate(change for *_, change in sorted(found))) for index, found in changes.items()}


def _fill_curves(
    allocation: Allocation, tree: ProcessTree, gauges: dict[str, _ProcessGauges], ends: dict[str, float]
) -> None:
    """`ends` has the bin of each process's last span."""
    members = set(allocation.processes)
    # While an ancestor lives, only its samples count shared pages once. So a process counts only after this bin.
    alone_after: dict[str, float] = {}
    for process in allocation.processes:
        above = (each.id for each in tree.recorded_above(process) if each in members and gauges[each.id].usage.levels)
        alone_after[process.id] = max((max(gauges[name].usage.last, ends.get(name, 0)) for name in above), default=-1)

    def total(curve_of: Callable[[_ProcessGauges], Curve]) -> Curve:
        parts = []
        for name, after in alone_after.items():
            curve = {index: value for index, value in curve_of(gauges[name]).items() if index > after}
            parts.append((gauges[name].usage, curve))
        return _add_up(parts)

    allocation.memory = total(lambda each: each.usage.levels)
    allocation.cores = total(lambda each: each.usage.rates)
    allocation.reserved = total(lambda each: each.reserved.levels)
    allocation.waits = total(lambda each: each.waits.rates)
    allocation.granted = total(lambda each: each.granted.rates)
    allocation.thread_demand = total(lambda each: each.thread_demand.rates)
    allocation.process_demand = total(lambda each: each.process_demand.rates)
    allocation.speed_readings = total(lambda each: each.speed_readings.rates)
    allocation.speed_sums = total(lambda each: each.speed_sums.rates)
    allocation.speed_unit = next(filter(None, (gauges[name].speed_unit for name in alone_after)), None)


def _fill_peak(allocation: Allocation, summary: Summary) -> None:
    own_peaks = {
        process.id: max(summary.peaks.get(process.id) or 0, summary.tree.own_peak(process) or 0)
        for process in allocation.processes
    }
    allocation.parts = allocation.charged.peak(own_peaks)
    resident = max(int(max(allocation.memory.values(), default=0)), *own_peaks.values())
    # Only a task around the whole run can vouch for its peak. A sample may differ from it by a few pages.
    whole = _usage_of_the_whole_run(summary)
    if whole and whole.peak_memory and 0.99 * resident <= whole.peak_memory <= resident:
        allocation.peak, allocation.peak_exact = whole.peak_memory, whole.peak_exact
    elif allocation.lacks_a_parent and allocation.held:
        allocation.peak = allocation.held
    else:
        allocation.peak = resident or None


def _usage_of_the_whole_run(summary: Summary) -> Usage | None:
    outermost = list(summary.root.children.values())
    return outermost[0].usage if len(outermost) == 1 and outermost[0].count == 1 else None
