"""Reads every device once per tick of the sampler, however many tasks there are."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from instrument._real import time
from instrument.gpu import _clients, _devices
from instrument.gpu._devices import Device, Inventory, Reading


@dataclass(frozen=True)
class Snapshot:
    inventory: Inventory
    readings: tuple[tuple[Device, Reading], ...]
    """Each GPU, followed by its MIG instances. Clocks and throttle reasons are not read."""
    pids_are_ours: bool
    minors: Mapping[int, int | None]
    """The N of /dev/nvidiaN, by a GPU's index."""
    client: Callable[[int], _clients.Client]
    holders: Callable[[], set[int]]


class Probe:
    """Starts NVML at the first reading, not before. It may be carried across a fork."""

    def __init__(self) -> None:
        self._inventory: Inventory | None = None
        self._minors: dict[int, int | None] = {}
        self._pids_are_ours = False
        self._clients = _clients.Clients()

    def read(self, *, counter: bool = True) -> Snapshot | None:
        """`None` if there is no GPU, which after the first call costs nothing."""
        if self._inventory is None:
            self._inventory = _devices.discover()
            self._minors = {gpu.index: _devices.minor_number(gpu) for gpu in self._inventory.gpus}
            self._pids_are_ours = _clients.pids_are_the_hosts()
        if not self._inventory.gpus:
            return None
        devices = _devices.with_instances(self._inventory.gpus)
        readings = tuple((device, _devices.read(device, clocks=False, counter=counter)) for device in devices)
        self._clients.advance(time.monotonic_ns(), [reading.processes for _, reading in readings])
        holders = functools.cache(self._clients.holders)
        return Snapshot(self._inventory, readings, self._pids_are_ours, self._minors, self._clients.get, holders)
