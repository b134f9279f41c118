"""Reads this process's descendants at a task's edges, at little cost for those that have not run.

A `Tree` takes tens of microseconds for each member. With hundreds of subprocesses and a task for each, that would grow
with their square. So in a crowd each child's branch is read again only when one of its CPU clocks has moved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._kernel import process, tree
from instrument._kernel.files import HAS_PROC, raise_unless_the_kernels, read
from instrument._kernel.process import PAGE, Stat, minus, plus
from instrument._kernel.tree import Branch, Descendants, Tree
from instrument._real import time

_FEW = 12
# The crowd's shares of memory are read again once its members have changed by this part of the whole.
_DRIFT = 0.03


class _Reading(NamedTuple):
    """Of one branch."""

    walker: Tree
    found: Descendants
    marks: dict[tuple[int, int], int]
    private: int
    """Resident bytes that are not those of files."""


class Crowd:
    def __init__(self) -> None:
        self._tree = Tree(patience=0)
        self._is_crowd = False
        self._reset()

    def _reset(self) -> None:
        self._readings: dict[int, _Reading] = {}
        self._ours: set[int] = set()
        self._clocks: dict[int, float | None] = {}
        self._origins: dict[int, int] = {}
        self._alive: dict[int, Stat] = {}
        self._branches: dict[int, Branch] = {}
        self._marks: dict[tuple[int, int], int] = {}
        self._sum = Descendants()
        self._listed_at = self._settled_at = b""
        self._private = self._drift = self._memory = self._offset = self._root_faults = 0
        self._has_forks = False

    def descendants(self, root: Stat) -> Descendants:
        if self._is_crowd and len(self._branches) <= _FEW // 2:
            self._is_crowd = False
            self._reset()
        if not self._is_crowd:
            found = self._tree.descendants(root)
            if not (HAS_PROC and len(found.branches) > _FEW and process.clock(root.pid) is not None):
                return found
            self._is_crowd = True
        moved = {self._origins[pid] for pid in _moved(self._clocks)}
        threads = {child: self._branches[child].thread for child in moved} | self._newcomers(root)
        for child, thread in threads.items():
            self._read(root, child, thread)
        if threads:
            self._sum = self._sum._replace(alive=tuple(self._alive.values()), branches=self._branches.copy())
        return self._sum

    def _newcomers(self, root: Stat) -> dict[int, int]:
        # A pid is handed out before its process is listed, so a list is trusted only once it has been repeated.
        if (newest := tree.newest_pid()) == self._settled_at != b"0":
            return {}
        self._settled_at, self._listed_at = self._listed_at if newest == self._listed_at else b"", newest
        listed = dict(tree.children_by_thread(root))
        self._ours &= listed.keys()
        new = listed.keys() - self._branches.keys() - self._ours
        self._ours.update(filter(tree.is_ours, new))
        return {pid: listed[pid] for pid in new - self._ours}

    def _read(self, root: Stat, child: int, thread: int) -> None:
        before = self._readings.pop(child, None)
        if before is not None:
            self._count(before, -1)
        walker = before.walker if before else Tree(patience=0)
        if (found := walker.branch(root, child, thread)) is not None:
            private = sum(map(_private, found.alive))
            self._readings[child] = now = _Reading(walker, found, walker.marks(found.alive), private)
            self._count(now, 1)
            self._clocks |= walker.clocks
            self._origins |= dict.fromkeys(walker.clocks, child)
        self._drift += _change(before, self._readings.get(child))

    def _count(self, reading: _Reading, sign: int) -> None:
        """Add a branch to the sums, or take it out."""
        found, whole = reading.found, self._sum
        self._private += sign * reading.private
        self._sum = whole._replace(
            user=whole.user + sign * found.user,
            system=whole.system + sign * found.system,
            io=(plus if sign > 0 else minus)(whole.io, found.io),
            unread=whole.unread | found.unread if sign > 0 else whole.unread - found.unread,
        )
        if sign > 0:
            self._alive |= {state.pid: state for state in found.alive}
            self._branches |= found.branches
            self._marks |= reading.marks
            return
        for pid in reading.walker.clocks:
            for each in (self._alive, self._branches, self._clocks, self._origins):
                each.pop(pid, None)
        for key in reading.marks:
            self._marks.pop(key, None)

    def marks(self, members: Sequence[Stat]) -> dict[tuple[int, int], int]:
        return self._marks.copy() if self._is_crowd else self._tree.marks(members)

    def memory(self, root: Stat, members: Sequence[Stat]) -> int:
        if not self._is_crowd:
            return self._tree.memory((root, *members))
        private = self._private + root.resident
        # A fault may have copied a page that it shared with a fork, with no change in its size.
        copied = (root.faults - self._root_faults) * PAGE * self._has_forks
        if not self._memory or self._drift + copied > _DRIFT * self._memory:
            self._memory = self._tree.memory((root, *members))
            self._offset, self._drift, self._root_faults = self._memory - private, 0, root.faults
            self._has_forks = any(state.forked for state in members)
        return private + self._offset


def _moved(clocks: dict[int, float | None]) -> list[int]:
    """Those that have run or are gone. This is all that an idle member costs, so `process.clock` is written out."""
    found, read_clock = [], time.clock_gettime
    for pid, before in clocks.items():
        try:
            if read_clock(~pid << 3 | 2) != before:
                found.append(pid)
        except OSError as error:
            raise_unless_the_kernels(error)
            found.append(pid)
    return found


def _private(state: Stat) -> int:
    pages = (read(f"/proc/{state.pid}/statm") or b"").split()
    return (int(pages[1]) - int(pages[2])) * PAGE if len(pages) > 2 else 0


def _change(before: _Reading | None, after: _Reading | None) -> int:
    """How far the memory of a branch may have moved."""
    sizes = [reading.private if reading else 0 for reading in (before, after)]
    if before is None or after is None:
        return max(sizes)
    faults = [sum(state.faults for state in reading.found.alive) for reading in (before, after)]
    return max(abs(sizes[1] - sizes[0]), (faults[1] - faults[0]) * PAGE)
