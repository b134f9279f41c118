"""The GPU child's life: read every device once per tick, record it, and tell each open task its figures."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from typing import Any

from instrument import _settings
from instrument._capture.usage.gpu import parse_request
from instrument._control import board
from instrument._control.board import Board, GpuSeen, Request, Seen
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded
from instrument._journal import format
from instrument._kernel.tree import Tree
from instrument._sampler.budget import Budget, Pace
from instrument._sampler.child import Wanted
from instrument._sampler.log import Log
from instrument._sampler.watched import state_of
from instrument.gpu._attribution import MERGED, UNUSED, Attribution, Share
from instrument.gpu._devices import Reading
from instrument.gpu._meter import GpuMeter
from instrument.gpu._probe import Probe, Snapshot

_LONGEST_NAP = 0.05
_SHORTEST_INTERVAL = 0.01
# The sensors move less often than this, so closer records would only repeat each other.
_RECORD_EVERY = 0.09
# The energy counter takes milliseconds of CPU to read, and all the rest microseconds. It is a running total, so it can
# be read less often. It gets this share of a core, and does not hold the other readings back.
_COUNTER_SHARE = 0.02
# Any call may spin in the driver for a while. No more seconds than this count against the budget, which makes a pause
# of a second. Utilization looks back no further, so a longer pause would leave it unknown.
_DEAREST_READING = 0.025
# An answer that is this late means that the readings have stopped.
_LATE = 3.0
# A tick that takes this long is stuck in the driver. The alarm ends this process, and the sampler forks another.
_STUCK = 60


def serve(control: Control, wanted: Wanted) -> None:
    _settings.update({"gpu": True})  # A program has asked, whatever the environment says.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(_STUCK)
    probe = Probe()
    if probe.read() is None:
        return
    gpus = _Gpus(control, probe)
    while wanted():
        signal.alarm(_STUCK)
        time.sleep(gpus.tick())


class _Gpus:
    def __init__(self, control: Control, probe: Probe) -> None:
        self._control = control
        self._probe = probe
        self._users: dict[str, _User] = {}
        self._at_edges: dict[int, int] = {}
        """By pid, the most memory that a process's own tasks have read since the last sample."""
        self._budget, self._pace = Budget(), Pace()
        self._log: Log | None = None
        self._recorded_at = self._counter_due = 0.0
        self._counters: dict[str, float | None] = {}
        """By UUID, each energy counter as it was last read."""

    def tick(self) -> float:
        """Read the devices if that is due, and return how long to sleep."""
        if time.monotonic() < self._budget.resume_at():
            return _SHORTEST_INTERVAL
        earlier = list(self._users.values())
        self._admit()
        # Read before the devices, so that no task is given a reading from before it began.
        asking = {user: user.board.requests() for user in self._users.values() if user.board.flag(board.GPU)}
        # After the requests, so that no task is given an edge from before it began. A process may have just left.
        self._take_edge_readings({*earlier, *self._users.values()})
        intervals = [request.interval for requests in asking.values() for request in requests]
        intervals += [user.board.number(at) for user in asking for at in (board.IDLE_INTERVAL, board.HOST_INTERVAL)]
        if not any(intervals):
            return _LONGEST_NAP
        interval = max(_SHORTEST_INTERVAL, min(filter(None, intervals)))
        if self._pace.take(interval, self._budget):
            self._sample(asking, interval)
        return min(_LONGEST_NAP, max(0.0, self._pace.due(interval, self._budget) - time.monotonic()))

    def _take_edge_readings(self, users: set[_User]) -> None:
        for user in users:
            if memory := int(user.board.number(board.GPU_EDGE_MEMORY)):
                user.board.set_number(board.GPU_EDGE_MEMORY, 0)
                self._at_edges[user.member.pid] = max(memory, self._at_edges.get(user.member.pid, 0))

    def _admit(self) -> None:
        known, self._users = self._users, {}
        for name in self._control.member_names():
            if name in known:
                self._users[name] = known[name]
            elif member := self._control.member(name):
                with contextlib.suppress(OSError, ValueError):  # It has just left.
                    self._users[name] = _User(member, Board(self._control.board_path(member), create=False))

    def _sample(self, asking: dict[_User, list[Request]], interval: float) -> None:
        cpu, began = time.process_time(), time.monotonic_ns()
        due = began / 1e9 >= self._recorded_at + _RECORD_EVERY
        snapshot, exempt = self._read_devices(may_read_counter=due)
        if snapshot is None:
            return
        now, shares = time.monotonic_ns(), {}
        at_edges, self._at_edges = self._at_edges, {}
        for user, requests in asking.items():
            with guarded("reading a process's GPU use"):
                user.raise_peaks(at_edges)
                shares[user] = user.share(snapshot)
                user.measure(requests, now, snapshot, shares[user])
        self._budget.charge(interval, cpu, exempt=exempt)
        self._budget.settle()
        good_until = max(self._pace.due(interval, self._budget), now / 1e9) + _LATE + (now - began) / 1e9
        for user in shares:
            user.note_sharing(_shares_a_device(user, shares), now / 1e9)
            user.answer(now / 1e9, good_until)
        if shares and due:
            self._recorded_at = began / 1e9
            self._record(now, snapshot, shares)

    def _read_devices(self, *, may_read_counter: bool) -> tuple[Snapshot | None, float]:
        """Also gives the seconds of CPU that are not to count against the budget."""
        cpu, began = time.process_time(), time.monotonic()
        with_counter = may_read_counter and began >= self._counter_due
        snapshot = self._probe.read(counter=with_counter)
        spent = time.process_time() - cpu
        if not with_counter:
            return snapshot, max(0.0, spent - _DEAREST_READING)
        self._counter_due = began + spent / _COUNTER_SHARE
        self._counters = {device.uuid: reading.energy for device, reading in snapshot.readings} if snapshot else {}
        return snapshot, spent

    def _record(self, now: int, snapshot: Snapshot, shares: dict[_User, Share]) -> None:
        everything = any(user.board.number(board.HOST_INTERVAL) for user in shares)
        used = {uuid for share in shares.values() for uuid in _devices_of(share)}
        parents = {gpu.index: gpu.uuid for gpu in snapshot.inventory.gpus}
        for device, reading in snapshot.readings:
            if not (everything or device.uuid in used):
                continue
            held = {user.member.journal: share.memory.get(device.uuid) for user, share in shares.items()}
            users = (user for user, share in shares.items() if device.uuid in _devices_of(share))
            pids = {pid for user in users for pid in user.holders_of(reading, snapshot)}
            values = {
                "uuid": device.uuid,
                "index": device.index,
                "name": device.name,
                "mig_index": device.mig_index,
                "parent": None if device.mig_index is None else parents[device.index],
                "utilization": reading.utilization,
                "memory_used": reading.memory_used,
                "memory_total": device.memory_total,
                "power": reading.power,
                "energy": reading.energy or self._counters.get(device.uuid),
                "temperature": reading.temperature,
                "process_memory": _known(held) or None,
                "pids": sorted(pids) or None,
                "process_count": None if reading.processes is None else len(reading.processes),
            }
            self._log = self._log or Log(next(iter(shares)).member, format.GPU_JOURNAL)
            self._log.write(format.facts(format.GPU, now, 0, _known(values)))
        if self._log is not None:
            self._log.check()


def _devices_of(share: Share) -> set[str]:
    return {*share.memory, *(device.uuid for device, _ in share.possible)}


def _shares_a_device(user: _User, shares: dict[_User, Share]) -> bool:
    """Whether a process of the run that is outside this one's tree is on one of its devices."""
    own = shares[user]
    devices = _devices_of(own)
    if not devices:
        return False
    for other, share in shares.items():
        if other.member.pid in user.pids:
            continue
        for uuid in devices & _devices_of(share):
            # An ancestor's share includes this one's, and shows another process only by being larger.
            if user.member.pid not in other.pids or share.memory.get(uuid) != own.memory.get(uuid):
                return True
    return False


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class _User:
    """One recording process with its descendants, and its open tasks."""

    def __init__(self, member: Member, shared: Board) -> None:
        self.member = member
        self.board = shared
        self.pids: set[int] = set()
        """As of the latest share."""
        self._tree = Tree()
        self._attribution = Attribution()
        self._tasks: dict[Request, _Task] = {}
        self._shared_at = -1.0

    def share(self, snapshot: Snapshot) -> Share:
        self.pids = set()
        if any(reading.processes != () for _, reading in snapshot.readings) and (root := state_of(self.member)):
            self.pids = {root.pid, *(state.pid for state in self._tree.descendants(root).alive)}
        return self._attribution.share(snapshot, self.pids)

    def holders_of(self, reading: Reading, snapshot: Snapshot) -> set[int]:
        """Its processes on this device. Where NVML's pids may not be ours, they are all those that hold a context."""
        if snapshot.pids_are_ours and reading.processes is not None:
            return self.pids.intersection(process.pid for process in reading.processes)
        return {pid for pid in self.pids if snapshot.client(pid).has_context}

    def note_sharing(self, is_sharing: bool, now: float) -> None:
        until = self.board.number(board.GPU_SHARED_UNTIL)
        if is_sharing:
            until, self._shared_at = math.inf, now
        elif until in (0, math.inf):
            until = self._shared_at
        self.board.set_number(board.GPU_SHARED_UNTIL, until)

    def raise_peaks(self, at_edges: dict[int, int]) -> None:
        """Before a sample. The tasks and the processes of the last one are those that were there at these edges."""
        highest = max((memory for pid, memory in at_edges.items() if pid in self.pids), default=0)
        for task in self._tasks.values():
            task.meter.raise_peak(highest)

    def measure(self, requests: list[Request], now: int, snapshot: Snapshot, share: Share) -> None:
        self._tasks = {request: self._tasks.get(request) or _Task(self.board, request, now) for request in requests}
        for task in self._tasks.values():
            task.meter.add(now, snapshot, share)

    def answer(self, read_at: float, good_until: float) -> None:
        for request, task in self._tasks.items():
            seen = task.seen(read_at, good_until, self._shared_at)
            if seen.reason != UNUSED:
                self.board.answer_gpu(request, seen)


class _Task:
    def __init__(self, shared: Board, request: Request, now: int) -> None:
        began, variables = parse_request(request.gpu)
        self.meter = GpuMeter(*variables)
        self._began = (began or now) / 1e9
        self._missed = now / 1e9 - self._began
        self._earlier = (shared.answered(request.slot, request.task) or Seen()).gpu

    def seen(self, read_at: float, good_until: float, shared_at: float) -> GpuSeen:
        usage, (first_watts, last_watts) = self.meter.usage(), self.meter.rates()
        if shared_at >= self._began:
            usage = usage.without_energy()
        peak, utilization = usage.peak_gpu_memory, usage.gpu_utilization
        if earlier := self._earlier:
            # The child before this one died in mid-task. Only the peak can be carried over the gap.
            devices = tuple(sorted({*earlier.devices, *usage.devices}))
            if MERGED in (earlier.reason, usage.reason):
                return GpuSeen(devices=devices)
            return GpuSeen(max(earlier.peak_gpu_memory or 0, peak or 0) or None, devices=devices)
        energy = None if usage.gpu_energy is None else usage.gpu_energy + first_watts * self._missed
        return GpuSeen(
            peak, utilization, energy, last_watts, read_at, good_until, usage.reason, usage.devices, usage.counted
        )
