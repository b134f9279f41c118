"""Picks single calls out of a run, in memory that does not grow with it."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from instrument._analysis.summary import Summary
from instrument._load import rows
from instrument._load.rows import Columns, Row
from instrument._recording import calls
from instrument._recording.calls import Batch
from instrument._recording.run import Progress, Run


class Choice(NamedTuple):
    failed: bool = False
    slowest: int | None = None


def pick(run: Run, summary: Summary, choice: Choice, progress: Progress | None = None) -> Iterator[Columns]:
    """The calls of the summary's window. With `slowest` they are only candidates: see `slowest_of`."""
    # The totals keep each path's slowest and failed calls after the size cap has taken the others.
    nodes = summary.root.walk() if summary.dropped and choice != Choice() else ()
    kept = {
        span.span_id: (span, node)
        for node in nodes
        for span in (*node.slowest, *(failure.span for failure in node.failures.values()))
    }
    for batch in calls.batches(run, summary.window, progress):
        for span_id in kept.keys() & batch.ids if kept else ():
            del kept[span_id]
        yield from _chosen(run, batch, choice)
    if kept:
        yield from _chosen(run, calls.of_spans(list(kept.values())), choice)


def _chosen(run: Run, batch: Batch, choice: Choice) -> Iterator[Columns]:
    wanted: Sequence[int] = range(len(batch.nodes))
    if choice.failed:
        wanted = [row for row, span in sorted(batch.details.items()) if span.status == "error"]
    if choice.slowest is not None:
        wanted = heapq.nlargest(choice.slowest, wanted, key=lambda row: batch.ends[row] - batch.starts[row])
    if wanted:
        yield rows.columns(run.id, batch if isinstance(wanted, range) else _some(batch, wanted))


def _some(batch: Batch, wanted: Sequence[int]) -> Batch:
    columns = []
    for column in batch[:-1]:
        columns.append(part := column[:0])
        part.extend(map(column.__getitem__, wanted))  # type: ignore[arg-type]
    details = {new: batch.details[old] for new, old in enumerate(wanted) if old in batch.details}
    return Batch._make([*columns, details])


def slowest_of(parts: Iterable[Columns], count: int) -> Iterator[Columns]:
    """The slowest first."""
    every = (row for found in parts for row in rows.rows_in(found))
    best: list[Row] = heapq.nlargest(count, every, key=lambda row: row["duration"])
    if best:
        yield {name: [row[name] for row in best] for name in best[0]}
