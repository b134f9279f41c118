"""Copies journals from a node-local folder to a run's folder that is not safe to map."""

from __future__ import annotations

import contextlib
import os

from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._kernel.locks import locked


class Spool:
    def __init__(self, local: str, folder: str, max_size: int) -> None:
        self._local = local
        self._folder = folder
        self._retention = Retention(os.path.dirname(folder), max_size)
        self._copied: dict[str, tuple[int, int]] = {}

    def copy(self, only: str | None = None) -> None:
        """Bring the run's folder up to date, and delete the local segments that are finished."""
        if not os.path.isdir(self._local):
            return
        with locked(self._local):
            for journal, numbers in layout.journals(self._local).items():
                if only in (None, journal):
                    for number in numbers:
                        self._copy_segment(journal, number)
                        if number != numbers[-1]:
                            layout.remove(layout.segment_path(self._local, journal, number))

    def _copy_segment(self, journal: str, number: int) -> None:
        data = layout.read_file(layout.segment_path(self._local, journal, number), format.MAX_SEGMENT)
        known, start = self._copied.get(journal, (0, 0))
        end = start if known == number else format.RECORDS_AT
        # Whole records only: the writer may be in mid-store.
        while size := format.whole_size(data, end):
            end += size
        if (number, end) != (known, start):
            layout.make_run(self._folder)
            if number != known:
                self._retention.make_room(len(data), self._folder)
            layout.write_file(layout.segment_path(self._folder, journal, number), data[:end], len(data))
            self._copied[journal] = number, end

    def forget(self, journal: str) -> None:
        """Copy and then delete the journal of a process that has ended."""
        self.copy(journal)
        for number in layout.journals(self._local).get(journal, []):
            layout.remove(layout.segment_path(self._local, journal, number))
        self._copied.pop(journal, None)

    def finish(self) -> None:
        """Called by the sampler as it leaves."""
        for journal in layout.journals(self._local):
            if journal.startswith(layout.SAMPLER):
                self.forget(journal)
        if not layout.journals(self._local):
            for name in (layout.MARKER, ".gitignore"):
                layout.remove(os.path.join(self._local, name))
            with contextlib.suppress(OSError):
                os.rmdir(self._local)
