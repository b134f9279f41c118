"""Decides which of the processes that NVML lists are in a task's process tree.

On the host, pids say. In a container, some drivers list the host's pids, which match none of ours or the
wrong one, and others translate them. There a pid proves nothing alone, and /proc supplies the proof: it shows
which of our processes hold a context, and each of those must be somewhere in NVML's lists.

A sandbox such as gVisor is one process to the driver, which lists the sum of all its contexts under one pid. That
shows as one pid for several holders, and a device's sum is the tree's only if no other holder can be on that device.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from instrument.gpu._devices import Device, Reading
from instrument.gpu._probe import Snapshot

UNUSED = "no process of the task was seen on a GPU"
NO_LIST = "the driver does not list this GPU's processes"
NO_SIZE = "the driver does not report GPU memory per process"
SHARED = (
    "in this container the driver lists the host's pids, and the task's cannot be told from the others; "
    "share the host's pids (docker run --pid=host) or use a GPU of its own"
)
MERGED = (
    "the driver lists all the processes of this sandbox as one (as under gVisor), and another may be on the task's "
    "GPU; with PyTorch, see the attribute instrument.task.peak_torch_memory"
)

_Readings = list[tuple[Device, Reading]]


@dataclass(frozen=True)
class Share:
    """A process tree's part of one snapshot."""

    memory: Mapping[str, int | None] = field(default_factory=dict)
    """By the UUID of each device that lists the tree. `None` where the driver gives no size."""
    possible: Sequence[tuple[Device, Reading]] = ()
    """Where its contexts can be, if it has some and no device can be seen to list it."""
    merged: int = 0
    """The bytes on those devices that are listed as one sum with another process's."""


class Attribution:
    """Follows one process tree for as long as it lives: what one task proved holds for the next."""

    def __init__(self) -> None:
        self._strangers: set[int] = set()
        self._holders: set[int] = set()
        self._aliases: set[int] = set()  # NVML's pids for `_holders`, once they are proved
        self._foreigners: set[int] = set()  # listed while nothing in the container had a context
        self._others: set[int] = set()  # the container's holders outside the tree
        self._sums: Mapping[str, int | None] = {}  # as they last were with another's memory in them

    def share(self, snapshot: Snapshot, pids: Collection[int]) -> Share:
        # A GPU in MIG mode repeats the processes of its instances.
        readings = [(device, reading) for device, reading in snapshot.readings if not device.mig_mode]
        listed = _pids(readings)
        unlisted = [(device, reading) for device, reading in readings if reading.processes is None]
        if snapshot.pids_are_ours:
            if ours := listed.intersection(pids):
                return _share_of(readings, ours)
            holders = {pid for pid in pids if snapshot.client(pid).has_context} if unlisted else set()
            return Share(possible=_within_reach(snapshot, unlisted, holders))

        # Whoever is there before the tree touches the driver is someone else.
        untouched = listed - self._strangers and not any(snapshot.client(pid).maybe for pid in pids)
        self._strangers = listed if untouched else self._strangers & listed
        self._foreigners = listed if untouched and not snapshot.holders() else self._foreigners & listed
        holders = {pid for pid in pids if snapshot.client(pid).has_context} if listed or unlisted else set()
        others = snapshot.holders() - holders if holders else set()
        left, self._others = self._others - others, others
        if holders != self._holders:
            # /proc is read after NVML, so these lists may lack a new context. The next ones have it.
            self._holders, self._aliases = holders, set()
            return Share()
        if not holders or left:  # Likewise, they may still have the memory of a process that has just left.
            return Share()
        if merged := self._merged_share(snapshot, readings):
            return merged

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
        return Share(possible=[(d, r) for d, r in reach if r.processes is None or _pids([(d, r)]) & suspects])

    def _merged_share(self, snapshot: Snapshot, readings: _Readings) -> Share | None:
        """`None` unless one pid stands for several processes, or did until just now."""
        everyone = self._holders | self._others
        involved = _within_reach(snapshot, readings, everyone)
        pid = _pids(involved) - self._foreigners
        if len(pid) != 1 or any(reading.processes is None for _, reading in involved):
            return None
        reach = [(d, r) for d, r in _within_reach(snapshot, readings, self._holders) if _pids([(d, r)]) & pid]
        share = _share_of(reach, pid)
        contested = {device.uuid for device, _ in _within_reach(snapshot, readings, self._others)}
        # The driver frees a process's memory some time after /proc has ceased to show its context.
        self._sums = {u: size for u, size in share.memory.items() if u in contested or size == self._sums.get(u, -1)}
        if self._sums:
            return Share(possible=reach, merged=sum(filter(None, share.memory.values())))
        return share if len(everyone) > 1 else None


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
    memory: dict[str, int | None] = {}
    for device, reading in readings:
        if sizes := [process.memory for process in reading.processes or () if process.pid in pids]:
            memory[device.uuid] = None if None in sizes else sum(filter(None, sizes))
    return Share(memory)
