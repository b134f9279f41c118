"""The devices that CUDA shows to a process, and those on which it holds a context."""

import re
from collections.abc import Mapping, Sequence

from instrument._real import os
from instrument.gpu import _clients, _cuda, _devices
from instrument.gpu._devices import Device, Inventory


def visible_devices(environ: Mapping[str, str] | None = None) -> tuple[Device, ...]:
    """The devices that CUDA shows to this process, or to one started with `environ`: `cuda:0` comes first.

    Until CUDA has started, indices are taken in bus order. Where GPU models are mixed, CUDA's own order is
    the same only with `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    """
    inventory = _devices.discover()
    if environ is None:
        # CUDA reads the variables once, so after its start only the driver knows.
        if (uuids := _cuda.visible()) is not None:
            return from_cuda(inventory.gpus, uuids)
        environ = os.environ
    return select(inventory, environ.get("CUDA_VISIBLE_DEVICES"))


def contexts() -> tuple[Device, ...]:
    """The devices on which this process holds a CUDA context. Asking creates none."""
    gpus = _devices.devices()
    held = from_cuda(gpus, _cuda.held())
    if not _clients.pids_are_the_hosts():
        return held
    # NVML also knows of contexts that other threads made for themselves.
    return tuple(d for d in runnable(gpus) if d in held or _lists_this_process(d))


def _lists_this_process(device: Device) -> bool:
    return any(p.pid == os.getpid() for p in _devices.processes(device, _devices.CUDA_CLIENTS) or ())


def runnable(gpus: Sequence[Device]) -> list[Device]:
    """The devices that take work: a GPU in MIG mode does so only through its instances."""
    return [device for device in _devices.with_instances(gpus) if not device.mig_mode]


def from_cuda(gpus: Sequence[Device], uuids: Sequence[str]) -> tuple[Device, ...]:
    known = {device.uuid[len("GPU-") :].lower(): device for device in runnable(gpus)}
    return tuple(known[uuid] for uuid in uuids if uuid in known)


def select(inventory: Inventory, value: str | None) -> tuple[Device, ...]:
    """Apply a value of `CUDA_VISIBLE_DEVICES`, which NVML itself ignores."""
    chosen = inventory.gpus if value is None else _listed(inventory, value)
    # Given a GPU in MIG mode, CUDA takes its first instance.
    return tuple(d for gpu in chosen for d in (gpu.instances[:1] if gpu.mig_mode else (gpu,)))


def _listed(inventory: Inventory, value: str) -> Sequence[Device]:
    # CUDA does not count a GPU that a cgroup forbids. A lost one keeps its number, so that the numbers
    # of a job that started before the loss do not move to a neighbour's device.
    gpus = {gpu.index: gpu for gpu in inventory.gpus}
    numbered = sorted([*gpus, *(u.index for u in inventory.unreachable if not u.forbidden)])
    chosen: list[Device] = []
    for entry in map(str.strip, value.split(",")):
        # CUDA reads an index as strtoul does, so "1gpu" is 1.
        if digits := re.match(r"\+?[0-9]{1,9}", entry):
            if int(digits[0]) >= len(numbered):
                break
            found = gpus.get(numbered[int(digits[0])])
            if found is None:
                continue
        elif (found := _devices.by_uuid(inventory.gpus, entry)) is None:
            break
        if found in chosen:
            return ()  # CUDA refuses a list that names a device twice.
        chosen.append(found)
    return chosen


def indices_are_ambiguous(gpus: Sequence[Device], value: str | None, order: str | None) -> bool:
    """CUDA puts the fastest model first, by a rule that it does not publish."""
    return order != "PCI_BUS_ID" and len({gpu.name for gpu in gpus}) > 1 and _has_index(value)


def _has_index(value: str | None) -> bool:
    return re.search(r"(^|,)\s*\+?[0-9]", value or "") is not None
