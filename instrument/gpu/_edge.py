"""GPU readings at a task's two edges, taken in the task's own process.

Samples miss a task shorter than the interval, and the two ends of a longer one. Edges cover both, but only
in a process that already holds a CUDA context: any other never imports `pynvml` or starts NVML.
"""

import functools
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from instrument.gpu import _attribution, _clients, _cuda, _devices, _meter, _switch, _visible
from instrument.gpu._devices import Device
from instrument.gpu._energy import Energy
from instrument.gpu._meter import GpuUsage

# Power read at the two edges says little about a longer time between them.
_LONGEST_ESTIMATE_NS = 1_000_000_000
_SLOW_NS = 1_000_000_000
_rest_until = 0
TOO_SHORT = "the task was not sampled on the GPU"


@dataclass(frozen=True)
class GpuEdge:
    time_ns: int
    sensors: Mapping[Device, tuple[float | None, float | None]]
    """Power and the energy counter of each device on which the process holds a context."""


def read_edge() -> GpuEdge | None:
    """`None` unless this process holds a CUDA context."""
    global _rest_until
    uuids = _cuda.held() if _switch.enabled() and time.monotonic_ns() > _rest_until else ()
    devices = _resolve(uuids) if uuids else ()
    began = time.monotonic_ns()
    sensors = {device: _devices.power_and_energy(device) for device in devices}
    # This is the program's own thread, so a driver in trouble is left to the sampler for a while.
    if (now := time.monotonic_ns()) - began > _SLOW_NS:
        _rest_until = now + 100 * (now - began)
    return GpuEdge(now, sensors) if sensors else None


@functools.lru_cache(maxsize=16)
def _resolve(uuids: tuple[str, ...]) -> tuple[Device, ...]:
    return _visible.from_cuda(_devices.devices(), uuids)


def finish(start: GpuEdge | None, sampled: GpuUsage | None = None) -> GpuUsage:
    """Read the task's last edge, and join both edges with what the sampler's `GpuMeter` gave, if anything."""
    sampled = sampled or GpuUsage()
    end = read_edge()
    if end is None:
        return sampled
    held = {device.uuid for device in end.sensors}
    energy = sampled.gpu_energy
    # The edges know nothing of a device that only a subprocess used.
    if start is not None and held.issuperset(sampled.devices):
        energy = _energy_between(start, end) or energy
    memory, no_memory = _own_memory(end)
    peak = max(memory or 0, sampled.peak_gpu_memory or 0) or None
    if peak is None:
        reason = no_memory
    elif sampled.gpu_utilization is None:
        reason = _meter.NO_UTILIZATION if sampled.devices else TOO_SHORT
    else:
        reason = _meter.NO_ENERGY if energy is None else None
    return GpuUsage(peak, sampled.gpu_utilization, energy, tuple(sorted(held.union(sampled.devices))), reason)


def _energy_between(start: GpuEdge, end: GpuEdge) -> float | None:
    parts = []
    for device, (power, counter) in end.sensors.items():
        first_power, first_counter = start.sensors.get(device, (None, None))
        if end.time_ns - start.time_ns > _LONGEST_ESTIMATE_NS:
            first_power = power = None
        energy = Energy()
        energy.add(start.time_ns, first_power, first_counter)
        energy.add(end.time_ns, power, counter)
        parts.append(energy.joules())
    return _meter.total(parts)


def _own_memory(edge: GpuEdge) -> tuple[int | None, str | None]:
    by_pid = _clients.pids_are_the_hosts()
    memory = 0
    for device in edge.sensors:
        listed = _devices.processes(device)
        if not listed:
            return None, _attribution.NO_LIST
        # We hold a context here, so in a container a list of one is us, under whatever number.
        ours = [process for process in listed if process.pid == os.getpid()] if by_pid else listed
        if len(ours) != 1:
            return None, _attribution.SHARED
        if ours[0].memory is None:
            return None, _attribution.NO_SIZE
        memory += ours[0].memory
    return memory, None
