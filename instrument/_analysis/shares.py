"""A run's wall clock as shares that add up: those of its lines, of its other programs, and what is not explained.

`_recording/stacks/division.py` has divided each moment. This adds the parts up by source line and by program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._analysis import functions, gpu_waits, phases
from instrument._analysis.gpu_waits import GpuLoad
from instrument._analysis.phases import Phase
from instrument._analysis.summary import Summary, once_per_summary
from instrument._recording.processes import ProcessNode
from instrument._recording.stacks import places, profile
from instrument._recording.stacks.places import BACKGROUND, Place
from instrument._recording.stacks.profile import Cause, Weighted
from instrument._recording.window import Window
from instrument._remote.states import State
from instrument._stacks import origin

# Of a line's time: what one call must take to be named, and what a wait must.
_NEARLY_ALL, _LEAST_WAIT = 0.75, 0.1
# Of the run: a call that takes this much is broken down into its phases.
_MUCH_OF_THE_RUN = 0.4


@dataclass(eq=False)
class Line:
    """One source line. Times are in seconds, summed over threads and processes."""

    file: str
    line: int
    function: str
    call: str | None
    """The library function in which it spent nearly all its time."""
    own: bool
    """It is the user's code."""
    share: float
    """Of the wall clock. A wait for other members of the run has time, but they have the share."""
    time: float
    cpu_time: float
    memory_growth: int
    states: dict[State, float]
    """They add up to `time`."""
    waits_on: str | None
    causes: list[Cause]
    """What its share was spent on, the largest first. There are none in a recording without states."""
    start_up_share: float
    followed: float
    """The part of `time` in which it waited for other threads' work."""
    delegated_share: float
    """Of the wall clock, what went meanwhile to threads with none of the user's code. It is in their lines' shares."""
    gpu: GpuLoad | None = None
    """If it may have been waiting for a GPU."""


class Program(NamedTuple):
    """The processes of one name that are not Python."""

    name: str
    count: int  # type: ignore[assignment]  # It hides the tuple's method.
    share: float
    time: float
    cpu_time: float | None
    peak_memory: int | None
    """Of the largest."""
    awaited_at: Place | None
    """Starting a program is too quick to be sampled. With `subprocess.run` this is the same line."""


@dataclass
class Shares:
    duration: float
    """The seconds that the shares are of. It exceeds the run's where stacks were sampled outside all of its spans."""
    lines: list[Line]
    programs: list[Program]
    """Both are sorted by share."""
    unexplained_share: float
    starting_share: float
    no_frames_share: float
    """The parts of that in which Python had no stack: before its script's first line, and at other times."""
    stack_rate: float | None
    phases: list[Phase] = field(default_factory=list)
    """Of the call in `phases_of`."""
    phases_of: Line | None = None

    @property
    def start_up_share(self) -> float:
        """Starting Python, compiling the script and importing."""
        return self.starting_share + sum(line.start_up_share for line in self.lines)


class Charge(NamedTuple):
    """A sample, and where it is charged."""

    place: Place
    sample: Weighted
    time: float
    clock: float
    is_start_up: bool


@once_per_summary
def of(summary: Summary) -> Shares:
    found = functions.of(summary)
    charges = charges_of(summary, found.samples)
    clocks: dict[origin.Frame, float] = defaultdict(float)
    for activity, figures in found.of_processes if has_division(summary) else ():
        clocks[activity.stack[0]] += figures.clock
    starting, no_frames = clocks.pop(places.STARTING, 0.0), clocks.pop(places.NO_FRAMES, 0.0)
    lumped = sum(charge.clock for charge in charges if charge.place.frame == places.OTHER_STACKS)
    explained = sum(charge.clock for charge in charges) + sum(clocks.values())
    duration = explained if summary.window.under is not None else max(summary.duration, explained)
    whole = duration or 1.0
    by_line: dict[tuple[str, int], list[Charge]] = defaultdict(list)
    for charge in charges:
        if charge.place.frame != places.OTHER_STACKS:
            by_line[charge.place.frame[1:3]].append(charge)
    lines = sorted((_line(each, whole) for each in by_line.values()), key=lambda line: (-line.share, -line.time))
    for line in lines:
        line.gpu = gpu_waits.at(summary, line.file, line.line, line.time)
    programs = _programs(summary, {frame[0]: seconds / whole for frame, seconds in clocks.items()})
    unexplained = max(0.0, 1 - (explained - lumped) / whole)
    starting_share = min(unexplained, starting / whole)
    no_frames_share = min(unexplained - starting_share, max(0.0, no_frames - starting) / whole)
    shares = Shares(duration, lines, programs, unexplained, starting_share, no_frames_share, summary.stack_rate)
    _add_phases(shares, charges)
    return shares


# Lines


def has_division(summary: Summary) -> bool:
    """Whether shares are of the wall clock. They are not under one path, or in a recording without states."""
    return summary.window.under is None and not any(sample.is_stateless for sample in functions.of(summary).samples)


def charges_of(summary: Summary, samples: Sequence[Weighted]) -> list[Charge]:
    """How the report counts these samples of its run. Those of idle threads are left out."""
    return _in_phases(list(_charges(samples, is_divided=has_division(summary))))


def _charges(samples: Sequence[Weighted], *, is_divided: bool) -> Iterator[Charge]:
    """Without a division, a line's share is of the self time."""
    if not is_divided:
        for sample in profile.sort_samples(samples)[0]:
            yield Charge(sample.place, sample, sample.wall, sample.wall, sample.place.is_start_up)
        return
    for sample in samples:
        time = sample.wall if _is_worth_seeing(sample) else sample.busy
        if time or sample.clock or sample.cpu or sample.memory:
            yield Charge(sample.place, sample, time, sample.clock, sample.place.is_start_up)


def _is_worth_seeing(sample: Weighted) -> bool:
    """A wait in the user's own code is, even where it held nothing up. That of a chore, such as a heartbeat, is not."""
    place = sample.place
    if not place.own or place.role != BACKGROUND:
        return place.own
    # A pool's thread lives in the background too, but its task may be what the run is stuck on.
    return sample.state in (State.LOCK, State.PIPE) and not origin.is_the_users_thread(place.frames[::-1])


def _in_phases(charges: list[Charge]) -> list[Charge]:
    seconds: dict[Place, float] = defaultdict(float)
    for charge in charges:
        if not (charge.place.own or charge.is_start_up):
            seconds[charge.place] += charge.clock
    charged = phases.charge_to_phases(seconds)
    return [each if each.place.own else each._replace(place=charged.get(each.place, each.place)) for each in charges]


def _line(charges: Sequence[Charge], whole: float) -> Line:
    time, clock = sum(charge.time for charge in charges), sum(charge.clock for charge in charges)
    calls: dict[str, float] = defaultdict(float)
    for charge in charges:
        calls[charge.place.call] += charge.time
    call = profile.heaviest(calls)
    # Of the functions that share a line, such as a lambda and its caller, the outer one begins first.
    place = min((charge.place for charge in charges), key=lambda place: (place.frame[3], place.frame[0] == "<lambda>"))
    waits = profile.causes((charge.sample, charge.time) for charge in charges)
    waits_on = next((cause.waits_on for cause in waits if cause.waits_on and cause.share >= _LEAST_WAIT), None)
    return Line(
        file=origin.as_shown(place.frame[1]),
        line=place.frame[2],
        function=place.frame[0],
        call=call if call and calls[call] >= _NEARLY_ALL * time else None,
        own=place.own,
        share=clock / whole,
        time=time,
        cpu_time=sum(charge.sample.cpu for charge in charges),
        memory_growth=sum(charge.sample.memory for charge in charges),
        states=_states(charges),
        waits_on=waits_on,
        causes=profile.causes((charge.sample, charge.clock) for charge in charges) or waits,
        start_up_share=sum(charge.clock for charge in charges if charge.is_start_up) / whole,
        followed=sum(min(charge.time, charge.sample.followed) for charge in charges),
        delegated_share=sum(charge.sample.delegated for charge in charges) / whole,
    )


def _states(charges: Sequence[Charge]) -> dict[State, float]:
    seconds: dict[State, float] = defaultdict(float)
    for _, sample, time, *_ in charges:
        if sample.state is not None:
            seconds[sample.state] += time
        else:
            seconds[State.CPU] += min(time, sample.cpu)
            seconds[State.OTHER] += max(0.0, time - sample.cpu)
    return {state: seconds[state] for state in sorted(seconds, key=seconds.__getitem__, reverse=True) if seconds[state]}


def _add_phases(shares: Shares, charges: Sequence[Charge]) -> None:
    """The lines of a program without any of the user's code are its phases already."""
    steady = (line for line in shares.lines if line.start_up_share < line.share / 2)
    line = next(steady, None)
    if line is None or not (line.own and line.call) or line.share < _MUCH_OF_THE_RUN:
        return
    here = (each for each in charges if each.place.frame[2] == line.line and each.place.call == line.call)
    samples = [(each.place, each.clock) for each in here if origin.as_shown(each.place.frame[1]) == line.file]
    found = phases.of_call(samples)
    if found and (len(found) > 1 or found[0].call != line.call):
        shares.phases, shares.phases_of = found, line


# Other programs


def _programs(summary: Summary, shares: Mapping[str, float]) -> list[Program]:
    waiters: dict[str, dict[Place, float]] = defaultdict(lambda: defaultdict(float))
    for activity, figures in functions.of(summary).of_processes:
        if places.is_program(activity.stack):
            by_place = waiters[activity.stack[0][0]]
            if (place := places.place(activity.stack[1:])) is not None:
                by_place[place] += figures.wall
    nodes: dict[str, list[ProcessNode]] = defaultdict(list)
    for node in summary.tree.nodes:
        if node.record is not None and not node.is_python and _part_in(summary.window, node):
            nodes[node.program or "?"].append(node)
    # A program that a fold has counted may since have been added to the total of the rarest ones.
    names = waiters.keys() if summary.window.under is not None else nodes.keys() | shares.keys()
    programs = []
    for name in sorted(names):
        awaited_at = profile.heaviest(waiters[name]) if waiters.get(name) else None
        programs.append(_program(name, nodes[name], summary.window, shares.get(name, 0.0), awaited_at))
    return sorted(programs, key=lambda program: (-program.share, -program.time))


def _program(name: str, nodes: list[ProcessNode], window: Window, share: float, awaited_at: Place | None) -> Program:
    cpu_times = [node.cpu_time * _part_in(window, node) for node in nodes if node.cpu_time is not None]
    return Program(
        name=name,
        count=sum(node.count for node in nodes),
        share=share,
        time=sum(_life(node) * _part_in(window, node) for node in nodes),
        cpu_time=sum(cpu_times) if cpu_times else None,
        peak_memory=max((node.peak_memory for node in nodes if node.peak_memory), default=None),
        awaited_at=awaited_at,
    )


def unlisted_cpu_time(summary: Summary) -> float:
    """The CPU that parents were charged for their children, beyond what the sampler saw those use."""
    seconds = 0.0
    for node in summary.tree.nodes:
        reaped = (node.record.reaped_cpu or 0.0) if node.record and not node.is_wrapper else 0.0
        listed = sum((each.cpu_time or 0.0) + (each.record.reaped_cpu or 0.0) for each in node.children if each.record)
        seconds += max(0.0, reaped - listed)
    in_totals = sum(node.cpu_time or 0.0 for node in summary.tree.nodes if node.pid is None)
    return max(0.0, seconds - in_totals)


def _life(node: ProcessNode) -> float:
    """In seconds. For a total, the sum of its processes' lives."""
    if node.record is not None and node.record.duration is not None:
        return node.record.duration
    return max(0, node.end_time - (node.start_time or node.end_time)) / 1e9


def _part_in(window: Window, node: ProcessNode) -> float:
    """The fraction of its life that lies in the window."""
    start, end = node.start_time or node.end_time, node.end_time
    if end <= start:
        return float(window.holds(start, start))
    return max(0, min(end, window.until) - max(start, window.since)) / (end - start)
