"""The list of a run's processes on one host, whether they record anything themselves or not.

The sampler appends a line of JSON whenever it learns something of a process, and a later line replaces an earlier one
about the same process. The list is a file of its own and no journal, so that the size cap never thins it and it can be
read without the rest of the run. It stays small: past a bound, processes that have ended are added up by program.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import open_file, os

FILE = re.compile(r"processes\.(\w+)\.jsonl")
OTHER_PROGRAMS = "other"
"""The name of the total for programs that have none of their own, because there are too many."""

_MOST_ENDED = 2000
_MOST_TOTALS = 100
_MOST_BYTES_READ = 64 << 20
_BYTES_PER_RECORD = 320
# Of the size cap, the records of processes that have ended take about this much. The file can be twice as long.
_SHARE_OF_CAP = 1 / 32
_LINES_WORTH_A_REWRITE = 32
_LONGEST_TEXT = 256

_Key = tuple[object, ...]


@dataclass(frozen=True)
class ProcessRecord:
    """What the sampler saw of one process, or the total of several. Times are nanoseconds since the epoch."""

    pid_space: str = ""
    host: str | None = None
    pid: int | None = None
    """None in a total."""
    start: int | None = None
    """In clock ticks after boot. Pids are reused, so a process is its pid and its start."""
    parent: int | None = None
    parent_start: int | None = None
    """The parent is the one that it had when it was first seen, and not one that adopted it later."""
    start_time: int | None = None
    seen_time: int | None = None
    """When it was last known to be alive. If it has `ended`, that is its end."""
    program: str | None = None
    """The name of its executable, or of an interpreter's script or module. A worker has its parent's."""
    python: bool = False
    forked: bool = False
    """It has not called `exec`."""
    spawned: bool = False
    """multiprocessing or joblib started it as a worker, with a fresh interpreter."""
    helper: bool = False
    """It is multiprocessing's resource tracker or fork server, which run none of the job's code."""
    rank: int | None = None
    under_torchrun: bool = False
    """It started with the variables that torchrun gives a rank."""
    journal: str | None = None
    """Its latest, if it records."""
    cpu_user: float | None = None
    cpu_system: float | None = None
    """Its own, as last read. What it used after that is missing if its parent reaped it at once."""
    reaped_cpu: float | None = None
    """The CPU time of the children that it waited for, including those too brief to be listed."""
    peak_memory: int | None = None
    ended: bool = False
    status: int | None = None
    """Its exit code, or minus the signal that ended it. None if that is not known."""
    oom: bool = False
    """The OOM killer struck in its cgroup as it ended, and no other process's end accounts for that."""
    count: int = 1
    duration: float | None = None
    """In a total, the sum of its processes' lives in seconds."""

    @property
    def key(self) -> _Key:
        return (self.program, self.python) if self.pid is None else (self.pid, self.start)


_TYPES: dict[str, tuple[type, ...]] = {"str": (str,), "int": (int,), "float": (int, float), "bool": (bool,)}
_FIELDS = {each.name: _TYPES[str(each.type).removesuffix(" | None")] for each in dataclasses.fields(ProcessRecord)}
_DEFAULTS = vars(ProcessRecord())


def path_of(folder: str, pid_space: str) -> str:
    return os.path.join(folder, f"processes.{pid_space}.jsonl")


def read(folder: str) -> list[ProcessRecord]:
    """The processes of all hosts, each host's in the order that they were first seen."""
    found: list[ProcessRecord] = []
    for name in sorted(layout.names_in(folder)):
        if match := FILE.fullmatch(name):
            found += _read_host(folder, match[1]).values()
    return found


def _read_host(folder: str, pid_space: str) -> dict[_Key, ProcessRecord]:
    text = b""
    with tolerated():
        text = layout.read_file(path_of(folder, pid_space), _MOST_BYTES_READ)
    records: dict[_Key, ProcessRecord] = {}
    for line in text.splitlines():
        # A line that was cut short, as by a full disk, parses as nothing.
        values = layout.parse_json(line)
        record = _parse(pid_space, values)
        if values.get("removed"):
            records.pop(record.key, None)
        elif record.pid is not None or record.program is not None:
            records[record.key] = record
    return records


def _parse(pid_space: str, values: dict[str, Any]) -> ProcessRecord:
    """A value of the wrong type or size is unknown: a recording may come from anywhere."""
    known: dict[str, Any] = {}
    for name in _FIELDS.keys() & values.keys():
        value = values[name]
        if type(value) not in _FIELDS[name]:
            continue
        if isinstance(value, str):
            known[name] = value[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
        elif abs(value) < 1 << 63 and (value >= 0 or name == "status"):
            known[name] = value
    known["pid_space"] = pid_space
    return ProcessRecord(**known)


def _line(record: ProcessRecord) -> str:
    values = {name: value for name, value in vars(record).items() if value != _DEFAULTS[name] and name != "pid_space"}
    return json.dumps(values, separators=(",", ":")) + "\n"


class ProcessList:
    """Writes one host's file. It goes on from what an earlier sampler of the run left there."""

    def __init__(self, folder: str, pid_space: str, max_size: int) -> None:
        self._path = path_of(folder, pid_space)
        self._most_ended = min(_MOST_ENDED, max(16, int(max_size * _SHARE_OF_CAP) // _BYTES_PER_RECORD))
        self._records: dict[_Key, ProcessRecord] = {}
        self._children: Counter[_Key] = Counter()
        self._ended = self._totals = 0
        self._unwritten: dict[_Key, None] = {}
        self._lines = 0
        self._size = -1
        """Of the file as we left it. With any other size it was deleted or cut short, and is written afresh."""
        for record in _read_host(folder, pid_space).values():
            self._store(record)

    def unended(self) -> list[ProcessRecord]:
        return [record for record in self._records.values() if not record.ended]

    def put(self, record: ProcessRecord) -> None:
        if not (record.ended and self._is_too_many(record)):
            self._store(record)
            return
        self.remove(record)
        # One that records is counted by its journal.
        if record.journal is None:
            self._add_to_total(record)

    def _is_too_many(self, record: ProcessRecord) -> bool:
        """Those that were killed, and the parents of listed processes, have as much room again as the others."""
        is_notable = record.oom or (record.status or 0) < 0 or self._children[record.key] > 0
        return self._ended >= self._most_ended * (2 if is_notable else 1)

    def _add_to_total(self, record: ProcessRecord) -> None:
        total = ProcessRecord(
            record.pid_space,
            record.host,
            program=record.program or OTHER_PROGRAMS,
            python=record.python,
            ended=True,
            count=0,
        )
        if total.key not in self._records and self._totals >= min(_MOST_TOTALS, self._most_ended):
            total = dataclasses.replace(total, program=OTHER_PROGRAMS)
        self._store(_plus(self._records.get(total.key, total), record))

    def _store(self, record: ProcessRecord) -> None:
        if record.key in self._records:
            self._count(self._records[record.key], -1)
        self._count(record, 1)
        self._records[record.key] = record
        self._unwritten[record.key] = None

    def remove(self, record: ProcessRecord) -> None:
        if record.key in self._records:
            self._count(self._records.pop(record.key), -1)
            self._unwritten[record.key] = None

    def _count(self, record: ProcessRecord, step: int) -> None:
        if record.pid is None:
            self._totals += step
            return
        self._ended += step if record.ended else 0
        parent = record.parent, record.parent_start
        self._children[parent] += step
        if not self._children[parent]:
            del self._children[parent]

    def write(self) -> None:
        """Store what has changed. If the disk refuses, the next call stores it."""
        if not self._unwritten:
            return
        changed, self._unwritten = self._unwritten, {}
        size, self._size = self._size, -1
        is_mostly_current = self._lines + len(changed) <= 2 * len(self._records) + _LINES_WORTH_A_REWRITE
        with tolerated():
            if is_mostly_current and os.stat(self._path).st_size == size:
                self._append(changed, size)
        if self._size < 0:
            with tolerated():
                self._rewrite()

    def _append(self, keys: Iterable[_Key], size: int) -> None:
        lines = [_line(self._records[key]) if key in self._records else _removal(key) for key in keys]
        data = "".join(lines).encode()
        with open_file(self._path, "ab") as file:
            file.write(data)
        self._size = size + len(data)
        self._lines += len(lines)

    def _rewrite(self) -> None:
        data = "".join(map(_line, self._records.values())).encode()
        layout.write_file(self._path, data)
        self._size, self._lines = len(data), len(self._records)


def _removal(key: _Key) -> str:
    return json.dumps({"pid": key[0], "start": key[1], "removed": True}) + "\n"


def _plus(total: ProcessRecord, record: ProcessRecord) -> ProcessRecord:
    life = ((record.seen_time or 0) - record.start_time) / 1e9 if record.start_time else 0.0
    return dataclasses.replace(
        total,
        count=total.count + 1,
        start_time=min(filter(None, (total.start_time, record.start_time)), default=None),
        seen_time=max(filter(None, (total.seen_time, record.seen_time)), default=None),
        duration=round((total.duration or 0.0) + max(0.0, life), 6),
        cpu_user=round((total.cpu_user or 0.0) + (record.cpu_user or 0.0), 6),
        cpu_system=round((total.cpu_system or 0.0) + (record.cpu_system or 0.0), 6),
        peak_memory=max(filter(None, (total.peak_memory, record.peak_memory)), default=None),
    )
