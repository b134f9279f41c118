"""The log of when a run's processes on one host moved, and the snapshots of its pauses.

These are files of their own and no journal, so that the size cap never thins them and they can be read without the rest
of the run. They stay small in a run of any length: only the longest pauses and the latest ones are kept.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import open_file, os

FILE = re.compile(r"movement\.(\w+)\.([0-9a-f]{8})\.jsonl")
SNAPSHOT = re.compile(r"snapshot\.[0-9a-f]{8}\.[0-9]+\.json")
SHORTEST_PAUSE_NS = 1_000_000_000
"""A shorter one is not recorded. Five of those make the shortest stall, so it could change no verdict."""
LONGEST_DYING_NS = 600_000_000_000
"""The longest that a job is taken to need from the signal that stops it to its end."""

_MOST_GAPS = 32
# So many of the longest pauses are kept: of the whole run, and again of those that its end may yet have interrupted.
_PAUSES_KEPT, _SNAPSHOTS_KEPT = 50, 5
_LINES_WORTH_A_REWRITE = 300
_MOST_LOG_BYTES, _MOST_SNAPSHOT_BYTES = 1 << 20, 32 << 20
_LONGEST_TEXT = 256

Interval = tuple[int, int]


class HostPause(NamedTuple):
    """A time in which nothing moved on one host. Times are nanoseconds since the epoch, by that host's clock."""

    start: int
    end: int
    gaps: tuple[Interval, ...] = ()
    """In order, the parts in which its processes were suspended or nobody watched them."""

    @property
    def still_ns(self) -> int:
        return self.end - self.start - sum(end - start for start, end in self.gaps)

    def watched(self) -> list[Interval]:
        """The parts between the gaps."""
        edges = [self.start, *(edge for gap in self.gaps for edge in gap), self.end]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def with_gap_until(self, moment: int) -> HostPause:
        gaps, start = self.gaps, self.end
        # Past the bound, the gap swallows the time since the one before. That can only make the pause shorter.
        if gaps and (gaps[-1][1] == start or len(gaps) >= _MOST_GAPS):
            gaps, start = gaps[:-1], gaps[-1][0]
        return HostPause(self.start, moment, (*gaps, (start, moment)))


class HostLog(NamedTuple):
    """What one reader of stacks wrote. A host has several under Yama, or if its sampler was started again."""

    space: str
    id: str
    began: int
    pauses: Sequence[HostPause]
    """In order. The last is the time since the host last moved, however short, up to when it was last watched."""
    unread: str | None
    """A Python program whose stacks could not be read, if nothing else is moving."""
    finished: bool
    """The reader left in good order."""


def snapshot_path(folder: str, log_id: str, pause: HostPause) -> str:
    return os.path.join(folder, f"snapshot.{log_id}.{pause.start}.json")


def read_snapshot(folder: str, log_id: str, pause: HostPause) -> dict[str, Any]:
    with tolerated():
        return layout.parse_json(layout.read_file(snapshot_path(folder, log_id, pause), _MOST_SNAPSHOT_BYTES))
    return {}


def long_waits_path(folder: str, log_id: str) -> str:
    """Of the snapshot that belongs to no pause."""
    return os.path.join(folder, f"snapshot.{log_id}.0.json")


def read_long_waits(folder: str, log_id: str) -> dict[str, Any]:
    with tolerated():
        return layout.parse_json(layout.read_file(long_waits_path(folder, log_id), _MOST_SNAPSHOT_BYTES))
    return {}


def read(folder: str) -> list[HostLog]:
    matches = filter(None, map(FILE.fullmatch, sorted(layout.names_in(folder))))
    return list(filter(None, (_read_log(os.path.join(folder, match[0]), match[1], match[2]) for match in matches)))


def _read_log(path: str, space: str, log_id: str) -> HostLog | None:
    text = b""
    with tolerated():
        text = layout.read_file(path, _MOST_LOG_BYTES)
    pauses: list[HostPause] = []
    latest: dict[str, Any] = {}
    # From the end, since only the last line that tells the present counts. One that was cut short parses as nothing.
    for line in reversed(text.splitlines()):
        if latest and line.startswith(b'{"began"'):
            continue
        values = layout.parse_json(line)
        pause = _parse_pause(values)
        if pause is None or (pauses and pause.end > pauses[-1].start):
            continue
        if not latest and _is_time(values.get("began")):
            latest = values
        if latest:
            pauses.append(pause)
    if not latest:
        return None
    unread = latest.get("unread")
    shown = unread[:_LONGEST_TEXT].encode(errors="backslashreplace").decode() if isinstance(unread, str) else None
    return HostLog(space, log_id, latest["began"], pauses[::-1], shown, latest.get("finished") is True)


def _is_time(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 62


def _parse_pause(values: dict[str, Any]) -> HostPause | None:
    """None unless it makes sense: a recording may come from anywhere."""
    gaps = values.get("gaps", [])
    if not isinstance(gaps, list) or len(gaps) % 2 or len(gaps) > 2 * _MOST_GAPS:
        return None
    edges: list[Any] = [values.get("start"), *gaps, values.get("end")]
    if not all(map(_is_time, edges)) or edges != sorted(edges):
        return None
    return HostPause(edges[0], edges[-1], tuple(zip(gaps[::2], gaps[1::2], strict=True)))


def _line(pause: HostPause, **first: object) -> bytes:
    values = {**first, "start": pause.start, "end": pause.end, "gaps": [edge for gap in pause.gaps for edge in gap]}
    return json.dumps({key: value for key, value in values.items() if value}, separators=(",", ":")).encode() + b"\n"


def _worth_keeping(pauses: Sequence[HostPause], most: int, now: int) -> list[HostPause]:
    longest_first = sorted(pauses, key=lambda pause: -pause.still_ns)
    recent = [pause for pause in longest_first if pause.end > now - LONGEST_DYING_NS]
    return sorted({*longest_first[:most], *recent[:most], *pauses[-1:]})


class MovementLog:
    """Writes one reader's log. If the disk refuses, the next call stores what is missing."""

    def __init__(self, folder: str, pid_space: str, began: int) -> None:
        self._folder, self._began = folder, began
        self._id = os.urandom(4).hex()
        self._path = os.path.join(folder, f"movement.{pid_space}.{self._id}.jsonl")
        self._pauses: list[HostPause] = []
        self._with_snapshot: set[int] = set()
        """The starts of the pauses that have one."""
        self._unwritten: list[HostPause] = []
        self._lines = 0
        self._size = -1
        """Of the file as we left it. With any other size it was deleted or cut short, and is written afresh."""

    def add(self, pause: HostPause) -> None:
        """A pause has ended. It is stored by the next `write`."""
        if pause.still_ns < SHORTEST_PAUSE_NS and pause.start not in self._with_snapshot:
            return
        self._pauses.append(pause)
        self._unwritten.append(pause)
        with_snapshot = [each for each in self._pauses if each.start in self._with_snapshot]
        for dropped in set(with_snapshot) - set(_worth_keeping(with_snapshot, _SNAPSHOTS_KEPT, pause.end)):
            layout.remove(snapshot_path(self._folder, self._id, dropped))
            self._with_snapshot.remove(dropped.start)
        self._pauses = _worth_keeping(self._pauses, _PAUSES_KEPT, pause.end)

    def write_snapshot(self, pause: HostPause, snapshot: dict[str, Any]) -> None:
        with tolerated():
            data = json.dumps(snapshot, separators=(",", ":")).encode()
            layout.write_file(snapshot_path(self._folder, self._id, pause), data)
            self._with_snapshot.add(pause.start)

    def write_long_waits(self, snapshot: dict[str, Any]) -> None:
        with tolerated():
            data = json.dumps(snapshot, separators=(",", ":")).encode()
            layout.write_file(long_waits_path(self._folder, self._id), data)

    def write(self, current: HostPause, unread: str | None, *, finished: bool) -> None:
        present = _line(current, began=self._began, unread=unread, finished=finished)
        ended, self._unwritten = self._unwritten, []
        size, self._size = self._size, -1
        with tolerated():
            if self._lines < _LINES_WORTH_A_REWRITE and os.stat(self._path).st_size == size:
                data = b"".join(map(_line, ended)) + present
                with open_file(self._path, "ab") as file:
                    file.write(data)
                self._size, self._lines = size + len(data), self._lines + len(ended) + 1
        if self._size < 0:
            with tolerated():
                data = b"".join(map(_line, self._pauses)) + present
                layout.write_file(self._path, data)
                self._size, self._lines = len(data), 0
