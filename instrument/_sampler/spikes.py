"""Catches the brief peaks of memory that the kernel's peak mark hides.

The mark only rises, and it is the program's own measurement, so we do not reset it unasked. A task that stays below
an earlier peak of its process therefore leaves no trace in it. While such a task is open, the sampler reads the
process's resident size far more often than it takes samples. That is one short file, and nothing is recorded.
"""

from __future__ import annotations

import math
import select
import time
from collections.abc import Iterable

from instrument._control import board
from instrument._control.board import Board, Request
from instrument._kernel import marks
from instrument._kernel.own import ProcFile
from instrument._kernel.process import PAGE

# A spike of 30 ms is seen at least once on its way up. From then on it is followed closely, to its top.
_USUAL_INTERVAL, _INTERVAL_WHILE_RISING = 0.015, 0.001
_RISING_BYTES_PER_SECOND = 100 << 20
_LEAST_RISE = 256 << 10
# A program that is allocating can lose its CPU for a time slice, so a rise is not over as soon as it pauses.
_PAUSE_IN_A_RISE = 0.008
# The watch goes on for this long after its last task, or a loop of short tasks would wake the sampler for each.
_LINGER = 1.0
# A top gets a sample of its own if it is this far above the latest sample, and above the last second's other tops.
_NOTABLE_RATIO, _NOTABLE_BYTES, _TOP_IS_RECENT = 1.03, 2 << 20, 1.0
# The share of a core that all watches may use, and the CPU seconds that they can save up for following rises.
_SHARE, _SAVINGS = 0.03, 0.25


class SpikeWatch:
    """Follows the resident size of one process, and tells each of its open tasks the most that it saw."""

    def __init__(self, pid: int, shared: Board) -> None:
        self.wants_sample = False
        """The process has just reached a top that its curve should show."""
        self._pid = pid
        self._board = shared
        self._statm: ProcFile | None = None
        self._requests: list[Request] = []
        self._peaks: dict[Request, int] = {}
        self._lowest_peak = math.inf
        self._resident = self._sampled = self._highest_since_sample = self._top = 0
        self._looked_at = self._needed_at = self._top_at = 0.0
        self._rose_at: float | None = None

    def is_on(self) -> bool:
        return self._board.flag(board.SPIKE_WATCH) and not self._board.flag(board.DESCENDANTS_ONLY)

    def is_rising(self) -> bool:
        return self._rose_at is not None

    def look(self, now: float) -> None:
        self.wants_sample = False
        # The tasks are read before the memory, so that none is given a size from before it began.
        self._follow_tasks()
        resident = self._read_resident()
        self._highest_since_sample = max(self._highest_since_sample, resident)
        if resident > self._lowest_peak:
            self._raise_peaks(resident)
        self._follow_rise(resident, now)
        self._end_if_unneeded(now)

    def peak_of_every_task(self) -> int:
        """The most that was seen since the latest of the open tasks began, or 0."""
        self._follow_tasks()
        return int(self._lowest_peak) if self._peaks else 0

    def note_sample(self, resident: int) -> int:
        """Returns how far the process was seen above both this sample and the one before."""
        # The highest look serves as a peak mark that is reset at each sample.
        spike = marks.spike(marks.Level(self._sampled, 0), marks.Level(resident, self._highest_since_sample))
        self._sampled, self._highest_since_sample = resident, 0
        return spike

    def _follow_tasks(self) -> None:
        requests = self._board.requests()
        if requests is not self._requests:
            self._requests = requests
            # The board has what this sampler, or one that it replaced, has seen so far.
            self._peaks = {request: self._board.spike(request.slot, request.task) for request in requests}
            self._lowest_peak = min(self._peaks.values(), default=math.inf)

    def _read_resident(self) -> int:
        """Without our journal. It is 0 once the process has died."""
        if self._statm is None:
            self._statm = ProcFile(f"/proc/{self._pid}/statm")
        pages = self._statm.read().split()
        if len(pages) < 2:
            return 0
        return max(0, int(pages[1]) * PAGE - int(self._board.number(board.MAPPED)))

    def _raise_peaks(self, resident: int) -> None:
        for request, peak in self._peaks.items():
            if resident > peak:
                self._peaks[request] = resident
                self._board.answer_spike(request, resident)
        self._lowest_peak = resident

    def _follow_rise(self, resident: int, now: float) -> None:
        rise, elapsed = resident - self._resident, now - self._looked_at
        self._resident, self._looked_at = resident, now
        if self._peaks and rise > max(_LEAST_RISE, _RISING_BYTES_PER_SECOND * min(elapsed, _USUAL_INTERVAL)):
            self._rose_at = now
        elif self._rose_at is not None and now - self._rose_at > _PAUSE_IN_A_RISE:
            self._rose_at = None
            self._note_top(now)

    def _note_top(self, now: float) -> None:
        shown = max(self._sampled, self._top if now - self._top_at < _TOP_IS_RECENT else 0)
        if self._resident > shown * _NOTABLE_RATIO + _NOTABLE_BYTES:
            self._top, self._top_at = self._resident, now
            self.wants_sample = True

    def _end_if_unneeded(self, now: float) -> None:
        if self._board.hidden_peaks() or not self._needed_at:
            self._needed_at = now
        elif now - self._needed_at > _LINGER:
            self._board.set_flag(board.SPIKE_WATCH, False)
            self._needed_at, self._rose_at = 0.0, None
            # A task that opened just now found the flag still set, and so will not wake us.
            if self._board.hidden_peaks():
                self._board.set_flag(board.SPIKE_WATCH)


class Waiter:
    """Sleeps between the sampler's ticks, and wakes for the watches that are on."""

    def __init__(self) -> None:
        self._credit = _SAVINGS
        self._settled_at = time.monotonic()

    def wait(self, descriptors: list[int], seconds: float, watches: Iterable[SpikeWatch]) -> list[int]:
        """Returns the descriptors that can be read. It also returns early when a watch wants a sample."""
        watches = [watch for watch in watches if watch.is_on()]
        if not watches:
            return _readable(descriptors, seconds)
        deadline, cpu = time.monotonic() + seconds, time.thread_time()
        while True:
            now = time.monotonic()
            for watch in watches:
                watch.look(now)
            if any(watch.wants_sample for watch in watches):
                return []
            cpu_before, cpu = cpu, time.thread_time()
            nap = self._next_nap(now, cpu - cpu_before, any(watch.is_rising() for watch in watches))
            readable = _readable(descriptors, max(0.0, min(nap, deadline - now)))
            if readable or nap >= deadline - now:
                return readable

    def _next_nap(self, now: float, cost: float, rising: bool) -> float:
        """`cost` is the CPU of the latest round of looks, with the waking for it."""
        self._credit = min(_SAVINGS, self._credit + (now - self._settled_at) * _SHARE) - cost
        self._settled_at = now
        if self._credit <= 0:
            return max(_USUAL_INTERVAL, cost / _SHARE)
        return _INTERVAL_WHILE_RISING if rising else _USUAL_INTERVAL


def _readable(descriptors: list[int], seconds: float) -> list[int]:
    return select.select(descriptors, [], [], seconds)[0]
