"""The host's `system.*` metrics, from psutil."""

import logging
import time
from collections.abc import Iterator

import psutil

from instrument._export.metrics import points
from instrument._export.metrics.points import Point

_log = logging.getLogger(__name__)

# psutil's names, and the conventions'. Guest time is left out: Linux counts it in user and nice as well.
_CPU_MODES = {name: name for name in ("user", "system", "nice", "idle", "iowait", "steal", "interrupt")} | {
    "irq": "interrupt",
    "softirq": "interrupt",
    "dpc": "interrupt",
}


class Host:
    def __init__(self) -> None:
        self._last_cpu: dict[str, float] = {}
        self.read()

    def read(self) -> list[Point]:
        found: list[Point] = []
        for part in (self._cpu, _memory, _swap, _disks, _filesystems, _network, _uptime):
            try:
                found += part()
            except (OSError, NotImplementedError, psutil.Error) as error:
                # Sandboxes lack parts of /proc. The other parts still count.
                _log.debug("no%s readings: %s", part.__name__.replace("_", " "), error)
        return found

    def _cpu(self) -> Iterator[Point]:
        seconds: dict[str, float] = {}
        for name, value in psutil.cpu_times()._asdict().items():
            if mode := _CPU_MODES.get(name):
                seconds[mode] = seconds.get(mode, 0.0) + value
        # The kernel's iowait can go back, and a counter that does is read as a restart.
        seconds = {mode: max(value, self._last_cpu.get(mode, 0.0)) for mode, value in seconds.items()}
        spent = {mode: seconds[mode] - value for mode, value in self._last_cpu.items()}
        self._last_cpu = seconds
        for mode, value in seconds.items():
            yield Point(points.HOST_CPU_TIME, value, {"cpu.mode": mode})
        if total := sum(spent.values()):
            for mode, value in spent.items():
                yield Point(points.HOST_CPU_UTILIZATION, value / total, {"cpu.mode": mode})
        if count := psutil.cpu_count():
            yield Point(points.HOST_CPU_COUNT, count, {})


def _memory() -> Iterator[Point]:
    memory = psutil.virtual_memory()
    states = {state: getattr(memory, state) for state in ("free", "cached", "buffers") if hasattr(memory, state)}
    # The states must add up to the total, which psutil's own `used` does not promise.
    rest = memory.total - sum(states.values())
    states["used"] = rest if "cached" in states and rest >= 0 else memory.used
    yield Point(points.HOST_MEMORY_LIMIT, memory.total, {})
    for state, size in states.items():
        yield Point(points.HOST_MEMORY_USAGE, size, {"system.memory.state": state})
        yield Point(points.HOST_MEMORY_UTILIZATION, size / memory.total, {"system.memory.state": state})


def _swap() -> Iterator[Point]:
    swap = psutil.swap_memory()
    for state, size in (("used", swap.used), ("free", swap.free)):
        yield Point(points.HOST_PAGING_USAGE, size, {"system.paging.state": state})


def _disks() -> Iterator[Point]:
    for device, counters in (psutil.disk_io_counters(perdisk=True) or {}).items():
        if counters.read_bytes or counters.write_bytes:  # A host has dozens of unused loop and RAM disks.
            for direction, size in (("read", counters.read_bytes), ("write", counters.write_bytes)):
                yield Point(points.HOST_DISK_IO, size, {"system.device": device, "disk.io.direction": direction})


def _filesystems() -> Iterator[Point]:
    # Local devices only, as a network mount can hang; and each once, as bind mounts repeat it.
    for mount in {each.device: each for each in reversed(psutil.disk_partitions())}.values():
        try:
            usage = psutil.disk_usage(mount.mountpoint)
        except OSError as error:
            _log.debug("no readings of %s: %s", mount.mountpoint, error)
            continue
        states = {"used": usage.used, "free": usage.free, "reserved": usage.total - usage.used - usage.free}
        where = {"system.device": mount.device, "system.filesystem.mountpoint": mount.mountpoint}
        for state, size in states.items():
            yield Point(points.HOST_FILESYSTEM_USAGE, size, {**where, "system.filesystem.state": state})


def _network() -> Iterator[Point]:
    for name, counters in psutil.net_io_counters(pernic=True).items():
        # Each container brings a new one of these, and the SDK remembers every series for ever.
        if not name.startswith(("veth", "cali", "lxc")):
            for direction, size in (("receive", counters.bytes_recv), ("transmit", counters.bytes_sent)):
                yield Point(
                    points.HOST_NETWORK_IO, size, {"network.interface.name": name, "network.io.direction": direction}
                )


def _uptime() -> Iterator[Point]:
    yield Point(points.HOST_UPTIME, time.time() - psutil.boot_time(), {})
