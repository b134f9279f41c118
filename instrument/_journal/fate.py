"""Whether a journal's process is dead, and what became of the spans that it left open."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import os
from collections.abc import Container, Iterable
from typing import NamedTuple

from instrument._journal import format, layout
from instrument._journal.model import Process, Sample, Span, State
from instrument._journal.reader import Journal
from instrument._journal.usage import Usage
from instrument._kernel import cgroup
from instrument._kernel import process as kernel

_COUNTERS = ("cpu_user", "cpu_system", "read_bytes", "write_bytes", "disk_read_bytes", "disk_write_bytes")
_MAXIMA = ("memory", "peak_memory", "children", "threads")


class Fate(NamedTuple):
    state: State
    cause: str = "killed"
    time: int = 0
    """When the sampler last saw the process alive."""
    witnessed: bool = False
    gpu: object = None
    """The sampler's last GPU figures for each open task, as they were found in the file."""


def judge(folder: str, process: Process) -> Fate:
    """Call this before reading the rest of the journal: a span may end between a read and the death."""
    if death := layout.read_json(layout.death_path(folder, process.id)):
        time = death.get("time")
        cause = "oom_killed" if death.get("cause") == "oom_killed" else "killed"
        return Fate("dead", cause, time if type(time) is int and 0 < time < 1 << 63 else 0, True, death.get("gpu"))
    start = process._fact("start", "int")
    if process.pid is None or start is None or process._facts.get("pid_space") != kernel.pid_space():
        return Fate("unknown")
    if kernel.is_alive(process.pid, start):
        return Fate("running")
    # No sampler saw it die. In a group with a limit, the OOM killer may have taken both.
    before = process._fact("oom_kills", "int")
    group = process._fact("memory_cgroup", "str") or ""
    now = cgroup.oom_kills(group) if process.memory_limit and os.path.isdir(group) else None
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
    history = _History(samples)
    last_seen = max(journal.last_time, fate.time and fate.time - journal.clock_ahead, *history.times[-1:])
    for span in spans:
        notes = span._annotate()
        span.end_time = max(span.start_time, now - journal.clock_ahead if state == "running" else last_seen)
        if state == "dead" and not journal.incomplete:
            notes.fate, notes.status = "killed", 2
            notes.description = "the process ran out of memory" if fate.cause == "oom_killed" else "the process died"
            notes.attributes["error.type"] = fate.cause
        elif state in ("dead", "exited"):
            notes.fate = "unfinished"
            notes.attributes["instrument.unfinished"] = True
        else:
            notes.fate = "open"
    tasks = {span.span_id: first for span in spans if (first := span._edge(span._notes.first))}
    relatives = _relatives(journal.open, tasks)
    for span in spans:
        if span.span_id in tasks and span._notes.used is None:
            overlapped = relatives[span.span_id] < len(tasks) or bool(span._notes.shares & format.OVERLAPPED)
            used = history.usage(span, tasks[span.span_id], overlapped)
            span._notes.usage = _with_gpu(
                used, fate.gpu.get(f"{span.span_id:016x}") if isinstance(fate.gpu, dict) else None
            )
    return spans


def _with_gpu(used: Usage, figures: object) -> Usage:
    if not isinstance(figures, list) or len(figures) < 3:
        return used
    peak, busy, energy = (
        value if type(value) in (int, float) and 0 <= value < 1 << 63 else None for value in figures[:3]
    )
    return dataclasses.replace(used, peak_gpu_memory=peak and int(peak), gpu_utilization=busy, gpu_energy=energy)


def _relatives(spans: dict[int, Span], tasks: Container[int]) -> dict[int, int]:
    """For each span, how many tasks are above it, below it or itself. Parents come first in `spans`."""
    above: dict[int, int] = {}
    for key, span in spans.items():
        above[key] = above.get(span._parent, 0) + (key in tasks)
    below = dict.fromkeys(spans, 0)
    for key, span in reversed(spans.items()):
        above[key] += (count := below.pop(key))
        if span._parent in below:
            below[span._parent] += count + (key in tasks)
    return above


class _History:
    """A process's samples, and the maxima from each of them onward."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = sorted(samples, key=lambda sample: sample.time)
        self.times = [sample.time for sample in self._samples]
        self._maxima = {
            name: list(itertools.accumulate((getattr(s, name) for s in reversed(self._samples)), _most))[::-1]
            for name in _MAXIMA
        }

    def usage(self, span: Span, first: Sample, overlapped: bool) -> Usage:
        """A task's usage from its first record and the samples since."""
        index = bisect.bisect_right(self.times, first.time)
        sampled = index < len(self.times)
        most = {name: values[index] if sampled else None for name, values in self._maxima.items()}
        peak = _most(first.memory, most["memory"], most["peak_memory"])
        used = {}
        # Samples count the whole process, which is not the task's own while others run beside it.
        for name in _COUNTERS if sampled and not overlapped and not span._notes.shares else ():
            if (end := getattr(self._samples[-1], name)) is not None and (start := getattr(first, name)) is not None:
                used[name] = max(end - start, type(end)())
        if "cpu_user" in used and "cpu_system" in used:
            used["cpu_time"] = used["cpu_user"] + used["cpu_system"]
        return Usage(
            wall_time=span.duration,
            start_memory=first.memory,
            peak_memory=peak,
            memory_growth=None if peak is None or first.memory is None else peak - first.memory,
            max_children=_most(first.children, most["children"]),
            max_threads=_most(first.threads, most["threads"]),
            overlapped=overlapped,
            **used,
        )


def _most(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)
