"""The records that a sampler leaves in case it dies with the job: who was alive, and how near the memory limit."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from zlib import crc32

from instrument._journal import format, layout
from instrument._journal.segments import Segment
from instrument._kernel.refusals import tolerated
from instrument._real import os

HEARTBEAT, CGROUP = 0xF1, 0xF2
# After a journal's name or an exit note's: the file with an exit status other than 0, which comes too late for those.
STATUS = ".status"
# Either kind, no flags, and a size under 256 bytes.
_RECORD_START = re.compile(b"[\xf1\xf2]\x00(?=.\x00\x00\x00)", re.DOTALL)


class Beat(NamedTuple):
    """A process was alive. The time is in nanoseconds, by its own host's wall clock."""

    time: int
    # From here on, the order of the record's numbers: append only.
    memory: float | None = None
    oom_kills: float | None = None
    """The count of its cgroup."""
    due: float | None = None
    """The seconds within which the next beat should be in the run's folder."""
    file_clock: float | None = None
    """The seconds by which the clock of that folder's file system is ahead."""
    signal: float | None = None
    """Sent to the sampler since the last beat, and so probably to the whole job."""


class CgroupUse(NamedTuple):
    """The memory that the kernel could not reclaim, in the cgroup that sets a process's limit."""

    time: int
    used: float | None = None
    limit: float | None = None


class Vitals(NamedTuple):
    """A process's latest records, oldest first."""

    beats: Sequence[Beat] = ()
    cgroup: Sequence[CgroupUse] = ()


def cgroup_number(folder: str | None) -> int:
    return crc32((folder or "").encode(errors="backslashreplace"))


def from_json(values: dict[str, Any]) -> Vitals:
    """As a sampler that saw a death copies them into its file."""
    return Vitals(_rows(values.get("beats"), Beat), _rows(values.get("cgroup"), CgroupUse))


def _rows(rows: object, kind: Any) -> list[Any]:
    return [
        kind(row[0], *(n if type(n) in (int, float) and abs(n) < 1e30 else None for n in row[1 : len(kind._fields)]))
        for row in (rows if isinstance(rows, list) else ())
        if isinstance(row, list) and row and type(row[0]) is int and 0 < row[0] < 1 << 63
    ]


class Index:
    """The records in the last segments of samplers' journals, found without parsing the samples between them."""

    def __init__(self, folder: str, samplers: dict[str, list[int]]) -> None:
        self._found: dict[tuple[str, int, int], list[Any]] = defaultdict(list)
        self._samplers = list(samplers)
        for name, numbers in samplers.items():
            for number in numbers[-2:]:  # The last may have only just begun.
                segment = Segment(folder, name, number)
                if header := segment.header_if_readable():
                    with tolerated():
                        self._scan(name, segment.contents(), header.anchor)

    def _scan(self, sampler: str, data: bytes, anchor: int) -> None:
        for match in _RECORD_START.finditer(data, format.RECORDS_AT):
            if size := format.whole_size(data, at := match.start()):
                kind, _, _, time, subject = format.HEAD.unpack_from(data, at)
                row = Beat if kind == HEARTBEAT else CgroupUse
                numbers = format.parse_numbers(data[at + format.HEAD.size : at + size - 4], len(row._fields) - 1)
                if 0 < time + anchor < 1 << 63:
                    self._found[sampler, kind, subject].append(row(time + anchor, *numbers))

    def vitals(self, journal: str, cgroup: str | None) -> Vitals:
        """From the sampler that saw the process last."""
        latest = Vitals()
        for sampler in self._samplers:
            beats = self._found.get((sampler, HEARTBEAT, layout.journal_number(journal)))
            if beats and (not latest.beats or beats[-1].time > latest.beats[-1].time):
                latest = Vitals(beats, self._found.get((sampler, CGROUP, cgroup_number(cgroup)), ()))
        return latest


def stop_path(folder: str, journal: str) -> str:
    """The file in which a parent notes that it stopped this worker."""
    return os.path.join(folder, f"{journal}.stop")


def exit_path(folder: str, pid_space: str | None, pid: int | None, start: int | None) -> str:
    """The file in which a main process with no journal notes its exit."""
    return os.path.join(folder, f"exit.{crc32(f'{pid_space} {pid} {start}'.encode()):08x}.json")
