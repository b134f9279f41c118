"""A run's single calls with their paths, as batches of columns, in memory that does not grow with the run."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from instrument._journal.model import Process, Span, head_of
from instrument._recording import selection
from instrument._recording.run import Run
from instrument._recording.scan.scanner import BATCH_COLUMNS, BATCH_ROWS, NEVER, Scanner
from instrument._recording.scan.totals import Node
from instrument._recording.scan.walk import Progress, Walk
from instrument._recording.window import WHOLE_RUN, Window


class Batch(NamedTuple):
    """Row `i` of each column describes one span. Times are whole, even where a window cuts the span."""

    ids: array[int]
    parents: array[int]
    """0 for none."""
    highs: array[int]
    lows: array[int]
    """The halves of the trace's id."""
    starts: array[int]
    ends: array[int]
    threads: array[int]
    """Keys of `Process.threads`."""
    nodes: list[Node]
    """For their `name` and `path`. Their totals are still being added up."""
    processes: list[Process]
    details: dict[int, Span]
    """By row, the spans that have attributes, notes or usage, or did not end."""


def batches(run: Run, window: Window = WHOLE_RUN, progress: Progress | None = None) -> Iterator[Batch]:
    """The calls of which the size cap has left the detail, in the order that they ended."""

    def half(which: int) -> Progress | None:
        return (lambda done, total: progress(which * total + done, 2 * total)) if progress else None

    make = functools.partial(Walk, run.folder, run.shifts, run.checkpoint(), window=window, detail_only=True)
    # A row cannot be taken back, so the first walk only finds out what the second must know.
    first = make(progress=half(0))
    first.scanner.run(NEVER)
    walk = make(progress=half(1), hints=first.hints())
    paths = None if window.under is None else {node.path for node in selection.tops(first.root, window)}
    del first

    @functools.cache
    def wanted(node: Node) -> bool:
        return any(node.path[: len(path)] == path for path in paths or ())

    done = False
    while not done:
        walk.scanner.new_batch()
        done = walk.scanner.run(NEVER)
        nodes = walk.scanner.nodes
        if (batch := _take(walk.scanner, None if paths is None else list(map(wanted, nodes)))).nodes:
            yield batch
    if unended := [(span, node) for span, node in walk.close_unended() if paths is None or wanted(node)]:
        yield of_spans(unended)


def _take(scanner: Scanner, kept: list[bool] | None) -> Batch:
    view, rows = memoryview(scanner.columns), scanner.rows
    columns = [array("Q", view[at * BATCH_ROWS : at * BATCH_ROWS + rows].tobytes()) for at in range(BATCH_COLUMNS)]
    nodes, owners, details = scanner.nodes, scanner.owners, scanner.details
    if kept is not None:
        columns = [array("Q", compress(column, kept)) for column in columns]
        nodes, owners = list(compress(nodes, kept)), list(compress(owners, kept))
        details = {new: details[old] for new, old in enumerate(compress(range(rows), kept)) if old in details}
    return _batch(columns, nodes, owners, {row: call.span() for row, call in details.items()})


def of_spans(found: Sequence[tuple[Span, Node]]) -> Batch:
    """Also for the calls that totals keep: `Node.slowest` and `Node.failures` outlive the size cap."""
    spans = [span for span, _ in found]
    rows = [(s.span_id, s.parent_id or 0, *head_of(s)[:2], s.start_time, s.end_time, s.thread % 2**64) for s in spans]
    columns = [array("Q", (row[at] for row in rows)) for at in range(BATCH_COLUMNS)]
    return _batch(columns, [node for _, node in found], [span.process for span in spans], dict(enumerate(spans)))


def _batch(columns: list[array[int]], nodes: list[Node], owners: list[Process], details: dict[int, Span]) -> Batch:
    ids, parents, highs, lows, starts, ends, threads = columns
    return Batch(ids, parents, highs, lows, starts, ends, threads, nodes, owners, details)
