"""Follows some processes and everything that descends from them.

A `Tree` starts from its root at each reading, and so loses a process whose parent has ended. Here a process that was
found once stays followed, wherever it is adopted, and so do the children that it has later.
"""

from __future__ import annotations

from dataclasses import dataclass

from instrument._kernel import process, tree
from instrument._kernel.process import Stat
from instrument._real import time

# A process gains an orphan without running, so even an idle one is searched this often, in seconds.
_SEARCH_ALL_EVERY = 1.0


@dataclass(eq=False)
class Followed:
    state: Stat
    """As it was when its children were last listed."""
    is_gone: bool = False
    clock: float | None = None
    """Its CPU clock when its children were last listed. With the same clock it cannot have started another."""


class Lineage:
    def __init__(self) -> None:
        self.followed: dict[int, Followed] = {}
        """By pid."""
        self._ours: set[int] = set()
        self._newest_pids = b"", b""
        self._search_all_at = 0.0

    def follow(self, state: Stat) -> Followed:
        known = self.followed.get(state.pid)
        if known is None or known.state.start != state.start:
            known = self.followed[state.pid] = Followed(state)
            self._newest_pids = b"", b""
        return known

    def forget(self, gone: Followed) -> None:
        if self.followed.get(gone.state.pid) is gone:
            del self.followed[gone.state.pid]

    def quiet_pid(self) -> int | None:
        """While this is the newest pid that the system has handed out, no process can have been started."""
        earlier, latest = self._newest_pids
        return int(latest) if latest == earlier and latest not in (b"", b"0") else None

    def search(self) -> list[Followed]:
        """Follow the descendants that are new, and return them, parents first."""
        is_thorough = time.monotonic() >= self._search_all_at
        if is_thorough:
            self._search_all_at = time.monotonic() + _SEARCH_ALL_EVERY
            self._ours.clear()
        # A pid is handed out before its process is listed, so each new one is worth two searches.
        newest = tree.newest_pid()
        is_quiet = self._newest_pids == (newest, newest) and newest != b"0"
        self._newest_pids = self._newest_pids[1], newest
        if is_quiet and not is_thorough:
            return []
        parents = list(self.followed.values())
        known = len(parents)
        for parent in parents:
            clock = process.clock(parent.state.pid)
            if is_thorough or clock is None or clock != parent.clock:
                parent.clock = clock
                parents += self._new_children(parent)
        return parents[known:]

    def _new_children(self, parent: Followed) -> list[Followed]:
        now = process.stat(parent.state.pid)
        if now is None or now.start != parent.state.start or now.status == "zombie":
            parent.is_gone = True
            return []
        parent.state = now
        found = []
        for pid in tree.children_of(now):
            if pid in self.followed or pid in self._ours:
                continue
            state = process.stat(pid)
            if state is None or state.status == "zombie":
                continue
            if state.forked and tree.borrows_memory(state):
                # It is about to call `exec`, and until then passes for its parent.
                parent.clock, self._newest_pids = None, (b"", b"")
            elif tree.is_ours(pid):
                self._ours.add(pid)
            else:
                found.append(self.follow(state))
        return found
