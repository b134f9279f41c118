"""The memory that one process has added to its job, from counters that are cheap enough to read at every sample.

That is its anonymous memory, and two things that this leaves out:

- Shared memory that no other process maps, such as an anonymous `mmap`.
- The pages that a fork has copied from its parent. It counts those as resident before and after, so all that shows is a
  page fault which did not add to its size.

Either can look like something else: a second mapping of the same pages, or a buffer that came and went. So they count
only as far as `smaps_rollup` bears them out. That takes some 10 ms for each gigabyte, and has an allowance of its own.
"""

from __future__ import annotations

import functools

from instrument._kernel import process
from instrument._kernel.allowance import Allowance
from instrument._kernel.files import kibibytes, read
from instrument._kernel.process import PAGE
from instrument._real import time

_SHARE, _SAVINGS = 0.003, 0.2
_NOTABLE = 2 << 20
# A fork of a smaller parent has little to copy, and its faults are not worth counting.
_LEAST_INHERITED = 32 << 20
# Samples come in batches, and one reading serves all of a batch.
_FRESH_FOR = 0.05
_LONGEST_BACK_OFF = 256 << 20


class _Rollups:
    """Reads `smaps_rollup`, within one allowance for all processes."""

    def __init__(self) -> None:
        self._allowance = Allowance(_SAVINGS)

    def read(self, pid: int) -> bytes | None:
        """None if that is too dear just now, and empty if the process has gone."""
        if not self._allowance.is_open(_SHARE):
            return None
        began = time.thread_time()
        rollup = read(f"/proc/{pid}/smaps_rollup") or b""
        self._allowance.spend(time.thread_time() - began)
        return rollup


_rollups = functools.cache(_Rollups)


def _anonymous_memory(pid: int) -> int:
    return kibibytes(read(f"/proc/{pid}/status"), b"RssAnon:") or 0


class Footprint:
    def __init__(self, pid: int) -> None:
        self._shared = _OwnSharedMemory(pid)
        self.copies: Copies | None = None
        state = process.stat(pid)
        if state is not None and state.forked:
            # Either may have grown since the fork.
            inherited = min(_anonymous_memory(pid), _anonymous_memory(state.parent))
            self.copies = Copies(pid, state.parent, inherited) if inherited >= _LEAST_INHERITED else None

    def level(self, anonymous: int, shared: int, faults: int) -> int:
        """Call it with each reading in turn: its resident anonymous and shared bytes, and its count of page faults."""
        copied = self.copies.update(anonymous + shared, faults) if self.copies else 0
        return anonymous + self._shared.update(shared) + copied


class _OwnSharedMemory:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._resident = self._own = self._of_others = 0
        self._checked_at = 0.0

    def update(self, resident: int) -> int:
        rise, self._resident = resident - self._resident, resident
        if rise > 0 and resident > _NOTABLE and time.monotonic() > self._checked_at + _FRESH_FOR:
            self._check()
        if rise > 0:
            # What it touched first stays its own when others map it later.
            self._own = max(self._own, min(self._own + rise, resident - self._of_others))
        self._own = min(self._own, resident)
        return self._own

    def _check(self) -> None:
        rollup = _rollups().read(self._pid)
        proportional = kibibytes(rollup, b"Pss_Shmem:")
        resident = kibibytes(read(f"/proc/{self._pid}/status"), b"RssShmem:") if rollup else None
        if proportional is not None and resident is not None:
            # A page that others map too counts for half at most in the proportional size.
            self._of_others = 2 * max(0, resident - proportional)
        self._checked_at = time.monotonic()


class Copies:
    """The pages that a fork has copied from its parent, by writing to them."""

    def __init__(self, pid: int, parent: int, inherited: int) -> None:
        self._pid, self._parent = pid, parent
        self.inherited = inherited
        self.copied = 0
        self._resident = inherited
        self._faults = 0
        self._suspected = 0
        """The bytes of the faults that nothing else explains, and that have not been counted as copies."""
        self._confirmed = 0
        """How much of what it inherited it no longer shares. This was read after the sample in hand was taken."""
        self._checked_at, self._check_from = 0.0, _NOTABLE

    def update(self, resident: int, faults: int) -> int:
        rise = max(0, resident - self._resident)
        self._suspected += max(0, (faults - self._faults) * PAGE - rise)
        self._resident, self._faults = resident, faults
        is_due = self._suspected >= self._check_from and time.monotonic() > self._checked_at + _FRESH_FOR
        if is_due and self.copied + self._suspected > self._confirmed:
            self._check()
        counted = max(0, min(self._suspected, self._confirmed - self.copied))
        self._suspected -= counted
        self.copied += counted
        return self.copied

    def _check(self) -> None:
        rollup = _rollups().read(self._pid)
        if rollup is None:
            return
        self._checked_at = time.monotonic()
        state = process.stat(self._pid)
        still_shared = kibibytes(rollup, b"Shared_Dirty:")
        if state is None or still_shared is None:
            # It has ended since the sample. If its faults were copies until then, so were its last.
            was_copying = self.copied > _NOTABLE and self._check_from == _NOTABLE
            self._confirmed = self.inherited if was_copying else self._confirmed
            return
        # Once its parent has gone, the pages are its own without a copy.
        if state.parent == self._parent:
            self._confirmed = max(self._confirmed, self.inherited - still_shared)
        if self._confirmed - self.copied >= self._suspected // 2:
            self._check_from = _NOTABLE
        else:
            # Most of these faults were for buffers that came and went, so the next are likely to be too.
            self._check_from = min(4 * self._check_from, _LONGEST_BACK_OFF)
        self._suspected = min(self._suspected, max(0, self._confirmed - self.copied))
