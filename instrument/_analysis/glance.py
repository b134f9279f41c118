"""What a process and its descendants are doing now, read straight from them. `live.py` does this for a recording."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, NamedTuple

from instrument._capture.session import ranks
from instrument._kernel import process, programs
from instrument._kernel.attached import AttachedTree
from instrument._kernel.process import Stat
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import Standing
from instrument._recording.stacks.reader import StackProcess, StackThread
from instrument._remote import access, runtime
from instrument._remote.states import Cause, State
from instrument._stacks import origin

if TYPE_CHECKING:
    from instrument._remote.rows import Row

# One reading gives the stacks. But only counters tell a wait for native threads, or for a CPU, from other states.
_READINGS, _PAUSE = 5, 0.015
# A thread that is ready, and has a CPU for less than this percentage of the time, is shown as waiting for one.
_MOSTLY = 50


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
        from instrument._remote.process import open_process

        self.remote = open_process(state.pid)
        self.threads: dict[object, StackThread] = {}
        self._known = known
        self._directory = programs.directory(state.pid).rstrip("/") + "/"

    def settle(self) -> None:
        """Take in the readings since the last call."""
        _, beginning = self.remote.take(time.monotonic_ns())
        for row in {row.thread: row for rows in beginning for row in rows}.values():
            if row.stack and row.cause is not None:
                self._see(row, row.cause)
            else:
                self.threads.pop(row.thread, None)
        for thread in self.threads.values():
            thread.seen = time.time_ns()

    def _see(self, row: Row, cause: Cause) -> None:
        is_main = row.thread.native == self._known.pid
        if row.thread not in self.threads:
            role = places.MAIN if is_main else places.OTHER, "", 0, 0
            self.threads[row.thread] = StackThread(self._known, row.thread.ident, row.thread.native, is_main, role=role)
        thread = self.threads[row.thread]
        if cause.state is State.CPU and row.share < _MOSTLY:
            cause = Cause(State.RUNNABLE)
        frames = reversed(origin.without_ours(row.stack))
        stack = tuple((name, self._shown(file), line, first) for name, file, line, first in frames)
        if (stack, cause) != (thread.stack, thread.cause):
            thread.stack, thread.cause, thread.since = stack, cause, time.time_ns()
        thread.running = cause.state in (State.CPU, State.GC, State.NATIVE, State.RUNNABLE)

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
        for python in self._pythons.values():
            python.settle()
        self._clocks = {state.pid: _clock(state.pid) for state in alive}
        members = [_member(state, _cores(before[state.pid], self._clocks[state.pid])) for state in alive]
        threads = [thread for python in self._pythons.values() for thread in python.threads.values()]
        return Glimpse(members, Standing(listed, threads))

    def _meet(self, alive: tuple[Stat, ...]) -> list[StackProcess]:
        """Returns the Pythons that cannot be read, each with the reason."""
        if reason := access.why_no_reader():
            return [StackProcess(None, None, unread=reason)]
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


def _clock(pid: int) -> tuple[float, float | None]:
    return time.monotonic(), process.clock(pid)


def _cores(before: tuple[float, float | None], after: tuple[float, float | None]) -> float | None:
    if before[1] is None or after[1] is None:
        return None
    return max(0.0, after[1] - before[1]) / (after[0] - before[0])


def _member(state: Stat, cores: float | None) -> Member:
    return Member(state.pid, programs.program_of(state.pid).name or "?", cores, state.resident, state.threads)
