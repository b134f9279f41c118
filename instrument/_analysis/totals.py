"""The usage of several calls of one task."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from instrument._journal.usage import FIELDS, Usage

_SUMMED = frozenset(name for name in FIELDS if name.endswith(("_time", "_bytes")) or name.startswith("cpu_")) | {
    "gpu_energy"
}


def combine(usages: Iterable[Usage]) -> Usage:
    """Times, bytes and energy are summed, peaks are the maximum, and GPU utilization is the mean over time.

    A sum with an unknown part is unknown: a smaller number would pass for the truth. Energy is the exception,
    since a call without it used no GPU.
    """
    found: dict[str, Any] = {}
    unknown: set[str] = set()
    busy = watched = 0.0
    sharing = 0
    for usage in usages:
        for name, value in vars(usage).items():
            if value is None:
                unknown.add(name)
            elif name not in found:
                found[name] = value
            elif name in _SUMMED:
                found[name] += value
            else:
                found[name] = min(found[name], value) if name == "peak_exact" else max(found[name], value)
        sharing += bool(usage.overlapped and usage.gpu_energy)
        if usage.gpu_utilization is not None and usage.wall_time:
            busy += usage.gpu_utilization * usage.wall_time
            watched += usage.wall_time
    if sharing > 1:
        del found["gpu_energy"]  # Each has the whole device's, so a sum would count the same joules again.
    if watched:
        found["gpu_utilization"] = busy / watched
    for name in (unknown & _SUMMED) - {"gpu_energy"}:
        found.pop(name, None)
    return Usage(**found)
