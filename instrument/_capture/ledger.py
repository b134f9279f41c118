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
from collections.abc import Callable, Iterator
from threading import get_ident
from time import monotonic_ns
from typing import Any

from instrument._capture.account import GENERATOR, PLAIN, Account, Edge
from instrument._capture.lanes import Aside, Farewell, Lane
from instrument._capture.sharing import Sharing
from instrument._control.board import RESETS, Board
from instrument._kernel import process
from instrument._kernel.calls import *  # noqa: F403
from instrument._kernel.calls import Rusage
from instrument._kernel.own import Own
from instrument._kernel.process import Io
from instrument._kernel.tree import Descendants, Tree

# ruff: noqa: F405
# The mark comes from coarser counters than the resident size, so it can stand this far above it after a reset.
_SLACK = 512 << 10
_PATIENCE = 5.0


class Ledger:
    def __init__(self, journal_bytes: Callable[[], int]) -> None:
        self._lock: Any = threading.RLock()
        self._turns, self._stuck_at, self._last_thread = 0, -1, 0
        self.abandoned: list[tuple[Account, int, int]] = []
        """Tasks that ended without the lock, each with its slot and its span's id."""
        self.newly_overlapped: list[Account] = []
        """For the caller of `open` to take."""
        self.resets = False
        """Whether the peak mark may be reset, and can be."""
        self._published_resets = False
        self.process_peak = 0
        self.forks = 0
        self._journal_bytes = journal_bytes
        self._own: Own = None  # type: ignore[assignment]
        self._main: Lane = None  # type: ignore[assignment]
        self._board: Board | None = None
        self._tree = Tree(patience=0)
        self._local = threading.local()
        self._open: dict[Account, None] = {}
        self._innermost: Account | None = None
        self._sharing: Sharing | None = None
        self._ours: Any = [0, 0, 0, 0]
        self._our_user = self._our_system = 0.0
        self._our_faults = 0
        self._has_proc = False

    def _start(self, board: Board | None) -> None:
        """Put off until the first task, so that a program with only spans holds no descriptors."""
        if board is not None:
            # Kept where the sampler can take it out of its samples too.
            self._board, self._ours = board, board.own_io()
        self._main = Lane(os.getpid(), self._ours)
        self._own = Own()
        self._has_proc = process.proc_is_ours()

    def turn(self) -> Any:
        """`with ledger.turn():` is the lock, but gives up on a holder that gets nowhere.

        That may be a daemon thread, frozen as the interpreter exits, or one whose signal handler waits for us.
        """
        if (thread := get_ident()) != self._last_thread:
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
            if after != before:
                self._our_user += after[0] - before[0]
                self._our_system += after[1] - before[1]
                self._our_faults += after[3] - before[3]
                for index in range(4) if io_before and io_after else ():
                    self._ours[index] += io_after[index] - io_before[index]  # type: ignore[index]

    def open(self, kind: int, parent: Account | None, board: Board | None) -> Account:
        """The caller has its `turn`, as for `close`."""
        if self._own is None:
            self._start(board)
        if self.abandoned:
            self.drop_abandoned()
        lane, edge = self._lane(), Edge()
        any_child = has_children()
        self._read_counters(edge, lane, any_child, None)
        self._read_memory(edge, lane)
        exact = edge.mark is not None and edge.resident is not None and edge.mark <= edge.resident + _SLACK
        if any_child or not exact:
            exact = exact or self._reset_mark(edge, lane)
            # Again, so that the cost of all this is not the task's.
            self._read_counters(edge, lane, any_child, None)
        if self.resets != self._published_resets and board is not None:
            board.set_flag(RESETS, self.resets)
            self._published_resets = self.resets

        while parent is not None and parent not in self._open:
            parent = parent.parent
        account = Account(kind, parent, lane, edge)
        account.exact = exact
        account.thread_cpu = thread_cpu(True)
        account.thread_io = lane.io_at(edge.io)
        nested = kind == PLAIN and parent is self._innermost and (parent is None or parent.home is lane)
        try:
            if nested and self._sharing is None:
                self._innermost = account
            else:
                self.newly_overlapped += self._share(account).open(account)
            self._open[account] = None
        except BaseException:
            self.drop(account)
            raise
        return account

    def drop(self, account: Account) -> None:
        """Forget a task whose edge was interrupted. Left open, it would overlap every later one."""
        account.is_open, account.span = False, None
        self._open.pop(account, None)
        if self._sharing is not None:
            self._sharing.drop(account)
        self._stop_sharing_if_over()

    def drop_abandoned(self) -> None:
        while self.abandoned:
            account, slot, span = self.abandoned.pop()
            self.drop(account)
            if slot and self._board is not None:
                self._board.withdraw(slot, span)

    def _stop_sharing_if_over(self) -> None:
        if self._sharing is None or self._sharing.is_over():
            self._sharing, self._innermost = None, next(reversed(self._open), None)

    def _share(self, newest: Account) -> Sharing:
        if self._sharing is None:
            self._sharing = Sharing(self._open, self._innermost or newest, self._main, self._board)
        return self._sharing

    def close(self, account: Account) -> Edge:
        edge, first = Edge(), account.first
        mine, edge.time = process_usage(), monotonic_ns()
        lane = self._lane()
        self._read_counters(edge, lane, has_children(), mine)
        if self._sharing is None and account is self._innermost:
            del self._open[account]
            self._innermost = account.parent
        else:
            self._share(account).close(account, edge, lane)
            self._stop_sharing_if_over()
        account.is_open, account.span = False, None

        self._read_memory(edge, lane)
        if edge.mark is not None and first.mark is not None and edge.mark > first.mark:
            account.peak, account.exact = max(account.peak, edge.mark), True
        elif edge.own[3] == first.own[3] and edge.own[3]:
            account.exact = True  # With no page fault, nothing has become resident.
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
        self._read_counters(edge, lane, has_children(), None)
        return edge

    def _process_io(self, lane: Lane) -> Io | None:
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

    def _read_counters(self, edge: Edge, lane: Lane, any_child: bool, mine: Rusage | None) -> None:
        """Our own CPU is read on the task's side of the rest: last as it begins, and beforehand as it ends."""
        reaped = reaped_usage()
        if any_child:
            # A child that another thread reaps meanwhile moves from one sum to the other: then go again.
            for _ in range(5):
                tree = self._descendants(edge, lane)
                io, before, reaped = self._process_io(lane), reaped, reaped_usage()
                if reaped == before:
                    break
            user, system = tree.user, tree.system
            edge.tree, edge.children, edge.io = tree, len(tree.alive), io and process.plus(io, tree.io)
        else:
            user = system = 0.0
            edge.blind = False
            edge.tree, edge.children, edge.io = None, 0, self._process_io(lane)
        if mine is None:
            edge.time, mine = monotonic_ns(), process_usage()
        edge.own = mine
        edge.reaped_peak, edge.reaped_faults = reaped[2], reaped[3] - self._our_faults
        edge.user = mine[0] + reaped[0] - self._our_user + user
        edge.system = mine[1] + reaped[1] - self._our_system + system
        edge.forks = self.forks

    def _read_memory(self, edge: Edge, lane: Lane) -> None:
        own, journal = self._own, self._journal_bytes()
        memory, mark = own.memory(), own.peak(edge.own)
        edge.threads, edge.child_marks = own.threads(edge.own[3]), None
        self._disown_reads(lane)
        if memory is None:
            edge.memory, edge.resident, edge.resident_files = None, None, 0
        else:
            edge.memory = edge.resident = memory[0] - journal
            edge.resident_files = memory[1] - journal
            if edge.tree is not None and edge.tree.alive:
                with Aside(lane):
                    if root := process.stat(os.getpid()):
                        edge.memory = max(edge.resident, self._tree.memory((root, *edge.tree.alive)) - journal)
                    edge.child_marks = self._tree.marks(edge.tree.alive)
        if mark is None:
            edge.mark = None
        else:
            edge.mark = mark = mark - journal
            if mark > self.process_peak:
                self.process_peak = mark

    def _reset_mark(self, edge: Edge, lane: Lane) -> bool:
        """Whether the mark now stands at what is resident."""
        if edge.mark is None or not self.resets:
            return False
        own, journal = self._own, self._journal_bytes()
        old = own.reset_peak()
        self._disown_reads(lane)
        if old is None:
            self.resets = False
            return False
        lane.disown(1, 1)
        old -= journal
        self.process_peak = max(self.process_peak, old)
        for account in reversed(self._open):
            if old > max(account.first.mark or 0, account.peak):
                account.peak, account.exact = old, True
            elif account.peak >= old:
                break  # Older tasks have seen all that this one has.
        edge.mark = (own.peak(process_usage()) or 0) - journal
        self._disown_reads(lane)
        # A kernel that only imitates Linux may take the write and do nothing.
        return edge.mark != old
