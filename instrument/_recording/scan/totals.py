"""The totals of one path of span names. Their size does not depend on the number of calls.

This file runs as plain Python, and Cython compiles it with the types in `totals.pxd`.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import add, mul
from typing import Any, NamedTuple

from instrument._journal import format, usage
from instrument._journal.model import Span
from instrument._journal.usage import FIELDS, Usage
from instrument._recording.scan import fields, kept
from instrument._recording.scan.fields import *  # noqa: F403

# ruff: noqa: F405
MAX_DEPTH = 1000
"""Deeper spans count as siblings at this depth."""
EXACT_UP_TO = 10_000
OTHER = "(other)"
"""The name of the node in which its rare siblings are added up."""
_PERCENTILES = (0, 0.5, 0.95, 0.99, 1)
_MOST_SLOW_CALLS, _MOST_MESSAGES, _MOST_LEVELS, _MOST_QUICK_NAMES, _MOST_CAVEATS = 5, 20, 128, 8, 10
# Seconds. CPU time comes in ticks of 10 ms, so a shorter call could make one busy core look like more.
_LONG_ENOUGH_FOR_CORES = 0.5
_NO_CAVEATS: frozenset[str] = frozenset()
_NAN = math.nan
_FIELD_COUNT, _NUMBERS_AT, _CHECKSUM_SIZE = len(FIELDS), format.HEAD.size, format.CHECKSUM.size
_WALL, _CPU, _START_MEMORY, _PEAK, _BUSY, _ENERGY, _OVERLAPPED = map(
    FIELDS.index,
    ("wall_time", "cpu_time", "start_memory", "peak_memory", "gpu_utilization", "gpu_energy", "overlapped"),
)
_GPU_MEMORY = FIELDS.index("peak_gpu_memory")
_SUMMED = {name for name in FIELDS if name.endswith(("_time", "_bytes")) or name.startswith("cpu_")}
# Roughly the bytes that one of each takes, with the Python objects around it.
_NODE_BYTES, _USAGE_BYTES, _CALL_BYTES, _PROCESS_BYTES, _LEVEL_BYTES, _ID_BYTES = 1000, 1500, 250, 300, 130, 45


class Spread(NamedTuple):
    min: float
    median: float
    p95: float
    p99: float
    max: float
    stdev: float | None
    """None for a single call."""


def spread(values: Sequence[float], scale: float = 1) -> Spread:
    """Percentiles are by nearest rank, so each is a value that really occurred."""
    ordered, count = sorted(values), len(values)
    low, median, p95, p99, high = [ordered[max(0, math.ceil(p * count) - 1)] / scale for p in _PERCENTILES]
    if count == 1:
        return Spread(low, median, p95, p99, high, None)
    variance = (count * sum(map(mul, ordered, ordered)) - sum(ordered) ** 2) / (count * (count - 1))
    return Spread(low, median, p95, p99, high, math.sqrt(max(0, variance)) / scale)


class Sketch:
    """The values themselves while they are few, and then a histogram with logarithmic buckets."""

    def __init__(self) -> None:
        self.count = 0
        self.low = self.high = 0.0
        self.first = self.sum = self.squares = 0.0
        """The sums are of distances from the first value, which keeps the digits of a small variance."""
        self.values: Any = array("d")
        """None once there is a histogram."""
        self.buckets: Any = None
        self.first_bucket = 0
        """The histogram has only the range of buckets that is in use."""

    def add(self, value: float) -> None:
        if not self.count:
            self.low = self.high = self.first = value
        elif value < self.low:
            self.low = value
        elif value > self.high:
            self.high = value
        self.count += 1
        self.sum += value - self.first
        self.squares += (value - self.first) * (value - self.first)
        if self.values is None:
            self.add_to_bucket(bucket_of(value), 1)
        else:
            self.values.append(value)
            if self.count > EXACT_UP_TO:
                self.coarsen()

    def add_to_bucket(self, bucket: int, count: int) -> None:
        if not 0 <= bucket - self.first_bucket < len(self.buckets):
            self.widen(bucket, bucket)
        self.buckets[bucket - self.first_bucket] += count

    def widen(self, lowest: int, highest: int) -> None:
        """Make the histogram reach these buckets."""
        if self.buckets is None:
            self.buckets, self.first_bucket = array("q", [0]), lowest
        below = max(0, self.first_bucket - lowest)
        above = max(0, highest + 1 - self.first_bucket - len(self.buckets))
        self.buckets = array("q", bytes(8 * below) + bytes(self.buckets) + bytes(8 * above))
        self.first_bucket -= below

    def coarsen(self) -> None:
        """Give up the exact values."""
        if self.values is not None and self.count:
            self.widen(bucket_of(self.low), bucket_of(self.high))
            for value in self.values:
                self.add_to_bucket(bucket_of(value), 1)
            self.values = None

    def counts(self) -> list[int]:
        """Of the histogram's buckets, from `first_bucket` on."""
        return memoryview(self.buckets).tolist()

    def merge(self, other: Sketch) -> None:
        if other.values is not None:
            for value in other.values:
                self.add(value)
            return
        self.coarsen()
        self.widen(other.first_bucket, other.first_bucket + len(other.buckets) - 1)
        for at in range(len(other.buckets)):
            self.add_to_bucket(other.first_bucket + at, other.buckets[at])
        if not self.count:
            self.low, self.high, self.first, self.values = other.low, other.high, other.first, None
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        shift = other.first - self.first
        self.squares += other.squares + 2 * shift * other.sum + other.count * shift * shift
        self.sum += other.sum + other.count * shift
        self.count += other.count

    def size(self) -> int:
        return 8 * (len(self.buckets) if self.values is None else self.count)

    def shrink(self, buckets_per_value: int = 1) -> None:
        """Give up the exact values, unless the histogram would take more buckets than this for each."""
        if self.count * buckets_per_value > bucket_of(self.high) - bucket_of(self.low):
            self.coarsen()

    def spread(self, scale: float, whole_numbers: bool) -> Spread | None:
        if not self.count:
            return None
        if self.values is not None:
            return spread(list(map(int, self.values)) if whole_numbers else self.values, scale)
        ranks = list(accumulate(self.counts()))
        buckets = [self.first_bucket + bisect_left(ranks, p * self.count) for p in _PERCENTILES[1:-1]]
        median, p95, p99 = [min(max(fields.middle_of(bucket), self.low), self.high) / scale for bucket in buckets]
        variance = (self.squares - self.sum * self.sum / self.count) / max(1, self.count - 1)
        stdev = math.sqrt(max(0.0, variance)) / scale
        return Spread(self.low / scale, median, p95, p99, self.high / scale, stdev)


class Levels:
    """The memory with which one process began each call of a task, evenly thinned.

    The first call is left out, since it fills caches and imports modules.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.stride = 1
        self.thinned: list[tuple[int, int]] = []
        self.latest = (0, 0)

    def add(self, start: int, memory: float) -> None:
        self.calls += 1
        self.latest = (start, int(memory))
        if self._latest_is_kept() and len(self.thinned) >= _MOST_LEVELS - 2:
            self.thin()
        if self._latest_is_kept():
            self.thinned.append(self.latest)

    def _latest_is_kept(self) -> bool:
        return self.calls > 1 and (self.calls - 2) % self.stride == 0

    def thin(self) -> None:
        self.thinned = self.thinned[::2]
        self.stride *= 2

    @property
    def points(self) -> list[tuple[int, int]]:
        """From the second call to the last: its start, and the memory or 0 if that is unknown or not its alone."""
        if self.calls > 1 and not self._latest_is_kept():
            return [*self.thinned, self.latest]
        return list(self.thinned)


def _number(record: bytes, index: int) -> float:
    """One of the numbers in a whole record, with NaN for unknown."""
    at = _NUMBERS_AT + 8 * index
    if at + 8 + _CHECKSUM_SIZE > len(record):
        return _NAN
    value = f64(record, at)
    return value if -1e30 < value < 1e30 else _NAN


def _is_known(value: float) -> bool:
    return value == value


def usage_record(used: Usage) -> bytes:
    return format.numbers(format.USAGE, 0, 0, [getattr(used, name) for name in FIELDS])


class UsageTotals:
    """What several calls of a task used."""

    def __init__(self) -> None:
        self.calls = 0
        self.calls_sharing_a_gpu = 0
        self.gpu_busy_time = 0.0
        self.gpu_watched_time = 0.0
        self.most_cores = -1.0
        self.figures: Any = array("d", bytes(24 * _FIELD_COUNT))
        """Three for each field of `Usage`: how many calls knew it, its sum and its maximum."""
        self.cpu, self.peaks = Sketch(), Sketch()
        self.levels: dict[str, Levels] = {}

    def add(self, record: bytes, process: str, start: int) -> float:
        """Add a usage record, and return its peak."""
        self.calls += 1
        for index in range(_FIELD_COUNT):
            value = _number(record, index)
            if _is_known(value):
                self._add_figure(3 * index, 1, value, value)
        wall, cpu, peak = _number(record, _WALL), _number(record, _CPU), _number(record, _PEAK)
        overlapped, busy = _number(record, _OVERLAPPED) > 0, _number(record, _BUSY)
        if _is_known(cpu):
            self.cpu.add(cpu)
            if wall >= _LONG_ENOUGH_FOR_CORES and cpu / wall > self.most_cores:
                self.most_cores = cpu / wall
        if _is_known(peak):
            self.peaks.add(peak)
        if overlapped and _number(record, _ENERGY) > 0:
            self.calls_sharing_a_gpu += 1
        if _is_known(busy) and wall > 0:
            self.gpu_busy_time += busy * wall
            self.gpu_watched_time += wall
        levels = self.levels.get(process)
        if levels is None:
            levels = self.levels[process] = Levels()
        value = _number(record, _START_MEMORY)
        levels.add(start, value if value > 0 and not overlapped else 0)
        return peak

    def _add_figure(self, at: int, calls: float, total: float, most: float) -> None:
        if not self.figures[at] or most > self.figures[at + 2]:
            self.figures[at + 2] = most
        self.figures[at] += calls
        self.figures[at + 1] += total

    def merge(self, other: UsageTotals) -> None:
        """The other's `levels` are left out: growth from call to call means nothing across different tasks."""
        self.calls += other.calls
        self.calls_sharing_a_gpu += other.calls_sharing_a_gpu
        self.gpu_busy_time += other.gpu_busy_time
        self.gpu_watched_time += other.gpu_watched_time
        self.most_cores = max(self.most_cores, other.most_cores)
        for at in range(0, 3 * _FIELD_COUNT, 3):
            if other.figures[at]:
                self._add_figure(at, other.figures[at], other.figures[at + 1], other.figures[at + 2])
        self.cpu.merge(other.cpu)
        self.peaks.merge(other.peaks)

    def usage(self) -> Usage:
        """Times, bytes and energy are summed, peaks are the maximum, and GPU utilization is the mean over time.

        A sum with an unknown part is unknown: a smaller number would pass for the truth. Energy is the exception,
        since a call that lacks both it and a GPU's memory used no GPU.
        """
        found: dict[str, float | None] = {}
        for at, name in enumerate(FIELDS):
            known, total, most = self.figures[3 * at], self.figures[3 * at + 1], self.figures[3 * at + 2]
            if name in _SUMMED:
                found[name] = total if known and known == self.calls else None
            elif name == "gpu_energy":
                # Calls that shared a device each have all of its energy, so a sum would count the same joules again.
                is_whole_sum = known >= self.figures[3 * _GPU_MEMORY] and self.calls_sharing_a_gpu < 2
                found[name] = total if known and is_whole_sum else None
            elif name == "peak_exact":
                found[name] = total >= self.calls > 0
            else:
                found[name] = most if known else None
        if self.gpu_watched_time:
            found["gpu_utilization"] = self.gpu_busy_time / self.gpu_watched_time
        return usage.from_numbers(list(found.values()))


class Node:
    """All the spans with one path of names. Durations are in seconds, and moments in nanoseconds."""

    def __init__(self, name: str, parent: Node | None) -> None:
        self.name = name
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.children: dict[str, Node] = {}
        self.count = self.errors = self.killed = self.open = self.engine_tasks = 0
        self.first_start = self.last_end = 0
        self.total_ns = self.self_ns = 0.0
        self.doubtful_ns = 0.0
        """The time in which it may have had children that were lost."""
        self.times = Sketch()
        self.used: UsageTotals | None = None
        self.longest: list[tuple[int, kept.Kept]] = []
        self.slow_above = -1
        """A call must take longer than this to get into `longest`."""
        self.failures: dict[tuple[str, str], kept.Failure] = {}
        """By the error's type and message."""
        self.stacks: dict[Any, list[float]] = {}
        """For each `places.Activity`, its `places.Figures`."""
        self.gpu_caveats: frozenset[str] = _NO_CAVEATS
        self.recent_ids: Any = None
        """In a fold, the ids of its latest calls, which may yet get children."""
        self.is_rare: bool = parent is not None and parent.is_rare
        """It is an "(other)", or lies below one, so it stands for many paths."""
        self.takes_new_names = True
        """If not, a child with a name that it lacks goes to its "(other)"."""
        self._encoded_name = b""
        self._quick_children: list[Node] = []

    # The tree

    def child(self, name: str) -> Node:
        above = self if self.depth < MAX_DEPTH or self.parent is None else self.parent
        node = above.children.get(name)
        if node is not None:
            return node
        if not above.takes_new_names:
            return above.other()
        node = above.children[name] = Node(name, above)
        return node

    def child_at(self, data: bytes, at: int, size: int) -> Node:
        """The child whose name is at this place in `data`. The first few names are found without decoding."""
        for node in self._quick_children:
            if holds(data, at, size, node._encoded_name):
                return node
        encoded = data[at : at + size]
        name = encoded.decode("utf-8", "replace")[: format.MAX_NAME]
        node = self.child(name)
        is_own_child = node.parent is self and node.name == name
        if is_own_child and size and not node._encoded_name and len(self._quick_children) < _MOST_QUICK_NAMES:
            node._encoded_name = encoded
            self._quick_children.append(node)
        return node

    def other(self) -> Node:
        """The child in which rare ones are added up."""
        node = self.children.get(OTHER)
        if node is None:
            node = self.children[OTHER] = Node(OTHER, self)
        node.is_rare = True
        return node

    def remove(self, child: Node) -> None:
        del self.children[child.name]
        if child._encoded_name:
            self._quick_children.remove(child)
            child._encoded_name = b""

    def discard(self) -> None:
        """Once it is merged into another. A parent and its children would otherwise wait for the cycle collector."""
        self.children.clear()
        self._quick_children.clear()

    def common_ancestor(self, other: Node) -> Node:
        node = self
        while node is not other and node.parent is not None and other.parent is not None:
            if node.depth > other.depth:
                node = node.parent
            else:
                other = other.parent
        return node if node.depth < other.depth else other

    @property
    def path(self) -> tuple[str, ...]:
        names, node = [], self
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        return tuple(reversed(names))

    def walk(self) -> Iterator[Node]:
        """The nodes below this one, each before its children, in the order that they first ran."""
        stack = list(reversed(self.children.values()))
        while stack:
            node = stack.pop()
            yield node
            if node.children:
                stack += reversed(node.children.values())

    # Adding to it

    def add(self, start: int, end: int, duration: int, covered: int) -> None:
        """`start` and `end` are cut to the part of the run that is being read, and `duration` is not."""
        if not self.count or start < self.first_start:
            self.first_start = start
        if end > self.last_end:
            self.last_end = end
        self.count += 1
        self.total_ns += end - start
        self.self_ns += end - start - covered
        self.times.add(float(duration))

    def add_slow(self, duration: int, call: kept.Kept) -> None:
        at = len(self.longest)
        while at and self.longest[at - 1][0] < duration:
            at -= 1
        self.longest.insert(at, (duration, call))
        del self.longest[_MOST_SLOW_CALLS:]
        if len(self.longest) == _MOST_SLOW_CALLS:
            self.slow_above = self.longest[_MOST_SLOW_CALLS - 1][0]

    def add_failure(self, error: tuple[str, str], failure: kept.Failure) -> None:
        """Past the first few messages only the error's type is kept, and past twice as many not even that."""
        if error not in self.failures and len(self.failures) >= _MOST_MESSAGES:
            error = (error[0] if len(self.failures) < 2 * _MOST_MESSAGES else "", "")
        before = self.failures.get(error)
        if before is not None:
            failure = kept.Failure(before.count + failure.count, before.own + failure.own, failure.latest)
        self.failures[error] = failure

    def add_gpu_caveats(self, task: Span) -> None:
        if len(self.gpu_caveats) < _MOST_CAVEATS:
            self.gpu_caveats |= usage.gpu_caveats(task.attributes)

    def add_stack(self, activity: Any, figures: Any) -> None:
        totals = self.stacks.get(activity)
        if totals is None:
            self.stacks[activity] = list(figures)
        else:
            self.stacks[activity] = list(map(add, totals, figures))

    def merge(self, other: Node) -> None:
        """Add the calls of another node, but not its children."""
        if other.count and (not self.count or other.first_start < self.first_start):
            self.first_start = other.first_start
        self.last_end = max(self.last_end, other.last_end)
        self.count += other.count
        self.errors += other.errors
        self.killed += other.killed
        self.open += other.open
        self.engine_tasks += other.engine_tasks
        self.total_ns += other.total_ns
        self.self_ns += other.self_ns
        self.doubtful_ns += other.doubtful_ns
        self.times.merge(other.times)
        if other.used is not None:
            if self.used is None:
                self.used = UsageTotals()
            self.used.merge(other.used)
        for duration, call in other.longest:
            if duration > self.slow_above:
                self.add_slow(duration, call)
        for error, failure in other.failures.items():
            self.add_failure(error, failure)
        for activity, figures in other.stacks.items():
            self.add_stack(activity, figures)
        if other.gpu_caveats and len(self.gpu_caveats) < _MOST_CAVEATS:
            self.gpu_caveats |= other.gpu_caveats
        if self.recent_ids is None:
            self.recent_ids = other.recent_ids
        elif other.recent_ids is not None:
            self.recent_ids.extend(other.recent_ids)

    def size(self) -> int:
        """Roughly the bytes that it takes, without its children and its stacks."""
        size = _NODE_BYTES + len(self.name) + self.times.size()
        for entry in self.longest:
            size += _CALL_BYTES + len(entry[1].records)
        for failure in self.failures.values():
            size += 2 * _CALL_BYTES + len(failure.latest.records)
        if self.recent_ids is not None:
            size += _CALL_BYTES + _ID_BYTES * len(self.recent_ids)
        if self.used is not None:
            size += _USAGE_BYTES + self.used.cpu.size() + self.used.peaks.size()
            for levels in self.used.levels.values():
                size += _PROCESS_BYTES + _LEVEL_BYTES * len(levels.thinned)
        return size

    # Reading it

    @property
    def total_time(self) -> float:
        return self.total_ns / 1e9

    @property
    def self_time(self) -> float:
        """The time during which none of a span's children ran, in any thread or process."""
        return max(0.0, self.self_ns) / 1e9

    @property
    def self_whole(self) -> bool:
        """False if lost children could make `self_time` over 1% too high."""
        return self.doubtful_ns <= 0.01 * max(0.0, self.self_ns)

    @property
    def usage(self) -> Usage | None:
        return None if self.used is None else self.used.usage()

    @property
    def most_cores(self) -> float | None:
        """Of any call that was long enough to tell."""
        return None if self.used is None or self.used.most_cores < 0 else self.used.most_cores

    @property
    def levels(self) -> dict[str, Levels]:
        """By the process's id."""
        return {} if self.used is None or self.is_rare else self.used.levels

    @property
    def slowest(self) -> list[Span]:
        return [call.span() for _, call in self.longest]

    def spread(self, of: str = "time") -> Spread | None:
        """Of `time`, `cpu_time` or `peak_memory`. Exact up to 10,000 calls, and within 0.4% beyond."""
        if of == "time":
            return self.times.spread(1e9, True)
        if self.used is None:
            return None
        return self.used.cpu.spread(1, False) if of == "cpu_time" else self.used.peaks.spread(1, True)
