"""A journal of stacks. It records changes only: a thread stays as it was last stated.

Functions, stacks, causes and threads get numbers as they first appear in a segment, and a segment's records are parts
of one compressed stream. A new segment starts both afresh, and restates each live thread.
"""

from __future__ import annotations

import itertools
import json
import zlib
from collections import defaultdict
from typing import Any

from instrument._journal import format, layout
from instrument._journal.writer import Writer
from instrument._real import os, time
from instrument._remote.states import Cause, Gil
from instrument._stacks import origin
from instrument._stacks.origin import Stack
from instrument._stacks.scripts import Scripts

REVISION = 2
"""Of the JSON. The first does not state it, has no causes, and gives an entry point the name of its file."""

_HEARTBEAT_NS = 1_000_000_000
# Past any of these the tables would take much memory, here or in a reader, so they start afresh within the segment.
_MOST_NODES, _MOST_ENTRIES, _MOST_ENDED_THREADS = 50_000, 100_000, 5000
_MOST_FRAMES_REMEMBERED, _MOST_CAUSE_BYTES = 100_000, 2 << 20
# A stack may be 2,000 frames deep, and a record only so large.
_MOST_NEW_NODES = 100_000
# With no thread to write about, there is no record to carry the rounds.
_MOST_ROUNDS_UNWRITTEN = 4000


class Process:
    def __init__(self, log: StackLog, facts: dict[str, Any], *, is_command: bool = False) -> None:
        self.log = log
        self.is_command = is_command
        """The user asked us to run it."""
        self.facts = facts
        self.held: list[tuple[Stack, int]] = []
        self.copied_at: list[tuple[Stack, int]] = []
        """The stacks that copied most of its parent's pages. It is written along with the next change of `facts`."""
        log.changed[self] = log.processes[self] = None

    def learn(self, **facts: object) -> None:
        if not facts.items() <= self.facts.items():
            self.facts |= facts
            self.log.changed[self] = None

    def hold(self, largest: list[tuple[Stack, int]]) -> None:
        """The stacks that hold most of its memory now."""
        self.held = largest
        self.log.changed[self] = None

    def end(self) -> None:
        self.log.processes.pop(self, None)


class Thread:
    def __init__(self, process: Process, ident: int, native: int, *, main: bool) -> None:
        self.process = process
        self.ids = ident, native, int(main)
        self.is_main = main
        self._stack_as_read: Stack = ()
        self.stack: Stack = ()
        self.share = 0
        """The percentage of the time that it is on a CPU. 0 while it waits."""
        self.cause: Cause | None = None
        self._figures: _Figures = 0, 0, 0, 0
        self.effort = 0.0
        """The nanoseconds of CPU that it used between the last two samples."""

    def see(
        self,
        now: int,
        stack: Stack,
        share: int,
        cause: Cause | None = None,
        *,
        cpu: int | None = None,
        native_wait: int = 0,
        gil: Gil = Gil.NOT_KNOWN,
    ) -> None:
        """In the states `cpu` and `gc`, readers count the time that `share` leaves over as `runnable`.

        `cpu` is the percentage of a CPU to charge to this stack, if that is not `share`: native threads may add to it.
        `native_wait` is the percentage of the time that those waited for a CPU. Both may be far above 100.
        """
        log = self.process.log
        figures = share, share if cpu is None else cpu, native_wait, int(gil)
        if stack != self._stack_as_read:
            self._stack_as_read = stack
            self.stack = self.named(stack)
        elif figures == self._figures and cause == self.cause:
            return
        self.share, self.cause, self._figures = share, cause, figures
        log.samples.append((self, now, self.stack, cause, figures))

    def named(self, stack: Stack) -> Stack:
        """As it is to be recorded."""
        pid, is_command = self.process.facts.get("pid"), self.process.is_command
        return self.process.log.scripts.named(stack, pid, is_main=self.is_main, is_command=is_command)

    def grew(self, now: int, stack: Stack, size: int) -> None:
        self.process.log.growth.append((self, now, stack, size >> 10))

    def lose(self, last_seen: int) -> None:
        """Its process has gone, and so this stack was its last."""
        if self.stack:
            self.process.log.samples.append((self, last_seen, self.stack, None, (format.LAST_STACK, 0, 0, 0)))


_Figures = tuple[int, int, int, int]
"""The `share`, `cpu`, `native_wait` and `gil` of `Thread.see`."""
_Sample = tuple[Thread, int, Stack, Cause | None, _Figures]
"""The thread, the time, and then its stack, cause and figures from that time on."""
_Growth = tuple[Thread, int, Stack, int]
"""The thread, the time, the stack and the KiB."""


def _shown(file: str, directory: str) -> str:
    return file if origin.library(file) else file.removeprefix(directory)


class _Tables:
    """The numbers that have been given out, and in `new` what has yet to be written."""

    def __init__(self, directory: str, new_files: set[str]) -> None:
        self._directory, self._new_files = directory, new_files
        self.compressor = zlib.compressobj(6, zlib.DEFLATED, -15, 6)
        self.new: dict[str, Any] = defaultdict(list, revision=REVISION)
        self.nodes: dict[tuple[int, origin.Frame], int] = {}
        self._functions: dict[tuple[str, str, int], int] = {}
        self._stacks: dict[Stack, int] = {}
        self._threads: dict[Thread, int] = {}
        self._processes: dict[Process, int] = {}
        self._causes: dict[Cause | None, int] = {None: 0}
        self._entries = self._frames_remembered = self._cause_bytes = 0

    def are_full(self, live_threads: int) -> bool:
        # Fresh tables restate every live thread, so those must not count against them.
        ended_threads = max(len(self._threads), len(self._processes)) - live_threads
        entries = self._entries - live_threads
        if self._cause_bytes >= _MOST_CAUSE_BYTES and len(self._causes) > 2 * live_threads:
            return True
        return len(self.nodes) >= _MOST_NODES or entries >= _MOST_ENTRIES or ended_threads >= _MOST_ENDED_THREADS

    def node(self, stack: Stack) -> int:
        """A stack is its innermost frame and the stack of its caller. 0 is the empty one."""
        if (node := self._stacks.get(stack)) is not None:
            return node
        node = 0
        for frame in origin.without_ours(stack):
            caller, node = node, self.nodes.get((node, frame), 0)
            if not node:
                node = self.nodes[caller, frame] = len(self.nodes) + 1
                self.new["nodes"] += node - caller, self._function(frame), frame[2] - frame[3]
        self._frames_remembered += len(stack) + 1
        if self._frames_remembered > _MOST_FRAMES_REMEMBERED:
            self._stacks.clear()
            self._frames_remembered = 0
        self._stacks[stack] = node
        return node

    def _function(self, frame: origin.Frame) -> int:
        name, file, _, first_line = frame
        if (number := self._functions.get(key := (name, file, first_line))) is None:
            number = self._functions[key] = len(self._functions)
            shown = _shown(file, self._directory)
            self.new["functions"].append((name, shown, first_line))
            self._new_files.add(shown)
        return number

    def process(self, process: Process) -> int:
        number = self._processes.setdefault(process, len(self._processes))
        held = [(self.node(stack), size >> 10) for stack, size in process.held]
        facts = process.facts | {"held": held}
        if process.copied_at:
            facts["copied_at"] = [(self.node(stack), size >> 10) for stack, size in process.copied_at]
        self.new["processes"].append((number, facts))
        return number

    def samples(self, samples: list[_Sample], now: int) -> None:
        self._entries += len(samples)
        previous_tick = now // format.STACK_TICK
        for thread, moment, stack, cause, figures in samples:
            tick = moment // format.STACK_TICK
            where = self._thread(thread), tick - previous_tick, self._node_if_room(stack)
            self.new["samples"] += *where, *figures, self._cause(cause)
            previous_tick = tick

    def growth(self, growth: list[_Growth], now: int) -> None:
        self._entries += len(growth)
        previous_tick = now // format.STACK_TICK
        for thread, moment, stack, size in growth:
            tick = moment // format.STACK_TICK
            self.new["growth"] += self._thread(thread), tick - previous_tick, self._node_if_room(stack), size
            previous_tick = tick

    def _node_if_room(self, stack: Stack) -> int:
        return self.node(stack) if len(self.new.get("nodes", ())) < 3 * _MOST_NEW_NODES else 0

    def _thread(self, thread: Thread) -> int:
        if (number := self._threads.get(thread)) is None:
            number = self._threads[thread] = len(self._threads)
            owner = self._processes.get(thread.process)
            self.new["threads"].append((self.process(thread.process) if owner is None else owner, *thread.ids))
        return number

    def _cause(self, cause: Cause | None) -> int:
        number = self._causes.get(cause, 0)
        if cause is not None and not number:
            number = self._causes[cause] = len(self._causes)
            self.new["causes"].append(cause.stored)
            self._cause_bytes += cause.size
        return number


class StackLog:
    ended = 0

    def __init__(self, folder: str, max_size: int, identity: dict[str, Any], directory: str | None) -> None:
        """The user's files are named relative to `directory`."""
        self.processes: dict[Process, None] = {}
        self.changed: dict[Process, None] = {}
        self.samples: list[_Sample] = []
        self.growth: list[_Growth] = []
        self.rounds: list[int] = []
        """When the processes were looked at, changed or not. Only then is it known which span a stack ran in."""
        self.scripts = Scripts()
        self._folder = folder
        self._identity = identity | {"name": format.STACK_JOURNAL}
        self._directory = os.path.join(directory, "") if directory and directory != os.sep else ""
        self._writer = Writer(folder, layout.new_journal(layout.SAMPLER), self, max_size)
        self._tables: _Tables | None = None
        self._new_files: set[str] = set()
        self._written: dict[Thread, _Sample] = {}
        """The latest sample of each live thread."""
        self._written_at = self._checked_at = 0

    def shown(self, file: str) -> str:
        """The name under which a file is recorded."""
        return _shown(file, self._directory)

    def take_files(self) -> list[str]:
        """Those of the functions that were recorded since the last call."""
        found = sorted(self._new_files)
        self._new_files.clear()
        return found

    def restate(self) -> bytes:
        self._tables = None
        return format.facts(format.PROCESS, time.monotonic_ns(), 0, self._identity)

    def flush(self, now: int, *, anyway: bool = False) -> None:
        """Record what has changed. Every other thread is then known to have stayed as it was until `now`."""
        due = self._written and (anyway or now - self._written_at >= _HEARTBEAT_NS)
        if not (self.samples or self.growth or self.changed or due):
            del self.rounds[:-_MOST_ROUNDS_UNWRITTEN]
            return
        # A deleted run is for the program to start again.
        if os.path.isdir(self._folder):
            if self._writer.mapped and now - self._checked_at > _HEARTBEAT_NS:
                self._checked_at = now
                self._writer.check()
            self._store(now)
        for sample in self.samples:
            thread, _, stack, _, (share, *_) = sample
            if stack and share != format.LAST_STACK:
                self._written[thread] = sample
            else:
                self._written.pop(thread, None)
        self.samples, self.growth, self.rounds, self.changed, self._written_at = [], [], [], {}, now

    def _store(self, now: int) -> None:
        if self._tables is not None and not self._tables.are_full(len(self._written)):
            try:
                self._writer.write(self._record(self._tables, now))
                return
            except ValueError:
                pass  # The segment is full.
        tables = _Tables(self._directory, self._new_files)
        self.changed |= self.processes
        restated = [(thread, self._written_at, *sample[2:]) for thread, sample in self._written.items()]
        self._writer.append(self._record(tables, now, restated))
        self._tables = tables

    def _record(self, tables: _Tables, now: int, restated: list[_Sample] | None = None) -> bytes:
        for process in self.changed:
            tables.process(process)
        tables.samples((restated or []) + self.samples, now)
        tables.growth(self.growth, now)
        if self.rounds:
            ticks = (moment // format.STACK_TICK for moment in (now, *self.rounds))
            tables.new["rounds"] = [later - earlier for earlier, later in itertools.pairwise(ticks)]
        text = json.dumps(tables.new, separators=(",", ":")).encode()
        tables.new.clear()
        payload = tables.compressor.compress(text) + tables.compressor.flush(zlib.Z_SYNC_FLUSH)
        return format.record(format.STACKS, now, 0, payload, 0 if restated is None else format.AFRESH)
