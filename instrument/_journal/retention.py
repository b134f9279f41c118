"""Keeps the folder of runs under its cap.

Looking at every file is dear, and a service may have thousands of writers in turn. So they share a tally: a file
to which each appends one byte for every block that it is about to use. Appending needs no lock, and the file's size
is the total. Only when that nears the cap does a writer look, delete, and correct the tally.
"""

from __future__ import annotations

from instrument._journal import layout
from instrument._journal.layout import BLOCK
from instrument._kernel import cgroup, mounts
from instrument._kernel.locks import locked
from instrument._kernel.refusals import tolerated
from instrument._real import os

_TALLY, _STATE = ".tally", ".retention.json"
# Shares of the cap: where deleting starts, and where it stops.
_HIGH, _LOW = 0.9, 0.8
# A journal's small files, and its run's folder and marker.
_OVERHEAD = 4 * BLOCK
_PATIENCE = 2.0
_UNKNOWN = 1 << 100


def cap(root: str, max_size: int) -> int:
    """On tmpfs the files count against the job's own memory limit."""
    limit = cgroup.of_this_process().memory_limit() if mounts.in_memory(root) else None
    return min(max_size, limit // 16) if limit else max_size


def dropped_runs(root: str) -> int:
    """How many whole runs retention has removed from `root`."""
    return layout.read_count(os.path.join(root, _STATE), "dropped_runs")


def tally(root: str) -> int:
    """The bytes in use under `root`, or somewhat more."""
    with tolerated():
        return os.path.getsize(os.path.join(root, _TALLY)) * BLOCK
    return 0


def writers(root: str) -> int:
    """How many journals were live when `root` was last near its cap."""
    return layout.read_count(os.path.join(root, _STATE), "writers")


class Retention:
    def __init__(self, root: str, max_size: int) -> None:
        self._root = root
        self.cap = cap(root, max_size)

    def claim(self, own: str, least: int, wanted: int = 0, *, first: bool = False) -> int:
        """Make room for a segment of the run in the folder `own`, and return its size: `least` or more."""
        least = layout.whole_blocks(least)
        if wanted > least:
            # The newest segment of a live journal cannot go, so all of those together must stay well under the cap.
            wanted = min(wanted, self.cap // max(32, 4 * writers(self._root))) // BLOCK * BLOCK
        size = max(least, wanted)
        with tolerated():
            used = self._add(charge := size + _OVERHEAD * first, own if first else None)
            # One look half way, to count the writers before their segments have taken all the room.
            if used > self.cap * _HIGH or used - charge <= self.cap // 2 < used:
                return least if self._make_room(own, charge, used) > self.cap * _HIGH else size
        return size

    def _add(self, size: int, new_run: str | None = None) -> int:
        descriptor = os.open(os.path.join(self._root, _TALLY), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fresh = not os.fstat(descriptor).st_size
            os.write(descriptor, bytes(size // BLOCK))
            # A new tally knows nothing of what is already there.
            if fresh and not (new_run and self._holds_nothing_but(new_run)):
                return _UNKNOWN
            return os.fstat(descriptor).st_size * BLOCK
        finally:
            os.close(descriptor)

    def _holds_nothing_but(self, run: str) -> bool:
        names = {name for name in layout.names_in(self._root) if not name.startswith(".")}
        return names == {os.path.basename(run)} and not layout.journals(run)

    def _make_room(self, own: str, size: int, used: int) -> int:
        """Returns what is in use afterwards."""
        tally, state = os.path.join(self._root, _TALLY), os.path.join(self._root, _STATE)
        urgent = used > self.cap
        with locked(self._root, wait=_PATIENCE if urgent else False) as held:
            if not held and not urgent:
                return used  # Another writer is seeing to it.
            before = os.path.getsize(tally)
            if self._seen_to(before * BLOCK, used, size):
                return self._add(size)
            # Imported late: it brings the reader, which a first span has no use for.
            from instrument._journal.sweep import Sweep

            found = Sweep(self._root, own)
            found.free(high=int(self.cap * _HIGH) - size, low=int(self.cap * _LOW) - size)
            if found.dropped_runs or found.used + size > self.cap // 4:
                values = {"dropped_runs": dropped_runs(self._root) + found.dropped_runs, "writers": found.writers}
                layout.write_json(state, values)
            if not held:
                return used  # The holder is slow or stopped, and the tally is still its to correct.
            # What others have added meanwhile stays.
            blocks = (found.used + size) // BLOCK + max(0, os.path.getsize(tally) - before)
            os.truncate(tally, blocks)
        return blocks * BLOCK

    def _seen_to(self, now: int, earlier: int, size: int) -> bool:
        """Whether another writer made room while this one waited. Its count left out our own segment."""
        return now < earlier < _UNKNOWN and now + size <= self.cap * _HIGH
