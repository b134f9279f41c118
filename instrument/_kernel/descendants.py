"""Reads this process's descendants at a task's edges, at little cost for those that have not run.

A `Tree` takes tens of microseconds for each member. With hundreds of subprocesses and a task for each, the total would
grow with the square of their number. So once there are many, each child's branch is cached, and is read again only
when the CPU clock of one of its members has moved. A process that has not run cannot have changed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._kernel import process, tree
from instrument._kernel.files import HAS_PROC, raise_unless_the_kernels, read
from instrument._kernel.marks import PeakMarks
from instrument._kernel.process import PAGE, Stat, minus, plus
from instrument._kernel.tree import Branch, Descendants, Tree
from instrument._real import time

# Children. The two are apart so that the cache is not built and dropped over and over.
_START_CACHING_ABOVE, _STOP_CACHING_AT = 12, 6
# Which pages are shared is dear to read. It is read again once the members may have changed by this part of the whole.
_TOLERATED_DRIFT = 0.03


class DescendantReader:
    """Call `descendants` first at each edge. The other two methods tell more of what it found."""

    def __init__(self) -> None:
        self._tree = Tree(patience=0)
        self._cache: _BranchCache | None = None

    def descendants(self, root: Stat) -> Descendants:
        if self._cache is not None and len(self._cache.total.branches) <= _STOP_CACHING_AT:
            self._cache = None
        if self._cache is None:
            found = self._tree.descendants(root)
            if len(found.branches) <= _START_CACHING_ABOVE or not _has_cpu_clocks(root):
                return found
            self._cache = _BranchCache()
        self._cache.refresh(root)
        return self._cache.total

    def marks(self, members: Sequence[Stat]) -> PeakMarks:
        return self._tree.marks(members) if self._cache is None else self._cache.marks.copy()

    def memory(self, root: Stat, members: Sequence[Stat]) -> int:
        """The resident bytes of `root` and `members`, with shared pages counted once."""
        if self._cache is None:
            return self._tree.memory((root, *members))
        estimate = self._cache.memory
        if estimate.is_stale(root):
            estimate.calibrate(root, members, self._tree.memory((root, *members)))
        return estimate.total(root)


class _BranchReading(NamedTuple):
    """One child with everything below it, as it was last read."""

    walker: Tree
    found: Descendants
    marks: PeakMarks
    private_bytes: int
    """Resident, and not backed by files."""

    @property
    def faults(self) -> int:
        return sum(state.faults for state in self.found.alive)


class _MemoryEstimate:
    """The tree's memory between two full readings: the last of those, plus the change in private bytes since."""

    def __init__(self) -> None:
        self._private_bytes = 0
        self._measured = self._correction = self._drift = self._root_faults = 0
        self._has_forks = False

    def note_change(self, before: _BranchReading | None, after: _BranchReading | None) -> None:
        change = (after.private_bytes if after else 0) - (before.private_bytes if before else 0)
        self._private_bytes += change
        # A fault may have copied a page that was shared with a fork, with no change in either's size.
        copied = (after.faults - before.faults) * PAGE if before and after else 0
        self._drift += max(abs(change), copied)

    def is_stale(self, root: Stat) -> bool:
        copied_by_root = (root.faults - self._root_faults) * PAGE if self._has_forks else 0
        return not self._measured or self._drift + copied_by_root > _TOLERATED_DRIFT * self._measured

    def calibrate(self, root: Stat, members: Sequence[Stat], measured: int) -> None:
        self._measured = measured
        self._correction = measured - root.resident - self._private_bytes
        self._drift, self._root_faults = 0, root.faults
        self._has_forks = any(state.forked for state in members)

    def total(self, root: Stat) -> int:
        return root.resident + self._private_bytes + self._correction


class _BranchCache:
    """The latest reading of each child's branch, and running sums of them all."""

    def __init__(self) -> None:
        self.total = Descendants()
        self.marks: PeakMarks = {}
        self.memory = _MemoryEstimate()
        self._readings: dict[int, _BranchReading] = {}
        self._branches: dict[int, Branch] = {}
        # These three are by the pid of any member.
        self._alive: dict[int, Stat] = {}
        self._clocks: dict[int, float | None] = {}
        self._child_above: dict[int, int] = {}
        self._helpers: set[int] = set()
        """Children that are our own processes, and so are left out."""
        # The system's newest pid when the children were last listed, and when they were listed twice in a row.
        self._listed_at = self._confirmed_at = b""

    def refresh(self, root: Stat) -> None:
        changed = {self._child_above[pid] for pid in _run_or_gone(self._clocks)}
        threads = {child: self._branches[child].thread for child in changed}
        threads |= self._new_children(root)
        for child, thread in threads.items():
            self._read_branch(root, child, thread)
        if threads:
            self.total = self.total._replace(alive=tuple(self._alive.values()), branches=self._branches.copy())

    def _new_children(self, root: Stat) -> dict[int, int]:
        """By the pid of each, the thread that started it."""
        # There is no new child while the system has handed out no new pid. But a pid is handed out a moment before
        # its process is listed, so it takes two listings to be sure. gVisor always gives 0.
        newest = tree.newest_pid()
        if newest == self._confirmed_at and newest != b"0":
            return {}
        self._confirmed_at = newest if newest == self._listed_at else b""
        self._listed_at = newest

        listed = dict(tree.children_by_thread(root))
        self._helpers &= listed.keys()
        new = listed.keys() - self._branches.keys() - self._helpers
        self._helpers.update(filter(tree.is_ours, new))
        return {pid: listed[pid] for pid in new - self._helpers}

    def _read_branch(self, root: Stat, child: int, thread: int) -> None:
        before = self._readings.pop(child, None)
        if before is not None:
            self._subtract(before)
        walker = before.walker if before else Tree(patience=0)
        found = walker.branch(root, child, thread)
        if found is not None:
            private_bytes = sum(map(_private_bytes, found.alive))
            self._readings[child] = _BranchReading(walker, found, walker.marks(found.alive), private_bytes)
            self._add(child, self._readings[child])
        self.memory.note_change(before, self._readings.get(child))

    def _add(self, child: int, reading: _BranchReading) -> None:
        found, total = reading.found, self.total
        self.total = total._replace(
            user=total.user + found.user,
            system=total.system + found.system,
            io=plus(total.io, found.io),
            unread=total.unread | found.unread,
        )
        self.marks |= reading.marks
        self._branches |= found.branches
        self._alive |= {state.pid: state for state in found.alive}
        self._clocks |= reading.walker.clocks
        self._child_above |= dict.fromkeys(reading.walker.clocks, child)

    def _subtract(self, reading: _BranchReading) -> None:
        """Call it before the reading's walker is used again, which replaces its clocks."""
        found, total = reading.found, self.total
        self.total = total._replace(
            user=total.user - found.user,
            system=total.system - found.system,
            io=minus(total.io, found.io),
            unread=total.unread - found.unread,
        )
        for key in reading.marks:
            self.marks.pop(key, None)
        for pid in reading.walker.clocks:
            for by_pid in (self._branches, self._alive, self._clocks, self._child_above):
                by_pid.pop(pid, None)


def _has_cpu_clocks(root: Stat) -> bool:
    return HAS_PROC and process.clock(root.pid) is not None


def _run_or_gone(clocks: dict[int, float | None]) -> list[int]:
    """The pids whose clocks have changed. This is all that an idle member costs, so `process.clock` is written out."""
    found, read_clock = [], time.clock_gettime
    for pid, before in clocks.items():
        try:
            if read_clock(~pid << 3 | 2) != before:
                found.append(pid)
        except OSError as error:
            raise_unless_the_kernels(error)
            found.append(pid)
    return found


def _private_bytes(state: Stat) -> int:
    pages = (read(f"/proc/{state.pid}/statm") or b"").split()
    return (int(pages[1]) - int(pages[2])) * PAGE if len(pages) > 2 else 0
