"""What a comparison of ranks, hosts or workers comes to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from instrument._recording.stacks import profile
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.profile import Cause, Weighted
from instrument._recording.stacks.tracks import Observation, Seconds
from instrument._remote.states import State

By = Literal["rank", "host", "worker", "thread"]

SLOWER = 1.2
"""A straggler takes this many times as long as the others."""
MATTERS = 0.05
"""The least share of a long run that counts as a delay."""
# A thread whose native threads are ready for less than this share of the time is only blocked.
_NATIVE_WORK = 0.25


class Where(NamedTuple):
    """A line, and the states in which it was, the largest first."""

    place: Place
    causes: list[Cause]


class Straggler(NamedTuple):
    by: By
    names: tuple[str, ...]
    """Several where they are slow in the same way, as the ranks of one slow host are."""
    seconds: float
    """That it spent at `line` or in `path`."""
    typical: float
    """The same for the others."""
    share: float
    """Of the run: the delay that it caused."""
    others: int
    """How many it was compared with."""
    path: tuple[str, ...] = ()
    """Of the span that it was in."""
    line: Where | None = None
    """None where only spans were compared."""
    waiting_at: Where | None = None
    """Where the other ranks were meanwhile, unless they had finished."""
    helpers_at: Where | None = None
    """Where its own workers or threads were, if it was waiting for those."""
    ranks: tuple[int, ...] = ()
    """The ranks that `names` stand for."""
    pid: int | None = None
    """Of a pool's worker."""
    certain: bool = True
    """False where it is only likely that the others wait for it, and not the other way round."""


class Comparison(NamedTuple):
    straggler: Straggler | None = None
    doubt: str = ""
    """Why it is not known whether there is one. With neither, all were compared and none stands out."""


def noticeable(window: float, share: float = MATTERS) -> float:
    """The least delay that matters to a run this long. Imports, collections and a busy host cause smaller ones."""
    return max(0.1, min(1.0, window / 5), window * share)


def state_of(observation: Observation, seconds: Seconds) -> State:
    """A collective's threads stir for a moment at each step, which is enough to mark the whole wait as `native`."""
    is_idle = observation.state is State.NATIVE and seconds.cpu + seconds.native_wait < _NATIVE_WORK * seconds.wall
    return State.LOCK if is_idle else observation.state


def without_a_cpu(observation: Observation, seconds: Seconds) -> float:
    """The part of its time that an idle machine would have saved."""
    if observation.state is State.RUNNABLE:
        return seconds.wall
    if state_of(observation, seconds) is State.NATIVE and seconds.native_wait:
        return seconds.wall * seconds.native_wait / (seconds.cpu + seconds.native_wait)
    return 0.0


def by_line(totals: Iterable[tuple[Observation, Seconds]]) -> dict[object, float]:
    lines: dict[object, float] = defaultdict(float)
    for observation, seconds in totals:
        lines[observation.place.frame] += seconds.wall
    return lines


def main_line(
    totals: Iterable[tuple[Observation, Seconds]], beyond: Mapping[object, float] | None = None
) -> Where | None:
    """The line with the most time, or with the most beyond these seconds for each line."""
    listed = list(totals)
    if not listed:
        return None
    frame = profile.heaviest({line: time - (beyond or {}).get(line, 0.0) for line, time in by_line(listed).items()})
    samples = [
        Weighted(each.place, seconds.wall, seconds.cpu, 0, False, state_of(each, seconds), each.waits_on)
        for each, seconds in listed
        if each.place.frame == frame
    ]
    (line,) = profile.by_line(samples)
    place = max(samples, key=lambda sample: sample.wall).place
    return Where(place._replace(call=line.call), line.causes)
