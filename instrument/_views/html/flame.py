"""The functions' section, and the data that flame.js draws: one tree of paths and frames, and each path's lines."""

from __future__ import annotations

import functools
import heapq
from typing import Any

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.summary import Node, Summary
from instrument._findings import shares
from instrument._findings.labels import label, label_of
from instrument._recording.stacks import profile
from instrument._recording.stacks.profile import Profile, Weighted
from instrument._stacks import origin
from instrument._stacks.origin import Frame
from instrument._views.html.index import Index, Pool
from instrument._views.html.text import clip, section

Row = tuple[str, str, str, float]
"""A line's label, its figure, a remark, and its share of the whole."""

_MOST_BOXES, _MOST_LINES, _MOST_GROWTH, _MOST_STACKS = 8000, 8, 5, 200_000
_LABEL_BUDGET, _LINES_BUDGET, _LEAST_GROWTH = 300_000, 300_000, 1 << 20
_SPAN, _OWN, _LIBRARY = range(3)


class _Box:
    def __init__(self, parent: _Box | None, name: str, kind: int) -> None:
        self.parent, self.name, self.kind = parent, name, kind
        self.children: dict[object, _Box] = {}
        self.weights = [0.0, 0.0, 0.0]
        """Time, CPU time and memory growth, its children's included."""


def render(summary: Summary) -> str:
    if not functions.of(summary).samples:
        return ""
    measures = "".join(
        f'<button data-measure="{at}" aria-pressed="{str(not at).lower()}">{name}</button>'
        for at, name in enumerate(("Time", "CPU", "Memory growth"))
    )
    return section(
        "functions",
        "Functions",
        'Sampled. <i class="swatch c0"></i>span <i class="swatch c1"></i>your code <i class="swatch c8"></i>library',
        '<p id="scope"></p><div id="flame" tabindex="0" role="application" aria-label="Flame graph. '
        'The arrow keys move, Enter zooms in, and Escape zooms out."></div>'
        '<p id="box" class="hint" aria-live="polite"></p>'
        '<div class="columns"><div><h3>Hottest lines</h3><div id="hottest"></div></div>'
        '<div><h3>Where memory grew</h3><div id="growth"></div></div></div>',
        f'<div class="controls">{measures}<button id="all-paths" disabled>Whole run</button></div>',
    )


def hottest(found: Profile, most: int = _MOST_LINES) -> tuple[Row, ...]:
    whole = found.time or 1.0
    return tuple(
        (
            clip(label_of(line), 200),
            units.duration(line.self_time),
            f"CPU {units.duration(line.cpu_time)}",
            round(line.self_time / whole, 3),
        )
        for line in found.lines[:most]
        if line.self_time >= 0.01 * whole
    )


def _of_the_run(summary: Summary) -> tuple[Row, ...]:
    """The terminal's rows, with the same shares."""
    return tuple(
        (clip(row.label, 200), units.duration(row.time), f"CPU {units.duration(row.cpu_time)}", round(row.share, 3))
        for row in shares.rows(summary)
    )


def _growth(found: Profile) -> tuple[Row, ...]:
    whole = sum(line.memory_growth for line in found.lines)
    return tuple(
        (clip(label_of(line), 200), units.size(line.memory_growth), "", round(line.memory_growth / whole, 3))
        for line in heapq.nlargest(_MOST_GROWTH, found.lines, key=lambda line: line.memory_growth)
        if line.memory_growth >= _LEAST_GROWTH
    )


def build(summary: Summary, index: Index) -> dict[str, Any] | None:
    """For the paths that `index` has by now. Path 0 is the whole run."""
    found = functions.of(summary)
    if not found.samples:
        return None
    boxes, tops = _tree(summary)
    wholes = [weight or 1.0 for weight in boxes[0].weights]
    selectable = {tops[node]: number for node, number in index.numbers.items() if node in tops}
    # A parent weighs at least as much as its child and comes earlier, so no box loses its parent.
    kept = set(heapq.nlargest(_MOST_BOXES, boxes, key=lambda box: max(map(float.__truediv__, box.weights, wholes))))
    numbers: dict[_Box | None, int] = {None: -1}
    labels = Pool(_LABEL_BUDGET, "…")
    rows: list[list[float]] = []
    for box in boxes:
        if box in kept or box in selectable:
            numbers[box] = len(rows)
            weights = (float(f"{weight:.5g}") for weight in box.weights)
            rows.append([numbers.get(box.parent, 0), labels.number(box.name), box.kind, *weights])
    lines = Pool(_LINES_BUDGET, None)
    lines_of = {0: lines.number((_of_the_run(summary), _growth(found.run)))}
    left = _MOST_STACKS
    for node in sorted(filter(tops.__contains__, index.numbers), key=lambda node: -tops[node].weights[0]):
        below = [sample for each in node.walk() for sample in found.by_path.get(each, ())]
        if (left := left - len(below)) < 0:
            break
        inside = profile.profile([*found.by_path.get(node, ()), *below]) if below else found.in_path(node)
        lines_of[index.numbers[node]] = lines.number((hottest(inside), _growth(inside)))
    return {
        "boxes": rows,
        "labels": labels.values,
        "tops": {0: 0} | {number: numbers[box] for box, number in selectable.items()},
        "lines": lines.values,
        "linesOf": lines_of,
    }


@functools.lru_cache(maxsize=1 << 16)
def _describe(frame: Frame) -> tuple[str, int] | None:
    """The user's code has a box for each line, and a library one for each function. Python's importer has none."""
    name, file, line, first_line = frame
    if (library := origin.library(file)) is None:
        return label(name, file, line), _OWN
    return None if library in ("importlib", "runpy") else (label(name, file, first_line), _LIBRARY)


def _tree(summary: Summary) -> tuple[list[_Box], dict[Node, _Box]]:
    """All boxes, each after its parent, and the box of each path that has samples in or below it."""
    found = functions.of(summary)
    boxes = [_Box(None, "whole run", _SPAN)]
    tops = {summary.root: boxes[0]}

    def child(box: _Box, key: object, name: str, kind: int) -> _Box:
        if key not in box.children:
            box.children[key] = _Box(box, name, kind)
            boxes.append(box.children[key])
        return box.children[key]

    def add(box: _Box, sample: Weighted) -> None:
        for described in filter(None, map(_describe, reversed(sample.place.frames))):
            if described != (box.name, box.kind):  # Recursion is one box.
                box = child(box, described, *described)
        box.weights[0] += sample.busy
        box.weights[1] += sample.cpu
        box.weights[2] += max(0, sample.memory)

    for node in summary.root.walk():
        tops[node] = child(tops.get(node.parent or node, boxes[0]), node, clip(node.name), _SPAN)
    for node, samples in found.by_path.items():
        for sample in samples:
            add(tops[node], sample)
    for box in reversed(boxes):
        if box.parent is not None:
            box.parent.weights = list(map(float.__add__, box.parent.weights, box.weights))
    used = [boxes[0], *(box for box in boxes[1:] if any(box.weights))]
    return used, {node: box for node, box in tops.items() if any(box.weights)}
