"""GPU metrics from NVML, for every GPU and MIG instance."""

from collections.abc import Iterator

from instrument import gpu
from instrument._export.metrics import points
from instrument._export.metrics.points import Attributes, Point


def read() -> list[Point]:
    found: list[Point] = []
    # Listed each time, since MIG instances come and go.
    for device in gpu.devices():
        found += _points(device, points.gpu_attributes(device.uuid, device.index, device.name))
        for instance in device.instances:
            named = points.gpu_attributes(instance.uuid, f"{device.index}/mig{instance.mig_index}", instance.name)
            found += _points(instance, {**named, "hw.parent": device.uuid})
    return found


def _points(device: gpu.Device, attributes: Attributes) -> Iterator[Point]:
    reading = device.read()
    for series, value in (
        (points.UTILIZATION, reading.utilization),
        (points.MEMORY_USAGE, reading.memory_used),
        (points.MEMORY_LIMIT, device.memory_total),
        (points.POWER, reading.power),
        (points.ENERGY, reading.energy),
        (points.TEMPERATURE, reading.temperature),
        (points.SM_CLOCK, reading.sm_clock),
        (points.MEMORY_CLOCK, reading.memory_clock),
    ):
        if value is not None:
            yield series.point(value, attributes)
