"""One task's running totals, and how they become its usage."""

from __future__ import annotations

import sys
from mmap import PAGESIZE
from typing import TYPE_CHECKING, Any

from instrument._journal.format import NAN

if TYPE_CHECKING:
    from instrument._capture.lanes import Lane
    from instrument._control.board import Seen
    from instrument._kernel.calls import Rusage
    from instrument._kernel.process import Io
    from instrument._kernel.tree import Descendants

PLAIN, COROUTINE, GENERATOR = range(3)
# An `exec` hands the child our peak mark as its own, so only a child's mark clearly above ours is its own.
_CLEARLY = 2 << 20
_LIBRARIES = 64 << 20
_NO_IO = (0, 0, 0, 0)
_UNKNOWN_IO = (None, None, None, None)


class Edge:
    """The counters of the process and its descendants as a task begins or ends."""

    time: int
    user: float
    system: float
    io: Io | None
    own: Rusage
    reaped_peak: int
    reaped_faults: int
    forks: int
    blind: bool
    """It has children, and they could not be read."""
    tree: Descendants | None
    """None if there is no child, alive or not yet reaped."""
    children: int
    child_marks: dict[tuple[int, int], int] | None
    """Each descendant's peak mark, by its pid and start."""
    resident: int | None
    resident_files: int
    memory: int | None
    mark: int | None
    threads: int | None

    def numbers(self) -> tuple[Any, ...]:
        """In the order of `Sample`."""
        io, own = self.io or _UNKNOWN_IO, self.own
        return (
            self.user,
            self.system,
            self.memory,
            io[0],
            io[1],
            io[2],
            io[3],
            self.children,
            self.threads,
            self.resident,
            own[4] if own[3] else None,
            own[5] if own[3] else None,
        )


class Account:
    def __init__(self, kind: int, parent: Account | None, home: Lane, first: Edge) -> None:
        self.kind = kind
        self.parent = parent
        self.home = home
        self.first = first
        self.is_open = True
        self.span: Any = None
        """While it is open."""
        self.peak = 0
        self.exact = False
        self.thread_cpu = (0.0, 0.0)
        self.thread_io: Io | None = None
        """With `thread_cpu`: its thread's counters as it began."""

        # The rest is kept by `Sharing`.
        self.overlapped = False
        self.blurred = False
        """Its thread ran other work while it was open, at moments that we could not see."""
        self.stepped = kind != PLAIN
        """It, or a task that it runs inside, is charged step by step."""
        self.running = True
        self.children = 0
        self.inside: tuple[Account, ...] = ()
        """While it is suspended, the tasks that were running inside it."""
        self.user = self.system = self.shared = self.settled = 0.0
        self.claim = 0.0
        """CPU that was seen in its thread's subprocesses, and that it has not been given yet."""
        self.io: Io | None = _NO_IO

    def add_io(self, after: Io | None, before: Io | None) -> None:
        io = self.io
        if io is None or after is None or before is None:
            self.io = None
        elif after != before:
            self.io = (
                io[0] + after[0] - before[0],
                io[1] + after[1] - before[1],
                io[2] + after[2] - before[2],
                io[3] + after[3] - before[3],
            )

    def usage(self, last: Edge, seen: Seen | None, journal_bytes: int) -> list[Any]:
        """In the order of `Usage`. The GPU's figures are left unknown."""
        first = self.first
        blind = first.blind or last.blind
        user, system, cpu = (None, None, None) if blind else self._cpu(last)
        io = _UNKNOWN_IO if blind else self._io(last, journal_bytes)
        reaped = last.reaped_faults != first.reaped_faults
        children = max(first.children, last.children, 1 if reaped else 0)
        threads = None if first.threads is None or last.threads is None else max(first.threads, last.threads)
        peak = self._peak(last, reaped)
        if seen is not None:
            children = max(children, int(seen.max_children or 0))
            threads = max(threads or 0, int(seen.max_threads or 0)) or None
        # The mark is exact, and a sample can be thrown off by our own journal changing segments.
        exact = self.exact and not children and peak is not None
        if seen is not None and not exact:
            peak = max(peak or 0, int(seen.peak_memory or 0)) or None
        return [
            (last.time - first.time) / 1e9,
            user,
            system,
            cpu,
            first.memory,
            peak,
            None if peak is None or first.memory is None else peak - first.memory,
            exact,
            io[0],
            io[1],
            io[2],
            io[3],
            children,
            threads,
            NAN,
            NAN,
            NAN,
            self.overlapped,
        ]

    def _cpu(self, last: Edge) -> tuple[float | None, float | None, float | None]:
        first = self.first
        user, system = last.user - first.user, last.system - first.system
        if not (self.overlapped or self.stepped):
            # A descendant that was orphaned takes its past with it, which must not eat our own time.
            total = max(user + system, last.own[0] + last.own[1] - first.own[0] - first.own[1], 0.0)
            system = min(total, max(0.0, system))
            user = total - system
        elif self.blurred:
            return None, None, None
        elif sys.platform != "linux":
            return None, None, self.user + self.system + self.shared
        else:
            in_kernel = self.shared * min(1.0, max(0.0, system / (user + system))) if user + system > 0 else 0.0
            user, system = max(0.0, self.user + self.shared - in_kernel), max(0.0, self.system + in_kernel)
        return user, system, user + system

    def _io(self, last: Edge, journal_bytes: int) -> tuple[int | None, ...]:
        if not (self.overlapped or self.stepped):
            self.io = _NO_IO
            self.add_io(last.io, self.first.io)
        elif self.blurred:
            self.io = None
        io = self.io
        if io is _NO_IO:
            return io
        if io is None or min(io) < 0:
            return _UNKNOWN_IO
        # Once the kernel has written our segment out, our next store into it is charged to the thread again.
        return (io[0], 0, io[2], 0) if io[1] == 0 and io[3] <= journal_bytes else io

    def _peak(self, last: Edge, reaped: bool) -> int | None:
        first = self.first
        if first.memory is None or last.memory is None or first.resident is None or last.resident is None:
            return None
        own = max(self.peak, first.resident, last.resident)
        if first.tree is None and last.tree is None and not reaped:
            return own
        others = min(first.memory - first.resident, last.memory - last.resident)
        # A worker's spike may be pages that we map too. Beyond the size of libraries, take it that it is.
        mapped = max(first.resident_files, last.resident_files)
        spiked = min(first.memory, last.memory) + _largest_spike(first, last, own) - mapped * (mapped > _LIBRARIES)
        peak = max(own + others, first.memory, last.memory, spiked)
        # A child too brief to be sampled left its mark with the kernel, if it beat every child before it.
        child = last.reaped_peak
        if child > max(first.reaped_peak, max(own, last.mark or 0) + _CLEARLY) and _none_left(first, last):
            # A forked child's mark includes the pages that it shared with us. Libraries are shared anyway.
            private = min(first.resident - first.resident_files, last.resident - last.resident_files)
            # What we faulted in without growing may have been given back while the child ran.
            private -= max(0, (last.own[3] - first.own[3]) * PAGESIZE - max(0, last.resident - first.resident))
            peak = max(peak, child + (max(0, private) if first.forks == last.forks else 0))
        return peak


def _none_left(first: Edge, last: Edge) -> bool:
    """Whether every child that was reaped was also born meanwhile, so that its mark is not an earlier task's."""
    if first.tree is None:
        return True
    return last.tree is not None and first.tree.branches.keys() <= last.tree.branches.keys()


def _largest_spike(first: Edge, last: Edge, own_peak: int) -> int:
    """The most that one surviving descendant took and gave back. It can be told where its mark has risen."""
    if last.tree is None or not last.child_marks:
        return 0
    earlier = {(state.pid, state.start): state.resident for state in first.tree.alive} if first.tree else {}
    largest = 0
    for state in last.tree.alive:
        key = state.pid, state.start
        mark = last.child_marks.get(key, 0)
        if key not in earlier:
            # A fork starts out with its parent's pages, which we know only of our own process.
            if not state.forked or state.pid in last.tree.branches:
                largest = max(largest, mark - max(state.resident, own_peak if state.forked else 0))
        elif mark > (first.child_marks or {}).get(key, mark):
            largest = max(largest, mark - max(state.resident, earlier[key]))
    return largest
