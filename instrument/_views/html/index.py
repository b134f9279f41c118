"""Numbers for the paths, calls and texts by which the page's markup refers to its data."""

from __future__ import annotations

import json
from collections.abc import Hashable

from instrument._analysis.summary import Node
from instrument._journal.model import Span
from instrument._views.html.places import Places
from instrument._views.html.text import clip

_NAME_BUDGET, _MOST_PATHS, _LONGEST_NAME = 500_000, 20_000, 2000


def encode(data: object) -> str:
    """JSON in ASCII, for a script element. "<" is all that could end the element, or open a comment in it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


class Pool:
    """Each distinct value once, within a budget of bytes. Number 0 stands for those that did not fit."""

    def __init__(self, budget: int, rest: Hashable) -> None:
        self._numbers = {rest: 0}
        self._left = budget
        self.overflowed = False

    def number(self, value: Hashable) -> int:
        if value not in self._numbers:
            if (size := len(encode(value)) + 1) > self._left:
                self.overflowed = True
                return 0
            self._left -= size
            self._numbers[value] = len(self._numbers)
        return self._numbers[value]

    @property
    def values(self) -> list[Hashable]:
        return list(self._numbers)


class Index:
    def __init__(self) -> None:
        self.names = Pool(_NAME_BUDGET, "…")
        self.lines = Places()
        self.paths = [(0, 0)]
        """The numbers of each path's parent and name. Path 0 is above the outermost, and stands for those left out."""
        self.numbers: dict[Node, int] = {}
        self.calls: list[tuple[Span, Node]] = []
        """Those that something on the page leads to. They keep a bar and details of their own."""
        self._calls: dict[tuple[int, int], int] = {}

    def path(self, node: Node) -> int:
        new, link = [], node
        while link.parent is not None and link not in self.numbers and len(self.paths) < _MOST_PATHS:
            new.append(link)
            link = link.parent
        above = self.numbers.get(link, 0)
        for link in reversed(new):
            self.paths.append((above, self.names.number(clip(link.name, _LONGEST_NAME))))
            above = self.numbers[link] = len(self.paths) - 1
        return above

    def leads_to(self, span: Span, node: Node) -> str:
        """The attribute of a button that selects this call."""
        if (key := (span.span_id, span.start_time)) not in self._calls:
            self._calls[key] = len(self.calls)
            self.calls.append((span, node))
            self.path(node)
        return f'data-call="{self._calls[key]}"'
