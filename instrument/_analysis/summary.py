"""A run as a tree, with one node for each distinct path of span names."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

from instrument._analysis import totals
from instrument._journal.model import Process, Span, facts_of
from instrument._journal.usage import Usage
from instrument._recording.run import Progress, Run
from instrument._recording.table import Table

MAX_DEPTH = 1000
"""Deeper spans count as siblings at this depth."""


class Node:
    """All the spans with one path of names. Times are in seconds."""

    __slots__ = (
        "children",
        "depth",
        "errors",
        "killed",
        "name",
        "open",
        "parent",
        "rows",
        "self_time",
        "total_time",
        "usage",
    )

    def __init__(self, name: str, parent: Node | None) -> None:
        self.name = name
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[str, Node] = {}
        self.rows = array("I")
        self.errors = self.killed = self.open = 0
        self.total_time = 0.0
        self.self_time = 0.0
        """The time during which none of a span's children ran, in any thread or process."""
        self.usage: Usage | None = None

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def path(self) -> tuple[str, ...]:
        names, node = [], self
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        return tuple(reversed(names))

    def child(self, name: str) -> Node:
        above = self if self.depth < MAX_DEPTH or self.parent is None else self.parent
        node = above.children.get(name)
        if node is None:
            node = above.children[name] = Node(name, above)
        return node

    def walk(self) -> Iterator[Node]:
        """The nodes below this one, each before its children, in the order that they first ran."""
        stack = list(reversed(self.children.values()))
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children.values())


@dataclass(frozen=True)
class Summary:
    id: str
    folder: str
    table: Table
    root: Node
    nodes: list[Node]
    """The node of each row of `table`."""
    processes: list[Process]
    dropped: int
    problems: list[str]
    row_of: dict[int, int]
    """The row of each span that is a parent, by its id."""
    shifts: dict[str, int]
    """Nanoseconds that were added to the times of a process whose host's clock is off, by the process's id."""

    @property
    def start_time(self) -> int | None:
        return min(self.table.starts, default=None)

    @property
    def duration(self) -> float:
        return (max(self.table.ends, default=0) - (self.start_time or 0)) / 1e9


def summarize(
    run: Run, progress: Progress | None = None, visit: Callable[[int, Span], None] | None = None, *, marks: bool = False
) -> Summary:
    table = Table(run.spans(marks=marks, progress=progress), visit)
    row_of = table.rows_of_parents()
    shifts = {process.id: shift for process in run.processes if (shift := facts_of(process).shift)}
    root = Node("", None)
    parents = array("i", map(row_of.get, table.parents, repeat(-1)))
    nodes = _place(table.names, parents, root)
    _add_times(table, _covered(table, parents), root)
    for row in table.errors:
        nodes[row].errors += 1
    for row, span in table.unended.items():
        nodes[row].killed += span.killed
        nodes[row].open += not span.killed
    for node in {nodes[row] for row in table.tasks}:
        node.usage = totals.combine(filter(None, map(table.usage, node.rows)))
    return Summary(run.id, run.folder, table, root, nodes, run.processes, run.dropped, run.problems, row_of, shifts)


def _place(names: list[str], parents: array[int], root: Node) -> list[Node]:
    """The node of each row. A span whose parent is not in the recording (row -1) goes at the top."""
    nodes: list[Any] = [None] * len(names) + [root]
    # Backwards, since a parent mostly ends after its children and so has its node by the time that they come.
    for row in range(len(names) - 1, -1, -1):
        above = nodes[parents[row]] or _place_ancestors(parents[row], names, parents, nodes)
        if nodes[row] is None:
            nodes[row] = above.children.get(names[row]) or above.child(names[row])
    del nodes[-1]
    for row, node in enumerate(nodes):
        node.rows.append(row)
    return nodes


def _place_ancestors(row: int, names: list[str], parents: array[int], nodes: list[Any]) -> Any:
    chain: dict[int, None] = {}
    while nodes[row] is None and row not in chain:  # Repeated ids can make a cycle.
        chain[row] = None
        row = parents[row]
    node = nodes[row] or nodes[-1]
    for link in reversed(chain):
        node = nodes[link] = node.child(names[link])
    return node


def _covered(table: Table, parents: array[int]) -> array[int]:
    """For each row, the nanoseconds of its span in which at least one of its children ran."""
    starts, ends = table.starts, table.ends
    covered, reached, last_end = array("q", bytes(8 * len(table))), array("q", ends), array("q", ends)
    disorderly = set()

    def sweep(rows: Iterable[int]) -> None:
        """From the latest end backwards, each child covers what it reaches beyond its later siblings."""
        for row in rows:
            if (parent := parents[row]) >= 0:
                start, end, limit = starts[row], ends[row], reached[parent]
                if end > last_end[parent] < ends[parent]:
                    disorderly.add(parent)
                last_end[parent] = end
                if start < starts[parent]:
                    start = starts[parent]
                if end > limit:
                    end = limit
                if end > start:
                    reached[parent] = start
                    covered[parent] += end - start

    # One process's rows are in order of their end. Only children from several processes need sorting.
    sweep(range(len(table) - 1, -1, -1))
    for parent in disorderly:
        covered[parent], reached[parent] = 0, ends[parent]
    if disorderly:
        again = compress(range(len(table)), map(disorderly.__contains__, parents))
        sweep(sorted(again, key=ends.__getitem__, reverse=True))
    return covered


def _add_times(table: Table, covered: array[int], root: Node) -> None:
    first = {}
    everything = [root, *root.walk()]
    for node in everything:
        total = sum(map(table.ends.__getitem__, node.rows)) - sum(map(table.starts.__getitem__, node.rows))
        node.total_time, node.self_time = total / 1e9, (total - sum(map(covered.__getitem__, node.rows))) / 1e9
        first[node] = min(map(table.starts.__getitem__, node.rows), default=0)
    for node in everything:
        if len(node.children) > 1:
            node.children = dict(sorted(node.children.items(), key=lambda item: first[item[1]]))
