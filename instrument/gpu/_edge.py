"""GPU readings at a task's two edges, taken in the task's own process.

Samples miss a task shorter than the interval, and the two ends of a longer one. Edges cover both, but only
in a process that already holds a CUDA context: any other never imports `pynvml` or starts NVML. An edge that
NVML does not answer in time is left to the samples, or else estimated from the last one that it did answer.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from instrument._guard import guarded
from instrument._real import os, time
from instrument.gpu import _attribution, _bounded, _clients, _cuda, _devices, _meter, _nvml, _switch, _visible
from instrument.gpu._devices import Device
from instrument.gpu._energy import Energy
from instrument.gpu._meter import GpuUsage

# A reading of power says little about a time that is further from it.
_LONGEST_ESTIMATE_NS = 1_000_000_000
TOO_SHORT = "the task was not sampled on the GPU"
TOO_SLOW = "the task was not sampled on the GPU, and waiting for NVML would have slowed it"

Aside = Callable[[], contextlib.AbstractContextManager[None]]
"""Keeps the I/O of a block out of the open tasks."""


@dataclass(frozen=True)
class GpuEdge:
    time_ns: int
    sensors: Mapping[Device, tuple[float | None, float | None]]
    """Power and the energy counter of each device on which the process holds a context."""
    answered: bool = True
    """If not, `sensors` has at most the power of an earlier edge."""
    memory: int | None = None
    no_memory: str | None = TOO_SLOW
    has_company: bool = False


_latest: dict[tuple[str, ...], GpuEdge] = {}
_known_clients = _clients.Clients()
_peaks: list[tuple[int, int]] = []
"""The time and memory of each edge that no later one has matched, and so the highest first."""


def read_edge(aside: Aside = contextlib.nullcontext, *, last: bool = False) -> GpuEdge | None:
    """`None` unless this process holds a CUDA context. Memory is read at a task's `last` edge only."""
    entered = time.monotonic_ns()
    uuids = _cuda.held() if _switch.enabled() else ()
    # Imported on this thread: a fork during another thread's import would leave its child half a module.
    if not uuids or not _nvml.import_bindings():
        return None
    answers: list[GpuEdge] = []

    def ask() -> None:
        with guarded("reading the GPU"), aside():
            sensors = {device: _devices.power_and_energy(device) for device in _resolve(uuids)}
            edge = _latest[uuids] = GpuEdge(time.monotonic_ns(), sensors)
            answers.append(edge)
            if last and sensors:
                lists = {device: _devices.processes(device) for device in sensors}
                memory, no_memory = _own_memory(lists)
                has_company = any(len(each or ()) > 1 for each in lists.values())
                answers.append(replace(edge, memory=memory, no_memory=no_memory, has_company=has_company))

    _bounded.run(ask)
    now = entered if last else time.monotonic_ns()  # The wait is not the task's time.
    if answers:
        return replace(answers[-1], time_ns=now) if answers[-1].sensors else None
    earlier = _latest.get(uuids)
    recent = earlier.sensors if earlier and now - earlier.time_ns < _LONGEST_ESTIMATE_NS else {}
    return GpuEdge(now, {device: (power, None) for device, (power, _) in recent.items()}, answered=False)


@functools.lru_cache(maxsize=16)
def _resolve(uuids: tuple[str, ...]) -> tuple[Device, ...]:
    return _visible.from_cuda(_gpus(), uuids)


@functools.cache
def _gpus() -> tuple[Device, ...]:
    return _devices.devices()


def highest_since(time_ns: int) -> int:
    """The most memory that any task's edge has read since then, or 0."""
    return next((memory for read_at, memory in _peaks if read_at >= time_ns), 0)


def finish(
    start: GpuEdge | None, sampled: GpuUsage | None = None, aside: Aside = contextlib.nullcontext, between: int = 0
) -> GpuUsage:
    """Read the task's last edge, and join both edges with what the sampler's `GpuMeter` gave, if anything.

    `between` is the most memory that other tasks' edges have read meanwhile.
    """
    sampled = sampled or GpuUsage()
    end = read_edge(aside, last=True)
    if end is None:
        return sampled
    if end.memory:
        _peaks[:] = [*(peak for peak in _peaks if peak[1] > end.memory), (end.time_ns, end.memory)]
    held = {device.uuid for device in end.sensors}
    energy, counted = sampled.gpu_energy, sampled.counted
    # The edges know nothing of a device that only a subprocess used.
    if start is not None and held.issuperset(sampled.devices) and (energy is None or (start.answered and end.answered)):
        parts = _energy_between(start, end)
        if joules := _meter.total([part.joules() for part in parts]):
            energy, counted = joules, min(part.counted() for part in parts)
    peak = max(end.memory or 0, between, sampled.peak_gpu_memory or 0) or None
    reason: str | None
    if sampled.reason == _attribution.MERGED:
        peak, reason = None, sampled.reason  # What it holds now need not be its peak.
    elif peak is None:
        reason = (
            sampled.reason if end.no_memory == TOO_SLOW and sampled.reason != _attribution.UNUSED else end.no_memory
        )
    elif sampled.gpu_utilization is None:
        reason = sampled.reason if sampled.peak_gpu_memory else _meter.NO_UTILIZATION if sampled.devices else TOO_SHORT
    else:
        reason = _meter.NO_ENERGY if energy is None else None
    devices = tuple(sorted(held.union(sampled.devices)))
    return GpuUsage(peak, sampled.gpu_utilization, energy, devices, reason, counted, end.has_company)


def _energy_between(start: GpuEdge, end: GpuEdge) -> list[Energy]:
    parts = []
    for device, (power, counter) in end.sensors.items():
        first_power, first_counter = start.sensors.get(device, (None, None))
        if end.time_ns - start.time_ns > _LONGEST_ESTIMATE_NS:
            first_power = power = None
        energy = Energy()
        energy.add(start.time_ns, first_power, first_counter)
        energy.add(end.time_ns, power, counter)
        parts.append(energy)
    return parts


def _own_memory(lists: Mapping[Device, tuple[_devices.Process, ...] | None]) -> tuple[int | None, str | None]:
    by_pid = _clients.pids_are_the_hosts()
    memory = 0
    for listed in lists.values():
        if not listed:
            return None, _attribution.NO_LIST
        # We hold a context here, so in a container a list of one is us, under whatever number.
        ours = [process for process in listed if process.pid == os.getpid()] if by_pid else listed
        if len(ours) != 1:
            return None, _attribution.SHARED
        if ours[0].memory is None:
            return None, _attribution.NO_SIZE
        memory += ours[0].memory
    return (memory, None) if by_pid or not _is_merged(lists) else (None, _attribution.MERGED)


def _is_merged(lists: Mapping[Device, tuple[_devices.Process, ...] | None]) -> bool:
    """Whether the one entry on our devices may stand for other processes of this container too."""
    _known_clients.advance(time.monotonic_ns(), list(lists.values()))
    others = [_known_clients.get(pid) for pid in _known_clients.holders() - {os.getpid()}]
    if not others:
        return False
    minors = set(map(_devices.minor_number, lists))
    if None not in minors and all(other.minors and other.minors.isdisjoint(minors) for other in others):
        return False
    everywhere = {process.pid for device in _visible.runnable(_gpus()) for process in _devices.processes(device) or ()}
    return len(everywhere) <= len(others)
