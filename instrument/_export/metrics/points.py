"""The metrics that we publish, under the semantic conventions. Export and `instrument watch` share them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

PointAttributes = Mapping[str, str | int]


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["gauge", "counter", "updowncounter", "histogram"]
    unit: str
    description: str
    bounds: tuple[float, ...] = ()
    """Of a histogram's buckets."""


@dataclass(frozen=True)
class Point:
    """A value as it was read. `data.Counters` gives it its times and its temporality."""

    metric: Metric
    value: float
    attributes: PointAttributes


@dataclass(frozen=True)
class Series:
    """A metric, narrowed by the attributes that tell it from others of the same device."""

    metric: Metric
    attribute: tuple[str, str] | None = None

    def point(self, value: float, device: PointAttributes) -> Point:
        return Point(self.metric, value, {**device, **dict([self.attribute] if self.attribute else [])})


def gpu_attributes(uuid: str, index: int | str, model: str | None) -> PointAttributes:
    return {"hw.id": uuid, "hw.name": f"gpu{index}", "hw.type": "gpu", **({"hw.model": model} if model else {})}


_SECONDS = (*(step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)), 120, 300, 900, 3600, 14400, 86400)
# From 16 MiB to 1 TiB, each at most a quarter above the last: a bucket's bound will do as a request.
_BYTES = (*(quarters * 2.0**power for power in range(22, 38) for quarters in (4, 5, 6, 7)), 2.0**40)

TASKS_RUNNING = Metric("instrument.task.running", "updowncounter", "{task}", "Tasks that have begun and not ended")
TASKS_KILLED = Metric("instrument.task.killed", "counter", "{task}", "Tasks that were open when their process died")
TASK_DURATION = Metric("instrument.task.duration", "histogram", "s", "Wall time of a task", _SECONDS)
TASK_CPU_TIME = Metric("instrument.task.cpu_time", "histogram", "s", "CPU time of a task", _SECONDS)
TASK_PEAK_MEMORY = Metric("instrument.task.peak_memory", "histogram", "By", "Peak memory of a task", _BYTES)
TIME_SINCE_MOVED = Metric("instrument.run.time_since_moved", "gauge", "s", "Time since anything in the run last moved")

PROCESS_CPU_TIME = Metric("process.cpu.time", "counter", "s", "CPU time of the process and its descendants")
PROCESS_CPU_UTILIZATION = Metric("process.cpu.utilization", "gauge", "1", "Share of the available CPUs' time")
PROCESS_MEMORY_USAGE = Metric("process.memory.usage", "updowncounter", "By", "Memory of the process and descendants")
PROCESS_MEMORY_VIRTUAL = Metric("process.memory.virtual", "updowncounter", "By", "Virtual memory")
PROCESS_DISK_IO = Metric("process.disk.io", "counter", "By", "Bytes read from and written to storage")
PROCESS_THREADS = Metric("process.thread.count", "updowncounter", "{thread}", "Threads")
PROCESS_SWITCHES = Metric("process.context_switches", "counter", "{context_switch}", "Context switches")

HOST_CPU_TIME = Metric("system.cpu.time", "counter", "s", "Time that all CPUs spent in each mode")
HOST_CPU_UTILIZATION = Metric("system.cpu.utilization", "gauge", "1", "Share of all CPUs' time in each mode")
HOST_CPU_COUNT = Metric("system.cpu.logical.count", "updowncounter", "{cpu}", "Logical CPUs")
HOST_MEMORY_USAGE = Metric("system.memory.usage", "updowncounter", "By", "Memory in each state")
HOST_MEMORY_UTILIZATION = Metric("system.memory.utilization", "gauge", "1", "Share of memory in each state")
HOST_MEMORY_LIMIT = Metric("system.memory.limit", "updowncounter", "By", "Size of memory")
HOST_PAGING_USAGE = Metric("system.paging.usage", "updowncounter", "By", "Swap space in each state")
HOST_DISK_IO = Metric("system.disk.io", "counter", "By", "Bytes read from and written to a disk")
HOST_FILESYSTEM_USAGE = Metric("system.filesystem.usage", "updowncounter", "By", "File system space in each state")
HOST_NETWORK_IO = Metric("system.network.io", "counter", "By", "Bytes received and sent")
HOST_UPTIME = Metric("system.uptime", "gauge", "s", "Time since boot")

DISK_READ, DISK_WRITE = (Series(HOST_DISK_IO, ("disk.io.direction", way)) for way in ("read", "write"))
NETWORK_RECEIVED = Series(HOST_NETWORK_IO, ("network.io.direction", "receive"))
NETWORK_SENT = Series(HOST_NETWORK_IO, ("network.io.direction", "transmit"))

_UTILIZATION = Metric("hw.gpu.utilization", "gauge", "1", "Share of the time that the GPU was busy")
_TEMPERATURE = Metric("hw.temperature", "gauge", "Cel", "Temperature")
# The semantic conventions have no name for those that start with `instrument.`.
_CLOCK = Metric("instrument.gpu.clock", "gauge", "Hz", "Clock frequency")

UTILIZATION = Series(_UTILIZATION, ("hw.gpu.task", "general"))
ENCODER_UTILIZATION = Series(_UTILIZATION, ("hw.gpu.task", "encoder"))
DECODER_UTILIZATION = Series(_UTILIZATION, ("hw.gpu.task", "decoder"))
MEMORY_USAGE = Series(Metric("hw.gpu.memory.usage", "updowncounter", "By", "GPU memory in use"))
MEMORY_LIMIT = Series(Metric("hw.gpu.memory.limit", "updowncounter", "By", "Size of the GPU's memory"))
POWER = Series(Metric("hw.power", "gauge", "W", "Power drawn"))
ENERGY = Series(Metric("hw.energy", "counter", "J", "Energy used since the driver was loaded"))
TEMPERATURE = Series(_TEMPERATURE, ("hw.sensor_location", "gpu"))
MEMORY_TEMPERATURE = Series(_TEMPERATURE, ("hw.sensor_location", "memory"))
SM_CLOCK = Series(_CLOCK, ("instrument.gpu.clock.domain", "sm"))
MEMORY_CLOCK = Series(_CLOCK, ("instrument.gpu.clock.domain", "memory"))
