"""Which GPUs there are, and what each reads now.

A `Device` holds facts and no NVML handle, so it can be pickled and outlives a fork.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instrument._real import os
from instrument.gpu import _nvml

# Values and bits from nvml.h.
_GPU_SENSOR = 0
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_POWER_INSTANT, _UNSIGNED_INT = 186, 1
_THROTTLE_REASONS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
    0x100: "display_clock",
}
CUDA_CLIENTS = ("Compute", "MPSCompute")


@dataclass(frozen=True, kw_only=True)
class Status:
    """Whether GPUs can be read. If not, `cause` is for programs and `reason` for people."""

    available: bool
    cause: _nvml.Cause | None = None
    reason: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    """The newest CUDA that the driver supports."""


@dataclass(frozen=True, kw_only=True)
class Process:
    """A process on a device. In a container `pid` may be the host's number for it."""

    pid: int
    memory: int | None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A device at one moment, in bytes, watts, joules, degrees Celsius and hertz. Unknown is `None`."""

    utilization: float | None = None
    """The share of the last 1/6 to 1 s in which any process's kernel ran, 0 to 1."""
    memory_used: int | None = None
    power: float | None = None
    """At this instant. Where the driver lacks that, it may be the mean of the last second."""
    energy: float | None = None
    """Counted since the driver was loaded, in steps of some 100 ms."""
    temperature: float | None = None
    sm_clock: int | None = None
    memory_clock: int | None = None
    throttle_reasons: tuple[str, ...] | None = None
    processes: tuple[Process, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU, or a MIG instance of one. Only `uuid` means the same device to both NVML and CUDA."""

    uuid: str
    name: str
    index: int
    """As nvidia-smi numbers GPUs. An instance has its GPU's."""
    memory_total: int | None = None
    power_limit: float | None = None
    pci_bus_id: str | None = None
    mig_mode: bool | None = None
    """Whether this GPU is split into instances; `None` if it cannot be."""
    mig_mode_pending: bool | None = None
    """What `mig_mode` will be after the next reset."""
    mig_index: int | None = None
    """Set on an instance only."""
    instances: tuple["Device", ...] = ()

    def read(self) -> Reading:
        """Read the device now. One that is lost reads as all `None`."""
        return read(self, clocks=True)


@dataclass(frozen=True)
class Unreachable:
    """A GPU that NVML counts and cannot open."""

    index: int
    reason: str
    forbidden: bool


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Device, ...] = ()
    unreachable: tuple[Unreachable, ...] = ()


def status() -> Status:
    """Start NVML if need be, and say whether GPUs can be read."""
    if failure := _nvml.start():
        return Status(available=False, cause=failure.cause, reason=failure.reason)
    found = discover()
    if found.gpus:
        failure = None
    elif found.unreachable:
        failure = _nvml.Failure("error", f"no GPU can be opened: {found.unreachable[0].reason}")
    else:
        failure = _nvml.Failure("no_device", "the NVIDIA driver sees no GPU")
    cuda = _nvml.query("nvmlSystemGetCudaDriverVersion")
    return Status(
        available=failure is None,
        cause=failure.cause if failure else None,
        reason=failure.reason if failure else None,
        driver_version=_nvml.text("nvmlSystemGetDriverVersion"),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )


def devices() -> tuple[Device, ...]:
    """Every GPU that can be read, whatever `CUDA_VISIBLE_DEVICES` says."""
    return discover().gpus


def device(key: int | str | bytes) -> Device:
    """One device, by nvidia-smi's index, a `GPU-` or `MIG-` UUID or a unique start of one, or
    `MIG-GPU-<uuid>/<gi>/<ci>`. Raises `LookupError` if there is none."""
    name = (key.decode(errors="replace") if isinstance(key, bytes) else str(key)).strip()
    gpus = devices()
    found = next((gpu for gpu in gpus if str(gpu.index) == name), None) or by_uuid(gpus, name)
    if found is None:
        why = "list them with: instrument gpus" if gpus else status().reason
        raise LookupError(f"{name!r} does not name one GPU; {why}")
    return found


def with_instances(gpus: Sequence[Device]) -> Iterator[Device]:
    for gpu in gpus:
        yield gpu
        yield from gpu.instances


def by_uuid(gpus: Sequence[Device], name: str) -> Device | None:
    if not name.startswith(("GPU-", "MIG-")):
        return None
    if old_form := re.fullmatch(r"MIG-(GPU-[^/]+)/(\d+)/(\d+)", name):
        gpu = by_uuid(gpus, old_form[1])
        ids = (int(old_form[2]), int(old_form[3]))
        return next((i for i in gpu.instances if _instance_ids(i) == ids), None) if gpu else None
    matches = [d for d in with_instances(gpus) if d.uuid.lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _instance_ids(instance: Device) -> tuple[int | None, int | None]:
    return _ask(instance, "nvmlDeviceGetGpuInstanceId"), _ask(instance, "nvmlDeviceGetComputeInstanceId")


def minor_number(gpu: Device) -> int | None:
    """The N of this GPU's /dev/nvidiaN."""
    minor: int | None = _ask(gpu, "nvmlDeviceGetMinorNumber")
    return minor


def discover() -> Inventory:
    if _nvml.start():
        return Inventory()
    gpus, unreachable = [], []
    for index in range(_nvml.query("nvmlDeviceGetCount") or 0):
        handle, error = _nvml.attempt("nvmlDeviceGetHandleByIndex", index)
        if error is not None:
            unreachable.append(Unreachable(index, str(error), error.value == _nvml.NO_PERMISSION))
        elif gpu := _describe(handle, index):
            gpus.append(gpu)
        else:
            unreachable.append(Unreachable(index, "it gives no UUID", forbidden=False))
    return Inventory(tuple(gpus), tuple(unreachable))


def _describe(handle: object, index: int, mig_index: int | None = None) -> Device | None:
    uuid = _nvml.text("nvmlDeviceGetUUID", handle)
    if uuid is None:
        return None
    _handles_in(os.getpid())[uuid] = handle
    name = _nvml.text("nvmlDeviceGetName", handle) or "NVIDIA GPU"
    memory = _nvml.memory(handle)
    total = None if memory is None else memory.total
    if mig_index is not None:
        return Device(uuid=uuid, name=name, index=index, mig_index=mig_index, memory_total=total)
    pci = _nvml.query("nvmlDeviceGetPciInfo", handle)
    mode = _nvml.query("nvmlDeviceGetMigMode", handle)
    return Device(
        uuid=uuid,
        name=name,
        index=index,
        memory_total=total,
        power_limit=_from_milli(_nvml.query("nvmlDeviceGetEnforcedPowerLimit", handle)),
        pci_bus_id=None if pci is None else os.fsdecode(pci.busId),
        mig_mode=bool(mode[0]) if mode else None,
        mig_mode_pending=bool(mode[1]) if mode else None,
        instances=tuple(_instances(handle, index)) if mode and mode[0] else (),
    )


def _instances(gpu_handle: object, index: int) -> Iterator[Device]:
    # The slots have holes where an instance was destroyed, or belongs to another container.
    for slot in range(_nvml.query("nvmlDeviceGetMaxMigDeviceCount", gpu_handle) or 0):
        handle = _nvml.query("nvmlDeviceGetMigDeviceHandleByIndex", gpu_handle, slot)
        if handle is not None and (instance := _describe(handle, index, slot)):
            yield instance


@functools.lru_cache(maxsize=1)
def _handles_in(pid: int) -> dict[str, object]:
    return {}


def _handle(device: Device) -> object | None:
    if _nvml.start():
        return None
    handles = _handles_in(os.getpid())
    if device.uuid not in handles:
        discover()
    # Remember a miss, or every reading of a lost device would search again.
    return handles.setdefault(device.uuid, None)


def _ask(device: Device, name: str, *args: object) -> Any:
    handle = _handle(device)
    return None if handle is None else _nvml.query(name, handle, *args)


def read(device: Device, *, clocks: bool, counter: bool = True) -> Reading:
    handle = _handle(device)
    if handle is None:
        return Reading()
    memory = _nvml.memory(handle)
    used = None if memory is None else memory.used
    if device.mig_index is not None:
        # The sensors belong to the whole GPU, which other instances share.
        return Reading(memory_used=used, processes=processes(device))
    rates = _nvml.query("nvmlDeviceGetUtilizationRates", handle)
    watts, joules = power_and_energy(device, counter=counter)
    celsius = _nvml.newest(("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"), handle, _GPU_SENSOR)
    return Reading(
        utilization=rates.gpu / 100 if rates is not None and rates.gpu <= 100 else None,
        memory_used=used,
        power=watts,
        energy=joules,
        temperature=None if celsius is None else float(celsius),
        sm_clock=_clock(handle, _SM_CLOCK) if clocks else None,
        memory_clock=_clock(handle, _MEMORY_CLOCK) if clocks else None,
        throttle_reasons=_throttle_reasons(handle) if clocks else None,
        processes=processes(device),
    )


def power_and_energy(device: Device, *, counter: bool = True) -> tuple[float | None, float | None]:
    """Without `counter`, the energy is read only if there is no power to go by."""
    if device.mig_index is not None:
        return None, None
    watts = _from_milli(_instant_power(device) or _ask(device, "nvmlDeviceGetPowerUsage"))
    return watts, _from_milli(_ask(device, "nvmlDeviceGetTotalEnergyConsumption")) if counter or not watts else None


def _instant_power(device: Device) -> int | None:
    """From Ampere on, except on the A100, `nvmlDeviceGetPowerUsage` is the mean of the last second."""
    fields = _ask(device, "nvmlDeviceGetFieldValues", [_POWER_INSTANT])
    if fields is None or fields[0].nvmlReturn or fields[0].valueType != _UNSIGNED_INT:
        return None
    return int(fields[0].value.uiVal)


def processes(device: Device, kinds: Sequence[str] = (*CUDA_CLIENTS, "Graphics")) -> tuple[Process, ...] | None:
    handle = _handle(device)
    if handle is None:
        return None
    memory: dict[int, int] = {}
    for kind in kinds:
        name = f"nvmlDeviceGet{kind}RunningProcesses"
        # The name without a version raises an exception of another family on an older driver.
        listed = _nvml.newest((f"{name}_v3", f"{name}_v2"), handle)
        if listed is None and kind == "Compute":
            return None
        for entry in listed or ():
            # A process that both computes and draws is in two lists, each with all of its memory.
            memory[entry.pid] = max(memory.get(entry.pid, 0), entry.usedGpuMemory or 0)
    # A context always takes memory: 0 is how some drivers say "unknown" in a container.
    return tuple(Process(pid=pid, memory=size or None) for pid, size in memory.items())


def _from_milli(value: int | None) -> float | None:
    # A GPU that answers draws power, so 0 is a sensor that is not ready.
    return value / 1000 if value else None


def _clock(handle: object, kind: int) -> int | None:
    megahertz = _nvml.query("nvmlDeviceGetClockInfo", handle, kind)
    return None if megahertz is None else int(megahertz) * 1_000_000


def _throttle_reasons(handle: object) -> tuple[str, ...] | None:
    names = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
    mask = _nvml.newest(names, handle)
    if mask is None:
        return None
    bits = (1 << shift for shift in range(mask.bit_length()))
    return tuple(_THROTTLE_REASONS.get(bit, hex(bit)) for bit in bits if mask & bit)
