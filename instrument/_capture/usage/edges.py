"""Reads the kernel's counters at the edges of tasks.

A task that has the process to itself gets the process's counters. While the open tasks are plain ones, nested on
one thread, that is all there is to it; otherwise `Overlap` decides what is whose.
The kernel's peak mark gives a task's exact peak if the task begins at the mark or raises it. Otherwise an earlier
peak hides the task's own, and the sampler is asked to watch for spikes. Only if the user has asked for exact peaks
is the mark reset instead. It belongs to the whole process, so it is then first folded into every open task.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from math import inf, nan
from typing import Any

from instrument import _real
from instrument._capture.core.primitives import *  # noqa: F403
from instrument._capture.usage.asides import Aside, UnderWay, UnlockedAside, catch_up, give_way
from instrument._capture.usage.overlap import Overlap
from instrument._capture.usage.threads import TaskThread, ThreadExitHook, current_greenlet, no_io
from instrument._capture.usage.totals import GENERATOR, PLAIN, Edge, TaskTotals
from instrument._control.board import SPIKE_WATCH, Board
from instrument._journal.format import OVERLAPPED
from instrument._kernel import process
from instrument._kernel.calls import *  # noqa: F403
from instrument._kernel.calls import IoReading
from instrument._kernel.descendants import DescendantReader
from instrument._kernel.files import HAS_PROC, kibibytes, read
from instrument._kernel.own import Own
from instrument._kernel.tree import Descendants
from instrument._real import os

# ruff: noqa: F405
# The mark comes from coarser counters than the resident size, so it can stand this far above it after a reset.
_SLACK = 512 << 10
# A mark that is nearer than this to the resident size hides nothing that is worth watching for.
_WORTH_WATCHING = 4 << 20
_PATIENCE = 5.0
# Counters that another thread changes under us are read again, up to this many times.
_MOST_READINGS = 5
# The kernel adds up a process's counters thread by thread. So with more open tasks than this, an overlapped task reads
# only its own thread's. The process's may be this old, and its children may have used this much CPU, for each task.
_MANY_TASKS, _STALE_NS, _STALE_CPU = 16, 100_000, 50e-6
# A task that opens has nothing to collect yet, so for it they may be this many times older.
_AS_IT_OPENS = 20
_modules = sys.modules
_SPAWN_EVENTS = frozenset({"_winapi.CreateProcess", "os.spawn", "os.system"})


class EdgeReader:
    """The open tasks of one recorder, and the lock under which their edges are read."""

    def __init__(self) -> None:
        self._lock: Any = _real.thread.RLock()
        self._turns, self._stuck_at, self._last_thread = 0, -1, 0
        self._abandoned: list[TaskTotals] = []
        """Tasks that ended without the lock."""
        self.board: Board | None = None
        self.journal_bytes = 0
        """The resident memory that is our journal's."""
        self.resets = False
        """Whether the peak mark may be reset, and can be."""
        self.sampler_deadline = inf
        """Until then the sampler may still be starting. 0 once no task needs to wait for it."""
        self.process_peak = 0
        self.forks = 0
        self._own: Own = None  # type: ignore[assignment]
        self._main: TaskThread = None  # type: ignore[assignment]
        self._tree = DescendantReader()
        self._local = _real.thread._local()
        self._open: dict[TaskTotals, None] = {}
        self._hidden: set[TaskTotals] = set()
        """Those that began well below the mark, and so are watched for spikes."""
        self._innermost: TaskTotals | None = None
        self._overlap: Overlap | None = None
        self._ours = no_io()
        self._asides: UnderWay = set()
        self._our_user = self._our_system = 0.0
        self._our_faults = 0
        self._has_proc = self._counts_spawns = False
        self._last_full: Edge | None = None
        """The latest edge that is not partial."""
        self._reaped_cpu = 0.0

    def _start(self) -> None:
        """Put off until the first task, so that a program with only spans holds no descriptors."""
        if self.board is not None:
            # Kept where the sampler can take it out of its samples too.
            self._ours = self.board.own_io()
        self._main = TaskThread(os.getpid(), self._ours)
        self._own = Own()
        self._has_proc = process.proc_is_ours()
        if sys.platform == "win32":  # It keeps no record of children that have ended.
            self._counts_spawns = True
            sys.addaudithook(self._count_spawn)

    def _count_spawn(self, event: str, arguments: object) -> None:
        if event in _SPAWN_EVENTS:
            self.forks += 1

    def turn(self) -> Any:
        """`with edges.turn():` is the lock, but gives up on a holder that gets nowhere.

        That may be a daemon thread, frozen as the interpreter exits, or one whose signal handler waits for us.
        """
        if (thread := thread_id()) != self._last_thread:
            self._wait_for_holder()
            self._last_thread = thread
        self._turns += 1
        return self._lock

    def _wait_for_holder(self) -> None:
        if self._lock._is_owned():
            return
        try:
            while not self._lock.acquire(False):
                turns = self._turns
                if turns == self._stuck_at or sys.is_finalizing():
                    raise TimeoutError("another thread has stalled while starting or ending a task")
                if self._lock.acquire(timeout=_PATIENCE):
                    break
                self._stuck_at = turns
        finally:
            # Only `with` takes a lock in a way that KeyboardInterrupt cannot leave it held.
            if self._lock._is_owned():
                self._lock.release()

    def _thread(self) -> TaskThread:
        try:
            thread: TaskThread = self._local.thread
        except AttributeError:
            ident = _real.thread.get_native_id()
            thread = self._local.thread = self._main if ident == self._main.native_id else TaskThread(ident, self._ours)
            self._local.exit_hook = ThreadExitHook(thread)
        return thread

    def aside(self) -> Aside:
        """`with edges.aside():` keeps our own I/O out of the tasks, also out of one that opens meanwhile."""
        return Aside(None) if self._own is None else UnlockedAside(self._thread(), self._lock, self._asides)

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Keeps a short-lived child of ours out of the open tasks."""
        if not self._open:
            yield
            return
        with self.turn():
            thread = self._thread()
            before, io_before = reaped_usage(), self._process_io(thread)
            with Aside(thread):
                yield
            after, io_after = reaped_usage(), self._process_io(thread)
            if after.faults != before.faults or after.user + after.system != before.user + before.system:
                self._our_user += after.user - before.user
                self._our_system += after.system - before.system
                self._our_faults += after.faults - before.faults
                if not isnan(io_before.read + io_after.read):
                    self._ours[0] += int(io_after.read - io_before.read)
                    self._ours[1] += int(io_after.written - io_before.written)
                    self._ours[2] += int(io_after.disk_read - io_before.disk_read)
                    self._ours[3] += int(io_after.disk_written - io_before.disk_written)

    def open(self, totals: TaskTotals, interval: float, per_task: bool, gpu: bytes) -> int:
        """Asks for samples at this `interval`, unless that is 0. Returns the process's peak so far."""
        with self.turn():
            if self._own is None:
                self._start()
            if self._abandoned:
                self._drop_abandoned()
            thread = totals.thread = self._thread()
            if self._asides:
                give_way(self._asides, thread)
            parent = totals.parent
            while parent is not None and parent not in self._open:
                parent = totals.parent = parent.parent
            overlap = self._overlap
            if overlap is not None and self._may_read_partially(_AS_IT_OPENS) and overlap.will_count_by_thread(totals):
                self._read_partial_first(totals, thread)
            else:
                self._read_first(totals, thread)
            if "greenlet" in _modules:
                totals.greenlet = current_greenlet()
            nested = totals.kind == PLAIN and parent is self._innermost
            if nested and parent is not None:
                nested = parent.thread is thread and parent.greenlet == totals.greenlet
            try:
                totals.is_open = True
                if nested and self._overlap is None:
                    self._innermost = totals
                else:
                    for other in self._overlap_for(totals).open(totals):
                        other.note_sharing(OVERLAPPED)
                self._open[totals] = None
                if self.board is not None:
                    self._post(self.board, totals, interval, per_task, gpu)
            except BaseException:
                self._drop(totals)
                raise
        return self.process_peak

    def _post(self, board: Board, totals: TaskTotals, interval: float, per_task: bool, gpu: bytes) -> None:
        first = totals.first
        # The mark goes first, so that the sampler cannot give this task an older peak.
        if not isnan(first.mark):
            mark = int(first.mark)
            board.post_mark(mark + first.journal)
        if not interval:
            return
        totals.slot = board.post(totals.span_id, interval, per_task, gpu)
        if totals.exact or first.mark - first.resident < _WORTH_WATCHING:
            return
        self._hidden.add(totals)
        board.post_hidden_peaks(len(self._hidden))
        if not board.flag(SPIKE_WATCH):
            board.set_flag(SPIKE_WATCH, True)
            totals.wakes_sampler = True

    def would_hide_a_peak(self) -> bool:
        """Whether a task that opened now would have to be watched for spikes."""
        if self.resets or not HAS_PROC:
            return False
        # In turn, or another thread's task could open just now and be charged for this read.
        with self.turn(), self.aside():
            status = read("/proc/self/status")
        mark, resident = kibibytes(status, b"VmHWM:"), kibibytes(status, b"VmRSS:")
        return mark is not None and resident is not None and mark - resident >= _WORTH_WATCHING

    def _read_first(self, totals: TaskTotals, thread: TaskThread) -> None:
        edge = totals.first = Edge.__new__(Edge)
        any_child = has_children()
        self._read_counters(edge, thread, any_child)
        self._read_own_usage(edge, False)
        self._read_memory(edge, thread)
        totals.exact = edge.mark <= edge.resident + _SLACK
        resetting = self.resets and not totals.exact
        if resetting:
            totals.exact = self._reset_mark(edge, thread)
        if any_child or resetting:
            # Again, so that the cost of all this is not the task's.
            self._read_counters(edge, thread, any_child)
            self._read_own_usage(edge, False)
        cpu = thread_cpu(True)
        totals.thread_user, totals.thread_system, totals.thread_io = cpu.user, cpu.system, thread.io_at(edge)

    def _may_read_partially(self, patience: int) -> bool:
        """Whether the next edge may be partial."""
        full = self._last_full
        if len(self._open) <= _MANY_TASKS or full is None or not self._has_proc or self._counts_spawns:
            return False
        size, reaped = max(len(self._open), full.children), reaped_usage()
        ended = reaped.user + reaped.system - self._reaped_cpu
        return clock() - full.time < patience * size * _STALE_NS and ended < size * _STALE_CPU

    def _read_partial_first(self, totals: TaskTotals, thread: TaskThread) -> None:
        edge = totals.first = self._partial_edge(thread)
        totals.exact = edge.mark <= edge.resident + _SLACK
        cpu = thread_cpu(False)
        totals.thread_user, totals.thread_system, totals.thread_io = cpu.user, cpu.system, thread.read_io()

    def _partial_edge(self, thread: TaskThread) -> Edge:
        """Only its time and the process's own memory are read. The other counters are those of the last full edge."""
        edge, full, own = Edge.__new__(Edge), self._last_full, self._own
        assert full is not None
        edge.copy_counters(full)
        edge.time, edge.is_partial, edge.own_io = clock(), True, nan
        edge.journal = journal = self.journal_bytes
        resident, files = own.memory()
        edge.resident, edge.resident_files = resident - journal, files - journal
        edge.memory = edge.resident + (full.memory - full.resident)
        edge.mark = own.read_peak() - journal
        edge.threads = own.threads(0)
        self._disown_reads(thread)
        if edge.mark > self.process_peak:
            self.process_peak = int(edge.mark)
        return edge

    def abandon(self, totals: TaskTotals) -> None:
        """Forget a task whose edge was interrupted. Left open, it would overlap every later one."""
        self._abandoned.append(totals)
        with self.turn():
            self._drop_abandoned()

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            self._drop(self._abandoned.pop())

    def _drop(self, totals: TaskTotals) -> None:
        totals.is_open, totals.span = False, None
        self._open.pop(totals, None)
        if self._overlap is not None:
            self._overlap.drop(totals)
        self._end_overlap_if_over()
        self._withdraw(totals)

    def _withdraw(self, totals: TaskTotals) -> None:
        if (slot := totals.slot) and self.board is not None:
            if self._hidden:
                # In this order, so that it does no harm to be interrupted and come here again.
                self.board.post_hidden_peaks(len(self._hidden) - (totals in self._hidden))
                self._hidden.discard(totals)
            totals.slot = 0
            totals.seen = self.board.withdraw(slot, totals.span_id)

    def _end_overlap_if_over(self) -> None:
        if self._overlap is None or self._overlap.end_if_over():
            self._overlap, self._innermost = None, next(reversed(self._open), None)

    def _overlap_for(self, newest: TaskTotals) -> Overlap:
        if self._overlap is None:
            self._overlap = Overlap(self._open, self._innermost or newest, self._main, self.board)
        return self._overlap

    def close(self, totals: TaskTotals) -> Edge:
        first = totals.first
        with self.turn():
            edge = self._last_edge(totals)
            thread = self._thread()
            if self._overlap is None and totals is self._innermost:
                del self._open[totals]
                self._innermost = totals.parent
            else:
                self._overlap_for(totals).close(totals, edge, thread)
                self._end_overlap_if_over()
            totals.is_open, totals.span = False, None

            if not edge.is_partial:
                self._read_memory(edge, thread)
            edge.huge_pages = self._read_huge_pages(thread) if edge.reaped_peak > first.reaped_peak else 0
            if self._counts_spawns and edge.reaped_faults != first.reaped_faults:
                edge.blind = True
            rise = (edge.mark + edge.journal) - (first.mark + first.journal)  # As the kernel has it.
            if rise > 0:
                totals.peak, totals.exact = max(totals.peak, edge.mark), True
            elif rise < -_SLACK and not self.resets:
                totals.exact = False  # The program has reset the mark itself, and may have wiped a peak.
            elif edge.faults == first.faults and edge.faults and not edge.is_partial:
                totals.exact = True  # With no page fault, nothing has become resident.
            self._withdraw(totals)
        return edge

    def _last_edge(self, totals: TaskTotals) -> Edge:
        if totals.counts_by_thread and self._may_read_partially(1):
            return self._partial_edge(self._thread())
        edge = Edge.__new__(Edge)
        self._read_own_usage(edge, True)
        self._read_counters(edge, self._thread(), has_children())
        return edge

    def suspend(self, totals: TaskTotals) -> None:
        with self.turn():
            thread = self._thread()
            self._overlap_for(totals).suspend(totals, self._step_edge(totals, thread), thread)

    def resume(self, totals: TaskTotals) -> None:
        with self.turn():
            thread = self._thread()
            self._overlap_for(totals).resume(totals, self._step_edge(totals, thread), thread)

    def _step_edge(self, totals: TaskTotals, thread: TaskThread) -> Edge | None:
        # What other threads and children use between a generator's steps is its consumer's.
        if totals.kind != GENERATOR:
            return None
        if self._may_read_partially(1):
            return self._partial_edge(thread)
        edge = Edge()
        self._read_counters(edge, thread, has_children())
        self._read_own_usage(edge, False)
        return edge

    def _process_io(self, thread: TaskThread) -> IoReading:
        for _ in range(_MOST_READINGS):
            found = self._own.io(self._ours)
            self._disown_reads(thread)
            if not (self._asides and catch_up(self._asides, thread)):
                break
        return found

    def _disown_reads(self, thread: TaskThread) -> None:
        thread.disown(0, self._own.spent)
        self._own.spent = 0

    def _descendants(self, edge: Edge, thread: TaskThread) -> Descendants:
        with Aside(thread):
            root = process.stat(os.getpid()) if self._has_proc else None
            edge.blind = self._has_proc and root is None  # Such as with no descriptor to spare.
            return self._tree.descendants(root) if root else Descendants()

    def _read_own_usage(self, edge: Edge, ending: bool) -> None:
        """Call it last as a task begins and first as it ends, so that the other readings are not the task's CPU."""
        if ending:
            mine, edge.time = process_usage(), clock()
        else:
            edge.time, mine = clock(), process_usage()
        edge.own_user, edge.own_system, edge.most_resident = mine.user, mine.system, mine.peak
        edge.faults, edge.voluntary, edge.involuntary = mine.faults, mine.voluntary, mine.involuntary
        if self.board is not None:
            self.board.post_switches(edge.voluntary, edge.involuntary)

    def _read_counters(self, edge: Edge, thread: TaskThread, any_child: bool) -> None:
        """The I/O, and what children have used."""
        reaped, tree = reaped_usage(), None
        if any_child:
            # A child that another thread reaps meanwhile moves from one sum to the other: then go again.
            for _ in range(_MOST_READINGS):
                tree = self._descendants(edge, thread)
                io, faults, reaped = self._process_io(thread), reaped.faults, reaped_usage()
                if reaped.faults == faults:
                    break
        else:
            edge.blind, io = False, self._process_io(thread)
        edge.tree, edge.children, edge.forks, edge.is_partial = tree, 0, self.forks, False
        self._reaped_cpu = reaped.user + reaped.system
        edge.reaped_peak, edge.reaped_faults = reaped.peak, reaped.faults - self._our_faults
        edge.others_user, edge.others_system = reaped.user - self._our_user, reaped.system - self._our_system
        edge.read, edge.written, edge.disk_read, edge.disk_written = io.read, io.written, io.disk_read, io.disk_written
        edge.own_io = io.read + io.written + io.disk_read + io.disk_written
        if tree is not None:
            edge.add_tree(tree)
            if self._counts_spawns:
                edge.reaped_faults = self.forks - len(tree.branches)  # It changes whenever a child has ended.

    def _read_memory(self, edge: Edge, thread: TaskThread) -> None:
        own = self._own
        edge.journal = journal = self.journal_bytes
        resident, files = own.memory()
        edge.memory = edge.resident = resident - journal
        edge.resident_files = files - journal
        edge.mark = own.peak(edge.most_resident, edge.faults) - journal
        edge.threads, edge.child_marks = own.threads(edge.faults), None
        self._disown_reads(thread)
        if edge.mark > self.process_peak:
            self.process_peak = int(edge.mark)
        if edge.children and not isnan(resident):
            self._read_tree_memory(edge, thread)
        self._last_full = edge

    def _read_tree_memory(self, edge: Edge, thread: TaskThread) -> None:
        alive = edge.tree.alive if edge.tree else ()
        with Aside(thread):
            if root := process.stat(os.getpid()):
                edge.memory = max(edge.resident, self._tree.memory(root, alive) - self.journal_bytes)
            edge.child_marks = self._tree.marks(alive)

    def _read_huge_pages(self, thread: TaskThread) -> int:
        with Aside(thread):
            return kibibytes(read("/proc/self/smaps_rollup"), b"AnonHugePages:") or 0

    def _reset_mark(self, edge: Edge, thread: TaskThread) -> bool:
        """Whether the mark now stands at what is resident."""
        if isnan(edge.mark):
            return False
        own, journal = self._own, self.journal_bytes
        old = own.reset_peak()
        self._disown_reads(thread)
        if old is None:
            self.resets = False
            return False
        thread.disown(1, 1)
        old -= journal
        self.process_peak = max(self.process_peak, old)
        for totals in reversed(self._open):
            first = totals.first
            if old > totals.peak and not old + journal <= first.mark + first.journal:
                totals.peak, totals.exact = old, True
            elif totals.peak >= old:
                break  # Older tasks have seen all that this one has.
        used = process_usage()
        edge.mark = own.peak(used.peak, used.faults) - journal
        self._disown_reads(thread)
        # A kernel that only imitates Linux may take the write and do nothing.
        return edge.mark != old
