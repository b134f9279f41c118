"""Decides which of the processes that NVML lists are in a task's process tree.

On the host, pids say. In a container, some drivers list the host's pids, which match none of ours or the
wrong one, and others translate them. There a pid proves nothing alone, and /proc supplies the proof: it shows
which of our processes hold a context, and each of those must be somewhere in NVML's lists.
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

_Readings = list[tuple[Device, Reading]]


@dataclass(frozen=True)
class Share:
    """A process tree's part of one snapshot."""

    memory: Mapping[str, int | None] = field(default_factory=dict)
    """By the UUID of each device that lists the tree. `None` where the driver gives no size."""
    possible: Sequence[tuple[Device, Reading]] = ()
    """Where its contexts can be, if it has some and no device can be seen to list it."""


class Attribution:
    """Follows one process tree for as long as it lives: what one task proved holds for the next."""

    def __init__(self) -> None:
        self._strangers: set[int] = set()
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
            return Share(possible=_within_reach(snapshot, unlisted, holders))

        # Whoever is there before the tree touches the driver is someone else.
        untouched = listed - self._strangers and not any(snapshot.client(pid).maybe for pid in pids)
        self._strangers = listed if untouched else self._strangers & listed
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
        return Share(possible=[(d, r) for d, r in reach if r.processes is None or _pids([(d, r)]) & suspects])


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
