"""Readings of the whole host, while any process of the run has a `ResourceMonitor` running."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Mapping

import psutil

from instrument._journal import format
from instrument._sampler.log import Log

# Linux counts guest time in user and nice as well, so it is left out.
_CPU_MODES = {
    "cpu_user": ("user", "nice"),
    "cpu_system": ("system", "irq", "softirq"),
    "cpu_idle": ("idle",),
    "cpu_iowait": ("iowait",),
    "cpu_steal": ("steal",),
}
Values = dict[str, float]


class Host:
    def __init__(self) -> None:
        self._cpu: Values = {}
        # Devices that have gone stay in these, so that a total never falls.
        self._disks: dict[str, tuple[int, int]] = {}
        self._links: dict[str, tuple[int, int]] = {}

    def sample(self, log: Log, interval: float, slowed: bool) -> None:
        now, values = time.monotonic_ns(), {"interval": interval}
        for part in (self._read_cpu, _read_memory, _read_swap, self._read_disks, self._read_network):
            # Sandboxes lack parts of /proc. The other parts still count.
            with contextlib.suppress(OSError, NotImplementedError, KeyError, psutil.Error):
                values |= part()
        log.write(format.facts(format.HOST, now, 0, values | {"slowed": True} if slowed else values))

    def _read_cpu(self) -> Values:
        times, before = psutil.cpu_times()._asdict(), self._cpu
        # The kernel's iowait can go back, and a counter that does is read as a restart.
        self._cpu = {
            name: max(round(sum(times.get(mode, 0.0) for mode in modes), 3), before.get(name, 0.0))
            for name, modes in _CPU_MODES.items()
            if modes[0] in times
        }
        values = self._cpu | ({"cpu_count": count} if (count := os.cpu_count()) else {})
        spent = {name: self._cpu[name] - seconds for name, seconds in before.items()}
        if total := sum(spent.values()):
            values["cpu_utilization"] = round((spent["cpu_user"] + spent["cpu_system"]) / total, 4)
        return values

    def _read_disks(self) -> Values:
        disks = psutil.disk_io_counters(perdisk=True, nowrap=False) or {}
        self._disks |= {name: (disk.read_bytes, disk.write_bytes) for name, disk in disks.items() if _is_disk(name)}
        return _totals(self._disks, "disk_read_bytes", "disk_write_bytes")

    def _read_network(self) -> Values:
        links = psutil.net_io_counters(pernic=True, nowrap=False)
        # Bridges, bonds and tunnels repeat the bytes of the hardware under them. A container has no hardware.
        names = [name for name in links if _is_hardware(name)] or [name for name in links if name not in ("lo", "lo0")]
        self._links |= {name: (links[name].bytes_recv, links[name].bytes_sent) for name in names}
        return _totals(self._links, "network_received_bytes", "network_sent_bytes")


def _read_memory() -> Values:
    memory = psutil.virtual_memory()
    used = memory.total - memory.available
    return {"memory_total": memory.total, "memory_used": used, "memory_available": memory.available}


def _read_swap() -> Values:
    swap = psutil.swap_memory()
    return {"swap_total": swap.total, "swap_used": swap.used}


def _totals(devices: Mapping[str, tuple[int, int]], *names: str) -> Values:
    return dict(zip(names, map(sum, zip(*devices.values(), strict=True)), strict=False))


@functools.lru_cache(maxsize=4096)
def _is_disk(name: str) -> bool:
    """Partitions, RAID, LVM and loop devices repeat the bytes of the disks under them."""
    return not os.path.isdir("/sys/block") or os.path.exists(f"/sys/block/{name.replace('/', '!')}/device")


@functools.lru_cache(maxsize=4096)
def _is_hardware(link: str) -> bool:
    return os.path.exists(f"/sys/class/net/{link}/device")
