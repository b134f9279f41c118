"""What sources hand to sinks, and the GPU metrics that NVML and DCGM share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

Attributes = Mapping[str, str | int]


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["gauge", "counter", "updowncounter"]
    unit: str
    description: str


@dataclass(frozen=True)
class Point:
    metric: Metric
    value: float
    attributes: Attributes


Source = Callable[[], list[Point]]
Sink = Callable[[list[Point]], None]


@dataclass(frozen=True)
class Series:
    """A metric, narrowed by the attributes that tell it from others of the same device."""

    metric: Metric
    attribute: tuple[str, str] | None = None

    def point(self, value: float, device: Attributes) -> Point:
        return Point(self.metric, value, {**device, **dict([self.attribute] if self.attribute else [])})


def gpu_attributes(uuid: str, index: int | str, model: str | None) -> Attributes:
    return {
        "hw.id": uuid,
        "hw.name": f"gpu{index}",
        "hw.type": "gpu",
        **({"hw.model": model} if model else {}),
    }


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
