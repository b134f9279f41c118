"""A run as Chrome trace JSON, for Perfetto and chrome://tracing."""

from __future__ import annotations

import functools
import json
import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from instrument._analysis import groups
from instrument._analysis.live import cores_between
from instrument._analysis.summary import Summary, summarize
from instrument._journal.model import Mark, Process, Reading, Sample, Span, notes_of
from instrument._recording.run import Progress, Run
from instrument._recording.table import RowOptions
from instrument._views.layout import lanes

# Importers go through floating point, so two spans that end together could come out crossing by a nanosecond.
_MARGIN_NS = 4
_IO_RATES = {"read_bytes": "read", "write_bytes": "written"}
_READINGS = {
    "host": {"cpu_utilization": "CPU busy (0 to 1)", "memory_used": "memory (bytes)", "swap_used": "swap (bytes)"},
    "gpu": {"utilization": "busy (0 to 1)", "memory_used": "memory (bytes)", "power": "power (W)"},
}
# Not as \u escapes, which Perfetto garbles in the names of tracks.
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_quote: Callable[[str], str] = functools.lru_cache(maxsize=4096)(_encode)


def _json(values: Mapping[str, Any]) -> str:
    return _encode({key: _plain(value) for key, value in values.items()})


def _plain(value: Any) -> Any:
    """NaN and Infinity would break the file."""
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return repr(value)
    return value


def _microseconds(nanoseconds: int) -> str:
    return "%d.%03d" % divmod(max(0, nanoseconds), 1000)  # noqa: UP031


def _describe(span: Span) -> tuple[str, str]:
    """What a span with attributes or notes adds to its event: fields, and arguments. Both are parts of JSON."""
    attributes: dict[str, Any] = dict(span.attributes)
    if span.status == "error":
        attributes["error"] = notes_of(span).description or span.error_type
    if span.killed or not span.ended:
        attributes["killed" if span.killed else "open"] = True
    fields = {"cat": str(attributes.get("instrument.event_type", span.name))}
    if color := attributes.get("cname", "terrible" if span.status == "error" else None):
        fields["cname"] = str(color)
    ours = ("trace_id", "span_id", "parent_id")
    arguments = _json({f"{key} (attribute)" if key in ours else key: value for key, value in attributes.items()})
    return _json(fields)[1:-1], f",{arguments[1:-1]}" if attributes else ""


def write(run: Run, out: TextIO, progress: Progress) -> Summary:
    summary = summarize(run, lambda done, total: progress(done, 10 * total), rows=RowOptions(most_marks=sys.maxsize))
    total = len(summary.table)
    out.write(f'{{"otherData":{_json({"run": summary.id, "dropped": summary.dropped})}')
    out.write(',"traceEvents":[')
    for count, event in enumerate(_Timeline(run, summary).events()):
        out.write(f",\n{event}" if count else f"\n{event}")
        if not count & 0x3FFF:
            progress(total + 9 * min(count, total), 10 * total)
    out.write("\n]}\n")
    return summary


class _Timeline:
    def __init__(self, run: Run, summary: Summary) -> None:
        self._run, self._summary, self._table = run, summary, summary.table
        self._links: dict[int, list[int]] = {}
        """By row, the ids of the spans that it links to. They are found as the spans are written."""
        moments = [mark.time for mark in self._table.marks]
        self._zero = min([*moments, *filter(None, [summary.start_time])], default=0)
        self._hosts = groups.host_names(summary.processes)
        order = sorted(summary.processes, key=lambda p: (self._hosts[p.id], p.rank or 0, p.start_time or 0, p.pid or 0))
        # Real ids are too large for the importer, and repeat from host to host.
        self._pids = {process.id: number for number, process in enumerate(order, 1)}
        self._processes = order
        self._tids = array("I", bytes(4 * len(self._table)))
        self._first_tids: dict[tuple[Process, int], int] = {}
        self._next_id = len(order) + 1

    def events(self) -> Iterator[str]:
        for process in self._processes:
            parts = [self._hosts[process.id], process.worker, f"{process.name or 'python'} (pid {process.pid})"]
            label = " · ".join(filter(None, [*parts, None if process.rank is None else f"rank {process.rank}"]))
            yield from _name("process", self._pids[process.id], None, label)
        for (process, thread), rows in self._rows_by_thread().items():
            yield from self._thread(process, thread, rows)
        yield from map(self._mark, self._table.marks)
        yield from self._flows()
        yield from self._counters()

    def _rows_by_thread(self) -> dict[tuple[Process, int], array[int]]:
        table = self._table
        found: dict[tuple[Process, int], array[int]] = defaultdict(lambda: array("I"))
        for process, rows in table.rows_by_process.items():
            for row in rows:
                found[process, table.threads[row]].append(row)
        for mark in table.marks:
            found.setdefault((mark.process, mark.thread), array("I"))
        return found

    def _thread(self, process: Process, thread: int, rows: array[int]) -> Iterator[str]:
        table, tids, pid = self._table, self._tids, self._pids[process.id]
        first = self._first_tids[process, thread] = self._next_id
        ordered = lanes.in_order(table, rows)
        count = max(1, lanes.assign(table, ordered, tids))
        self._next_id += count
        name = process.threads.get(thread, f"thread {thread}")
        for lane in range(count):
            yield from _name("thread", pid, first + lane, f"{name} · lane {lane + 1}" if lane else name)
        # For each lane, the spans that may enclose the next: each one's row, and its start and end as drawn.
        stacks: list[list[tuple[int, int, int]]] = [[] for _ in range(count)]
        for row in ordered:
            start, end, stack = table.starts[row], table.ends[row], stacks[tids[row]]
            while stack and (table.ids[stack[-1][0]] != table.parents[row] or table.ends[stack[-1][0]] < end):
                stack.pop()
            if stack and end > stack[-1][2] - _MARGIN_NS:
                end = max(stack[-1][1], stack[-1][2] - _MARGIN_NS)
                # A span that was killed as it began has no length, and lies at the very end of its parent.
                start = min(start, end)
            stack.append((row, start, end))
            tids[row] += first
            label = table.names[row]
            fields, arguments = f'"cat":{_quote(label)}', ""
            if table.details[row]:
                fields, arguments = _describe(span := table.span(row))
                if span.links:
                    self._links[row] = [link.span_id for link in span.links]
            parent = f',"parent_id":"{table.parents[row]:016x}"' if table.parents[row] else ""
            yield (
                f'{{"ph":"X","name":{_quote(label)},{fields},"pid":{pid},"tid":{tids[row]},'
                f'"ts":{_microseconds(start - self._zero)},"dur":{_microseconds(end - start)},'
                f'"args":{{"trace_id":"{table.trace_highs[row]:016x}{table.trace_lows[row]:016x}",'
                f'"span_id":"{table.ids[row]:016x}"{parent}{arguments}}}}}'
            )

    def _when(self, time: int) -> str:
        return _microseconds(time - self._zero)

    def _mark(self, mark: Mark) -> str:
        where = f'"pid":{self._pids[mark.process.id]},"tid":{self._first_tids[mark.process, mark.thread]}'
        when = self._when(mark.time)
        what = f'"name":{_quote(mark.name)},"args":{_json(mark.attributes)}'
        return f'{{"ph":"i","s":"t","cat":"mark",{what},{where},"ts":{when}}}'

    def _flows(self) -> Iterator[str]:
        """From a parent to its child in another process, and from a linked span to the one that links to it."""
        table, arrows = self._table, []
        if len(table.rows_by_process) > 1:
            for row, process in enumerate(table.processes):
                parent = table.row_of_parent.get(table.parents[row])
                if parent is not None and table.processes[parent] is not process:
                    arrows.append((parent, row, "parent"))
        linked = {span_id for targets in self._links.values() for span_id in targets}
        found = {span_id: row for row, span_id in enumerate(table.ids) if span_id in linked} if linked else {}
        for row, targets in self._links.items():
            arrows += [(found[span_id], row, "link") for span_id in targets if span_id in found]
        for number, (source, target, kind) in enumerate(arrows, 1):
            # Each end binds to the slice that encloses it, so it must lie inside one.
            roomy = all(table.ends[row] - table.starts[row] > 25 * _MARGIN_NS for row in (source, target))
            if roomy and table.starts[source] < table.starts[target]:
                for phase, row in (('"s"', source), ('"f","bp":"e"', target)):
                    where = f'"pid":{self._pids[table.process(row).id]},"tid":{self._tids[row]}'
                    when = _microseconds(table.starts[row] + _MARGIN_NS - self._zero)
                    yield f'{{"ph":{phase},"cat":"flow","name":"{kind}","id":"0x{number:x}",{where},"ts":{when}}}'

    def _counters(self) -> Iterator[str]:
        previous: dict[str, Sample] = {}
        machines: dict[str | None, int] = {}
        for item in self._run.samples():
            if isinstance(item, Reading):
                if item.host not in machines:
                    machines[item.host], self._next_id = self._next_id, self._next_id + 1
                    yield from _name("process", machines[item.host], None, f"{item.host} · whole host")
                device = f"GPU {item.values.get('index', '')} " if item.kind == "gpu" else ""
                for key, label in _READINGS[item.kind].items():
                    when = self._when(item.time)
                    yield from _counter(device + label, machines[item.host], when, item.values.get(key))
            elif (pid := self._pids.get(item.process_id)) is not None:
                yield from _counter("memory (bytes)", pid, self._when(item.time), item.memory)
                before, previous[item.process_id] = previous.get(item.process_id), item
                if before is not None and item.time > before.time:
                    # A rate holds from the earlier sample on.
                    when = self._when(before.time)
                    yield from _counter("CPU (cores)", pid, when, cores_between(before, item))
                    for key, label in _IO_RATES.items():
                        if (a := getattr(before, key)) is not None and (b := getattr(item, key)) is not None:
                            rate = max(0, b - a) / (item.time - before.time) * 1e9
                            yield from _counter(f"{label} (bytes/s)", pid, when, rate)


def _name(kind: str, pid: int, tid: int | None, name: str) -> Iterator[str]:
    where = f'"pid":{pid}' + ("" if tid is None else f',"tid":{tid}')
    yield f'{{"ph":"M","name":"{kind}_name",{where},"args":{_json({"name": name})}}}'
    yield f'{{"ph":"M","name":"{kind}_sort_index",{where},"args":{{"sort_index":{tid or pid}}}}}'


def _counter(name: str, pid: int, when: str, value: object) -> Iterator[str]:
    if isinstance(value, int | float) and abs(value) < 1e30:
        yield f'{{"ph":"C","name":{_quote(name)},"pid":{pid},"ts":{when},"args":{{"value":{round(value + 0, 4)}}}}}'
