"""Spans and samples as rows for a data frame. Every row has every column, and a column has one type or None."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from instrument._analysis.summary import summarize
from instrument._journal.format import USAGE_PREFIX
from instrument._journal.model import SAMPLE_NUMBERS, Process, Sample, Span
from instrument._journal.usage import FIELDS
from instrument._recording.run import Run

Row = dict[str, Any]

# Polars takes a column's type from this many rows, and fails on a later value if they were all None.
_INFERRED_FROM = 100
_NO_USAGE = dict.fromkeys(FIELDS)
_USAGE_KEYS = frozenset(USAGE_PREFIX + name for name in FIELDS)


def _where(process: Process) -> Row:
    return {name: getattr(process, name) for name in ("host", "pid", "rank", "worker", "block_id")}


def _status(span: Span) -> str:
    if span.killed:
        return "killed"
    return "open" if not span.ended else "error" if span.status == "error" else "ok"


def _text(text: str | None) -> str | None:
    """A lone surrogate cannot go into an Arrow string."""
    return text and text.encode(errors="backslashreplace").decode()


def of_spans(run: Run) -> list[Row]:
    spans: list[Span] = []
    summary = summarize(run, visit=lambda row, span: spans.append(span))
    table, rows = summary.table, []
    paths = {node: "/".join(node.path) for node in set(summary.nodes)}
    places = {process.id: _where(process) for process, _ in table.stretches}
    for row in sorted(range(len(table)), key=lambda row: (table.starts[row], -table.ends[row])):
        span, task = spans[row], table.engine_tasks.get(row)
        span_id = f"{span.span_id:016x}"
        own = {key: value for key, value in span.attributes.items() if key not in _USAGE_KEYS}
        rows.append(
            {
                "run_id": _text(run.id),
                "name": span.name,
                "path": paths[summary.nodes[row]],
                "trace_id": f"{span.trace_id:032x}",
                "span_id": span_id,
                "parent_id": f"{span.parent_id:016x}" if span.parent_id else None,
                "task_id": _text(task.id) if task else span_id if span.usage else None,
                "try": task.attempt if task else 0 if span.usage else None,
                **places[span.process.id],
                **({"worker": _text(task.worker)} if task and task.worker else {}),
                "thread": span.process.threads.get(span.thread),
                "start_time": table.starts[row],
                "end_time": table.ends[row],
                "duration": table.duration(row),
                "status": _status(span),
                "error_type": _text(span.error_type),
                **(vars(span.usage) if span.usage else _NO_USAGE),
                "attributes": json.dumps(own, default=repr) if own else "{}",
            }
        )
    return _typed_early(rows)


def of_samples(run: Run, samples: Iterable[Sample]) -> list[Row]:
    places = {process.id: _where(process) for process in run.processes}
    nowhere = _where(Process(""))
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
