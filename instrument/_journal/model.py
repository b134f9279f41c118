"""What a recording holds, as Python objects. Times are nanoseconds since the epoch."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from instrument._journal import attributes as codec
from instrument._journal import format, usage
from instrument._journal.attributes import Value
from instrument._journal.causes import CAUSES
from instrument._journal.usage import Usage

State = Literal["running", "exited", "dead", "unknown"]
_KINDS: dict[str, Any] = {
    "str": (str,),
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "list": (list,),
    "dict": (dict,),
}


@dataclass
class Facts:
    """What a process recorded about itself for our own use. The public facts are the fields of `Process`."""

    pid_space: str | None = None
    start: int | None = None
    """In clock ticks after boot."""
    ancestors: list[object] | None = None
    run_name: str | None = None
    tags: str | None = None
    cpu_time: float | None = None
    """At its exit, with the children that it waited for."""
    python: str | None = None
    script: dict[str, object] | None = None
    """Which script it runs, as `_context/script.py` describes it. The first release did not record it."""
    interpreter: str | None = None
    """Of `instrument run`, its command if that is a Python."""
    schedstat_at_start: list[object] | None = None
    schedstat_at_exit: list[object] | None = None
    """The nanoseconds that its main thread had run and had waited for a CPU, as it began to record and as it ended."""
    service: str | None = None
    resource: str | None = None
    provider_resource: dict[str, object] | None = None
    memory_cgroup: str | None = None
    oom_kills: int | None = None
    slurm_task: int | None = None
    worker_memory_limit: int | None = None
    """What Dask allows this worker. `memory_limit` is then the tighter of that and `cgroup_memory_limit`."""
    cgroup_memory_limit: int | None = None
    spilled_bytes: int | None = None
    most_spilled: int | None = None
    """The most bytes of results that were on disk at once, by their size in memory."""
    spill_share: float | None = None
    """The share of `worker_memory_limit` at which Dask begins to spill."""
    pauses: int | None = None
    max_size: int | None = None
    """Its setting of the size cap."""
    exports: bool | None = None
    route: str | None = None
    """Which of a live run's exporters sends it."""
    exited: bool | None = None
    exit_status: int | None = None
    """What it gave to `os._exit`."""
    replaced: bool | None = None
    """It has called `exec`."""
    notes_exits: bool | None = None
    """It records those two, so an end with no record at all was not of its own doing."""
    wrapper: bool | None = None
    """It is `instrument run`, whose own memory is not the job's."""
    attached: dict[str, object] | None = None
    """The wrapper is `instrument attach`, and this is the `pid` and `start` of the process that it looked on at."""
    command: dict[str, object] | None = None
    """What `instrument run` knows of its command: which process it is, and at last how it ended."""
    failures: list[object] | None = None
    """The exceptions that ended Python processes below `instrument run`."""
    ending: str | None = None
    """What the first release stored in place of `command`."""
    failure: dict[str, object] | None = None
    """The `type`, `message` and `stacktrace` of the uncaught exception that ended it."""
    limit_exceeded: str | None = None
    """In words, the user's limit for which it is being killed."""
    time_limit_at: int | None = None
    """When the scheduler will end the job, in seconds since the epoch."""
    watched: bool | None = None
    """It asked for a sampler, so it has a heartbeat."""
    root_pid: int | None = None
    """With `root_start`, the program that forked or spawned it, or its parent."""
    root_start: int | None = None
    root_notes_exit: bool | None = None
    """That program leaves a note as it exits, even if it records nothing."""
    notes_stops: bool | None = None
    """It leaves a note for each multiprocessing worker that it stops."""
    lifetime: str | None = None
    """How a worker's shutdown shows: `noted` by its parent, that except at exit (`daemon`), or `announced`."""
    stopping: bool | None = None
    """The announcement of a worker that is being shut down."""
    shift: int = 0
    """Not recorded: the nanoseconds that were added to its times, because they were impossible as they stood."""


@dataclass(eq=False)
class Process:
    """A process that recorded spans, and its limits."""

    id: str
    state: State = "unknown"
    host: str | None = None
    pid: int | None = None
    parent_pid: int | None = None
    name: str | None = None
    executable: str | None = None
    working_directory: str | None = None
    user: str | None = None
    start_time: int | None = None
    nice: int | None = None
    cpu_count: int | None = None
    cpu_affinity: int | None = None
    cpu_quota: float | None = None
    memory_total: int | None = None
    memory_limit: int | None = None
    peak_memory: int | None = None
    scheduler: str | None = None
    job_id: str | None = None
    block_id: str | None = None
    rank: int | None = None
    worker: str | None = None
    threads: dict[int, str] = field(default_factory=dict, repr=False)
    _facts: Facts = field(default_factory=Facts, repr=False)


def _kinds(holder: type) -> dict[str, tuple[type, ...]]:
    declared = (each for each in dataclasses.fields(holder) if each.default is None)
    return {each.name: _KINDS[re.split(r"\W", str(each.type))[0]] for each in declared}


_PUBLIC_FACTS, _PRIVATE_FACTS = _kinds(Process), _kinds(Facts)


def learn(process: Process, recorded: Mapping[str, Any]) -> None:
    """Take in recorded facts. One of the wrong type is unknown: a recording may come from anywhere."""
    for holder, kinds in ((process, _PUBLIC_FACTS), (process._facts, _PRIVATE_FACTS)):
        for name in kinds.keys() & recorded.keys():
            value = recorded[name]
            if type(value) not in kinds[name] or (isinstance(value, int | float) and not abs(value) < 1 << 63):
                value = None
            setattr(holder, name, value.encode(errors="backslashreplace").decode() if type(value) is str else value)


class Event(NamedTuple):
    name: str
    time: int
    attributes: dict[str, Value]


class Link(NamedTuple):
    trace_id: int
    span_id: int
    attributes: dict[str, Value]


class Mark(NamedTuple):
    name: str
    time: int
    attributes: dict[str, Value]
    span_id: int | None
    process: Process
    thread: int


class Sample(NamedTuple):
    """A process with its descendants at one moment. CPU, I/O, switches and throttling are running totals."""

    process_id: str
    time: int
    # From here on, the order of the numbers in a SAMPLE, FIRST or FINAL record: append only.
    cpu_user: float | None = None
    cpu_system: float | None = None
    memory: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    disk_read_bytes: int | None = None
    disk_write_bytes: int | None = None
    children: int | None = None
    threads: int | None = None
    resident_memory: int | None = None
    voluntary_switches: int | None = None
    involuntary_switches: int | None = None
    virtual_memory: int | None = None
    peak_memory: int | None = None
    memory_percent: float | None = None
    status: str | None = None
    nice: int | None = None
    current_cpu: int | None = None
    throttled_time: float | None = None
    interval: float | None = None
    slowed: bool = False
    cpu_wait: float | None = None
    highest_memory: int | None = None
    # Of the job: all of the run's processes on this host that share a memory limit.
    charged_memory: int | None = None
    charged_spike: int | None = None
    shared_memory: int | None = None
    page_tables: int | None = None
    own_memory: int | None = None
    mapped_files: int | None = None
    unattributed_memory: int | None = None
    charge_is_rough: bool = False
    # Running totals of its cgroup, where `memory.high` is the limit.
    memory_throttles: int | None = None
    memory_wait: float | None = None
    # Running totals of the CPU that the tree would have used on cores of its own, in the samples that have `cpu_wait`.
    # The first counts every thread. In the second, a process counts for no more than one core, or than what it got.
    thread_demand: float | None = None
    process_demand: float | None = None
    reserved_memory: int | None = None
    """The virtual memory of the whole tree, less what is still untouched in its allocators' arenas."""
    cpu_granted: float | None = None
    """The CPU that went with `cpu_wait`. Like that, it lacks what a thread did between its last reading and its end."""
    # Running totals of its sampler's readings of the cores' speed. Only speeds with the same unit can be compared.
    speed_readings: int | None = None
    speed_sum: float | None = None
    speed_unit: int | None = None


STATUSES = ("running", "sleeping", "disk-sleep", "stopped", "idle", "zombie")
SAMPLE_NUMBERS = Sample._fields[2:]
_STATUS_AT = SAMPLE_NUMBERS.index("status")
_FRACTIONAL = {"cpu_user", "cpu_system", "memory_percent", "throttled_time", "interval", "cpu_wait", "memory_wait"}
_FRACTIONAL |= {"thread_demand", "process_demand", "cpu_granted", "speed_sum"}


def sample_from_numbers(process_id: str, time: int, values: Sequence[float | None]) -> Sample:
    typed: dict[str, Any] = {
        name: value if name in _FRACTIONAL else int(value)
        for name, value in zip(SAMPLE_NUMBERS, values, strict=False)
        if value is not None
    }
    typed["status"] = dict(enumerate(STATUSES)).get(typed.get("status", -1))
    typed["slowed"], typed["charge_is_rough"] = bool(typed.get("slowed")), bool(typed.get("charge_is_rough"))
    return Sample(process_id, time, **typed)


def sample_numbers(sample: Sample) -> list[Any]:
    numbers: list[Any] = list(sample[2:])
    numbers[_STATUS_AT] = STATUSES.index(sample.status) if sample.status in STATUSES else None
    return numbers


class Reading(NamedTuple):
    """A whole host, or one GPU, at one moment."""

    kind: Literal["host", "gpu"]
    host: str | None
    time: int
    values: dict[str, Any]


class Notes:
    """What only some spans have."""

    def __init__(self) -> None:
        self.attributes: dict[str, Value] = {}
        self.events: list[Event] = []
        self.links: list[Link] = []
        self.link_flags: dict[tuple[int, int], int] = {}
        """By the ids of a link's target."""
        self.dropped_events = self.dropped_links = 0
        self.status = 0
        self.description = ""
        self.origin: tuple[int, bytes] | None = None
        """The flags and attributes of its ORIGIN record."""
        self.lineage: dict[str, Value] = {}
        self.first: tuple[int, bytes] | None = None
        self.shares = 0
        self.final: tuple[int, bytes] | None = None
        self.used: bytes | None = None
        self.usage: Usage | None = None
        self.fate: Literal["ended", "killed", "unfinished", "open"] = "ended"


NO_NOTES = Notes()


class Span:
    """A recorded span. A task is a span with a `usage`."""

    __slots__ = (
        "_encoded",
        "_flags",
        "_high",
        "_low",
        "_notes",
        "_offset",
        "_parent",
        "end_time",
        "name",
        "process",
        "span_id",
        "start_time",
        "thread",
    )
    name: str
    span_id: int
    start_time: int
    end_time: int
    """For a span that did not end, the last moment at which its process was known to be alive."""
    process: Process
    thread: int
    _parent: int
    _high: int
    _low: int
    _flags: int
    _offset: int
    _encoded: bytes
    _notes: Notes

    def _annotate(self) -> Notes:
        if self._notes is NO_NOTES:
            self._notes = Notes()
        return self._notes

    @property
    def trace_id(self) -> int:
        return self._high << 64 | self._low

    @property
    def parent_id(self) -> int | None:
        return self._parent or None

    @property
    def duration(self) -> float:
        """In seconds."""
        return (self.end_time - self.start_time) / 1e9

    @property
    def attributes(self) -> dict[str, Value]:
        found = codec.decode(self._encoded) | self._notes.attributes
        if used := self.usage:
            found.update(usage.as_attributes(used))
        return found

    @property
    def events(self) -> Sequence[Event]:
        return tuple(self._notes.events)

    @property
    def links(self) -> Sequence[Link]:
        return tuple(self._notes.links)

    @property
    def status(self) -> Literal["unset", "ok", "error"]:
        return "error" if self._notes.status == 2 else "ok" if self._notes.status == 1 else "unset"

    @property
    def error_type(self) -> str | None:
        notes = self._notes
        found = notes.attributes.get("error.type")
        if found is None and notes.status == 2:
            # Other libraries' spans often have only the event.
            raised = (event.attributes.get("exception.type") for event in reversed(notes.events))
            found = codec.decode(self._encoded).get("error.type") or next(filter(None, raised), None)
        return None if found is None else str(found)

    @property
    def killed(self) -> bool:
        """Its process died with it open. For the task of `instrument run`, a signal ended the command."""
        return self._notes.status == 2 and self.error_type in CAUSES

    @property
    def ended(self) -> bool:
        """False for a span that is still open, or was open when its process died or exited."""
        return self._notes.fate == "ended"

    @property
    def usage(self) -> Usage | None:
        notes = self._notes
        if notes.usage is None and notes.used is not None:
            notes.usage = usage.from_numbers(format.parse_numbers(notes.used, len(usage.FIELDS)))
        return notes.usage

    def __repr__(self) -> str:
        fate = " (killed)" if self.killed else "" if self.ended else f" ({self._notes.fate})"
        return f"<Span {self.name!r}{fate} {self.duration:.6f} s>"


# `Span` and `Process` are public, so what only we need of them is reached through these.


def facts_of(process: Process) -> Facts:
    return process._facts


def notes_of(span: Span) -> Notes:
    return span._notes


def flags_of(span: Span) -> int:
    return span._flags


def head_of(span: Span) -> tuple[int, int, int, int, bool]:
    """The halves of its trace id, its parent's id or 0, its flags, and whether it has attributes or notes."""
    return span._high, span._low, span._parent, span._flags, bool(span._encoded) or span._notes is not NO_NOTES


def edges_of(span: Span) -> list[Sample | None]:
    """The counters that a task read as it began, and as it ended."""
    return [
        edge and sample_from_numbers(span.process.id, edge[0], format.parse_numbers(edge[1], len(SAMPLE_NUMBERS)))
        for edge in (span._notes.first, span._notes.final)
    ]
