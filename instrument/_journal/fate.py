"""Whether a journal's process is dead, and what became of the spans that it left open."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from instrument._journal import layout
from instrument._journal.model import Process, Sample, Span, State
from instrument._journal.reader import Journal
from instrument._journal.usage import Usage
from instrument._kernel import cgroup
from instrument._kernel import process as kernel

_COUNTERS = ("cpu_user", "cpu_system", "read_bytes", "write_bytes", "disk_read_bytes", "disk_write_bytes")


class Fate(NamedTuple):
    state: State
    cause: str = "killed"
    time: int = 0
    """When the sampler last saw the process alive."""
    witnessed: bool = False


def judge(folder: str, process: Process) -> Fate:
    """Call this before reading the rest of the journal: a span may end between a read and the death."""
    if death := layout.read_json(layout.death_path(folder, process.id)):
        time = death.get("time")
        cause = "oom_killed" if death.get("cause") == "oom_killed" else "killed"
        return Fate("dead", cause, time if type(time) is int and 0 < time < 1 << 63 else 0, witnessed=True)
    start = process._fact("start", "int")
    if process.pid is None or start is None or process._facts.get("pid_space") != kernel.pid_space():
        return Fate("unknown")
    if kernel.is_alive(process.pid, start):
        return Fate("running")
    # No sampler saw it die. In a group with a limit, the OOM killer may have taken both.
    before = process._fact("oom_kills", "int")
    now = cgroup.oom_kills(process._fact("memory_cgroup", "str")) if process.memory_limit else None
    return Fate("dead", "oom_killed" if now is not None and before is not None and now > before else "killed")


def state_of(process: Process, fate: Fate) -> State:
    exited = process._facts.get("exited") is True
    return "exited" if exited and fate.state != "running" else fate.state


def close_open_spans(journal: Journal, fate: Fate, samples: Iterable[Sample], now: int) -> list[Span]:
    """The journal's open spans, innermost first, each with its fate and its last known usage."""
    journal.process.state = state = state_of(journal.process, fate)
    spans = list(reversed(journal.open.values()))
    if not spans:
        return []
    tasks = [_LastKnown(span, first) for span in spans if (first := span._edge(span._notes.first))]
    last_seen = max(journal.last_time, fate.time)
    for sample in samples:
        last_seen = max(last_seen, sample.time)
        for task in tasks:
            task.add(sample)
    for span in spans:
        notes = span._annotate()
        span.end_time = max(span.start_time, now if state == "running" else last_seen)
        if state == "dead" and not journal.incomplete:
            notes.fate, notes.status = "killed", 2
            notes.description = "the process ran out of memory" if fate.cause == "oom_killed" else "the process died"
            notes.attributes["error.type"] = fate.cause
        elif state in ("dead", "exited"):
            notes.fate = "unfinished"
            notes.attributes["instrument.unfinished"] = True
        else:
            notes.fate = "open"
    parents = {span._parent for span in spans}
    overlapped = sum(span.span_id not in parents for span in spans) > 1 and len(tasks) > 1
    for task in tasks:
        if task.span._notes.used is None:
            task.span._notes.usage = task.usage(overlapped and _has_rival(task.span, tasks, journal))
    return spans


def _has_rival(span: Span, tasks: list[_LastKnown], journal: Journal) -> bool:
    """Whether one of the other open tasks is neither above nor below `span`."""

    def line(start: Span) -> set[int]:
        ids: set[int] = set()
        link: Span | None = start
        while link is not None and link.span_id not in ids:
            ids.add(link.span_id)
            link = journal.open.get(link._parent)
        return ids

    above = line(span)
    return any(t.span.span_id not in above and span.span_id not in line(t.span) for t in tasks)


class _LastKnown:
    """A task's usage from its first record and the samples since."""

    def __init__(self, span: Span, first: Sample) -> None:
        self.span = span
        self._first = self._last = first
        self._peak, self._children, self._threads = first.memory, first.children, first.threads

    def add(self, sample: Sample) -> None:
        if sample.time > self._first.time:
            self._last = max(self._last, sample, key=lambda s: s.time)
            self._peak = _most(self._peak, sample.memory, sample.peak_memory)
            self._children = _most(self._children, sample.children)
            self._threads = _most(self._threads, sample.threads)

    def usage(self, overlapped: bool) -> Usage:
        first, last = self._first, self._last
        used = {}
        # Samples count the whole process, which is not the task's own while others run beside it.
        if last is not first and not overlapped:
            for name in _COUNTERS:
                if (end := getattr(last, name)) is not None and (start := getattr(first, name)) is not None:
                    used[name] = max(end - start, type(end)())
        if "cpu_user" in used and "cpu_system" in used:
            used["cpu_time"] = used["cpu_user"] + used["cpu_system"]
        return Usage(
            wall_time=self.span.duration,
            start_memory=first.memory,
            peak_memory=self._peak,
            memory_growth=None if self._peak is None or first.memory is None else self._peak - first.memory,
            max_children=self._children,
            max_threads=self._threads,
            overlapped=overlapped,
            **used,
        )


def _most(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)
