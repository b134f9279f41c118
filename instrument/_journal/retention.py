"""Keeps one user's part of the folder of runs under its cap. `sweep.py` chooses what to delete.

Looking at every file is dear, and a service may have thousands of writers in turn. So they share a tally: a file
to which each appends one byte for every block that it is about to use. Appending needs no lock, and the file's size
is the total. Only when that nears the cap does a writer look, delete, and correct the tally.
"""

from __future__ import annotations

from typing import NamedTuple

from instrument._journal import layout
from instrument._journal.layout import BLOCK
from instrument._kernel import cgroup, mounts
from instrument._kernel.locks import locked
from instrument._kernel.refusals import tolerated
from instrument._real import os

# Shares of the cap: where deleting starts, and where it stops.
_HIGH, _LOW = 0.9, 0.8
# Shares of the cap at which a writer counts the live runs and journals, before they have taken all the room.
_COUNT_AT = (1 / 8, 1 / 4, 1 / 2)
# Of the space that would be free without our recordings. Under the floor, a run could not keep its totals.
_SHARE_OF_VOLUME, _FLOOR_ON_A_VOLUME = 1 / 10, 4 << 20
_SHARE_OF_MEMORY_LIMIT = 1 / 16
# A journal's small files, and its run's folder and marker.
_OVERHEAD = 4 * BLOCK
_PATIENCE = 2.0
_UNKNOWN = 1 << 100


class _LastLook(NamedTuple):
    """What the last writer to look at the folder found, kept for the others."""

    dropped_runs: int = 0
    """Since the folder was made."""
    writers: int = 0
    live_runs: int = 0
    allowance: int = 0
    """The bytes in use, if they were more than our share of the volume."""
    uncounted: int = 0
    """The bytes of runs that the writer had to spare, and so did not count against its own `max_size`."""
    max_size: int = 0


def _last_look(root: str) -> _LastLook:
    saved = layout.read_json(layout.own_file(root, layout.RETENTION))
    return _LastLook(*(layout.count_in(saved, name) for name in _LastLook._fields))


def cap(root: str, max_size: int) -> int:
    return Retention(root, max_size).cap


def dropped_runs(root: str) -> int:
    """How many whole runs retention has removed from `root`."""
    return _last_look(root).dropped_runs


def tally(root: str) -> int:
    """The bytes in use under `root`, or somewhat more."""
    with tolerated():
        return os.path.getsize(layout.own_file(root, layout.TALLY)) * BLOCK
    return 0


def writers(root: str) -> int:
    """How many journals were live when a writer last looked at `root`."""
    return _last_look(root).writers


def live_runs(root: str) -> int:
    """How many runs shared the cap when a writer last looked at `root`. At least 1."""
    return max(1, _last_look(root).live_runs)


class Retention:
    def __init__(self, root: str, max_size: int) -> None:
        self._root = root
        self._max_size = self._fixed_cap = max_size
        # On tmpfs the files count against the job's own memory limit.
        if mounts.in_memory(root) and (limit := cgroup.of_this_process().memory_limit()):
            self._fixed_cap = min(max_size, int(limit * _SHARE_OF_MEMORY_LIMIT))

    @property
    def cap(self) -> int:
        """As of now: it follows the volume's free space."""
        return self._cap(tally(self._root), _last_look(self._root).allowance)

    def _cap(self, used: int, allowance: int) -> int:
        return min(self._fixed_cap, max(self._share_of_volume(used), allowance))

    def _share_of_volume(self, used: int) -> int:
        if (free := mounts.free_bytes(self._root)) is None:
            return self._fixed_cap
        return max(_FLOOR_ON_A_VOLUME, int((free + used) * _SHARE_OF_VOLUME))

    def claim(self, own: str, least: int, wanted: int = 0, *, first: bool = False) -> int:
        """Make room for a segment of the run in the folder `own`, and return its size: `least` or more."""
        size = least = layout.whole_blocks(least)
        with tolerated():
            last = _last_look(self._root)
            cap = self._cap(tally(self._root), last.allowance)
            # The newest segment of a live journal cannot go, so all of those together must stay well under the cap.
            largest = cap // max(32, 4 * last.writers) // BLOCK * BLOCK
            size = max(least, min(wanted, largest))
            charge = size + _OVERHEAD if first else size
            used = self._add(charge, own if first else None)
            room = cap + last.uncounted if last.max_size == self._max_size else cap
            high = room - cap * (1 - _HIGH)
            time_to_count = any(used - charge <= cap * share < used for share in _COUNT_AT)
            if (used > high or time_to_count) and not self._make_room(own, charge, used, high, urgent=used > room):
                return least
        return size

    def _add(self, size: int, new_run: str | None = None) -> int:
        path = layout.own_file(self._root, layout.TALLY)
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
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

    def _make_room(self, own: str, size: int, used: int, high: float, *, urgent: bool) -> bool:
        """Whether `size` more bytes now fit under the mark `high`. The tally, at `used`, has them already."""
        path = layout.own_file(self._root, layout.TALLY)
        with locked(self._root, wait=_PATIENCE if urgent else False) as held:
            if not held and not urgent:
                return used <= high  # Another writer is seeing to it.
            before = os.path.getsize(path) * BLOCK
            if before < used < _UNKNOWN and before + size <= high:
                # Another writer made room while this one waited. Its count left out our own segment.
                return self._add(size) <= high
            left, fits = self._sweep(own, size)
            if not held:
                return False  # The holder is slow or stopped, and the tally is still its to correct.
            added_meanwhile = max(0, os.path.getsize(path) * BLOCK - before)
            os.truncate(path, (left + size + added_meanwhile) // BLOCK)
        return fits

    def _sweep(self, own: str, size: int) -> tuple[int, bool]:
        """Returns the bytes that are left, and whether `size` more fit."""
        # Imported late: it brings the reader, which a first span has no use for.
        from instrument._journal.sweep import Sweep

        sweep = Sweep(self._root, own, self._max_size)
        # When others fill the volume, our share falls below what we hold. Deleting down to it at once would let a
        # disk that is full for a moment take every recording. So what we hold becomes the cap, and shrinks by a tenth
        # with each sweep, which is as fast as we write.
        allowance = sweep.used if sweep.used > self._share_of_volume(sweep.used) else 0
        cap = self._cap(sweep.used, allowance)
        # What must be spared counts for half the cap at most, or this run would have no room at all.
        uncounted = max(0, sweep.spared - cap // 2)
        high, low = (int(cap * mark) + uncounted - size for mark in (_HIGH, _LOW))
        sweep.free(high, low, cap)
        last = _last_look(self._root)
        dropped = last.dropped_runs + sweep.dropped_runs
        look = _LastLook(dropped, sweep.writers, sweep.live_runs, allowance, uncounted, self._max_size)
        if last != _LastLook() or dropped or sweep.used + size > cap * _COUNT_AT[0] / 2:
            layout.write_json(layout.own_file(self._root, layout.RETENTION), look._asdict())
        return sweep.used, sweep.used <= high
