"""The usual source of stacks: a process that is read from outside."""

from __future__ import annotations

from instrument._remote.process import RemoteProcess, RemoteThread
from instrument._stacks.growth import Growth
from instrument._stacks.log import Process, Thread


class SampledProcess:
    def __init__(self, remote: RemoteProcess, entry: Process) -> None:
        self.entry = entry
        self._remote = remote
        self._growth = Growth(entry)
        self._threads: dict[RemoteThread, Thread] = {}
        self._seen_at = self._dropped = 0

    def sample(self, now: int) -> bool:
        """False once the process has ended, or has called `exec`."""
        changes = self._remote.read(now)
        if changes is None:
            return False
        self._seen_at = now
        for remote in changes.ended:
            if remote in self._threads:
                self._threads.pop(remote).see(now, (), 0)
        if changes.ran:
            self._growth.note(now, changes.memory, [self._see(remote, now) for remote in changes.ran])
        # Each telling restates all of the process's facts, so the count is told only as it doubles or gains 100.
        if self._remote.dropped > min(2 * self._dropped, self._dropped + 100):
            self._tell_dropped()
        return True

    def _see(self, remote: RemoteThread, now: int) -> Thread:
        thread = self._threads.get(remote)
        if thread is None:
            is_main = remote.native == self._remote.pid
            thread = self._threads[remote] = Thread(self.entry, remote.ident, remote.native, main=is_main)
        thread.see(now, remote.stack, remote.activity.share)
        thread.effort = remote.activity.effort
        return thread

    def _tell_dropped(self) -> None:
        self._dropped = self._remote.dropped
        self.entry.learn(dropped=self._dropped)

    def end(self) -> None:
        for thread in self._threads.values():
            thread.lose(self._seen_at)
        self._tell_dropped()
        self.entry.end()
