"""Appends records to one journal.

A record is encoded whole and then stored by one call to `mmap.write`, which nothing in the interpreter can
interrupt. So the common case needs no lock. Only the change to a new segment takes one.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from instrument._guard import warn_once
from instrument._journal import format, layout
from instrument._kernel import mapping

FIRST_SEGMENT = 16 << 10
LARGEST_SEGMENT = 1 << 20
_RETRY_NS = 1_000_000_000
_CLOCK_STEP_NS = 5_000_000

Write = Callable[[bytes], object]


class Owner(Protocol):
    """The process that a journal describes."""

    ended: int

    def restate(self) -> bytes:
        """The records that a new segment needs in order to stand alone."""

    def make_room(self, size: int) -> None:
        """Called before a segment of `size` bytes is made."""


def full(record: bytes) -> None:
    raise ValueError("no room in this segment")


def _wall_offset() -> int:
    # The narrowest of a few tries: being descheduled between two clocks would shift the whole journal.
    tries = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


class Writer:
    def __init__(self, folder: str, journal: str, owner: Owner, max_size: int) -> None:
        self.folder = folder
        self.journal = journal
        self.write: Write = full
        """Stores a record, or raises ValueError when the segment is full: then call `append`."""
        self.wall_offset = _wall_offset()
        self.mapped = 0
        self._owner = owner
        self._largest = max(FIRST_SEGMENT, min(LARGEST_SEGMENT, max_size // 32))
        self._segment: mmap.mmap | None = None
        self._number = 0
        self._lock = threading.RLock()
        self._rolling = False
        self._waiting: deque[tuple[bytes, int]] = deque()
        self._retry_at = 0
        self._lost_records = self._lost_spans = 0

    def open(self) -> None:
        """Make the first segment. Raises OSError if the folder is unusable."""
        self._roll(0)

    @property
    def position(self) -> tuple[int, int]:
        with self._lock:
            return self._number, self._segment.tell() if self._segment else 0

    def append(self, record: bytes, spans: int = 0) -> None:
        """Store `record`, which ends that many spans, in a new segment if need be."""
        with self._lock:
            self._waiting.append((record, spans))
            # A signal handler or finalizer may get here in mid-roll. The interrupted call stores its record.
            while self._waiting and not self._rolling:
                try:
                    self._rolling = True
                    self._store(*self._waiting[0])
                    self._waiting.popleft()
                finally:
                    self._rolling = False

    def _store(self, record: bytes, spans: int) -> None:
        while True:
            try:
                self.write(record)
                return
            except ValueError:
                if not self._try_to_roll(len(record)):
                    break
        self._lost_records += 1
        self._lost_spans += spans
        if self._segment is not None:
            self._segment[format.LOST_AT : format.RECORDS_AT] = format.LOST.pack(self._lost_records, self._lost_spans)

    def _try_to_roll(self, needed: int) -> bool:
        if time.monotonic_ns() < self._retry_at:
            return False
        try:
            self._roll(needed)
        except OSError as error:
            self._retry_at = time.monotonic_ns() + _RETRY_NS
            warn_once(
                "disk",
                f"cannot write to {self.folder} ({error.strerror}); spans are dropped and counted until it can. "
                "Free some space or set INSTRUMENT_DIR.",
            )
            return False
        return True

    def check(self) -> None:
        """Start a new segment if this one was deleted: stores into it would go on, and reach nobody."""
        with self._lock:
            if not self._rolling and not os.path.exists(layout.segment_path(self.folder, self.journal, self._number)):
                self._seal()
                self.append(format.facts(format.PROCESS, time.monotonic_ns(), 0, {}))

    def _seal(self) -> None:
        self.write = full
        if self._segment is not None:
            self._segment.seek(0, os.SEEK_END)

    def _roll(self, needed: int) -> None:
        # Sealed first, so that a span restated below cannot still end in the old segment.
        self._seal()
        old = self._segment
        if old is not None:
            mapping.release_pages(old)
            if not os.path.isdir(self.folder):
                warn_once("disk", f"{self.folder} was deleted while recording; earlier spans are gone.")
                layout.make_run(self.folder)
        spans_before = self._owner.ended
        restated = self._owner.restate()
        size = max(FIRST_SEGMENT, min(4 * self.mapped, self._largest), 2 * len(restated) + needed + 4096)
        size = -(-size // 4096) * 4096
        self._owner.make_room(size)
        # Keep the anchor unless the wall clock has stepped, so that spans nest exactly across segments.
        if abs((offset := _wall_offset()) - self.wall_offset) > _CLOCK_STEP_NS:
            self.wall_offset = offset
        path = layout.segment_path(self.folder, self.journal, self._number + 1)
        # Windows cannot rename a mapped file.
        unready = path if sys.platform == "win32" else path + ".tmp"
        try:
            segment = mapping.create(unready, size)
            mapping.populate(segment)
            segment.write(format.header(size, self.wall_offset, spans_before) + restated)
            os.replace(unready, path)
        except BaseException:
            layout.remove(unready)
            raise
        self._segment, self._number, self.mapped = segment, self._number + 1, size
        self._lost_records = self._lost_spans = 0
        self.write = segment.write if getattr(sys, "_is_gil_enabled", lambda: True)() else self._locked_write
        if old is not None:
            old.close()

    def _locked_write(self, record: bytes) -> None:
        # Without the GIL, `mmap.write` is not atomic.
        with self._lock:
            if self._segment is None:
                raise ValueError("no segment")
            self._segment.write(record)
