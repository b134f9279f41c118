"""One task's running totals, and how they become its usage."""

from __future__ import annotations

from typing import Any

from instrument._capture.lanes import Lane
from instrument._control.board import Seen
from instrument._kernel.own import Rusage
from instrument._kernel.process import Io, Stat

PLAIN, COROUTINE, GENERATOR = range(3)
# An `exec` hands the child our peak mark as its own, so only a child's mark clearly above ours is its own.
_CLEARLY = 2 << 20


class Edge:
    """The counters of the process and its descendants as a task begins or ends."""

    time = 0
    user = system = 0.0
    io: Io | None = None
    own: Rusage
    reaped: Rusage
    children: tuple[Stat, ...] = ()
    resident: int | None = None
    resident_files = 0
    memory: int | None = None
    mark: int | None = None
    threads: int | None = None
    forks = 0

    def numbers(self) -> tuple[Any, ...]:
        """In the order of `Sample`."""
        io = self.io or (None, None, None, None)
        switches = self.own[4:6]
        return (
            self.user,
            self.system,
            self.memory,
            *io,
            len(self.children),
            self.threads,
            self.resident,
            *switches,
        )


class Account:
    parent: Account | None = None
    home: Lane
    loop_lane: Lane
    first: Edge
    is_open = True
    overlapped = False
    blurred = False
    """Its thread ran other work while it was open, at moments that we could not see."""
    stepped = False
    """It, or a task that it runs inside, is charged step by step."""
    running = True
    children = 0
    inside: tuple[Account, ...] = ()
    """While it is suspended, the tasks that were running inside it."""
    user = system = shared = 0.0
    io: Io | None = (0, 0, 0, 0)
    settled = 0.0
    peak = 0
    exact = False

    def __init__(self, kind: int) -> None:
        self.kind = kind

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

    @property
    def has_process(self) -> bool:
        """Whether all that the process did meanwhile is this task's."""
        return not (self.overlapped or self.stepped)

    def usage(self, last: Edge, seen: Seen | None, journal_bytes: int) -> list[Any]:
        """In the order of `Usage`."""
        first = self.first
        user, system = self._cpu(last)
        reaped = last.reaped[3] != first.reaped[3]
        children = max(len(first.children), len(last.children), reaped)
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
            None if user is None or system is None else user + system,
            first.memory,
            peak,
            None if peak is None or first.memory is None else peak - first.memory,
            exact,
            *self._io(last, journal_bytes),
            children,
            threads,
            None,
            None,
            None,
            self.overlapped,
        ]

    def _cpu(self, last: Edge) -> tuple[float, float] | tuple[None, None]:
        first = self.first
        user, system = last.user - first.user, last.system - first.system
        if self.has_process:
            # A descendant that was orphaned takes its past with it, which must not eat our own time.
            total = max(user + system, last.own[0] + last.own[1] - first.own[0] - first.own[1])
            system = min(total, max(0.0, system))
            return total - system, system
        if self.blurred:
            return None, None
        in_kernel = self.shared * min(1.0, max(0.0, system / (user + system))) if user + system > 0 else 0.0
        return self.user + self.shared - in_kernel, self.system + in_kernel

    def _io(self, last: Edge, journal_bytes: int) -> tuple[int | None, ...]:
        if self.has_process:
            self.io = (0, 0, 0, 0)
            self.add_io(last.io, self.first.io)
        elif self.blurred:
            self.io = None
        io = self.io
        if io is None or min(io) < 0:
            return None, None, None, None
        # Once the kernel has written our segment out, our next store into it is charged to the thread again.
        return (io[0], 0, io[2], 0) if io[1] == 0 and io[3] <= journal_bytes else io

    def _peak(self, last: Edge, reaped: bool) -> int | None:
        first = self.first
        if first.memory is None or last.memory is None or first.resident is None or last.resident is None:
            return None
        own = max(self.peak, first.resident, last.resident)
        others = min(first.memory - first.resident, last.memory - last.resident)
        peak = max(own + others, first.memory, last.memory)
        # A child too brief to be sampled left its mark with the kernel, if it beat every child before it.
        child = last.reaped[2]
        if reaped and child > first.reaped[2] and child > max(own, last.mark or 0) + _CLEARLY:
            survivors = {(state.pid, state.start) for state in last.children}
            if all((state.pid, state.start) in survivors for state in first.children):
                # A forked child's mark includes the pages that it shared with us. Libraries are shared anyway.
                private = min(first.resident - first.resident_files, last.resident - last.resident_files)
                peak = max(peak, child + (private if first.forks == last.forks and not first.children else 0))
        return peak
