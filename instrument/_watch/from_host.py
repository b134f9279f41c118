"""The host's metrics, and those of its GPUs and MIG instances from NVML, with more detail than a recording has."""

from collections.abc import Iterator

from instrument import gpu
from instrument._export.metrics import points, samples
from instrument._export.metrics.points import Point
from instrument._kernel import host


class HostSource:
    def __init__(self) -> None:
        self._counters = host.HostCounters()
        self._last = samples.of_host(self._counters.read(), {})

    def read(self) -> Iterator[Point]:
        values = self._counters.read() | host.uptime()
        self._last = samples.of_host(values, {key: point.value for key, point in self._last.items()})
        for point in self._last.values():
            if point.metric not in (points.HOST_DISK_IO, points.HOST_NETWORK_IO):  # These go by device, below.
                yield point
            if point.metric == points.HOST_MEMORY_USAGE:
                yield Point(points.HOST_MEMORY_UTILIZATION, point.value / values["memory_total"], point.attributes)
        for name, sizes in self._counters.disks.items():
            if any(sizes):  # A host has dozens of unused loop and RAM disks.
                for series, size in zip((points.DISK_READ, points.DISK_WRITE), sizes, strict=True):
                    yield series.point(size, {"system.device": name})
        for name, sizes in self._counters.links.items():
            if not name.startswith(("veth", "cali", "lxc")):  # Each container would add series of its own.
                for series, size in zip((points.NETWORK_RECEIVED, points.NETWORK_SENT), sizes, strict=True):
                    yield series.point(size, {"network.interface.name": name})
        for device, mountpoint, states in host.filesystems():
            where = {"system.device": device, "system.filesystem.mountpoint": mountpoint}
            for state, used in states.items():
                yield Point(points.HOST_FILESYSTEM_USAGE, used, {**where, "system.filesystem.state": state})


def read_gpus() -> Iterator[Point]:
    # Listed each time, since MIG instances come and go.
    for parent in gpu.devices():
        for device in (parent, *parent.instances):
            values = {name: getattr(device, name) for name in ("uuid", "index", "name", "mig_index", "memory_total")}
            values |= vars(device.read()) | {"parent": None if device is parent else parent.uuid}
            yield from samples.of_gpu(values).values()
