"""How long a tree's threads were ready to run and waited for a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from instrument._kernel.files import HAS_PROC, read
from instrument._kernel.process import Stat
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

# Each thread is a file to read. After a reading, wait this many times as long as it took.
_REST, _SHORTEST_REST = 400, 0.4


class CpuWaits:
    def __init__(self) -> None:
        self._processes: dict[tuple[int, int], tuple[float, dict[str, int]]] = {}
        """For each process, its CPU time and the nanoseconds that each of its threads has waited."""
        self._total = 0
        self._due = 0.0

    def read(self, members: Sequence[Stat]) -> float | None:
        """A running total in seconds, or None if it is too soon to read it again or the kernel does not tell.

        It lacks what a thread waited between the last reading and its end.
        """
        if not HAS_PROC or (now := time.monotonic()) < self._due:
            return None
        cpu = time.thread_time()
        known, self._processes = self._processes, {}
        for state in members:
            key, used = (state.pid, state.start), state.user + state.system
            used_before, before = known.get(key, (None, {}))
            threads = before if used == used_before else _waits(state)
            if threads is not before:
                self._total += sum(max(0, waited - before.get(thread, 0)) for thread, waited in threads.items())
            self._processes[key] = used, threads
        self._due = now + max(_SHORTEST_REST, _REST * (time.thread_time() - cpu))
        return self._total / 1e9 if any(threads for _, threads in self._processes.values()) else None


def _waits(state: Stat) -> dict[str, int]:
    tasks, threads = f"/proc/{state.pid}/task", [str(state.pid)]
    if state.threads > 1:
        with tolerated():
            threads = os.listdir(tasks)
    figures = {thread: (read(f"{tasks}/{thread}/schedstat") or b"").split() for thread in threads}
    return {thread: int(words[1]) for thread, words in figures.items() if len(words) > 1}
