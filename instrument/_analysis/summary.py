"""A run as a tree, with one node for each distinct path of span names."""

from __future__ import annotations

import copy
import functools
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

from instrument._journal.model import Process, Span, facts_of
from instrument._recording import selection
from instrument._recording.journal import Journal
from instrument._recording.processes import ProcessTree
from instrument._recording.run import Progress, Run
from instrument._recording.scan import loss
from instrument._recording.scan.totals import Node
from instrument._recording.table import Table
from instrument._recording.window import WHOLE_RUN, Window

__all__ = ["Node", "Summary", "summarize"]

Visit = Callable[[int, Span], None]


class _Rows(NamedTuple):
    table: Table
    nodes: list[Node]
    row_of: dict[int, int]


@dataclass(eq=False)
class Summary:
    """Totals of the whole run, past the size cap too. Only `table`, `nodes` and `row_of` need a row for each span."""

    id: str
    folder: str
    root: Node
    window: Window
    journals: list[Journal]
    """Those of the programs, read to their end."""
    processes: list[Process]
    unended: dict[Span, Node]
    """The spans that were killed or are still open."""
    all_unended: dict[Span, Node]
    """Also those outside the window's path."""
    ends: dict[str, int]
    peaks: dict[str, int]
    """By a process's id, the end of its last span and the highest peak of its tasks."""
    dropped: int
    """Spans that cannot be seen one by one."""
    uncounted: int
    """Those that the totals lack as well."""
    lost: list[str]
    """Why the totals lack something, if they do."""
    detail_since: int | None
    """If the size cap has removed single calls, the moment from which all are there."""
    problems: list[str]
    shifts: dict[str, int]
    """Nanoseconds that were added to the times of a process whose host's clock is off, by the process's id."""
    _run: Run = field(repr=False)
    _top: Node = field(repr=False)
    """The root of all paths. Under a path, `root` has only that."""

    def __post_init__(self) -> None:
        nodes = [node for node in self.root.walk() if node.count]
        self.count = sum(node.count for node in nodes)
        self.engine_tasks = sum(node.engine_tasks for node in nodes)
        self.start_time = min((node.first_start for node in nodes), default=None)
        self.end_time = max((node.last_end for node in nodes), default=None)
        self.duration = ((self.end_time or 0) - (self.start_time or 0)) / 1e9

    @functools.cached_property
    def tree(self) -> ProcessTree:
        return ProcessTree(self.folder, self.journals, self.all_unended)

    @functools.cached_property
    def _rows(self) -> _Rows:
        return self._read_rows(self._run.spans())

    def _read_rows(self, spans: Iterable[Span], visit: Visit | None = None) -> _Rows:
        if self.window.is_timed:
            spans = (span for span in spans if self.window.overlaps(span.start_time, span.end_time))
        rows = _place(Table(spans, visit), self._top)
        if self.root is not self._top:
            inside = set(self.root.walk())
            kept = {rows.table.ids[row]: node for row, node in enumerate(rows.nodes) if node in inside}
            table = Table(span for span in self._run.spans() if span.span_id in kept)
            rows = _Rows(table, [kept[span_id] for span_id in table.ids], table.rows_of_parents())
        self._share_processes(rows.table)
        return rows

    def _share_processes(self, table: Table) -> None:
        """The table comes from a reading of its own, and a live run may have gained processes by then."""
        own = {process.id: process for process in self.processes}
        table.stretches = [(own.setdefault(process.id, process), rows) for process, rows in table.stretches]
        self.processes = list(own.values())
        for row, span in table.unended.items():
            table.unended[row] = span = copy.copy(span)
            span.process = own[span.process.id]

    @property
    def table(self) -> Table:
        """The single calls that are left. They are read on first use, which takes far longer than the totals."""
        return self._rows.table

    @property
    def nodes(self) -> list[Node]:
        """The node of each row of `table`."""
        return self._rows.nodes

    @property
    def row_of(self) -> dict[int, int]:
        """The row of each span that is a parent, by its id."""
        return self._rows.row_of


def summarize(
    run: Run,
    progress: Progress | None = None,
    visit: Visit | None = None,
    *,
    marks: bool = False,
    window: Window = WHOLE_RUN,
) -> Summary:
    """With `visit`, the table is read at once, and each span is shown to it."""
    walk = run.walk(window, None if visit else progress)
    root = top = walk.root
    lost = loss.assess(walk)
    _tidy(top)
    unended = walk.unended
    if window.under is not None:
        root = Node("", None)
        root.children = {"/".join(node.path): node for node in selection.tops(top, window)}
        if not root.children:
            raise selection.no_such_path(top, window)
        inside = set(root.walk())
        unended = {span: node for span, node in unended.items() if node in inside}
    sources = walk.sources
    summary = Summary(
        id=run.id,
        folder=run.folder,
        root=root,
        window=window,
        journals=list(sources),
        processes=[source.process for source in sources],
        unended=unended,
        all_unended=walk.unended,
        ends={source.name: source.cursor.last_end for source in sources if source.cursor.last_end},
        peaks={source.name: int(source.cursor.peak) for source in sources if source.cursor.peak},
        dropped=lost.dropped,
        uncounted=lost.uncounted,
        lost=lost.causes,
        detail_since=lost.detail_since,
        problems=[*run.problems, *(each for source in sources for each in source.problems if each not in run.problems)],
        shifts={source.name: shift for source in sources if (shift := facts_of(source.process).shift)},
        _run=run,
        _top=top,
    )
    if visit is not None:
        summary._rows = summary._read_rows(run.spans(marks=marks, progress=progress), visit)
    return summary


def _tidy(root: Node) -> None:
    """Remove the paths that got no calls, and put the others in the order that they first ran."""
    for node in reversed([root, *root.walk()]):
        if node.children:
            kept = (child for child in node.children.values() if child.count or child.children)
            node.children = {child.name: child for child in sorted(kept, key=lambda child: child.first_start)}
            if not node.count:
                node.first_start = min((child.first_start for child in node.children.values()), default=0)


def _place(table: Table, root: Node) -> _Rows:
    """A span whose parent is not in the table (row -1) goes at the top. A path without totals gets a node apart."""
    row_of, names = table.rows_of_parents(), table.names
    parents = array("i", map(row_of.get, table.parents, repeat(-1)))
    nodes: list[Any] = [None] * len(names) + [root]
    apart = functools.cache(Node)

    def child(above: Node, name: str) -> Node:
        above = above.holder()
        return above.children.get(name) or apart(name, above)

    # Backwards, since a parent mostly ends after its children and so has its node by the time that they come.
    for row in range(len(names) - 1, -1, -1):
        if (above := nodes[parents[row]]) is not None and nodes[row] is None:
            nodes[row] = above.children.get(names[row]) or child(above, names[row])
            continue
        chain: dict[int, None] = {}
        while nodes[row] is None and row not in chain:  # Repeated ids can make a cycle.
            chain[row] = None
            row = parents[row]
        node = nodes[row] or root
        for link in reversed(chain):
            node = nodes[link] = child(node, names[link])
    return _Rows(table, nodes[:-1], row_of)
