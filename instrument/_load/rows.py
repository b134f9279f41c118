"""Spans and samples as columns and rows. Every row has every column, and a column has one type or None."""

from __future__ import annotations

import functools
import json
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from instrument._analysis.summary import summarize
from instrument._journal.format import USAGE_PREFIX
from instrument._journal.model import SAMPLE_NUMBERS, Sample, Span, head_of
from instrument._journal.usage import FIELDS
from instrument._recording import calls
from instrument._recording.calls import Batch
from instrument._recording.run import Run
from instrument._recording.table import engine_task

Row = dict[str, Any]
Columns = dict[str, Sequence[Any] | None]
"""None stands for a column with no value in any row."""

_WHERE = ("host", "pid", "rank", "worker", "block_id")
COLUMNS = (
    *("run_id", "name", "path", "trace_id", "span_id", "parent_id", "task_id", "try", *_WHERE, "thread"),
    *("start_time", "end_time", "duration", "status", "error_type", *FIELDS, "attributes"),
)
# Polars takes a column's type from this many rows, and fails on a later value if they were all None.
_INFERRED_FROM = 100
_BATCH = 1 << 14
_USAGE_KEYS = frozenset(USAGE_PREFIX + name for name in FIELDS)


def _text(text: str | None) -> str | None:
    """A lone surrogate cannot go into an Arrow string."""
    return text and text.encode(errors="backslashreplace").decode()


def _hex(numbers: array[int]) -> list[str]:
    """Ten times as fast as formatting each."""
    copy = array("Q", numbers)
    if sys.byteorder == "little":
        copy.byteswap()
    return copy.tobytes().hex(" ", 8).split()


def columns(run_id: str, batch: Batch) -> Columns:
    count, owners = len(batch.nodes), set(batch.processes)
    paths = {node: "/".join(node.path) for node in set(batch.nodes)}
    found: dict[str, Any] = dict.fromkeys(COLUMNS) | {
        "run_id": [_text(run_id)] * count,
        "name": [node.name for node in batch.nodes],
        "path": list(map(paths.__getitem__, batch.nodes)),
        "trace_id": list(map(str.__add__, _hex(batch.highs), _hex(batch.lows))),
        "span_id": _hex(batch.ids),
        "parent_id": [
            text if parent else None for text, parent in zip(_hex(batch.parents), batch.parents, strict=True)
        ],
        "thread": [owner.threads.get(key) for owner, key in zip(batch.processes, batch.threads, strict=True)],
        "start_time": batch.starts.tolist(),
        "end_time": batch.ends.tolist(),
        "duration": [(end - start) / 1e9 for start, end in zip(batch.starts, batch.ends, strict=True)],
        "status": ["ok"] * count,
        "attributes": ["{}"] * count,
    }
    for name in _WHERE:
        values = {owner: getattr(owner, name) for owner in owners}
        if any(value is not None for value in values.values()):
            found[name] = list(map(values.__getitem__, batch.processes))
    for row, span in batch.details.items():
        for name, value in _details(span).items() if head_of(span)[-1] else ():
            if value is not None:
                found[name] = found[name] or [None] * count
                found[name][row] = value
    return found


_as_json = functools.partial(json.dumps, default=repr)


def _details(span: Span) -> Row:
    own = {key: value for key, value in span.attributes.items() if key not in _USAGE_KEYS}
    status = "killed" if span.killed else "open" if not span.ended else "error" if span.status == "error" else "ok"
    found: Row = {"name": span.name, "status": status, "error_type": _text(span.error_type)}
    found["attributes"] = _as_json(own) if own else None
    if span.usage is not None:
        found |= vars(span.usage) | {"task_id": f"{span.span_id:016x}", "try": 0}
        if task := engine_task(span):
            found |= {"task_id": _text(task.id), "try": task.attempt, "worker": _text(task.worker) or None}
    return found


def rows_in(found: Columns) -> Iterator[Row]:
    values = (repeat(None) if column is None else column for column in found.values())
    return (dict(zip(found, row, strict=True)) for row in zip(*values, strict=False))


def in_order(run: Run) -> Iterator[Columns]:
    """All the spans of a run that is in memory, by their start."""
    spans: list[Span] = []
    nodes = summarize(run, visit=lambda row, span: spans.append(span)).nodes
    pairs = sorted(zip(spans, nodes, strict=True), key=lambda pair: (pair[0].start_time, -pair[0].end_time))
    for at in range(0, len(pairs), _BATCH):
        yield columns(run.id, calls.of_spans(pairs[at : at + _BATCH]))


def of_spans(run: Run) -> list[Row]:
    return _typed_early([row for found in in_order(run) for row in rows_in(found)])


def of_samples(run: Run, samples: Iterable[Sample]) -> list[Row]:
    places = {process.id: {name: getattr(process, name) for name in _WHERE} for process in run.processes}
    nowhere = dict.fromkeys(_WHERE)
    return _typed_early(
        [
            {"run_id": _text(run.id), **places.get(sample.process_id, nowhere), "time": sample.time}
            | dict(zip(SAMPLE_NUMBERS, sample[2:], strict=True))
            for sample in samples
        ]
    )


def _typed_early(rows: list[Row]) -> list[Row]:
    """Move up the first row that has a value in each column, where that comes too late for Polars."""
    firsts = {next((at for at, row in enumerate(rows) if row[key] is not None), 0) for key in rows[0]} if rows else {0}
    if max(firsts) < _INFERRED_FROM:
        return rows
    kept = _INFERRED_FROM - len(firsts)
    moved = sorted(at for at in firsts if at >= kept)
    return [
        *rows[:kept],
        *(rows[at] for at in moved),
        *(r for at, r in enumerate(rows) if at >= kept and at not in firsts),
    ]
