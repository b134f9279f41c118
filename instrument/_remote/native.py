"""Charges the CPU of a process's native threads to the line that set them to work. All times are nanoseconds.

Native threads run no Python, so nothing in them says for whom they work. The evidence is which Python thread was inside
native code meanwhile. If there were several, at different stacks, the CPU is charged to none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from instrument._kernel.files import read
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._remote.rows import READY, Reading, Row, Stack
from instrument._remote.states import Cause, State

if TYPE_CHECKING:
    from instrument._remote.frames import Thread

_NATIVE = Cause(State.NATIVE)
# Native threads are at work if together they are ready for this share of the time. A timer or an allocator's is not.
_AT_WORK = 0.05
# Idle threads of OpenMP and BLAS spin for a while after a call, which is still that call's doing.
_SPINNING = 300_000_000
# Work that begins after a pause of this length is new work.
_PAUSE = 500_000_000
# For this long after a Python thread has ended, CPU of unknown origin may be that of others that were too short to see.
_SHORT_THREADS = 1_000_000_000
_MOST_STACKS_OWED = 32
# Times are stored coarsely, so a shorter row cannot carry a large charge.
_SHORTEST_ROW = 2_000_000


class NativeWork:
    def __init__(self, pid: int, python_threads: Callable[[], set[int]]) -> None:
        """`python_threads` gives the kernel's ids of the threads that are not native."""
        self._pid = pid
        self._python_threads = python_threads
        self._counters: dict[str, tuple[int, int]] | None = None
        """By native thread, its time on a CPU and in the queue for one."""
        self._other_cpu: int | None = None
        self._worked_at = self._began_at = self._python_thread_ended_at = 0
        self._ran_at: dict[Thread, int] = {}
        self._caller: tuple[Stack, int] = (), 0
        """The latest stack that was seen inside native code, and when."""
        self._owed: dict[Stack, float] = {}
        self._wait_for_each_cpu = 0.0

    def charge(
        self, readings: list[Reading], rows: list[list[Row]], start: int, end: int, *, some_ended: bool
    ) -> float:
        """Adds to the rows of a batch. Returns the CPU that was not native threads', but short Python threads'."""
        if some_ended:
            self._python_thread_ended_at = end
        if self._other_cpu is None:
            if not readings:
                return 0.0
            start, self._other_cpu, _, _ = readings[0]
        others_worked = bool(readings) and readings[-1][1] != self._other_cpu
        if not others_worked and start - self._worked_at >= _PAUSE:
            return 0.0
        other_cpu_before = self._other_cpu
        if readings:
            self._other_cpu = readings[-1][1]
        other_cpu = self._other_cpu - other_cpu_before

        python_threads = self._python_threads()
        is_much = other_cpu > _AT_WORK * (end - start) / 10
        ran, waited = self._count(python_threads) if is_much or start - self._worked_at < _PAUSE else (0, 0)
        # Native threads can be short too, and then only the process's clock has their time.
        has_short_threads = end - self._python_thread_ended_at < _SHORT_THREADS
        native_cpu = min(ran, other_cpu) if has_short_threads else other_cpu
        is_at_work = native_cpu + waited > _AT_WORK * (end - start)
        if is_at_work:
            self._began_at = start if start - self._worked_at > _PAUSE else self._began_at
            self._worked_at = end
            self._wait_for_each_cpu = waited / ran if ran else self._wait_for_each_cpu
        if is_at_work or start - self._worked_at < _SPINNING:
            part = native_cpu / other_cpu if other_cpu else 0.0
            callers = self._find_callers(readings, rows, other_cpu_before, part, is_alone=len(python_threads) == 1)
            self._pay(callers, is_at_work)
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
            figures = (read(f"/proc/{self._pid}/task/{name}/schedstat") or b"").split()
            if figures:
                self._counters[name] = now = int(figures[0]), int(figures[1])
                earlier = (before or {}).get(name, (0, 0))
                ran += now[0] - earlier[0]
                waited += now[1] - earlier[1]
        return ran, waited

    def _find_callers(
        self, readings: list[Reading], rows: list[list[Row]], other_cpu: int, part: float, *, is_alone: bool
    ) -> set[Row]:
        """Puts each round's native CPU down to a stack, and returns the rows that may have set the threads to work."""
        current = {row.thread: row for row in rows[0]}
        earlier = self._likeliest(list(current.values()), is_alone)
        callers = set(earlier)
        for (time, reached, _, seen), beginning in zip(readings, rows[1:], strict=True):
            current.update((row.thread, row) for row in beginning)
            self._ran_at.update((thread, time) for thread, _, _ in seen)
            later = self._likeliest(list(current.values()), is_alone)
            callers.update(later)
            self._owe((reached - other_cpu) * part, earlier, later, time)
            earlier, other_cpu = later, reached
        self._ran_at = {thread: time for thread, time in self._ran_at.items() if time >= self._began_at}
        return callers

    def _likeliest(self, rows: list[Row], is_alone: bool) -> list[Row]:
        """Those for which there is the best evidence. A thread that has not run since the work began has the least."""
        rows = [row for row in rows if row.stack and row.cause is not None]
        inside = [row for row in rows if row.in_native_code]
        recent = [row for row in inside if row.thread in self._ran_at]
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
