"""What became of the spans that a process left open."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import time
from collections.abc import Container, Iterable, Iterator

from instrument._journal import format
from instrument._journal.causes import CAUSES
from instrument._journal.model import Notes, Sample, Span, edges_of
from instrument._journal.usage import GPU_NOTE, GPU_ROUGH, Usage, rough_gpu_figures
from instrument._recording import endings, evidence
from instrument._recording import samples as sampled
from instrument._recording.clocks import Shifts
from instrument._recording.endings import Ending
from instrument._recording.evidence import Evidence
from instrument._recording.journal import Journal

_COUNTERS = ("cpu_user", "cpu_system", "read_bytes", "write_bytes", "disk_read_bytes", "disk_write_bytes")
_ERROR = 2
_MAXIMA = ("memory", "peak_memory", "children", "threads")


def spans(
    programs: list[Journal], shifts: Shifts | None = None, samples: dict[str, list[Sample]] | None = None
) -> Iterator[Span]:
    """The open spans of journals that have been read, innermost first, each with its fate and last known usage."""
    if programs := [journal for journal in programs if journal.open]:
        if samples is None:
            samples = key_samples(programs[0].folder, shifts, {journal.name for journal in programs})
        for journal in programs:
            yield from _close(journal, samples.get(journal.name, ()))


def key_samples(folder: str, shifts: Shifts | None, only: Container[str] | None = None) -> dict[str, list[Sample]]:
    """For each journal, the few samples that its open spans need: the last, and each that holds a maximum."""
    kept: dict[str, dict[str, list[Sample]]] = {}
    for sample in sampled.read(folder, shifts):
        if isinstance(sample, Sample) and (only is None or sample.process_id in only):
            stacks = kept.setdefault(sample.process_id, {})
            for name in (*_MAXIMA, "time"):
                stack, value = stacks.setdefault(name, []), getattr(sample, name) or 0
                while stack and stack[-1].time <= sample.time and (getattr(stack[-1], name) or 0) <= value:
                    stack.pop()
                stack.append(sample)
    return {name: [s for stack in stacks.values() for s in stack] for name, stacks in kept.items()}


def _close(journal: Journal, samples: Iterable[Sample]) -> list[Span]:
    known = evidence.of_journal(journal)
    ending, gpu = endings.judge(known), journal.liveness.gpu
    spans = list(reversed(journal.open.values()))
    history = _History(samples)
    if ending.status == "running" and ending.certain:
        end_time = time.time_ns() - journal.clock_ahead
    else:
        end_time = max([ending.time, *history.times[-1:]])
    for span in spans:
        span.end_time = max(span.start_time, end_time)
        _note_fate(span._annotate(), ending, known)
    tasks = {span.span_id: first for span in spans if (first := edges_of(span)[0])}
    relatives = _relatives(journal.open, tasks)
    for span in spans:
        if span.span_id in tasks and span._notes.used is None:
            overlapped = relatives[span.span_id] < len(tasks) or bool(span._notes.shares & format.OVERLAPPED)
            used = history.usage(span, tasks[span.span_id], overlapped)
            figures = gpu.get(f"{span.span_id:016x}") if isinstance(gpu, dict) else None
            span._notes.usage = _with_gpu(span, used, figures)
    return spans


def _note_fate(notes: Notes, ending: Ending, known: Evidence) -> None:
    if not ending.is_over:
        notes.fate = "open"
    elif ending.cause is not None and not (known.records_missing or known.exit_record):
        clause = CAUSES[ending.cause].clause
        how = f"the process {clause}" if ending.certain else f"the process probably {clause}"
        notes.fate, notes.status = "killed", _ERROR
        notes.description = f"{how}: {ending.reason}" if ending.reason else how
        notes.attributes["error.type"] = ending.cause
        if not ending.certain:
            notes.attributes["instrument.inferred"] = True
    else:
        notes.fate = "unfinished"
        notes.attributes["instrument.unfinished"] = True
        # At an orderly exit only a daemon thread's spans are open, and the exit status is not about those.
        if ending.exit_code and known.left_at_once and not (known.records_missing or known.replaced):
            notes.status, notes.description = _ERROR, f"exit status {ending.exit_code}"
            notes.attributes["error.type"] = "SystemExit"


def _with_gpu(span: Span, used: Usage, figures: object) -> Usage:
    if not isinstance(figures, list) or len(figures) < 3:
        return used
    *numbers, reason = [*figures, None, None][:5]
    peak, busy, energy, counted = (
        n if n is not None and type(n) in (int, float) and 0 <= n < 1 << 63 else None for n in numbers
    )
    if isinstance(reason, str):
        span._notes.attributes[GPU_NOTE] = reason
    if len(figures) > 3 and (rough := rough_gpu_figures(used.wall_time or 0, busy, energy, counted or 0)):
        span._notes.attributes[GPU_ROUGH] = tuple(rough)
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
