"""`instrument gpus`: the GPUs of this machine and what they read now. Also the GPU lines of `doctor`."""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from instrument import gpu
from instrument.gpu import _clients, _devices, _visible

_REMEDIES = {
    "no_bindings": "pip install nvidia-ml-py",
    "no_driver": "if this machine has an NVIDIA GPU, load its driver and check with nvidia-smi",
    "wsl_driver": "update the NVIDIA driver on Windows",
    "error": "check with nvidia-smi; after a driver upgrade, reboot",
}


class Check(NamedTuple):
    ok: bool
    text: str
    remedy: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every fact and reading as JSON")


def main(args: argparse.Namespace) -> int:
    status = gpu.status()
    if not status.available:
        nothing: dict[str, object] = {"devices": [], "reason": status.reason}
        print(json.dumps(nothing) if args.json else f"No GPU: {status.reason}.")
        return 0
    inventory = _devices.discover()
    cuda = {device.uuid: number for number, device in enumerate(gpu.visible_devices())}
    if args.json:
        document = {
            "devices": [_as_json(device, cuda) for device in inventory.gpus],
            "reason": None,
            "driver_version": status.driver_version,
            "cuda_version": status.cuda_version,
            "unreachable": [{"index": u.index, "reason": u.reason} for u in inventory.unreachable],
        }
        print(json.dumps(document, indent=2))
        return 0
    print(_versions(status))
    rows = [["GPU", "CUDA", "NAME", "BUSY", "MEMORY (MiB)", "POWER", "TEMP", "PROCS", "UUID"]]
    rows += [_as_row(device, cuda) for device in _devices.with_instances(inventory.gpus)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for lost in inventory.unreachable:
        print(_cannot_open(lost))
    return 0


def _as_json(device: gpu.Device, cuda: dict[str, int]) -> dict[str, Any]:
    return {
        **dataclasses.asdict(device),
        "cuda_index": cuda.get(device.uuid),
        **dataclasses.asdict(device.read()),
        "instances": [_as_json(instance, cuda) for instance in device.instances],
    }


def _as_row(device: gpu.Device, cuda: dict[str, int]) -> list[str]:
    def show(value: Any, form: Callable[[Any], object]) -> str:
        return "-" if value is None else str(form(value))

    reading = device.read()
    return [
        _label(device),
        show(cuda.get(device.uuid), str),
        device.name,
        show(reading.utilization, "{:.0%}".format),
        " / ".join(show(size, lambda n: n >> 20) for size in (reading.memory_used, device.memory_total)),
        show(reading.power, "{:.0f} W".format),
        show(reading.temperature, "{:.0f} C".format),
        show(reading.processes, len),
        device.uuid,
    ]


def _label(device: gpu.Device) -> str:
    return str(device.index) if device.mig_index is None else f"{device.index}:{device.mig_index}"


def _versions(status: gpu.Status) -> str:
    return f"NVIDIA driver {status.driver_version or 'unknown'}, CUDA {status.cuda_version or 'unknown'}"


def _cannot_open(lost: _devices.Unreachable) -> str:
    return f"GPU {lost.index} cannot be opened: {lost.reason}"


def checks() -> list[Check]:
    """What works and what does not. Having no GPU is not a fault, and a remedy on an ok line is a hint."""
    status = gpu.status()
    if not status.available:
        remedy = _REMEDIES.get(status.cause or "")
        # Many CPU-only machines boot an image that has the library and no GPU to load a driver for.
        return [Check(remedy is None or status.cause == "no_driver", f"no GPU: {status.reason}", remedy)]
    inventory = _devices.discover()
    found = [Check(True, _versions(status))]
    found += [_device_check(device) for device in _visible.runnable(inventory.gpus)]
    for empty in (g for g in inventory.gpus if g.mig_mode and not g.instances):
        text = f"GPU {empty.index} is in MIG mode and has no instance"
        found.append(Check(False, text, "create one with nvidia-smi mig, or turn MIG off"))
    for lost in inventory.unreachable:
        remedy = None if lost.forbidden else "check with nvidia-smi and dmesg"
        found.append(Check(lost.forbidden, _cannot_open(lost), remedy))
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is not None:
        labels = ", ".join(map(_label, _visible.select(inventory, value)))
        deliberate = value.strip() in ("", "-1")
        text = f"CUDA_VISIBLE_DEVICES={value} selects {f'GPU {labels}' if labels else 'no GPU'}"
        ok = bool(labels) or deliberate
        found.append(Check(ok, text, None if ok else "use indices or UUIDs from: instrument gpus"))
    if _visible.indices_are_ambiguous(inventory.gpus, value, os.environ.get("CUDA_DEVICE_ORDER")):
        text = "the GPUs are of different models, so CUDA's indices may differ from these"
        found.append(Check(False, text, "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"))
    if not _clients.pids_are_the_hosts():
        text = "the driver's pids may not be this container's: on a shared GPU a task's memory may be unknown"
        found.append(Check(True, text, "share the host's pids (docker run --pid=host)"))
    return found


def _device_check(device: gpu.Device) -> Check:
    reading = device.read()
    title = f"GPU {_label(device)}, {device.name}"
    if reading == gpu.Reading():
        return Check(False, f"{title}: gives no readings", "check with nvidia-smi and dmesg")
    lacks = {
        "no utilization": reading.utilization is None,
        "no device memory": reading.memory_used is None,
        "no process list": reading.processes is None,
        "no energy": reading.energy is None and reading.power is None,
        "energy is integrated from power": reading.energy is None and reading.power is not None,
    }
    notes = ", ".join(note for note, applies in lacks.items() if applies)
    return Check(True, f"{title}: {notes or 'memory, utilization and energy can be read'}")
