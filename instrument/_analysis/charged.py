"""The most that a scheduler would have charged the processes under one memory limit, from their samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from instrument._journal.model import Sample

_MIB = 1 << 20
# Peak marks and samples count our journal and the last few pages differently.
_SLACK = 8 * _MIB
_SCANNING = 16 * _MIB
_MOST_LEVELS = 1000


class Parts(NamedTuple):
    """In bytes, at the peak."""

    anonymous: int
    shared: int
    page_tables: int
    own: int
    spike: int
    """What only a peak mark saw. It is taken to be anonymous."""

    @property
    def total(self) -> int:
        return sum(self)


def _parts(sample: Sample, spike: int) -> Parts:
    shared, tables, own = sample.shared_memory or 0, sample.page_tables or 0, sample.own_memory or 0
    return Parts(max(0, (sample.charged_memory or 0) - shared - tables - own), shared, tables, own, spike)


class Throttling(NamedTuple):
    """What `memory.high` did to the job's cgroup between its first sample and its last."""

    times: int
    wait_time: float | None
    """None where the kernel does not tell."""
    watched_time: float


@dataclass
class _Seen:
    """What one process's samples tell of a peak that they missed."""

    last: Sample
    crowded: Sample
    """When the rest of the job held most."""
    highest: int = 0
    """The most resident memory that the sampler knew of."""
    files: int = 0
    """The mapped files in that."""
    scanning: bool = False
    """It got there by reading a mapped file, so what came on top is most likely more of that file."""


def _time(sample: Sample) -> int:
    return sample.time


def _files(sample: Sample) -> int:
    return min(sample.mapped_files or 0, sample.memory or 0)


def _beside(sample: Sample) -> int:
    """The job's charge, less this process's part of it."""
    return (sample.charged_memory or 0) - (sample.memory or 0) + _files(sample)


class Charged:
    def __init__(self) -> None:
        self.mapped_files = self.unattributed = 0
        """The most at any time. Neither is part of the charge."""
        self.rough = False
        self.sampled = False
        self.largest_alone: bool | None = None
        """Samples with subprocesses never had more than one process's memory, as where the kernel gives no shares."""
        self._levels: dict[int, tuple[int, int]] = {}
        self._width = 10_000_000
        self._peak: Parts | None = None
        self._seen: dict[str, _Seen] = {}
        self._under_high: tuple[Sample, Sample] | None = None
        """The first and the last sample, where `memory.high` is the limit."""

    def add(self, sample: Sample) -> None:
        self.sampled = True
        if sample.children and sample.memory and sample.resident_memory and self.largest_alone is not False:
            self.largest_alone = sample.memory <= sample.resident_memory
        if sample.memory_throttles is not None:
            first, last = self._under_high or (sample, sample)
            self._under_high = min(first, sample, key=_time), max(last, sample, key=_time)
        if sample.charged_memory is None:
            return
        self._add_level(sample.time, sample.charged_memory)
        spike = sample.charged_spike or 0
        if self._peak is None or sample.charged_memory + spike > self._peak.total:
            self._peak, self.rough = _parts(sample, spike), sample.charge_is_rough
        self.mapped_files = max(self.mapped_files, sample.mapped_files or 0)
        self.unattributed = max(self.unattributed, sample.unattributed_memory or 0)
        seen = self._seen.get(sample.process_id) or self._seen.setdefault(sample.process_id, _Seen(sample, sample))
        if (highest := max(sample.highest_memory or 0, sample.peak_memory or 0)) > seen.highest:
            before = seen.last if seen.highest else Sample("", 0)
            reached = sample.highest_memory or 0
            # What the marks saw, and the sampler did not take for a spike, was mapped files.
            seen.highest, seen.files = highest, _files(sample) + max(0, reached - (sample.memory or 0) - spike)
            seen.scanning = seen.files - _files(before) >= max(_SCANNING, 0.8 * (reached - (before.memory or 0)))
        if _beside(sample) > _beside(seen.crowded):
            seen.crowded = sample
        seen.last = sample

    def _add_level(self, time: int, level: int) -> None:
        known = self._levels.get(time // self._width)
        if known is None or level >= known[1]:
            self._levels[time // self._width] = time, level
        while len(self._levels) > _MOST_LEVELS:
            self._width *= 2
            rising = sorted(self._levels.values(), key=lambda point: point[1])
            self._levels = {point[0] // self._width: point for point in rising}

    @property
    def levels(self) -> list[tuple[float, float]]:
        """Seconds and bytes of real samples, in order. In a long run, the highest of each stretch."""
        return [(time / 1e9, level) for time, level in sorted(self._levels.values())]

    @property
    def throttling(self) -> Throttling | None:
        """None unless `memory.high` is the limit."""
        if self._under_high is None:
            return None
        first, last = self._under_high
        waited = None if first.memory_wait is None or last.memory_wait is None else last.memory_wait - first.memory_wait
        times = (last.memory_throttles or 0) - (first.memory_throttles or 0)
        return Throttling(times, waited, (last.time - first.time) / 1e9)

    def peak(self, marks: Mapping[str, int]) -> Parts | None:
        """`marks` has the most resident memory that each process's tasks saw. None if no sample has a charge.

        The sampler misses a mark that a task resets, or that is made just before the end.
        """
        if self._peak is None:
            return None
        peaks = [self._peak]
        for name, mark in marks.items():
            if (seen := self._seen.get(name)) is None:
                # It came and went between two samples, and nothing tells what else was held then.
                peaks.append(self._peak._replace(spike=max(0, mark - self.mapped_files - self._peak.anonymous)))
            elif mark > seen.highest + _SLACK and not seen.scanning:
                total = mark - seen.files + _beside(seen.crowded)
                peaks.append(_parts(seen.crowded, max(0, total - (seen.crowded.charged_memory or 0))))
        return max(peaks, key=lambda parts: parts.total)
