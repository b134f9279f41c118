"""Keeps a child folding a run into totals, once the run is large enough for the size cap to come near it."""

from __future__ import annotations

import functools
import gc
import os
import time
from collections.abc import Collection

from instrument._control.rendezvous import Control
from instrument._journal import layout, retention
from instrument._journal.retention import Retention
from instrument._kernel.refusals import tolerated
from instrument._sampler.child import Child, Fork, Wanted

# Of the run's share of the cap: the size at which folding starts, and the growth from one fold to the next.
_START, _STEP = 1 / 8, 1 / 16
_LARGEST_STEP = 32 << 20
_FASTEST_WRITER = 100e6  # bytes a second
_SHORTEST_NAP, _LONGEST_NAP = 0.01, 1.0
# Listing the folder may take this share of the time.
_LOOKING = 1 / 200
# Seconds by which a fold stays behind: for the stacks, which are written late, and for the copy of a spool.
_SHORTEST_LAG, _LAG, _LAG_FOR_SPOOL = 0.01, 0.15, 3.0
# Seconds. If the child had to wait this long for the run to grow by a step, the run can afford one lag more.
_SLOW = 4 * _LAG


def _segments(folder: str) -> set[str]:
    return set(filter(layout.SEGMENT.fullmatch, layout.names_in(folder)))


def _size(folder: str, names: Collection[str]) -> int:
    total = 0
    for name in names:
        with tolerated():
            total += os.path.getsize(os.path.join(folder, name))
    return total


def _share(root: str, cap: int) -> int:
    """The part of the cap that one run can count on, since other live runs need theirs."""
    return cap // retention.live_runs(root)


class Folding:
    def __init__(self, control: Control, fork: Fork) -> None:
        self._control, self._fork = control, fork
        self._folder = ""
        self._spooled = False
        self._max_size = self._tally = 0
        self._child = Child()
        self._look_at = self._settings_at = 0.0

    def keep_running(self, members: Collection[str]) -> None:
        """Called at every tick with the names of the watched processes. It mostly costs one `stat`."""
        if not members or (now := time.monotonic()) < self._look_at:
            return
        if now > self._settings_at:
            self._settings_at = now + 1.0
            self._read_settings(next(iter(members)))
        if self._folder and not self._child.is_running() and self._is_needed(now):
            work = functools.partial(_keep_folding, self._folder, self._max_size, self._spooled)
            self._child.keep_running(lambda: self._fork(work))

    def _read_settings(self, name: str) -> None:
        """A program may set the cap after its first span."""
        if (member := self._control.member(name)) and member.settings["max_size"] != self._max_size:
            self.stop()
            self._folder, self._spooled = member.folder, member.local != member.folder
            self._max_size, self._tally = member.settings["max_size"], 0

    def _is_needed(self, now: float) -> bool:
        root = os.path.dirname(self._folder)
        if (tally := retention.tally(root)) == self._tally:
            return False
        # The cap follows the volume's free space, so it is asked for each time.
        self._tally, start = tally, _START * _share(root, retention.cap(root, self._max_size))
        if tally < start:
            return False
        folded = os.path.exists(os.path.join(self._folder, layout.FOLD))
        needed = folded or _size(self._folder, _segments(self._folder)) >= start
        self._look_at = now + min(_LONGEST_NAP, (time.monotonic() - now) / _LOOKING) * (not needed)
        return needed

    def stop(self) -> None:
        """A reader goes on from the last checkpoint, so the child need not finish."""
        self._child.stop()


def _keep_folding(folder: str, max_size: int, spooled: bool, wanted: Wanted) -> None:
    """The child's work: fold each time that the run has grown by a step."""
    from instrument._recording import fold

    gc.freeze()  # So that a collection neither visits nor copies what this fork shares with the sampler.
    root = os.path.dirname(folder)
    room = Retention(root, max_size)
    known: set[str] = set()
    grown, folded_at, waited = 0, time.monotonic(), 0.0
    while wanted():
        cpu = time.process_time()
        found = _segments(folder)
        grown += _size(folder, found - known)
        is_first, known = not known, found
        share = _share(root, room.cap)
        step = min(share * _STEP, _LARGEST_STEP)
        if grown < step and not is_first:
            nap = max(_SHORTEST_NAP, step / _FASTEST_WRITER, (time.process_time() - cpu) / _LOOKING)
            nap = min(nap, _LONGEST_NAP)
            time.sleep(nap)
            waited += nap
            continue
        # The lag must not hold back more than a step, however fast the run grows.
        since_last = time.monotonic() - folded_at
        lag = min(_LAG, max(_SHORTEST_LAG, since_last * step / max(1, grown)))
        if waited > _SLOW:
            # The segment that was just finished ends within the lag. Left half folded, it would stay for a whole step.
            time.sleep(lag)
        grown, folded_at, waited = 0, time.monotonic(), 0.0
        with tolerated():  # A full disk, or a run that was deleted.
            fold.fold(folder, room, _LAG_FOR_SPOOL if spooled else lag, share)
        gc.collect()  # A fold leaves cycles, and the job is charged for this process's memory.
