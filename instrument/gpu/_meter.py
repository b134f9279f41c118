"""A task's GPU figures, from the snapshots taken while it runs.

Every device is followed from the task's start, since which ones the task uses shows only later.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from instrument.gpu import _visible
from instrument.gpu._attribution import MERGED, NO_LIST, NO_SIZE, SHARED, UNUSED, Share
from instrument.gpu._devices import Reading
from instrument.gpu._energy import COUNTER_STEP_NS, Energy
from instrument.gpu._probe import Snapshot

NO_UTILIZATION = "the device does not report utilization (a MIG instance never does)"
NO_ENERGY = "the device did not report energy or power for long enough (a MIG instance never does)"
SHARED_ENERGY = "another process used the same GPU, and the device's energy cannot be divided between them"
# Long enough to hold more than one step of the energy counter.
_STRETCH_NS = 2 * COUNTER_STEP_NS


@dataclass(frozen=True)
class GpuUsage:
    peak_gpu_memory: int | None = None
    gpu_utilization: float | None = None
    gpu_energy: float | None = None
    devices: tuple[str, ...] = ()
    """The UUIDs of the devices that the task used."""
    reason: str | None = UNUSED
    """Why the first of the figures that is `None` is so."""
    counted: float = field(default=0.0, compare=False)
    """For how many seconds the energy is the counter's, and not an estimate."""
    had_company: bool = field(default=False, compare=False)
    """At the task's last edge, one of its devices listed more than one process."""

    def without_energy(self) -> "GpuUsage":
        """For a task that shared a device with another process of its run, whose tasks would count the same joules."""
        if self.gpu_energy is None:
            return self
        return replace(self, gpu_energy=None, reason=self.reason or SHARED_ENERGY)


class _Track:
    """One device over the task's time."""

    def __init__(self) -> None:
        self.energy = Energy()
        self._time: int | None = None
        self._latest: float | None = None
        self._busy = self._watched = 0.0
        self._stretch: deque[tuple[int, float]] = deque()
        self._settled = False
        self.first_watts = self.last_watts = 0.0
        """The power at the first reading and at the last, or else the counter's rate over the nearest stretch."""

    def add(self, time_ns: int, reading: Reading) -> None:
        self.energy.add(time_ns, reading.power, reading.energy)
        self._follow_rate(time_ns, self.energy.joules() or 0.0)
        if reading.power is not None:
            self.last_watts = reading.power
            if self._time is None:
                self.first_watts, self._settled = reading.power, True
        if reading.utilization is not None:
            self._latest = reading.utilization
            # Utilization looks back, so a reading stands for the time since the one before.
            elapsed = 0 if self._time is None else time_ns - self._time
            self._busy += reading.utilization * elapsed
            self._watched += elapsed
        self._time = time_ns

    def _follow_rate(self, time_ns: int, joules: float) -> None:
        stretch = self._stretch
        stretch.append((time_ns, joules))
        while len(stretch) > 2 and time_ns - stretch[1][0] >= _STRETCH_NS:
            stretch.popleft()
        if elapsed := time_ns - stretch[0][0]:
            self.last_watts = max(0.0, joules - stretch[0][1]) / elapsed * 1e9
            if not self._settled:
                self.first_watts, self._settled = self.last_watts, elapsed >= _STRETCH_NS

    def utilization(self) -> float | None:
        return self._busy / self._watched if self._watched else self._latest


class GpuMeter:
    """Takes the two variables as the task's process had them when the task started; `None` is unset."""

    def __init__(self, cuda_visible_devices: str | None, cuda_device_order: str | None) -> None:
        self._value, self._order = cuda_visible_devices, cuda_device_order
        self._visible: frozenset[str] | None = None
        self._tracks: defaultdict[str, _Track] = defaultdict(_Track)
        self._used: set[str] = set()
        self._peak: int | None = None
        self._no_memory = UNUSED
        self._merged = 0

    def add(self, monotonic_ns: int, snapshot: Snapshot, share: Share) -> None:
        """Take in a snapshot just read, with the share of the task's process and its descendants."""
        for device, reading in snapshot.readings:
            self._tracks[device.uuid].add(monotonic_ns, reading)
        self._used.update(share.memory)
        self._merged = max(self._merged, share.merged)
        if None in share.memory.values():
            self._no_memory = NO_SIZE
        elif share.memory:
            self._peak = max(self._peak or 0, sum(filter(None, share.memory.values())))
        elif share.possible:
            self._eliminate(snapshot, share)

    def raise_peak(self, memory: int) -> None:
        """Take in what one of its processes held between two snapshots."""
        if self._peak is not None:
            self._peak = max(self._peak, memory)

    def _eliminate(self, snapshot: Snapshot, share: Share) -> None:
        """The memory is unknown, yet if the context can only be on one device, the task used that one."""
        if self._visible is None:
            ambiguous = _visible.indices_are_ambiguous(snapshot.inventory.gpus, self._value, self._order)
            chosen = _visible.select(snapshot.inventory, self._value)
            self._visible = frozenset(() if ambiguous or self._value is None else (d.uuid for d in chosen))
        # A subprocess may have a CUDA_VISIBLE_DEVICES of its own, outside the task's.
        possible = [(d, r) for d, r in share.possible if d.uuid in self._visible] or share.possible
        self._no_memory = NO_LIST if all(reading.processes is None for _, reading in possible) else SHARED
        if len(possible) == 1:
            self._used.add(possible[0][0].uuid)

    def rates(self) -> tuple[float, float]:
        """Watts near the first snapshot and near the last, for the two ends of the task that lie outside them."""
        tracks = [self._tracks[uuid] for uuid in self._used]
        return sum(track.first_watts for track in tracks), sum(track.last_watts for track in tracks)

    def usage(self) -> GpuUsage:
        used = sorted(self._used)
        busy = total([self._tracks[uuid].utilization() for uuid in used])
        utilization = None if busy is None else busy / len(used)
        energy = total([self._tracks[uuid].energy.joules() for uuid in used])
        # While its memory was summed with that of others, the task may have held more than it was ever seen to.
        peak, no_memory = (None, MERGED) if self._merged > (self._peak or 0) else (self._peak, self._no_memory)
        figures = ((peak, no_memory), (utilization, NO_UTILIZATION), (energy, NO_ENERGY))
        reason = next((why for figure, why in figures if figure is None), None)
        counted = min((self._tracks[uuid].energy.counted() for uuid in used), default=0.0)
        return GpuUsage(peak, utilization, energy, tuple(used), reason, counted)


def total(parts: list[float | None]) -> float | None:
    """A sum that lacks one of its parts is unknown, not smaller."""
    known = [part for part in parts if part is not None]
    return sum(known) if known and len(known) == len(parts) else None
