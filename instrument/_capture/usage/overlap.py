"""Decides which task used what, while tasks overlap or run step by step.

A task that has its process to itself is charged by the process's counters, and needs none of this. Otherwise each
thread has a stack of the tasks that are running on it, and what the thread uses goes to the one on top. A task that
ends adds its figures to its parent's. Work that is done on no such thread is the `Remainder`.

Two words recur. A task is *overlapped* once it has been open together with a task that is neither its ancestor nor its
descendant. Until then it is *alone*, so the tasks that are alone always form one line from parent to child.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

from instrument._capture.usage.remainder import Remainder
from instrument._capture.usage.threads import TaskThread, current_greenlet
from instrument._capture.usage.totals import GENERATOR, PLAIN, Edge, TaskTotals, lineage, nearest_open
from instrument._kernel import calls
from instrument._kernel.process import Io

if TYPE_CHECKING:
    from instrument._control.board import Board


class _Place(NamedTuple):
    number: int
    """In the order of opening, from 1."""
    depth: int
    """How many open tasks are it or its ancestors. That was so when it opened, and some may have ended since."""


_NO_PLACE = _Place(0, 0)


class Overlap:
    def __init__(
        self, tasks: dict[TaskTotals, None], innermost: TaskTotals, main: TaskThread, board: Board | None
    ) -> None:
        """`tasks` are the open ones, so far all nested on one thread. The caller goes on adding to them.

        Counting by thread starts from the first edge of `innermost`. What the outer tasks had used before that is
        known from their own first edges.
        """
        self._open = tasks
        self._alone = list(tasks)
        self._places = {totals: _Place(depth, depth) for depth, totals in enumerate(tasks, 1)}
        self._opened = len(tasks)
        self._remainder = Remainder(tasks, innermost.first, board)
        for totals in tasks:
            totals.start_counting()
        for outer, inner in itertools.pairwise(tasks):
            outer.user = inner.first.user - outer.first.user
            outer.system = inner.first.system - outer.first.system
            outer.add_io(inner.first.io, outer.first.io)
            outer.cpu_at_last_split = outer.user + outer.system
            outer.open_children = 1
            self._remainder.note_started_between(outer.first, inner.first, outer)

        thread = innermost.thread
        thread.stack = list(tasks)
        thread.user, thread.system = innermost.thread_user, innermost.thread_system
        thread.io = innermost.thread_io
        self._remainder.follow(thread, thread.user + thread.system, thread.io)
        # The main thread works for no task but its own, so it is followed even if it runs none.
        if main is not thread:
            clock = calls.other_thread_cpu(main.native_id)
            if clock is not None:
                self._remainder.follow(main, clock, None)

    def end_if_over(self) -> bool:
        """It is over when the open tasks are once more plain ones, nested on one thread."""
        if len(self._alone) != len(self._open):
            return False
        if self._alone and self._alone[-1].counts_by_thread:
            return False  # The usual case, found without looking at every task.
        if any(totals.counts_by_thread for totals in self._alone):
            return False
        if self._alone and self._alone[-1].thread.stack != self._alone:
            return False
        for thread in self._remainder.threads:
            thread.stack = []
        return True

    def will_count_by_thread(self, totals: TaskTotals) -> bool:
        """Whether a task that is about to open is sure to be charged by its thread's counters, not the process's."""
        return totals.kind != PLAIN or self._place(totals.parent).depth < len(self._open)

    # A task begins

    def open(self, totals: TaskTotals) -> list[TaskTotals]:
        """Returns the tasks that have become overlapped."""
        thread, edge = totals.thread, totals.first
        cpu = calls.Cpu(totals.thread_user, totals.thread_system)
        self._charge_top(thread, cpu, totals.thread_io, edge.tree is not None or edge.is_partial)
        self._remainder.split(edge, thread)

        overlapped = self._add_to_tree(totals)
        self._add_to_stack(totals)
        return overlapped

    def _place(self, totals: TaskTotals | None) -> _Place:
        return _NO_PLACE if totals is None else self._places[totals]

    def _add_to_tree(self, totals: TaskTotals) -> list[TaskTotals]:
        parent = totals.parent
        if parent is not None:
            parent.open_children += 1
        ancestors = self._count_lineage(parent)
        self._opened += 1
        self._places[totals] = _Place(self._opened, ancestors + 1)
        if ancestors == len(self._open):
            self._alone.append(totals)
            return []

        # Of the tasks that were alone, those that opened after the parent are not the new task's ancestors.
        overlapped = [totals]
        while self._alone and self._places[self._alone[-1]].number > self._place(parent).number:
            overlapped.append(self._alone.pop())
        for each in overlapped:
            each.overlapped = each.counts_by_thread = True
        return overlapped

    def _count_lineage(self, totals: TaskTotals | None) -> int:
        """How many open tasks are this one or its ancestors.

        To spare a walk up a deep tree, the count may be too high. It equals the number of open tasks only if true.
        """
        if self._alone and self._alone[-1] is totals and totals is next(reversed(self._open)):
            return len(self._open)
        depth = self._place(totals).depth
        return depth if depth < len(self._open) else len(lineage(totals))

    def _add_to_stack(self, totals: TaskTotals) -> None:
        stack, parent = totals.thread.stack, totals.parent
        if parent is not None and parent.thread is not totals.thread:
            totals.counts_by_thread = True  # The process's counters include what the parent does meanwhile.
        if stack:
            top = stack[-1]
            totals.stepped = totals.stepped or top.stepped
            # That `top` was once overlapped does not concern a task that is alone now. Its other reasons do.
            if totals.stepped or (top.counts_by_thread and not top.overlapped):
                totals.counts_by_thread = True
            self._check_for_unseen_switch(top, totals)
        stack.append(totals)

    def _check_for_unseen_switch(self, top: TaskTotals, new: TaskTotals) -> None:
        """`new` is opening on a thread on which `top` is thought to be running."""
        if top.greenlet != new.greenlet:
            # A coroutine may run a greenlet within one of its steps, as SQLAlchemy's do, and we see those steps.
            if not (top.stepped and top in lineage(new.parent)):
                _mark_as_taking_turns(top, new)
            return
        if top is new.parent or top.kind != PLAIN or new.kind != PLAIN:
            return
        if top.cpu_is_ambiguous or top not in lineage(new.parent):
            # `top` has given up the thread without our seeing it. Whether `new` can too is for its opener to tell.
            top.cpu_is_ambiguous = new.interrupts_another = True

    # A task ends

    def close(self, totals: TaskTotals, edge: Edge, thread: TaskThread) -> None:
        self._bring_up_to_date(edge, thread)
        self._remove_from_stack(totals, thread)
        del self._open[totals], self._places[totals]
        if self._alone and self._alone[-1] is totals:
            self._alone.pop()
        elif not totals.overlapped:
            self._alone.remove(totals)
        self._remainder.conclude(totals, edge)

        # Ended tasks are cut out of the tree, or one that starts its own successor would build a chain without end.
        parent = totals.parent = nearest_open(totals.parent)
        if parent is None:
            return
        parent.add_child(totals)
        was_lent = parent.thread is not thread and not (totals.overlapped or totals.stepped)
        if was_lent and not totals.thread.stack:
            # This thread has worked for the parent alone, and what it does next may be for the parent too.
            self._remainder.stop_following(thread)

    def _remove_from_stack(self, totals: TaskTotals, thread: TaskThread) -> None:
        stack = totals.thread.stack
        if stack and stack[-1] is totals and totals.thread is thread:
            stack.pop()
        elif totals.running:
            at = stack.index(totals)
            # This task and the ones opened after it took turns on one thread, so the thread's CPU cannot be split
            # between them. If both ends of that part are marked already, so is the rest, which may be thousands.
            if not (totals.cpu_is_ambiguous and stack[-1].cpu_is_ambiguous):
                for each in stack[at:]:
                    each.cpu_is_ambiguous = True
            del stack[at]

    def drop(self, totals: TaskTotals) -> None:
        """Forget a task whose edge was interrupted, at whatever point that happened."""
        self._places.pop(totals, None)
        for tasks in (totals.thread.stack, self._alone):
            if totals in tasks:
                tasks.remove(totals)
        parent = nearest_open(totals.parent)
        if parent is not None:
            parent.open_children = sum(nearest_open(other.parent) is parent for other in self._open)

    # The steps of a coroutine or a generator. A coroutine's have no edge, since its thread's counters are enough.

    def suspend(self, totals: TaskTotals, edge: Edge | None, thread: TaskThread) -> None:
        self._bring_up_to_date(edge, thread)
        if not totals.running or totals.thread is not thread:
            return
        stack = thread.stack
        at = len(stack) - 1 if stack[-1] is totals else stack.index(totals)
        totals.inside = tuple(stack[at:])
        del stack[at:]
        for each in totals.inside:
            each.running = False

    def resume(self, totals: TaskTotals, edge: Edge | None, thread: TaskThread) -> None:
        self._bring_up_to_date(edge, thread)
        resumed = [each for each in totals.inside if each.is_open]
        totals.inside = ()
        if totals.kind == GENERATOR:
            for each in resumed:
                each.greenlet = current_greenlet()
            if thread.stack and thread.stack[-1].greenlet != totals.greenlet:
                _mark_as_taking_turns(thread.stack[-1], *resumed)
        for each in resumed:
            each.running, each.thread = True, thread
            thread.stack.append(each)

    # Charging

    def _bring_up_to_date(self, edge: Edge | None, thread: TaskThread) -> None:
        if edge is None or edge.is_partial:
            self._charge_top(thread, calls.thread_cpu(False), thread.read_io(), True)
        else:
            self._charge_top(thread, calls.thread_cpu(True), thread.io_at(edge), edge.tree is not None)
            self._remainder.split(edge, thread)

    def _charge_top(self, thread: TaskThread, cpu: calls.Cpu, io: Io | None, may_have_children: bool) -> None:
        """Give what this thread has used and started since it last came here to the task that is running on it."""
        top = thread.stack[-1] if thread.stack else None
        if top is not None:
            top.user += cpu.user - thread.user
            top.system += cpu.system - thread.system
            top.add_io(io, thread.io)
        thread.user, thread.system, thread.io = cpu.user, cpu.system, io
        self._remainder.note_thread(thread, cpu.user + cpu.system, io)
        children = thread.read_children() if may_have_children else b""
        if children != thread.children:
            self._remainder.note_children(thread, children)


def _mark_as_taking_turns(*tasks: TaskTotals) -> None:
    """Greenlets switch inside any call, with no sign to us, so a thread's counters cannot be split between them."""
    for totals in tasks:
        totals.cpu_is_ambiguous = True
    for totals in tasks[1:]:
        totals.counts_by_thread = True
