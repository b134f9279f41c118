"""Reads the kernel's counters at the edges of tasks, and decides which task they belong to.

A task that has the process to itself gets the process's counters. Otherwise each thread's own counters go to
the task running on it, and CPU that no such thread used (native workers, subprocesses) is split among the open
tasks by how busy each was. The peak mark belongs to the whole process, so it is folded into every open task
before it is reset.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from time import monotonic_ns

from instrument._capture.account import COROUTINE, GENERATOR, PLAIN, Account, Edge
from instrument._capture.lanes import Aside, Lane
from instrument._kernel import own, process
from instrument._kernel.process import Io
from instrument._kernel.tree import Descendants, Tree

# Splitting looks at every open task, so with many it waits until there is this much CPU for each.
_SPLIT_EVERY = 50e-6
_NO_IO = (0, 0, 0, 0)


class Ledger:
    def __init__(self, journal_bytes: Callable[[], int]) -> None:
        self.lock = threading.RLock()
        self.resets = False
        """Whether the peak mark may be reset, and can be."""
        self.process_peak = 0
        self.forks = 0
        self._journal_bytes = journal_bytes
        self._own: own.Own | None = None
        self._tree = Tree()
        self._local = threading.local()
        self._open: dict[Account, None] = {}
        self._alone: list[Account] = []
        self._lanes: set[Lane] = set()
        self._ours = [0, 0, 0, 0]
        self._our_children = (0.0, 0.0, 0)
        self._owned = self._split_up_to = self._split_at = 0.0
        self._other_io: Io | None = None
        self._io_lane: Lane | None = None

    def _lane(self) -> Lane:
        try:
            lane: Lane = self._local.lane
        except AttributeError:
            lane = self._local.lane = Lane(self._ours)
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
        with self.lock:
            lane = self._lane()
            before, io_before = own.reaped_usage(), self._process_io(lane)
            with Aside(lane):
                yield
            after, io_after = own.reaped_usage(), self._process_io(lane)
            user, system, faults = self._our_children
            self._our_children = (
                user + after[0] - before[0],
                system + after[1] - before[1],
                faults + after[3] - before[3],
            )
            for index in range(4) if io_before and io_after else ():
                self._ours[index] += io_after[index] - io_before[index]  # type: ignore[index]

    def open(self, account: Account, parent: Account | None) -> None:
        """The caller holds `lock`, as for `close`."""
        lane, edge = self._lane(), Edge()
        # Memory first and CPU last, so that the cost of looking is not the task's.
        if own.has_children():
            self._read_counters(edge, lane)
        else:
            edge.own = own.process_usage()
        self._read_memory(edge, lane)
        self._fold_mark(edge)
        account.exact = self._reset_mark(edge, lane)
        self._read_counters(edge, lane)
        self._charge(lane, fresh=True)
        self._split(edge, lane)
        edge.time = monotonic_ns()

        while parent is not None and parent not in self._open:
            parent = parent.parent
        account.parent, account.first = parent, edge
        account.home = account.loop_lane = lane
        account.stepped = account.kind != PLAIN
        if self._open:
            self._relate(account, lane)
        if not account.overlapped:
            self._alone.append(account)
        self._open[account] = None
        lane.stack.append(account)
        # A coroutine's thread stays spoken for between its steps: the loop's work is not to be split.
        self._host(lane, 2 if account.kind == COROUTINE else 1)

    def _relate(self, account: Account, lane: Lane) -> None:
        above, parent = set(), account.parent
        if parent is not None:
            parent.children += 1
        while parent is not None:
            if parent.is_open:
                above.add(parent)
            parent = parent.parent
        if len(above) < len(self._open):
            account.overlapped = True
            for other in self._alone:
                other.overlapped = other not in above
            self._alone = [other for other in self._alone if not other.overlapped]
        if lane.stack:
            top = lane.stack[-1]
            account.stepped = account.stepped or top.stepped
            # A block that is not above us, and still on this thread, has yielded without our seeing it.
            top.blurred = top.blurred or (top not in above and account.kind == PLAIN and top.kind == PLAIN)

    def close(self, account: Account) -> Edge:
        lane, edge = self._lane(), Edge()
        edge.time = monotonic_ns()
        self._read_counters(edge, lane)
        if len(self._open) > 1 or not account.has_process:
            self._charge(lane, fresh=True)
            self._split(edge, lane)
        first = account.first
        if edge.own[3] == first.own[3] and edge.own[3] and not (edge.children or first.children):
            # No page fault, so nothing has become resident.
            edge.resident, edge.resident_files, edge.memory = (
                first.resident,
                first.resident_files,
                first.memory,
            )
            edge.threads, account.exact = first.threads, True
        else:
            self._read_memory(edge, lane)
            if account.exact or (edge.mark or 0) > (first.mark or 0):
                account.peak, account.exact = max(account.peak, edge.mark or 0), edge.mark is not None

        stack = account.home.stack
        if stack and stack[-1] is account and account.home is lane:
            stack.pop()
        elif account in stack:
            for other in stack[stack.index(account) :]:
                other.blurred = True
            stack.remove(account)
        if account.running:
            self._host(account.home, -1)
        if account.kind == COROUTINE:
            self._host(account.loop_lane, -1)
        account.is_open = False
        del self._open[account]
        if not account.overlapped:
            self._alone.remove(account)
        if (parent := account.parent) is not None:
            parent.children -= 1
            parent.user += account.user
            parent.system += account.system
            parent.shared += account.shared
            parent.settled += account.user + account.system
            parent.add_io(account.io, _NO_IO)
            parent.blurred = parent.blurred or account.blurred
        return edge

    def suspend(self, account: Account) -> None:
        with self.lock:
            lane = self._step(account)
            if account in lane.stack:
                at = lane.stack.index(account)
                account.inside = tuple(lane.stack[at:])
                del lane.stack[at:]
                for each in account.inside:
                    each.running = False
                self._host(lane, -len(account.inside))

    def resume(self, account: Account) -> None:
        with self.lock:
            lane = self._step(account)
            for each in account.inside:
                if each.is_open:
                    each.running, each.home = True, lane
                    lane.stack.append(each)
                    self._host(lane, 1)
            account.inside = ()

    def _step(self, account: Account) -> Lane:
        lane = self._lane()
        # What other threads and children use between a generator's steps is its consumer's.
        if account.kind == GENERATOR:
            edge = Edge()
            self._read_counters(edge, lane)
            self._charge(lane, fresh=True)
            self._split(edge, lane)
        else:
            self._charge(lane, fresh=False)
        return lane

    def _host(self, lane: Lane, change: int) -> None:
        lane.hosted += change
        if lane.hosted > 0:
            self._lanes.add(lane)
        else:
            self._lanes.discard(lane)

    def _charge(self, lane: Lane, fresh: bool) -> None:
        """Give what this thread has used since it last looked to the task that is running on it."""
        user, system = own.thread_cpu(fresh=fresh)
        io = lane.read_io()
        if lane.stack:
            top = lane.stack[-1]
            top.user += user - lane.user
            top.system += system - lane.system
            top.add_io(io, lane.io)
        if lane.hosted:
            self._owned += user + system - lane.clock
        lane.user, lane.system, lane.clock, lane.io = user, system, user + system, io

    def _split(self, edge: Edge, lane: Lane) -> None:
        """Share out what has been used, since the last time, on no thread that runs a task."""
        self._split_io(edge, lane)
        total = edge.user + edge.system
        if not self._open:
            self._split_up_to, self._split_at = total - self._owned, total
            return
        if len(self._open) > 4 and total - self._split_at < _SPLIT_EVERY * len(self._open):
            return
        self._split_at = total
        for other in self._lanes:
            if other is not lane and (clock := own.other_thread_cpu(other.native_id)) is not None:
                self._owned += clock - other.clock
                other.clock = clock
        # The other threads ran on while we read files, so the process's figure must be as new as theirs.
        now = own.process_usage()
        rest = total + now[0] + now[1] - edge.own[0] - edge.own[1] - self._owned - self._split_up_to
        weights = {}
        for account in self._open:
            used = account.user + account.system
            home = account.home
            if home.stack and home.stack[-1] is account:
                used += home.clock - home.user - home.system
            if account.running or account.kind != GENERATOR:
                # Mostly by what it has just used. Among idle tasks, by what each did before, such as spawning.
                weights[account] = max(0.0, used - account.settled) + used * 0.01 + 1e-9
            account.settled = used
        if rest > 0:
            self._split_up_to += rest
            leaves = {account: weight for account, weight in weights.items() if not account.children} or weights
            whole = sum(leaves.values())
            for account, weight in leaves.items():
                account.shared += rest * weight / whole

    def _split_io(self, edge: Edge, lane: Lane) -> None:
        """The I/O of other threads and of children can be told only while one thread runs all the tasks."""
        a, b, before = edge.io, lane.io, self._other_io
        alone = not self._lanes or (len(self._lanes) == 1 and lane in self._lanes)
        self._other_io = (a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]) if a and b else None
        if before is not None and self._other_io != before and alone and self._io_lane is lane and self._open:
            newest = next(reversed(self._open))
            if not newest.overlapped and (newest.running or newest.kind != GENERATOR):
                newest.add_io(self._other_io, before)
        self._io_lane = lane

    def _reader(self) -> own.Own:
        if self._own is None:
            self._own = own.Own()
        return self._own

    def _disown_reads(self, lane: Lane) -> None:
        reader = self._reader()
        lane.disown(0, reader.spent)
        reader.spent = 0

    def _process_io(self, lane: Lane) -> Io | None:
        raw, ours = self._reader().io(), self._ours
        found = raw and (raw[0] - ours[0], raw[1] - ours[1], raw[2] - ours[2], raw[3] - ours[3])
        self._disown_reads(lane)
        return found

    def _read_counters(self, edge: Edge, lane: Lane) -> None:
        user = system = 0.0
        reaped = own.reaped_usage()
        if not own.has_children():
            edge.io, edge.children = self._process_io(lane), ()
        else:
            # A child that another thread reaps meanwhile moves from one sum to the other: then go again.
            for _ in range(3):
                with Aside(lane):
                    root = process.stat(os.getpid()) if process.proc_is_ours() else None
                    tree = self._tree.descendants(root) if root else Descendants()
                io, before, reaped = self._process_io(lane), reaped, own.reaped_usage()
                if reaped == before:
                    break
            user, system, edge.children = tree.user, tree.system, tree.alive
            edge.io = io and (io[0] + tree.io[0], io[1] + tree.io[1], io[2] + tree.io[2], io[3] + tree.io[3])
        edge.own = mine = own.process_usage()
        ours = self._our_children
        edge.reaped = reaped[0], reaped[1], reaped[2], reaped[3] - ours[2], 0, 0
        edge.user = mine[0] + reaped[0] - ours[0] + user
        edge.system = mine[1] + reaped[1] - ours[1] + system
        edge.forks = self.forks

    def _read_memory(self, edge: Edge, lane: Lane) -> None:
        reader, journal = self._reader(), self._journal_bytes()
        memory, mark = reader.memory(), reader.peak(edge.own[2])
        edge.threads = reader.threads()
        self._disown_reads(lane)
        if memory is not None:
            edge.memory = edge.resident = memory[0] - journal
            edge.resident_files = memory[1] - journal
            if edge.children:
                with Aside(lane):
                    if root := process.stat(os.getpid()):
                        edge.memory = max(edge.resident, self._tree.memory((root, *edge.children)) - journal)
        if mark is not None:
            edge.mark = mark - journal
            self.process_peak = max(self.process_peak, edge.mark)

    def _fold_mark(self, edge: Edge) -> None:
        if self.resets and edge.mark is not None:
            for account in reversed(self._open):
                if account.peak >= edge.mark:
                    break  # Older tasks have seen all that this one has.
                account.peak = edge.mark

    def _reset_mark(self, edge: Edge, lane: Lane) -> bool:
        """Whether the mark now stands at what is resident."""
        if edge.mark is None or edge.resident is None:
            return False
        if edge.mark <= edge.resident:
            return True
        if self.resets:
            self.resets = own.reset_peak()
            lane.disown(1, self.resets)
        return self.resets
