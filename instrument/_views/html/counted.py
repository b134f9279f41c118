"""Says how the report counts each stack, so that the flame graph and a range of the timeline count it the same way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import functions, shares
from instrument._analysis.summary import Node, Summary
from instrument._findings import causes
from instrument._recording.scan.slices import Doing
from instrument._recording.stacks import places
from instrument._recording.stacks.places import Figures, Place
from instrument._recording.stacks.profile import Cause, Weighted

PROGRAM, UNKNOWN = "program", "unknown"
"""Beside a thread's states: of a process that is not Python, and of a sample that has none."""


class Counted(NamedTuple):
    """One stack in one state, in one path of spans."""

    node: Node
    place: Place | None
    """For a program, that of the line which waits for it, if that is known."""
    program: str | None
    state: str
    words: str
    """Such as "waiting for 127.0.0.1:5432"."""
    charged_to: Place | None
    time_part: float
    """How much of its wall time counts as its line's time. That of an idle thread does not."""
    is_divided: bool

    @property
    def is_explained(self) -> bool:
        return self.charged_to is None or self.charged_to.frame != places.OTHER_STACKS

    def clock(self, figures: Figures) -> float:
        """The seconds of the run that these figures of it account for."""
        if not self.is_explained:
            return 0.0
        return figures.clock if self.is_divided else figures.wall * self.time_part


def _kind(sample: Weighted) -> object:
    return sample.place, sample.state, sample.waits_on, sample.in_span


def count(summary: Summary, totals: Sequence[tuple[Doing, Figures]]) -> list[Counted | None]:
    """One for each of the totals. None for what has no frames, which the report leaves unexplained."""
    is_divided, is_span = shares.has_division(summary), functions.of(summary).is_span
    samples: dict[int, Weighted] = {}
    for at, ((node, activity), figures) in enumerate(totals):
        place = None if places.stands_for_a_process(activity.stack) else places.place(activity.stack)
        if place is not None:
            samples[at] = Weighted.of(place, activity, figures, in_span=is_span(node or summary.root))

    walls: dict[object, float] = defaultdict(float)
    for sample in samples.values():
        walls[_kind(sample)] += sample.wall
    times: dict[object, float] = defaultdict(float)
    charged_to: dict[Place, Place] = {}
    for charge in shares.charges_of(summary, list(samples.values())):
        times[_kind(charge.sample)] += charge.time
        charged_to[charge.sample.place] = charge.place

    def counted(at: int, doing: Doing) -> Counted | None:
        node, stack = doing.node or summary.root, doing.activity.stack
        if places.is_program(stack):
            return Counted(node, places.place(stack[1:]), stack[0][0], PROGRAM, "", None, 0.0, is_divided)
        if at not in samples:
            return None
        sample = samples[at]
        state, words = UNKNOWN, ""
        if sample.state is not None:
            state, words = sample.state.value, causes.in_words([Cause(sample.state, sample.waits_on, 1.0)])
        time_part = times[_kind(sample)] / (walls[_kind(sample)] or 1.0)
        line = charged_to.get(sample.place, sample.place)
        return Counted(node, sample.place, None, state, words, line, time_part, is_divided)

    return [counted(at, doing) for at, (doing, _) in enumerate(totals)]
