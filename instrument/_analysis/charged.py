"""How much memory the processes under one limit needed.

The sampler computes what a scheduler would charge them, with the spikes that it could see between its samples. That
lacks only the peaks that a process alone knows of: one just before its end, or one whose mark a task then reset. One
rule adds those, in `Charged.peak`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from instrument._journal.model import Sample

_MIB = 1 << 20
# Peak marks and samples count our journal and the last few pages differently.
_SLACK = 8 * _MIB
# A rise counts as the reading of a mapped file if files were this many bytes of it, and this share.
_LEAST_SCAN, _SHARE_OF_A_SCAN = 16 * _MIB, 0.8
_MOST_LEVELS = 1000


class Parts(NamedTuple):
    """In bytes, at the peak."""

    anonymous: int
    shared: int
    page_tables: int
    own: int
    spike: int
    """What came and went between two samples. It is taken to be anonymous."""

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


class _SampledProcess:
    """What one process's samples tell, against which to set a peak that they missed."""

    def __init__(self, first: Sample) -> None:
        self._last = Sample("", 0)
        self._rest_at_most = first
        """The sample at which the rest of the job was charged most."""
        self._known_peak = 0
        """The most resident memory that the sampler knew of."""
        self._files_at_peak = 0
        self._was_scanning = False

    def add(self, sample: Sample) -> None:
        # A spike is measured from the higher of the two samples that it lies between.
        fall = max(0, (self._last.memory or 0) - (sample.memory or 0))
        highest = sample.highest_memory + fall if sample.highest_memory else 0
        known_peak = max(highest, sample.peak_memory or 0)
        if known_peak > self._known_peak:
            self._known_peak = known_peak
            self._note_files_at_peak(sample)
        if _rest_of_the_job(sample) > _rest_of_the_job(self._rest_at_most):
            self._rest_at_most = sample
        self._last = sample

    def _note_files_at_peak(self, sample: Sample) -> None:
        highest = sample.highest_memory or 0
        # The part of a spike that the sampler did not charge was mapped files.
        uncharged = max(0, highest - (sample.memory or 0) - (sample.charged_spike or 0))
        self._files_at_peak = _mapped_files(sample) + uncharged
        rise, rise_of_files = highest - (self._last.memory or 0), self._files_at_peak - _mapped_files(self._last)
        self._was_scanning = rise_of_files >= max(_LEAST_SCAN, _SHARE_OF_A_SCAN * rise)

    def charge_at(self, peak: int) -> Parts | None:
        """The job's charge as this process had `peak` bytes resident. None if the samples tell as much already."""
        if peak <= self._known_peak + _SLACK:
            return None
        if self._was_scanning:
            return None  # It was reading a mapped file, and what came on top is taken for more of that file.
        sample = self._rest_at_most
        total = peak - self._files_at_peak + _rest_of_the_job(sample)
        return _parts(sample, max(0, total - (sample.charged_memory or 0)))


def _time(sample: Sample) -> int:
    return sample.time


def _mapped_files(sample: Sample) -> int:
    """The sample has the job's, of which this process cannot hold more than its size."""
    return min(sample.mapped_files or 0, sample.memory or 0)


def _rest_of_the_job(sample: Sample) -> int:
    """The job's charge, less this process's part of it."""
    return (sample.charged_memory or 0) - ((sample.memory or 0) - _mapped_files(sample))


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
        self._processes: dict[str, _SampledProcess] = {}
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
        if sample.process_id not in self._processes:
            self._processes[sample.process_id] = _SampledProcess(sample)
        self._processes[sample.process_id].add(sample)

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

    def peak(self, own_peaks: Mapping[str, int]) -> Parts | None:
        """The highest charge, or None if no sample has one.

        `own_peaks` has, by its id, the most resident memory that each process or any task of it has reported. One that
        the sampler missed is added, less its mapped files, to the most that the rest of the job was charged.
        """
        if self._peak is None:
            return None
        charges = [self._peak]
        for name, own_peak in own_peaks.items():
            if name not in self._processes:
                # It came and went between two samples, and nothing tells what else was held then.
                spike = max(0, own_peak - self.mapped_files - self._peak.anonymous)
                charges.append(self._peak._replace(spike=spike))
            elif charge := self._processes[name].charge_at(own_peak):
                charges.append(charge)
        return max(charges, key=lambda parts: parts.total)
