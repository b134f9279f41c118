"""A walk's state as a file, `RUN/totals.fold`: the totals so far, the open spans, and the place in each journal.

The file is replaced at one stroke, and a reader goes on from its places. So whenever a fold is killed, and whichever
segments are still there, every span counts once.
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from instrument._journal import format, heartbeat, layout
from instrument._journal.causes import CAUSES
from instrument._journal.liveness import Liveness, exit_status_in
from instrument._recording import clocks
from instrument._recording.scan import fields, kept
from instrument._recording.scan.scanner import FARTHEST, NEVER, Cursor, Frame, Hints, Scanner
from instrument._recording.scan.source import Source
from instrument._recording.scan.totals import Levels, Node, Sketch, UsageTotals
from instrument._recording.stacks import reader as stack_reader

_MAGIC = b"INSTFOLD"
_LARGEST = 256 << 20
_KEPT_INTERVALS = 16
RECENT_IDS = 10_000
"""Of each path, in case they get children later."""
_JOURNAL = re.compile(r"[ps]-[0-9a-f]{16}")
_COUNTS = ("count", "errors", "killed", "engine_tasks", "first_start", "last_end")
_FRAME_NUMBERS = ("end", "floor", "since", "covered")
_FRAME_FLAGS = ("ended", "counted", "has_children", "doubtful", "detached")
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error)
"""What a file of the wrong shape raises."""


class Detail(NamedTuple):
    """How much a checkpoint keeps beside the totals, each figure for one path, process or run."""

    exact_values: int
    calls: int
    record_bytes: int
    parents: int
    sample_bins: int
    stacks: int


DETAILS = (
    Detail(10_000, 5, 1 << 20, 50_000, 2000, 20_000),
    Detail(500, 5, 8192, 2000, 500, 2000),
    Detail(50, 5, 2048, 200, 100, 300),
    Detail(10, 2, 512, 50, 25, 50),
    Detail(1, 1, 256, 10, 5, 10),
)
"""A fold takes the first that fits its share of the size cap."""


class Checkpoint(NamedTuple):
    start: int
    until: int
    """Its totals are of the spans that ended between these moments."""
    detail: int
    shifts: clocks.Shifts
    journals: dict[str, Any]
    spans: dict[str, Any]
    samples: dict[str, Any]
    stacks: dict[str, Any]


def encode(saved: Checkpoint) -> bytes:
    values = saved._replace(shifts=list(saved.shifts.items()))._asdict()  # type: ignore[arg-type]
    return _MAGIC + zlib.compress(json.dumps(values, separators=(",", ":")).encode(), 3)


def load(folder: str) -> Checkpoint | None:
    """None if the run has none. Raises ValueError if it cannot be used."""
    try:
        return _decode(layout.read_file(os.path.join(folder, layout.FOLD), _LARGEST))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ValueError(f"{layout.FOLD} cannot be read ({error.strerror})") from None


@functools.lru_cache(maxsize=1)
def _decode(data: bytes) -> Checkpoint:
    try:
        unpacker = zlib.decompressobj()
        text = unpacker.decompress(data.removeprefix(_MAGIC), _LARGEST)
        values = json.loads(text if unpacker.eof else b"")
        shifts: clocks.Shifts = {(host, space): _signed(shift) for (host, space), shift in values["shifts"]}
        parts = (dict(values[name]) for name in ("journals", "spans", "samples", "stacks"))
        detail = range(len(DETAILS))[values["detail"]]
        saved = Checkpoint(whole(values["start"]), whole(values["until"]), detail, shifts, *parts)
        _try(saved)
    except DAMAGE:
        raise ValueError(f"{layout.FOLD} is damaged") from None
    return saved


def _try(saved: Checkpoint) -> None:
    """Restore it once, so that no walk is left half restored."""
    scanner = Scanner(Node("", None), Hints(), 0, NEVER)
    for name in saved.journals:
        _check(_JOURNAL.fullmatch(name) and name.startswith(layout.PROGRAM))
        Source(os.devnull, name, [], {}, scanner)
    restore(saved, scanner, totals=True)
    for each in saved.samples.values():
        _check(whole(each["next"]) and type(each["lost"]) is bool and type(each["rows"]) is list)
    for segment, joined, lost in saved.stacks.values():
        _check(whole(segment) >= 0 and whole(joined) >= 0 and type(lost) is bool)


def _check(condition: object) -> None:
    if not condition:
        raise ValueError


def whole(value: Any, most: int = NEVER) -> int:
    _check(type(value) is int and 0 <= value <= most)
    return int(value)


def _count(value: Any) -> int:
    """With room left to count on."""
    return whole(value, FARTHEST)


def _signed(value: Any) -> int:
    _check(type(value) is int and abs(value) <= FARTHEST)
    return int(value)


def real(value: Any) -> float:
    _check(math.isfinite(value) and abs(value) < 1e100)
    return float(value)


def text(value: Any) -> str:
    return str.encode(value, errors="backslashreplace").decode()


# Saving


def save(scanner: Scanner, detail: Detail) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `journals` and `spans` of a checkpoint."""
    nodes = [scanner.root, *scanner.root.walk()]
    numbers = {node: number for number, node in enumerate(nodes)}
    frames = _frames(scanner, detail)
    for frame in frames:
        frame.settle(_KEPT_INTERVALS)
    stack_frames: dict[Any, int] = {}
    lightest = _lightest_stack(nodes, detail)
    ids = max(1, detail.parents // len(nodes))
    spans = {
        "nodes": [
            _save_node(node, detail, ids)
            | {"parent": numbers.get(node.parent, 0)}  # type: ignore[arg-type]
            | {"stacks": _save_stacks(node, lightest, stack_frames)}
            for node in nodes
        ],
        "open": [_save_frame(frame, numbers[frame.node], frames) for frame in frames],
        "killed": [[numbers[node], _save_call(call, detail)] for node, call in scanner.killed[-100:]],
        "stack_frames": list(stack_frames),
    }
    sources = (cursor.source for cursor in scanner.cursors.values())
    return {source.name: _save_source(source) for source in sources if source.position[0]}, spans


def _frames(scanner: Scanner, detail: Detail) -> dict[Frame, int]:
    """The open spans, their parents, and the latest that got children after their end. Parents come first."""
    found: dict[Frame, int] = {}
    late = list(scanner.gone.values())[-max(1, detail.parents // 10) :]
    for frame in (*late, *(frame for cursor in scanner.cursors.values() for frame in cursor.open.values())):
        chain: list[Frame] = []
        link: Frame | None = frame
        while link is not None and link not in found:
            chain.append(link)
            link = link.parent
        for link in reversed(chain):
            found[link] = len(found)
    return found


def _save_frame(frame: Frame, node: int, numbers: dict[Frame, int]) -> dict[str, Any]:
    intervals, interval = [], frame.latest
    while interval is not None:
        intervals.append((interval.start, interval.end))
        interval = interval.before
    return {
        "journal": frame.cursor.name,
        "node": node,
        "parent": None if frame.parent is None else numbers[frame.parent],
        "offset": frame.offset,
        "records": b"".join([frame.begin_record(), *kept.compact(frame.notes or [])]).hex(),
        "intervals": intervals[::-1],
        "numbers": [getattr(frame, name) for name in _FRAME_NUMBERS],
        "flags": [getattr(frame, name) for name in _FRAME_FLAGS],
        "failed_children": sorted(frame.failed_children or ()),
    }


def _save_source(source: Source) -> dict[str, Any]:
    cursor, finished = source.cursor, source.finished
    return {
        "place": source.place(),
        "facts": source.recorded,
        "others": b"".join(source.others).hex(),
        "problems": source.problems,
        "figures": [cursor.gap_end, cursor.last_end, cursor.peak],
        "finished": finished and [_save_death(finished[0]), finished[1]],
    }


def _save_death(death: Liveness) -> dict[str, Any]:
    return death._replace(vitals=heartbeat.Vitals())._asdict() | death.vitals._asdict()


def _save_call(call: kept.Kept, detail: Detail) -> list[Any]:
    assert isinstance(call, kept.Call), "a fold closes no span that is still open"
    records = call.records
    if len(records) > detail.record_bytes:
        # The longest notes go, such as a traceback.
        begin, *notes = _split(records)
        notes = kept.compact(notes)
        records = b"".join([begin, *(note for note in notes if len(note) <= detail.record_bytes // 2)])
    return [call.process.id, call.thread, call.offset, call.end, records.hex()]


def _save_sketch(sketch: Sketch, detail: Detail) -> list[Any]:
    if sketch.values is not None and sketch.count > detail.exact_values:
        sketch.coarsen()
    if sketch.values is not None:
        return [list(sketch.values)]
    counts = [0] * (1 + (found := sketch.histogram())[-1][0] - found[0][0])
    for bucket, count in found:
        counts[bucket - found[0][0]] = count
    return [counts, found[0][0], sketch.low, sketch.high, sketch.first, sketch.sum, sketch.squares]


def _save_node(node: Node, detail: Detail, ids: int) -> dict[str, Any]:
    used = node.used
    return {
        "name": node.name,
        "counts": [getattr(node, name) for name in _COUNTS],
        "time": [node.total_ns, node.self_ns, node.doubt_ns],
        "times": _save_sketch(node.times, detail),
        "slowest": [[duration, _save_call(call, detail)] for duration, call in node.longest[: detail.calls]],
        "failures": [[*kind, f.count, f.own, _save_call(f.latest, detail)] for kind, f in node.failures.items()],
        "gpu_caveats": sorted(node.gpu_caveats),
        "recent": array("Q", list(node.recent or ())[-ids:]).tobytes().hex(),
        "used": used
        and {
            "counts": [used.calls, used.sharing],
            "figures": [used.busy, used.watched, used.most_cores, *memoryview(used.figures).tolist()],
            "sketches": [_save_sketch(sketch, detail) for sketch in (used.cpu, used.peaks)],
            "levels": dict(_save_levels(used, detail)),
        },
    }


def _save_levels(used: UsageTotals, detail: Detail) -> Iterator[tuple[str, list[Any]]]:
    """Of the processes that were last heard from."""
    for name, levels in sorted(used.levels.items(), key=lambda item: item[1].latest)[-detail.sample_bins :]:
        while len(levels.thinned) > max(16, detail.exact_values):
            levels.thin()
        yield name, [levels.calls, levels.stride, [*levels.thinned, levels.latest]]


def _lightest_stack(nodes: list[Node], detail: Detail) -> float:
    weights = sorted(_weight(figures) for node in nodes for figures in node.stacks.values())
    return weights[-detail.stacks - 1] if len(weights) > detail.stacks else -1.0


def _weight(figures: list[float]) -> float:
    """A MiB of growth counts as a second."""
    return figures[0] + figures[2] / (1 << 20)


def _save_stacks(node: Node, lightest: float, frames: dict[Any, int]) -> list[Any]:
    """A stack that was seldom seen keeps only the frames that its time is charged to."""
    found: dict[Any, list[float]] = {}
    for stack, figures in node.stacks.items():
        stack = stack if _weight(figures) > lightest else stack_reader.essence(stack)
        found[stack] = [a + b for a, b in zip(figures, found.get(stack, (0, 0, 0)), strict=True)]
    return [[[frames.setdefault(f, len(frames)) for f in stack], *figures] for stack, figures in found.items()]


# Restoring


def restore(saved: Checkpoint, scanner: Scanner, *, totals: bool) -> None:
    """Without `totals`, only the paths of the spans that may yet get children."""
    nodes: list[Node] = []
    for values in saved.spans["nodes"]:
        nodes.append(node := nodes[values["parent"]].child(text(values["name"])) if nodes else scanner.root)
        if ids := array("Q", bytes.fromhex(values["recent"])):
            scanner.folded.update(dict.fromkeys(ids, node))
            node.recent = deque(ids, maxlen=RECENT_IDS)
    if not totals:
        for values in saved.spans["open"]:
            scanner.folded[format.HEAD.unpack_from(bytes.fromhex(values["records"]))[4]] = nodes[values["node"]]
        return
    for name, values in saved.journals.items():
        _restore_source(scanner.cursors[name], values)
    stack_frames = [
        (text(name), text(file), *map(_signed, (line, first)))
        for name, file, line, first in saved.spans["stack_frames"]
    ]
    for node, values in zip(nodes, saved.spans["nodes"], strict=True):
        _restore_node(node, values, scanner)
        for stack, wall, cpu, memory in values["stacks"]:
            node.stacks[tuple(stack_frames[at] for at in stack)] = [real(wall), real(cpu), int(real(memory))]
    frames: list[Frame] = []
    for values in saved.spans["open"]:
        frames.append(_restore_frame(values, nodes, frames, scanner))
    scanner.killed = [(nodes[node], _restore_call(call, scanner)) for node, call in saved.spans["killed"]]


def _split(records: bytes) -> list[bytes]:
    found, at = [], 0
    while size := format.whole_size(records, at):
        found.append(records[at : at + size])
        at += size
    return found


def _records_of_a_span(records: str) -> list[bytes]:
    """Checked, since compiled code trusts a begin record's sizes."""
    begin, *notes = _split(bytes.fromhex(records))
    _check(begin[0] == format.BEGIN and len(begin) >= format.BEGIN_HEAD.size + 4)
    _check(len(begin) >= format.BEGIN_HEAD.size + format.BEGIN_HEAD.unpack_from(begin)[-1] + 4)
    return [begin, *(note for note in notes if note[0] not in (format.BEGIN, format.END, format.PROCESS))]


def _restore_source(cursor: Cursor, values: dict[str, Any]) -> None:
    source = cursor.source
    numbers, wall_offset, flags = values["place"][:6], values["place"][6], values["place"][7:]
    _check((wall_offset is None or type(wall_offset) is int) and numbers[1] <= format.MAX_SEGMENT)
    source.resume(list(map(whole, numbers)), wall_offset, list(map(bool, flags)))
    source.restate(dict(values["facts"]), _split(bytes.fromhex(values["others"])))
    source.iterator.problems = list(map(text, values["problems"]))
    gap_end, last_end, peak = values["figures"]
    cursor.gap_end, cursor.last_end, cursor.peak = whole(gap_end), whole(last_end), real(peak)
    if values["finished"]:
        known, spans = values["finished"]
        cause = known["cause"] if known["cause"] in CAUSES else "killed"
        death = Liveness("dead", cause, whole(known["time"]), known["gpu"], bool(known["witnessed"]))
        death = death._replace(evidence=text(known["evidence"]), vitals=heartbeat.from_json(known))
        death = death._replace(status=exit_status_in(known.get("status")))
        source.finished = death, whole(spans)


def _restore_call(values: list[Any], scanner: Scanner) -> kept.Call:
    name, thread, offset, end, records = values
    process = scanner.cursors[name].source.process
    return kept.Call(
        process, whole(thread, 1 << 64), _signed(offset), whole(end), b"".join(_records_of_a_span(records))
    )


def _restore_sketch(sketch: Sketch, values: list[Any]) -> None:
    if len(values) == 1:
        for value in values[0]:
            sketch.add(real(value))
        return
    counts, first, *figures = values
    _check(0 <= first <= fields.BUCKETS - len(counts))
    sketch.coarsen()
    for bucket, count in enumerate(counts, first):
        if count:
            sketch.buckets[bucket] = whole(count, 1 << 48)
    sketch.count = sum(counts)
    _check(sketch.count)
    sketch.low, sketch.high, sketch.first, sketch.sum, sketch.squares = map(real, figures)


def _restore_node(node: Node, values: dict[str, Any], scanner: Scanner) -> None:
    for name, count in zip(_COUNTS, values["counts"], strict=True):
        setattr(node, name, whole(count) if name.endswith(("start", "end")) else _count(count))
    node.total_ns, node.self_ns, node.doubt_ns = map(real, values["time"])
    _restore_sketch(node.times, values["times"])
    _check(node.times.count == node.count and node.total_ns >= 0)
    for duration, call in values["slowest"]:
        node.add_slow(whole(duration), _restore_call(call, scanner))
    for kind, message, count, own, call in values["failures"]:
        node.failures[text(kind), text(message)] = kept.Failure(whole(count), whole(own), _restore_call(call, scanner))
    node.gpu_caveats = frozenset(map(text, values["gpu_caveats"]))
    if found := values["used"]:
        node.used = used = UsageTotals()
        used.calls, used.sharing = map(_count, found["counts"])
        used.busy, used.watched, used.most_cores, *figures = map(real, found["figures"])
        for at, figure in enumerate(figures[: len(used.figures)]):
            used.figures[at] = figure
        for sketch, each in zip((used.cpu, used.peaks), found["sketches"], strict=True):
            _restore_sketch(sketch, each)
        for name, (calls, stride, points) in found["levels"].items():
            used.levels[text(name)] = levels = Levels()
            levels.calls, levels.stride = _count(calls), max(1, whole(stride, 1 << 48))
            *levels.thinned, levels.latest = [(whole(start), int(real(memory))) for start, memory in points]


def _renamed(node: Node, name: str | None) -> Node:
    """For an open span that is yet to be renamed. Its folded children follow it, unless they are others' too."""
    if name is None or node.parent is None:
        return node
    siblings = node.parent.children
    if not node.count and name not in siblings:
        siblings[name], node.name = siblings.pop(node.name), name
    return node.parent.child(name)


def _restore_frame(values: dict[str, Any], nodes: list[Node], frames: list[Frame], scanner: Scanner) -> Frame:
    cursor, (begin, *notes) = scanner.cursors[values["journal"]], _records_of_a_span(values["records"])
    frame = scanner.frame(cursor, begin, 0, _signed(values["offset"]))
    frame.node = nodes[values["node"]]
    _check(frame.node is not scanner.root)
    for note in notes:
        scanner.note(frame, note)
    frame.node = _renamed(nodes[values["node"]], scanner.given.names.get(frame.id))
    for start, stop in values["intervals"]:
        frame.cover(whole(start), whole(stop))
    end, floor, since, covered = values["numbers"]
    _check(type(since) is int and abs(since) <= NEVER)
    frame.end, frame.floor, frame.since = min(whole(end), scanner.until), max(frame.floor, whole(floor)), since
    _check(frame.covered <= whole(covered) <= NEVER - max(0, frame.end - frame.floor) + frame.covered)
    frame.covered = covered
    for name, flag in zip(_FRAME_FLAGS, values["flags"], strict=True):
        setattr(frame, name, bool(flag))
    frame.failed_children = {(text(kind), text(message)) for kind, message in values["failed_children"]} or None
    if values["parent"] is not None:
        frame.parent = frames[values["parent"]]
        frame.parent.active += not frame.detached
    if frame.ended:
        scanner.gone[frame.id] = frame
    else:
        cursor.open[frame.id], scanner.busy[cursor] = frame, None
    return frame
