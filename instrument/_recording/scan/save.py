"""Turns the state of a walk into the parts of a checkpoint. `restore.py` does the reverse, function for function."""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterable
from typing import Any

from instrument._journal import heartbeat
from instrument._journal.liveness import Liveness
from instrument._journal.model import Process
from instrument._recording.checkpoint import NODE_COUNTS, PLACE, SPAN_FLAGS, SPAN_NUMBERS, Detail
from instrument._recording.scan import bounds, kept
from instrument._recording.scan.open_spans import OpenSpan, Stage
from instrument._recording.scan.scanner import Scanner
from instrument._recording.scan.source import Source
from instrument._recording.scan.totals import Node, Sketch, UsageTotals
from instrument._recording.stacks.places import Activity

_KEPT_INTERVALS, _KEPT_KILLED, _FEWEST_LEVELS = 16, 100, 16
# An empty bucket takes no room in the compressed file, but does take some in the memory of whoever loads it.
_BUCKETS_PER_VALUE = 8
_WHEREABOUTS = ("host", "pid", "name", "rank", "worker", "block_id", "working_directory")


def journals(sources: Iterable[Source]) -> dict[str, Any]:
    """Those of which something has been read."""
    return {source.journal.name: _source(source) for source in sources if source.place.segment}


def _source(source: Source) -> dict[str, Any]:
    source.update_place()
    cursor, finished = source.cursor, source.finished
    place = dataclasses.asdict(source.place) | {"last_time": source.journal.last_time}
    return {
        "place": [place[name] for name in PLACE],
        "facts": source.facts,
        "others": b"".join(source.last_records).hex(),
        "problems": source.journal.problems,
        "figures": [cursor.lost_until, cursor.last_end, cursor.peak_memory],
        "finished": finished and [_liveness(finished.liveness), finished.spans],
    }


def _liveness(liveness: Liveness) -> dict[str, Any]:
    return liveness._replace(vitals=heartbeat.Vitals())._asdict() | liveness.vitals._asdict()


def spans(scanner: Scanner, detail: Detail) -> dict[str, Any]:
    """The totals and the open spans. What `detail` leaves out is taken from the scanner's own totals too."""
    return _Spans(scanner, detail).save()


def _settle(span: OpenSpan) -> None:
    """Settling can add to what its children have covered, which a span that is counted must take off its self time."""
    before = span.covered.total
    span.covered.settle(_KEPT_INTERVALS)
    if span.stage == Stage.COUNTED:
        span.node.self_ns -= span.covered.total - before


class _Spans:
    """Nodes, open spans and the frames of stacks refer to each other by their places in the saved lists."""

    def __init__(self, scanner: Scanner, detail: Detail) -> None:
        self._scanner, self._detail = scanner, detail
        self._nodes = {node: at for at, node in enumerate([scanner.root, *scanner.root.walk()])}
        self._open = self._spans_to_keep()
        self._frames: dict[Any, int] = {}
        self._retired: dict[str, Process] = {}

    def save(self) -> dict[str, Any]:
        bounds.shorten_stacks(list(self._nodes), self._detail.stacks)
        for span in self._open:
            _settle(span)
        killed = self._scanner.killed[-_KEPT_KILLED:]
        saved = {
            "nodes": [self._node(node) for node in self._nodes],
            "open": [self._open_span(span) for span in self._open],
            "killed": [[self._nodes[node], self._call(call)] for node, call in killed],
        }
        processes = {name: {key: getattr(each, key) for key in _WHEREABOUTS} for name, each in self._retired.items()}
        return saved | {"stack_frames": list(self._frames), "processes": processes}

    def _spans_to_keep(self) -> dict[OpenSpan, int]:
        """The open spans, their parents, and the latest that got children after their end. Parents come first."""
        scanner = self._scanner
        ended = list(scanner.ended_parents.values())[-max(1, self._detail.parents // 10) :]
        still_open = [span for cursor in scanner.cursors.values() for span in cursor.open.in_order()]
        found: dict[OpenSpan, int] = {}
        for span in ended + still_open:
            chain = []
            link: OpenSpan | None = span
            while link is not None and link not in found and link.cursor.name in scanner.cursors:
                chain.append(link)
                link = link.parent
            for link in reversed(chain):
                found[link] = len(found)
        return found

    def _open_span(self, span: OpenSpan) -> dict[str, Any]:
        covered = span.covered
        state = {
            "end": span.end,
            "settled_until": covered.settled_until,
            "busy_since": covered.busy_since,
            "covered": covered.total,
            "ended": span.stage >= Stage.ENDED,
            "counted": span.stage == Stage.COUNTED,
            "has_children": span.has_children,
            "doubtful": span.stage == Stage.DOUBTFUL,
            "orphaned": span.stage == Stage.ORPHANED,
        }
        return {
            "journal": span.cursor.name,
            "node": self._nodes[span.node],
            "parent": None if span.parent is None else self._open.get(span.parent),
            "offset": span.offset,
            "records": b"".join([span.begin_record(), *kept.compact(span.notes or [])]).hex(),
            "intervals": covered.intervals(),
            "numbers": [state[name] for name in SPAN_NUMBERS],
            "flags": [state[name] for name in SPAN_FLAGS],
            "failed_children": sorted(span.child_errors or ()),
        }

    def _node(self, node: Node) -> dict[str, Any]:
        detail = self._detail
        ids = max(1, detail.parents // len(self._nodes))
        failures = node.failures.items()
        return {
            "name": node.name,
            "parent": 0 if node.parent is None else self._nodes[node.parent],
            "rare": node.is_rare,
            "counts": [getattr(node, name) for name in NODE_COUNTS],
            "open": node.open,
            "time": [node.total_ns, node.self_ns, node.doubtful_ns],
            "times": self._sketch(node.times),
            "slowest": [[duration, self._call(call)] for duration, call in node.longest[: detail.calls]],
            "failures": [[*error, each.count, each.own, self._call(each.latest)] for error, each in failures],
            "gpu_caveats": sorted(node.gpu_caveats),
            "recent": array("Q", list(node.recent_ids or ())[-ids:]).tobytes().hex(),
            "used": node.used and self._usage(node.used),
            "stacks": [[*self._activity(activity), *figures] for activity, figures in node.stacks.items()],
        }

    def _activity(self, activity: Activity) -> list[Any]:
        stack, state, waits_on, holds_gil = activity
        return [list(map(self._frame, stack)), state and state.value, waits_on, holds_gil]

    def _frame(self, frame: object) -> int:
        return self._frames.setdefault(frame, len(self._frames))

    def _call(self, call: kept.Kept) -> list[Any]:
        call = kept.shortened(call.as_call() if isinstance(call, kept.Unended) else call, self._detail.record_bytes)
        if call.process.id not in self._scanner.cursors:
            self._retired[call.process.id] = call.process
        return [call.process.id, call.thread, call.offset, call.end, call.records.hex()]

    def _sketch(self, sketch: Sketch) -> list[Any]:
        if sketch.count > self._detail.exact_values:
            sketch.shrink(_BUCKETS_PER_VALUE)
        if sketch.values is not None:
            return [list(sketch.values)]
        return [sketch.counts(), sketch.first_bucket, sketch.low, sketch.high, sketch.first, sketch.sum, sketch.squares]

    def _usage(self, used: UsageTotals) -> dict[str, Any]:
        return {
            "counts": [used.calls, used.calls_sharing_a_gpu],
            "figures": [used.gpu_busy_time, used.gpu_watched_time, used.most_cores, *memoryview(used.figures).tolist()],
            "sketches": [self._sketch(used.cpu), self._sketch(used.peaks)],
            "levels": self._levels(used),
        }

    def _levels(self, used: UsageTotals) -> dict[str, Any]:
        """Of the processes that were last heard from."""
        found = {}
        for name, levels in sorted(used.levels.items(), key=lambda item: item[1].latest)[-self._detail.sample_bins :]:
            while len(levels.thinned) > max(_FEWEST_LEVELS, self._detail.exact_values):
                levels.thin()
            found[name] = [levels.calls, levels.stride, [*levels.thinned, levels.latest]]
        return found
