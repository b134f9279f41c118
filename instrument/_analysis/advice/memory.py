"""Memory that grows, or comes close to the limit."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from instrument import _units as units
from instrument._analysis.advice.wording import MIB, SHORT, Advice, on_host, short
from instrument._analysis.curves import Allocation, Curves
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict

_NEAR_LIMIT = 0.9
_NOTABLE_WAIT = 0.05
_LEAK, _FEWEST_CALLS = 32 * MIB, 5
_OF_THE_LEVEL = 0.05

Points = Sequence[tuple[float, float]]
"""Seconds and bytes."""


def _is_throttled(allocation: Allocation) -> bool:
    """Page cache takes any job that reads files to `memory.high`. That is harmless unless the job then waits."""
    throttling, limit = allocation.charged.throttling, allocation.memory_limit
    if throttling is None or limit is None:
        return False
    if (allocation.charge or 0) > limit:
        return True
    waited = throttling.wait_time is None or throttling.wait_time >= _NOTABLE_WAIT * throttling.watched_time
    return throttling.times > 0 and waited


def throttled(curves: Curves) -> Iterator[Advice]:
    allocation = next(filter(_is_throttled, curves.allocations), None)
    if allocation is None or (throttling := allocation.charged.throttling) is None:
        return
    evidence = (
        f"It peaked at {units.size(allocation.charge)}{on_host(allocation, curves)}, and its control group has a "
        f"memory.high of {units.size(allocation.memory_limit)}. Past that, page cache included, the kernel makes it "
        "wait instead of killing it."
    )
    if throttling.times:
        evidence += f" That happened {units.plural(throttling.times, 'time')}."
    if throttling.wait_time:
        waited, watched = units.duration(throttling.wait_time), units.duration(throttling.watched_time)
        evidence += f" It waited for memory for {waited} of {watched}."
    yield Advice(
        "memory_throttled",
        "The job was throttled at its memory limit (memory.high): raise it, or use less memory.",
        evidence,
        figures={"memory_limit": allocation.memory_limit, "times": throttling.times, "wait_time": throttling.wait_time},
    )


def near_limit(curves: Curves, ending: Verdict) -> Iterator[Advice]:
    if any(death.cause == "oom_killed" for death in ending.deaths):
        return
    shares = [
        (one.charge / limit, limit, one)
        for one in curves.allocations
        if one.charge and not one.charged.rough and (limit := one.memory_limit or one.processes[0].memory_total)
    ]
    share, limit, allocation = max(shares, key=lambda one: one[0], default=(0, 0, None))
    if allocation is not None and share >= _NEAR_LIMIT and not _is_throttled(allocation):
        fate = "throttled" if allocation.charged.throttling else "killed"
        whose = "the limit of" if allocation.memory_limit else "the host's"
        peak = units.peak(allocation.charge, allocation.peak_exact or allocation.parts is not None)
        yield Advice(
            "near_limit",
            f"Memory came close to the limit: a slightly larger input may get the job {fate}.",
            f"The peak{on_host(allocation, curves)} was {peak}, {share:.0%} of {whose} {units.size(limit)}.",
        )


def _rises_in_every_quarter(levels: Sequence[float]) -> bool:
    """By the lowest of each, so that neither one step nor a sawtooth passes for growth."""
    floors = [min(levels[len(levels) * part // 4 : len(levels) * (part + 1) // 4]) for part in range(4)]
    rise = levels[-1] - levels[0]
    return rise >= _LEAK and all(later - earlier >= rise / 10 for earlier, later in pairwise(floors))


def _final_rise(points: Points, shortest: float) -> Points | None:
    """The longest last part of the run in which memory rose steadily."""
    # A job gives its memory back as it ends, and its last samples may show that.
    tail = points[-max(3, len(points) // 20) :]
    while len(points) > 1 and points[-1] in tail and points[-1][1] < 0.9 * max(level for _, level in tail):
        points = points[:-1]
    for share in (0.9, 0.5, 0.25):
        last = points[-max(4, round(len(points) * share)) :]
        levels = [level for _, level in last]
        if len(last) < 4 or last[-1][0] - last[0][0] < shortest or not _rises_in_every_quarter(levels):
            continue
        # A cache that has filled up rose in the last quarter too, but is level by its end.
        rise, eighth = levels[-1] - levels[0], max(1, len(levels) // 8)
        lately = statistics.fmean(levels[-eighth:]) - statistics.fmean(levels[-2 * eighth : -eighth])
        if rise >= _OF_THE_LEVEL * levels[-1] and lately >= rise / 32:
            return last
    return None


def still_growing(curves: Curves, ending: Verdict) -> Iterator[Advice]:
    killed = ending.status == "killed"
    rises = [
        (points[-1][1] - points[0][1], points, one)
        for one in curves.allocations
        if (points := _final_rise(one.levels, SHORT / 2 if killed else SHORT))
    ]
    if not rises:
        return
    rise, points, allocation = max(rises, key=lambda one: one[0])
    seconds, level = points[-1][0] - points[0][0], points[-1][1]
    rate = rise / seconds
    scale, unit = (1, "s") if rate >= MIB else (60, "min") if rate * 60 >= MIB else (3600, "h")
    when = {"running": "", "killed": " when the job was killed", "unknown": " when it was last seen"}
    evidence = (
        f"It rose steadily{on_host(allocation, curves)} from {units.size(points[0][1])} to {units.size(level)} "
        f"over the last {units.duration(seconds)}."
    )
    if allocation.memory_limit and (room := allocation.memory_limit - level) > 0 and not killed:
        evidence += (
            f" At that rate the limit of {units.size(allocation.memory_limit)} is {units.duration(room / rate)} away."
        )
    yield Advice(
        "still_growing",
        f"Memory {'is' if ending.status == 'running' else 'was'} still growing by {units.size(rate * scale)}/{unit}"
        f"{when.get(ending.status, ' at the end')}: "
        + ("a longer run needs more." if ending.status == "finished" else "if that is a leak, no request is enough."),
        evidence,
        figures={"rate": rate},
    )


def memory_growth(summary: Summary) -> Iterator[Advice]:
    counts: dict[tuple[str, str], int] = defaultdict(int)
    starts: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for node in summary.root.walk():
        for process, calls in node.levels.items():
            counts[node.name, process] += calls.calls
            starts[node.name, process] += calls.points
    found = []
    for key, points in starts.items():
        levels = [level for _, level in sorted(points)]
        if counts[key] >= _FEWEST_CALLS and len(levels) >= 4 and all(levels) and _rises_in_every_quarter(levels):
            found.append((levels[-1] - levels[0], key[0], counts[key], levels[0], levels[-1]))
    if found:
        rise, name, count, first, last = max(found)
        yield Advice(
            "memory_growth",
            f"Memory grows from call to call of {short(name)}: look for something that is kept.",
            f"Call 2 began at {units.size(first)} and call {count:,} at {units.size(last)}, "
            f"about {units.size(rise / (count - 2))} more each time.",
        )
