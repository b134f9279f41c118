"""Keeps the folder of runs under its cap, by deleting only what we wrote.

The order: finished runs that are exported, other finished runs, then the oldest segments of live runs.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from instrument._journal import fate, layout, reader
from instrument._journal.model import Span
from instrument._kernel import cgroup, mounts
from instrument._kernel.locks import locked

_OURS = re.compile(r"[ps]-[0-9a-f]{16}\.(\d+\.seg|end|sent|lock)(\.\w+)*|console-\w+\.txt|dropped\.json|\.gitignore")
# A journal from another host counts as live until it has been left alone for this long.
_ABANDONED = 24 * 3600


class _Segment(NamedTuple):
    unsent: bool
    written: float
    journal: str
    number: int
    size: int
    folder: str


class Retention:
    def __init__(self, root: str, max_size: int) -> None:
        self._root = root
        self.cap = max_size
        if mounts.in_memory(root) and (limit := cgroup.of_this_process().memory_limit()):
            self.cap = min(max_size, limit // 16)  # These files count against the job's own memory limit.
        self._allowance = 0

    def make_room(self, size: int, own: str) -> None:
        """Called before `size` more bytes are written to the run in the folder `own`."""
        self._allowance -= size
        if self._allowance >= 0:
            return
        with contextlib.suppress(OSError):
            runs = {folder: _segments(folder) for folder in layout.runs(self._root)}
            used = size + sum(segment.size for segments in runs.values() for segment in segments)
            if used > self.cap * 0.95:
                with locked(self._root, wait=False) as held:
                    if held:
                        used -= self._free(used - int(self.cap * 0.85), runs, own)
            # Looking is dear, so each writer uses up a share of the room before it looks again.
            writers = len({segment.journal for segment in runs.get(own, [])})
            self._allowance = (self.cap - used) // max(8, 2 * writers)

    def _free(self, wanted: int, runs: dict[str, list[_Segment]], own: str) -> int:
        freed = 0
        live = {folder: _live_journals(folder, segments) for folder, segments in runs.items()}
        finished = [folder for folder in runs if folder != own and runs[folder] and not live[folder]]
        for folder in sorted(finished, key=lambda folder: any(segment.unsent for segment in runs[folder])):
            if freed >= wanted:
                return freed
            freed += sum(segment.size for segment in runs.pop(folder))
            _remove_run(folder)
            _count(self._root, "runs", 1)
        candidates = sorted(segment for segments in runs.values() for segment in segments)
        left = {folder: layout.journals(folder) for folder in runs}
        for segment in candidates:
            numbers = left[segment.folder].get(segment.journal, [])
            if freed >= wanted:
                break
            if segment.number not in numbers:
                continue
            if segment.number == numbers[-1]:
                if len(numbers) > 1 or segment.journal in live[segment.folder]:
                    continue
                _remove_journal(segment.folder, segment.journal, numbers)
            layout.remove(layout.segment_path(segment.folder, segment.journal, segment.number))
            numbers.remove(segment.number)
            freed += segment.size
        return freed


def _segments(folder: str) -> list[_Segment]:
    found = []
    for journal, numbers in layout.journals(folder).items():
        cursor = layout.read_json(layout.cursor_path(folder, journal))
        sent = cursor.get("segment") if type(cursor.get("segment")) is int else 0
        for number in numbers:
            with contextlib.suppress(OSError):
                info = os.stat(layout.segment_path(folder, journal, number))
                unsent = journal.startswith(layout.PROGRAM) and not cursor.get("complete") and number >= (sent or 0)
                found.append(_Segment(unsent, info.st_mtime, journal, number, info.st_size, folder))
    return found


def _live_journals(folder: str, segments: list[_Segment]) -> set[str]:
    live = set()
    for journal, last in {segment.journal: segment for segment in segments}.items():
        state = fate.judge(folder, reader.first_facts(folder, journal, last.number)).state
        if state == "running" or (state == "unknown" and time.time() - last.written < _ABANDONED):
            live.add(journal)
    return live


def _remove_run(folder: str) -> None:
    for name in layout.names_in(folder):
        if _OURS.fullmatch(name):
            layout.remove(os.path.join(folder, name))
    layout.remove(os.path.join(folder, layout.MARKER))
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _remove_journal(folder: str, name: str, numbers: list[int]) -> None:
    """Its last segment is about to go, and with it the only count of its spans."""
    journal = reader.Journal(folder, name)
    spans = sum(isinstance(item, Span) for item in journal.read(numbers))
    _count(folder, "spans", spans + journal.dropped + len(journal.open))
    for other in layout.names_in(folder):
        if other.startswith(name):
            layout.remove(os.path.join(folder, other))


def _count(folder: str, what: str, count: int) -> None:
    path = os.path.join(folder, layout.DROPPED if what == "spans" else f".{layout.DROPPED}")
    before = layout.read_json(path).get(what)
    with contextlib.suppress(OSError):
        layout.write_json(path, {what: count + (before if type(before) is int else 0)})


def dropped_runs(root: str) -> int:
    """How many whole runs retention has removed from `root`."""
    count = layout.read_json(os.path.join(root, f".{layout.DROPPED}")).get("runs")
    return count if type(count) is int else 0
