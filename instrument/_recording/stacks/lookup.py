"""Answers questions about particular threads and moments, without reading a whole run. It follows one that is live."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from instrument._journal import format, layout
from instrument._journal.model import Process, Span, facts_of
from instrument._journal.segments import Segment
from instrument._recording.journal import Journal, journals
from instrument._recording.stacks import places
from instrument._recording.stacks.profile import Profile, Weighted, profile
from instrument._recording.stacks.reader import Part, StackProcess, StackSegment, StackThread, is_stack_journal
from instrument._remote.states import FOR_OTHERS, State
from instrument._stacks import origin

_MOST_BYTES_KEPT = 32 << 20
_MOST_READ = 8
_MOST_FRAMES_IN_A_PROFILE, _FRAMES_FOR_A_SAMPLE = 2_000_000, 40
_LIST_EVERY = 0.5
# The folder of a run with thousands of workers is slow to list. That may take this share of the time.
_LISTING = 1 / 10
# Of a journal on another host, whose process cannot be asked.
_STALE_NS = 60_000_000_000
# A segment begins with samples from a little before it was made.
SEGMENT_OVERLAP_NS = 1_500_000_000
# A killed process frees its memory before its parent sees it end, at about 1 GB/s.
_FREEING_NS_PER_BYTE = 1
# While nothing changes, the journal is written only once a second, and a task may be sent before that.
_UNWRITTEN_NS = 1_250_000_000
# Longer than the wait between SIGTERM and SIGKILL of `instrument run`.
_NEAR_THE_END_NS = 6_000_000_000


class Standing(NamedTuple):
    processes: list[StackProcess]
    threads: list[StackThread]
    """Those that are still there, or were when their process ended."""


class StackLookup:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._journals: dict[str, Journal] = {}
        self._passed: set[str] = set()
        self._list_at = 0.0
        self._segments: dict[tuple[str, int], tuple[StackSegment, int]] = {}
        """Each with its size, the one that was used longest ago first."""
        self._bytes_kept = 0
        self._starts: dict[tuple[str, int], int] = {}

    def _found(self, process: Process | None = None) -> list[Journal]:
        """The journals of stacks, or those of one process's host."""
        if (began := time.monotonic()) >= self._list_at:
            for journal in journals(self._folder, layout.SAMPLER, skip=self._passed):
                self._passed.add(journal.name)
                if is_stack_journal(journal):
                    self._journals[journal.name] = journal
            segments = layout.journals(self._folder) if self._journals else {}
            for name, journal in self._journals.items():
                journal.segments = segments.get(name, [])
            self._list_at = began + max(_LIST_EVERY, (time.monotonic() - began) / _LISTING)
        space = process and facts_of(process).pid_space
        return [journal for journal in self._journals.values() if space in (None, journal.facts.pid_space)]

    def _parts(self, journal: Journal, number: int) -> list[Part]:
        """The segments that were used last are kept, so that only their new records need be read."""
        segment, size_before = self._segments.pop((journal.name, number), (StackSegment(journal, number), 0))
        parts = segment.parts()
        self._bytes_kept += segment.size - size_before
        while self._segments and self._bytes_kept > _MOST_BYTES_KEPT:
            _, size = self._segments.pop(next(iter(self._segments)))
            self._bytes_kept -= size
        self._segments[journal.name, number] = segment, segment.size
        return parts

    def _start(self, journal: Journal, number: int) -> int:
        if (journal.name, number) not in self._starts:
            began = Segment(self._folder, journal.name, number).began() or 0
            self._starts[journal.name, number] = began - journal.clock_ahead
        return self._starts[journal.name, number]

    def _overlapping(self, journal: Journal, start: int, end: int) -> list[int]:
        numbers = journal.segments
        ends = [self._start(journal, number) for number in numbers[1:]] + [1 << 63]
        return [
            number
            for number, until in zip(numbers, ends, strict=False)
            if until > start and self._start(journal, number) - SEGMENT_OVERLAP_NS < end
        ]

    def began(self) -> int | None:
        """When the first stacks were recorded. None if there are none, or the size cap has taken the first."""
        starts = [self._start(journal, 1) for journal in self._found() if journal.segments[:1] == [1]]
        return min(starts, default=None)

    def now(self) -> Standing:
        """The threads that are being sampled."""
        found = Standing([], [])
        for journal in self._found():
            # The last segment may have only just been made.
            parts = (self._parts(journal, number) for number in reversed(journal.segments[-2:]))
            if journal.judge() != "dead" and (latest := next(filter(None, parts), None)):
                found.processes.extend(latest[-1].processes.values())
                lately = time.time_ns() - _STALE_NS if journal.liveness.state != "running" else 0
                found.threads.extend(each for each in latest[-1].standing() if not each.gone_by and each.seen > lately)
        return found

    def last(self) -> Standing:
        """Of a run that has ended: the processes that were there near its end, each with its threads at its own end.

        Ranks and a process that crashed are given however early they went, since the rest may have waited for them.
        """
        processes: dict[object, StackProcess] = {}
        threads: dict[object, dict[int, StackThread]] = defaultdict(dict)
        for journal in self._found():
            for part in (part for number in journal.segments[-2:] for part in self._parts(journal, number)):
                processes |= {(each.space, each.pid): each for each in part.processes.values()}
                for thread in part.last_seen():
                    known = threads[thread.process.space, thread.process.pid]
                    earlier = known.get(thread.ident)
                    if earlier is None or not earlier.process.crashed:
                        known[thread.ident] = thread
        ends = {key: max(each.seen for each in own.values()) for key, own in threads.items()}
        near_the_end = max(ends.values(), default=0) - _NEAR_THE_END_NS
        found = Standing(list(processes.values()), [])
        for key, own in threads.items():
            always_counts = any(each.process.rank is not None or each.process.crashed for each in own.values())
            if always_counts or ends[key] > near_the_end:
                found.threads.extend(each for each in own.values() if each.seen > ends[key] - SEGMENT_OVERLAP_NS)
        return found

    def at_the_end(self, process: Process, moment: int) -> list[StackThread]:
        """The threads of a process that was last seen alive at about `moment`. For `instrument run`, its command's."""
        candidates: dict[object, list[StackThread]] = {}
        for journal in self._found(process):
            for number in self._overlapping(journal, moment - SEGMENT_OVERLAP_NS, moment + SEGMENT_OVERLAP_NS):
                for part in self._parts(journal, number):
                    candidates |= _threads_by_process(part, process)
        likeliest = max(filter(None, candidates.values()), key=lambda own: _rank(own, process, moment), default=[])
        return likeliest if likeliest and _may_be_the_end(likeliest, process, moment) else []

    def gone(self) -> list[StackThread]:
        """The last stacks of the processes that ended lately, as far as they had one."""
        parts = (part for each in self._found() for number in each.segments[-2:] for part in self._parts(each, number))
        return [thread for part in parts for thread in part.standing() if thread.gone_by]

    def stacks_between(self, space: str, pid: int, start: int, end: int) -> Iterator[tuple[StackThread, places.Stack]]:
        """Each stack that a thread of this process had in that time. A thread's come in the order it reached them."""
        for journal in self._found():
            numbers = self._overlapping(journal, start, end) if journal.facts.pid_space == space else []
            for part in (part for number in numbers[:_MOST_READ] for part in self._parts(journal, number)):
                for number, thread in enumerate(part.threads):
                    if thread.process.pid == pid:
                        yield from ((thread, each[0].stack) for each in part.between(number, start, end))

    def profile_of(self, span: Span) -> Profile:
        """What ran on a span's thread while it was open. For the task of `instrument run`, what the whole job did."""
        samples = _bounded(self._samples(span))
        if facts_of(span.process).wrapper:
            return profile(_roughly_divided(samples))
        return profile(samples, one_thread=True)

    def _samples(self, span: Span) -> Iterator[Weighted]:
        for journal in self._found(span.process):
            numbers = self._overlapping(journal, span.start_time, span.end_time)
            # Of a very long span a few segments are enough.
            picked = numbers[:: max(1, math.ceil(len(numbers) / _MOST_READ))]
            for number in picked:
                parts = self._parts(journal, number)
                for part in parts:
                    is_the_latest = number == journal.segments[-1] and part is parts[-1]
                    unwritten = _UNWRITTEN_NS if is_the_latest else 0
                    yield from _samples_in(part, span, len(numbers) / len(picked), unwritten)

    def processes(self) -> list[StackProcess]:
        """Those that the first and the last segment of each journal tell of."""
        found: dict[object, StackProcess] = {}
        for journal in self._found():
            for number in dict.fromkeys(journal.segments[:1] + journal.segments[-1:]):
                for part in self._parts(journal, number):
                    found |= {(each.space, each.pid, each.crashed): each for each in part.processes.values()}
        return list(found.values())


def ident_of(span: Span) -> int:
    """The reader puts a count above the 48 bits of an id that was reused."""
    return span.thread & format.THREAD_MASK


def _threads_by_process(part: Part, process: Process) -> dict[object, list[StackThread]]:
    """The standing threads of that process, or of each that is below it if it is `instrument run`."""
    found: dict[object, list[StackThread]] = {}
    lists: dict[StackProcess, list[StackThread]] = {}
    for each in part.processes.values():
        if _is(each, process) or (each.wrapper == process.id and each.pid is not None):
            found[each.pid, each.crashed] = lists[each] = []
    for thread in part.standing():
        if thread.process in lists:
            lists[thread.process].append(thread)
    return found


def _samples_in(part: Part, span: Span, scale: float, unwritten: int) -> Iterator[Weighted]:
    process = span.process
    is_whole_job = bool(facts_of(process).wrapper)
    # Among coroutines that overlap, a sample may be any one's.
    overlaps = bool(span.usage and span.usage.overlapped)
    for number in range(len(part.threads)) if is_whole_job else part.numbers_of(ident_of(span)):
        thread = part.threads[number]
        is_own = thread.ident == ident_of(span) and _is(thread.process, process)
        if not (is_own or (is_whole_job and thread.process.wrapper == process.id)):
            continue
        for (stack, state, waits_on, holds_gil), wall, cpu, memory in part.between(
            number, span.start_time, span.end_time, unwritten=unwritten
        ):
            if (place := _place_in_a_span(stack, overlaps)) is not None:
                yield Weighted(place, wall * scale, cpu * scale, memory, is_own, state, waits_on, holds_gil)


# Nested spans all meet the same stacks, which are as deep as the nesting.
@functools.lru_cache(maxsize=64)
def _place_in_a_span(stack: places.Stack, overlaps: bool) -> places.Place | None:
    return None if overlaps and _in_event_loop(stack) else places.place(stack)


def _bounded(samples: Iterator[Weighted]) -> list[Weighted]:
    """Past a bound, samples lose their callers and are added up by line and state. Self times stay whole."""
    whole: list[Weighted] = []
    frames = 0
    by_line: dict[Weighted, Weighted] = {}
    for sample in samples:
        if frames < _MOST_FRAMES_IN_A_PROFILE:
            whole.append(sample)
            frames += len(sample.place.frames) + _FRAMES_FOR_A_SAMPLE
            continue
        frames_kept = sample.place.frames[0], sample.place.frame
        place = sample.place._replace(frames=frames_kept, qualified=frames_kept, depth=1)
        empty = Weighted(place, 0.0, 0.0, 0, sample.in_span, sample.state)
        total = by_line.get(empty, empty)
        by_line[empty] = total._replace(
            wall=total.wall + sample.wall, cpu=total.cpu + sample.cpu, memory=total.memory + sample.memory
        )
    return whole + list(by_line.values())


def _roughly_divided(samples: list[Weighted]) -> list[Weighted]:
    """Totals cannot tell at which moments a main thread waited for others, but can whether they worked for as long."""

    def may_wait_for_others(sample: Weighted) -> bool:
        is_a_poll = sample.state is State.SLEEP and not (sample.place.own and sample.place.depth == 0)
        return sample.place.role == places.MAIN and (sample.state in FOR_OTHERS or is_a_poll)

    waited = sum(sample.wall for sample in samples if may_wait_for_others(sample) and sample.place.own)
    worked = sum(sample.busy for sample in samples if sample.place.role != places.MAIN)
    any_own = any(sample.place.own for sample in samples)
    divided = []
    for sample in samples:
        if sample.place.role != places.MAIN or (any_own and not sample.place.own):
            divided.append(sample)
        elif may_wait_for_others(sample) and worked >= waited / 2 and worked:
            divided.append(sample._replace(followed=sample.wall))
        else:
            divided.append(sample._replace(counted=sample.wall))
    return divided


def _in_event_loop(stack: places.Stack) -> bool:
    return any(origin.library(frame[1]) in ("asyncio", "trio", "gevent") for frame in reversed(stack))


def _is(sampled: StackProcess, process: Process) -> bool:
    return sampled.journal == process.id or (not sampled.journal and sampled.pid == process.pid)


def _may_be_the_end(threads: list[StackThread], process: Process, moment: int) -> bool:
    """Not an earlier step of a shell script."""
    sampled, age = threads[0].process, moment - max(thread.seen for thread in threads)
    freeing = _FREEING_NS_PER_BYTE * sum(size for _, size in sampled.held)
    return process.pid in (sampled.pid, sampled.parent) or age < SEGMENT_OVERLAP_NS + freeing


def _rank(threads: list[StackThread], process: Process, moment: int) -> tuple[bool, bool, bool, int]:
    """Among the processes of a job: one that was there at the end, and then the command itself or the largest."""
    sampled, at_the_end = threads[0].process, max(thread.seen for thread in threads) > moment - SEGMENT_OVERLAP_NS
    own = process.pid in (sampled.pid, sampled.parent)
    return at_the_end, own, sampled.crashed, sum(size for _, size in sampled.held)
