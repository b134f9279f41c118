"""Asks at each step whether anything moved on this host, the cheapest evidence first, and keeps the log of pauses.

While threads reach other code, which the samples show at no further cost, nothing else is looked at. Where evidence is
missing the host counts as moving, so that no stall is ever made from nothing.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Mapping

from instrument._control.rendezvous import Member
from instrument._journal.movement import SHORTEST_PAUSE_NS, HostPause, MovementLog
from instrument._kernel import process, sockets
from instrument._kernel.allowance import Allowance
from instrument._sampler.movement.long_waits import LongWaitWatch
from instrument._sampler.movement.processes import ProcessWatch
from instrument._sampler.movement.snapshot import Snapshots
from instrument._sampler.movement.threads import Sample
from instrument._sampler.stack_targets import Target
from instrument._stacks.log import StackLog, Thread
from instrument._stacks.outside import SampledProcess

_SECOND = 1_000_000_000
# Of a core, for what has to be asked of the kernel or read from journals, and for snapshots.
_SHARE_FOR_LOOKING = 0.003
# Steps come four times a second, or once a second at worst. After a longer gap we were suspended ourselves.
_LONGEST_STEP_NS = 2 * _SECOND
# The reader may notice only this much later that a thread was woken by the end of a stop.
_WAKING_NS = 3 * _SECOND // 2
# Spans and sockets tell when they moved, so they are looked at only once a pause is about to be long enough to record.
_LOOK_CLOSER_AFTER_NS = _SECOND // 2
_WRITE_EVERY_NS, _WRITE_EVERY_NS_IF_SPOOLED = 4 * _SECOND // 10, 2 * _SECOND
# The other end of a wait may be found late, so a snapshot is taken again as the pause doubles, and at least so often.
_LONGEST_BETWEEN_SNAPSHOTS_NS = 600 * _SECOND


class MovementWatch:
    def __init__(self, member: Member, stacks: StackLog) -> None:
        began = time.time_ns()
        self._stacks = stacks
        self._log = MovementLog(member.folder, process.pid_space(), began)
        self._long_waits = LongWaitWatch(stacks, self._log)
        self._write_every = _WRITE_EVERY_NS if member.local == member.folder else _WRITE_EVERY_NS_IF_SPOOLED
        self._processes: dict[Target, ProcessWatch] = {}
        self._pause = HostPause(began, began)
        """Since the host last moved, until it was last looked at."""
        self._unread: str | None = None
        self._snapshots: Snapshots | None = None
        self._next_snapshot_after = SHORTEST_PAUSE_NS
        self._allowance = Allowance()
        self._stepped_at = began
        self._written_at = self._resumed_at = 0

    def step(self, targets: Collection[Target], sampled: Mapping[Target, SampledProcess], now: int) -> float:
        """Call it before the log of stacks is flushed. Returns the CPU seconds that came out of its own allowance."""
        wall = time.time_ns()
        earlier, self._stepped_at = self._stepped_at, wall
        if not 0 <= wall - earlier <= _LONGEST_STEP_NS:
            self._note_gap(wall, now)
        has_other_processes = self._follow(targets, sampled, now)
        advanced_at = self._step_threads(now)
        spent = 0.0
        if has_other_processes or advanced_at == now:
            self._note_movement(wall, wall)
        elif advanced_at and advanced_at + wall - now > self._pause.start:
            self._note_movement(advanced_at + wall - now, wall)
        elif self._allowance.is_open(_SHARE_FOR_LOOKING):
            began = time.thread_time()
            self._look(wall, now)
            spent = time.thread_time() - began
            self._allowance.spend(spent)
        if abs(wall - self._written_at) >= self._write_every:
            self._written_at = wall
            self._log.write(self._pause, self._unread, finished=False)
        return spent + self._long_waits.step(self._processes.values(), now, wall)

    def finish(self) -> None:
        self._log.write(self._pause, self._unread, finished=True)

    # What the samples show

    def _follow(self, targets: Collection[Target], sampled: Mapping[Target, SampledProcess], now: int) -> bool:
        """True if a process has started or ended."""
        known, self._processes = self._processes, {}
        by_pid = {target.pid: watch for target, watch in known.items()}
        has_changed = False
        for target in targets:
            watch = known.pop(target, None)
            if watch is None:
                parent = by_pid.get(target.followed.state.parent)
                is_chore = parent is not None and parent.started_as_a_chore(target.pid, now)
                watch = by_pid[target.pid] = ProcessWatch(target, now, is_chore=is_chore)
                has_changed |= not is_chore
            watch.sampled = sampled.get(target)
            self._processes[target] = watch
        return has_changed or any(watch.is_at_work(now) for watch in known.values())

    def _step_threads(self, now: int) -> int:
        """When one has advanced, or 0."""
        samples: dict[Thread, list[Sample]] = defaultdict(list)
        for thread, moment, stack, cause, _ in self._stacks.samples:
            samples[thread].append(Sample(moment, stack, cause))
        members = {target.pid for target in self._processes}
        parents = {target.followed.state.parent for target in self._processes}
        latest = 0
        for target, watch in self._processes.items():
            if now < self._resumed_at + _WAKING_NS:
                for each in watch.threads.values():
                    each.wakes.forget()
            advanced_at = watch.step_threads(now, samples, members, has_children=target.pid in parents)
            if watch.is_at_work(now):
                latest = max(latest, advanced_at)
        return latest

    # What takes a look

    def _look(self, wall: int, now: int) -> None:
        for watch in self._processes.values():
            watch.note_whether_it_ran(now)
        at_work = [watch for watch in self._processes.values() if watch.is_at_work(now)]
        # Each is asked, so that the next look starts from now for all of them.
        with_bytes = [watch for watch in at_work if watch.has_moved_bytes(now)]
        if with_bytes:
            self._note_movement(wall, wall)
        elif self._is_suspended():
            self._note_gap(wall, now)
        elif wall - self._pause.start < _LOOK_CLOSER_AFTER_NS:
            self._stand_still(wall, now)
        else:
            self._look_closer(at_work, wall, now)

    def _look_closer(self, at_work: list[ProcessWatch], wall: int, now: int) -> None:
        traffic = sockets.Traffic()
        times = (max(watch.last_span(now), watch.last_traffic(now, traffic)) for watch in at_work)
        moved_at = min(wall, max(times, default=0) + wall - now)
        unread = next(filter(None, map(_name_if_unread, at_work)), None)
        if unread is not None:
            self._note_movement(wall, wall)
            self._unread = unread
            return
        if moved_at > self._pause.start:
            self._note_movement(moved_at, wall)
        self._unread = None
        self._stand_still(wall, now)

    def _is_suspended(self) -> bool:
        """Ctrl-Z stops only a job's first processes, and a debugger only its Python. The rest then wait for those."""
        members = {target.pid for target in self._processes}
        first = [watch for target, watch in self._processes.items() if target.followed.state.parent not in members]
        pythons = [watch for watch in self._processes.values() if watch.sampled is not None]
        if all(watch.is_stopped() for watch in first):
            return True
        return bool(pythons) and all(watch.is_stopped() for watch in pythons)

    # The pause

    def _note_movement(self, moment: int, wall: int) -> None:
        pause = self._pause
        if pause.end <= moment:
            self._log.add(pause)
        else:
            self._log.add(HostPause(pause.start, moment, tuple(gap for gap in pause.gaps if gap[1] <= moment)))
        # The clock may have been set back, and pauses must stay in order.
        start = max(moment, pause.start)
        self._pause = HostPause(start, max(start, wall))
        self._unread = self._snapshots = None
        self._next_snapshot_after = SHORTEST_PAUSE_NS

    def _note_gap(self, wall: int, now: int) -> None:
        self._resumed_at = now
        if wall > self._pause.end:
            self._pause = self._pause.with_gap_until(wall)

    def _stand_still(self, wall: int, now: int) -> None:
        pause = self._pause = self._pause._replace(end=max(wall, self._pause.end))
        if self._snapshots is None:
            self._snapshots = Snapshots(self._stacks, self._processes.values(), now)
        elif pause.still_ns >= self._next_snapshot_after:
            self._next_snapshot_after = pause.still_ns + min(pause.still_ns, _LONGEST_BETWEEN_SNAPSHOTS_NS)
            self._log.write_snapshot(pause, self._snapshots.take(self._processes.values(), now))


def _name_if_unread(watch: ProcessWatch) -> str | None:
    """Of a Python process whose stacks are not being read. It could be going through any code."""
    if watch.sampled is not None:
        return None
    program = watch.program()
    return (program.name or "python") if program.python and not program.helper else None
