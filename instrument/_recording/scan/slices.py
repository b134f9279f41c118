"""What each thread and program did in each slice of a run's time, in memory that does not grow with the run.

The totals of a walk say how long a stack lasted, and these say when. A walk does not know the run's length beforehand,
so slices start as short as one sample, and double in length whenever there are too many. No second is lost on the way.
"""

from __future__ import annotations

import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from instrument._recording.scan.totals import Node
from instrument._recording.stacks import places
from instrument._recording.stacks.division import Divided
from instrument._recording.stacks.places import MANY_OTHERS, OTHER_STACKS, Activity, Figures, Stack
from instrument._recording.stacks.reader import essence

T = TypeVar("T")

_SHORTEST_SLICE_NS = 10_000_000
_MOST_SLICES, _MOST_CELLS, _MOST_LANES, _MOST_DOINGS, _MOST_FRAMES = 1200, 120_000, 2000, 8000, 600_000
# With no more slices than this, it is better to lose the callers of rare stacks than to tell moments apart less well.
_FEW_SLICES, _FEW_DOINGS, _FEW_LANES = 200, 400, 400


class Lane(NamedTuple):
    """One thread, or the processes of one program on one host. A field is None in a lane that stands for several."""

    pid_space: str | None = None
    pid: int | None = None
    thread: int | None = None
    native: int | None = None
    program: str | None = None


OTHER_THREADS = Lane()
OTHER_PROGRAMS = Lane(program="")


class Doing(NamedTuple):
    """An activity, and the path of the span that was open around it."""

    node: Node | None
    activity: Activity


class Cell(NamedTuple):
    slice: int
    """It begins at `slice * step` nanoseconds since the epoch."""
    lane: int
    doing: int


class _Numbers(Generic[T]):
    def __init__(self) -> None:
        self.values: list[T] = []
        self._numbers: dict[T, int] = {}

    def number(self, value: T) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number


class Slices:
    def __init__(self, step: int = _SHORTEST_SLICE_NS) -> None:
        self.step = step
        """The length of a slice, in nanoseconds."""
        self.start = self.end = 0
        """Of the time that has samples."""
        self.is_cut = False
        """The size cap has removed the stacks from before `start`."""
        self.lanes: _Numbers[Lane] = _Numbers()
        self.doings: _Numbers[Doing] = _Numbers()
        self.cells: dict[Cell, array[float]] = {}
        """Each holds the fields of `Figures`."""

    @property
    def count(self) -> int:
        return self.end // self.step - self.start // self.step + 1

    def add(self, cell: Cell, figures: Sequence[float], part: float = 1.0) -> None:
        totals = self.cells.get(cell)
        if totals is None:
            self.cells[cell] = array("d", [figure * part for figure in figures])
            return
        for at, figure in enumerate(figures):
            totals[at] += figure * part

    def regrouped(
        self,
        *,
        longer_by: int = 1,
        lane: Callable[[Lane], Lane] = lambda same: same,
        doing: Callable[[Doing], Doing | None] = lambda same: same,
    ) -> Slices:
        """A copy in which whatever has become equal is added up. A doing that becomes None is left out."""
        copy = Slices(self.step * longer_by)
        copy.start, copy.end, copy.is_cut = self.start, self.end, self.is_cut
        lanes = list(map(lane, self.lanes.values))
        doings = [None if new is None else copy.doings.number(new) for new in map(doing, self.doings.values)]
        for cell, figures in self.cells.items():
            if (number := doings[cell.doing]) is not None:
                copy.add(Cell(cell.slice // longer_by, copy.lanes.number(lanes[cell.lane]), number), figures)
        return copy

    def totals(self, by: Callable[[Cell], int]) -> dict[int, Figures]:
        groups: dict[int, list[array[float]]] = defaultdict(list)
        for cell, figures in self.cells.items():
            groups[by(cell)].append(figures)
        return {number: Figures(*map(sum, zip(*group, strict=True))) for number, group in groups.items()}

    def within(self, most_cells: int) -> Slices:
        """With longer slices, and if those get few, with shorter stacks and then with fewer lanes."""
        slices = self
        while len(slices.cells) > most_cells:
            doings, lanes = len(slices.doings.values), len(slices.lanes.values)
            if slices.count <= _FEW_SLICES and doings > _FEW_DOINGS:
                slices = _with_fewer_doings(slices, doings // 2)
            elif slices.count <= _FEW_SLICES and lanes > _FEW_LANES:
                slices = _with_fewer_lanes(slices, lanes // 2)
            elif slices.count > 2:
                slices = slices.regrouped(longer_by=2)
            else:
                break
        return slices


class Slicer:
    """Fills `slices` during a walk, and keeps them within their bounds."""

    def __init__(self, *, is_cut: bool = False) -> None:
        self.slices = Slices()
        self.slices.is_cut = is_cut
        self._frames = 0

    def add(self, divided: Divided, node: Node, start: int, end: int, figures: Figures) -> None:
        """`figures` are those of the part of `divided` between `start` and `end`."""
        sample = divided.sample
        if places.is_program(sample.stack):
            if self.slices.is_cut and not self.slices.cells:
                return  # Its life is still listed, but without the threads beside it, its share cannot be told.
            lane = Lane(divided.process[0], program=sample.stack[0][0])
        elif places.stands_for_a_process(sample.stack):
            return  # Nothing is known of a Python process while it has no stack.
        else:
            lane = Lane(*divided.process, sample.thread, sample.native)
        self._cover(start, end)
        slices, step = self.slices, self.slices.step
        known = len(slices.doings.values)
        doing = slices.doings.number(Doing(node, Activity(sample.stack, sample.state, sample.waits_on)))
        if doing == known:
            self._frames += len(sample.stack)
        lane_number = slices.lanes.number(lane)
        if end <= start:
            slices.add(Cell(start // step, lane_number, doing), figures)
        else:
            for at in range(start // step, (end - 1) // step + 1):
                overlap = min(end, (at + 1) * step) - max(start, at * step)
                slices.add(Cell(at, lane_number, doing), figures, overlap / (end - start))
        self._enforce_bounds()

    def _cover(self, start: int, end: int) -> None:
        slices = self.slices
        slices.start = min(slices.start, start) if slices.cells else start
        slices.end = max(slices.end, end)
        if slices.count > _MOST_SLICES:
            self.slices = slices.regrouped(longer_by=1 << (slices.count // _MOST_SLICES).bit_length())

    def _enforce_bounds(self) -> None:
        before = slices = self.slices
        if len(slices.lanes.values) > _MOST_LANES:
            slices = _with_fewer_lanes(slices, _MOST_LANES // 2)
        if len(slices.doings.values) > _MOST_DOINGS or self._frames > _MOST_FRAMES:
            slices = _with_fewer_doings(slices, len(slices.doings.values) // 2)
        if len(slices.cells) > _MOST_CELLS:
            slices = slices.within(_MOST_CELLS * 2 // 3)
        if slices is not before:
            self.slices = slices
            self._frames = sum(len(doing.activity.stack) for doing in slices.doings.values)


def _heaviest(values: Sequence[T], totals: dict[int, Figures], count: int, weigh: Callable[[Figures], float]) -> set[T]:
    return {values[number] for number in heapq.nlargest(count, totals, key=lambda number: weigh(totals[number]))}


def _with_fewer_lanes(slices: Slices, keep: int) -> Slices:
    totals = slices.totals(lambda cell: cell.lane)
    kept = _heaviest(slices.lanes.values, totals, keep, lambda figures: figures.clock + figures.cpu)

    def merged(lane: Lane) -> Lane:
        if lane in kept:
            return lane
        return OTHER_THREADS if lane.program is None else OTHER_PROGRAMS

    return slices.regrouped(lane=merged)


def _with_fewer_doings(slices: Slices, most: int) -> Slices:
    """The lightest lose first their outer frames, then all but the line that they are charged to, and then that too."""
    for shorten in (_outlined, _essential, _lumped):
        slices = _shortened(slices, shorten, keep=most // 2)
        if len(slices.doings.values) <= most:
            break
    return slices


def _shortened(slices: Slices, shorten: Callable[[Doing], Doing], keep: int) -> Slices:
    totals = slices.totals(lambda cell: cell.doing)
    # As in the totals of a walk, a MiB of growth counts as a second.
    kept = _heaviest(slices.doings.values, totals, keep, lambda figures: figures.wall + figures.memory / (1 << 20))
    return slices.regrouped(doing=lambda doing: doing if doing in kept else shorten(doing))


def _outlined(doing: Doing) -> Doing:
    stack = doing.activity.stack
    return doing if places.is_program(stack) else _with_stack(doing, places.outline(stack))


def _essential(doing: Doing) -> Doing:
    stack, state, waits_on, _ = doing.activity
    shorter = stack[:1] if places.is_program(stack) else essence(stack)
    return Doing(doing.node, Activity(shorter, state, waits_on and MANY_OTHERS))


def _lumped(doing: Doing) -> Doing:
    stack = doing.activity.stack
    shorter = (places.program_frame(MANY_OTHERS),) if places.is_program(stack) else (OTHER_STACKS, *stack[-1:])
    return Doing(None, Activity(shorter, doing.activity.state))


def _with_stack(doing: Doing, stack: Stack) -> Doing:
    return Doing(doing.node, doing.activity._replace(stack=stack))
