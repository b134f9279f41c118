"""Turns a batch of readings into rows, whose CPU adds up to the kernel's counters. All times are nanoseconds.

A sample says that a thread was ready, but not whether it had a CPU. The counters say how much CPU it used, but not
where. So what a thread has used is owed to its rows in which it was ready, and is spread evenly over them. What does
not fit, or is lost to rounding, is still owed in the next batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from instrument._remote.native import Batch, NativeWork
from instrument._remote.rows import ENDED, READY, Look, Reading, Row
from instrument._remote.states import State

if TYPE_CHECKING:
    from instrument._remote.frames import Thread

# A thread that works in short bursts is seldom seen at work. Beyond this, its CPU would go to much later lines.
_MOST_OWED = 250e6
# The CPU of threads that have ended would even go to other threads' lines.
_MOST_UNCLAIMED = 40e6
# A steady thread keeps its percentage while it is within this of its counter, so that it takes no room in a recording.
_TOLERANCE = 6e6
# A thread that lately had a CPU for under this percentage of the time that it was ready is short of one.
_UNHINDERED = 90
# The kernel counts a wait for a CPU only once it is over. A thread whose rows lack this much CPU is in a long one.
_STARVED = 40e6


@dataclass(eq=False, slots=True)
class _Account:
    look: Look
    row: Row
    """The latest."""
    counted: int = 0
    """The thread's `cpu_time` at the end of the previous batch."""
    owed: float = 0.0
    percent: int = 0


class Ledger:
    def __init__(self, pid: int) -> None:
        self._accounts: dict[Thread, _Account] = {}
        self._continuing: list[_Account] = []
        """Those whose latest row may be charged with CPU, and so is continued by one in the next batch."""
        self._native = NativeWork(pid)
        self._unclaimed = 0.0
        """CPU of Python threads that have ended, which no row has been charged with."""
        self._settled_at = 0

    def settle(self, readings: list[Reading], end: int) -> list[list[Row]]:
        """The rows that continue from the previous batch, and then those that begin at each reading."""
        start, self._settled_at = self._settled_at, end
        if not (readings or self._continuing):
            return [[]]
        if not self._accounts:
            start = readings[0][0]
        rows_of = {account: [self._continue(account, start, end)] for account in self._continuing}
        beginning = [[rows[0] for rows in rows_of.values()]]
        for time, _, _, seen in readings:
            beginning.append([])
            for thread, look, _ in seen:
                account = self._accounts.get(thread)
                if account is not None and look is account.look:
                    continue
                row = Row(*look, thread, time, end)
                if account is None:
                    account = self._accounts[thread] = _Account(look, row)
                else:
                    account.row.end = time
                    account.look, account.row = look, row
                rows_of.setdefault(account, []).append(row)
                beginning[-1].append(row)

        ended = [account.row.thread for account in rows_of if account.look is ENDED]
        self._charge_own_cpu(rows_of)
        if ended:
            self._native.note_ended_thread(end)
        batch = Batch(start, end, readings, beginning)
        unseen = self._native.charge(batch, self._python_threads()) if self._native.may_have_worked(batch) else 0.0
        if unseen or ended:
            self._unclaimed += unseen + sum(self._accounts.pop(thread).owed for thread in ended)
            self._charge_short_threads(rows_of)
        self._continuing = [account for account in rows_of if self._may_be_charged(account)]
        return beginning

    def _python_threads(self) -> set[int]:
        return {thread.native for thread, account in self._accounts.items() if account.row.stack}

    def _may_be_charged(self, account: _Account) -> bool:
        _, cause, _, in_native_code, _ = account.look
        if cause is None:
            return False
        is_alone_in_a_lock = cause.state is State.LOCK and len(self._accounts) == 1
        return cause.state in READY or in_native_code or is_alone_in_a_lock or account.row.cause != cause

    @staticmethod
    def _continue(account: _Account, start: int, end: int) -> Row:
        account.row = Row(*account.look, account.row.thread, start, end)
        return account.row

    def _charge_own_cpu(self, rows_of: dict[_Account, list[Row]]) -> None:
        for account, rows in rows_of.items():
            thread = account.row.thread
            account.owed = min(account.owed, _MOST_OWED) + thread.cpu_time - account.counted
            account.counted = thread.cpu_time
            ready = _ready(rows)
            if not ready:
                continue
            wall = sum([row.end - row.start for row in ready])
            if abs(account.owed - wall * account.percent / 100) > _TOLERANCE or not account.percent:
                account.percent = _percent(account.owed, wall)
            account.owed -= wall * account.percent / 100
            share = _share_of_a_cpu(thread, account.percent, wall, has_ended=account.look is ENDED)
            for row in ready:
                row.cpu, row.share = account.percent, share

    def _charge_short_threads(self, rows_of: dict[_Account, list[Row]]) -> None:
        """A thread's counters go with it, and a short one may never be seen. The ones that were seen stand for all."""
        rows = [row for account, rows in rows_of.items() if account.look is ENDED for row in _ready(rows)]
        room = sum((row.end - row.start) * (100 - row.share) / 100 for row in rows)
        filled = min(1.0, max(0.0, self._unclaimed) / room) if room else 0.0
        for row in rows:
            added = round((100 - row.share) * filled)
            row.cpu, row.share = row.cpu + added, row.share + added
            self._unclaimed -= (row.end - row.start) * added / 100
        self._unclaimed = min(self._unclaimed, _MOST_UNCLAIMED)


def _ready(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.cause is not None and row.cause.state in READY]


def _percent(cpu: float, wall: int) -> int:
    return max(0, min(100, round(100 * cpu / wall))) if wall else 100


def _share_of_a_cpu(thread: Thread, percent: int, wall: int, *, has_ended: bool) -> int:
    """The CPU that a thread's rows lack was a wait for one only if it had to queue. Otherwise that is chance."""
    by_counters = _percent(thread.lately_ran, thread.lately_ran + thread.lately_waited)
    is_starved = percent < 50 and wall * (100 - percent) / 100 > _STARVED
    if by_counters < _UNHINDERED or is_starved or has_ended:
        return percent
    return max(percent, by_counters)
