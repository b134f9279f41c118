"""What the kernel's peak marks tell of the memory that processes took and gave back between two readings.

A process's mark is the most that it has ever had resident. So a spike shows only if it has moved the mark. The sampler
and a task's edges both find spikes by the one rule here.
"""

from __future__ import annotations

from typing import NamedTuple

from instrument._kernel.tree import Descendants

# The mark comes from coarser counters than the resident size.
_SLACK = 4 << 20

PeakMarks = dict[tuple[int, int], int]
"""The mark of each process, by its pid and its start."""


class Level(NamedTuple):
    """One process at one reading, in bytes."""

    resident: int
    mark: int


NEWBORN = Level(0, 0)


def spike(before: Level, after: Level) -> int:
    """How far the process went above what it held at both readings, or 0 where that cannot be told."""
    if after.mark == before.mark:
        return 0
    above = after.mark - max(before.resident, after.resident)
    return above if above > _SLACK else 0


def largest_spike(
    before: Descendants | None, marks_before: PeakMarks, after: Descendants, marks_after: PeakMarks, root_peak: int
) -> int:
    """Of any one descendant that is still alive. Nothing tells whether two spikes came at once, so they do not add."""
    risen = {key for key, _ in marks_after.items() - marks_before.items()}
    if not risen:
        return 0
    earlier = {(state.pid, state.start): state for state in before.alive} if before else {}
    largest = 0
    for state in after.alive:
        key = state.pid, state.start
        if key not in risen:
            continue
        if key in earlier:
            # With no earlier mark, this one may be older than the first reading.
            start = Level(earlier[key].resident, marks_before.get(key, marks_after[key]))
        elif not state.forked:
            start = NEWBORN
        elif state.pid in after.branches:
            start = Level(root_peak, 0)  # A fork starts out with its parent's pages.
        else:
            continue  # It is a fork of a descendant, whose size at that moment is not known.
        largest = max(largest, spike(start, Level(state.resident, marks_after[key])))
    return largest
