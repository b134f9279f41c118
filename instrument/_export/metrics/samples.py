"""Samples of a process, a host or a GPU, as metrics."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from instrument._export.metrics import points
from instrument._export.metrics.data import Datum, is_delta
from instrument._export.metrics.points import Attributes, Metric, Series
from instrument._journal.model import Process, Reading, Sample

# Each field of a sample, or key of a reading, and what it is published as.
_PROCESS = {
    "cpu_user": Series(points.PROCESS_CPU_TIME, ("cpu.mode", "user")),
    "cpu_system": Series(points.PROCESS_CPU_TIME, ("cpu.mode", "system")),
    "memory": Series(points.PROCESS_MEMORY_USAGE),
    "virtual_memory": Series(points.PROCESS_MEMORY_VIRTUAL),
    "disk_read_bytes": Series(points.PROCESS_DISK_IO, ("disk.io.direction", "read")),
    "disk_write_bytes": Series(points.PROCESS_DISK_IO, ("disk.io.direction", "write")),
    "threads": Series(points.PROCESS_THREADS),
    "voluntary_switches": Series(points.PROCESS_SWITCHES, ("process.context_switch.type", "voluntary")),
    "involuntary_switches": Series(points.PROCESS_SWITCHES, ("process.context_switch.type", "involuntary")),
}
_HOST = {
    **{
        f"cpu_{m}": Series(points.HOST_CPU_TIME, ("cpu.mode", m)) for m in ("user", "system", "idle", "iowait", "steal")
    },
    "cpu_count": Series(points.HOST_CPU_COUNT),
    "memory_total": Series(points.HOST_MEMORY_LIMIT),
    "memory_used": Series(points.HOST_MEMORY_USAGE, ("system.memory.state", "used")),
    "memory_available": Series(points.HOST_MEMORY_USAGE, ("system.memory.state", "free")),
    "swap_used": Series(points.HOST_PAGING_USAGE, ("system.paging.state", "used")),
    "swap_free": Series(points.HOST_PAGING_USAGE, ("system.paging.state", "free")),
    "disk_read_bytes": Series(points.HOST_DISK_IO, ("disk.io.direction", "read")),
    "disk_write_bytes": Series(points.HOST_DISK_IO, ("disk.io.direction", "write")),
    "network_received_bytes": Series(points.HOST_NETWORK_IO, ("network.io.direction", "receive")),
    "network_sent_bytes": Series(points.HOST_NETWORK_IO, ("network.io.direction", "transmit")),
}
_GPU = {
    "utilization": points.UTILIZATION,
    "memory_used": points.MEMORY_USAGE,
    "memory_total": points.MEMORY_LIMIT,
    "power": points.POWER,
    "energy": points.ENERGY,
    "temperature": points.TEMPERATURE,
}
_UTILIZATION = {
    points.PROCESS_CPU_TIME: points.PROCESS_CPU_UTILIZATION,
    points.HOST_CPU_TIME: points.HOST_CPU_UTILIZATION,
}
# Utilization over less time than this would mostly show the ticks of the kernel's clock.
_SHORTEST = 50_000_000


def subject(item: Sample | Reading) -> str:
    """What was sampled, among the things of one journal."""
    if isinstance(item, Sample):
        return "process"
    return "host" if item.kind == "host" else _text(item.values.get("uuid"))


def _text(value: object) -> str:
    return str(value)[:200].encode(errors="replace").decode()


def _describe(item: Sample | Reading, process: Process) -> tuple[dict[str, Series], dict[str, Any], Attributes, Any]:
    """The table for `item`, its numbers, its attributes, and the CPUs that it may use."""
    if isinstance(item, Sample):
        cpus = min(filter(None, (process.cpu_quota, process.cpu_affinity, process.cpu_count)), default=None)
        return _PROCESS, item._asdict(), {}, cpus
    given = item.values
    numbers = {key: value for key, value in given.items() if type(value) in (int, float) and abs(value) < 1 << 63}
    if item.kind == "host":
        if "swap_total" in numbers and "swap_used" in numbers:
            numbers["swap_free"] = numbers["swap_total"] - numbers["swap_used"]
        return _HOST, numbers, {}, numbers.get("cpu_count")
    index = f"{numbers.get('index', '')}" + (f"/mig{numbers['mig_index']}" if "mig_index" in numbers else "")
    attributes = points.gpu_attributes(subject(item), index, _text(given["name"]) if "name" in given else None)
    return _GPU, numbers, {**attributes, **({"hw.parent": _text(given["parent"])} if "parent" in given else {})}, None


class Curve:
    """The samples of one subject, thinned to one in each export interval and the latest."""

    def __init__(self, saved: Any = None) -> None:
        self.waiting: list[Sample | Reading] = []
        self._start = self._time = 0
        self._totals: dict[str, tuple[int, float]] = {}
        """Each counter as it was last taken, and when."""
        if saved:
            self._start, self._time = int(saved["start"]), int(saved["time"])
            self._totals = {key: (int(time), total + 0) for key, (time, total) in saved["totals"].items()}

    def saved(self) -> dict[str, Any]:
        return {"start": self._start, "time": self._time, "totals": dict(self._totals)}

    def add(self, item: Sample | Reading, interval: float) -> bool:
        """Whether one more is waiting."""
        before, latest = [self._time, self._time, *(each.time for each in self.waiting[-2:])][-2:]
        if not latest < item.time < 1 << 63:
            return False
        if self.waiting and latest - before < interval * 1e9:
            self.waiting[-1] = item
            return False
        self.waiting.append(item)
        return True

    def take(self, process: Process) -> Iterator[tuple[Metric, Datum]]:
        waiting, self.waiting = self.waiting, []
        for item in waiting:
            table, numbers, attributes, cpus = _describe(item, process)
            # A process counts from zero. When a host's or a GPU's counters did is unknown.
            from_zero = isinstance(item, Sample) and 0 < (process.start_time or 0) < item.time
            self._start = self._start or (from_zero and process.start_time) or item.time
            self._time = item.time
            for key, series in table.items():
                if (value := numbers.get(key)) is None:
                    continue
                metric, named = series.metric, series.point(value, attributes).attributes
                if metric.kind != "counter":
                    yield metric, Datum(named, self._start, item.time, value)
                    continue
                since, before = self._totals.get(key, (self._start, 0) if from_zero else (item.time, value))
                # The total of a tree dips when a descendant is orphaned, and a backend would take that for a restart.
                value, elapsed = max(value, before), item.time - since
                self._totals[key] = item.time, value
                if not is_delta(metric):
                    yield metric, Datum(named, self._start, item.time, value)
                elif elapsed:
                    yield metric, Datum(named, since, item.time, value - before)
                if metric in _UTILIZATION and cpus and cpus > 0 and elapsed >= _SHORTEST:
                    share = min(1.0, (value - before) / (elapsed / 1e9) / cpus)
                    yield _UTILIZATION[metric], Datum(named, self._start, item.time, share)
