"""Copies journals from a node-local folder to a run's folder that is not safe to map."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from instrument._guard import warn_once
from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._journal.segments import Segment
from instrument._kernel.locks import locked
from instrument._real import os

_PATIENCE = 2.0


class _Copied(NamedTuple):
    """A journal's latest segment as it was last copied."""

    number: int
    end: int
    header: bytes


class Spool:
    def __init__(self, local: str, folder: str, max_size: int, *, abandoned: bool = False) -> None:
        """`abandoned` says that the run is over, and that a warning would reach the user of another."""
        self._abandoned = abandoned
        self._local = local
        self._folder = folder
        self._retention = Retention(os.path.dirname(folder), max_size)
        self._copied: dict[str, _Copied] = {}

    def copy(self, only: str | None = None) -> bool:
        """Bring the run's folder up to date, and delete the local segments that are finished. False if it failed."""
        try:
            # The other copier may have been stopped, and the program must not wait for that. The separator keeps
            # a folder that has gone from being made as a lock file.
            with locked(self._local + os.sep, wait=_PATIENCE) as held:
                journals = layout.journals(self._local)
                if journals and not os.path.isdir(self._folder):
                    self._start_again()
                for journal, numbers in journals.items():
                    if only in (None, journal):
                        self._copy_journal(journal, numbers, may_delete=held)
        except OSError as error:
            if not os.path.isdir(self._local):
                return True
            warn_once(
                "disk",
                f"cannot copy the recording to {self._folder} ({error.strerror}), so the rest of it is in "
                f"{self._local}. Free some space or set INSTRUMENT_DIR.",
            )
            return False
        return True

    def _copy_journal(self, journal: str, numbers: list[int], *, may_delete: bool) -> None:
        for number in numbers:
            self._copy_segment(journal, number)
            if may_delete and number != numbers[-1]:
                layout.remove(layout.segment_path(self._local, journal, number))

    def _start_again(self) -> None:
        if not self._abandoned:
            warn_once("disk", f"{self._folder} was deleted while recording; earlier spans are gone.")
        self._copied.clear()
        layout.remake_run(self._folder)

    def _copy_segment(self, journal: str, number: int) -> None:
        try:
            data = Segment(self._local, journal, number).contents()
        except FileNotFoundError:
            return  # The cap holds for the local folder too.
        before = self._copied.get(journal)
        checked_to = before.end if before and before.number == number else format.RECORDS_AT
        now = _Copied(number, format.end_of_records(data, checked_to), data[: format.RECORDS_AT])
        if now == before:
            return
        path = layout.segment_path(self._folder, journal, number)
        if not os.path.exists(path):
            self._retention.claim(self._folder, len(data), first=number == 1)
        layout.write_file(path, data[: now.end], len(data))
        self._copied[journal] = now

    def forget(self, journal: str) -> None:
        """Copy and then delete the journal of a process that has ended."""
        if self.copy(journal):
            for name in layout.names_in(self._local):
                if name.startswith(journal):
                    layout.remove(os.path.join(self._local, name))
        self._copied.pop(journal, None)

    def finish(self) -> None:
        """Copy and delete the samplers' journals, and the local folder. For a sampler that is leaving, or has died."""
        for journal in layout.journals(self._local):
            if journal.startswith(layout.SAMPLER):
                self.forget(journal)
        if not layout.journals(self._local):
            for name in (layout.MARKER, layout.IGNORE, layout.DROPPED):
                layout.remove(os.path.join(self._local, name))
            with contextlib.suppress(OSError):
                os.rmdir(self._local)
