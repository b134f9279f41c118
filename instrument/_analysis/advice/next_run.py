"""From what this run and the earlier ones needed to a request for the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from instrument import _units as units
from instrument._analysis.advice import wording
from instrument._analysis.advice.forecast import COVERED_RUNS, Forecast, Trend, forecast
from instrument._analysis.advice.request import (
    FIRST_TIME_HEADROOM,
    HEADROOM,
    Need,
    memory_with_headroom,
    time_with_headroom,
)
from instrument._analysis.advice.wording import MIB, SHORT, Advice, amounts

# The largest of this many runs has much of their spread in it already, and so needs less on top.
_MANY_RUNS, _HEADROOM_OVER_MANY = 5, 1.15
_LEAST_MEMORY_TREND = 32 * MIB


class PastRun(NamedTuple):
    """What its summary has of an earlier run's `Need`."""

    id: str
    memory: int | None
    peak: int | None
    cores: int | None
    duration: float | None
    guess: bool = False


class _Series:
    """One measure of the runs that have it, the oldest first. The last is this run."""

    def __init__(self, runs: Sequence[tuple[str, float | None]], least_rise: float) -> None:
        self.ids = [name for name, value in runs if value]
        self.values = [value for _, value in runs if value]
        self.forecast: Forecast = forecast(self.values, least_rise)

    def request(self, with_headroom: Callable[[float, float], int], first_headroom: float) -> int:
        """`first_headroom` is for a job that has only a few runs."""
        found = self.forecast
        expected = found.trend.next if found.trend else self.values[-1]
        largest = self.values[found.largest]
        if len(found.covered) < _MANY_RUNS:
            return with_headroom(max(expected, largest), first_headroom)
        return max(with_headroom(expected, HEADROOM), with_headroom(largest, _HEADROOM_OVER_MANY))

    def left_out(self, verb: str, show: Callable[[float], str]) -> str:
        index = self.forecast.outlier
        if index is None:
            return ""
        return (
            f" It leaves out {self.ids[index]}, which alone {verb} {show(self.values[index])}: "
            "allow for that if such a run can come again."
        )


def advise(needed: Need, past: Sequence[PastRun]) -> Iterator[Advice]:
    """Any trend, and then the request. `past` has the oldest run first."""
    if not needed.memory:
        return
    if needed.guess:
        yield _request(needed, needed.memory, needed.cores, None, needed.evidence)
        return
    # A run that was killed for memory gives only a guess, which a later run that finished has put right.
    known = [run for run in past if run.memory and not run.guess]
    peaks = _Series([*((run.id, _peak(run)) for run in known), ("", needed.peak)], _LEAST_MEMORY_TREND)
    memory = peaks.request(memory_with_headroom, HEADROOM)
    recent = [known[index] for index in peaks.forecast.covered[:-1]]
    cores = max(filter(None, [needed.cores, *(run.cores for run in recent)]), default=None)
    trends = list(_trend("memory", peaks.forecast.trend, "peak", units.size))
    left_out, time = peaks.left_out("peaked at", units.size), None
    if needed.duration:
        durations = _Series([*((run.id, run.duration) for run in known), ("", needed.duration)], SHORT)
        time = durations.request(time_with_headroom, FIRST_TIME_HEADROOM)
        trends += _trend("time", durations.forecast.trend, "wall time", units.duration)
        left_out += durations.left_out("took", units.duration)
    yield from trends
    if needed.trivial and not trends and memory < 2 * needed.memory and cores == needed.cores:
        return
    evidence = needed.evidence + left_out
    if failed := sum(run.guess and (run.memory or 0) / 2 >= memory for run in past[-COVERED_RUNS:]):
        evidence += f" {units.plural(failed, 'earlier run')} of this job ran out of memory with at least as much."
    if memory > needed.memory or (cores or 1) > (needed.cores or 1) or (time or 0) > (needed.time or 0):
        reason = "is one run ahead of the trend" if trends else _covers(peaks, needed)
        evidence = (
            f"That {reason}. This run alone needs {amounts(needed.memory, needed.cores, needed.time)}. {evidence}"
        )
    own = {"own_memory": needed.memory, "own_cores": needed.cores, "own_time": needed.time, "runs": len(recent) + 1}
    yield _request(needed._replace(figures={**needed.figures, **own}), memory, cores, time, evidence)


def _peak(run: PastRun) -> float:
    """The first release's summaries have only the request, which was the peak with headroom."""
    return run.peak or (run.memory or 0) / HEADROOM


def _covers(peaks: _Series, needed: Need) -> str:
    largest = peaks.forecast.largest
    which = f" ({peaks.ids[largest]})" if peaks.values[largest] > (needed.peak or 0) else ""
    return f"covers the largest of the job's last {len(peaks.forecast.covered)} runs{which}"


def _trend(measure: str, trend: Trend | None, noun: str, show: Callable[[float], str]) -> Iterator[Advice]:
    if trend is not None:
        yield Advice(
            "trend",
            f"The job's {noun} grows by about {show(trend.per_run)} a run.",
            f"It rose from {show(trend.first)} to {show(trend.latest)} over the last {trend.runs} runs. "
            f"Expect {show(trend.next)} in the next.",
            remedy="Renew its request before each run.",
            figures={"measure": measure, "per_run": trend.per_run, "expected": trend.next, "runs": trend.runs},
        )


def _request(needed: Need, memory: int, cores: int | None, time: int | None, evidence: str) -> Advice:
    what = amounts(memory, cores) + " on each host" * needed.each_host + wording.for_time(time)
    about = "about " if needed.figures.get("rough") else ""
    return Advice(
        "request",
        f"Request more memory: try {what}." if needed.guess else f"Next time, request {about}{what}.",
        evidence,
        wording.spell(memory, cores, time, needed.slurm_tasks),
        {"memory": memory, "cores": cores, "time": time, "guess": needed.guess, **needed.figures},
        background=needed.background,
        scheduler=needed.scheduler,
    )
