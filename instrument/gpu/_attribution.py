"""Decides which of the processes that NVML lists are a task's.

On the host, pids say. In a container, some drivers list the host's pids, which match none of ours or the
wrong one, and others translate them. There a pid proves nothing alone, and /proc supplies the proof: it shows
which of our processes hold a context, and each of those must be somewhere in NVML's lists.
"""

from collections.abc import Collection
from dataclasses import dataclass

from instrument.gpu import _visible
from instrument.gpu._devices import Device, Reading
from instrument.gpu._probe import Snapshot

UNUSED = "no process of the task was seen on a GPU"
NO_LIST = "the driver does not list this GPU's processes"
NO_SIZE = "the driver does not report GPU memory per process"
SHARED = (
    "in this container the driver lists the host's pids, and the task's cannot be told from the others; "
    "share the host's pids (docker run --pid=host) or use a GPU of its own"
)

_Readings = list[tuple[Device, Reading]]


@dataclass(frozen=True)
class Share:
    """The task's part of one snapshot."""

    uuids: frozenset[str] = frozenset()
    memory: int | None = None
    reason: str | None = None
    """Why `memory` is unknown, if the task is on a GPU."""


class Attribution:
    def __init__(self, cuda_visible_devices: str | None, cuda_device_order: str | None) -> None:
        self._value, self._order = cuda_visible_devices, cuda_device_order
        self._visible: frozenset[str] | None = None
        self._strangers: set[int] | None = None
        self._holders: set[int] = set()
        self._aliases: set[int] = set()  # NVML's pids for `_holders`, once they are proved

    def share(self, snapshot: Snapshot, pids: Collection[int]) -> Share:
        # A GPU in MIG mode repeats the processes of its instances.
        readings = [(device, reading) for device, reading in snapshot.readings if not device.mig_mode]
        listed = _pids(readings)
        unlisted = [(device, reading) for device, reading in readings if reading.processes is None]
        if snapshot.pids_are_ours:
            if ours := listed.intersection(pids):
                return _share_of(readings, ours)
            holders = {pid for pid in pids if snapshot.client(pid).has_context} if unlisted else set()
            return self._by_elimination(snapshot, _within_reach(snapshot, unlisted, holders))

        if self._strangers is None:
            # Whoever was there before the task touched the driver is someone else.
            untouched = listed and not any(snapshot.client(pid).maybe for pid in pids)
            self._strangers = listed if untouched else set()
        self._strangers = self._strangers & listed
        holders = {pid for pid in pids if snapshot.client(pid).has_context} if listed or unlisted else set()
        if holders != self._holders:
            # /proc is read after NVML, so these lists may lack a new context. The next ones have it.
            self._holders, self._aliases = holders, set()
            return Share()
        if not holders:
            return Share()

        if holders <= listed and all(snapshot.client(pid).maybe for pid in listed):
            # Every pid listed is a user of the driver here, so this driver translates them.
            return _share_of(readings, listed.intersection(pids))
        reach = _within_reach(snapshot, readings, holders)
        suspects = _pids(reach) - self._strangers
        if len(suspects) == len(holders) and all(reading.processes is not None for _, reading in reach):
            # The holders fill the lists, and leave no room for anyone else.
            self._aliases = suspects
        if ours := self._aliases & listed:
            return _share_of(readings, ours)
        return self._by_elimination(
            snapshot, [(d, r) for d, r in reach if r.processes is None or _pids([(d, r)]) & suspects]
        )

    def _by_elimination(self, snapshot: Snapshot, possible: _Readings) -> Share:
        """The memory is unknown, yet if the context can only be on one device, the task used that one."""
        if not possible:
            return Share()
        if self._visible is None:
            ambiguous = _visible.indices_are_ambiguous(snapshot.inventory.gpus, self._value, self._order)
            chosen = _visible.select(snapshot.inventory, self._value)
            self._visible = frozenset(() if ambiguous or self._value is None else (d.uuid for d in chosen))
        # A subprocess may have a CUDA_VISIBLE_DEVICES of its own, outside the task's.
        possible = [(d, r) for d, r in possible if d.uuid in self._visible] or possible
        reason = NO_LIST if all(reading.processes is None for _, reading in possible) else SHARED
        return Share(frozenset([possible[0][0].uuid] if len(possible) == 1 else ()), None, reason)


def _pids(readings: _Readings) -> set[int]:
    return {process.pid for _, reading in readings for process in reading.processes or ()}


def _within_reach(snapshot: Snapshot, readings: _Readings, holders: set[int]) -> _Readings:
    """The devices on which these processes' contexts can be."""
    mapped = [snapshot.client(pid).minors for pid in holders]
    if not mapped:
        return []
    if not all(mapped):
        return readings
    minors = {None, *(minor for minors in mapped for minor in minors)}
    return [(device, reading) for device, reading in readings if snapshot.minors[device.index] in minors]


def _share_of(readings: _Readings, pids: set[int]) -> Share:
    found = [(d.uuid, p.memory) for d, reading in readings for p in reading.processes or () if p.pid in pids]
    uuids = frozenset(uuid for uuid, _ in found)
    sizes = [size for _, size in found if size is not None]
    return Share(uuids, sum(sizes)) if len(sizes) == len(found) else Share(uuids, None, NO_SIZE)
