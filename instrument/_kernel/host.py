"""The whole host's counters, for `ResourceMonitor` and `instrument watch`. Importing this loads psutil."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import psutil

from instrument._real import os, time

# Nice is also part of `cpu_user`, and interrupts of `cpu_system`. Guest time is already in user and nice.
_CPU_MODES = {
    "cpu_user": ("user", "nice"),
    "cpu_nice": ("nice",),
    "cpu_system": ("system", "irq", "softirq"),
    "cpu_interrupt": ("irq", "softirq"),
    "cpu_idle": ("idle",),
    "cpu_iowait": ("iowait",),
    "cpu_steal": ("steal",),
}
Values = dict[str, float]
Traffic = dict[str, tuple[int, int]]
"""Bytes in and out, by device."""
_T = TypeVar("_T")


def _optional(read: Callable[[], dict[str, _T]]) -> dict[str, _T]:
    """Sandboxes lack parts of /proc. The other parts still count."""
    try:
        return read()
    except (OSError, NotImplementedError, KeyError, psutil.Error):
        return {}


class HostCounters:
    def __init__(self) -> None:
        self._cpu: Values = {}
        self.disks: Traffic = {}
        self.links: Traffic = {}
        # Devices that have gone stay in these two, so that a total never falls.
        self._counted_disks: Traffic = {}
        self._counted_links: Traffic = {}

    def read(self) -> Values:
        """The values of a host's reading. It also refreshes `disks` and `links`."""
        parts = (self._read_cpu, _read_memory, _read_swap, self._read_disks, self._read_network)
        return {key: value for part in parts for key, value in _optional(part).items()}

    def _read_cpu(self) -> Values:
        times, before = psutil.cpu_times()._asdict(), self._cpu
        # The kernel's iowait can go back, and a backend would take that for a restart.
        self._cpu = {
            name: max(round(sum(times.get(mode, 0.0) for mode in modes), 3), before.get(name, 0.0))
            for name, modes in _CPU_MODES.items()
            if modes[0] in times
        }
        values = self._cpu | ({"cpu_count": count} if (count := os.cpu_count()) else {})
        spent = {name: self._cpu[name] - before[name] for name in before.keys() - {"cpu_nice", "cpu_interrupt"}}
        if total := sum(spent.values()):
            values["cpu_utilization"] = round((spent["cpu_user"] + spent["cpu_system"]) / total, 4)
        return values

    def _read_disks(self) -> Values:
        disks = psutil.disk_io_counters(perdisk=True, nowrap=False) or {}
        self.disks = {name: (disk.read_bytes, disk.write_bytes) for name, disk in disks.items()}
        self._counted_disks |= {name: self.disks[name] for name in disks if _is_disk(name)}
        return _totals(self._counted_disks, "disk_read_bytes", "disk_write_bytes")

    def _read_network(self) -> Values:
        links = psutil.net_io_counters(pernic=True, nowrap=False)
        self.links = {name: (link.bytes_recv, link.bytes_sent) for name, link in links.items()}
        # Bridges, bonds and tunnels repeat the bytes of the hardware under them. A container has no hardware.
        names = [name for name in links if _is_hardware(name)] or [name for name in links if name not in ("lo", "lo0")]
        self._counted_links |= {name: self.links[name] for name in names}
        return _totals(self._counted_links, "network_received_bytes", "network_sent_bytes")


def _read_memory() -> Values:
    memory = psutil.virtual_memory()
    values = {"memory_total": memory.total, "memory_used": memory.total - memory.available}
    values |= {"memory_available": memory.available, "memory_free": memory.free}
    return values | ({"memory_buffers": memory.buffers} if hasattr(memory, "buffers") else {})


def _read_swap() -> Values:
    swap = psutil.swap_memory()
    return {"swap_total": swap.total, "swap_used": swap.used}


def uptime() -> Values:
    return _optional(lambda: {"uptime": time.time() - psutil.boot_time()})


def filesystems() -> list[tuple[str, str, Values]]:
    """Device, mount point and bytes by state. Local devices only, as a network mount can hang."""
    found: list[tuple[str, str, Values]] = []
    # A bind mount repeats its device, so only the first mount of each is kept.
    for mount in _optional(lambda: {each.device: each for each in reversed(psutil.disk_partitions())}).values():
        with contextlib.suppress(OSError):
            total, used, free, _ = psutil.disk_usage(mount.mountpoint)
            found.append(
                (mount.device, mount.mountpoint, {"used": used, "free": free, "reserved": total - used - free})
            )
    return found


def _totals(devices: Mapping[str, tuple[int, int]], *names: str) -> Values:
    return dict(zip(names, map(sum, zip(*devices.values(), strict=True)), strict=False))


@functools.lru_cache(maxsize=4096)
def _is_disk(name: str) -> bool:
    """Partitions, RAID, LVM and loop devices repeat the bytes of the disks under them."""
    return not os.path.isdir("/sys/block") or os.path.exists(f"/sys/block/{name.replace('/', '!')}/device")


@functools.lru_cache(maxsize=4096)
def _is_hardware(link: str) -> bool:
    return os.path.exists(f"/sys/class/net/{link}/device")
