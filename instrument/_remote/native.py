"""Charges the CPU of a process's native threads to the line that set them to work. All times are nanoseconds.

Native threads run no Python, so nothing in them says for whom they work. The evidence is which Python thread was inside
native code meanwhile. If there were several, at different stacks, the CPU is charged to none.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from instrument._kernel.process import schedstat
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._remote.rows import READY, Reading, Row, Stack
from instrument._remote.states import Cause, State

_NATIVE = Cause(State.NATIVE)
# Native threads are at work if together they are ready for this share of the time. A timer or an allocator's is not.
_AT_WORK = 0.05
# On a crowded machine they may be at work with as little CPU as this, which only their own counters can tell.
_WORTH_COUNTING = 0.005
# Idle threads of OpenMP and BLAS spin for a while after a call, which is still that call's doing.
_SPINNING = 300_000_000
# Work that begins after a pause of this length is new work.
_PAUSE = 500_000_000
# For this long after a Python thread has ended, CPU of unknown origin may be that of others that were too short to see.
_SHORT_THREADS = 1_000_000_000
_MOST_STACKS_OWED = 32
# Times are stored coarsely, so a shorter row cannot carry a large charge.
_SHORTEST_ROW = 2_000_000


@dataclass
class Batch:
    start: int
    end: int
    readings: list[Reading]
    rows: list[list[Row]]
    """Those that continue from the previous batch, and then those that begin at each reading."""


class NativeWork:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._counters: dict[str, tuple[int, int]] = {}
        """By native thread, its time on a CPU and in the queue for one."""
        self._other_cpu: int | None = None
        """The process's, at the end of the previous batch."""
        self._worked_at = self._python_thread_ended_at = 0
        self._have_run: set[int] = set()
        """The Python threads that have run since the native ones last paused."""
        self._caller: tuple[Stack, int] = (), 0
        """The latest stack that was seen inside native code, and when."""
        self._owed: dict[Stack, float] = {}
        self._wait_for_each_cpu = 0.0

    def note_ended_thread(self, time: int) -> None:
        self._python_thread_ended_at = time

    def may_have_worked(self, batch: Batch) -> bool:
        """Whether there is anything for `charge` to do. Call it for every batch that has readings."""
        if self._other_cpu is None:
            if not batch.readings:
                return False
            # What the process used before we met it belongs to no line.
            _, self._other_cpu, _, _ = batch.readings[0]
        return self._reached(batch) != self._other_cpu or batch.start - self._worked_at < _PAUSE

    def _reached(self, batch: Batch) -> int:
        return batch.readings[-1][1] if batch.readings else self._other_cpu or 0

    def charge(self, batch: Batch, python_threads: set[int]) -> float:
        """Adds to the rows of a batch. Returns the CPU that was not native threads', but short Python threads'."""
        other_cpu_before, self._other_cpu = self._other_cpu or 0, self._reached(batch)
        other_cpu, length = self._other_cpu - other_cpu_before, batch.end - batch.start
        has_paused = batch.start - self._worked_at >= _PAUSE
        if has_paused:
            self._have_run.clear()
        ran, waited = (0, 0) if has_paused and other_cpu < _WORTH_COUNTING * length else self._count(python_threads)

        # Native threads can be short too, and then only the process's clock has their time.
        has_short_threads = batch.end - self._python_thread_ended_at < _SHORT_THREADS
        native_cpu = min(ran, other_cpu) if has_short_threads else other_cpu
        is_at_work = native_cpu + waited > _AT_WORK * length
        if is_at_work:
            self._worked_at = batch.end
        if is_at_work and ran:
            self._wait_for_each_cpu = waited / ran
        if batch.start - self._worked_at < _SPINNING:
            part = native_cpu / other_cpu if other_cpu else 0.0
            callers = self._find_callers(batch, other_cpu_before, part, is_alone=len(python_threads) == 1)
            self._pay(callers, is_at_work)
            self._have_run &= python_threads
        return other_cpu - native_cpu

    def _count(self, python_threads: set[int]) -> tuple[int, int]:
        """The native threads' time on a CPU and in the queue for one, since the last call."""
        before, self._counters = self._counters, {}
        names: list[str] = []
        with tolerated():
            names = os.listdir(f"/proc/{self._pid}/task")
        ran = waited = 0
        for name in names:
            if int(name) in python_threads:
                continue
            now = schedstat(f"/proc/{self._pid}/task/{name}")
            if now is not None:
                self._counters[name] = now
                earlier = before.get(name, (0, 0))
                ran += now[0] - earlier[0]
                waited += now[1] - earlier[1]
        return ran, waited

    def _find_callers(self, batch: Batch, other_cpu: int, part: float, *, is_alone: bool) -> set[Row]:
        """Puts each round's native CPU down to a stack, and returns the rows that may have set the threads to work.

        `other_cpu` is the process's as the batch begins. Of what it gains, native threads used that `part`.
        """
        current = {row.thread: row for row in batch.rows[0]}
        earlier = self._likeliest(list(current.values()), is_alone)
        callers = set(earlier)
        for (time, reached, _, seen), beginning in zip(batch.readings, batch.rows[1:], strict=True):
            current.update((row.thread, row) for row in beginning)
            self._have_run.update(thread.native for thread, _, _ in seen)
            later = self._likeliest(list(current.values()), is_alone)
            callers.update(later)
            self._owe((reached - other_cpu) * part, earlier, later, time)
            earlier, other_cpu = later, reached
        return callers

    def _likeliest(self, rows: list[Row], is_alone: bool) -> list[Row]:
        """Those for which there is the best evidence. A thread that has not run since the work began has the least."""
        rows = [row for row in rows if row.stack and row.cause is not None]
        inside = [row for row in rows if row.in_native_code]
        recent = [row for row in inside if row.thread.native in self._have_run]
        return (
            [row for row in recent if not _is_in(row, READY)]
            or recent
            or inside
            or [row for row in rows if _is_in(row, READY)]
            or [row for row in rows if is_alone and _is_in(row, {State.LOCK})]
        )

    def _owe(self, cpu: float, earlier: list[Row], later: list[Row], time: int) -> None:
        """The CPU was used between two rounds, at each of which these were the likeliest callers."""
        ends = [rows for rows in (earlier, later) if rows and rows[0].in_native_code]
        stack, seen_at = self._caller
        if not ends and time - seen_at < _SPINNING:
            self._owed[stack] = self._owed.get(stack, 0.0) + cpu
            return
        ends = ends or [rows for rows in (earlier, later) if rows]
        for rows in ends:
            stack = rows[0].stack
            if any(row.stack != stack for row in rows):
                self._caller = (), 0
                continue
            self._owed[stack] = self._owed.get(stack, 0.0) + cpu / len(ends)
            if rows[0].in_native_code:
                self._caller = stack, time

    def _pay(self, callers: set[Row], is_at_work: bool) -> None:
        rows_at: dict[Stack, list[Row]] = defaultdict(list)
        for row in callers:
            rows_at[row.stack].append(row)
            if is_at_work and not _is_in(row, READY):
                row.cause = _NATIVE
        for stack, rows in rows_at.items():
            wall = sum(row.end - row.start for row in rows)
            if wall < _SHORTEST_ROW or stack not in self._owed:
                continue
            percent = max(0, round(100 * self._owed[stack] / wall))
            self._owed[stack] = self._owed.pop(stack) - wall * percent / 100
            for row in rows:
                row.cpu += percent
                row.native_wait = round(percent * self._wait_for_each_cpu)
        for stack in list(self._owed)[:-_MOST_STACKS_OWED]:
            del self._owed[stack]


def _is_in(row: Row, states: frozenset[State] | set[State]) -> bool:
    return row.cause is not None and row.cause.state in states
