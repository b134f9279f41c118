"""Reads the kernel's counters at the edges of tasks.

A task that has the process to itself gets the process's counters. While the open tasks are plain ones, nested on
one thread, that is all there is to it; otherwise `Sharing` decides what is whose. The peak mark belongs to the
whole process, so it is folded into every open task before it is reset.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from instrument._capture.core.primitives import *  # noqa: F403
from instrument._capture.usage.overlap import Sharing
from instrument._capture.usage.threads import Aside, Farewell, Lane, no_io
from instrument._capture.usage.totals import GENERATOR, PLAIN, Account, Edge
from instrument._control.board import RESETS, Board
from instrument._journal.format import OVERLAPPED
from instrument._kernel import process
from instrument._kernel.calls import *  # noqa: F403
from instrument._kernel.calls import IoReading
from instrument._kernel.own import Own
from instrument._kernel.tree import Descendants, Tree

# ruff: noqa: F405
# The mark comes from coarser counters than the resident size, so it can stand this far above it after a reset.
_SLACK = 512 << 10
_PATIENCE = 5.0


class Ledger:
    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._turns, self._stuck_at, self._last_thread = 0, -1, 0
        self._abandoned: list[Account] = []
        """Tasks that ended without the lock."""
        self.board: Board | None = None
        self.journal_bytes = 0
        """The resident memory that is our journal's."""
        self.resets = False
        """Whether the peak mark may be reset, and can be."""
        self._published_resets = False
        self.process_peak = 0
        self.forks = 0
        self._own: Own = None  # type: ignore[assignment]
        self._main: Lane = None  # type: ignore[assignment]
        self._tree = Tree(patience=0)
        self._local = threading.local()
        self._open: dict[Account, None] = {}
        self._innermost: Account | None = None
        self._sharing: Sharing | None = None
        self._ours = no_io()
        self._our_user = self._our_system = 0.0
        self._our_faults = 0
        self._has_proc = False

    def _start(self) -> None:
        """Put off until the first task, so that a program with only spans holds no descriptors."""
        if self.board is not None:
            # Kept where the sampler can take it out of its samples too.
            self._ours = self.board.own_io()
        self._main = Lane(os.getpid(), self._ours)
        self._own = Own()
        self._has_proc = process.proc_is_ours()

    def turn(self) -> Any:
        """`with ledger.turn():` is the lock, but gives up on a holder that gets nowhere.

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

    def _lane(self) -> Lane:
        try:
            lane: Lane = self._local.lane
        except AttributeError:
            thread = threading.get_native_id()
            lane = self._local.lane = self._main if thread == self._main.native_id else Lane(thread, self._ours)
            self._local.farewell = Farewell(lane)
        return lane

    def aside(self) -> Aside:
        """`with ledger.aside():` keeps our own I/O out of the open tasks."""
        return Aside(self._lane() if self._open else None)

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Keeps a short-lived child of ours out of the open tasks."""
        if not self._open:
            yield
            return
        with self.turn():
            lane = self._lane()
            before, io_before = reaped_usage(), self._process_io(lane)
            with Aside(lane):
                yield
            after, io_after = reaped_usage(), self._process_io(lane)
            if after.faults != before.faults or after.user + after.system != before.user + before.system:
                self._our_user += after.user - before.user
                self._our_system += after.system - before.system
                self._our_faults += after.faults - before.faults
                if not isnan(io_before.read + io_after.read):
                    self._ours[0] += int(io_after.read - io_before.read)
                    self._ours[1] += int(io_after.written - io_before.written)
                    self._ours[2] += int(io_after.disk_read - io_before.disk_read)
                    self._ours[3] += int(io_after.disk_written - io_before.disk_written)

    def open(self, account: Account, interval: float, per_task: bool, gpu: bytes) -> int:
        """Asks for samples at this `interval`, unless that is 0. Returns the process's peak so far."""
        with self.turn():
            if self._own is None:
                self._start()
            if self._abandoned:
                self._drop_abandoned()
            lane = account.home = self._lane()
            self._read_first(account, lane)
            parent = account.parent
            while parent is not None and parent not in self._open:
                parent = account.parent = parent.parent
            nested = account.kind == PLAIN and parent is self._innermost and (parent is None or parent.home is lane)
            try:
                account.is_open = True
                if nested and self._sharing is None:
                    self._innermost = account
                else:
                    for other in self._share(account).open(account):
                        other.note_sharing(OVERLAPPED)
                self._open[account] = None
                # Posted after the mark is reset, so that the sampler cannot give this task an older peak.
                if interval and self.board is not None:
                    account.slot = self.board.post(account.span_id, interval, per_task, gpu)
            except BaseException:
                self._drop(account)
                raise
        return self.process_peak

    def _read_first(self, account: Account, lane: Lane) -> None:
        edge = account.first = Edge.__new__(Edge)
        any_child = has_children()
        self._read_counters(edge, lane, any_child)
        self._read_own_usage(edge, False)
        self._read_memory(edge, lane)
        account.exact = edge.mark <= edge.resident + _SLACK
        if any_child or not account.exact:
            account.exact = account.exact or self._reset_mark(edge, lane)
            # Again, so that the cost of all this is not the task's.
            self._read_counters(edge, lane, any_child)
            self._read_own_usage(edge, False)
        if self.resets != self._published_resets and self.board is not None:
            self.board.set_flag(RESETS, self.resets)
            self._published_resets = self.resets
        cpu = thread_cpu(True)
        account.thread_user, account.thread_system, account.thread_io = cpu.user, cpu.system, lane.io_at(edge)

    def abandon(self, account: Account) -> None:
        """Forget a task whose edge was interrupted. Left open, it would overlap every later one."""
        self._abandoned.append(account)
        with self.turn():
            self._drop_abandoned()

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            self._drop(self._abandoned.pop())

    def _drop(self, account: Account) -> None:
        account.is_open, account.span = False, None
        self._open.pop(account, None)
        if self._sharing is not None:
            self._sharing.drop(account)
        self._stop_sharing_if_over()
        self._withdraw(account)

    def _withdraw(self, account: Account) -> None:
        if (slot := account.slot) and self.board is not None:
            account.slot = 0
            account.seen = self.board.withdraw(slot, account.span_id)

    def _stop_sharing_if_over(self) -> None:
        if self._sharing is None or self._sharing.is_over():
            self._sharing, self._innermost = None, next(reversed(self._open), None)

    def _share(self, newest: Account) -> Sharing:
        if self._sharing is None:
            self._sharing = Sharing(self._open, self._innermost or newest, self._main, self.board)
        return self._sharing

    def close(self, account: Account) -> Edge:
        edge, first = Edge.__new__(Edge), account.first
        with self.turn():
            self._read_own_usage(edge, True)
            lane = self._lane()
            self._read_counters(edge, lane, has_children())
            if self._sharing is None and account is self._innermost:
                del self._open[account]
                self._innermost = account.parent
            else:
                self._share(account).close(account, edge, lane)
                self._stop_sharing_if_over()
            account.is_open, account.span = False, None

            self._read_memory(edge, lane)
            if edge.mark > first.mark:
                account.peak, account.exact = max(account.peak, edge.mark), True
            elif edge.faults == first.faults and edge.faults:
                account.exact = True  # With no page fault, nothing has become resident.
            self._withdraw(account)
        return edge

    def suspend(self, account: Account) -> None:
        with self.turn():
            lane = self._lane()
            self._share(account).suspend(account, self._step_edge(account, lane), lane)

    def resume(self, account: Account) -> None:
        with self.turn():
            lane = self._lane()
            self._share(account).resume(account, self._step_edge(account, lane), lane)

    def _step_edge(self, account: Account, lane: Lane) -> Edge | None:
        # What other threads and children use between a generator's steps is its consumer's.
        if account.kind != GENERATOR:
            return None
        edge = Edge()
        self._read_counters(edge, lane, has_children())
        self._read_own_usage(edge, False)
        return edge

    def _process_io(self, lane: Lane) -> IoReading:
        found = self._own.io(self._ours)
        self._disown_reads(lane)
        return found

    def _disown_reads(self, lane: Lane) -> None:
        lane.disown(0, self._own.spent)
        self._own.spent = 0

    def _descendants(self, edge: Edge, lane: Lane) -> Descendants:
        with Aside(lane):
            root = process.stat(os.getpid()) if self._has_proc else None
            edge.blind = self._has_proc and root is None  # Such as with no descriptor to spare.
            return self._tree.descendants(root) if root else Descendants()

    def _read_own_usage(self, edge: Edge, ending: bool) -> None:
        """Call it on the task's side of the other counters. The CPU is read on the task's side of the clock."""
        if ending:
            mine, edge.time = process_usage(), clock()
        else:
            edge.time, mine = clock(), process_usage()
        edge.own_user, edge.own_system, edge.most_resident = mine.user, mine.system, mine.peak
        edge.faults, edge.voluntary, edge.involuntary = mine.faults, mine.voluntary, mine.involuntary

    def _read_counters(self, edge: Edge, lane: Lane, any_child: bool) -> None:
        """The I/O, and what children have used."""
        reaped, tree = reaped_usage(), None
        if any_child:
            # A child that another thread reaps meanwhile moves from one sum to the other: then go again.
            for _ in range(5):
                tree = self._descendants(edge, lane)
                io, faults, reaped = self._process_io(lane), reaped.faults, reaped_usage()
                if reaped.faults == faults:
                    break
        else:
            edge.blind, io = False, self._process_io(lane)
        edge.tree, edge.children, edge.forks = tree, 0, self.forks
        edge.reaped_peak, edge.reaped_faults = reaped.peak, reaped.faults - self._our_faults
        edge.others_user, edge.others_system = reaped.user - self._our_user, reaped.system - self._our_system
        edge.read, edge.written, edge.disk_read, edge.disk_written = io.read, io.written, io.disk_read, io.disk_written
        edge.own_io = io.read + io.written + io.disk_read + io.disk_written
        if tree is not None:
            edge.add_tree(tree)

    def _read_memory(self, edge: Edge, lane: Lane) -> None:
        own = self._own
        edge.journal = journal = self.journal_bytes
        resident, files = own.memory()
        edge.memory = edge.resident = resident - journal
        edge.resident_files = files - journal
        edge.mark = own.peak(edge.most_resident, edge.faults) - journal
        edge.threads, edge.child_marks = own.threads(edge.faults), None
        self._disown_reads(lane)
        if edge.mark > self.process_peak:
            self.process_peak = int(edge.mark)
        if edge.children and not isnan(resident):
            self._read_tree_memory(edge, lane)

    def _read_tree_memory(self, edge: Edge, lane: Lane) -> None:
        alive = edge.tree.alive if edge.tree else ()
        with Aside(lane):
            if root := process.stat(os.getpid()):
                edge.memory = max(edge.resident, self._tree.memory((root, *alive)) - self.journal_bytes)
            edge.child_marks = self._tree.marks(alive)

    def _reset_mark(self, edge: Edge, lane: Lane) -> bool:
        """Whether the mark now stands at what is resident."""
        if isnan(edge.mark) or not self.resets:
            return False
        own, journal = self._own, self.journal_bytes
        old = own.reset_peak()
        self._disown_reads(lane)
        if old is None:
            self.resets = False
            return False
        lane.disown(1, 1)
        old -= journal
        self.process_peak = max(self.process_peak, old)
        for account in reversed(self._open):
            if old > account.peak and not old <= account.first.mark:
                account.peak, account.exact = old, True
            elif account.peak >= old:
                break  # Older tasks have seen all that this one has.
        used = process_usage()
        edge.mark = own.peak(used.peak, used.faults) - journal
        self._disown_reads(lane)
        # A kernel that only imitates Linux may take the write and do nothing.
        return edge.mark != old
