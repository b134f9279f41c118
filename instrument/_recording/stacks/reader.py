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
from instrument._recording.stacks.places import BACKGROUND, MAIN, OTHER, Stack
from instrument._stacks import origin
from instrument._stacks.origin import Frame

_MOST_TEXT = 64 << 20
_DEEPEST = 2100
_MOST_FRAMES_REMEMBERED = 200_000
_EXIT_NS = 1_000_000
# A long wait is given in pieces, so that a window of time gets its part.
_PIECE_NS, _MOST_PIECES = 1_000_000_000, 256


class StackSample(NamedTuple):
    time: int
    process_id: str
    """The journal of its process, or "" if that has none."""
    thread: int
    stack: Stack
    wall: float
    cpu: float
    memory: int
    """By how many bytes its line came to hold more than ever before."""
    wrapper_id: str
    """The journal of the `instrument run` above its process, or ""."""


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
    since: int = 0
    """When it came to this stack, or else when the segment began."""
    seen: int = 0
    role: Frame = MAIN, "", 0, 0
    until: int = 0
    """When its latest stack ended, if one has."""
    gone: bool = False
    """Its process ended with it here."""
    wall: int = 0
    cpu: int = 0
    """Nanoseconds, of the rows that have ended."""
    rows: array[int] = field(default_factory=lambda: array("I"))
    growth: array[int] = field(default_factory=lambda: array("I"))


class Part:
    """The records from one fresh start of the tables to the next."""

    def __init__(self, journal: Journal) -> None:
        self._place = journal.process.host, journal.facts.pid_space
        self._inflater = zlib.decompressobj(-15)
        self._functions: list[tuple[str, str, int]] = []
        self._revision = 1
        self._callers, self._frames = array("L", [0]), [("", "", 0, 0)]
        """By node."""
        self._distinct_frames: dict[Frame, Frame] = {}
        self.processes: dict[int, StackProcess] = {}
        self.threads: list[StackThread] = []
        self.rounds = array("q")
        """The times at which stacks were read."""
        self._by_ident: dict[int, list[int]] = defaultdict(list)
        self._lately: dict[int, Stack] = {}
        self._mains: dict[StackProcess, int] = {}
        self._open: dict[int, int] = {}
        """For each thread with a stack, the row that has yet to end."""
        self._rows = [array("q") for _ in range(5)]
        """Columns: start, end, thread, node, and share or else minus the KiB grown."""

    def add(self, now: int, payload: bytes) -> None:
        new = layout.parse_json(self._inflater.decompress(payload, _MOST_TEXT))
        if self._inflater.unconsumed_tail:
            raise ValueError("too large")
        self._revision = operator.index(new.get("revision", self._revision))
        for name, file, first_line in new.get("functions", ()):
            recorded = _text(file) if self._revision > 1 else first_release.stack_file(_text(file))
            self._functions.append((_text(name), recorded, int(first_line)))
        for back, function, line in _grouped(new.get("nodes", ()), 3):
            name, file, first_line = self._functions[function]
            if not 0 < back <= len(self._callers):
                raise ValueError("no such caller")
            self._callers.append(len(self._callers) - back)
            frame = name, file, first_line + int(line), first_line
            self._frames.append(self._distinct_frames.setdefault(frame, frame))
        for number, facts in new.get("processes", ()):
            self._learn(self.processes.setdefault(number, StackProcess(*self._place)), dict(facts))
        for process, ident, native, main in new.get("threads", ()):
            if main:
                self._mains[self.processes[process]] = len(self.threads)
            self._by_ident[int(ident)].append(len(self.threads))
            self.threads.append(StackThread(self.processes[process], int(ident), int(native), bool(main)))
        self._add_samples(now, new.get("samples", ()))
        at = now
        for step in new.get("rounds", ()):
            self.rounds.append(at := at + operator.index(step) * format.STACK_TICK)
        at = now
        for thread, step, node, size in _grouped(new.get("growth", ()), 4):
            at += step * format.STACK_TICK
            if size > 0:
                self.threads[thread].growth.append(self._add_row(at, thread, node, -size))
        ends = self._rows[1]
        for row in self._open.values():
            ends[row] = now

    def _add_samples(self, at: int, numbers: Sequence[int]) -> None:
        (starts, ends, _, _, shares), unended = self._rows, self._open
        for number, step, node, share in _grouped(numbers, 4):
            at += step * format.STACK_TICK
            thread = self.threads[number]
            if (row := unended.pop(number, None)) is not None:
                ends[row] = thread.until = at
                thread.wall += at - starts[row]
                thread.cpu += (at - starts[row]) * shares[row] // 100
            if 0 <= share <= 100 and node:
                unended[number] = row = self._add_row(at, number, node, share)
                thread.rows.append(row)
            elif share == format.LAST_STACK and row is not None:
                self._describe(number, row).gone = True

    def _add_row(self, at: int, thread: int, node: int, value: int) -> int:
        if not (0 <= thread < len(self.threads) and 0 <= node < len(self._frames) and 0 < at < 1 << 62 > -value):
            raise ValueError("no such thread or stack")
        if type(at + thread + node + value) is not int:
            raise TypeError("not a whole number")
        starts, ends, threads, nodes, values = self._rows
        starts.append(at)
        ends.append(at)
        threads.append(thread)
        nodes.append(node)
        values.append(value)
        return len(starts) - 1

    def _learn(self, process: StackProcess, facts: dict[str, Any]) -> None:
        for name in ("pid", "parent", "rank", "dropped"):
            if type(facts.get(name)) is int:
                setattr(process, name, facts[name])
        for name in ("journal", "under", "wrapper", "unread"):
            setattr(process, name, _text(facts.get(name) or ""))
        process.inside, process.crashed = bool(facts.get("inside")), bool(facts.get("crashed"))
        process.looping = bool(facts.get("looping"))
        process.held = [(self._stack(node), int(size) << 10) for node, size in facts.get("held", ())[:20] if node]

    def _stack(self, node: int) -> Stack:
        frames: list[Frame] = []
        while node and len(frames) < _DEEPEST:
            frames.append(self._frames[node])
            node = self._callers[node]
        return tuple(frames)

    def _describe(self, number: int, row: int) -> StackThread:
        thread, (since, seen, _, node, share) = self.threads[number], (column[row] for column in self._rows)
        thread.stack, thread.running, thread.since, thread.seen = self._stack(node), share > 0, since, seen
        return thread

    def standing(self) -> list[StackThread]:
        """The threads that are still there, or were when their process ended."""
        for thread, row in self._open.items():
            self._describe(thread, row)
        for number, each in enumerate(self.threads):
            each.role = self._role(number)
        return [thread for number, thread in enumerate(self.threads) if thread.gone or number in self._open]

    def _role(self, number: int) -> Frame:
        thread, (starts, ends, _, _, shares) = self.threads[number], self._rows
        wall, cpu = thread.wall, thread.cpu
        if (row := self._open.get(number)) is not None:
            wall, cpu = wall + ends[row] - starts[row], cpu + (ends[row] - starts[row]) * shares[row] // 100
        # A daemon thread goes as the interpreter exits, just after the main thread's last frame.
        main = self._mains.get(thread.process, number)
        lingers = row is not None or (main not in self._open and thread.until > self.threads[main].until - _EXIT_NS)
        return MAIN if thread.main else BACKGROUND if lingers and cpu < 0.02 * wall else OTHER, "", 0, 0

    def numbers_of(self, ident: int) -> Sequence[int]:
        """Of the threads with this id, in any process."""
        return self._by_ident.get(ident, ())

    def between(self, number: int, start: int, end: int) -> Iterator[tuple[Stack, float, float, int]]:
        """One thread's stacks in that time, each with its wall time, CPU time and memory."""
        starts, ends, _, nodes, values = self._rows
        rows, growth, role = self.threads[number].rows, self.threads[number].growth, self._role(number)
        found: dict[int, list[int]] = defaultdict(lambda: [0, 0, 0])
        first, last = (bisect.bisect_right(rows, edge, key=starts.__getitem__) for edge in (start, end))
        for row in rows[max(0, first - 1) : last]:
            if (wall := min(end, ends[row]) - max(start, starts[row])) > 0:
                found[nodes[row]][0] += wall
                found[nodes[row]][1] += wall * values[row]
        first, last = (bisect.bisect_right(growth, edge, key=starts.__getitem__) for edge in (start, end))
        for row in growth[first:last]:
            found[nodes[row]][2] -= values[row] << 10
        # The tasks around this one will ask for the same stacks.
        self._lately = {node: self._lately.get(node) or self._stack(node) for node in found} or self._lately
        for node, (wall, cpu, memory) in found.items():
            yield (*self._lately[node], role), wall / 1e9, cpu / 1e11, memory

    def samples(self) -> Iterator[StackSample]:
        """This uses the part up."""
        starts, ends, threads, nodes, values = self._rows
        roles = list(map(self._role, range(len(self.threads))))
        for row in [row for row, start in enumerate(starts) if ends[row] - start > 2 * _PIECE_NS]:
            start, length = starts[row], ends[row] - starts[row]
            pieces = min(_MOST_PIECES, math.ceil(length / _PIECE_NS))
            ends[row] = start + length // pieces
            for piece in range(1, pieces):
                added = self._add_row(start + length * piece // pieces, threads[row], nodes[row], values[row])
                ends[added] = start + length * (piece + 1) // pieces
        stacks: dict[tuple[int, str], Stack] = {}
        frames_remembered = 0
        for row in sorted(range(len(starts)), key=starts.__getitem__):
            thread, role, node, value = self.threads[threads[row]], roles[threads[row]], nodes[row], values[row]
            if (stack := stacks.get((node, role[0]))) is None:
                if frames_remembered > _MOST_FRAMES_REMEMBERED:
                    stacks, frames_remembered = {}, 0
                stack = stacks[node, role[0]] = (*self._stack(node), role)
                frames_remembered += len(stack)
            wall, owner = max(0, ends[row] - starts[row]) / 1e9, thread.process
            cpu, memory = (wall * value / 100, 0) if value >= 0 else (0.0, -value << 10)
            yield StackSample(starts[row], owner.journal, thread.ident, stack, wall, cpu, memory, owner.wrapper)


def _text(value: object) -> str:
    return str(value)[: format.MAX_NAME].encode(errors="backslashreplace").decode()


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
