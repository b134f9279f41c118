"""Picks single calls out of a run, in memory that does not grow with it."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from instrument._analysis.summary import Summary
from instrument._journal.model import Span
from instrument._recording.run import Progress
from instrument._recording.scan.totals import OTHER, Node
from instrument._recording.table import Table


class Choice(NamedTuple):
    failed: bool = False
    slowest: int | None = None


def pick(summary: Summary, choice: Choice, progress: Progress | None = None) -> Iterator[Table]:
    """The calls of the summary's window. With `slowest` they are only candidates: the slowest of each batch."""
    kept = _kept_by_the_totals(summary) if summary.dropped and choice != Choice() else {}
    for batch in summary.batches(progress):
        if kept:
            for span_id in kept.keys() & batch.ids:
                del kept[span_id]
        yield from _chosen(batch, choice)
    yield from _chosen(_table_of(kept.values()), choice)


def _kept_by_the_totals(summary: Summary) -> dict[int, tuple[Span, Node]]:
    """Each path's slowest and failed calls are still there after the size cap has taken the others."""
    return {
        span.span_id: (span, node)
        for node in summary.root.walk()
        for span in (*node.slowest, *(failure.span for failure in node.failures.values()))
    }


def _table_of(calls: Iterable[tuple[Span, Node]]) -> Table:
    table = Table()
    for span, node in calls:
        is_one_of_many = node.is_rare and node.name == OTHER
        table.append(span, node, (*node.path[:-1], span.name) if is_one_of_many else None)
    return table


def _chosen(batch: Table, choice: Choice) -> Iterator[Table]:
    if choice != Choice():
        wanted: Sequence[int] = batch.errors if choice.failed else range(len(batch))
        if choice.slowest is not None:
            wanted = heapq.nlargest(choice.slowest, wanted, key=batch.duration)
        batch = batch.select(wanted)
    if len(batch):
        yield batch
