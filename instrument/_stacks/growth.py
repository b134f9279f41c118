"""Charges the changes in one process's memory to the lines that ran meanwhile.

A free cannot be traced to its allocation from outside, so it cancels a recent growth of its size, or else the latest.
A line is charged only when it holds more than it ever has: a buffer that is made a thousand times counts once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from instrument._remote.states import State
from instrument._stacks import origin
from instrument._stacks.log import Process, Thread
from instrument._stacks.origin import Frame, Stack

_RECENT_NS = 2_000_000_000
# The lines that are followed, in all processes together and in one.
_MOST_LINES_OF_ALL, _MOST_LINES = 32_768, 4096
_MOST_BLOCKS, _LISTED = 1024, 5
_NOTABLE = 1 << 20
# Of the samples around which memory did not grow, one in so many is counted for all.
_COUNT_EVERY = 4
# Growth that a thread made between two waits is held back this long, in case its line is seen at it next time.
_HELD_BACK_NS = 1_000_000_000
# No thread touches new memory faster.
_BYTES_PER_NS = 20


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
    bursts: int = 0
    """How many of those growths came after its thread had been elsewhere. A line that runs once has one."""
    held: int = 0
    most: int = 0
    copied: int = 0
    """How much of its growth was pages that a fork copied from its parent."""
    stack: Stack = ()


def _is_at_work(thread: Thread) -> bool:
    """It is on a CPU, or native threads are for it."""
    return bool(thread.share) or (thread.cause is not None and thread.cause.state is State.NATIVE)


class Growth:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._level: int | None = None
        self._level_when_listed = 0
        self._lines: dict[Frame, _Line] = {}
        self._blocks: list[tuple[_Line, int]] = []
        """The growths that have not been freed, oldest first."""
        self._running: list[tuple[Thread, int, Stack]] = []
        """Who was at work at the latest sample, when, and where."""
        self._still_at: dict[Thread, _Line] = {}
        """The threads that have not left the line at which memory last grew."""
        self._quiet_samples = 0
        self._grower: _Sighting | None = None
        """The line that was last seen growing again and again."""
        self._held_back: list[tuple[int, list[_Sighting]]] = []
        """Growth at which no thread was seen running, each with the threads that had run."""
        self._last_charged: _Line | None = None
        self._returns = 0
        """How often the charge has come back to a line after going to another."""
        self._copied: int | None = None
        self._copied_by_gc = self._copied_when_listed = 0
        self._copies_to_charge = 0
        self._copiers: list[_Line] = []

    def note_copies(self, copied: int, inherited: int, ran: Sequence[Thread]) -> None:
        """For a fork, call this before `note`. So much of its level is pages that it has copied from its parent."""
        # What it copied before its first sample belongs to no line.
        rise = 0 if self._copied is None else copied - self._copied
        self._copied = copied
        self._copies_to_charge += rise
        if any(thread.cause and thread.cause.state is State.GC for thread in ran):
            self._copied_by_gc += rise
        if copied - self._copied_when_listed > max(_NOTABLE, copied // 50):
            self._copied_when_listed = copied
            self._process.learn(inherited=inherited, copied=copied, copied_by_gc=self._copied_by_gc)

    def note(self, now: int, level: int | None, ran: Sequence[Thread]) -> None:
        """Call this after each sample, with the process's memory or None if that is as it was, and who has run."""
        running_before = self._running
        self._running = [(thread, now, thread.stack) for thread in ran if thread.stack and _is_at_work(thread)]
        change = level - self._level if level and self._level else 0
        if change > 0:
            suspects = [self._sighting(*each) for each in running_before + self._running]
            self._count_growth(suspects)
            self._place(change, self._likeliest(suspects, now), now, ran)
        else:
            self._count_quiet_sample()
        for thread in ran:
            if thread in self._still_at and not self._is_at(thread, now, self._still_at[thread]):
                del self._still_at[thread]
        if self._held_back:
            _, oldest = self._held_back[0]
            if change < 0 or now - oldest[0].time > _HELD_BACK_NS:
                self._charge_what_was_held_back(now)
        if level is None:
            return
        self._level = level
        self._shrink(max(0, -change))
        if abs(level - self._level_when_listed) > max(_NOTABLE, level // 50):
            self._level_when_listed = level
            self._list_holders()

    def _count_growth(self, suspects: list[_Sighting]) -> None:
        was_at, self._still_at = self._still_at, {}
        for line, thread, _, _ in suspects:
            line.seen += 1
            line.grew += 1
            if self._still_at.get(thread, was_at.get(thread)) is not line:
                line.bursts += 1
            self._still_at[thread] = line

    def _count_quiet_sample(self) -> None:
        self._quiet_samples += 1
        if self._quiet_samples == _COUNT_EVERY:
            self._quiet_samples = 0
            for thread, time, stack in self._running:
                # One that only queued for a CPU has shown nothing about its line.
                if thread.effort:
                    self._sighting(thread, time, stack).line.seen += 2 * _COUNT_EVERY

    def _charge_what_was_held_back(self, now: int) -> None:
        for size, waiting in self._held_back:
            self._grow(size, [each._replace(time=now) for each in waiting])
        self._held_back = []
        self._list_holders()

    def _holders(self, count: int) -> list[_Line]:
        return sorted({line for line, _ in self._blocks}, key=lambda line: -line.held)[:count]

    def _list_holders(self) -> None:
        listed = [(line.stack, line.held) for line in self._holders(_LISTED) if line.held >= _NOTABLE]
        if listed != self._process.held:
            self._process.hold(listed)

    def _charge_copies(self, line: _Line, growth: int) -> None:
        copied = min(growth, self._copies_to_charge)
        self._copies_to_charge -= copied
        line.copied += copied
        if line not in self._copiers:
            self._copiers = sorted([*self._copiers, line], key=lambda each: -each.copied)[:_LISTED]
        self._process.copied_at = [(each.stack, each.copied) for each in self._copiers]

    def _place(self, size: int, suspects: list[_Sighting], now: int, ran: Sequence[Thread]) -> None:
        if suspects:
            if self._held_back:
                size += sum(each for each, _ in self._held_back)
                if all(each.line is not suspects[-1].line for each in self._held_back[-1][1]):
                    self._grower = suspects[-1]
                self._held_back = []
            self._grow(size, suspects)
            return
        waiting = [self._sighting(thread, now, thread.stack) for thread in ran if thread.stack]
        # Otherwise it was a library's native threads, for the line that waits for them.
        if any(each.thread.effort * _BYTES_PER_NS > size for each in waiting):
            self._held_back.append((size, waiting))
            if len(self._held_back) > 2:
                self._process.learn(looping=True)
        else:
            self._grow(size, waiting)

    def _sighting(self, thread: Thread, now: int, stack: Stack) -> _Sighting:
        own = origin.own_frame(stack)
        frame = stack[-1 if own is None else own]
        if frame not in self._lines:
            self._make_room()
            self._lines[frame] = _Line()
        return _Sighting(self._lines[frame], thread, now, stack)

    def _make_room(self) -> None:
        """Keep the half of the lines that have held most."""
        processes = max(1, len(self._process.log.processes))
        room = min(_MOST_LINES, max(_LISTED, _MOST_LINES_OF_ALL // processes))
        if len(self._lines) >= room:
            self._lines = dict(sorted(self._lines.items(), key=lambda item: item[1].most)[-(room // 2) :])

    def _is_at(self, thread: Thread, now: int, line: _Line) -> bool:
        return bool(thread.stack) and self._sighting(thread, now, thread.stack).line is line

    def _likeliest(self, suspects: list[_Sighting], now: int) -> list[_Sighting]:
        """A brief allocation in a loop mostly falls between two samples. Its line is known from when it did not."""
        if likely := [each for each in suspects if each.line.grew * 2 >= each.line.seen]:
            self._grower = next((each for each in likely if each.line.bursts > 2), self._grower)
            return likely
        if self._grower is not None and now - self._grower.time < _RECENT_NS:
            return [self._grower._replace(time=now)]
        return suspects

    def _grow(self, size: int, suspects: list[_Sighting]) -> None:
        weights = [((each.line.grew + 1) / (each.line.seen + 1)) ** 2 * (each.thread.effort + 1) for each in suspects]
        total = sum(weights)
        for (line, thread, time, stack), weight in zip(suspects, weights, strict=True):
            part = int(size * weight / total)
            if line is not self._last_charged and line.most > _NOTABLE:
                self._returns += 1
            self._last_charged = line
            if self._returns > 2:
                self._process.learn(looping=True)
            line.held, line.stack = line.held + part, stack
            if self._copies_to_charge:
                self._charge_copies(line, part)
            if line.held > line.most:
                thread.grew(time, stack, line.held - line.most)
                line.most = line.held
            if self._blocks and self._blocks[-1][0] is line:
                part += self._blocks.pop()[1]
            self._blocks.append((line, part))
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks = [(line, line.held) for line in self._holders(_MOST_BLOCKS // 2)]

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
