"""Charges the changes in one process's anonymous memory to the lines that ran meanwhile.

A free cannot be traced to its allocation from outside, so it cancels a recent growth of its size, or else the latest.
A line is charged only when it holds more than it ever has: a buffer that is made a thousand times counts once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from instrument._stacks import origin
from instrument._stacks.log import Process, Thread
from instrument._stacks.origin import Frame, Stack

_RECENT_NS = 2_000_000_000
_MOST_LINES, _MOST_BLOCKS, _LISTED = 4096, 1024, 5
_NOTABLE = 1 << 20


class _Sighting(NamedTuple):
    line: _Line
    thread: Thread
    time: int
    stack: Stack


@dataclass(eq=False)
class _Line:
    seen: int = 0
    grew: int = 0
    """How often memory grew just before or after it was seen running. `seen` counts both sides too."""
    returns: int = 0
    """How often it was seen when it had not been at the sample before."""
    held: int = 0
    most: int = 0
    stack: Stack = ()


class Growth:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._level: int | None = None
        self._listed_at = 0
        self._lines: dict[Frame, _Line] = {}
        self._blocks: list[tuple[_Line, int]] = []
        self._before: list[_Sighting] = []
        self._grower: _Sighting | None = None

    def note(self, now: int, level: int | None, ran: Sequence[Thread]) -> None:
        """Call this after each sample of the process, with its memory and the threads that have run."""
        if level is None:
            return
        change, self._level = level - (self._level or level), level
        running = [self._sighting(thread, now) for thread in ran if thread.share and thread.stack]
        suspects, earlier, self._before = self._before + running, [each.line for each in self._before], running
        for each in suspects:
            each.line.seen += 1
            each.line.grew += change > 0
        for each in running:
            each.line.returns += each.line not in earlier
        if change > 0:
            waiting = (self._sighting(thread, now) for thread in ran if thread.stack)
            self._grow(change, self._likeliest(suspects, now) or list(waiting))
        elif change < 0:
            self._shrink(-change)
        if abs(level - self._listed_at) > max(_NOTABLE, level // 50):
            self._listed_at = level
            largest = sorted({line for line, _ in self._blocks}, key=lambda line: -line.held)[:_LISTED]
            self._process.hold([(line.stack, line.held) for line in largest if line.held >= _NOTABLE])

    def _sighting(self, thread: Thread, now: int) -> _Sighting:
        stack = thread.stack
        frame = stack[-1] if (own := origin.own_frame(stack)) is None else stack[own]
        if (line := self._lines.get(frame)) is None:
            if len(self._lines) >= _MOST_LINES:
                self._lines = dict(sorted(self._lines.items(), key=lambda item: item[1].most)[_MOST_LINES // 2 :])
            line = self._lines[frame] = _Line()
        return _Sighting(line, thread, now, stack)

    def _likeliest(self, suspects: list[_Sighting], now: int) -> list[_Sighting]:
        """A brief allocation in a loop mostly falls between two samples. Its line is known from when it did not."""
        if likely := [each for each in suspects if each.line.grew * 2 >= each.line.seen]:
            self._grower = next((each for each in likely if each.line.returns > 1), self._grower)
            return likely
        if self._grower is not None and now - self._grower.time < _RECENT_NS:
            return [self._grower._replace(time=now)]
        return suspects

    def _grow(self, size: int, suspects: list[_Sighting]) -> None:
        weights = [((each.line.grew + 1) / (each.line.seen + 1)) ** 2 * (each.thread.effort + 1) for each in suspects]
        total = sum(weights)
        for (line, thread, time, stack), weight in zip(suspects, weights, strict=True):
            part = int(size * weight / total)
            line.held, line.stack = line.held + part, stack
            if line.held > line.most:
                thread.grew(time, stack, line.held - line.most)
                line.most = line.held
            if self._blocks and self._blocks[-1][0] is line:
                part += self._blocks.pop()[1]
            self._blocks.append((line, part))
        if len(self._blocks) > _MOST_BLOCKS:
            largest = sorted({line for line, _ in self._blocks}, key=lambda line: -line.held)[: _MOST_BLOCKS // 2]
            self._blocks = [(line, line.held) for line in largest]

    def _shrink(self, size: int) -> None:
        blocks = self._blocks
        recent = range(len(blocks) - 1, max(-1, len(blocks) - 9), -1)
        at = next((index for index in recent if abs(blocks[index][1] - size) < size // 10), -1)
        while size and blocks:
            line, block = blocks.pop(at)
            freed, at = min(size, block), -1
            line.held, size = line.held - freed, size - freed
            if block > freed:
                blocks.append((line, block - freed))
