"""The totals of one path of span names. Their size does not depend on the number of calls.

This file runs as plain Python, and Cython compiles it with the types in `totals.pxd`.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
from operator import mul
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
_PERCENTILES = (0, 0.5, 0.95, 0.99, 1)
_SLOWEST, _MESSAGES, _LEVELS, _QUICK_NAMES = 5, 20, 128, 8
# CPU time comes in ticks of 10 ms, so a shorter call could make one busy core look like more.
_LONG_ENOUGH_FOR_CORES = 0.5
_MOST_CAVEATS = 10
_NO_CAVEATS: frozenset[str] = frozenset()
_NAN = math.nan
_FIELD_COUNT = len(FIELDS)
_WALL, _CPU, _START_MEMORY, _PEAK, _BUSY, _ENERGY, _OVERLAPPED = map(
    FIELDS.index,
    ("wall_time", "cpu_time", "start_memory", "peak_memory", "gpu_utilization", "gpu_energy", "overlapped"),
)
_SUMMED = {name for name in FIELDS if name.endswith(("_time", "_bytes")) or name.startswith("cpu_")}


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
    variance = (count * sum(map(mul, ordered, ordered)) - sum(ordered) ** 2) / (count * max(1, count - 1))
    low, median, p95, p99, high = [ordered[max(0, math.ceil(p * count) - 1)] / scale for p in _PERCENTILES]
    return Spread(low, median, p95, p99, high, math.sqrt(max(0, variance)) / scale if count > 1 else None)


class Sketch:
    """The values themselves while they are few, and then a histogram with logarithmic buckets."""

    def __init__(self) -> None:
        self.count = 0
        # The sums are of distances from the first value, which keeps the variance's digits.
        self.low = self.high = self.first = self.sum = self.squares = 0.0
        self.values: Any = array("d")
        self.buckets: Any = None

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
            self.buckets[bucket_of(value)] += 1
        else:
            self.values.append(value)
            if self.count > EXACT_UP_TO:
                self.coarsen()

    def coarsen(self) -> None:
        self.buckets = array("q", bytes(8 * fields.BUCKETS))
        for value in self.values:
            self.buckets[bucket_of(value)] += 1
        self.values = None

    def histogram(self) -> list[tuple[int, int]]:
        counts = memoryview(self.buckets).tolist()
        return list(compress(enumerate(counts), counts))

    def spread(self, scale: float, whole_numbers: bool) -> Spread | None:
        if not self.count:
            return None
        if self.values is not None:
            return spread(list(map(int, self.values)) if whole_numbers else self.values, scale)
        buckets, counts = zip(*self.histogram(), strict=True)
        ranks = list(accumulate(counts))
        middles = [fields.middle_of(buckets[bisect_left(ranks, p * self.count)]) for p in _PERCENTILES[1:-1]]
        median, p95, p99 = [min(max(value, self.low), self.high) / scale for value in middles]
        variance = (self.squares - self.sum * self.sum / self.count) / max(1, self.count - 1)
        return Spread(self.low / scale, median, p95, p99, self.high / scale, math.sqrt(max(0.0, variance)) / scale)


class Levels:
    """The memory with which one process began each call of a task, evenly thinned."""

    def __init__(self) -> None:
        self.calls, self.stride = 0, 1
        self.thinned: list[tuple[int, int]] = []
        self.latest = (0, 0)

    def add(self, start: int, memory: float) -> None:
        self.calls += 1
        self.latest = (start, int(memory))
        # The first call fills caches and imports modules.
        if self.calls > 1 and (self.calls - 2) % self.stride == 0:
            if len(self.thinned) >= _LEVELS - 2:
                self.thin()
            if (self.calls - 2) % self.stride == 0:
                self.thinned.append(self.latest)

    def thin(self) -> None:
        self.thinned, self.stride = self.thinned[::2], 2 * self.stride

    @property
    def points(self) -> list[tuple[int, int]]:
        """From the second call to the last: its start, and the memory or 0 if that is unknown or not its alone."""
        return self.thinned + [self.latest] * (self.calls > 1 and (self.calls - 2) % self.stride != 0)


def _number(numbers: bytes, index: int) -> float:
    """Of a whole record, with NaN for unknown."""
    if 22 + 8 * index + 8 + 4 > len(numbers):
        return _NAN
    value = f64(numbers, 22 + 8 * index)
    return value if -1e30 < value < 1e30 else _NAN


def usage_record(used: Usage) -> bytes:
    return format.numbers(format.USAGE, 0, 0, [getattr(used, name) for name in FIELDS])


class UsageTotals:
    """What several calls of a task used."""

    def __init__(self) -> None:
        self.calls = self.sharing = 0
        self.busy = self.watched = 0.0
        self.most_cores = -1.0
        # For each field of `Usage`: how many calls knew it, its sum and its maximum.
        self.figures: Any = array("d", bytes(24 * _FIELD_COUNT))
        self.cpu, self.peaks = Sketch(), Sketch()
        self.levels: dict[str, Levels] = {}

    def add(self, record: bytes, process: str, start: int) -> float:
        """Add a usage record, and return its peak."""
        self.calls += 1
        for index in range(_FIELD_COUNT):
            value = _number(record, index)
            if value == value:
                if not self.figures[3 * index] or value > self.figures[3 * index + 2]:
                    self.figures[3 * index + 2] = value
                self.figures[3 * index] += 1
                self.figures[3 * index + 1] += value
        wall, cpu, peak = _number(record, _WALL), _number(record, _CPU), _number(record, _PEAK)
        overlapped, busy = _number(record, _OVERLAPPED) > 0, _number(record, _BUSY)
        if cpu == cpu:
            self.cpu.add(cpu)
            if wall >= _LONG_ENOUGH_FOR_CORES and cpu / wall > self.most_cores:
                self.most_cores = cpu / wall
        if peak == peak:
            self.peaks.add(peak)
        if overlapped and _number(record, _ENERGY) > 0:
            self.sharing += 1
        if busy == busy and wall > 0:
            self.busy += busy * wall
            self.watched += wall
        levels = self.levels.get(process)
        if levels is None:
            levels = self.levels[process] = Levels()
        value = _number(record, _START_MEMORY)
        levels.add(start, value if value > 0 and not overlapped else 0)
        return peak

    def usage(self) -> Usage:
        """Times, bytes and energy are summed, peaks are the maximum, and GPU utilization is the mean over time.

        A sum with an unknown part is unknown: a smaller number would pass for the truth. Energy is the exception,
        since a call without it used no GPU.
        """
        found: dict[str, float | None] = {}
        for at, name in enumerate(FIELDS):
            known, total, most = self.figures[3 * at], self.figures[3 * at + 1], self.figures[3 * at + 2]
            if name in _SUMMED:
                found[name] = total if known and known == self.calls else None
            elif name == "gpu_energy":
                # Calls that shared a device each have all of its energy, so a sum would count the same joules again.
                found[name] = total if known and self.sharing < 2 else None
            elif name == "peak_exact":
                found[name] = total >= self.calls > 0
            else:
                found[name] = most if known else None
        if self.watched:
            found["gpu_utilization"] = self.busy / self.watched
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
        self.doubt_ns = 0.0
        """The time in which it may have had children that were lost."""
        self.times = Sketch()
        self.used: UsageTotals | None = None
        self.longest: list[tuple[int, kept.Kept]] = []
        self.bar = -1
        """A call must take longer than this to get into `longest`."""
        self.failures: dict[tuple[str, str], kept.Failure] = {}
        """By the error's type and message."""
        self.stacks: dict[Any, list[float]] = {}
        """The seconds, CPU seconds and bytes of growth that were sampled in each stack."""
        self.gpu_caveats: frozenset[str] = _NO_CAVEATS
        self.recent: Any = None
        """In a fold, the ids of its latest calls, which may yet get children."""
        self._encoded = b""
        self._quick: list[Node] = []

    def holder(self) -> Node:
        """The node that gets this one's children."""
        return self if self.depth < MAX_DEPTH or self.parent is None else self.parent

    def child(self, name: str) -> Node:
        above = self.holder()
        node = above.children.get(name)
        if node is None:
            node = above.children[name] = Node(name, above)
        return node

    def child_at(self, data: bytes, at: int, size: int) -> Node:
        """The child whose name is at this place in `data`. The usual names are found without decoding."""
        for node in self._quick:
            if holds(data, at, size, node._encoded):
                return node
        encoded = data[at : at + size]
        node = self.child(encoded.decode("utf-8", "replace")[: format.MAX_NAME])
        if len(self._quick) < _QUICK_NAMES and size and not node._encoded:
            node._encoded = encoded
            self._quick.append(node)
        return node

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
        del self.longest[_SLOWEST:]
        self.bar = self.longest[_SLOWEST - 1][0] if len(self.longest) == _SLOWEST else -1

    def add_failure(self, kind: tuple[str, str], call: kept.Kept, own: bool) -> None:
        if kind not in self.failures and len(self.failures) >= _MESSAGES:
            kind = (kind[0] if len(self.failures) < 2 * _MESSAGES else "", "")
        before = self.failures.get(kind) or kept.Failure(0, 0, call)
        self.failures[kind] = kept.Failure(before.count + 1, before.own + own, call)

    def add_gpu_caveats(self, task: Span) -> None:
        if len(self.gpu_caveats) < _MOST_CAVEATS:
            self.gpu_caveats |= usage.gpu_caveats(task.attributes)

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
        return self.doubt_ns <= 0.01 * max(0.0, self.self_ns)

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
        return {} if self.used is None else self.used.levels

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
            yield (node := stack.pop())
            stack += reversed(node.children.values())
