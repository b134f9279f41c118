"""The CPU and I/O that overlapping tasks cause on none of their own threads, and whose that is.

The kernel counts such work, but does not say for whom it was done. It is of two kinds:

- Subprocesses. Each goes to the task that started it, if an edge or the sampler saw which thread that was.
- Threads that run no task, such as those of BLAS or `asyncio.to_thread`, and the workers of an earlier pool.

Work with no known owner goes to a task only if no other could have caused it. Otherwise it goes to none, and is noted
as doubtful for each that could have. A task with more than a little of that has no figure.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from instrument._capture.usage.threads import TaskThread
from instrument._capture.usage.totals import GENERATOR, Edge, TaskTotals, nearest_open
from instrument._kernel import calls
from instrument._kernel.process import NO_IO, Io, minus, plus
from instrument._kernel.tree import Branch

if TYPE_CHECKING:
    from instrument._control.board import Board

# How much doubtful work a task can have and keep its figures: seconds, plus a share of its own CPU; and bytes.
_TOLERATED_CPU, _TOLERATED_SHARE, _TOLERATED_IO = 0.05, 0.03, 1 << 20
# Some of the work of other threads is nobody's, and raises no doubt. A thread takes a moment to start, and profilers
# and pollers use a small share of what the tasks do.
_THREAD_START, _BACKGROUND_SHARE = 0.001, 0.05
# Less than the barest way to start a subprocess, or to do I/O on a thread, costs on a fast machine.
_LEAST_CPU = 20e-6
# The sampler may have read a live subprocess a moment after our edge did, and so report this much more.
_SAMPLER_LEAD = 0.02
# A split looks at every open task. So with more than a few, it waits until there is this much new CPU for each.
_FEW_TASKS, _CPU_PER_TASK = 4, 50e-6


class Remainder:
    def __init__(self, tasks: Collection[TaskTotals], first: Edge, board: Board | None) -> None:
        """`tasks` is the caller's live collection of the open ones. Counting starts at the edge `first`."""
        self.threads: dict[TaskThread, None] = {}
        """The threads that are followed: those that run tasks or have run some. They work for no other task."""
        self._open = tasks
        self._board = board
        self._last = first
        # The part of the process's counters that is accounted for, by those threads or by earlier splits.
        self._accounted_cpu = first.own_user + first.own_system
        self._accounted_io = first.io
        self._threads_started = 0
        self._owners: dict[int, TaskTotals | None] = dict.fromkeys(_branches(first))
        """By the pid of each child process, the task that started it."""

    # What the tasks' threads do

    def follow(self, thread: TaskThread, clock: float, io: Io | None) -> None:
        self.threads[thread] = None
        thread.clock, thread.seen_io, thread.children = clock, io, b""
        thread.spawned = self._board.spawned(thread.native_id) if self._board else 0.0

    def stop_following(self, thread: TaskThread) -> None:
        self.threads.pop(thread, None)

    def note_thread(self, thread: TaskThread, clock: float, io: Io | None) -> None:
        """Account for what a thread has used up to these readings of its counters."""
        if thread not in self.threads:
            self.follow(thread, clock, io)
            self._threads_started += 1
            return
        self._accounted_cpu += clock - thread.clock
        thread.clock = clock
        if io is not None and io != thread.seen_io:
            if thread.seen_io is not None:
                self._account_for_io(minus(io, thread.seen_io))
            thread.seen_io = io
        spawned = self._board.spawned(thread.native_id) if self._board else 0.0
        if spawned != thread.spawned:
            self._note_sampled_subprocesses(thread, spawned)

    def _account_for_io(self, io: Io) -> None:
        if self._accounted_io is not None:
            self._accounted_io = plus(self._accounted_io, io)

    def _note_sampled_subprocesses(self, thread: TaskThread, spawned: float) -> None:
        """`spawned` is the sampler's running total of the CPU of this thread's subprocesses, which can restart."""
        more = spawned - thread.spawned if spawned > thread.spawned else spawned
        thread.spawned = spawned
        # A coroutine's subprocess runs on between its steps, so what is seen of it may fall in another task's step.
        if thread.stack and not (thread.stack[-1].stepped and thread.children):
            thread.stack[-1].sampled_subprocess_cpu += more

    def note_children(self, thread: TaskThread, children: bytes) -> None:
        """The thread's list of child processes has changed. Those that are new belong to the task running on it."""
        top = thread.stack[-1] if thread.stack else None
        for pid in set(children.split()) - set(thread.children.split()):
            if pid.isdigit():
                self._owners.setdefault(int(pid), top)
        thread.children = children

    def note_started_between(self, before: Edge, after: Edge, owner: TaskTotals) -> None:
        for pid in _branches(after).keys() - _branches(before).keys():
            self._owners[pid] = owner

    # What is left

    def split(self, edge: Edge, thread: TaskThread) -> None:
        """Assign what has been used, since the last split, on no followed thread. `edge` was just read on `thread`."""
        if edge.is_partial or not self._is_due(edge):
            return
        last, self._last = self._last, edge
        worker_cpu = self._read_worker_cpu(edge, thread)
        candidates = self._candidates()
        recent_cpu = {totals: _take_recent_cpu(totals) for totals in candidates}
        nobodys = _BACKGROUND_SHARE * sum(recent_cpu.values()) + _THREAD_START * self._threads_started
        self._threads_started = 0
        _assign_cpu(worker_cpu, candidates, nobodys)

        spawners: list[TaskTotals] = []
        io_may_be_older = False
        if edge.tree or last.tree or edge.reaped_faults != last.reaped_faults:
            io_may_be_older = self._has_reaped_unread_orphan(edge, last)
            spawners = self._split_subprocesses(edge, last, recent_cpu)

        io = self._take_unaccounted_io(edge)
        if io == NO_IO:
            return
        if io_may_be_older:
            _add_doubt(spawners or candidates, 0.0, max(io))
        elif spawners:
            _assign_io(io, spawners)
        elif len(candidates) == 1 and not candidates[0].overlapped:
            _assign_io(io, candidates)
        elif worker_cpu > _LEAST_CPU:
            # Without that CPU it was a followed thread's, from before we first read it or after we last did.
            _add_doubt(candidates, 0.0, max(io))

    def conclude(self, totals: TaskTotals, edge: Edge) -> None:
        """Withdraw those of an ending task's figures that may lack too much."""
        if totals.doubtful_cpu > _TOLERATED_CPU + _TOLERATED_SHARE * (totals.user + totals.system):
            totals.cpu_is_ambiguous = True
        if totals.doubtful_io > _TOLERATED_IO:
            totals.io = None
        if edge.tree and any(self._owner_of(child) is totals for child, _, _ in edge.tree.unread):
            totals.io = None

    def _is_due(self, edge: Edge) -> bool:
        if len(self._open) <= _FEW_TASKS:
            return True
        new_cpu = edge.user + edge.system - self._last.user - self._last.system
        return new_cpu >= _CPU_PER_TASK * len(self._open)

    def _candidates(self) -> list[TaskTotals]:
        """The innermost tasks that can have work going on. A suspended generator has none: that is its consumer's."""
        active = [totals for totals in self._open if totals.running or totals.kind != GENERATOR]
        return [totals for totals in active if not totals.open_children] or active

    def _read_worker_cpu(self, edge: Edge, thread: TaskThread) -> float:
        """The CPU that threads which are not followed have used since the last split."""
        others = [other for other in self.threads if other is not thread]
        io_has_moved = edge.io != self._accounted_io
        ios = [other.peek_io(thread) if io_has_moved else None for other in others]
        process_cpu = edge.own_user + edge.own_system
        if others:
            # The kernel brings a running thread's part of the process's figure up to date when its clock is read.
            for other in others:
                calls.other_thread_cpu(other.native_id)
            usage = calls.process_usage()
            process_cpu = usage.user + usage.system
        # The other threads run on meanwhile. Their clocks are read last, so none of their CPU passes for a worker's.
        clocks = [calls.other_thread_cpu(other.native_id) for other in others]

        all_were_read = True
        for other, clock, io in zip(others, clocks, ios, strict=True):
            if clock is not None:
                self.note_thread(other, clock, io)
            elif not other.stack:  # It has ended.
                self.note_thread(other, max(other.clock, other.last_clock or 0.0), None)
                self.stop_following(other)
            else:
                all_were_read = False
        # Where the system does not tell another task's CPU, that would pass for a worker's too.
        worker_cpu = max(0.0, process_cpu - self._accounted_cpu) if all_were_read else 0.0
        self._accounted_cpu += worker_cpu
        return worker_cpu

    def _take_unaccounted_io(self, edge: Edge) -> Io:
        total = edge.io
        if total is None or self._accounted_io is None or total == self._accounted_io:
            return NO_IO
        read, written, disk_read, disk_written = (max(0, count) for count in minus(total, self._accounted_io))
        io = read, written, disk_read, disk_written
        self._account_for_io(io)
        return io

    # Subprocesses

    def _owner_of(self, pid: int) -> TaskTotals | None:
        """If the task that started it has ended, an ancestor that is still open takes its place."""
        return nearest_open(self._owners.get(pid))

    def _has_reaped_unread_orphan(self, edge: Edge, last: Edge) -> bool:
        """All the I/O of a child that we could not read arrives as it is reaped, and may be an ended task's."""
        if last.tree is None:
            return False
        reaped = {child for child, _, _ in last.tree.unread} - _branches(edge).keys()
        return any(self._owner_of(child) is None for child in reaped)

    def _split_subprocesses(self, edge: Edge, last: Edge, recent_cpu: dict[TaskTotals, float]) -> list[TaskTotals]:
        """Assign their CPU. Returns the tasks to which any of their I/O that is not yet accounted for may belong."""
        candidates = list(recent_cpu)
        owned_cpu, ownerless_cpu = self._charge_live_subprocesses(edge, last)
        _assign_cpu(ownerless_cpu, candidates)
        spawners = dict.fromkeys(candidates if ownerless_cpu else ())

        vanished = {pid: self._owner_of(pid) for pid in self._owners.keys() - _branches(edge).keys()}
        for pid in vanished:
            del self._owners[pid]
        if edge.reaped_faults == last.reaped_faults:
            return list(spawners)

        suspects = self._whose_subprocess_ended(vanished.values())
        if any(owner is None and pid in _branches(last) for pid, owner in vanished.items()):
            suspects = list(dict.fromkeys([*suspects, *candidates]))
        elif not suspects:
            # Nothing saw it, so it was started since the last split, by a task that has run for long enough to do so.
            suspects = [totals for totals in candidates if recent_cpu[totals] > _LEAST_CPU] or candidates
        ended_cpu = _descendants_cpu(edge) - _descendants_cpu(last) - owned_cpu - ownerless_cpu
        _assign_ended_cpu(max(0.0, ended_cpu), suspects)
        return list(spawners | dict.fromkeys(suspects))

    def _charge_live_subprocesses(self, edge: Edge, last: Edge) -> tuple[float, float]:
        """Each child that is not yet reaped goes to its owner. Returns the CPU of those with an owner, and without."""
        tops = {thread.native_id: thread.stack[-1] for thread in self.threads if thread.stack}
        owned_cpu = ownerless_cpu = 0.0
        for pid, branch in _branches(edge).items():
            before = _branches(last).get(pid) or Branch(0)
            cpu = max(0.0, branch.cpu - before.cpu)
            top = tops.get(branch.thread)
            if top is not None and not top.stepped:
                top.sampled_subprocess_cpu -= cpu  # The sampler reports this too, and it must not count twice.
            self._owners.setdefault(pid, top)
            owner = self._owner_of(pid)
            if owner is None:
                ownerless_cpu += cpu
                continue
            owned_cpu += cpu
            owner.other_cpu += cpu
            owner.add_io(branch.io, before.io)
            self._account_for_io(minus(branch.io, before.io))
        return owned_cpu, ownerless_cpu

    def _whose_subprocess_ended(self, owners_of_vanished: Collection[TaskTotals | None]) -> list[TaskTotals]:
        """The tasks with a child that an edge saw and that is gone, or with more CPU sampled than edges have seen."""
        with_live_child = set(map(self._owner_of, self._owners))
        found = dict.fromkeys(owner for owner in owners_of_vanished if owner is not None)
        for totals in self._open:
            if totals.sampled_subprocess_cpu > (_SAMPLER_LEAD if totals in with_live_child else 0.0):
                found[totals] = None
        return list(found)


def _assign_cpu(seconds: float, suspects: list[TaskTotals], nobodys: float = 0.0) -> None:
    """The first `nobodys` seconds raise no doubt."""
    if len(suspects) == 1:
        suspects[0].other_cpu += seconds
    elif seconds > nobodys:
        _add_doubt(suspects, seconds - nobodys, 0)


def _assign_ended_cpu(seconds: float, suspects: list[TaskTotals]) -> None:
    """Of subprocesses that have been reaped, each task gets what the sampler saw. Their last moments are unseen."""
    for totals in suspects:
        sampled = min(seconds, max(0.0, totals.sampled_subprocess_cpu))
        totals.other_cpu += sampled
        totals.sampled_subprocess_cpu = 0.0
        seconds -= sampled
    _assign_cpu(seconds, suspects)


def _assign_io(io: Io, suspects: list[TaskTotals]) -> None:
    if len(suspects) == 1:
        suspects[0].add_io(io, NO_IO)
    else:
        _add_doubt(suspects, 0.0, max(io))


def _add_doubt(suspects: list[TaskTotals], seconds: float, size: int) -> None:
    """Their ancestors lack this work too, however many of the suspects are below each."""
    done: set[TaskTotals] = set()
    for suspect in suspects:
        totals: TaskTotals | None = suspect
        while totals is not None and totals not in done:
            done.add(totals)
            totals.doubtful_cpu += seconds
            totals.doubtful_io += size
            totals = nearest_open(totals.parent)


def _take_recent_cpu(totals: TaskTotals) -> float:
    """What the task has used on its own thread since it was last asked."""
    thread, used = totals.thread, totals.user + totals.system
    if thread.stack and thread.stack[-1] is totals:
        used += thread.clock - thread.user - thread.system  # Its thread has not charged it for this yet.
    recent, totals.cpu_at_last_split = used - totals.cpu_at_last_split, used
    return max(0.0, recent)


def _branches(edge: Edge) -> Mapping[int, Branch]:
    return edge.tree.branches if edge.tree else {}


def _descendants_cpu(edge: Edge) -> float:
    return edge.others_user + edge.others_system
