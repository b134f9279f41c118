"""How long a tree's threads waited for a CPU, and how much CPU they would have used on cores of their own.

A wait is not demand. On a crowded host, a thread that wakes a hundred times a second to do next to nothing queues for
much of its life. So the waits are taken out of each thread's clock: what is left is the time that it ran and the time
that it slept, and the share of that which it ran is what it would take of a core of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from instrument._kernel.files import HAS_PROC
from instrument._kernel.process import Stat, schedstat, sleeps_if_awake
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

# Each thread is a file to read. After a reading, wait this many times as long as it took.
_REST, _SHORTEST_REST = 400, 0.4
# What looks like sleep is taken for a wait that has not ended yet, if it is at most this part of the waits that have.
_UNCOUNTED_WAIT = 0.2
# A thread that wants this share of a core is busy. For as long as it then never sleeps, it wants a whole one.
_BUSY = 0.9


class Totals(NamedTuple):
    """Running totals in seconds, named as in a `Sample`. They lack what a thread did after its last reading."""

    cpu_wait: float = 0.0
    thread_demand: float = 0.0
    process_demand: float = 0.0
    cpu_granted: float = 0.0


class _Thread(NamedTuple):
    """In seconds."""

    ran: float
    waited: float
    read_at: float
    overcounted_sleep: float = 0.0
    """The kernel counts a wait only as it ends, so until then it passes for sleep. This much is yet to be made good."""
    sleeps: int | None = None
    """How often it had gone to sleep, if it was busy and awake. That tells a long wait from sleep before it ends."""


class _Interval(NamedTuple):
    """The seconds since the reading before. They differ when the sampler is held up in the midst of a sample."""

    between_readings: float
    between_samples: float


class CpuWaits:
    def __init__(self) -> None:
        self._processes: dict[tuple[int, int], tuple[float, dict[str, _Thread]]] = {}
        """For each process, its CPU time and its threads."""
        self._totals = Totals()
        self._latest: tuple[float, int] | None = None
        """When the latest reading was made, and the time of its sample."""
        self._due = 0.0

    def read(self, members: Sequence[Stat], sample_time: int) -> dict[str, Any]:
        """The fields of `Totals`, or none if it is too soon to read them again or the kernel does not tell."""
        now = time.monotonic()
        if not HAS_PROC or now < self._due:
            return {}
        cpu = time.thread_time()
        read_before, sampled_before = self._latest or (now, sample_time)
        interval = _Interval(now - read_before, max(0, sample_time - sampled_before) / 1e9)
        known, self._processes, self._latest = self._processes, {}, (now, sample_time)
        for state in members:
            key, used = (state.pid, state.start), state.user + state.system
            used_before, threads = known.get(key, (None, {}))
            if used != used_before or any(thread.sleeps is not None for thread in threads.values()):
                threads = self._count(state.pid, threads, _threads(state, now), interval)
            self._processes[key] = used, threads
        self._due = now + max(_SHORTEST_REST, _REST * (time.thread_time() - cpu))
        return self._totals._asdict() if any(threads for _, threads in self._processes.values()) else {}

    def _count(
        self, pid: int, before: dict[str, _Thread], threads: dict[str, _Thread], interval: _Interval
    ) -> dict[str, _Thread]:
        """Add what one process's threads did since `before` to the totals, and return them for the next time."""
        all_ran = all_waited = cores_wanted = 0.0
        for name, thread in threads.items():
            earlier = before.get(name)
            if earlier is None:
                # It is not known when it began, and so not how long it has slept.
                earlier = _Thread(0.0, 0.0, thread.read_at)
                demand = thread.ran + thread.waited
            elif earlier.sleeps is not None and earlier.sleeps == sleeps_if_awake(pid, name):
                demand, threads[name] = thread.read_at - earlier.read_at, thread._replace(sleeps=earlier.sleeps)
            elif thread.ran > earlier.ran:
                demand, threads[name] = _demand(earlier, thread)
            else:
                # It may be asleep or in the queue. That shows when it next runs.
                threads[name] = earlier._replace(sleeps=None)
                continue
            share = _share_of_a_core(demand, interval)
            if share >= _BUSY and threads[name].sleeps is None:
                threads[name] = threads[name]._replace(sleeps=sleeps_if_awake(pid, name))
            cores_wanted += share
            all_ran += thread.ran - earlier.ran
            all_waited += max(0.0, thread.waited - earlier.waited)
        cores_granted = all_ran / interval.between_readings if interval.between_readings else 0.0
        # A reader divides these totals by the time between their samples, and must get the cores back.
        self._totals = Totals(
            self._totals.cpu_wait + all_waited,
            self._totals.thread_demand + interval.between_samples * cores_wanted,
            self._totals.process_demand + interval.between_samples * min(cores_wanted, max(1.0, cores_granted)),
            self._totals.cpu_granted + all_ran,
        )
        return threads


def _share_of_a_core(demand: float, interval: _Interval) -> float:
    """A thread that sat in the queue through some readings brings their demand with it, yet can use only one core."""
    return min(1.0, demand / interval.between_readings) if interval.between_readings else 0.0


def _demand(earlier: _Thread, later: _Thread) -> tuple[float, _Thread]:
    """The CPU seconds that a thread would have used between two readings, and the second with what it carries on."""
    elapsed, ran = later.read_at - earlier.read_at, later.ran - earlier.ran
    slept = elapsed - ran - (later.waited - earlier.waited) - earlier.overcounted_sleep
    carried = later._replace(overcounted_sleep=max(0.0, -slept))
    if slept <= _UNCOUNTED_WAIT * (later.waited - earlier.waited):
        return elapsed, carried
    return elapsed * ran / (ran + max(0.0, slept)), carried


def _threads(state: Stat, now: float) -> dict[str, _Thread]:
    tasks, names = f"/proc/{state.pid}/task", [str(state.pid)]
    if state.threads > 1:
        with tolerated():
            names = os.listdir(tasks)
    figures = {name: schedstat(f"{tasks}/{name}") for name in names}
    return {name: _Thread(each[0] / 1e9, each[1] / 1e9, now) for name, each in figures.items() if each}
