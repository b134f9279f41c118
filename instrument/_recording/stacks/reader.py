"""Reads the journals of stacks. Each segment stands alone, and one that is damaged is good up to the damage."""

from __future__ import annotations

import bisect
import math
import operator
import os
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instrument._journal import format, layout
from instrument._journal.segments import Record, Segment
from instrument._recording import first_release
from instrument._recording.clocks import Shifts
from instrument._recording.journal import Journal, journals
from instrument._recording.stacks.places import BACKGROUND, MAIN, OTHER, Activity, Stack
from instrument._remote.states import RUNNING, Cause, Gil, State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

_MOST_TEXT = 64 << 20
_DEEPEST = 2100
_LARGEST = 1 << 62
_MOST_FRAMES_REMEMBERED, _FRAMES_FOR_A_KEY = 200_000, 20
# The share of a CPU under which a thread that never ends is in the background.
HARDLY_RUNS = 0.02
_EXIT_NS = 1_000_000
# A long wait is given in pieces, so that a window of time gets its part.
_PIECE_NS, _MOST_PIECES = 1_000_000_000, 256
# A thread in one of these states wants a whole CPU. For the part of the time that it has none, it is `runnable`.
_WANTS_A_CPU = State.CPU, State.GC
_GILS = tuple(Gil)


class StackSample(NamedTuple):
    """A thread's samples overlap where its time is divided, as between `cpu` and `runnable`. Their `wall` adds up."""

    time: int
    process_id: str
    """The journal of its process, or "" if that has none."""
    thread: int
    stack: Stack
    wall: float
    cpu: float
    """It exceeds `wall` where native threads worked for this one."""
    memory: int
    """By how many bytes its line came to hold more than ever before."""
    wrapper_id: str
    """The journal of the `instrument run` above its process, or ""."""
    end: int
    pid: int | None
    state: State | None
    """None in a recording without states, and for a growth of memory."""
    waits_on: str | None
    waits_for: tuple[int, ...]
    """See `Cause`."""
    gil: Gil
    native_wait: float
    """The seconds that its native threads waited for a CPU."""
    native: int = 0
    """The kernel's id of its thread. A new thread often gets the `thread` of one that has ended, but not this."""

    @property
    def holds_gil(self) -> bool:
        """It had the GIL while another thread waited for it."""
        return self.gil is Gil.CONTENDED

    @property
    def cpu_with_gil(self) -> float:
        """Only the thread's own: native threads may still be spinning after a call."""
        return min(self.cpu, self.wall) if self.gil in (Gil.HELD, Gil.CONTENDED) else 0.0

    @property
    def cpu_without_gil(self) -> float:
        return self.cpu if self.gil is Gil.RELEASED else 0.0


@dataclass(eq=False)
class StackProcess:
    host: str | None
    space: str | None
    pid: int | None = None
    parent: int | None = None
    rank: int | None = None
    journal: str = ""
    under: str = ""
    """Its own journal, or that of the nearest process above it that has one."""
    wrapper: str = ""
    unread: str = ""
    """Why its stacks are not there. With no `pid`, that holds for the whole host."""
    inside: bool = False
    """A thread of its own took the samples."""
    crashed: bool = False
    """Its stack is the one that `faulthandler` gave."""
    looping: bool = False
    """Its memory grew in a loop of several lines, between which samples cannot tell for sure."""
    dropped: int = 0
    inherited: int = 0
    copied: int = 0
    copied_by_gc: int = 0
    """For a fork, in bytes: what it shared with its parent, what it has copied, and the collector's part of that."""
    copied_at: list[tuple[Stack, int]] = field(default_factory=list)
    held: list[tuple[Stack, int]] = field(default_factory=list)
    """The stacks that hold most of its memory, each with its bytes."""


@dataclass(eq=False)
class StackThread:
    """As it was last seen."""

    process: StackProcess
    ident: int
    native: int
    main: bool
    stack: Stack = ()
    running: bool = False
    cause: Cause | None = None
    since: int = 0
    """When it came to this stack and cause, or else when the segment began."""
    seen: int = 0
    role: Frame = MAIN, "", 0, 0
    until: int = 0
    """When its latest stack ended, if one has."""
    gone_by: int = 0
    """If its process ended with it here, when that was noticed. It ended at some time between `seen` and this."""
    name: str = ""
    """Only `top --pid` reads it. A recording holds none."""
    wall: int = 0
    cpu: int = 0
    """Nanoseconds, of the rows that have ended."""
    rows: array[int] = field(default_factory=lambda: array("I"))
    growth: array[int] = field(default_factory=lambda: array("I"))


_Details = tuple[int, int, int, int]
"""A sample's last four numbers: its CPU, its native threads' wait, its use of the GIL, and its cause."""


class _Rows:
    """Each row is one thread at one stack for a time, or one growth of memory. Columns keep them small."""

    def __init__(self) -> None:
        self.starts, self.ends = array("q"), array("q")
        self.threads, self.nodes = array("I"), array("I")
        self.values = array("q")
        """The percentage of a CPU that the thread had, or minus the KiB by which memory grew."""
        self.cpus, self.native_waits = array("I"), array("I")
        """Percentages: see `Thread.see`."""
        self.gils, self.causes = array("B"), array("I")

    def __len__(self) -> int:
        return len(self.starts)

    def add(self, start: int, thread: int, node: int, value: int, details: _Details) -> int:
        """Returns the new row's number. It lasts no time until its end is set."""
        cpu, native_wait, gil, cause = details
        self.starts.append(start)
        self.cpus.append(cpu)
        self.native_waits.append(native_wait)
        self.gils.append(gil)
        self.causes.append(cause)
        self.ends.append(start)
        self.threads.append(thread)
        self.nodes.append(node)
        self.values.append(value)
        return len(self.starts) - 1

    def wall(self, row: int) -> int:
        return self.ends[row] - self.starts[row]

    def cpu(self, row: int) -> int:
        return self.wall(row) * self.cpus[row] // 100

    def begun_by(self, rows: Sequence[int], moment: int) -> int:
        """How many of these rows, which are in order of time, had begun by then."""
        return bisect.bisect_right(rows, moment, key=self.starts.__getitem__)

    def split(self, row: int) -> None:
        """Cut a long row into pieces of equal length."""
        start, length = self.starts[row], self.wall(row)
        pieces = min(_MOST_PIECES, math.ceil(length / _PIECE_NS))
        self.ends[row] = start + length // pieces
        details = self.cpus[row], self.native_waits[row], self.gils[row], self.causes[row]
        contents = self.threads[row], self.nodes[row], self.values[row], details
        for piece in range(1, pieces):
            added = self.add(start + length * piece // pieces, *contents)
            self.ends[added] = start + length * (piece + 1) // pieces


class _Portion(NamedTuple):
    """The part of a row that was spent in one state. Its figures are fractions of the row's length."""

    state: State | None
    waits_on: str | None
    waits_for: tuple[int, ...]
    wall: float
    cpu: float = 0.0
    native_wait: float = 0.0


class Part:
    """The records from one fresh start of the tables to the next. A node is a frame together with its callers."""

    def __init__(self, journal: Journal) -> None:
        self.processes: dict[int, StackProcess] = {}
        self.threads: list[StackThread] = []
        self.rounds = array("q")
        """The times at which stacks were read."""
        self._place = journal.process.host, journal.facts.pid_space
        self._inflater = zlib.decompressobj(-15)
        self._revision = 1
        self._functions: list[tuple[str, str, int]] = []
        self._callers, self._frames = array("L", [0]), [("", "", 0, 0)]
        """By node."""
        self._distinct_frames: dict[Frame, Frame] = {}
        self._causes: list[Cause | None] = [None]
        self._cause_bytes = 0
        self._by_ident: dict[int, list[int]] = defaultdict(list)
        self._main_threads: dict[StackProcess, int] = {}
        self._rows = _Rows()
        self._open_rows: dict[int, int] = {}
        """For each thread with a stack, the row that has yet to end."""
        self._stacks: dict[tuple[int, Frame], Stack] = {}
        self._frames_remembered = 0

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        tables = 20 * len(self._frames) + 700 * len(self.threads) + self._cause_bytes
        return 53 * len(self._rows) + tables + 8 * self._frames_remembered

    # Taking in records. A damaged one raises any of the errors that `StackSegment` catches.

    def add(self, now: int, payload: bytes) -> None:
        new = layout.parse_json(self._inflater.decompress(payload, _MOST_TEXT))
        if self._inflater.unconsumed_tail:
            raise ValueError("too large")
        self._revision = operator.index(new.get("revision", self._revision))
        self._add_functions(new.get("functions", ()))
        self._add_nodes(new.get("nodes", ()))
        for number, facts in new.get("processes", ()):
            self._learn(self.processes.setdefault(number, StackProcess(*self._place)), dict(facts))
        self._add_threads(new.get("threads", ()))
        self._add_causes(new.get("causes", ()))
        samples = new.get("samples", ())
        self._add_samples(now, samples if self._revision > 1 else first_release.stack_samples(samples))
        self._add_rounds(now, new.get("rounds", ()))
        self._add_growth(now, new.get("growth", ()))
        for row in self._open_rows.values():
            self._rows.ends[row] = now

    def _add_functions(self, functions: Sequence[Sequence[Any]]) -> None:
        for name, file, first_line in functions:
            recorded = parse_text(file) if self._revision > 1 else first_release.stack_file(parse_text(file))
            self._functions.append((parse_text(name), recorded, int(first_line)))

    def _add_nodes(self, numbers: Sequence[int]) -> None:
        for back, function, line in _grouped(numbers, 3):
            name, file, first_line = self._functions[function]
            if not 0 < back <= len(self._callers):
                raise ValueError("no such caller")
            frame = name, file, first_line + int(line), first_line
            self._callers.append(len(self._callers) - back)
            self._frames.append(self._distinct_frames.setdefault(frame, frame))

    def _learn(self, process: StackProcess, facts: dict[str, Any]) -> None:
        for name in ("pid", "parent", "rank", "dropped", "inherited", "copied", "copied_by_gc"):
            if type(facts.get(name)) is int:
                setattr(process, name, facts[name])
        for name in ("journal", "under", "wrapper", "unread"):
            setattr(process, name, parse_text(facts.get(name) or ""))
        for name in ("inside", "crashed", "looping"):
            setattr(process, name, bool(facts.get(name)))
        process.held = self._sized_stacks(facts.get("held", ()))
        process.copied_at = self._sized_stacks(facts.get("copied_at", ()))

    def _sized_stacks(self, pairs: Sequence[Sequence[int]]) -> list[tuple[Stack, int]]:
        return [(self._stack(node), int(size) << 10) for node, size in pairs[:20] if node]

    def _add_threads(self, threads: Sequence[Sequence[int]]) -> None:
        for process, ident, native, is_main in threads:
            thread = StackThread(self.processes[process], int(ident), int(native), bool(is_main))
            if thread.main:
                self._main_threads[thread.process] = len(self.threads)
            self._by_ident[thread.ident].append(len(self.threads))
            self.threads.append(thread)

    def _add_causes(self, causes: Sequence[Sequence[Any]]) -> None:
        for cause in map(parse_cause, causes):
            self._causes.append(cause)
            self._cause_bytes += cause.size

    def _add_samples(self, now: int, numbers: Sequence[int]) -> None:
        rows, at = self._rows, now
        for number, step, node, share, cpu, native_wait, gil, cause in _grouped(numbers, 8):
            at += step * format.STACK_TICK
            thread = self.threads[number]
            last_row = self._open_rows.pop(number, None)
            if last_row is not None:
                rows.ends[last_row] = thread.until = at
                thread.wall += rows.wall(last_row)
                thread.cpu += rows.cpu(last_row)
            if 0 <= share <= 100 and node:
                self._open_rows[number] = self._add_row(at, number, node, share, (cpu, native_wait, gil, cause))
                thread.rows.append(self._open_rows[number])
            elif share == format.LAST_STACK and last_row is not None:
                self._set_last_seen(thread, last_row)
                thread.gone_by = now

    def _add_rounds(self, at: int, steps: Sequence[int]) -> None:
        for step in steps:
            at += operator.index(step) * format.STACK_TICK
            self.rounds.append(at)

    def _add_growth(self, at: int, numbers: Sequence[int]) -> None:
        for thread, step, node, size in _grouped(numbers, 4):
            at += step * format.STACK_TICK
            if size > 0:
                self.threads[thread].growth.append(self._add_row(at, thread, node, -size))

    def _add_row(self, at: int, thread: int, node: int, value: int, details: _Details = (0, 0, 0, 0)) -> int:
        if not (0 <= thread < len(self.threads) and 0 <= node < len(self._frames)):
            raise ValueError("no such thread or stack")
        if not (0 < at < _LARGEST and abs(value) < _LARGEST):
            raise ValueError("no such time or size")
        if not (min(details) >= 0 and max(details) < 1 << 32 and details[-1] < len(self._causes)):
            raise ValueError("no such share or cause")
        if details[2] >= len(_GILS):
            raise ValueError("no such use of the GIL")
        if type(at + thread + node + value + sum(details)) is not int:
            raise TypeError("not a whole number")
        return self._rows.add(at, thread, node, value, details)

    # Questions

    def _stack(self, node: int) -> Stack:
        frames: list[Frame] = []
        while node and len(frames) < _DEEPEST:
            frames.append(self._frames[node])
            node = self._callers[node]
        return tuple(frames)

    def _stack_in_role(self, node: int, role: Frame) -> Stack:
        """The same stacks are asked for again and again, but all of them as tuples would be too large."""
        stack = self._stacks.get((node, role))
        if stack is None:
            if self._frames_remembered > _MOST_FRAMES_REMEMBERED:
                self._stacks, self._frames_remembered = {}, 0
            stack = self._stacks[node, role] = (*self._stack(node), role)
            self._frames_remembered += len(stack) + _FRAMES_FOR_A_KEY
        return stack

    def _set_last_seen(self, thread: StackThread, row: int) -> None:
        rows = self._rows
        thread.stack, thread.cause = self._stack(rows.nodes[row]), self._causes[rows.causes[row]]
        thread.running = rows.values[row] > 0 if thread.cause is None else thread.cause.state in RUNNING
        thread.since, thread.seen = rows.starts[row], rows.ends[row]

    def standing(self) -> list[StackThread]:
        """The threads that are still there, or were when their process ended."""
        for number, row in self._open_rows.items():
            self._set_last_seen(self.threads[number], row)
        for number, thread in enumerate(self.threads):
            thread.role = self._role(number)
        return [thread for number, thread in enumerate(self.threads) if thread.gone_by or number in self._open_rows]

    def last_seen(self) -> list[StackThread]:
        """Every thread that has had a stack, at its latest. Unlike `standing`, also those that ended by themselves."""
        for number, thread in enumerate(self.threads):
            if thread.rows:
                self._set_last_seen(thread, thread.rows[-1])
                thread.role = self._role(number)
        return [thread for thread in self.threads if thread.rows]

    def _role(self, number: int) -> Frame:
        thread, row = self.threads[number], self._open_rows.get(number)
        if thread.main:
            return MAIN, "", 0, 0
        wall, cpu = thread.wall, thread.cpu
        if row is not None:
            wall, cpu = wall + self._rows.wall(row), cpu + self._rows.cpu(row)
        # A daemon thread goes as the interpreter exits, just after the main thread's last frame.
        main = self._main_threads.get(thread.process, number)
        outlived_main = main not in self._open_rows and thread.until > self.threads[main].until - _EXIT_NS
        never_ends = row is not None or outlived_main
        return BACKGROUND if never_ends and cpu < HARDLY_RUNS * wall else OTHER, "", 0, 0

    def numbers_of(self, ident: int) -> Sequence[int]:
        """Of the threads with this id, in any process."""
        return self._by_ident.get(ident, ())

    def _portions(self, row: int) -> list[_Portion]:
        """How a row's time divides between states."""
        rows = self._rows
        cause, own = self._causes[rows.causes[row]], rows.values[row] / 100
        charged = rows.cpus[row] / 100, rows.native_waits[row] / 100
        if own < 0:
            return [_Portion(None, None, (), 0.0)]
        if cause is None:
            return [_Portion(None, None, (), 1.0, *charged)]
        why = cause.state, cause.waits_on, cause.waits_for
        if cause.state not in _WANTS_A_CPU or own == 1:
            return [_Portion(*why, 1.0, *charged)]
        if own == 0:
            return [_Portion(State.RUNNABLE, None, (), 1.0, *charged)]
        return [_Portion(*why, own, *charged), _Portion(State.RUNNABLE, None, (), 1 - own)]

    def between(
        self, number: int, start: int, end: int, *, unwritten: int = 0
    ) -> Iterator[tuple[Activity, float, float, int]]:
        """What one thread did in that time, each with its wall time, CPU time and memory.

        A thread that is still there is taken to stay as it was for `unwritten` nanoseconds after the last record.
        """
        rows, thread, role = self._rows, self.threads[number], self._role(number)
        totals: dict[tuple[int, State | None, str | None, bool], list[float]] = defaultdict(lambda: [0.0, 0.0, 0])
        for row in thread.rows[max(0, rows.begun_by(thread.rows, start) - 1) : rows.begun_by(thread.rows, end)]:
            row_end = rows.ends[row] + (unwritten if row == self._open_rows.get(number) else 0)
            seconds = (min(end, row_end) - max(start, rows.starts[row])) / 1e9
            if seconds <= 0:
                continue
            for portion in self._portions(row):
                total = totals[rows.nodes[row], portion.state, portion.waits_on, rows.gils[row] == Gil.CONTENDED]
                total[0] += seconds * portion.wall
                total[1] += seconds * portion.cpu
        for row in thread.growth[rows.begun_by(thread.growth, start) : rows.begun_by(thread.growth, end)]:
            totals[rows.nodes[row], None, None, False][2] -= rows.values[row] << 10
        for (node, state, waits_on, holds_gil), (wall, cpu, memory) in totals.items():
            yield Activity(self._stack_in_role(node, role), state, waits_on, holds_gil), wall, cpu, int(memory)

    def samples(self) -> Iterator[StackSample]:
        """In order of time. This uses the part up."""
        rows, roles = self._rows, list(map(self._role, range(len(self.threads))))
        for row in range(len(rows)):
            if rows.wall(row) > 2 * _PIECE_NS:
                rows.split(row)
        for row in sorted(range(len(rows)), key=rows.starts.__getitem__):
            number, start, length = rows.threads[row], rows.starts[row], max(0, rows.wall(row))
            thread, stack = self.threads[number], self._stack_in_role(rows.nodes[row], roles[number])
            for portion in self._portions(row):
                yield StackSample(
                    time=start,
                    process_id=thread.process.journal,
                    thread=thread.ident,
                    stack=stack,
                    wall=length / 1e9 * portion.wall,
                    cpu=length / 1e9 * portion.cpu,
                    memory=max(0, -rows.values[row]) << 10,
                    wrapper_id=thread.process.wrapper,
                    end=start + length,
                    pid=thread.process.pid,
                    state=portion.state,
                    waits_on=portion.waits_on,
                    waits_for=portion.waits_for,
                    gil=_GILS[rows.gils[row]],
                    native_wait=length / 1e9 * portion.native_wait,
                    native=thread.native,
                )


def parse_text(value: object) -> str:
    return str(value)[: format.MAX_NAME].encode(errors="backslashreplace").decode()


def parse_cause(stored: Sequence[Any]) -> Cause:
    cause = Cause.from_stored(stored)
    return cause if cause.waits_on is None else cause._replace(waits_on=parse_text(cause.waits_on))


def _grouped(numbers: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(numbers)] * size, strict=False)


def essence(stack: Stack) -> Stack:
    """A short stack that is charged to the same line: for where there is no room for the whole."""
    own = origin.own_frame(stack[::-1])
    at = 0 if own is None else len(stack) - 1 - own
    return tuple(
        frame
        for index, frame in enumerate(stack)
        if index < min(2, at) or index in (at - 1, at) or not frame[1] or origin.starts_worker(frame)
    )


def is_stack_journal(journal: Journal) -> bool:
    return not journal.is_program and journal.process.name == format.STACK_JOURNAL


def stack_journals(folder: str, shifts: Shifts | None = None) -> list[Journal]:
    return list(filter(is_stack_journal, journals(folder, layout.SAMPLER, shifts=shifts)))


class StackSegment:
    """One segment, read as far as it has been written."""

    def __init__(self, journal: Journal, number: int) -> None:
        self._journal = journal
        self._segment = Segment(journal.folder, journal.name, number)
        self._anchor: int | None = None
        self._is_damaged = False
        self._parts: list[Part] = []

    def parts(self) -> list[Part]:
        """Call it again to have what was written meanwhile added."""
        for record in self._new_records():
            self._add(record)
        return self._parts

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        return sum(part.size for part in self._parts)

    def take_parts(self) -> Iterator[Part]:
        """As `parts`, for one pass. It holds one part at a time, where a segment can have many."""
        for record in self._new_records():
            if record.flags & format.AFRESH and self._parts:
                yield self._parts.pop()
            self._add(record)
        if self._parts:
            yield self._parts.pop()

    def _new_records(self) -> Iterator[Record]:
        if self._anchor is None:
            header = self._segment.header_if_readable()
            if header is None:
                return
            self._anchor = header.anchor - self._journal.clock_ahead
        for record in self._segment.new_records():
            if self._is_damaged:
                return
            if record.kind == format.STACKS:
                yield record._replace(time=record.time + self._anchor)

    def _add(self, record: Record) -> None:
        if record.flags & format.AFRESH:
            self._parts.append(Part(self._journal))
        if not self._parts:
            return
        try:
            self._parts[-1].add(record.time, record.payload)
        except (ValueError, TypeError, LookupError, OverflowError, zlib.error):
            self._is_damaged = True
            self._journal.problems.append(f"{os.path.basename(self._segment.path)} has damaged stacks")


def samples(journal: Journal) -> Iterator[StackSample]:
    """In order of time. Nothing for a journal that holds no stacks."""
    if not is_stack_journal(journal):
        return
    for number in journal.segments:
        for part in StackSegment(journal, number).take_parts():
            yield from part.samples()
