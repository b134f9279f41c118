"""A run as a tree, with one node for each distinct path of span names."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeVar

from instrument._journal import layout
from instrument._journal.model import Process, Span, facts_of
from instrument._recording import selection
from instrument._recording.clocks import Shifts
from instrument._recording.journal import Journal
from instrument._recording.movement import timeline
from instrument._recording.movement.pauses import Movement
from instrument._recording.processes import ProcessTree
from instrument._recording.run import Progress, Run
from instrument._recording.scan import loss, walk
from instrument._recording.scan.slices import Doing, Slicer, Slices
from instrument._recording.scan.totals import OTHER, Node
from instrument._recording.scan.walk import Lessons, Options, Walk
from instrument._recording.stacks import tracks
from instrument._recording.stacks.tracks import Tracks
from instrument._recording.table import RowOptions, Table
from instrument._recording.window import WHOLE_RUN, Window

__all__ = ["Node", "Summary", "once_per_summary", "summarize"]

T = TypeVar("T")


@dataclass(eq=False)
class Summary:
    """Totals of the whole run, past the size cap too. Only `table` and `batches` need a row for each span."""

    id: str
    folder: str
    root: Node
    window: Window
    journals: list[Journal]
    """Those of the programs, read to their end."""
    processes: list[Process]
    retired_processes: int
    """How many more there were. A job with thousands of workers keeps only a count of most."""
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
    _walk: Walk = field(repr=False)

    def __post_init__(self) -> None:
        nodes = [node for node in self.root.walk() if node.count]
        self.count = sum(node.count for node in nodes)
        self.engine_tasks = sum(node.engine_tasks for node in nodes)
        self.rare_calls = sum(node.count for node in nodes if node.is_rare and node.name == OTHER)
        """Those that are added up in an "(other)"."""
        self.start_time = min((node.first_start for node in nodes), default=None)
        self.end_time = max((node.last_end for node in nodes), default=None)
        self.duration = ((self.end_time or 0) - (self.start_time or 0)) / 1e9

    @functools.cached_property
    def run_start(self) -> int:
        """The moment from which times are counted, in nanoseconds since the epoch. A window does not move it."""
        if self.window == WHOLE_RUN:
            return self.start_time or 0
        # The task of `instrument run` is the first span, and a call keeps its own start when the window cuts it.
        outermost = (span for node in self._walk.root.children.values() for span in node.slowest)
        if starts := [span.start_time for span in outermost if facts_of(span.process).wrapper]:
            return min(starts)
        # Any other first span may lie outside the window, but the recording was made as it began.
        began = layout.read_count(os.path.join(self.folder, layout.MARKER), "started")
        return min(filter(None, (began, self.start_time)), default=0)

    @property
    def stack_rate(self) -> float | None:
        """How many times a second stacks were really read."""
        sampling = self._walk.feed.sampling()
        return sampling.rounds / sampling.sampled_ns * 1e9 if sampling.sampled_ns else None

    @property
    def was_live(self) -> bool:
        """Some process may have gone on recording since the run was read."""
        return any(process.state in ("running", "unknown") for process in self.processes)

    @property
    def clock_shifts(self) -> Shifts:
        """For reading any of the run's journals by the same clock."""
        return self._walk.shifts

    @functools.cached_property
    def tree(self) -> ProcessTree:
        return ProcessTree(self.folder, self.journals, self.all_unended, self.retired_processes)

    @functools.cached_property
    def tracks(self) -> Tracks:
        """This takes a second pass over the stacks."""
        return tracks.read(self.folder, self.clock_shifts, self.window)

    @functools.cached_property
    def movement(self) -> Movement:
        """When the whole run moved and stalled, whatever the window."""
        return timeline.of_run(self.folder, self.tree, self.shifts)

    @functools.cached_property
    def table(self) -> Table:
        """The single calls that are left. Unless `summarize` was asked for rows, the run is read again for them."""
        return self._read_table(RowOptions())

    @functools.cached_property
    def slices(self) -> Slices:
        """When each of the stacks that are left was seen. Unless `summarize` was asked, the run is read again."""
        window = self.window
        if self.was_live:
            # The totals know nothing of what has been sampled since.
            known_until = max((host.written_until for host in self._walk.feed.hosts), default=0)
            window = window._replace(until=min(window.until, known_until or window.until))
        return self._slices_of(self._run.walk(Options(window, RowOptions(slices=True), detail_only=True)))

    def _slices_of(self, done: Walk) -> Slices:
        """With this summary's nodes, and only under the window's path."""
        inside = set(self.root.walk())

        def moved(doing: Doing) -> Doing | None:
            node = None if doing.node is None else self._walk.counterpart(doing.node)
            if node in inside:
                return doing._replace(node=node)
            return doing._replace(node=self.root) if self.window.under is None else None

        return (done.feed.slicer or Slicer()).slices.regrouped(doing=moved)

    @property
    def nodes(self) -> list[Node]:
        """The node of each row of `table`."""
        return self.table.nodes

    @property
    def row_of(self) -> dict[int, int]:
        """The row of each span that is a parent, by its id."""
        return self.table.row_of_parent

    def _read_table(self, rows: RowOptions) -> Table:
        detail = self._run.walk(Options(self.window, rows, detail_only=True))
        own = {process.id: process for process in self.processes}
        for each in detail.sources.values():
            # This walk may know a process, a thread or damage that the totals do not: they may be folded, or older.
            process = each.journal.process
            own.setdefault(process.id, process).threads.update(process.threads)
            self.problems += [problem for problem in each.journal.problems if problem not in self.problems]
        self.processes = list(own.values())
        detail.table.move_to(self._walk.counterpart, lambda process: own.get(process.id, process))
        if rows.slices:
            self.slices = self._slices_of(detail)
        return self._under_the_path(detail.table)

    def batches(self, progress: Progress | None = None) -> Iterator[Table]:
        """The rows of `table` a few at a time, in memory that does not grow with the run.

        Their nodes are another walk's, so they are good for their names and paths only.
        """
        options = Options(self.window, detail_only=True)
        # A row cannot be taken back, so the walk that gives the rows must know beforehand where each belongs.
        lessons: Lessons = self._walk.lessons
        if self._walk.resumed:
            lessons = walk.repeat(lambda learned: self._run.start_walk(options, learned)).lessons
        rows = self._run.start_walk(options._replace(rows=RowOptions()), lessons, progress)
        for batch in rows.batches():
            yield self._under_the_path(batch)
        yield self._under_the_path(rows.close_unended())

    def _under_the_path(self, table: Table) -> Table:
        if self.window.under is None:
            return table
        inside = set(self.root.walk())
        wanted = {node for node in set(table.nodes) if self._walk.counterpart(node) in inside}
        return table.select(list(compress(range(len(table)), map(wanted.__contains__, table.nodes))))


def once_per_summary(compute: Callable[[Summary], T]) -> Callable[[Summary], T]:
    """Keeps each result while its summary lives. A result with a strong reference to it would be kept for ever."""
    known: weakref.WeakKeyDictionary[Summary, T] = weakref.WeakKeyDictionary()

    def of(summary: Summary) -> T:
        if summary not in known:
            known[summary] = compute(summary)
        return known[summary]

    return of


def summarize(
    run: Run, progress: Progress | None = None, *, window: Window = WHOLE_RUN, rows: RowOptions | None = None
) -> Summary:
    """With `rows`, the summary's table is filled at once, and in the same reading unless the run was folded."""
    options = Options(window, rows, bounds=run.bounds)
    if options.resumes(run.checkpoint()):
        options = options._replace(rows=None)
    done = run.walk(options, progress)
    lost = loss.assess(done)
    _tidy(done.root)
    root, unended = done.root, done.unended
    if window.under is not None:
        root = _root_under(done.root, window)
        inside = set(root.walk())
        unended = {span: node for span, node in unended.items() if node in inside}
    sources = [done.sources[name] for name in sorted(done.sources)]
    journals = [source.journal for source in sources]
    summary = Summary(
        id=run.id,
        folder=run.folder,
        root=root,
        window=window,
        journals=journals,
        processes=[journal.process for journal in journals],
        retired_processes=done.retired.processes,
        unended=unended,
        all_unended=done.unended,
        ends={each.journal.name: each.cursor.last_end for each in sources if each.cursor.last_end},
        peaks={each.journal.name: int(each.cursor.peak_memory) for each in sources if each.cursor.peak_memory},
        dropped=lost.dropped,
        uncounted=lost.uncounted,
        lost=lost.causes,
        detail_since=lost.detail_since,
        problems=list(dict.fromkeys([*run.problems, *(each for journal in journals for each in journal.problems)])),
        shifts={journal.name: shift for journal in journals if (shift := facts_of(journal.process).shift)},
        _run=run,
        _walk=done,
    )
    if rows is not None and options.rows is not None and not done.resumed:
        summary.table = summary._under_the_path(done.table)
        if rows.slices:
            summary.slices = summary._slices_of(done)
    elif rows is not None:
        summary.table = summary._read_table(rows)
    return summary


def _tidy(root: Node) -> None:
    """Remove the paths that got no calls, and put the others in the order that they first ran, with "(other)" last."""
    for node in reversed([root, *root.walk()]):
        if node.children:
            used = [child for child in node.children.values() if child.count or child.children]
            used.sort(key=lambda child: (child.is_rare and child.name == OTHER, child.first_start))
            node.children = {child.name: child for child in used}
            if not node.count:
                node.first_start = min((child.first_start for child in used), default=0)


def _root_under(top: Node, window: Window) -> Node:
    """A root that has only the nodes which `--under` means."""
    root = Node("", None)
    root.children = {"/".join(node.path): node for node in selection.tops(top, window)}
    if not root.children:
        raise selection.no_such_path(top, window)
    return root
