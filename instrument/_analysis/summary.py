"""A run as a tree, with one node for each distinct path of span names."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress

from instrument._analysis import clocks, totals
from instrument._analysis.table import Table
from instrument._journal.model import Process, Span
from instrument._journal.run import Progress, Run
from instrument._journal.usage import Usage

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
    """Nanoseconds that were added to the times of a process whose host's clock is off, by the process's id.

    They are in `table` already. Add them to the times of samples and marks.
    """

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
    wanted = set(table.parents)
    # Ids are looked up only for the spans that are parents, which are mostly few.
    row_of = {table.ids[row]: row for row in compress(range(len(table)), map(wanted.__contains__, table.ids))}
    row_of.pop(0, None)
    shifts = clocks.align(table, row_of)
    root = Node("", None)
    nodes = _place(table, row_of, root)
    _add_times(table, row_of, root, nodes)
    for row in table.errors:
        nodes[row].errors += 1
    for row, span in table.unended.items():
        nodes[row].killed += span.killed
        nodes[row].open += not span.killed
    for node in {nodes[row] for row in table.tasks}:
        node.usage = totals.combine(filter(None, map(table.usage, node.rows)))
    return Summary(run.id, run.folder, table, root, nodes, run.processes, run.dropped, run.problems, row_of, shifts)


def _place(table: Table, row_of: dict[int, int], root: Node) -> list[Node]:
    """A span whose parent is not in the recording goes at the top."""
    names, parents = table.names, table.parents
    node_of: dict[int, Node] = {}
    for span_id in row_of:
        chain: dict[int, None] = {}
        # The last test is for cycles, which repeated ids can make.
        while span_id not in node_of and span_id in row_of and span_id not in chain:
            chain[span_id] = None
            span_id = parents[row_of[span_id]]
        node = node_of.get(span_id, root)
        for link in reversed(chain):
            node = node_of[link] = node.child(names[row_of[link]])
    nodes = []
    for row, name in enumerate(names):
        above = node_of.get(parents[row], root)
        node = above.children.get(name) or above.child(name)
        node.rows.append(row)
        nodes.append(node)
    return nodes


def _add_times(table: Table, row_of: dict[int, int], root: Node, nodes: list[Node]) -> None:
    starts, ends, parents = table.starts, table.ends, table.parents
    # In order of start, each child covers what it reaches beyond its earlier siblings, within its parent.
    reached = {span_id: [starts[row], ends[row], 0] for span_id, row in row_of.items()}
    for row in sorted(range(len(table)), key=starts.__getitem__) if reached else ():
        cover = reached.get(parents[row])
        if cover is not None:
            start, end = starts[row], ends[row]
            if start < cover[0]:
                start = cover[0]
            if end > cover[1]:
                end = cover[1]
            if end > start:
                cover[0] = end
                cover[2] += end - start
    covered: dict[Node, int] = {}
    for span_id, cover in reached.items():
        node = nodes[row_of[span_id]]
        covered[node] = covered.get(node, 0) + cover[2]
    first = {}
    everything = [root, *root.walk()]
    for node in everything:
        total = sum(map(ends.__getitem__, node.rows)) - sum(map(starts.__getitem__, node.rows))
        node.total_time, node.self_time = total / 1e9, (total - covered.get(node, 0)) / 1e9
        first[node] = min(map(starts.__getitem__, node.rows), default=0)
    for node in everything:
        if len(node.children) > 1:
            node.children = dict(sorted(node.children.items(), key=lambda item: first[item[1]]))
