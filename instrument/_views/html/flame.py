"""The flame graph's section, and its tree of span paths and frames, which also holds the timeline's stacks."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from instrument._analysis import shares
from instrument._analysis.summary import Node, Summary
from instrument._findings.labels import label, label_at
from instrument._recording.scan.slices import Doing
from instrument._recording.stacks.places import OTHER_STACKS, Figures
from instrument._recording.window import WHOLE_RUN
from instrument._stacks import origin
from instrument._stacks.origin import Frame
from instrument._views.html import counted
from instrument._views.html.counted import Counted
from instrument._views.html.index import Index, Pool
from instrument._views.html.text import clip, section, whole

_MOST_BOXES, _LABEL_BUDGET, _WORDS_BUDGET = 10_000, 350_000, 100_000
# The kinds of box, as in stacks.js.
_SPAN, _OWN, _LIBRARY, _PROGRAM = range(4)
_MEASURES = {"time": "Time", "cpu": "CPU", "memory": "Memory growth"}


def way_back(summary: Summary, name: str) -> str:
    """A button that ends every choice of a time or a path."""
    words = "Whole run" if summary.window == WHOLE_RUN else "Show all"
    return f'<button id="{name}" data-whole disabled>{words}</button>'


def render(summary: Summary) -> str:
    measures = "".join(
        f'<button data-measure="{name}" aria-pressed="{str(name == "time").lower()}">{title}</button>'
        for name, title in _MEASURES.items()
    )
    return section(
        "functions",
        "Flame graph",
        "Callers are above what they call, and your own code is bold. A box has the colour of its main state.",
        '<p id="scope" class="scope"></p><ul id="flame-legend" class="legend"></ul>'
        '<div><div id="flame" tabindex="0" role="application" aria-label="Flame graph. '
        'The arrow keys move, Enter zooms in, and Escape zooms out."></div><p id="box" aria-live="polite"></p></div>',
        f'<div class="controls">{measures}{way_back(summary, "all-paths")}</div>',
    )


class Box:
    def __init__(self, parent: Box | None, name: str, kind: int) -> None:
        self.parent, self.name, self.kind = parent, name, kind
        self.children: dict[object, Box] = {}
        self.importance = 0.0
        """Of the stacks that pass through it. Where there are too many boxes, the least important go."""
        self.number: int | None = None


class Tree:
    """Add every stack, then `prune`, and only then ask for numbers."""

    def __init__(self, summary: Summary, scale: float) -> None:
        """`scale` is the part of its budgets that the page has room for."""
        self._summary, self._scale = summary, scale
        self._boxes = [Box(None, whole(summary), _SPAN)]
        """Each comes after its parent."""
        self._of_path = {summary.root: self._boxes[0]}
        for node in summary.root.walk():
            above = self._of_path.get(node.parent or node, self._boxes[0])
            self._of_path[node] = self._child(above, node, clip(node.name), _SPAN)
        self.words = Pool(round(scale * _WORDS_BUDGET), "")
        nodes = summary.root, *summary.root.walk()
        totals = [(Doing(node, each), Figures(*numbers)) for node in nodes for each, numbers in node.stacks.items()]
        self._of_the_run = [
            (*added, figures) for added, (_, figures) in zip(self.add(totals), totals, strict=True) if added
        ]

    @property
    def is_empty(self) -> bool:
        return not self._of_the_run

    def _child(self, box: Box, key: object, name: str, kind: int) -> Box:
        if key not in box.children:
            box.children[key] = Box(box, name, kind)
            self._boxes.append(box.children[key])
        return box.children[key]

    def add(self, totals: Sequence[tuple[Doing, Figures]]) -> list[tuple[Counted, Box] | None]:
        """For each of the totals, how it is counted and the box at the end of its stack."""
        sums = [sum(column) or 1.0 for column in zip(*(figures for _, figures in totals), strict=True)]
        added: list[tuple[Counted, Box] | None] = []
        for stack, (_, figures) in zip(counted.count(self._summary, totals), totals, strict=True):
            if stack is None:
                added.append(None)
                continue
            box = self._box_of(stack)
            box.importance += max(figure / total for figure, total in zip(figures, sums, strict=True))
            added.append((stack, box))
        return added

    def _box_of(self, stack: Counted) -> Box:
        box = self._of_path[stack.node]
        for described in filter(None, map(_describe, reversed(stack.place.qualified if stack.place else ()))):
            if described != (box.name, box.kind):  # Recursion is one box.
                box = self._child(box, described, *described)
        if stack.program is not None:
            box = self._child(box, stack.program, clip(stack.program), _PROGRAM)
        return box

    def prune(self, index: Index) -> dict[str, Any]:
        """The data for stacks.js, with a box for each path that `index` has by now. Path 0 is the whole run."""
        for box in reversed(self._boxes):
            if box.parent is not None:
                box.parent.importance += box.importance
        used = [box for box in self._boxes if box.importance or box.parent is None]
        # A parent is at least as important as its child and comes earlier, so no box loses its parent.
        kept = set(heapq.nlargest(round(self._scale * _MOST_BOXES), used, key=lambda box: box.importance))
        paths: dict[Node, int] = {node: path for node, path in index.numbers.items() if node in self._of_path}
        kept.update(self._of_path[node] for node in paths)
        labels = Pool(round(self._scale * _LABEL_BUDGET), "…")
        for box in sorted(filter(kept.__contains__, used), key=lambda box: -box.importance):
            labels.number(box.name)  # The most important have the first claim on the budget.
        rows: list[tuple[int, int, int]] = []
        for box in filter(kept.__contains__, used):
            box.number = len(rows)
            rows.append((-1 if box.parent is None else number_of(box.parent), labels.number(box.name), box.kind))
        tops = {path: self._of_path[node].number for node, path in paths.items() if self._of_path[node].importance}
        return {
            "boxes": rows,
            "labels": labels.values,
            "tops": {0: 0} | tops,
            "duration": shares.of(self._summary).duration,
            "isOfOnePath": self._summary.window.under is not None,
            "run": self._weights(),
        }

    def _weights(self) -> list[list[object]]:
        """Of the whole run, folded totals included: for each box and state, its clock, time, CPU and memory growth."""
        totals: dict[tuple[int, str, int], list[float]] = defaultdict(lambda: [0.0] * 4)
        for stack, box, figures in sorted(self._of_the_run, key=lambda each: -each[2].wall):
            weights = stack.clock(figures), figures.wall * stack.time_part, figures.cpu, max(0, figures.memory)
            if any(weights):
                key = number_of(box), stack.state, self.words.number(stack.words)
                totals[key] = [total + weight for total, weight in zip(totals[key], weights, strict=True)]
        return [[*key, *(float(f"{weight:.5g}") or 0 for weight in weights)] for key, weights in totals.items()]


def number_of(box: Box) -> int:
    """A box that was pruned counts as its nearest caller that was not."""
    while box.number is None and box.parent is not None:
        box = box.parent
    return box.number or 0


@functools.lru_cache(maxsize=1 << 16)
def _describe(frame: Frame) -> tuple[str, int] | None:
    """The user's code has a box for each line, and a library one for each function. Python's importer has none."""
    name, file, line, first_line = frame
    if frame == OTHER_STACKS:
        return name, _LIBRARY
    if (library := origin.library(file)) is None:
        return label_at(origin.plain_name(name), file, line, None), _OWN
    return None if library in ("importlib", "runpy") else (label(name, file, first_line), _LIBRARY)
