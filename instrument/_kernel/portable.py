"""The same readings through psutil, for systems without `/proc`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from instrument._kernel.process import Stat

_refused = contextlib.suppress(psutil.Error, OSError)


def stat(pid: int, make: type[Stat]) -> Stat | None:
    with _refused:
        process = psutil.Process(pid)
        with process.oneshot():
            times, memory = process.cpu_times(), process.memory_info()
            return make(
                pid=pid,
                start=round(process.create_time() * 100),
                parent=process.ppid(),
                status=process.status(),
                user=times.user,
                system=times.system,
                reaped_user=times.children_user,
                reaped_system=times.children_system,
                threads=process.num_threads(),
                resident=memory.rss,
                virtual=memory.vms,
                faults=0,
                nice=int(process.nice()),
            )
    return None


def switches(pid: int) -> tuple[int | None, int | None]:
    with _refused:
        return psutil.Process(pid).num_ctx_switches()
    return None, None


def children(pid: int) -> list[int]:
    with _refused:
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def arguments(pid: int) -> list[str]:
    with _refused:
        return psutil.Process(pid).cmdline()
    return []


def own_environment() -> dict[str, str]:
    with _refused:
        return psutil.Process().environ()
    return {}


def mounts() -> list[tuple[str, str]]:
    """Each mount point and its type of file system."""
    with _refused:
        return [(each.mountpoint, each.fstype) for each in psutil.disk_partitions(all=True)]
    return []


def total_memory() -> int:
    return psutil.virtual_memory().total
