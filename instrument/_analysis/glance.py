"""What a process and its descendants are doing now, read straight from them. `live.py` does this for a recording."""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from instrument import _secrets
from instrument._capture.session import ranks
from instrument._kernel import process, programs
from instrument._kernel.attached import AttachedTree
from instrument._kernel.process import Stat
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import Standing
from instrument._recording.stacks.reader import StackProcess, StackThread
from instrument._remote import runtime
from instrument._remote.process import open_process
from instrument._remote.states import RUNNING, Cause, State
from instrument._remote.thread_names import thread_names
from instrument._stacks import origin
from instrument._stacks.awaits import Awaits, Idle
from instrument._stacks.origin import Stack

if TYPE_CHECKING:
    from instrument._remote import frames
    from instrument._remote.rows import Row

# One reading gives the stacks. But only counters tell a wait for native threads, or for a CPU, from other states.
_READINGS, _PAUSE = 5, 0.015
# A thread that is ready, and has a CPU for less than this percentage of the time, is shown as waiting for one.
_MOSTLY = 50
_MOST_AWAITS = 10


class Member(NamedTuple):
    pid: int
    program: str
    cores: float | None
    memory: int
    threads: int


class Glimpse(NamedTuple):
    members: list[Member]
    """Parents first. Empty once all have ended."""
    stacks: Standing


class _Python:
    """One process whose stacks can be read."""

    def __init__(self, state: Stat, known: StackProcess) -> None:
        self.remote = open_process(state.pid)
        self._awaits = Awaits(self.remote.interpreter, lambda seconds: None)
        self.remote.on_block = self._awaits.on_block
        self._known = known
        self._directory = programs.directory(state.pid).rstrip("/") + "/"
        self._rows: dict[frames.Thread, Row] = {}
        """The latest of each thread."""
        self._since: dict[object, int] = {}
        """When each thread was first seen with its present stack and cause."""

    def threads(self) -> list[StackThread]:
        """As of the readings so far. An idle event loop is listed once for each await that it is waiting for."""
        self._awaits.catch_up()
        _, beginning = self.remote.take(time.monotonic_ns())
        self._rows |= {row.thread: row for rows in beginning for row in rows}
        self._rows = {thread: row for thread, row in self._rows.items() if row.stack}
        now, earlier, self._since, found = time.time_ns(), self._since, {}, []
        for thread, row in self._rows.items():
            for stack, cause in _stacks_and_causes(row):
                key = thread, stack, cause
                self._since[key] = earlier.get(key, now)
                found.append(self._describe(thread, stack, cause, self._since[key], now))
        if len(self._rows) > 1:
            self._name(found)
        return found

    def _name(self, threads: list[StackThread]) -> None:
        _secrets.remember(programs.environment(self.remote.pid))
        names = thread_names(self.remote.interpreter)
        for thread in threads:
            thread.name = _secrets.mask(names.get(thread.ident, ""))

    def _describe(self, thread: frames.Thread, stack: Stack, cause: Cause, since: int, now: int) -> StackThread:
        is_main = thread.native == self._known.pid
        innermost_first = reversed(origin.without_ours(stack))
        return StackThread(
            self._known,
            thread.ident,
            thread.native,
            is_main,
            stack=tuple((name, self._shown(file), line, first) for name, file, line, first in innermost_first),
            running=cause.state in RUNNING,
            cause=cause,
            since=since,
            seen=now,
            role=(places.MAIN if is_main else places.OTHER, "", 0, 0),
        )

    def _shown(self, file: str) -> str:
        return file if origin.library(file) or self._directory == "/" else file.removeprefix(self._directory)


class Glance:
    """Call `look` again and again."""

    def __init__(self, root: Stat) -> None:
        self._tree = AttachedTree(root.pid, root.start, without=os.getpid())
        self._pythons: dict[tuple[int, int, int], _Python] = {}
        """By pid, start and image, which changes with an `exec`."""
        self._clocks: dict[int, tuple[float, float | None]] = {}
        """When each process's CPU clock was last read, and what it said."""

    def look(self) -> Glimpse:
        """This takes up to a tenth of a second."""
        alive = self._tree.read().alive
        listed = self._meet(alive)
        before = {state.pid: self._clocks.get(state.pid) or _clock(state.pid) for state in alive}
        for _ in range(_READINGS):
            for python in self._pythons.values():
                python.remote.visit()
            time.sleep(_PAUSE)
            if all(state.status != "running" and process.clock(state.pid) == before[state.pid][1] for state in alive):
                break  # Nothing has run, so further readings would be the same.
        self._clocks = {state.pid: _clock(state.pid) for state in alive}
        members = [_member(state, _cores(before[state.pid], self._clocks[state.pid])) for state in alive]
        threads = [thread for python in self._pythons.values() for thread in python.threads()]
        return Glimpse(members, Standing(listed, threads))

    def _meet(self, alive: tuple[Stat, ...]) -> list[StackProcess]:
        """Returns the Pythons that cannot be read, each with the reason."""
        known, self._pythons, unread = self._pythons, {}, []
        for state in alive:
            key = state.pid, state.start, state.image
            if key in known:
                self._pythons[key] = known[key]
                continue
            described = StackProcess(None, None, state.pid, state.parent, ranks.rank(programs.environment(state.pid)))
            try:
                self._pythons[key] = _Python(state, described)
            except runtime.Unreadable as error:
                described.unread = str(error)
                unread.append(described)
            except runtime.NoInterpreter:
                continue
        return unread


def _stacks_and_causes(row: Row) -> Iterator[tuple[Stack, Cause]]:
    if row.cause is None:
        return
    if isinstance(idle := row.detail, Idle):
        for each in heapq.nlargest(_MOST_AWAITS, idle.shares, key=idle.shares.__getitem__):
            yield idle.at(each, row.cause)
    elif row.cause.state is State.CPU and row.share < _MOSTLY:
        yield row.stack, Cause(State.RUNNABLE)
    else:
        yield row.stack, row.cause


def _clock(pid: int) -> tuple[float, float | None]:
    return time.monotonic(), process.clock(pid)


def _cores(before: tuple[float, float | None], after: tuple[float, float | None]) -> float | None:
    if before[1] is None or after[1] is None:
        return None
    return max(0.0, after[1] - before[1]) / (after[0] - before[0])


def _member(state: Stat, cores: float | None) -> Member:
    return Member(state.pid, programs.program_of(state.pid).name or "?", cores, state.resident, state.threads)
