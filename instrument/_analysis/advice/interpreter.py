"""Time that goes to Python itself: to waiting for the GIL, and to the garbage collector."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from instrument import _units as units
from instrument._analysis import functions, shares
from instrument._analysis.advice.wording import Advice, function_at
from instrument._analysis.summary import Summary
from instrument._recording.stacks.profile import Weighted
from instrument._remote.states import State
from instrument._stacks import origin

# In seconds, and as shares of the wall clock. Of two threads that compute, each waits half of the time.
_LEAST_TIME, _LEAST_GIL_SHARE, _LEAST_GC_SHARE = 0.5, 0.3, 0.25


def _clock(samples: Iterable[Weighted], *states: State) -> float:
    """Their seconds of the wall clock."""
    return sum(sample.clock for sample in samples if sample.state in states)


def _line(samples: Iterable[Weighted]) -> tuple[dict[str, object], str, float] | None:
    """The line that has most of their time: for JSON, in words, and with its share of that time."""
    by_line: dict[tuple[str, int], list[Weighted]] = defaultdict(list)
    for sample in samples:
        by_line[sample.place.frame[1:3]].append(sample)
    times = {key: sum(sample.wall for sample in own) for key, own in by_line.items()}
    if not any(times.values()):
        return None
    file, line = max(times, key=times.__getitem__)
    name, shown = by_line[file, line][0].place.frame[0], origin.as_shown(file)
    words = function_at(name, shown, line)
    return {"name": name, "file": shown, "line": line}, words, times[file, line] / sum(times.values())


def gil_bound(summary: Summary) -> Iterator[Advice]:
    samples, duration = functions.of(summary).samples, shares.of(summary).duration
    lost = _clock(samples, State.GIL)
    if lost < max(_LEAST_TIME, _LEAST_GIL_SHARE * duration):
        return
    waited = sum(sample.wall for sample in samples if sample.state is State.GIL)
    evidence = f"They waited {units.duration(waited)} in all."
    function = None
    if holder := _line(sample for sample in samples if sample.holds_gil):
        function, where, part = holder
        evidence += f" For {part:.0%} of that, {where} held it."
    yield Advice(
        "gil_bound",
        f"Threads wait for the GIL for {lost / duration:.0%} of the run, so more cores do not help.",
        evidence,
        remedy="Run that work in processes, as with ProcessPoolExecutor.",
        background="Only one thread of a process runs Python at a time.",
        share=lost / duration,
        figures={"wait_time": waited, "share": lost / duration, "function": function},
    )


def gc_heavy(summary: Summary) -> Iterator[Advice]:
    samples, duration = functions.of(summary).samples, shares.of(summary).duration
    collecting, running = _clock(samples, State.GC), _clock(samples, State.GC, State.CPU)
    if not collecting:
        return
    # On a crowded host, a thread waits for a CPU in the collector as much as it does outside it.
    lost = collecting / running * _clock(samples, State.GC, State.CPU, State.RUNNABLE)
    if lost < max(_LEAST_TIME, _LEAST_GC_SHARE * duration):
        return
    in_collector = [sample for sample in samples if sample.state is State.GC]
    seconds = sum(sample.wall for sample in in_collector)
    evidence = "It starts as objects are made, and goes through all those that live."
    function = None
    if maker := _line(in_collector):
        function, where, part = maker
        evidence = f"{part:.0%} of that was set off by the objects made at {where}."
    yield Advice(
        "gc_heavy",
        f"The garbage collector takes {lost / duration:.0%} of the run.",
        evidence,
        remedy="Run it less often: call gc.set_threshold(1_000_000) at the start.",
        background=f"It had a CPU for {units.duration(seconds)}. "
        "With a higher threshold, objects that are in cycles are freed later.",
        share=lost / duration,
        figures={"gc_time": seconds, "share": lost / duration, "function": function},
    )
