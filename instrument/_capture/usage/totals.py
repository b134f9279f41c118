"""One task's running totals, and how they become its usage.

Counters are floats, and NaN where they are unknown, as in the journal. So the compiled code needs no Python object
for any, and what follows from an unknown figure is unknown too.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import nan
from mmap import PAGESIZE
from typing import TYPE_CHECKING, Any

from instrument._capture.core.primitives import *  # noqa: F403
from instrument._journal import format
from instrument._journal.format import USAGE

if TYPE_CHECKING:
    from instrument._capture.usage.threads import TaskThread
    from instrument._control.board import Seen
    from instrument._kernel.process import Io
    from instrument._kernel.tree import Descendants

# ruff: noqa: F405
PLAIN, COROUTINE, GENERATOR = range(3)
_PLAIN = PLAIN
# An `exec` hands the child our peak mark as its own, so only a child's mark clearly above ours is its own.
_CLEARLY = 2 << 20
_LIBRARIES = 64 << 20
_NO_IO = (0, 0, 0, 0)


class Edge:
    """The counters of the process and its descendants as a task begins or ends."""

    time: int
    others_user: float
    others_system: float
    """`others_user` and `others_system` are the CPU of its descendants, alive or not."""
    read: float
    written: float
    disk_read: float
    disk_written: float
    reaped_peak: int
    reaped_faults: int
    forks: int
    blind: bool
    """It has children, and they could not be read."""
    is_partial: bool
    """It was read among many open tasks, and the process's counters are those of an edge a moment before."""
    tree: Descendants | None
    """None if there is no child, alive or not yet reaped."""
    children: int
    child_marks: dict[tuple[int, int], int] | None
    """Each descendant's peak mark, by its pid and start."""
    memory: float

    # Of the process alone.
    own_user: float
    own_system: float
    own_io: float
    """The sum of its four counts, with those of the children that it reaped."""
    most_resident: int
    faults: int
    """0 where the system does not count them, nor switches."""
    voluntary: int
    involuntary: int
    resident: float
    resident_files: float
    journal: int
    """Our journal's bytes, which are left out of the memory."""
    huge_pages: int
    """The resident bytes in huge pages. Read only at a last edge, after a child has set a new peak."""
    mark: float
    threads: float

    @property
    def user(self) -> float:
        return self.own_user + self.others_user

    @property
    def system(self) -> float:
        return self.own_system + self.others_system

    @property
    def io(self) -> Io | None:
        if isnan(self.read):
            return None
        return int(self.read), int(self.written), int(self.disk_read), int(self.disk_written)

    def copy_counters(self, other: Edge) -> None:
        self.own_user, self.own_system = other.own_user, other.own_system
        self.others_user, self.others_system = other.others_user, other.others_system
        self.read, self.written = other.read, other.written
        self.disk_read, self.disk_written = other.disk_read, other.disk_written
        self.reaped_peak, self.reaped_faults, self.forks = other.reaped_peak, other.reaped_faults, other.forks
        self.blind, self.tree, self.children = other.blind, other.tree, other.children
        self.child_marks, self.most_resident, self.faults = other.child_marks, other.most_resident, other.faults
        self.voluntary, self.involuntary = other.voluntary, other.involuntary

    def add_tree(self, tree: Descendants) -> None:
        self.children = len(tree.alive)
        self.others_user += tree.user
        self.others_system += tree.system
        self.read += tree.io[0]
        self.written += tree.io[1]
        self.disk_read += tree.io[2]
        self.disk_written += tree.io[3]

    def record(self, kind: int, span: int) -> bytes:
        """In the order of `Sample`."""
        return numbers_record(
            kind,
            self.time,
            span,
            self.own_user + self.others_user,
            self.own_system + self.others_system,
            self.memory,
            self.read,
            self.written,
            self.disk_read,
            self.disk_written,
            self.children,
            self.threads,
            self.resident,
            self.voluntary if self.faults else nan,
            self.involuntary if self.faults else nan,
        )


class TaskTotals:
    """What is known of one open task's usage."""

    # Set by `EdgeReader.open`.
    thread: TaskThread
    first: Edge
    thread_user: float
    thread_system: float
    thread_io: Io | None
    """The `thread_` fields are its thread's counters as the task began."""

    def prepare(self, kind: int, parent: TaskTotals | None, span: Any) -> None:
        """In place of `__init__`, whose arguments would have to be Python objects."""
        self.kind = kind
        self.parent = parent
        self.span = span
        """Until it is closed."""
        self.span_id: int = span.id
        self.is_open = False
        self.slot = 0
        """On the board, while it is sampled."""
        self.seen: Seen | None = None
        self.peak = 0.0
        self.exact = False
        """The kernel's mark covers the task, so `peak` is that of its process."""
        self.wakes_sampler = False
        """The sampler was not watching yet as it began."""

        # The rest is kept by `Overlap` and its `Remainder`.
        self.greenlet = 0
        self.overlapped = False
        self.stepped = kind != _PLAIN
        """It is a coroutine or a generator, or runs inside one, and so is charged step by step."""
        self.counts_by_thread = self.stepped
        """The process's counters include work that is not its own, so its figures are the sums kept here."""
        self.cpu_is_ambiguous = False
        """Those sums may have other tasks' CPU and I/O in them, or lack much of its own."""
        self.interrupts_another = False
        """It began on a thread that an unrelated task had given up in mid-block."""
        self.running = True
        self.inside: tuple[TaskTotals, ...] = ()
        """While it is suspended, itself and the tasks that were running inside it."""
        self.start_counting()

    def start_counting(self) -> None:
        self.open_children = 0
        self.user = self.system = 0.0
        """What it and its ended children used on their own threads."""
        self.other_cpu = 0.0
        """What subprocesses and other threads used for them."""
        self.io: Io | None = _NO_IO
        self.doubtful_cpu = self.doubtful_io = 0.0
        """Seconds and bytes that may be its own or another task's, and are in the figures of neither."""
        self.sampled_subprocess_cpu = 0.0
        """What the sampler saw its thread's subprocesses use, and is not in `other_cpu` yet."""
        self.cpu_at_last_split = 0.0

    def add_child(self, child: TaskTotals) -> None:
        """Take over the sums of a child that has ended, and any children that it leaves open."""
        self.open_children += child.open_children - 1
        self.user += child.user
        self.system += child.system
        self.other_cpu += child.other_cpu
        self.cpu_at_last_split += child.user + child.system
        self.add_io(child.io, _NO_IO)
        self.cpu_is_ambiguous = self.cpu_is_ambiguous or child.cpu_is_ambiguous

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

    def note_sharing(self, flag: int) -> None:
        """Record that the process's samples are not this task's alone, in case the process dies."""
        if self.span is not None:
            self.span._keep(format.record(format.FIRST, self.first.time, self.span_id, b"", flag))

    def usage_record(self, last: Edge) -> bytes:
        """The numbers are named as the fields of `Usage`, and a test holds them to its order."""
        first, seen = self.first, self.seen
        cpu_user = cpu_system = cpu_time = read_bytes = write_bytes = disk_read_bytes = disk_write_bytes = nan
        if not (first.blind or last.blind):
            cpu_user, cpu_system, cpu_time = self._cpu(last)
            read_bytes, write_bytes, disk_read_bytes, disk_write_bytes = self._io(last)
        reaped = last.reaped_faults != first.reaped_faults
        max_children = max(first.children, last.children, 1 if reaped else 0)
        max_threads = nan if isnan(first.threads + last.threads) else max(first.threads, last.threads)
        peak_memory = self._peak(last, reaped)
        if seen is not None:
            max_children = max(max_children, int(seen.max_children or 0))
            max_threads = _raised(max_threads, seen.max_threads)
        # The kernel's mark is exact, while a sample can be thrown off by our own journal changing segments.
        peak_exact = self.exact and not max_children and not isnan(peak_memory)
        if seen is not None and not peak_exact:
            peak_memory = _raised(peak_memory, seen.peak_memory)
        wall_time, start_memory, memory_growth = (
            (last.time - first.time) / 1e9,
            first.memory,
            peak_memory - first.memory,
        )
        peak_gpu_memory = gpu_utilization = gpu_energy = nan  # The task amends them.
        return numbers_record(
            USAGE, last.time, self.span_id,
            wall_time, cpu_user, cpu_system, cpu_time, start_memory, peak_memory, memory_growth, peak_exact,
            read_bytes, write_bytes, disk_read_bytes, disk_write_bytes, max_children, max_threads,
            peak_gpu_memory, gpu_utilization, gpu_energy, self.overlapped,
        )  # fmt: skip

    def _cpu(self, last: Edge) -> tuple[float, float, float]:
        first = self.first
        user, system = last.own_user - first.own_user, last.own_system - first.own_system
        own = user + system
        user += last.others_user - first.others_user
        system += last.others_system - first.others_system
        if not self.counts_by_thread:
            # A descendant that was orphaned takes its past with it, which must not eat our own time.
            total = max(user + system, own, 0.0)
            system = min(total, max(0.0, system))
            user = total - system
        elif self.cpu_is_ambiguous:
            return nan, nan, nan
        elif sys.platform != "linux":
            return nan, nan, self.user + self.system + self.other_cpu
        else:
            in_kernel = self.other_cpu * min(1.0, max(0.0, system / (user + system))) if user + system > 0 else 0.0
            user, system = max(0.0, self.user + self.other_cpu - in_kernel), max(0.0, self.system + in_kernel)
        return user, system, user + system

    def _io(self, last: Edge) -> tuple[float, float, float, float]:
        first = self.first
        read = written = disk_read = disk_written = nan
        if not self.counts_by_thread:
            if (first.tree is not None or last.tree is not None) and _unread(first) != _unread(last):
                return nan, nan, nan, nan
            read, written = last.read - first.read, last.written - first.written
            disk_read, disk_written = last.disk_read - first.disk_read, last.disk_written - first.disk_written
        elif not self.cpu_is_ambiguous and self.io is not None:
            read, written, disk_read, disk_written = self.io
        if min(read, written, disk_read, disk_written) < 0:
            return nan, nan, nan, nan
        # Once the kernel has written our segment out, our next store into it is charged to the thread again.
        return read, written, disk_read, 0.0 if written == 0 and disk_written <= last.journal else disk_written

    def _peak(self, last: Edge, reaped: bool) -> float:
        first = self.first
        if isnan(first.resident + last.resident):
            return nan
        own = max(self.peak, first.resident, last.resident)
        if self.seen is not None and not self.exact:
            own = max(own, self.seen.peak_resident)
        return own if first.tree is None and last.tree is None and not reaped else _tree_peak(first, last, own)


def nearest_open(totals: TaskTotals | None) -> TaskTotals | None:
    """The task itself, or else its closest ancestor that has not ended."""
    while totals is not None and not totals.is_open:
        totals = totals.parent
    return totals


def lineage(totals: TaskTotals | None) -> set[TaskTotals]:
    """The open ones among a task and its ancestors."""
    found = set()
    while (totals := nearest_open(totals)) is not None:
        found.add(totals)
        totals = totals.parent
    return found


def amend(record: bytes, fields: Sequence[str], **figures: float | None) -> bytes:
    """A record of numbers with some of them replaced. `fields` names them all, in order."""
    numbers = format.numbers_in(record)
    for name, value in figures.items():
        numbers[fields.index(name)] = value
    kind, _, _, time, subject = format.HEAD.unpack_from(record)
    return format.numbers(kind, time, subject, numbers)


def _unread(edge: Edge) -> frozenset[tuple[int, int, float]]:
    return frozenset() if edge.tree is None else edge.tree.unread


def _raised(figure: float, sampled: float | None) -> float:
    return max(0.0 if isnan(figure) else figure, sampled or 0.0) or nan


def _tree_peak(first: Edge, last: Edge, own_peak: float) -> float:
    """The highest of the lower bounds that the two edges give for the process and its descendants together."""
    descendants_held = min(first.memory - first.resident, last.memory - last.resident)
    return max(
        first.memory,
        last.memory,
        own_peak + descendants_held,
        min(first.memory, last.memory) + _live_descendants_spike(first, last, own_peak),
        _reaped_childs_peak(first, last, own_peak),
    )


def _live_descendants_spike(first: Edge, last: Edge, own_peak: float) -> float:
    if last.tree is None or not last.child_marks:
        return 0
    from instrument._kernel import marks  # `import instrument` loads this module, and must not load the kernel's.

    spike = marks.largest_spike(first.tree, first.child_marks or {}, last.tree, last.child_marks, int(own_peak))
    # It may be pages that we map too, and that are counted already. Beyond the size of libraries, assume that it is.
    mapped = max(first.resident_files, last.resident_files)
    return spike - mapped if mapped > _LIBRARIES else spike


def _reaped_childs_peak(first: Edge, last: Edge, own_peak: float) -> float:
    """A child too brief to be sampled has left its mark with the kernel, if it beat every child before it."""
    if last.reaped_peak <= max(first.reaped_peak, _raised(last.mark, own_peak) + _CLEARLY):
        return 0
    if first.tree is not None and (last.tree is None or first.tree.branches.keys() - last.tree.branches.keys()):
        return 0  # A child that was there before the task has been reaped, so the mark may be an earlier task's.
    if first.forks != last.forks:
        return last.reaped_peak  # A forked child's mark includes the pages that it shared with us.
    # Our own memory comes on top, without the libraries, which are shared, and without what we may have given back
    # while the child ran. That is what we faulted in without growing, where one fault can bring a whole huge page.
    private = min(first.resident - first.resident_files, last.resident - last.resident_files)
    faulted = (last.faults - first.faults) * PAGESIZE + last.huge_pages
    given_back = max(0, faulted - max(0, last.resident - first.resident))
    return last.reaped_peak + max(0, private - given_back)
