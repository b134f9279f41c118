"""One recording process, as the sampler sees it."""

from __future__ import annotations

import time
from collections.abc import Mapping

from instrument._control import board
from instrument._control.board import Board, Request, Seen
from instrument._control.rendezvous import Member
from instrument._journal import format, layout, model
from instrument._journal.model import Sample
from instrument._journal.processes import ProcessRecord
from instrument._kernel import cgroup, process
from instrument._kernel.attached import AttachedTree
from instrument._kernel.process import NO_IO, Io, ProcessStatus, Stat, plus
from instrument._kernel.tree import Tree
from instrument._kernel.waits import CpuWaits
from instrument._sampler import charges
from instrument._sampler.allocated import AllocatedMemory
from instrument._sampler.budget import Budget, Pace
from instrument._sampler.log import Log
from instrument._sampler.speed import SpeedProbe
from instrument._sampler.spikes import SpikeWatch


def state_of(member: Member) -> Stat | None:
    """None once the process has died."""
    state = process.stat(member.pid)
    return None if state is None or state.start != member.start or state.status == "zombie" else state


class _Switches:
    """Context switches of all threads, as a task's edges count them. `/proc` has them only for each live thread."""

    def __init__(self) -> None:
        self._threads: dict[int, ProcessStatus] = {}
        self._voluntary = self._involuntary = 0
        self._due = 0.0

    def read(self, root: Stat, main: ProcessStatus, at_edge: tuple[int, int]) -> tuple[int | None, int | None]:
        """`at_edge` was read before `main`. It includes threads that ended before they could be read."""
        if main.voluntary_switches is None:
            return None, None
        if (now := time.monotonic()) >= self._due:
            self._due = now + 0.005 * (root.threads - 1)  # Each thread is a file to read, so many are read less often.
            known, self._threads = self._threads, {root.pid: main} | process.other_threads(root)
            for thread, status in self._threads.items():
                before = known.get(thread) or ProcessStatus()
                self._voluntary += max(0, (status.voluntary_switches or 0) - (before.voluntary_switches or 0))
                self._involuntary += max(0, (status.involuntary_switches or 0) - (before.involuntary_switches or 0))
            self._voluntary, self._involuntary = max(self._voluntary, at_edge[0]), max(self._involuntary, at_edge[1])
        return max(self._voluntary, at_edge[0]), max(self._involuntary, at_edge[1])


class Watched:
    def __init__(self, member: Member, shared: Board, speed: SpeedProbe) -> None:
        self.member = member
        self.board = shared
        self.interval = float(member.settings["interval"])
        self.pace = Pace(light=True)
        self.alive_at = self.tree_memory = self.resident = 0
        self.job = charges.join(member)
        self.spikes = SpikeWatch(member.pid, shared)
        self._tree = Tree()
        self._attached = member.attached and AttachedTree(*member.attached, without=member.pid)
        self._waits = CpuWaits()
        self._speed = speed
        self._allocated = AllocatedMemory()
        self._cpu = 0.0, 0.0
        self._io = NO_IO
        self._switches = _Switches()
        self._seen: dict[int, Seen] = {}
        self._told: tuple[list[Request], Seen] = [], Seen()

    def state(self) -> Stat | None:
        now, state = time.monotonic_ns(), state_of(self.member)
        if state is not None:
            self.alive_at = now
            if state.resident:
                self.resident = state.resident
        return state

    def wants_gpu(self) -> bool:
        """With `sampler="off"` nothing asks for samples, and so NVML is not started."""
        if not self.board.flag(board.GPU):
            return False
        return any(map(self.board.number, (board.IDLE_INTERVAL, board.HOST_INTERVAL, board.SLOTS)))

    def sample(self, requests: list[Request], log: Log, interval: float, pace: Pace, budget: Budget) -> None:
        """Take a sample, and charge it to `budget`."""
        cpu, on_arenas = time.process_time(), AllocatedMemory.cpu_spent()
        self._take_sample(requests, log, interval, pace.slowed)
        budget.charge(interval, cpu, pace.light, exempt=AllocatedMemory.cpu_spent() - on_arenas)

    def _take_sample(self, requests: list[Request], log: Log, interval: float, slowed: bool) -> None:
        """Record the process and its descendants, and tell the tasks in `requests`, which were read before."""
        now, pid = time.monotonic_ns(), self.member.pid
        if (root := self.state()) is None:
            return
        if self._attached and not requests:
            return
        if self._attached and not self.tree_memory:
            self._attached.count_from_now()  # Its task has just begun.
        (user, system), io, at_edge = process.cpu(root), self._read_io(), self.board.switches()
        status = process.status(pid)
        voluntary, involuntary = self._switches.read(root, status, at_edge)
        tree = self._attached.read() if self._attached else self._tree.descendants(root)
        self.pace.light = not tree.alive
        for thread, seconds in tree.grown.items():
            self.board.add_spawned(thread, seconds)
        if root.resident == 0:
            return  # It is dying, and has already given its memory back.
        journal = int(self.board.number(board.MAPPED))
        resident, children, threads = root.resident - journal, len(tree.alive), root.threads
        peak = self._peak_since_latest_task(status, resident, journal)
        watched_spike = self.spikes.note_sample(resident)
        if self.board.flag(board.DESCENDANTS_ONLY):
            # Until the child has called `exec`, it has its parent's memory.
            if not tree.alive or (len(tree.alive) == 1 and tree.alive[0].forked and not self._attached):
                return
            members = tree.alive
            user, system = root.reaped_user, root.reaped_system
            memory, peak, children, threads = self._tree.memory(members), None, children - 1, tree.alive[0].threads
        else:
            members = root, *tree.alive
            memory = self._tree.memory(members) - journal
        if self._attached:
            user, system, io = 0.0, 0.0, NO_IO if self._attached.has_io else None
            if not self.tree_memory:
                # The first reading takes the peak marks for spikes, and these are from before we came.
                self.job.read(pid, self._tree, members, interval, 0)
        self.tree_memory, facts = memory, self.member.facts
        total = min(filter(None, (facts.get("memory_limit"), facts.get("memory_total"))), default=None)
        user, system = self._steady(user + tree.user, system + tree.system)
        read, written, disk_read, disk_written = plus(io, tree.io) if io else [None] * 4
        above_resident = self.job.read(pid, self._tree, members, interval, watched_spike)
        self._speed.note_tree(self.member.name, members)
        sample = Sample(
            "",
            now,
            cpu_user=user,
            cpu_system=system,
            memory=memory,
            read_bytes=read,
            write_bytes=written,
            disk_read_bytes=disk_read,
            disk_write_bytes=disk_written,
            children=children,
            threads=threads,
            resident_memory=resident,
            voluntary_switches=voluntary,
            involuntary_switches=involuntary,
            virtual_memory=root.virtual,
            peak_memory=peak,
            memory_percent=100 * memory / total if total else None,
            status=root.status,
            nice=root.nice,
            current_cpu=root.current_cpu,
            throttled_time=cgroup.throttled_time(facts.get("cpu_cgroup")),
            interval=interval,
            slowed=slowed,
            highest_memory=memory + above_resident,
            reserved_memory=self._allocated.read(members),
            **self._waits.read(members, now),
            **self._speed.sample_fields,
            **self.job.sample_fields,
        )
        number = layout.journal_number(self.member.journal)
        log.write(format.numbers(format.SAMPLE, now, number, model.sample_numbers(sample)))
        self._answer(requests, Seen(max(memory, peak or 0), children, threads))

    def _peak_since_latest_task(self, status: ProcessStatus, resident: int, journal: int) -> int | None:
        """Of the process alone. Unlike the kernel's mark, it is true of every task that is open."""
        if not (mark_at_open := self.board.mark_at_open()):
            return None
        if status.peak and status.peak > mark_at_open:
            return status.peak - journal
        return max(resident, self.spikes.peak_of_every_task() if self.spikes.is_on() else 0)

    def _read_io(self) -> Io | None:
        """Without the recorder's own reads and writes, as in a task's first record."""
        if (io := process.io(self.member.pid)) is None:
            return None
        # Ours may have grown between the two readings, and a total must not fall.
        a, b, c, d = (max(n - ours, last) for n, ours, last in zip(io, self.board.own_io(), self._io, strict=True))
        self._io = a, b, c, d
        return self._io

    def _steady(self, user: float, system: float) -> tuple[float, float]:
        """The sum is exact, but its split is an estimate that wavers. A total that falls looks like a restart."""
        total, (last_user, last_system) = user + system, self._cpu
        if total >= last_user + last_system - 1e-6:
            system = max(last_system, min(system, total - last_user))
            user = max(last_user, total - system)
        self._cpu = user, system
        return self._cpu

    def _answer(self, requests: list[Request], now: Seen) -> None:
        told, least = self._told
        if requests == told and least.raised_to(now) == least:
            return
        self._told = requests, now
        known, self._seen = self._seen, {}
        raised: dict[Seen, Seen] = {}  # A thousand tasks have seen much the same.
        for request in requests:
            # After a restart, go on from what the previous sampler had seen.
            before = known.get(request.task) or Seen().raised_to(
                self.board.answered(request.slot, request.task) or Seen()
            )
            if (seen := raised.get(before)) is None:
                seen = raised[before] = before.raised_to(now)
            self._seen[request.task] = seen
            if seen != before:
                self.board.answer(request, seen)

    def record_death(self, wall_offset: int, end: ProcessRecord | None, vitals: Mapping[str, object]) -> None:
        """Store what was seen, beside its journal. `end` is from the list of processes, if that has its end."""
        if self.board.flag(board.EXITED) or self.board.flag(board.CLOSED):
            return
        death = {
            "time": self.alive_at and self.alive_at + wall_offset,
            "cause": "oom_killed" if end is not None and end.oom else "killed",
            "status": end and end.status,
            "replaced": state_of(self.member) is not None,  # It lives on, so it has called `exec`.
            "gpu": self._last_gpu_figures(),
        }
        layout.write_json(layout.death_path(self.member.folder, self.member.journal), death | dict(vitals))

    def _last_gpu_figures(self) -> dict[str, tuple[float | str | None, ...]]:
        """By the span id of each task that was open on a GPU."""
        answers = {r.task: self.board.answered(r.slot, r.task) for r in self.board.requests()}
        return {f"{task:016x}": s.gpu.at(self.alive_at / 1e9).for_death() for task, s in answers.items() if s and s.gpu}
