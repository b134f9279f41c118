"""Puts a checkpoint back into a walk. Every function here raises one of `checkpoint.DAMAGE` for a wrong value."""

from __future__ import annotations

import dataclasses
from array import array
from collections import deque
from typing import Any

from instrument._journal import format, heartbeat, model, segments
from instrument._journal.causes import CAUSES
from instrument._journal.liveness import Liveness, exit_status_in
from instrument._journal.model import Process
from instrument._recording import clocks
from instrument._recording.checkpoint import (
    NODE_COUNTS,
    PLACE,
    SPAN_FLAGS,
    SPAN_NUMBERS,
    check,
    count,
    real,
    signed,
    text,
    whole,
)
from instrument._recording.scan import fields, kept
from instrument._recording.scan.open_spans import OpenSpan, Stage
from instrument._recording.scan.retired import Retired
from instrument._recording.scan.scanner import NEVER, Scanner
from instrument._recording.scan.source import Finished, Source
from instrument._recording.scan.totals import OTHER, Levels, Node, Sketch, UsageTotals
from instrument._recording.stacks.places import Activity, Figures
from instrument._remote.states import State

RECENT_IDS = 10_000
"""A fold remembers this many ids for each path, in case they get children later."""
_STAGES = {"counted": Stage.COUNTED, "ended": Stage.ENDED, "orphaned": Stage.ORPHANED, "doubtful": Stage.DOUBTFUL}
"""By the first of these flags that a saved span has."""


def retired(values: dict[str, Any]) -> Retired:
    numbers = (field.name for field in dataclasses.fields(Retired) if field.name != "journals")
    journals = {text(name): count(spans) for name, spans in values.get("journals", {}).items()}
    return Retired(**{name: whole(values.get(name, 0)) for name in numbers}, journals=journals)


def source(into: Source, values: dict[str, Any], shifts: clocks.Shifts) -> None:
    journal, cursor = into.journal, into.cursor
    _place(into, dict(zip(PLACE, values["place"], strict=True)))
    into.facts = dict(values["facts"])
    journal.learn(into.facts)
    if not journal.segments:
        journal.set_clock(shifts)
    into.update_offset()
    for record in segments.split(bytes.fromhex(values["others"])):
        into.read_other(record)
    journal.problems.extend(map(text, values["problems"]))
    lost_until, last_end, peak_memory = values["figures"]
    cursor.lost_until, cursor.last_end, cursor.peak_memory = whole(lost_until), whole(last_end), real(peak_memory)
    if values["finished"]:
        liveness, spans = values["finished"]
        into.finished = Finished(_liveness(liveness), whole(spans))
        into.place.segment_is_over = True


def _place(into: Source, stored: dict[str, Any]) -> None:
    place = into.place
    place.segment, place.offset = whole(stored["segment"]), whole(stored["offset"], format.MAX_SEGMENT)
    place.ended, place.missing, place.refused = (whole(stored[name]) for name in ("ended", "missing", "refused"))
    check(stored["anchor"] is None or type(stored["anchor"]) is int)
    place.anchor = stored["anchor"]
    place.incomplete = bool(stored["incomplete"])
    place.after_loss = bool(stored["after_loss"])
    place.was_refused = bool(stored["was_refused"])
    # If its segment has gone since, the next one's header tells whether all of it had been read.
    place.segment_is_over = bool(stored["segment_is_over"]) or place.segment not in into.journal.segments
    into.journal.last_time = whole(stored["last_time"])


def _liveness(values: dict[str, Any]) -> Liveness:
    return Liveness(
        "dead",
        cause=values["cause"] if values["cause"] in CAUSES else "killed",
        time=whole(values["time"]),
        gpu=values["gpu"],
        witnessed=bool(values["witnessed"]),
        evidence=text(values["evidence"]),
        vitals=heartbeat.from_json(values),
        status=exit_status_in(values.get("status")),
        replaced=values.get("replaced") is True,
    )


def parents(scanner: Scanner, saved: dict[str, Any]) -> None:
    """Without any totals: only the paths of the spans that the remaining ones may name as their parents."""
    nodes = _paths(scanner, saved)
    for values in saved["open"]:
        begin = _records_of_a_span(values["records"])[0]
        scanner.folded_parents[segments.parse(begin).subject] = nodes[values["node"]]


def spans(scanner: Scanner, saved: dict[str, Any]) -> None:
    """The totals and the open spans. The scanner must have a cursor for each saved journal."""
    _Spans(scanner, saved).restore()


def _paths(scanner: Scanner, saved: dict[str, Any]) -> list[Node]:
    nodes: list[Node] = []
    for values in saved["nodes"]:
        node = scanner.root
        if nodes:
            parent, name = nodes[values["parent"]], text(values["name"])
            node = parent.other() if values["rare"] and name == OTHER else parent.child(name)
        nodes.append(node)
        if ids := array("Q", bytes.fromhex(values["recent"])):
            scanner.folded_parents.update(dict.fromkeys(ids, node))
            node.recent_ids = deque(ids, maxlen=RECENT_IDS) if scanner.recent_ids else None
    return nodes


class _Spans:
    def __init__(self, scanner: Scanner, saved: dict[str, Any]) -> None:
        self._scanner, self._saved = scanner, saved
        self._nodes = _paths(scanner, saved)
        self._open: list[OpenSpan] = []
        self._frames = [
            (text(name), text(file), signed(line), signed(first)) for name, file, line, first in saved["stack_frames"]
        ]
        self._processes = {name: cursor.process for name, cursor in scanner.cursors.items()}
        for name, facts in saved["processes"].items():
            if name not in self._processes:
                self._processes[name] = Process(text(name), "exited")
                model.learn(self._processes[name], facts)

    def restore(self) -> None:
        for node, values in zip(self._nodes, self._saved["nodes"], strict=True):
            self._node(node, values)
        for values in self._saved["open"]:
            self._open.append(self._open_span(values))
        self._scanner.killed = [(self._nodes[node], self._call(call)) for node, call in self._saved["killed"]]

    def _open_span(self, values: dict[str, Any]) -> OpenSpan:
        scanner = self._scanner
        cursor, node = scanner.cursors[values["journal"]], self._nodes[values["node"]]
        check(node is not scanner.root)
        begin, *notes = _records_of_a_span(values["records"])
        span = scanner.new_span(cursor, begin, 0, signed(values["offset"]))
        span.node = node
        for note in notes:
            scanner.add_note(span, note)
        span.node = _renamed(node, scanner.given.renamed.get(span.id))
        flags = dict(zip(SPAN_FLAGS, values["flags"], strict=True))
        span.stage = int(next((stage for name, stage in _STAGES.items() if flags[name]), Stage.OPEN))
        span.has_children = bool(flags["has_children"])
        span.is_shared = True
        span.child_errors = {(text(kind), text(message)) for kind, message in values["failed_children"]} or None
        self._coverage(span, values["intervals"], dict(zip(SPAN_NUMBERS, values["numbers"], strict=True)))
        if span.stage >= Stage.ENDED:
            scanner.ended_parents[span.id] = span
            return span
        if values["parent"] is not None:
            span.parent = self._open[values["parent"]]
            if span.stage != Stage.ORPHANED:
                span.parent.covered.open_children += 1
        check(cursor.open.get(span.id) is None)
        cursor.open.add(span)
        scanner.busy[cursor] = None
        return span

    def _coverage(self, span: OpenSpan, intervals: list[Any], numbers: dict[str, Any]) -> None:
        covered = span.covered
        for start, end in intervals:
            covered.add(whole(start), min(whole(end), span.end))
        span.end = min(whole(numbers["end"]), span.end)
        covered.settled_until = max(covered.settled_until, whole(numbers["settled_until"]))
        check(type(numbers["busy_since"]) is int and abs(numbers["busy_since"]) <= NEVER)
        covered.busy_since = numbers["busy_since"]
        # The total includes the intervals that were forgotten. It must leave room for all the time still to come.
        room = NEVER - max(0, span.end - covered.settled_until)
        check(covered.total <= whole(numbers["covered"]) <= covered.total + room)
        covered.total = numbers["covered"]

    def _node(self, node: Node, values: dict[str, Any]) -> None:
        for name, value in zip(NODE_COUNTS, values["counts"], strict=True):
            setattr(node, name, whole(value) if name in ("first_start", "last_end") else count(value))
        node.open = count(values["open"])
        node.total_ns, node.self_ns, node.doubtful_ns = map(real, values["time"])
        _sketch(node.times, values["times"])
        check(node.times.count == node.count and node.total_ns >= 0)
        for duration, call in values["slowest"]:
            node.add_slow(whole(duration), self._call(call))
        for kind, message, calls, own, call in values["failures"]:
            node.failures[text(kind), text(message)] = kept.Failure(whole(calls), whole(own), self._call(call))
        node.gpu_caveats = frozenset(map(text, values["gpu_caveats"]))
        if values["used"]:
            node.used = _usage(values["used"])
        for stack, state, waits_on, holds_gil, *figures in values["stacks"]:
            activity = self._activity(stack, state, waits_on, holds_gil)
            node.add_stack(activity, Figures(*map(real, figures)))

    def _activity(self, stack: list[int], state: str | None, waits_on: str | None, holds_gil: bool) -> Activity:
        frames = tuple(self._frames[at] for at in stack)
        name = None if waits_on is None else text(waits_on)
        return Activity(frames, None if state is None else State(state), name, bool(holds_gil))

    def _call(self, values: list[Any]) -> kept.Call:
        name, thread, offset, end, records = values
        records = b"".join(_records_of_a_span(records))
        return kept.Call(self._processes[name], whole(thread, (1 << 64) - 1), signed(offset), whole(end), records)


def _records_of_a_span(stored: str) -> list[bytes]:
    """A begin record and its notes. Compiled code trusts the sizes in a begin record."""
    begin, *notes = segments.split(bytes.fromhex(stored))
    smallest = format.BEGIN_HEAD.size + format.CHECKSUM.size
    check(begin[0] == format.BEGIN and len(begin) >= smallest)
    check(len(begin) >= smallest + format.BEGIN_HEAD.unpack_from(begin)[-1])
    return [begin, *(note for note in notes if note[0] not in (format.BEGIN, format.END, format.PROCESS))]


def _renamed(node: Node, name: str | None) -> Node:
    """For an open span that is yet to be renamed. Its folded children follow it, unless they are others' too."""
    parent = node.parent
    if name is None or parent is None:
        return node
    if not node.count and name not in parent.children and parent.children.get(node.name) is node:
        parent.remove(node)
        node.name = name
        parent.children[name] = node
    return parent.child(name)


def _sketch(sketch: Sketch, values: list[Any]) -> None:
    if len(values) == 1:
        for value in values[0]:
            sketch.add(real(value))
        return
    counts, first, *figures = values
    check(not sketch.count and whole(first) + len(counts) <= fields.BUCKETS and any(counts))
    sketch.widen(first, first + len(counts) - 1)
    for bucket, calls in enumerate(counts, first):
        if calls:
            sketch.add_to_bucket(bucket, whole(calls, 1 << 48))
            sketch.count += calls
    sketch.values = None
    sketch.low, sketch.high, sketch.first, sketch.sum, sketch.squares = map(real, figures)


def _usage(values: dict[str, Any]) -> UsageTotals:
    used = UsageTotals()
    used.calls, used.calls_sharing_a_gpu = map(count, values["counts"])
    used.gpu_busy_time, used.gpu_watched_time, used.most_cores, *figures = map(real, values["figures"])
    for at, figure in enumerate(figures[: len(used.figures)]):
        used.figures[at] = figure
    for sketch, stored in zip((used.cpu, used.peaks), values["sketches"], strict=True):
        _sketch(sketch, stored)
    for name, (calls, stride, points) in values["levels"].items():
        levels = used.levels[text(name)] = Levels()
        levels.calls, levels.stride = count(calls), max(1, whole(stride, 1 << 48))
        *levels.thinned, levels.latest = [(whole(start), int(real(memory))) for start, memory in points]
    return used
