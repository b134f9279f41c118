"""What each thread and program did in each slice of a run's time, in memory that does not grow with the run.

The totals of a walk say how long a stack lasted, and these say when. A walk does not know the run's length beforehand,
so slices start as short as one sample, and double in length whenever there are too many. No second is lost on the way.
"""

from __future__ import annotations

import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import add
from typing import Generic, NamedTuple, TypeVar

from instrument._recording.scan.totals import Node
from instrument._recording.stacks import places
from instrument._recording.stacks.division import Divided
from instrument._recording.stacks.places import MANY_OTHERS, OTHER_STACKS, Activity, Figures, Stack
from instrument._recording.stacks.reader import essence
from instrument._stacks import origin

T = TypeVar("T")

_SHORTEST_SLICE_NS = 10_000_000
_MOST_SLICES, _MOST_CELLS, _MOST_LANES, _MOST_DOINGS, _MOST_FRAMES = 1200, 120_000, 2000, 8000, 600_000
_MOST_MERGED = 20_000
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


class _Latest(NamedTuple):
    """The cell that a thread last added to."""

    doing: tuple[object, ...]
    start: int
    end: int
    totals: array[float]


class Slicer:
    """Fills `slices` during a walk, and keeps them within their bounds."""

    def __init__(self, *, is_cut: bool = False) -> None:
        self.slices = Slices()
        self.slices.is_cut = is_cut
        self._frames = 0
        self._latest: dict[object, _Latest] = {}
        self._merged: set[Lane] = set()
        """Lanes that were given up stay so. Or thousands of idle threads would each come back, and go again."""

    def add(self, divided: Divided, node: Node, start: int, end: int, figures: Figures) -> None:
        """`figures` are those of the part of `divided` between `start` and `end`."""
        sample = divided.sample
        thread = divided.process, sample.native, sample.thread
        doing = node, sample.stack, sample.state, sample.waits_on
        latest = self._latest.get(thread)
        if latest is not None and latest.start <= start < end <= latest.end and latest.doing == doing:
            # A long wait comes in many pieces, and in a long run most of them fall in the slice of the one before.
            latest.totals[:] = array("d", map(add, latest.totals, figures))
            self.slices.end = max(self.slices.end, end)
            return
        lane = self._lane_of(divided)
        if lane is None:
            return
        if lane in self._merged:
            lane = _shared(lane)
        self._cover(start, end)
        cell = self._spread(
            lane, Doing(node, Activity(sample.stack, sample.state, sample.waits_on)), start, end, figures
        )
        if lane.program is None:
            step = self.slices.step
            self._latest[thread] = _Latest(doing, cell.slice * step, (cell.slice + 1) * step, self.slices.cells[cell])
        self._enforce_bounds()

    def _lane_of(self, divided: Divided) -> Lane | None:
        sample = divided.sample
        if not places.stands_for_a_process(sample.stack):
            return Lane(*divided.process, sample.thread, sample.native)
        if not places.is_program(sample.stack):
            return None  # Nothing is known of a Python process while it has no stack.
        if self.slices.is_cut and not self.slices.cells:
            return None  # Its life is still listed, but without the threads beside it, its share cannot be told.
        return Lane(divided.process[0], program=sample.stack[0][0])

    def _spread(self, lane: Lane, doing: Doing, start: int, end: int, figures: Figures) -> Cell:
        """Divide the figures among the slices that they overlap. Returns the cell in the last of those."""
        slices, step = self.slices, self.slices.step
        known = len(slices.doings.values)
        cell = Cell(start // step, slices.lanes.number(lane), slices.doings.number(doing))
        if cell.doing == known:
            self._frames += len(doing.activity.stack)
        if end <= (cell.slice + 1) * step:
            slices.add(cell, figures)
            return cell
        for at in range(cell.slice, (end - 1) // step + 1):
            overlap = min(end, (at + 1) * step) - max(start, at * step)
            cell = Cell(at, cell.lane, cell.doing)
            slices.add(cell, figures, overlap / (end - start))
        return cell

    def _cover(self, start: int, end: int) -> None:
        slices = self.slices
        slices.start = min(slices.start, start) if slices.cells else start
        slices.end = max(slices.end, end)
        if slices.count > _MOST_SLICES:
            self._replace(slices.regrouped(longer_by=1 << (slices.count // _MOST_SLICES).bit_length()))

    def _enforce_bounds(self) -> None:
        before = slices = self.slices
        if len(slices.lanes.values) > _MOST_LANES:
            slices = _with_fewer_lanes(slices, _MOST_LANES // 2)
        if len(slices.doings.values) > _MOST_DOINGS or self._frames > _MOST_FRAMES:
            slices = _with_fewer_doings(slices, len(slices.doings.values) // 2)
        if len(slices.cells) > _MOST_CELLS:
            slices = slices.within(_MOST_CELLS * 2 // 3)
        if slices is not before:
            self._replace(slices)

    def _replace(self, slices: Slices) -> None:
        if len(self._merged) > _MOST_MERGED:
            self._merged.clear()
        self._merged |= set(self.slices.lanes.values) - set(slices.lanes.values)
        self.slices = slices
        self._frames = sum(len(doing.activity.stack) for doing in slices.doings.values)
        self._latest.clear()


def _shared(lane: Lane) -> Lane:
    return OTHER_THREADS if lane.program is None else OTHER_PROGRAMS


def _with_fewer_lanes(slices: Slices, keep: int) -> Slices:
    totals = slices.totals(lambda cell: cell.lane)
    busiest = heapq.nlargest(keep, totals, key=lambda number: totals[number].clock + totals[number].cpu)
    kept = {slices.lanes.values[number] for number in busiest}
    return slices.regrouped(lane=lambda lane: lane if lane in kept else _shared(lane))


def _with_fewer_doings(slices: Slices, most: int) -> Slices:
    """The lightest lose one detail after another, until there are few enough. Their line is the last to go."""
    totals = slices.totals(lambda cell: cell.doing)
    # As in the totals of a walk, a MiB of growth counts as a second.
    weights = {number: figures.wall + figures.memory / (1 << 20) for number, figures in totals.items()}
    shorter = {number: slices.doings.values[number] for number in weights}
    for shorten in _outlined, _only_its_line, _without_its_call, _without_its_peer, _without_its_path, _lumped:
        merged: dict[Doing, float] = defaultdict(float)
        for number, doing in shorter.items():
            merged[doing] += weights[number]
        if len(merged) <= most:
            break
        kept = set(heapq.nlargest(most // 2, merged, key=merged.__getitem__))
        shorter = {number: doing if doing in kept else shorten(doing) for number, doing in shorter.items()}
    return slices.regrouped(doing={slices.doings.values[number]: doing for number, doing in shorter.items()}.get)


def _outlined(doing: Doing) -> Doing:
    stack = doing.activity.stack
    return doing if places.is_program(stack) else _with_stack(doing, places.outline(stack))


def _only_its_line(doing: Doing) -> Doing:
    """With the call that the line made, and the frames that tell what kind of thread it is."""
    stack = doing.activity.stack
    if places.is_program(stack):
        return _with_stack(doing, stack[:1])
    shorter = essence(stack)
    own = origin.own_frame(shorter[::-1])
    return _with_stack(doing, shorter if own is None else shorter[max(0, len(shorter) - own - 2) :])


def _without_its_call(doing: Doing) -> Doing:
    stack = doing.activity.stack
    own = origin.own_frame(stack[::-1])
    return doing if own is None else _with_stack(doing, stack[len(stack) - own - 1 :])


def _without_its_peer(doing: Doing) -> Doing:
    return Doing(doing.node, doing.activity._replace(waits_on=None))


def _without_its_path(doing: Doing) -> Doing:
    return Doing(None, doing.activity)


def _lumped(doing: Doing) -> Doing:
    stack = doing.activity.stack
    shorter = (places.program_frame(MANY_OTHERS),) if places.is_program(stack) else (OTHER_STACKS, *stack[-1:])
    return Doing(None, Activity(shorter, doing.activity.state))


def _with_stack(doing: Doing, stack: Stack) -> Doing:
    return Doing(doing.node, doing.activity._replace(stack=stack))
