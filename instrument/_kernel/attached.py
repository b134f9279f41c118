"""Reads a process and its descendants that are not ours, and that were running before we came.

`instrument run` adopts orphans and reaps its command, so all that the job used ends up in its own counters. Here nobody
does that for us. A process that was found once stays in the tree when its parent ends, and one that ends with no member
to reap it leaves its last reading in the total.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from instrument._kernel import process, tree
from instrument._kernel.process import NO_IO, Io, Stat, minus, plus
from instrument._kernel.tree import Descendants

_MOST_PASSES = 3


class _Used(NamedTuple):
    """By a process and the children that it has reaped."""

    cpu: float = 0.0
    system: float = 0.0
    io: Io = NO_IO

    def plus(self, other: _Used) -> _Used:
        return _Used(self.cpu + other.cpu, self.system + other.system, plus(self.io, other.io))

    def minus(self, other: _Used) -> _Used:
        return _Used(self.cpu - other.cpu, self.system - other.system, minus(self.io, other.io))


class _Member(NamedTuple):
    state: Stat
    clock: float | None
    used: _Used


class AttachedTree:
    def __init__(self, pid: int, start: int, *, without: int) -> None:
        """`without` is the pid of whoever attached, who may be a descendant too."""
        self._without = without
        self._members: dict[int, _Member] = {}
        """By pid, parents first."""
        self._offset = _Used()
        """What the members that left unreaped had used, less what the tree had used as the count began."""
        self.has_io = process.io(pid) is not None
        """False for another user's process."""
        root = process.stat(pid)
        if root is not None and root.start == start:
            self._members[pid] = _Member(root, None, _Used())
        self.count_from_now()

    def count_from_now(self) -> None:
        self.read()
        self._offset = _Used().minus(self._total())

    def _total(self) -> _Used:
        return functools.reduce(_Used.plus, (member.used for member in self._members.values()), _Used())

    def read(self) -> Descendants:
        """The root comes first, while it lives."""
        before = self._members
        # One that is reaped after its parent was read is in neither's figures: go again.
        for _ in range(_MOST_PASSES):
            if self._read_members():
                break
        for pid, member in before.items():
            if not self._holds(member) and not self._was_reaped_by_a_member(pid, before):
                self._offset = self._offset.plus(member.used)
        total = self._total().plus(self._offset)
        alive = tuple(member.state for member in self._members.values() if member.state.status != "zombie")
        cpu = max(0.0, total.cpu)
        system = min(cpu, max(0.0, total.system))
        a, b, c, d = (max(0, count) for count in total.io)
        return Descendants(alive, cpu - system, system, (a, b, c, d))

    def _read_members(self) -> bool:
        """False if one has gone since it was last read."""
        waiting = list(self._members.values())
        listed, self._members = set(self._members), {}
        for known in waiting:
            now = _read_again(known)
            if now is None:
                continue
            self._members[now.state.pid] = now
            if now is not known and now.state.status != "zombie":
                children = [pid for pid in tree.children_of(now.state) if pid not in listed and pid != self._without]
                listed.update(children)
                states = (process.stat(pid) for pid in children if not tree.is_ours(pid))
                waiting += [_Member(state, None, _Used()) for state in states if state is not None]
        return len(self._members) == len(waiting)

    def _holds(self, member: _Member) -> bool:
        now = self._members.get(member.state.pid)
        return now is not None and now.state.start == member.state.start

    def _was_reaped_by_a_member(self, pid: int, before: dict[int, _Member]) -> bool:
        """Its parent may have ended as well. Any child has had page faults, so each that is reaped adds to those."""
        for _ in before:
            parent = before.get(before[pid].state.parent)
            if parent is None:
                break
            pid = parent.state.pid
            if self._holds(parent):
                return self._members[pid].state.reaped_faults != parent.state.reaped_faults
        return False


def _read_again(known: _Member) -> _Member | None:
    """The same object if the process has not run since. None if it is gone."""
    pid = known.state.pid
    clock = process.clock(pid)
    if clock is not None and clock == known.clock and known.state.status != "running":
        return known
    state = process.stat(pid)
    if state is None or state.start != known.state.start:
        return None
    cpu = sum(process.cpu(state))
    # Only root may read the I/O of a zombie.
    return _Member(state, clock, _Used(cpu, state.system + state.reaped_system, process.io(pid) or known.used.io))
