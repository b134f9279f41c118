"""Spans and samples as columns and rows. Every row has every column, and a column has one type or None."""

from __future__ import annotations

import functools
import json
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from instrument._journal.format import USAGE_PREFIX
from instrument._journal.model import SAMPLE_NUMBERS, Process, Sample, Span
from instrument._journal.usage import FIELDS
from instrument._recording.table import Table, engine_task

Row = dict[str, Any]
Columns = dict[str, Sequence[Any] | None]
"""None stands for a column with no value in any row."""

WHERE = ("host", "pid", "rank", "worker", "block_id")
COLUMNS = (
    *("run_id", "name", "path", "trace_id", "span_id", "parent_id", "task_id", "try", *WHERE, "thread"),
    *("start_time", "end_time", "duration", "status", "error_type", *FIELDS, "attributes"),
)
PLAIN = {"status": "ok", "attributes": "{}"}
"""What a span without attributes or notes has in the columns that `details` gives."""
_USAGE_KEYS = frozenset(USAGE_PREFIX + name for name in FIELDS)


def text(value: str | None) -> str | None:
    """A lone surrogate cannot go into an Arrow string."""
    return value and value.encode(errors="backslashreplace").decode()


def big_endian(*columns: array[int]) -> bytes:
    """The numbers of each row side by side, so that `hex()` gives the ids as they are written."""
    joined = columns[0] * len(columns)
    if len(columns) > 1:
        for at, column in enumerate(columns):
            joined[at :: len(columns)] = column
    if sys.byteorder == "little":
        joined.byteswap()
    return joined.tobytes()


def _hex(*columns: array[int]) -> list[str]:
    """Ten times as fast as formatting each."""
    return big_endian(*columns).hex(" ", 8 * len(columns)).split()


def columns(run_id: str, table: Table) -> Columns:
    count = len(table)
    paths = {node: "/".join(node.path) for node in set(table.nodes)}
    parents = zip(_hex(table.parents), table.parents, strict=True)
    found: dict[str, Any] = dict.fromkeys(COLUMNS) | {
        "run_id": [text(run_id)] * count,
        "name": [node.name for node in table.nodes],
        "path": list(map(paths.__getitem__, table.nodes)),
        "trace_id": _hex(table.trace_highs, table.trace_lows),
        "span_id": _hex(table.ids),
        "parent_id": [written if parent else None for written, parent in parents],
        "thread": [process.threads.get(key) for process, key in zip(table.processes, table.threads, strict=True)],
        "start_time": table.starts.tolist(),
        "end_time": table.ends.tolist(),
        "duration": [(end - start) / 1e9 for start, end in zip(table.starts, table.ends, strict=True)],
    }
    found |= {name: [value] * count for name, value in PLAIN.items()}
    processes = set(table.processes)
    for name in WHERE:
        values = {process: getattr(process, name) for process in processes}
        if any(value is not None for value in values.values()):
            found[name] = list(map(values.__getitem__, table.processes))
    for name, by_row in details(table).items():
        column = found[name] = found[name] or [None] * count
        for row, value in by_row.items():
            column[row] = value
    return found


def details(table: Table) -> dict[str, dict[int, Any]]:
    """By column and row, the values that take the place of those which the table's own columns give."""
    found: dict[str, dict[int, Any]] = {}
    for row in table.detailed:
        for name, value in _details(table.span(row)).items():
            if value is not None:
                found.setdefault(name, {})[row] = value
    if table.rare_paths:
        found["name"] = {row: path[-1] for row, path in table.rare_paths.items()}
        found["path"] = {row: "/".join(path) for row, path in table.rare_paths.items()}
    return found


_as_json = functools.partial(json.dumps, default=repr)


def _details(span: Span) -> Row:
    own = {key: value for key, value in span.attributes.items() if key not in _USAGE_KEYS}
    found: Row = {"status": _status(span), "error_type": text(span.error_type)}
    found["attributes"] = _as_json(own) if own else None
    if span.usage is not None:
        found |= vars(span.usage) | {"task_id": f"{span.span_id:016x}", "try": 0}
        if task := engine_task(span):
            found |= {"task_id": text(task.id), "try": task.attempt, "worker": text(task.worker) or None}
    return found


def _status(span: Span) -> str | None:
    """None if it is plain."""
    if span.killed:
        return "killed"
    if not span.ended:
        return "open"
    return "error" if span.status == "error" else None


def rows_in(found: Columns) -> Iterator[Row]:
    values = (repeat(None) if column is None else column for column in found.values())
    return (dict(zip(found, row, strict=True)) for row in zip(*values, strict=False))


def of_spans(run_id: str, table: Table) -> Iterator[Row]:
    return rows_in(columns(run_id, table))


def of_samples(run_id: str, processes: Iterable[Process], samples: Iterable[Sample]) -> list[Row]:
    places = {process.id: {name: getattr(process, name) for name in WHERE} for process in processes}
    nowhere = dict.fromkeys(WHERE)
    return [
        {"run_id": text(run_id), **places.get(sample.process_id, nowhere), "time": sample.time}
        | dict(zip(SAMPLE_NUMBERS, sample[2:], strict=True))
        for sample in samples
    ]
