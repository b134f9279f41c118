"""Decides which task used what, while tasks overlap or run step by step.

Each thread's own counters go to the task that is running on it, and a subprocess goes to the task that started it.
What is left, such as the work of native threads, is split by a guess while it is small, and is otherwise unknown.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from instrument._capture.usage.threads import TaskThread
from instrument._capture.usage.totals import GENERATOR, PLAIN, Edge, TaskTotals
from instrument._kernel import calls
from instrument._kernel.process import NO_IO, Io, minus, plus
from instrument._kernel.tree import Branch

if TYPE_CHECKING:
    from instrument._control.board import Board

# Splitting looks at every open task, so with many it waits until there is this much CPU for each.
_SPLIT_EVERY = 50e-6
# What a subprocess is taken to have used between our last look at it and its end. Only a weight.
_LAST_STRETCH = 0.05
# About what it costs a thread to start a subprocess and wait for it.
_SPAWN_COST = 0.002
# Less than the barest way to do so costs on a fast machine.
_LEAST_SPAWN_COST = 20e-6
_MUCH_IO = 1 << 20
# Threads that run no task are never quite idle: they start up, or profile and poll beside busy tasks.
_THREAD_START, _BACKGROUND = 0.001, 0.05


class Overlap:
    def __init__(
        self, tasks: dict[TaskTotals, None], innermost: TaskTotals, main: TaskThread, board: Board | None
    ) -> None:
        """`tasks` are the open tasks, so far all nested. We go on as if we had begun with the innermost."""
        self._open = tasks
        self._alone = list(tasks)
        self._board = board
        self._last = first = innermost.first
        # What was used on the threads in `_threads`, and what else has been given out. The rest is still to be split.
        self._given = first.own_user + first.own_system
        self._given_io = first.io
        self._doubt: dict[TaskTotals, float] = {}
        """CPU that may be this task's or another's, with nothing to tell which."""
        self._io_doubt: dict[TaskTotals, int] = {}
        """Likewise, bytes."""
        self._owners: dict[int, TaskTotals | None] = dict.fromkeys(_branches(first))
        self._places = {totals: (depth, depth) for depth, totals in enumerate(tasks, 1)}
        """For each open task, its number in the order of opening, and how many tasks at most are it or above it."""
        self._opened = len(tasks)
        for totals in tasks:
            totals.user = totals.system = totals.shared = totals.settled = totals.claim = 0.0
            totals.io, totals.children = NO_IO, 0
        for outer, inner in itertools.pairwise(tasks):
            outer.user, outer.system = inner.first.user - outer.first.user, inner.first.system - outer.first.system
            outer.settled, outer.children = outer.user + outer.system, 1
            outer.add_io(inner.first.io, outer.first.io)
            self._owners |= dict.fromkeys(_branches(inner.first).keys() - _branches(outer.first).keys(), outer)

        thread = innermost.home
        thread.stack = list(tasks)
        thread.user, thread.system = innermost.thread_user, innermost.thread_system
        thread.io = innermost.thread_io
        self._threads: dict[TaskThread, None] = {}
        """The threads that run tasks or have run some. They are not anyone's workers."""
        self._admit(thread, thread.user + thread.system, thread.io)
        # Nor is the main thread.
        if main is not thread and (clock := calls.other_thread_cpu(main.native_id)) is not None:
            self._admit(main, clock, None)

    def _admit(self, thread: TaskThread, clock: float, io: Io | None) -> None:
        self._threads[thread] = None
        thread.clock, thread.seen_io, thread.children = clock, io, b""
        thread.spawned = self._board.spawned(thread.native_id) if self._board else 0.0

    def is_over(self) -> bool:
        """Whether the open tasks are once more plain ones, nested on one thread."""
        if len(self._alone) != len(self._open):
            return False
        if self._alone and (self._alone[-1].stepped or self._alone[-1].home.stack != self._alone):
            return False
        if any(one.stepped for one in self._alone):
            return False
        for thread in self._threads:
            thread.stack = []
        return True

    def needs_no_totals(self, totals: TaskTotals) -> bool:
        """Whether a task that is about to open is sure to be charged by its thread's counters, not the process's."""
        return totals.kind != PLAIN or self._place(totals.parent)[1] < len(self._open)

    def _place(self, totals: TaskTotals | None) -> tuple[int, int]:
        return (0, 0) if totals is None else self._places[totals]

    def _count_above(self, parent: TaskTotals | None) -> int:
        """The open tasks above a new one. It may be too high, but is their whole number only if they all are."""
        if self._alone and self._alone[-1] is parent is next(reversed(self._open)):
            return len(self._open)
        if (most := self._place(parent)[1]) < len(self._open):
            return most
        return len(_from(parent))

    def open(self, totals: TaskTotals) -> list[TaskTotals]:
        """Returns the tasks that have become overlapped."""
        thread, edge = totals.home, totals.first
        cpu = calls.Cpu(totals.thread_user, totals.thread_system)
        self._charge(thread, cpu, totals.thread_io, edge.tree is not None or edge.rough)
        self._split(edge, thread)
        if (parent := totals.parent) is not None:
            parent.children += 1
        above = self._count_above(parent)
        self._opened += 1
        self._places[totals] = self._opened, above + 1
        overlapped = []
        if above < len(self._open):
            overlapped.append(totals)
            # A task that is alone is above all that opened after it, and below all that opened before.
            while self._alone and self._places[self._alone[-1]] > self._place(parent):
                overlapped.append(self._alone.pop())
            for each in overlapped:
                each.overlapped = True
        else:
            self._alone.append(totals)
        if thread.stack:
            top = thread.stack[-1]
            totals.stepped = totals.stepped or top.stepped
            # A block that is not above us, and still on this thread, has yielded without our seeing it.
            if top is not parent and totals.kind == PLAIN and top.kind == PLAIN and not top.blurred:
                top.blurred = top not in _from(parent)
        thread.stack.append(totals)
        return overlapped

    def close(self, totals: TaskTotals, edge: Edge, thread: TaskThread) -> None:
        self._look(edge, thread)
        stack = totals.home.stack
        if stack and stack[-1] is totals and totals.home is thread:
            stack.pop()
        elif totals.running:
            at = stack.index(totals)
            # Those above it were opened while it had yielded, and it came back while they had.
            for other in stack[at:] if not (totals.blurred and stack[-1].blurred) else ():
                other.blurred = True
            del stack[at]
        if edge.tree and any(_nearest_open(self._owners.get(child)) is totals for child, _, _ in edge.tree.unread):
            totals.io = None
        del self._open[totals], self._places[totals]
        if self._doubt.pop(totals, 0.0) > 0.05 + 0.03 * (totals.user + totals.system):
            totals.blurred = True
        if self._io_doubt.pop(totals, 0) > _MUCH_IO:
            totals.io = None
        if self._alone and self._alone[-1] is totals:
            self._alone.pop()
        elif not totals.overlapped:
            self._alone.remove(totals)
        # Ended tasks are cut out, or one that starts its own successor would build a chain without end.
        parent = totals.parent = _nearest_open(totals.parent)
        if parent is not None:
            parent.children += totals.children - 1
            parent.user += totals.user
            parent.system += totals.system
            parent.shared += totals.shared
            parent.settled += totals.user + totals.system
            parent.add_io(totals.io, NO_IO)
            parent.blurred = parent.blurred or totals.blurred
            if parent.home is not thread and not (stack or totals.overlapped or totals.stepped):
                self._threads.pop(thread, None)  # This thread works for the parent, and may go on to do so.

    def drop(self, totals: TaskTotals) -> None:
        self._doubt.pop(totals, None)
        self._io_doubt.pop(totals, None)
        self._places.pop(totals, None)
        for tasks in (totals.home.stack, self._alone):
            if totals in tasks:
                tasks.remove(totals)
        if (parent := _nearest_open(totals.parent)) is not None:
            parent.children = sum(_nearest_open(other.parent) is parent for other in self._open)

    def suspend(self, totals: TaskTotals, edge: Edge | None, thread: TaskThread) -> None:
        self._look(edge, thread)
        if totals.running and totals.home is thread:
            at = len(thread.stack) - 1 if thread.stack[-1] is totals else thread.stack.index(totals)
            totals.inside = tuple(thread.stack[at:])
            del thread.stack[at:]
            for each in totals.inside:
                each.running = False

    def resume(self, totals: TaskTotals, edge: Edge | None, thread: TaskThread) -> None:
        self._look(edge, thread)
        for each in totals.inside:
            if each.is_open:
                each.running, each.home = True, thread
                thread.stack.append(each)
        totals.inside = ()

    def _look(self, edge: Edge | None, thread: TaskThread) -> None:
        """With no edge, at this thread alone: that is enough between the steps of a coroutine."""
        if edge is None or edge.rough:
            self._charge(thread, calls.thread_cpu(False), thread.read_io(), True)
        else:
            self._charge(thread, calls.thread_cpu(True), thread.io_at(edge), edge.tree is not None)
            self._split(edge, thread)

    def _charge(self, thread: TaskThread, cpu: calls.Cpu, io: Io | None, any_child: bool) -> None:
        """Give what this thread has used and started since it last looked to the task that is running on it."""
        user, system = cpu.user, cpu.system
        top = thread.stack[-1] if thread.stack else None
        if top is not None:
            top.user += user - thread.user
            top.system += system - thread.system
            top.add_io(io, thread.io)
        thread.user, thread.system, thread.io = user, system, io
        if thread in self._threads:
            self._saw(thread, user + system, io)
        else:
            self._admit(thread, user + system, io)
        children = thread.read_children() if any_child else b""
        if children != thread.children:
            for pid in set(children.split()) - set(thread.children.split()):
                if pid.isdigit():
                    self._owners.setdefault(int(pid), top)
            thread.children = children

    def _saw(self, thread: TaskThread, clock: float, io: Io | None) -> None:
        self._given += clock - thread.clock
        thread.clock = clock
        if io is not None and io != thread.seen_io:
            if thread.seen_io is not None and self._given_io is not None:
                self._given_io = plus(self._given_io, minus(io, thread.seen_io))
            thread.seen_io = io
        if self._board is not None and (spawned := self._board.spawned(thread.native_id)) != thread.spawned:
            # Between its steps a coroutine's subprocess runs on, and is seen during the steps of others.
            if thread.stack and not (thread.stack[-1].stepped and thread.children):
                thread.stack[-1].claim += spawned - thread.spawned if spawned > thread.spawned else spawned
            thread.spawned = spawned

    def _split(self, edge: Edge, thread: TaskThread) -> None:
        """Share out what has been used, since the last time, on no thread that runs tasks."""
        last = self._last
        if edge.rough:
            return
        if len(self._open) > 4 and edge.user + edge.system - last.user - last.system < _SPLIT_EVERY * len(self._open):
            return
        self._last = edge
        all_io = edge.io
        io_moved, blind = all_io != self._given_io, False
        others = [other for other in self._threads if other is not thread]
        ios = [other.peek_io(thread) if io_moved else None for other in others]
        # Reading a thread's clock brings its part of the process's figure up to date.
        for other in others:
            calls.other_thread_cpu(other.native_id)
        now = calls.process_usage() if others else None
        used = now.user + now.system if now else edge.own_user + edge.own_system
        # The other threads can run at any point here. What they used after their clocks would pass for the workers'.
        clocks = [calls.other_thread_cpu(other.native_id) for other in others]
        for other, clock, io in zip(others, clocks, ios, strict=True):
            if clock is not None:
                self._saw(other, clock, io)
            elif not other.stack:
                self._saw(other, max(other.clock, other.last_clock or 0.0), None)
                del self._threads[other]
            else:
                blind = True
        # Where we cannot read another task's thread, what it has used would pass for the workers'.
        workers = 0.0 if blind else max(0.0, used - self._given)
        self._given += workers
        candidates = [totals for totals in self._open if totals.running or totals.kind != GENERATOR]
        candidates = [totals for totals in candidates if not totals.children] or candidates
        lately = {totals: max(0.0, _used(totals) - totals.settled) for totals in candidates}
        # Mostly by what each has just used. Among idle tasks, by what each did before, such as starting threads.
        busy = {totals: seconds + _used(totals) * 0.01 for totals, seconds in lately.items()}
        for totals, share in _shares(busy).items():
            totals.shared += workers * share
            totals.settled = _used(totals)
        # How busy a caller is tells nothing: BLAS keeps it at work, while Polars has it sleep.
        self._cast_doubt(candidates, workers - _BACKGROUND * sum(busy.values()) - _THREAD_START * len(candidates))

        takers: dict[TaskTotals, float] = {}
        suspects: list[TaskTotals] = []
        if edge.tree or last.tree or edge.reaped_faults != last.reaped_faults:
            unread = {child for child, _, _ in last.tree.unread} - _branches(edge).keys() if last.tree else ()
            # The I/O of a child that could not be read arrives as it is reaped, and its own task may have ended.
            orphaned = any(_nearest_open(self._owners.get(child)) is None for child in unread)
            takers, suspects = self._split_children(edge, last, lately)
            suspects = list(takers) or candidates if orphaned else suspects
        if not takers and len(candidates) == 1 and not candidates[0].overlapped:
            takers = {candidates[0]: 1.0}
        if all_io is not None and self._given_io is not None and all_io != self._given_io:
            a, b, c, d = (max(0, count) for count in minus(all_io, self._given_io))
            self._given_io = plus(self._given_io, (a, b, c, d))
            for totals in suspects if max(a, b, c, d) > _MUCH_IO else ():
                totals.io = None
            for totals in candidates if workers > _LEAST_SPAWN_COST and not takers else ():
                self._io_doubt[totals] = self._io_doubt.get(totals, 0) + max(a, b, c, d)
            for totals, share in takers.items():
                totals.add_io((round(a * share), round(b * share), round(c * share), round(d * share)), NO_IO)

    def _cast_doubt(self, candidates: list[TaskTotals], seconds: float) -> None:
        for totals in candidates if seconds > 0 and len(candidates) > 1 else ():
            self._doubt[totals] = self._doubt.get(totals, 0.0) + seconds

    def _split_children(
        self, edge: Edge, last: Edge, lately: dict[TaskTotals, float]
    ) -> tuple[dict[TaskTotals, float], list[TaskTotals]]:
        """Returns each task's share of the CPU that had to be guessed, and the tasks that the guess was between."""
        before, branches = _branches(last), _branches(edge)
        tops = {thread.native_id: thread.stack[-1] for thread in self._threads if thread.stack}
        ended = _of_children(edge) - _of_children(last)
        ownerless = 0.0
        for pid, branch in branches.items():
            was = before.get(pid) or Branch(0)
            grown, top = max(0.0, branch.cpu - was.cpu), tops.get(branch.thread)
            ended -= grown
            if top is not None and not top.stepped:
                top.claim -= grown
            if (owner := _nearest_open(self._owners.setdefault(pid, top))) is None:
                ownerless += grown
            else:
                owner.shared += grown
                owner.add_io(branch.io, was.io)
                self._given_io = self._given_io and plus(self._given_io, minus(branch.io, was.io))
        for pid in self._owners.keys() - branches.keys():
            if (owner := _nearest_open(self._owners.pop(pid))) is not None:
                owner.claim = max(0.0, owner.claim) + _LAST_STRETCH

        # With nothing better to go by, the likeliest is a task that did a little work and then waited.
        likely = _shares({one: (min(_used(one), _SPAWN_COST) ** 2 / (_used(one) + 0.01)) ** 2 for one in lately})
        self._cast_doubt(list(lately), ownerless)
        for totals, share in likely.items():
            totals.shared += ownerless * share
        if edge.reaped_faults == last.reaped_faults:
            return likely if ownerless else {}, []
        takers = _shares({totals: totals.claim for totals in self._open if totals.claim > 0})
        suspects = []
        if not takers:
            # It was started since the last look, by a task that has run for long enough to do that.
            able = [totals for totals, seconds in lately.items() if seconds > _LEAST_SPAWN_COST] or list(lately)
            takers = {able[0]: 1.0} if len(able) == 1 else likely
            suspects = able if len(able) > 1 else []
            self._cast_doubt(able, ended)
        for totals, share in takers.items():
            totals.shared += max(0.0, ended) * share
            totals.claim = min(0.0, totals.claim)
        return takers, suspects


def _branches(edge: Edge) -> Mapping[int, Branch]:
    return edge.tree.branches if edge.tree else {}


def _of_children(edge: Edge) -> float:
    return edge.others_user + edge.others_system


def _used(totals: TaskTotals) -> float:
    """Its own CPU so far, with what its thread has used since that last looked."""
    home = totals.home
    unseen = home.clock - home.user - home.system if home.stack and home.stack[-1] is totals else 0.0
    return totals.user + totals.system + unseen


def _nearest_open(totals: TaskTotals | None) -> TaskTotals | None:
    while totals is not None and not totals.is_open:
        totals = totals.parent
    return totals


def _from(totals: TaskTotals | None) -> set[TaskTotals]:
    """A task and the open ones above it."""
    found = set()
    while (totals := _nearest_open(totals)) is not None:
        found.add(totals)
        totals = totals.parent
    return found


def _shares(weights: dict[TaskTotals, float]) -> dict[TaskTotals, float]:
    whole = sum(weights.values())
    return {totals: weight / whole if whole > 0 else 1 / len(weights) for totals, weight in weights.items()}
