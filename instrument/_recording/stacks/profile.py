"""Adds sampled stacks up by line and by function, without the threads that had nothing to do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from instrument._recording.stacks.places import BACKGROUND, MAIN, Place
from instrument._remote.states import State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

Kind = Literal["work", "hand-over", "idle"]
_FOR_THREADS = ("threading.", "queue.", "concurrent.")
_NEARLY_ALL = 0.75
T = TypeVar("T")
_FunctionKey = tuple[str, str, int]
"""Its name, file and first line."""


def _heaviest(weights: Mapping[T, float]) -> T:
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
        call = _heaviest(self.calls) if self.calls else ""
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


class Context(NamedTuple):
    """What the rest of a run says about a thread that waits."""

    any_own: bool
    """The run has code of the user's. An installed application has none."""
    awaited: bool
    """The main threads mostly wait for other threads, so even one that hardly runs may be what holds them up."""

    @classmethod
    def of(cls, samples: Sequence[Weighted]) -> Context:
        main = [sample for sample in samples if sample.place.role == MAIN and sample.place.own]
        waits = (each.wall for each in main if each.place.handing_over and each.place.call.startswith(_FOR_THREADS))
        return cls(any(each.place.own for each in samples), sum(waits) > 0.5 * sum(each.wall for each in main))


def kind(sample: Weighted, context: Context) -> Kind:
    where = sample.place
    aside = where.role == BACKGROUND and not context.awaited
    waiting = where.handing_over or origin.library(where.frames[0][1]) == "selectors"
    if sample.cpu >= (0.5 if waiting else 0.1) * sample.wall:
        return "work"
    leads = where.role == MAIN and (where.own or not context.any_own)
    if where.handing_over:
        return "hand-over" if sample.in_span or leads else "idle"
    return "work" if sample.in_span or leads or (where.own and not aside) else "idle"


def _busy(samples: Sequence[Weighted]) -> tuple[list[Weighted], list[Weighted]]:
    """The samples of work, and those of waiting for another thread or process. Idle threads are in neither."""
    context = Context.of(samples)
    work, waits = [], []
    for sample in samples:
        if (found := kind(sample, context)) == "work":
            work.append(sample)
            continue
        if sample.cpu or sample.memory:
            work.append(sample._replace(wall=sample.cpu))
        if found == "hand-over":
            waits.append(sample._replace(wall=sample.wall - sample.cpu, cpu=0.0, memory=0))
    return work, waits


def profile(samples: Sequence[Weighted], *, one_thread: bool = False) -> Profile:
    """A wait for others is no function's self time if the work that it waited for is there to be seen instead.

    In the samples of `one_thread` at a time, such as a span's, it never is.
    """
    work, waits = _busy(samples)
    are_explained = not one_thread and _explains(work, waits)
    lines = _by_line(work if are_explained else work + waits)
    return Profile(lines, _by_function(lines, work, waits))


def _explains(work: Sequence[Weighted], waits: Sequence[Weighted]) -> bool:
    """Whether other threads' work is there to be seen for most of these waits."""
    # Workers that run only a library's code do not tell which of the user's lines set them to it.
    must_be_own = any(sample.place.own for sample in waits)
    of_others = (sample for sample in work if sample.place.role != MAIN and (sample.place.own or not must_be_own))
    return sum(sample.wall for sample in of_others) >= 0.5 * sum(sample.wall for sample in waits)


def _by_line(samples: Sequence[Weighted]) -> list[Line]:
    lines: dict[Frame, Line] = {}
    for where, wall, cpu, memory, *_ in samples:
        if where.frame not in lines:
            lines[where.frame] = Line(where.frame, where.own)
        line = lines[where.frame]
        line.self_time += wall
        line.cpu_time += cpu
        line.memory_growth += memory
        line.calls[where.call] += wall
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
        line=lines[0].line if lines else _heaviest(on_stack),
        self_time=self_time,
        total_time=max(self_time, sum(on_stack.values())),  # Sums in another order round otherwise.
        cpu_time=sum(line.cpu_time for line in lines),
        memory_growth=sum(line.memory_growth for line in lines),
        call=(lines[0].call or None) if lines else None,
    )
