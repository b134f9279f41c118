"""Reads the journals of stacks. Each segment stands alone, and one that is damaged is good up to the damage."""

from __future__ import annotations

import math
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instrument._journal import format, layout
from instrument._kernel.refusals import tolerated
from instrument._recording.clocks import Shifts
from instrument._recording.journal import Journal, journals
from instrument._stacks import origin
from instrument._stacks.origin import Frame as Frame

Stack = tuple[Frame, ...]
"""Innermost first."""

MAIN, OTHER, BACKGROUND = "main thread", "thread", "background thread"
"""The name of the outermost frame of a sample, which has no file. A background thread hardly runs, and never ends."""
_MOST_TEXT = 64 << 20
_DEEPEST = 2100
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
    """When it came to this stack."""
    seen: int = 0
    gone: bool = False
    """Its process ended with it here."""
    wall: float = 0.0
    cpu: float = 0.0


class _Part:
    """The records from one fresh start of the tables to the next."""

    def __init__(self, journal: Journal) -> None:
        self._place = journal.process.host, journal.facts.pid_space
        self._inflater = zlib.decompressobj(-15)
        self._functions: list[tuple[str, str, int]] = []
        self._callers, self._frames = array("L", [0]), [("", "", 0, 0)]
        self.processes: dict[int, StackProcess] = {}
        self.threads: list[StackThread] = []
        self._open: dict[int, int] = {}
        """For each thread with a stack, the row that has yet to end."""
        self._rows = [array("q") for _ in range(5)]
        """Columns: start, end, thread, node, and share or else minus the KiB grown."""

    def add(self, now: int, payload: bytes) -> None:
        new = layout.parse_json(self._inflater.decompress(payload, _MOST_TEXT))
        if self._inflater.unconsumed_tail:
            raise ValueError("too large")
        self._functions += [(_text(name), _text(file), int(line)) for name, file, line in new.get("functions", ())]
        for back, function, line in _grouped(new.get("nodes", ()), 3):
            name, file, first_line = self._functions[function]
            if not 0 < back <= len(self._callers):
                raise ValueError("no such caller")
            self._callers.append(len(self._callers) - back)
            self._frames.append((name, file, first_line + int(line), first_line))
        for number, facts in new.get("processes", ()):
            self._learn(self.processes.setdefault(number, StackProcess(*self._place)), dict(facts))
        for process, ident, native, main in new.get("threads", ()):
            self.threads.append(StackThread(self.processes[process], int(ident), int(native), bool(main)))
        self._add_samples(now, new.get("samples", ()))
        at = now
        for thread, step, node, size in _grouped(new.get("growth", ()), 4):
            at += step * format.STACK_TICK
            if size > 0:
                self._add_row(at, thread, node, -size)
        ends = self._rows[1]
        for row in self._open.values():
            ends[row] = now

    def _add_samples(self, at: int, numbers: Sequence[int]) -> None:
        ends, unended = self._rows[1], self._open
        for thread, step, node, share in _grouped(numbers, 4):
            at += step * format.STACK_TICK
            if (row := unended.pop(thread, None)) is not None:
                ends[row] = at
            if node and share == format.LAST_STACK:
                if row is not None:
                    self._describe(thread, row).gone = True
            elif node:
                unended[thread] = self._add_row(at, thread, node, min(100, max(0, share)))

    def _add_row(self, at: int, thread: int, node: int, value: int) -> int:
        if not (0 <= thread < len(self.threads) and 0 <= node < len(self._frames) and abs(at) < 1 << 62 > abs(value)):
            raise ValueError("no such thread or stack")
        for column, number in zip(self._rows, array("q", (at, at, thread, node, value)), strict=True):
            column.append(number)
        return len(self._rows[0]) - 1

    def _learn(self, process: StackProcess, facts: dict[str, Any]) -> None:
        for name in ("pid", "parent", "rank", "dropped"):
            if type(facts.get(name)) is int:
                setattr(process, name, facts[name])
        for name in ("journal", "under", "wrapper", "unread"):
            setattr(process, name, _text(facts.get(name) or ""))
        process.inside = bool(facts.get("inside"))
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

    def finish(self) -> _Part:
        for thread, row in self._open.items():
            self._describe(thread, row)
        for start, end, number, _, share in zip(*self._rows, strict=True):
            if end > start:
                self.threads[number].wall += (end - start) / 1e9
                self.threads[number].cpu += (end - start) / 1e11 * share
        return self

    def samples(self) -> Iterator[StackSample]:
        starts, ends, threads, nodes, values = self._rows
        for row in [row for row, start in enumerate(starts) if ends[row] - start > 2 * _PIECE_NS]:
            start, length = starts[row], ends[row] - starts[row]
            pieces = min(_MOST_PIECES, math.ceil(length / _PIECE_NS))
            ends[row] = start + length // pieces
            for piece in range(1, pieces):
                added = self._add_row(start + length * piece // pieces, threads[row], nodes[row], values[row])
                ends[added] = start + length * (piece + 1) // pieces
        roles = [(_role(thread), "", 0, 0) for thread in self.threads]
        stacks: dict[tuple[int, str], Stack] = {}
        for row in sorted(range(len(starts)), key=starts.__getitem__):
            thread, role, node, value = self.threads[threads[row]], roles[threads[row]], nodes[row], values[row]
            if (stack := stacks.get((node, role[0]))) is None:
                stack = stacks[node, role[0]] = (*self._stack(node), role)
            wall, owner = max(0, ends[row] - starts[row]) / 1e9, thread.process
            cpu, memory = (wall * value / 100, 0) if value >= 0 else (0.0, -value << 10)
            yield StackSample(starts[row], owner.journal, thread.ident, stack, wall, cpu, memory, owner.wrapper)


def _role(thread: StackThread) -> str:
    if thread.main:
        return MAIN
    return BACKGROUND if thread.stack and thread.cpu < 0.02 * thread.wall else OTHER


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


def _parts(journal: Journal, segments: Sequence[int]) -> Iterator[_Part]:
    for number in segments if is_stack_journal(journal) else ():
        data = b""
        with tolerated():
            data = layout.read_file(layout.segment_path(journal.folder, journal.name, number), 4 * format.MAX_RECORD)
        if len(data) < format.RECORDS_AT or zlib.crc32(data[: format.LOST_AT]) != format.WHOLE:
            continue
        offset, at, part = format.HEADER.unpack_from(data)[3] - journal.clock_ahead, format.RECORDS_AT, None
        while size := format.whole_size(data, at):
            kind, flags, _, time, _ = format.HEAD.unpack_from(data, at)
            if kind == format.STACKS and flags & format.AFRESH:
                yield from [part.finish()] if part else []
                part = _Part(journal)
            if kind == format.STACKS and part is not None:
                try:
                    part.add(time + offset, data[at + format.HEAD.size : at + size - format.CHECKSUM.size])
                except (ValueError, TypeError, LookupError, OverflowError, zlib.error):
                    journal.problems.append(f"{layout.segment_path('', journal.name, number)} has damaged stacks")
                    break
            at += size
        yield from [part.finish()] if part else []


def samples(journal: Journal) -> Iterator[StackSample]:
    """In order of time. Nothing for a journal that holds no stacks."""
    for part in _parts(journal, journal.segments):
        yield from part.samples()


class Latest(NamedTuple):
    processes: list[StackProcess]
    threads: list[StackThread]
    """Those that are still there, or were when their process ended."""


def latest(journal: Journal, *, whole: bool = False) -> Latest:
    """How things stand at the end of a journal. Only the `whole` journal has every process that has ended."""
    processes: dict[object, StackProcess] = {}
    threads: dict[object, list[StackThread]] = {}
    # The last segment may have only just been made.
    parts = _parts(journal, journal.segments if whole else journal.segments[-1:])
    for part in parts if whole else list(parts) or _parts(journal, journal.segments[-2:-1]):
        threads = {pid: found for pid, found in threads.items() if found and found[0].gone}
        for process in part.processes.values():
            processes[process.pid], threads[process.pid] = process, []
        for thread in part.threads:
            if thread.stack and processes[thread.process.pid] is thread.process:
                threads[thread.process.pid].append(thread)
    return Latest(list(processes.values()), [thread for found in threads.values() for thread in found])
