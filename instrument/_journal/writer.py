"""Appends records to one journal.

A record is encoded whole and then stored by one call to `mmap.write`, which nothing in the interpreter can
interrupt. So the common case needs no lock. Only the change to a new segment takes one.
"""

from __future__ import annotations

import errno
import mmap
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from instrument import _real
from instrument._guard import pass_on_if_the_programs, warn_once
from instrument._journal import format, layout
from instrument._journal.layout import BLOCK
from instrument._journal.retention import Retention
from instrument._kernel import mapping, mounts
from instrument._kernel.files import raise_unless_the_kernels
from instrument._kernel.refusals import exists, is_gone, tolerated
from instrument._real import open_file, os, time

FIRST_SEGMENT = 16 << 10
LARGEST_SEGMENT = 1 << 20
_RETRY_NS = 1_000_000_000
_CLOCK_STEP_NS = 5_000_000
_PATIENCE = 5.0

Write = Callable[[bytes], object]


class Owner(Protocol):
    """The process that a journal describes."""

    ended: int

    def restate(self) -> bytes:
        """The records that a new segment needs in order to stand alone."""


def full(record: bytes) -> None:
    raise ValueError("no room in this segment")


def _wall_offset() -> tuple[int, int]:
    """The wall clock minus the monotonic clock, and how far that may be off."""
    # The narrowest of a few tries: being descheduled between two clocks would shift the whole journal.
    tries = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2, after - before


def restore(path: str, data: bytes, size: int) -> None:
    """Put back a segment that was deleted while in use, unless the size cap took it and has counted its spans."""
    if not os.path.exists(os.path.join(folder := os.path.dirname(path), layout.DROPPED)):
        layout.remake_run(folder)
        layout.write_file(path, data, size)


def _publish(path: str, size: int, start: bytes) -> mmap.mmap:
    """Map a new segment, which no reader sees without its `start`."""
    if sys.platform == "win32":  # It cannot rename a file that is mapped.
        layout.write_file(path, start, size)
        segment = mapping.create(path, size)
        segment.seek(len(start))
        return segment
    segment = mapping.create(path + ".tmp", size)
    mapping.populate(segment)
    segment.write(start)
    os.replace(path + ".tmp", path)
    return segment


class Writer:
    def __init__(self, folder: str, journal: str, owner: Owner, max_size: int) -> None:
        self.folder = folder
        self.journal = journal
        self.write: Write = full
        """Stores a record, or raises ValueError: then call `append`, and take this anew."""
        self.wall_offset = _wall_offset()[0]
        self.mapped = 0
        self._owner = owner
        self._user = 0 if sys.platform == "win32" else os.geteuid()
        self._segment: mmap.mmap | None = None
        self._number = self._end = self._inode = 0
        self._sealed = False
        self._lock: Any = _real.thread.RLock()
        self._patience = _PATIENCE
        self._waiting: deque[tuple[bytes, int]] = deque()
        self._retry_at = 0
        self._lost_records = self._lost_spans = 0
        self.limit(max_size)

    def limit(self, max_size: int) -> None:
        """Set the cap on the folder of runs."""
        self._max_size = max_size
        self._retention = Retention(os.path.dirname(self.folder), max_size)

    def open(self) -> None:
        """Make the first segment. Raises OSError if the folder is unusable."""
        self._roll(0)
        self._drain()

    def append(self, record: bytes, spans: int = 0) -> None:
        """Store `record`, which ends that many spans, in a new segment if need be."""
        self._waiting.append((record, spans))
        self.write = full  # Later records must not overtake this one.
        while self._exclusively(self._drain) and self._waiting:
            pass

    def _exclusively(self, action: Callable[..., object], *arguments: bytes) -> bool:
        """False if the lock's holder is busy. It will then store what is waiting before it leaves."""
        # A signal handler or finalizer may get here in mid-roll.
        if self._lock._is_owned():
            return False
        try:
            # Or it may, on the holder's thread, wait for one of the program's locks that this thread holds.
            if not self._lock.acquire(timeout=self._patience):
                self._patience = 0
                return False
            self._patience = _PATIENCE
            action(*arguments)
            return True
        finally:
            # No flag says whether we hold it, since KeyboardInterrupt could come before the flag was set.
            try:
                self._lock.release()
            except RuntimeError as error:
                pass_on_if_the_programs(error)

    def _drain(self) -> None:
        while self._waiting:
            # Taken off first: after KeyboardInterrupt, a record that is still waiting would be stored twice.
            record, spans = entry = self._waiting.popleft()
            try:
                (full if self._segment is None else self._segment.write)(record)
            except ValueError as error:
                pass_on_if_the_programs(error)
                self._waiting.appendleft(entry)
                if not self._try_to_roll(len(record)):
                    self._waiting.popleft()
                    self._lose(spans)
        if self._segment is not None:
            self.write = self._segment.write if getattr(sys, "_is_gil_enabled", lambda: True)() else self._locked_write

    def _locked_write(self, record: bytes) -> None:
        # Without the GIL, `mmap.write` is not atomic.
        if self._waiting or self._segment is None or not self._exclusively(self._segment.write, record):
            full(record)
        while self._waiting and self._exclusively(self._drain):
            pass

    def _lose(self, spans: int) -> None:
        self._lost_records += 1
        self._lost_spans += spans
        if self._segment is not None:
            self._segment[format.LOST_AT : format.RECORDS_AT] = format.lost(self._lost_records, self._lost_spans)

    def _try_to_roll(self, needed: int) -> bool:
        if time.monotonic_ns() < self._retry_at:
            return False
        try:
            self._roll_here_or_in_refuge(needed)
        except OSError as error:
            raise_unless_the_kernels(error)
            self._retry_at = time.monotonic_ns() + _RETRY_NS
            warn_once(
                "disk",
                f"cannot write to {self.folder} ({error.strerror}); spans are dropped and counted until it can. "
                "Free some space or set INSTRUMENT_DIR.",
            )
            return False
        return True

    def _roll_here_or_in_refuge(self, needed: int) -> None:
        try:
            self._roll(needed)
        except PermissionError as error:
            raise_unless_the_kernels(error)
            if not self._move_to_refuge():
                raise
            self._roll(needed)

    def _move_to_refuge(self) -> bool:
        """After `setuid`, the run's folder is closed to this process. The sampler is still root, and copies back."""
        if sys.platform == "win32" or os.geteuid() == self._user:
            return False
        for refuge in filter(mounts.safe_to_map, layout.refuges(self.folder, self.journal)):
            with tolerated():
                os.mkdir(os.path.dirname(refuge), 0o700)
                layout.make_run(refuge)
                warn_once(
                    "user",
                    f"the program has changed its user and cannot write to {self.folder} (Permission denied). Later "
                    f"spans go to {refuge}, from where the sampler, if there is one, brings them back.",
                )
                self.folder, self._user = refuge, os.geteuid()
                self.limit(self._max_size)
                return True
        return False

    def check(self) -> None:
        """Start a new segment if this one was deleted, where stores reach nobody, or if the wall clock has stepped."""
        if (deleted := self._is_deleted()) or self._anchor() != self.wall_offset:
            self._exclusively(self._restore if deleted else self._seal)
            self.append(format.facts(format.PROCESS, time.monotonic_ns(), 0, {}))

    def _is_deleted(self) -> bool:
        """The sampler may have put a copy in its place."""
        with tolerated():
            return os.stat(self._path(self._number)).st_ino != self._inode
        return is_gone(self._path(self._number))

    def _restore(self) -> None:
        """The mapping still has the spans that have ended since the deletion."""
        self._seal()
        if self._segment is not None and self._is_deleted():
            if not os.path.exists(os.path.join(self.folder, layout.DROPPED)):
                self._warn_of_deletion()
            with tolerated():
                restore(self._path(self._number), self._segment[: self._end], self.mapped)

    def warn_if_deleted(self) -> bool:
        if deleted := bool(self._number) and is_gone(self.folder):
            self._warn_of_deletion()
        return deleted

    def _warn_of_deletion(self) -> None:
        warn_once("disk", f"{self.folder} was deleted while recording; earlier spans may be gone.")

    def _path(self, number: int) -> str:
        return layout.segment_path(self.folder, self.journal, number)

    def _anchor(self) -> int:
        # Kept unless the wall clock has stepped, so that spans nest exactly across segments.
        offset, doubt = _wall_offset()
        return offset if abs(offset - self.wall_offset) > _CLOCK_STEP_NS + doubt else self.wall_offset

    def _seal(self) -> None:
        self.write = full
        if self._segment is not None:
            if not self._sealed:
                self._end, self._sealed = self._segment.tell(), True
            self._segment.seek(0, os.SEEK_END)

    def _roll(self, needed: int) -> None:
        # Sealed first, so that a span restated below cannot still end in the old segment.
        self._seal()
        old = self._segment
        if old is not None:
            mapping.release_pages(old)
        if self.warn_if_deleted():
            layout.remake_run(self.folder)
        spans_before = self._owner.ended
        restated = self._owner.restate()
        number = self._number + 1
        path = self._path(number)
        try:
            if old is not None and sys.platform != "win32":
                # Making room can take a while. This file tells a fold that records are waiting.
                open_file(path + ".tmp", "wb", buffering=0).close()
            size = self._claim(max(FIRST_SEGMENT, 2 * len(restated) + needed + BLOCK))
            self.wall_offset = self._anchor()
            segment = _publish(path, size, format.header(size, self.wall_offset, spans_before, self._end) + restated)
            self._inode = os.stat(path).st_ino
        except BaseException:
            layout.remove(path + ".tmp")
            if exists(path):
                self._number, self._end = number, 0  # Interrupted once it was published: a reader may be in it.
            raise
        self._segment, self._number, self.mapped, self._sealed = segment, number, size, False
        self._lost_records = self._lost_spans = 0
        if old is not None:
            old.close()

    def _claim(self, least: int) -> int:
        """The size of the next segment, within the cap and the disk."""
        wanted = min(4 * self.mapped, LARGEST_SEGMENT)
        if self._number and (spare := mounts.spare_bytes(self.folder)) is not None:
            if spare < least:
                raise OSError(errno.ENOSPC, "the disk is full, or nearly")
            wanted = min(wanted, spare)
        # Going past `ulimit -f` raises a signal, which not every program ignores.
        if (largest := mapping.largest_file()) is not None:
            if largest // BLOCK * BLOCK < least:
                raise OSError(errno.EFBIG, "the limit on file size is too low")
            wanted = min(wanted, largest)
        return self._retention.claim(self.folder, least, wanted, first=not self._number)
