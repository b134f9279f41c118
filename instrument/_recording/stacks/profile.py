"""Adds sampled stacks up by line and by function, without the threads that had nothing to do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from instrument._recording import first_release
from instrument._recording.stacks.places import BACKGROUND, MAIN, MANY_OTHERS, Activity, Figures, Place
from instrument._remote.states import FOR_OTHERS, WORKING, State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

_NEARLY_ALL = 0.75
T = TypeVar("T")
_FunctionKey = tuple[str, str, int]
"""Its name, file and first line."""


def heaviest(weights: Mapping[T, float]) -> T:
    return max(weights, key=weights.__getitem__)


@dataclass
class Line:
    """One line of a function. Times are in seconds, summed over threads and processes."""

    frame: Frame
    own: bool
    """It is the user's code."""
    self_time: float = 0.0
    cpu_time: float = 0.0
    memory_growth: int = 0
    calls: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The time spent in each library function that it called, and under "" in itself."""
    samples: list[Weighted] = field(default_factory=list, repr=False)

    @property
    def causes(self) -> list[Cause]:
        return causes((sample, sample.wall) for sample in self.samples)

    @property
    def name(self) -> str:
        return self.frame[0]

    @property
    def file(self) -> str:
        return self.frame[1]

    @property
    def line(self) -> int:
        return self.frame[2]

    @property
    def call(self) -> str:
        """The library function that took nearly all its time, or "". A lesser one would get the blame for the rest."""
        call = heaviest(self.calls) if self.calls else ""
        return call if self.calls.get(call, 0.0) >= _NEARLY_ALL * self.self_time else ""


class Function(NamedTuple):
    name: str
    file: str
    line: int
    """Its hottest."""
    self_time: float
    total_time: float
    cpu_time: float
    memory_growth: int
    call: str | None
    """The library function in which that line spent nearly all its time."""


class Profile(NamedTuple):
    """Both lists are sorted by self time."""

    lines: Sequence[Line] = ()
    functions: Sequence[Function] = ()

    @property
    def time(self) -> float:
        return sum(line.self_time for line in self.lines)

    @property
    def causes(self) -> list[Cause]:
        return causes((sample, sample.wall) for line in self.lines for sample in line.samples)

    @property
    def states(self) -> dict[str, float]:
        """The seconds in each state, the largest first. They add up to `time`, in a recording that has states."""
        time = self.time
        return {cause.state.value: cause.share * time for cause in self.causes}

    @property
    def waits_on(self) -> dict[str, float]:
        """The seconds for each peer, file or program that a line mostly waited on, the largest first."""
        seconds: dict[str, float] = defaultdict(float)
        for line in self.lines:
            for cause in line.causes:
                if cause.waits_on is not None:
                    seconds[cause.waits_on] += cause.share * line.self_time
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))


class Weighted(NamedTuple):
    place: Place
    wall: float
    cpu: float
    memory: int
    in_span: bool
    """A span was open on its own thread."""
    state: State | None = None
    waits_on: str | None = None
    holds_gil: bool = False
    native_wait: float = 0.0
    """The seconds that its native threads waited for a CPU."""
    clock: float = 0.0
    counted: float = 0.0
    followed: float = 0.0
    delegated: float = 0.0
    """See `division.Divided`."""
    cpu_with_gil: float = 0.0
    cpu_without_gil: float = 0.0
    """Of the rest of `cpu`, it is not known which it was."""

    @classmethod
    def of(cls, place: Place, activity: Activity, figures: Figures, *, in_span: bool) -> Weighted:
        wall, cpu, memory, *others = figures
        return cls(
            place, wall, cpu, round(memory), in_span, activity.state, activity.waits_on, activity.holds_gil, *others
        )

    @property
    def is_stateless(self) -> bool:
        """The first release recorded it. A growth of memory has no state either, but takes no time."""
        return self.state is None and self.wall > 0

    @property
    def busy(self) -> float:
        """Its wall time, without that in which its thread was idle."""
        if self.state in WORKING or self.in_span or (self.state is None and self.place.role == MAIN):
            return self.wall
        if self.place.own and self.place.role != BACKGROUND and self.state not in FOR_OTHERS:
            return self.wall
        return min(self.wall, max(self.cpu, self.counted + self.followed))


class Cause(NamedTuple):
    state: State
    waits_on: str | None
    share: float


def causes(samples: Iterable[tuple[Weighted, float]]) -> list[Cause]:
    """Of these samples and their seconds, the largest first."""
    seconds: dict[State, float] = defaultdict(float)
    names: dict[State, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sample, weight in samples:
        if sample.state is not None and weight > 0:
            seconds[sample.state] += weight
            if sample.waits_on is not None:
                names[sample.state][sample.waits_on] += weight
    total = sum(seconds.values())
    found = [Cause(state, _usual_name(names[state]), weight / total) for state, weight in seconds.items()]
    return sorted(found, key=lambda cause: -cause.share)


def _usual_name(seconds: Mapping[str, float]) -> str | None:
    """One file must not stand for a thousand. Waits without a name do not count: only some are looked up."""
    name = heaviest(seconds) if seconds else MANY_OTHERS
    return name if name != MANY_OTHERS and seconds[name] > sum(seconds.values()) / 2 else None


def sort_samples(samples: Sequence[Weighted], *, one_thread: bool = False) -> tuple[list[Weighted], list[Weighted]]:
    """The samples of work, and those of waiting for other threads' work. Idle time is in neither.

    In the samples of `one_thread` at a time, such as a span's, the others' work is not to be seen, so a wait is work.
    """
    if any(sample.is_stateless for sample in samples):
        return first_release.sort_samples(samples, one_thread=one_thread)
    work, waits = [], []
    for sample in samples:
        busy = sample.busy
        waited = 0.0 if one_thread else min(busy, sample.followed)
        if waited:
            waits.append(sample._replace(wall=waited, cpu=0.0, memory=0, clock=0.0))
        if busy > waited or sample.cpu or sample.memory or sample.clock:
            work.append(sample if busy - waited == sample.wall else sample._replace(wall=busy - waited))
    return work, waits


def profile(samples: Sequence[Weighted], *, one_thread: bool = False) -> Profile:
    """A wait for other threads is no function's self time, since their work is there to be seen instead."""
    work, waits = sort_samples(samples, one_thread=one_thread)
    lines = by_line(work)
    return Profile(lines, _by_function(lines, work, waits))


def by_line(samples: Sequence[Weighted]) -> list[Line]:
    lines: dict[Frame, Line] = {}
    for sample in samples:
        where, wall, cpu, memory, *_ = sample
        if where.frame not in lines:
            lines[where.frame] = Line(where.frame, where.own)
        line = lines[where.frame]
        line.self_time += wall
        line.cpu_time += cpu
        line.memory_growth += memory
        line.calls[where.call] += wall
        line.samples.append(sample)
    return sorted(lines.values(), key=lambda line: -line.self_time)


def _function_of(frame: Frame) -> _FunctionKey:
    name, file, _, first_line = frame
    return name, file, first_line


def _by_function(lines: Sequence[Line], work: list[Weighted], waits: list[Weighted]) -> list[Function]:
    """The user's functions, and those of libraries to which something was charged."""
    own_lines: dict[_FunctionKey, list[Line]] = defaultdict(list)
    for line in lines:
        own_lines[_function_of(line.frame)].append(line)
    charged = own_lines.keys() | {_function_of(sample.place.frame) for sample in waits}
    # By function and line, the time in which that line was anywhere on a stack.
    on_stack: dict[_FunctionKey, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for sample in work + waits:
        # A function that calls itself counts once, at its outermost line.
        outermost = {(name, file, first_line): number for name, file, number, first_line in sample.place.frames}
        for key, number in outermost.items():
            if key in charged or origin.library(key[1]) is None:
                on_stack[key][number] += sample.wall
    functions = [_function(key, own_lines[key], times) for key, times in on_stack.items()]
    return sorted(functions, key=lambda function: (-function.self_time, -function.total_time))


def _function(key: _FunctionKey, lines: Sequence[Line], on_stack: Mapping[int, float]) -> Function:
    """`lines` are those that have self time, the hottest first."""
    self_time = sum(line.self_time for line in lines)
    return Function(
        name=key[0],
        file=key[1],
        line=lines[0].line if lines else heaviest(on_stack),
        self_time=self_time,
        total_time=max(self_time, sum(on_stack.values())),  # Sums in another order round otherwise.
        cpu_time=sum(line.cpu_time for line in lines),
        memory_growth=sum(line.memory_growth for line in lines),
        call=(lines[0].call or None) if lines else None,
    )
