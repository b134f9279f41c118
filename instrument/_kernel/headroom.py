"""How near a memory cgroup is to an OOM kill."""

from __future__ import annotations

from instrument._kernel.cgroup import Cgroup
from instrument._kernel.files import field, number, read
from instrument._real import os

# Page cache fills any cgroup that reads files, and the kernel drops it before it kills.
_RECLAIMABLE = {
    "memory.current": (b"active_file ", b"inactive_file ", b"slab_reclaimable "),
    "memory.usage_in_bytes": (b"total_active_file ", b"total_inactive_file "),
}


def limiting_folder(folder: str, limit: int) -> str:
    """The outermost of a cgroup and its ancestors that has this limit. Slurm sets it above the task's own group."""
    found = folder
    while os.path.exists(f"{folder}/memory.stat") and folder != "/":
        if Cgroup((folder,)).memory_limit() == limit:
            found = folder
        folder = os.path.dirname(folder)
    return found


def unreclaimable(folder: str) -> int | None:
    for name, labels in _RECLAIMABLE.items():
        if (charged := number(f"{folder}/{name}")) is not None:
            parts = read(f"{folder}/memory.stat")
            return max(0, charged - sum(field(parts, label) or 0 for label in labels)) if parts else None
    return None
