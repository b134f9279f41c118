"""The data from which the page draws states over time, and narrows the flame graph and the lines to a range."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from instrument import _units as units
from instrument._analysis import shares
from instrument._analysis.summary import Summary
from instrument._findings import causes
from instrument._recording.scan.slices import Slices
from instrument._recording.stacks.places import Figures
from instrument._recording.stacks.profile import Cause
from instrument._remote.states import State
from instrument._stacks import origin
from instrument._views.html import counted, flame, threads
from instrument._views.html.counted import Counted
from instrument._views.html.index import Index

_MOST_CELLS = 60_000
# With every budget used up, the data takes about this many bytes. With less room, all the budgets shrink.
_MOST_BYTES, _LEAST_SCALE = 3_500_000, 0.05
# The table of lines numbers only so many places, and single calls need some too.
_MOST_LINES = 1000
_PARTS_OF_A_SLICE = 10_000
"""Times in a cell are whole numbers of these."""
_NO_LINE = -1


def build(summary: Summary, index: Index, zero: int, room: int) -> dict[str, Any] | None:
    """What stacks.js reads, with times in seconds after `zero`. It takes no more than about `room` bytes."""
    scale = max(_LEAST_SCALE, min(1.0, room / _MOST_BYTES))
    tree = flame.Tree(summary, scale)
    if tree.is_empty:
        return None
    slices, bands = threads.bands(summary)
    band_of = {slices.lanes.values[lane]: at for at, lane in enumerate(bands)}
    slices = slices.within(round(scale * _MOST_CELLS))
    totals = slices.totals(lambda cell: cell.doing)
    longest_first = sorted(totals, key=lambda doing: (-totals[doing].clock, -totals[doing].wall))
    added = tree.add([(slices.doings.values[doing], totals[doing]) for doing in longest_first])
    data = tree.prune(index)

    lines, unexplained = _Lines(summary, index), index.lines.program("not explained")
    entries: dict[tuple[object, ...], int] = {}
    entry_of: dict[int, tuple[int, Counted]] = {}
    for doing, found in zip(longest_first, added, strict=True):
        if found is not None:
            stack, box = found
            words, time_part = tree.words.number(stack.words), round(stack.time_part, 3)
            entry = flame.number_of(box), stack.state, words, *lines.numbers(stack), time_part
            entry_of[doing] = entries.setdefault(entry, len(entries)), stack
    first = slices.start // slices.step
    return data | {
        "stateWords": _state_words(),
        "unexplained": unexplained,
        "words": tree.words.values,
        "entries": list(entries),
        "bands": list(bands.values()),
        "cells": _cells(slices, [band_of[lane] for lane in slices.lanes.values], entry_of),
        "step": slices.step / 1e9,
        "firstSlice": (first * slices.step - zero) / 1e9,
        "sampled": [(slices.start - zero) / 1e9, (slices.end - zero) / 1e9] if slices.cells else None,
        "isCut": _lacks_its_start(summary),
    }


def _state_words() -> dict[str, str]:
    """In the order of the legend."""
    words = {state.value: causes.in_words([Cause(state, None, 1.0)]) for state in State}
    return words | {counted.PROGRAM: "another program", counted.UNKNOWN: "state not recorded"}


class _Lines:
    def __init__(self, summary: Summary, index: Index) -> None:
        self._places = index.lines
        self._functions = {(line.file, line.line): line.function for line in shares.of(summary).lines}
        self._asked: set[object] = set()

    def numbers(self, stack: Counted) -> tuple[int, int]:
        """Of its row in the table of lines: plain, and naming the library call that this stack is in."""
        if stack.program is not None:
            number = self._places.program(stack.program) if self._has_room_for(stack.program) else 0
            return number, number
        if stack.charged_to is None or not stack.is_explained:
            return _NO_LINE, _NO_LINE
        function, file, line, _ = stack.charged_to.frame
        where = origin.as_shown(file), line
        function = self._functions.get(where, function)
        call = stack.charged_to.call or None
        plain = self._places.number(*where, function, None) if self._has_room_for((where, None)) else 0
        return plain, self._places.number(*where, function, call) if self._has_room_for((where, call)) else plain

    def _has_room_for(self, key: object) -> bool:
        if len(self._asked) < _MOST_LINES:
            self._asked.add(key)
        return key in self._asked


def _cells(slices: Slices, band_of: list[int], entry_of: dict[int, tuple[int, Counted]]) -> list[list[int]]:
    """For each slice, six numbers at a time: a band, an entry, its wall time, clock, CPU, and KiB of memory growth."""
    first, scale = slices.start // slices.step, _PARTS_OF_A_SLICE * 1e9 / slices.step
    sums: dict[tuple[int, int, int], list[float]] = defaultdict(lambda: [0.0] * 4)
    for (at, lane, doing), numbers in slices.cells.items():
        if doing in entry_of:
            (entry, stack), figures = entry_of[doing], Figures(*numbers)
            weights = figures.wall * scale, stack.clock(figures) * scale, figures.cpu * scale, figures.memory / 1024
            key = at - first, band_of[lane], entry
            sums[key] = [total + weight for total, weight in zip(sums[key], weights, strict=True)]
    cells: list[list[int]] = [[] for _ in range(slices.count)]
    for (at, band, entry), totals in sums.items():
        cells[at] += band, entry, *map(round, totals)
    return cells


def _lacks_its_start(summary: Summary) -> bool:
    """Only for a run whose totals have stacks."""
    slices = summary.slices
    return not slices.cells or (slices.is_cut and slices.start > (summary.start_time or 0))


def notes(summary: Summary, data: dict[str, Any] | None, zero: int) -> list[str]:
    """What the reader should know of the bands, given the `data` that `build` made."""
    if data is None:
        return []
    found = []
    if data["isCut"] and data["sampled"]:
        since = units.duration((summary.slices.start - zero) / 1e9)
        found.append(f"The size cap has removed the states and stacks from before {since}.")
    elif data["isCut"]:
        found.append("The size cap has removed the states and stacks over time.")
    if data["isCut"] and not summary.lost:
        found.append("The lines and the flame graph of the whole run still include them.")
    if data["step"] >= 1:
        step = units.duration(data["step"])
        found.append(f"States are added up in slices of {step}. A page of --since and --until has shorter ones.")
    if any(band.count > 1 for band in data["bands"]):
        found.append("The threads and programs that held the run up least share a band.")
    return found
