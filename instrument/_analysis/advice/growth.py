"""Memory that grows as the job goes on, so that a longer run needs more than any request made from this one."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.advice.wording import MIB, SHORT, Advice, on_host, short
from instrument._analysis.curves import Allocation, Curve, Curves
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict

_LEAK, _FEWEST_CALLS = 32 * MIB, 5
_OF_THE_LEVEL = 0.05
# A rise that ended before the run did must have lasted this many twentieths of it, or it is taken for loading. And it
# must show in each of more parts than one that goes on, so that a few large steps do not pass for it.
_TWENTIETHS, _LEAST_TWENTIETHS, _PARTS_OF_A_PAST_RISE = 20, 5, 8
_LEAST_PAST_RISE = 64 * MIB
# As a job starts, its interpreters and our own processes take memory too, which is charged to no import.
_IMPORTS_AND_MORE = 1.25

Points = Sequence[tuple[float, float]]
"""Seconds and bytes."""


def advise(summary: Summary, curves: Curves, ending: Verdict) -> Iterator[Advice]:
    """A task whose calls grow says more than the job's curve does, unless the job has not finished."""
    by_call = list(_from_call_to_call(summary, curves))
    if ending.status == "finished" and by_call:
        yield from by_call
    else:
        yield from [*_still_growing(summary, curves, ending), *by_call] or _grew_for_a_while(summary, curves)


def _rises_in_every_part(levels: Sequence[float], parts: int = 4) -> bool:
    """By the lowest of each, so that neither one step nor a sawtooth passes for growth."""
    floors = [min(levels[len(levels) * part // parts : len(levels) * (part + 1) // parts]) for part in range(parts)]
    rise = levels[-1] - levels[0]
    return rise >= _LEAK and all(later - earlier >= 0.4 * rise / parts for earlier, later in pairwise(floors))


def _is_filling(allocation: Allocation, points: Points, curves: Curves) -> bool:
    """Whether the rise went into memory that was allocated before it, as when an array is made and then filled.

    A page becomes resident only as it is first written. So such a job takes memory without asking for any, and stops
    at the size that it did ask for. A leak keeps asking.
    """
    first, last = ((time - curves.start) / curves.step for time in (points[0][0], points[-1][0]))

    def during(curve: Curve) -> list[float]:
        return [level for index, level in sorted(curve.items()) if first <= index <= last]

    reserved, resident = during(allocation.reserved), during(allocation.memory)
    rise = points[-1][1] - points[0][1]
    # Files in a tmpfs are charged, but no process has them in its memory.
    if len(reserved) < 4 or max(resident, default=0) - min(resident, default=0) < rise / 2:
        return False
    # The allocation itself may fall into the first quarter, and another, for whatever comes next, into the last.
    quarters = [reserved[len(reserved) * part // 4 - 1] for part in range(1, 5)]
    return sum(later - earlier >= rise / 20 for earlier, later in pairwise(quarters)) < 2


def _final_rise(points: Points, shortest: float) -> Points | None:
    """The longest last part of the run in which memory rose steadily."""
    # A job gives its memory back as it ends, and its last samples may show that.
    tail = points[-max(3, len(points) // 20) :]
    while len(points) > 1 and points[-1] in tail and points[-1][1] < 0.9 * max(level for _, level in tail):
        points = points[:-1]
    for share in (0.9, 0.5, 0.25):
        last = points[-max(4, round(len(points) * share)) :]
        levels = [level for _, level in last]
        if len(last) < 4 or last[-1][0] - last[0][0] < shortest or not _rises_in_every_part(levels):
            continue
        # A cache that has filled up rose in the last quarter too, but is level by its end.
        rise, eighth = levels[-1] - levels[0], max(1, len(levels) // 8)
        lately = statistics.fmean(levels[-eighth:]) - statistics.fmean(levels[-2 * eighth : -eighth])
        if rise >= _OF_THE_LEVEL * levels[-1] and lately >= rise / 32:
            return last
    return None


def _past_rise(points: Points) -> Points | None:
    """The longest stretch of the run in which memory rose steadily."""
    for length in range(_TWENTIETHS, _LEAST_TWENTIETHS - 1, -1):
        for start in range(_TWENTIETHS - length + 1):
            stretch = points[len(points) * start // _TWENTIETHS : len(points) * (start + length) // _TWENTIETHS]
            levels = [level for _, level in stretch]
            if len(levels) < _PARTS_OF_A_PAST_RISE or stretch[-1][0] - stretch[0][0] < SHORT:
                continue
            is_large = levels[-1] - levels[0] >= max(_LEAST_PAST_RISE, _OF_THE_LEVEL * levels[-1])
            if is_large and _rises_in_every_part(levels, _PARTS_OF_A_PAST_RISE):
                return _without_flat_ends(stretch)
    return None


def _without_flat_ends(points: Points) -> Points:
    low, high = points[0][1], points[-1][1]
    slack = (high - low) / 100
    last = next(index for index, (_, level) in enumerate(points) if level >= high - slack)
    first = max(index for index, (_, level) in enumerate(points[:last]) if level <= low + slack)
    return points[first : last + 1]


def _is_importing(summary: Summary, allocation: Allocation, points: Points) -> bool:
    """Whether the rise is that of importing large libraries, which takes seconds and is steady."""
    samples = functions.of(summary).samples
    at_start_up = sum(sample.memory for sample in samples if sample.place.is_start_up)
    later = sum(sample.memory for sample in samples if not sample.place.is_start_up)
    rise = points[-1][1] - points[0][1]
    # Whatever grew later, this rise got no further than the imports alone take a job.
    ends_with_the_imports = points[-1][1] - allocation.levels[0][1] <= _IMPORTS_AND_MORE * at_start_up
    return at_start_up >= rise / 2 and (later < 0.75 * rise or ends_with_the_imports)


def _largest(summary: Summary, rises: Sequence[tuple[Allocation, Points | None]]) -> tuple[Allocation, Points] | None:
    leaks = [(each, points) for each, points in rises if points and not _is_importing(summary, each, points)]
    return max(leaks, key=lambda leak: leak[1][-1][1] - leak[1][0][1], default=None)


def _rate(points: Points) -> float:
    return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])


def _rate_in_words(rate: float) -> str:
    scale, unit = (1, "s") if rate >= MIB else (60, "min") if rate * 60 >= MIB else (3600, "h")
    return f"{units.size(rate * scale)}/{unit}"


def _rose(allocation: Allocation, curves: Curves, points: Points) -> str:
    memory = "Charged memory" if allocation.charged.levels else "Resident memory"
    first, last = units.size(points[0][1]), units.size(points[-1][1])
    return f"{memory} rose steadily{on_host(allocation, curves)} from {first} to {last}"


def _still_growing(summary: Summary, curves: Curves, ending: Verdict) -> Iterator[Advice]:
    killed = ending.status == "killed"
    shortest = SHORT / 2 if killed else SHORT
    found = _largest(summary, [(each, _final_rise(each.levels, shortest)) for each in curves.allocations])
    # A job that was killed as its memory rose needs more, whether it was filling or leaking.
    if found is None or (not killed and _is_filling(*found, curves)):
        return
    allocation, points = found
    rate, level = _rate(points), points[-1][1]
    when = {"running": "", "killed": " when the job was killed", "unknown": " when it was last seen"}
    evidence = f"{_rose(allocation, curves, points)} over the last {units.duration(points[-1][0] - points[0][0])}."
    if allocation.memory_limit and (room := allocation.memory_limit - level) > 0 and not killed:
        evidence += (
            f" At that rate the limit of {units.size(allocation.memory_limit)} is {units.duration(room / rate)} away."
        )
    growing = f"Memory {'is' if ending.status == 'running' else 'was'} still growing"
    # The account of a death has the rate of its last moments, and a report gives one rate.
    if not any(death.growth for death in ending.deaths):
        growing += f" by {_rate_in_words(rate)}"
    outlook = "A longer run needs more" if ending.status == "finished" else "If that is a leak, no request is enough"
    yield Advice(
        "still_growing",
        f"{growing}{when.get(ending.status, ' at the end')}.",
        evidence,
        remedy=f"{outlook}: look for something that is kept.",
        figures={"rate": rate},
    )


def _grew_for_a_while(summary: Summary, curves: Curves) -> Iterator[Advice]:
    """A loop that leaks is often followed by something that does not, such as saving its result."""
    found = _largest(summary, [(each, _past_rise(each.levels)) for each in curves.allocations])
    if found is None or _is_filling(*found, curves):
        return
    allocation, points = found
    seconds, whole = points[-1][0] - points[0][0], allocation.levels[-1][0] - allocation.levels[0][0]
    yield Advice(
        "memory_growth",
        f"Memory grew by {_rate_in_words(_rate(points))} for {units.duration(seconds)}.",
        f"{_rose(allocation, curves, points)} over {seconds / whole:.0%} of the run.",
        figures={"rate": _rate(points)},
        remedy="More steps would need more: look for something that is kept.",
    )


def _from_call_to_call(summary: Summary, curves: Curves) -> Iterator[Advice]:
    counts: dict[tuple[str, str], int] = defaultdict(int)
    starts: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for node in summary.root.walk():
        for process, calls in node.levels.items():
            counts[node.name, process] += calls.calls
            starts[node.name, process] += ((time / 1e9, level) for time, level in calls.points)
    allocations = {process.id: each for each in curves.allocations for process in each.processes}
    found = []
    for (name, process), unsorted in starts.items():
        points = sorted(unsorted)
        levels, count = [level for _, level in points], counts[name, process]
        if count < _FEWEST_CALLS or len(levels) < 4 or not all(levels) or not _rises_in_every_part(levels):
            continue
        if process not in allocations or not _is_filling(allocations[process], points, curves):
            found.append((levels[-1] - levels[0], name, count, levels[0], levels[-1]))
    if found:
        rise, name, count, first, last = max(found)
        yield Advice(
            "memory_growth",
            f"Memory grows from call to call of {short(name)}.",
            f"Call 2 began at {units.size(first)} and call {count:,} at {units.size(last)}, "
            f"about {units.size(rise / (count - 2))} more each time.",
            remedy="More calls would need more: look for something that is kept.",
        )
