"""What the panel says of one call."""

from __future__ import annotations

import time
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.summary import Node, Summary
from instrument._journal.format import USAGE_PREFIX
from instrument._journal.model import Process, Span, notes_of
from instrument._journal.usage import GPU_NOTE, GPU_ROUGH, Usage
from instrument._recording.stacks.lookup import StackLookup
from instrument._views.html import lines
from instrument._views.html.index import Index, Pool
from instrument._views.html.text import block, clip

_MOST_EVENTS, _MOST_LINES = 10, 5
# Seconds. A shorter call has too few samples, and on a long run each look-up may read several segments.
_LONG_ENOUGH, _LOOK_UP_FOR = 0.05, 2.0


def exception(span: Span) -> str:
    """Its type and message."""
    raised = next((event.attributes for event in reversed(span.events) if "exception.type" in event.attributes), {})
    message, kind = str(raised.get("exception.message") or notes_of(span).description), span.error_type or ""
    return message if kind and message.startswith(kind) else ": ".join(filter(None, (kind, message))) or "an error"


def traceback(span: Span) -> str:
    traces = (event.attributes.get("exception.stacktrace") for event in reversed(span.events))
    return relative(str(next(filter(None, traces), "")), span.process)


def relative(trace: str, process: Process) -> str:
    """A traceback whose files are relative to the folder that the program ran in."""
    return trace.replace(f'File "{process.working_directory}/', 'File "').rstrip()


def _usage(used: Usage, span: Span) -> Iterator[tuple[str, str]]:
    attributes = span.attributes
    rough = str(attributes.get(GPU_ROUGH, ""))
    cores = f", {used.cpu_time / used.wall_time:.1f} cores" if used.cpu_time is not None and used.wall_time else ""
    figures = {
        "CPU": units.duration(used.cpu_time) + cores,
        "peak memory" + " of the whole process" * used.overlapped: units.peak(used.peak_memory, used.peak_exact),
        "memory growth": units.peak(used.memory_growth, used.peak_exact),
        "read": units.size(used.read_bytes),
        "written": units.size(used.write_bytes),
        "GPU memory": units.size(used.peak_gpu_memory),
        "GPU busy" + ", roughly" * ("gpu_utilization" in rough): units.percent(used.gpu_utilization),
        "GPU energy" + ", roughly" * ("gpu_energy" in rough): units.energy(used.gpu_energy),
        "GPU": str(attributes.get(GPU_NOTE, units.UNKNOWN)),
    }
    return (item for item in figures.items() if item[1] != units.UNKNOWN)


class Details:
    """Number 0 is for a call whose details did not fit. Ask for the most wanted first."""

    def __init__(self, summary: Summary, index: Index, budget: int) -> None:
        self._summary = summary
        self._index = index
        self.texts, self.records = Pool(budget // 2, "(not in this page)"), Pool(budget // 2, None)
        self._lookup, self._shifts = StackLookup(summary.folder), summary.shifts
        self._looked_up_for = 0.0

    def number(self, node: Node, span: Span) -> int:
        """Of a record as panel.js reads it."""
        if self.records.overflowed:
            return 0
        pairs = list(_usage(span.usage, span)) if span.usage else []
        usage = tuple(self.texts.number(clip(word, 300)) for pair in pairs for word in pair)
        head = self.texts.number(clip(span.process.threads.get(span.thread, ""))), usage
        pairs = [(key, str(value)) for key, value in span.attributes.items() if not key.startswith(USAGE_PREFIX)]
        for event in [event for event in span.events if event.name != "exception"][-_MOST_EVENTS:]:
            when = f"after {units.duration(max(0, event.time - span.start_time) / 1e9)}"
            pairs.append(
                (f"event {event.name}", ", ".join([when, *map("{0[0]}={0[1]}".format, event.attributes.items())]))
            )
        error = traceback(span) or exception(span) if span.status == "error" else notes_of(span).description
        error_number = self.texts.number(block(error))
        attributes = tuple(self.texts.number(block(word)) for pair in pairs for word in pair)
        return self.records.number((*head, attributes, error_number, self._lines(span, node)))

    def _lines(self, span: Span, node: Node) -> tuple[object, ...]:
        """Without these the panel shows those of the whole path."""
        if node.count == 1 or span.duration < _LONG_ENOUGH:
            return ()
        if self._looked_up_for > _LOOK_UP_FOR or span.process.id in self._shifts:
            return ()
        began = time.process_time()
        found = self._lookup.profile_of(span)
        self._looked_up_for += time.process_time() - began
        # The panel's short list shows no states, and a record must be hashable.
        return tuple(
            (*row[:5], (), row.words) for row in lines.rows_of(found, self._summary, self._index)[:_MOST_LINES]
        )
