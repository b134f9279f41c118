"""Samples of a process, a host or a GPU, as metrics. `instrument watch` uses the same tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from instrument._export.metrics import points
from instrument._export.metrics.data import Counters, Datum
from instrument._export.metrics.points import Metric, Point, PointAttributes, Series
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
_CPU = {
    f"cpu_{mode}": Series(points.HOST_CPU_TIME, ("cpu.mode", mode))
    for mode in ("user", "nice", "system", "interrupt", "idle", "iowait", "steal")
}
_HOST = {
    **_CPU,
    "cpu_count": Series(points.HOST_CPU_COUNT),
    "memory_total": Series(points.HOST_MEMORY_LIMIT),
    **{
        f"memory_{state}": Series(points.HOST_MEMORY_USAGE, ("system.memory.state", state))
        for state in ("used", "free", "buffers", "cached")
    },
    "swap_used": Series(points.HOST_PAGING_USAGE, ("system.paging.state", "used")),
    "swap_free": Series(points.HOST_PAGING_USAGE, ("system.paging.state", "free")),
    "disk_read_bytes": points.DISK_READ,
    "disk_write_bytes": points.DISK_WRITE,
    "network_received_bytes": points.NETWORK_RECEIVED,
    "network_sent_bytes": points.NETWORK_SENT,
    "uptime": Series(points.HOST_UPTIME),
}
_GPU = {
    "utilization": points.UTILIZATION,
    "memory_used": points.MEMORY_USAGE,
    "memory_total": points.MEMORY_LIMIT,
    "power": points.POWER,
    "energy": points.ENERGY,
    "temperature": points.TEMPERATURE,
    "sm_clock": points.SM_CLOCK,
    "memory_clock": points.MEMORY_CLOCK,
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


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in values.items() if type(value) in (int, float) and abs(value) < 1 << 63}


def _points(table: dict[str, Series], numbers: Mapping[str, float], attributes: PointAttributes) -> dict[str, Point]:
    return {key: series.point(numbers[key], attributes) for key, series in table.items() if key in numbers}


def of_host(values: Mapping[str, Any], before: Mapping[str, float]) -> dict[str, Point]:
    """`before` has the values that the previous call returned, by the same keys."""
    numbers = _numbers(values)
    # The conventions' modes and states do not overlap, so that they add up to the whole.
    for whole, part in (("cpu_user", "cpu_nice"), ("cpu_system", "cpu_interrupt")):
        if whole in numbers and part in numbers:
            numbers[whole] = round(numbers[whole] - numbers[part], 3)
    if "memory_available" in numbers and "memory_free" in numbers:
        numbers["memory_cached"] = numbers["memory_available"]
        for key in filter(numbers.__contains__, ["memory_free", "memory_buffers"]):
            numbers[key] = min(numbers[key], numbers["memory_cached"])
            numbers["memory_cached"] -= numbers[key]
    if "swap_total" in numbers and "swap_used" in numbers:
        numbers["swap_free"] = numbers["swap_total"] - numbers["swap_used"]
    found = _points(_HOST, numbers, {})
    spent = {key: max(0, numbers[key] - before[key]) for key in _CPU if key in numbers and key in before}
    if total := sum(spent.values()):
        for key, seconds in spent.items():
            found[f"{key}_share"] = Point(points.HOST_CPU_UTILIZATION, seconds / total, found[key].attributes)
    return found


def of_gpu(values: Mapping[str, Any]) -> dict[str, Point]:
    numbers = _numbers(values)
    index = f"{numbers.get('index', '')}" + (f"/mig{numbers['mig_index']}" if "mig_index" in numbers else "")
    named = points.gpu_attributes(_text(values.get("uuid")), index, _text(values.get("name") or ""))
    return _points(_GPU, numbers, {**named, **({"hw.parent": _text(values["parent"])} if values.get("parent") else {})})


class SampleQueue:
    """The samples of one subject, thinned to one in each export interval and the latest."""

    def __init__(self, saved: Any = None) -> None:
        self.waiting: list[Sample | Reading] = []
        self._time, self._counters = 0, Counters(0, {})
        if saved:
            totals = {key: (int(time), total + 0) for key, (time, total) in saved["totals"].items()}
            self._time, self._counters = int(saved["time"]), Counters(int(saved["start"]), totals)

    def saved(self) -> dict[str, Any]:
        return {"start": self._counters.start, "time": self._time, "totals": dict(self._counters.last)}

    def add(self, item: Sample | Reading, interval: float) -> bool:
        """Returns False if `item` was dropped, or replaced one that was waiting."""
        latest = self.waiting[-1].time if self.waiting else self._time
        before = self.waiting[-2].time if len(self.waiting) > 1 else self._time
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
            if isinstance(item, Sample):
                found = self._of_process(item, process)
            elif item.kind == "host":
                found = of_host(item.values, {key: total for key, (_, total) in self._counters.last.items()})
            else:
                found = of_gpu(item.values)
            self._time = item.time
            yield from self._counters.stamp(found, item.time)

    def _of_process(self, sample: Sample, process: Process) -> dict[str, Point]:
        counters, found = self._counters, _points(_PROCESS, _numbers(sample._asdict()), {})
        cpus = min(filter(None, (process.cpu_quota, process.cpu_affinity, process.cpu_count)), default=0)
        # Unlike a host's or a GPU's, the counters of a process are known to be zero at its start.
        from_zero = 0 < (process.start_time or 0) < sample.time
        counters.start = counters.start or (from_zero and process.start_time) or sample.time
        for key, point in [(key, point) for key, point in found.items() if point.metric.kind == "counter"]:
            first = (counters.start, 0) if from_zero else (sample.time, point.value)
            since, before = counters.last.setdefault(key, first)
            # The total of a tree dips when a descendant is orphaned, and a backend would take that for a restart.
            found[key] = Point(point.metric, max(point.value, before), point.attributes)
            if point.metric == points.PROCESS_CPU_TIME and cpus > 0 and sample.time - since >= _SHORTEST:
                share = min(1.0, (found[key].value - before) / ((sample.time - since) / 1e9) / cpus)
                found[f"{key}_share"] = Point(points.PROCESS_CPU_UTILIZATION, share, point.attributes)
        return found
