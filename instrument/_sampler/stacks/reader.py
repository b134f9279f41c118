"""Samples the threads of one process."""

from __future__ import annotations

import os

from instrument._kernel import frames, process
from instrument._kernel.interpreter import AnonymousMemory, ThreadActivity
from instrument._stacks.log import Process, Thread
from instrument._stacks.memory import Growth

# A process's CPU clock lags by a scheduler tick, which would hide short bursts. So it is trusted only after a rest.
_RESTED_NS = 1_000_000_000
_LIST_EVERY_NS = 250_000_000


class ProcessReader:
    def __init__(self, pid: int, runtime: int, memory: int = -1) -> None:
        """Takes over the descriptor `memory`. Raises OSError if the process cannot be read."""
        self._pid, self._descriptor = pid, memory
        self._remote = frames.Process(pid, runtime, memory)
        self._remote.threads()
        self._memory = AnonymousMemory(pid)
        self._resident = b""
        self._threads: dict[tuple[int, int], tuple[ThreadActivity, Thread]] = {}
        self._clock: float | None = None
        self._list_at = self._seen_at = self._ran_at = self._dropped = 0

    def record_as(self, entry: Process) -> None:
        self.entry, self._growth = entry, Growth(entry)

    def sample(self, now: int) -> bool:
        """False once the process has ended, or has called `exec`."""
        if now - self._ran_at > _RESTED_NS:
            clock, self._clock = self._clock, process.clock(self._pid)
            if clock == self._clock is not None:
                self._seen_at = now
                return True
        if now > self._list_at or self._remote.has_new_threads():
            try:
                listed = self._remote.threads()
            except OSError:
                return False
            # Up to Python 3.11 a thread has its creator's id until it first runs, so such a list is soon out of date.
            settled = listed and len({ident for _, ident in listed}) == len(listed)
            self._list_at = now + _LIST_EVERY_NS if settled else 0
            self._follow(listed or list(self._threads), now)
        ran, resident = [], self._resident
        for (address, _), (activity, thread) in self._threads.items():
            if activity.has_run():
                if (stack := self._remote.stack(address, activity.share > 0)) is None:
                    activity.forget()
                    self._list_at = 0
                    self._dropped += 1
                    if self._dropped & (self._dropped - 1) == 0 or self._dropped % 100 == 0:
                        self.entry.learn(dropped=self._dropped)
                else:
                    thread.see(now, stack, activity.share)
                    thread.effort, resident = activity.effort, activity.resident
                    ran.append(thread)
            elif activity.gone:
                self._list_at = 0
        if ran:
            self._growth.note(now, self._memory.read() if resident != self._resident else None, ran)
            self._resident, self._ran_at = resident, now
        self._seen_at = now
        return True

    def _follow(self, listed: list[tuple[int, int]], now: int) -> None:
        known, self._threads = self._threads, {}
        for key in listed:
            if key in known and not known[key][0].gone:
                self._threads[key] = known.pop(key)
                continue
            native = self._remote.native_id(key[1])
            # A child between `fork` and its clean-up, or between `vfork` and `exec`, lists its parent's threads.
            if (activity := ThreadActivity(self._pid, native)).gone:
                self._list_at = 0
            else:
                self._threads[key] = activity, Thread(self.entry, key[1], native, main=native == self._pid)
        for _, thread in known.values():
            thread.see(now, (), 0)

    def end(self) -> None:
        for _, thread in self._threads.values():
            thread.lose(self._seen_at)
        self.entry.learn(dropped=self._dropped)
        self.entry.end()

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
