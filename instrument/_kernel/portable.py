"""The same readings through psutil, for systems without `/proc`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from instrument._kernel.process import Stat


def stat(pid: int, make: type[Stat]) -> Stat | None:
    try:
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
    except (psutil.Error, OSError):
        return None


def switches(pid: int) -> tuple[int | None, int | None]:
    try:
        return psutil.Process(pid).num_ctx_switches()
    except (psutil.Error, OSError):
        return None, None


def children(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except (psutil.Error, OSError):
        return []


def arguments(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except (psutil.Error, OSError):
        return []


def total_memory() -> int:
    return psutil.virtual_memory().total
