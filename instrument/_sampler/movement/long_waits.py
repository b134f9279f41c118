"""Keeps a snapshot of the threads that have been blocked for long, whether or not the rest of the run moves.

Stacks cannot show this, since a thread that is fed an item every second is always seen at the same line. Here a wait
lasts only for as long as its thread has not run at all.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import Any

from instrument._journal.movement import MovementLog
from instrument._kernel.allowance import Allowance
from instrument._sampler.movement.processes import ProcessWatch
from instrument._sampler.movement.snapshot import Snapshots
from instrument._sampler.movement.threads import ThreadWatch
from instrument._stacks.log import StackLog

_SECOND = 1_000_000_000
_SHARE_OF_A_CORE = 0.001
# What the others do is measured from the first of these. The second is just short of the shortest stall.
_MEASURE_AFTER_NS, _LONG_NS = _SECOND, 4 * _SECOND
_LONGEST_BETWEEN_SNAPSHOTS_NS = 600 * _SECOND
# A wait may have been ended by the signal that stops the job. So its snapshot is kept for a part of its length more.
_LONGEST_GRACE_NS, _GRACES_IN_A_WAIT = 120 * _SECOND, 4


class LongWaitWatch:
    def __init__(self, stacks: StackLog, log: MovementLog) -> None:
        self._stacks, self._log = stacks, log
        self._allowance = Allowance(longest_debt=math.inf)
        self._snapshots: Snapshots | None = None
        self._stored: dict[str, Any] = {}
        self._open: dict[ThreadWatch, dict[str, int]] = {}
        """The stored waits that have not ended."""
        self._keep_until = self._renew_at = 0

    def step(self, processes: Collection[ProcessWatch], now: int, wall: int) -> float:
        """Returns the CPU seconds that came out of its own allowance."""
        waiting = {
            thread: process.target.pid
            for process in processes
            for thread in process.threads.values()
            if now - thread.ran_at >= _MEASURE_AFTER_NS and thread.does_the_users_work
        }
        self._close([thread for thread in self._open if thread not in waiting], now, wall)
        if not waiting:
            self._snapshots = None
            return 0.0
        long = {thread: pid for thread, pid in waiting.items() if now - thread.ran_at >= _LONG_NS}
        has_news = now >= self._renew_at or not long.keys() <= self._open.keys()
        is_due = bool(long) and has_news and now >= self._keep_until
        if (self._snapshots is not None and not is_due) or not self._allowance.is_open(_SHARE_OF_A_CORE):
            return 0.0
        began = time.thread_time()
        if self._snapshots is not None:
            self._store(self._snapshots.take(processes, now), long, now, wall)
        self._snapshots = Snapshots(self._stacks, processes, now)
        spent = time.thread_time() - began
        self._allowance.spend(spent)
        return spent

    def _store(self, snapshot: dict[str, Any], long: dict[ThreadWatch, int], now: int, wall: int) -> None:
        self._open = {
            thread: {
                "pid": pid,
                "native": thread.remote.native,
                "start": thread.ran_at + wall - now,
                "longest_earlier": thread.longest_wait,
            }
            for thread, pid in long.items()
        }
        self._stored = {**snapshot, "waits": list(self._open.values())}
        self._log.write_long_waits(self._stored)
        shortest = min(now - thread.ran_at for thread in long)
        self._renew_at = now + min(shortest, _LONGEST_BETWEEN_SNAPSHOTS_NS)
        self._keep_until = now + _LONG_NS // 2

    def _close(self, ended: Collection[ThreadWatch], now: int, wall: int) -> None:
        for thread in ended:
            wait = self._open.pop(thread)
            wait["end"] = wall
            grace = min(_LONGEST_GRACE_NS, (wall - wait["start"]) // _GRACES_IN_A_WAIT)
            self._keep_until = max(self._keep_until, now + grace)
        if ended:
            self._log.write_long_waits(self._stored)
