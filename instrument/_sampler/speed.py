"""Measures how fast the cores are on which the job computes.

The same work can take 1.7 times as much CPU time from one second to the next, when a core of a virtual machine shares
its hardware with a busy neighbour or its clock is turned down. The kernel counts none of that as a wait, and cloud
machines seldom offer a count of instructions. So the sampler times a small, fixed piece of work of its own. That has to
happen on the very core that the job is using: the speed of the core beside it says nothing.
"""

from __future__ import annotations

import os
import sys
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from instrument._kernel import process
from instrument._kernel.files import HAS_PROC, read
from instrument._kernel.process import Stat
from instrument._kernel.refusals import tolerated

# Rounds of the work that is timed, about 60 µs in all, and of that before it, which fills the caches.
_ROUNDS, _WARM_UP_ROUNDS = 1000, 200
# A step of half a second needs a dozen readings, so a job that may be short gets several for each sample.
_EARLY_SECONDS, _EARLY_READINGS_PER_SAMPLE = 20.0, 4
_SHORTEST_INTERVAL = 0.1
_MOST_THREADS_TRIED = 8
# The work is Python's, so its speed can be compared only with that of the same build.
_UNIT = zlib.crc32(sys.version.encode())


class SpeedProbe:
    def __init__(self) -> None:
        self._readings, self._sum = 0, 0.0
        self._busy: dict[str, list[Stat]] = {}
        """By the name of each watched process, those in its tree that were computing at its last sample."""
        self._cpu_times: dict[str, dict[int, float]] = {}
        self._early_until = time.monotonic() + _EARLY_SECONDS
        self._due = 0.0
        self._turn = 0

    @property
    def sample_fields(self) -> dict[str, Any]:
        if not self._readings:
            return {}
        return {"speed_readings": self._readings, "speed_sum": self._sum, "speed_unit": _UNIT}

    def note_tree(self, name: str, members: Sequence[Stat]) -> None:
        before, now = self._cpu_times.get(name, {}), {each.pid: each.user + each.system for each in members}
        self._cpu_times[name] = now
        self._busy[name] = [each for each in members if now[each.pid] > before.get(each.pid, 0.0)]

    def forget(self, name: str) -> None:
        self._busy.pop(name, None)
        self._cpu_times.pop(name, None)

    def read_if_due(self, interval: float) -> float:
        """`interval` is that of the samples. Returns the seconds until it wants to be called again."""
        busy = [each for members in self._busy.values() for each in members]
        if not busy or not HAS_PROC:
            return float("inf")
        now, interval = time.monotonic(), max(interval, _SHORTEST_INTERVAL)
        is_early = now < self._early_until
        if is_early:
            interval /= _EARLY_READINGS_PER_SAMPLE
        if now >= self._due:
            self._due = now + 0.9 * interval
            self._turn += 1
            with tolerated():
                self._read(busy[self._turn % len(busy)])
        # Later on, the wake-ups for the samples are enough.
        return max(0.0, self._due - now) if is_early else float("inf")

    def _read(self, busy: Stat) -> None:
        thread = next((each for each in _some_threads(busy, self._turn) if each.status == "running"), None)
        allowed = os.sched_getaffinity(0)
        if thread is None or thread.current_cpu is None or thread.current_cpu not in allowed:
            return
        # A real-time thread would never let us have its core, and we could then not leave it either.
        if os.sched_getscheduler(thread.pid) not in (os.SCHED_OTHER, os.SCHED_BATCH, os.SCHED_IDLE):
            return
        os.sched_setaffinity(0, {thread.current_cpu})
        try:
            _time_work(_WARM_UP_ROUNDS)
            seconds = _time_work(_ROUNDS)
        finally:
            os.sched_setaffinity(0, allowed)
        if seconds > 0:
            self._readings += 1
            self._sum += _ROUNDS / seconds / 1e6


def _some_threads(state: Stat, turn: int) -> Iterable[Stat]:
    """The main thread, and then a few of the others, which differ from turn to turn."""
    tasks = f"/proc/{state.pid}/task"
    if main := process.parse_stat(state.pid, read(f"{tasks}/{state.pid}/stat")):
        yield main
    if state.threads > 1:
        names = os.listdir(tasks)
        first = turn * _MOST_THREADS_TRIED % max(1, len(names))
        for name in (names[first:] + names[:first])[:_MOST_THREADS_TRIED]:
            if other := process.parse_stat(int(name), read(f"{tasks}/{name}/stat")):
                yield other


def _time_work(rounds: int) -> float:
    began = time.perf_counter()
    sum(number * number % 7 for number in range(rounds))
    return time.perf_counter() - began
