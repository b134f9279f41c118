"""Watching a process tree's memory against a limit, and ending the tree."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterable

from instrument._kernel import cgroup, process, tree
from instrument._kernel.charge import JobMeter, TreeMeter
from instrument._kernel.files import read
from instrument._kernel.process import Stat
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

# Bytes a second. The next reading comes before a leak of this speed could reach the limit.
_FASTEST_LEAK = 4 << 30
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 0.1
_PR_SET_CHILD_SUBREAPER = 36


class Gauge:
    """The charge for one process tree, read the more often the nearer it is to a limit."""

    def __init__(self, began: float, memory_cgroup: str | None) -> None:
        """`memory_cgroup` is the folder of the tree's. None stands for that of this process."""
        memory_cgroup = memory_cgroup or next(iter(cgroup.of_this_process().memory), None)
        self.due = 0.0
        """When to read again, on the monotonic clock."""
        self._tree, self._meter, self._job = tree.Tree(), TreeMeter(), JobMeter(began, memory_cgroup)

    def read(self, root: Stat, limit: float, *, descendants_only: bool = False) -> int:
        now, cpu = time.monotonic(), time.thread_time()
        below = self._tree.descendants(root)
        members = below.alive if descendants_only else (root, *below.alive)
        self._tree.memory(members)
        reading = self._meter.read(self._tree, members)
        total = self._job.read({root.pid: reading}).total
        wait = min(max((limit - total) / _FASTEST_LEAK, _SHORTEST_WAIT), _LONGEST_WAIT)
        # A large tree is slow to read, and must not take a whole core.
        self.due = now + max(wait, 4 * (time.thread_time() - cpu))
        return total


def children_of_thread(pid: int, thread: int) -> list[int]:
    """The oldest first."""
    return [int(child) for child in (read(f"/proc/{pid}/task/{thread}/children") or b"").split()]


def children_of(pid: int) -> list[int]:
    state = process.stat(pid)
    return tree.children_of(state) if state else []


def resident_in_trees(roots: Iterable[Stat]) -> int:
    """Of these processes and their descendants, counting a shared page in each."""
    members = list(roots)
    for state in members:
        members += filter(None, map(process.stat, tree.children_of(state)))
    return sum(state.resident for state in members)


def thread_state(pid: int, thread: int) -> Stat | None:
    return process.parse_stat(thread, read(f"/proc/{pid}/task/{thread}/stat"))


def handles_signal(pid: int, number: int) -> bool:
    for line in (read(f"/proc/{pid}/status") or b"").splitlines():
        if line.startswith(b"SigCgt:"):
            return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def send(states: Iterable[Stat], number: int) -> None:
    for state in states:
        if process.is_alive(state.pid, state.start):
            with tolerated():
                os.kill(state.pid, number)


def kill_trees(pids: Iterable[int]) -> None:
    """Kill these processes with their descendants. Each is stopped first, so that it can start no other."""
    assert sys.platform != "win32"
    waiting, stopped = list(pids), list[Stat]()
    try:
        for pid in waiting:
            if (state := process.stat(pid)) and state.status != "zombie" and not _serves_the_whole_process(pid):
                stopped.append(state)
                send([state], signal.SIGSTOP)
                waiting += tree.children_of(state)
    finally:
        send(reversed(stopped), signal.SIGKILL)


def _serves_the_whole_process(pid: int) -> bool:
    """Such a helper is started by whichever task needs it first."""
    return tree.is_ours(pid) or b".resource_tracker import" in (read(f"/proc/{pid}/cmdline") or b"")


def adopt_orphans() -> None:
    """From now on a descendant whose parent exits stays in this process's tree."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def give_back_free_memory() -> None:
    """glibc keeps what was freed in small pieces, and that would be charged to the next task."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
