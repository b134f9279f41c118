"""Decides which task used what, while tasks overlap or run step by step.

Each thread's own counters go to the task that is running on it, and a subprocess goes to the task that started it.
Only what is left, such as native worker threads, is split by guesswork.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from instrument._capture.usage.threads import Lane
from instrument._capture.usage.totals import GENERATOR, PLAIN, Account, Edge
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
# Native workers run beside the thread that called them, so they use at most about this many times its CPU.
_MOST_WORKERS = 2 * (os.cpu_count() or 1)


class Sharing:
    def __init__(self, accounts: dict[Account, None], innermost: Account, main: Lane, board: Board | None) -> None:
        """`accounts` are the open tasks, so far all nested. We go on as if we had begun with the innermost."""
        self._open = accounts
        self._alone = list(accounts)
        self._board = board
        self._last = first = innermost.first
        # What was used on the threads in `_lanes`, and what else has been given out. The rest is still to be split.
        self._given = first.own_user + first.own_system
        self._given_io = first.io
        self._suspects: list[Account] = []
        """Several tasks, any of which may have started a subprocess that came and went unseen."""
        self._doubt: dict[Account, float] = {}
        """CPU that may be this task's or another's, with nothing to tell which."""
        self._owners: dict[int, Account | None] = dict.fromkeys(_branches(first))
        for account in accounts:
            account.user = account.system = account.shared = account.settled = account.claim = 0.0
            account.io, account.children = NO_IO, 0
        for outer, inner in itertools.pairwise(accounts):
            outer.user, outer.system = inner.first.user - outer.first.user, inner.first.system - outer.first.system
            outer.settled, outer.children = outer.user + outer.system, 1
            outer.add_io(inner.first.io, outer.first.io)
            self._owners |= dict.fromkeys(_branches(inner.first).keys() - _branches(outer.first).keys(), outer)

        lane = innermost.home
        lane.stack = list(accounts)
        lane.user, lane.system = innermost.thread_user, innermost.thread_system
        lane.io = innermost.thread_io
        self._lanes: dict[Lane, None] = {}
        """The threads that run tasks or have run some. They are not anyone's workers."""
        self._admit(lane, lane.user + lane.system, lane.io)
        # Nor is the main thread.
        if main is not lane and (clock := calls.other_thread_cpu(main.native_id)) is not None:
            self._admit(main, clock, None)

    def _admit(self, lane: Lane, clock: float, io: Io | None) -> None:
        self._lanes[lane] = None
        lane.clock, lane.seen_io, lane.children = clock, io, b""
        lane.spawned = self._board.spawned(lane.native_id) if self._board else 0.0

    def is_over(self) -> bool:
        """Whether the open tasks are once more plain ones, nested on one thread."""
        if len(self._alone) != len(self._open):
            return False
        if self._alone and (self._alone[-1].home.stack != self._alone or any(one.stepped for one in self._alone)):
            return False
        for lane in self._lanes:
            lane.stack = []
        return True

    def open(self, account: Account) -> list[Account]:
        """Returns the tasks that have become overlapped."""
        lane, edge = account.home, account.first
        self._charge(
            lane, calls.Cpu(account.thread_user, account.thread_system), account.thread_io, edge.tree is not None
        )
        self._split(edge, lane)
        above, parent = set(), account.parent
        if parent is not None:
            parent.children += 1
        while parent is not None:
            above.add(parent)
            # Ended tasks are cut out, or one that starts its own successor would build a chain without end.
            parent.parent = _nearest_open(parent.parent)
            parent = parent.parent
        overlapped = []
        if len(above) < len(self._open):
            account.overlapped = True
            for other in self._alone:
                other.overlapped = other not in above
            overlapped = [account, *(other for other in self._alone if other.overlapped)]
            self._alone = [other for other in self._alone if not other.overlapped]
        else:
            self._alone.append(account)
        if lane.stack:
            top = lane.stack[-1]
            account.stepped = account.stepped or top.stepped
            # A block that is not above us, and still on this thread, has yielded without our seeing it.
            top.blurred = top.blurred or (top not in above and account.kind == PLAIN and top.kind == PLAIN)
        lane.stack.append(account)
        return overlapped

    def close(self, account: Account, edge: Edge, lane: Lane) -> None:
        self._look(edge, lane)
        stack = account.home.stack
        if stack and stack[-1] is account and account.home is lane:
            stack.pop()
        elif account.running:
            at = stack.index(account)
            # Those above it were opened while it had yielded, and it came back while they had.
            for other in stack[at:] if not (account.blurred and stack[-1].blurred) else ():
                other.blurred = True
            del stack[at]
        del self._open[account]
        if self._doubt.pop(account, 0.0) > 0.05 + 0.03 * (account.user + account.system):
            account.blurred = True
        if not account.overlapped:
            self._alone.remove(account)
        if (parent := _nearest_open(account.parent)) is not None:
            parent.children += account.children - 1
            parent.user += account.user
            parent.system += account.system
            parent.shared += account.shared
            parent.settled += account.user + account.system
            parent.add_io(account.io, NO_IO)
            parent.blurred = parent.blurred or account.blurred
            if parent.home is not lane and not (stack or account.overlapped or account.stepped):
                self._lanes.pop(lane, None)  # This thread works for the parent, and may go on to do so.

    def drop(self, account: Account) -> None:
        self._doubt.pop(account, None)
        for accounts in (account.home.stack, self._alone):
            if account in accounts:
                accounts.remove(account)
        if (parent := _nearest_open(account.parent)) is not None:
            parent.children = sum(_nearest_open(other.parent) is parent for other in self._open)

    def suspend(self, account: Account, edge: Edge | None, lane: Lane) -> None:
        self._look(edge, lane)
        if account.running and account.home is lane:
            at = len(lane.stack) - 1 if lane.stack[-1] is account else lane.stack.index(account)
            account.inside = tuple(lane.stack[at:])
            del lane.stack[at:]
            for each in account.inside:
                each.running = False

    def resume(self, account: Account, edge: Edge | None, lane: Lane) -> None:
        self._look(edge, lane)
        for each in account.inside:
            if each.is_open:
                each.running, each.home = True, lane
                lane.stack.append(each)
        account.inside = ()

    def _look(self, edge: Edge | None, lane: Lane) -> None:
        """With no edge, at this thread alone: that is enough between the steps of a coroutine."""
        if edge is None:
            self._charge(lane, calls.thread_cpu(False), lane.read_io(), True)
        else:
            self._charge(lane, calls.thread_cpu(True), lane.io_at(edge), edge.tree is not None)
            self._split(edge, lane)

    def _charge(self, lane: Lane, cpu: calls.Cpu, io: Io | None, any_child: bool) -> None:
        """Give what this thread has used and started since it last looked to the task that is running on it."""
        user, system = cpu.user, cpu.system
        top = lane.stack[-1] if lane.stack else None
        if top is not None:
            top.user += user - lane.user
            top.system += system - lane.system
            top.add_io(io, lane.io)
        lane.user, lane.system, lane.io = user, system, io
        if lane in self._lanes:
            self._saw(lane, user + system, io)
        else:
            self._admit(lane, user + system, io)
        children = lane.read_children() if any_child else b""
        if children != lane.children:
            for pid in set(children.split()) - set(lane.children.split()):
                if pid.isdigit():
                    self._owners.setdefault(int(pid), top)
            lane.children = children

    def _saw(self, lane: Lane, clock: float, io: Io | None) -> None:
        self._given += clock - lane.clock
        lane.clock = clock
        if io is not None and io != lane.seen_io:
            if lane.seen_io is not None and self._given_io is not None:
                self._given_io = plus(self._given_io, minus(io, lane.seen_io))
            lane.seen_io = io
        if self._board is not None and (spawned := self._board.spawned(lane.native_id)) != lane.spawned:
            # Between its steps a coroutine's subprocess runs on, and is seen during the steps of others.
            if lane.stack and not (lane.stack[-1].stepped and lane.children):
                lane.stack[-1].claim += spawned - lane.spawned
            lane.spawned = spawned

    def _split(self, edge: Edge, lane: Lane) -> None:
        """Share out what has been used, since the last time, on no thread that runs tasks."""
        last = self._last
        if len(self._open) > 4 and edge.user + edge.system - last.user - last.system < _SPLIT_EVERY * len(self._open):
            return
        self._last = edge
        all_io = edge.io
        io_moved, blind = all_io != self._given_io, False
        others = [other for other in self._lanes if other is not lane]
        ios = [other.peek_io(lane) if io_moved else None for other in others]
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
                del self._lanes[other]
            else:
                blind = True
        # Where we cannot read another task's thread, what it has used would pass for the workers'.
        workers = 0.0 if blind else max(0.0, used - self._given)
        self._given += workers
        candidates = [account for account in self._open if account.running or account.kind != GENERATOR]
        candidates = [account for account in candidates if not account.children] or candidates
        lately = {account: max(0.0, _used(account) - account.settled) for account in candidates}
        # Mostly by what each has just used. Among idle tasks, by what each did before, such as starting threads.
        busy = {account: seconds + _used(account) * 0.01 for account, seconds in lately.items()}
        for account, share in _shares(busy).items():
            account.shared += workers * share
            account.settled = _used(account)
        self._cast_doubt(candidates, workers - _MOST_WORKERS * sum(busy.values()))

        takers: dict[Account, float] = {}
        self._suspects = []
        if edge.tree or last.tree or edge.reaped_faults != last.reaped_faults:
            takers = self._split_children(edge, last, lately)
        if not takers and len(candidates) == 1 and not candidates[0].overlapped:
            takers = {candidates[0]: 1.0}
        if all_io is not None and self._given_io is not None and all_io != self._given_io:
            a, b, c, d = (max(0, count) for count in minus(all_io, self._given_io))
            self._given_io = plus(self._given_io, (a, b, c, d))
            for account in self._suspects if max(a, b, c, d) > _MUCH_IO else ():
                account.io = None
            for account, share in takers.items():
                account.add_io((round(a * share), round(b * share), round(c * share), round(d * share)), NO_IO)

    def _cast_doubt(self, candidates: list[Account], seconds: float) -> None:
        for account in candidates if seconds > 0 and len(candidates) > 1 else ():
            self._doubt[account] = self._doubt.get(account, 0.0) + seconds

    def _split_children(self, edge: Edge, last: Edge, lately: dict[Account, float]) -> dict[Account, float]:
        """Returns the shares of those who got the CPU that was not certain. The I/O that is not goes the same way."""
        before, branches = _branches(last), _branches(edge)
        tops = {lane.native_id: lane.stack[-1] for lane in self._lanes if lane.stack}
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
        for account, share in likely.items():
            account.shared += ownerless * share
        if edge.reaped_faults == last.reaped_faults:
            return likely if ownerless else {}
        takers = _shares({account: account.claim for account in self._open if account.claim > 0})
        if not takers:
            # It was started since the last look, by a task that has run for long enough to do that.
            able = [account for account, seconds in lately.items() if seconds > _LEAST_SPAWN_COST] or list(lately)
            takers = {able[0]: 1.0} if len(able) == 1 else likely
            self._suspects = able if len(able) > 1 else []
            self._cast_doubt(able, ended)
        for account, share in takers.items():
            account.shared += max(0.0, ended) * share
            account.claim = min(0.0, account.claim)
        return takers


def _branches(edge: Edge) -> Mapping[int, Branch]:
    return edge.tree.branches if edge.tree else {}


def _of_children(edge: Edge) -> float:
    return edge.others_user + edge.others_system


def _used(account: Account) -> float:
    """Its own CPU so far, with what its thread has used since that last looked."""
    home = account.home
    unseen = home.clock - home.user - home.system if home.stack and home.stack[-1] is account else 0.0
    return account.user + account.system + unseen


def _nearest_open(account: Account | None) -> Account | None:
    while account is not None and not account.is_open:
        account = account.parent
    return account


def _shares(weights: dict[Account, float]) -> dict[Account, float]:
    whole = sum(weights.values())
    return {account: weight / whole if whole > 0 else 1 / len(weights) for account, weight in weights.items()}
