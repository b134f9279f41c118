"""The columns of `rows()` as Arrow, whose schema gives a column its type even where it has no value.

Most columns are made from the bytes of the table's own, without a Python object for each row.
"""

from __future__ import annotations

import binascii
import dataclasses
import functools
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from instrument._journal.usage import Usage
from instrument._load import rows
from instrument._load.rows import COLUMNS, Row
from instrument._recording.table import Table

try:
    import pyarrow
    from pyarrow import compute
except ImportError:
    raise ImportError(
        "this needs PyArrow. Install the extra `arrow` of instrument-sdk, or: pip install pyarrow"
    ) from None

_KINDS = {"float": pyarrow.float64(), "int": pyarrow.int64(), "bool": pyarrow.bool_()}
_NOT_TEXT = dict.fromkeys(("try", "pid", "rank", "start_time", "end_time"), "int") | {"duration": "float"}
_NOT_TEXT |= {field.name: str(field.type).split()[0] for field in dataclasses.fields(Usage)}


def schema(*more_texts: str) -> Any:
    return pyarrow.schema((name, _kind(name)) for name in (*COLUMNS, *more_texts))


def _kind(name: str) -> Any:
    return _KINDS[_NOT_TEXT[name]] if name in _NOT_TEXT else pyarrow.string()


def of_rows(found: Sequence[Row], kinds: Any) -> Any:
    """A record batch."""
    columns = [_array([row[field.name] for row in found], field.type) for field in kinds]
    return pyarrow.record_batch(columns, schema=kinds)


def of_table(run_id: str, table: Table, labels: Mapping[str, str | None]) -> Any:
    """A record batch, with a column more for each label."""
    count, kinds = len(table), schema(*labels)
    same_in_all = {"run_id": rows.text(run_id), **rows.PLAIN, **labels}
    columns = {name: _repeated(value, _kind(name), count) for name, value in same_in_all.items()}
    columns |= _names(table) | _ids(table) | _places(table) | _times(table)
    for name, by_row in rows.details(table).items():
        values = columns[name].to_pylist() if name in columns and len(by_row) < count else [None] * count
        for row, value in by_row.items():
            values[row] = value
        columns[name] = _array(values, _kind(name))
    arrays = [columns[field.name] if field.name in columns else _repeated(None, field.type, count) for field in kinds]
    return pyarrow.record_batch(arrays, schema=kinds)


def whole(run_id: str, batches: Iterable[Table]) -> Any:
    return pyarrow.Table.from_batches([of_table(run_id, batch, {}) for batch in batches], schema())


def _array(values: Sequence[Any], kind: Any) -> Any:
    try:
        return pyarrow.array(values, kind)
    except OverflowError:  # Only a foreign recording has such figures.
        return pyarrow.array([value if value is None or abs(value) < 1 << 63 else None for value in values], kind)


@functools.lru_cache(maxsize=32)
def _repeated(value: str | None, kind: Any, count: int) -> Any:
    """Most batches are of one size, and Arrow's arrays never change."""
    return pyarrow.nulls(count, kind) if value is None else pyarrow.repeat(pyarrow.scalar(value, kind), count)


def _numbers(column: array[int], kind: Any) -> Any:
    return pyarrow.Array.from_buffers(kind, len(column), [None, pyarrow.py_buffer(column)])


def _distinct(column: Sequence[Hashable]) -> tuple[list[Any], Any]:
    """A column's distinct values, and for each row the index of its own among them."""
    index = {value: at for at, value in enumerate(set(column))}
    indexes = array("i", map(index.__getitem__, column) if len(index) > 1 else bytes(4 * len(column)))
    return list(index), _numbers(indexes, pyarrow.int32())


def _names(table: Table) -> dict[str, Any]:
    nodes, indexes = _distinct(table.nodes)
    return {
        "name": _array([node.name for node in nodes], pyarrow.string()).take(indexes),
        "path": _array(["/".join(node.path) for node in nodes], pyarrow.string()).take(indexes),
    }


def _hex(*columns: array[int]) -> Any:
    digits = pyarrow.py_buffer(binascii.hexlify(rows.big_endian(*columns)))
    fixed = pyarrow.Array.from_buffers(pyarrow.binary(16 * len(columns)), len(columns[0]), [None, digits])
    return fixed.cast(pyarrow.binary()).view(pyarrow.string())


def _ids(table: Table) -> dict[str, Any]:
    has_a_parent = _numbers(table.parents, pyarrow.uint64()).cast(pyarrow.bool_())
    return {
        "trace_id": _hex(table.trace_highs, table.trace_lows),
        "span_id": _hex(table.ids),
        "parent_id": compute.if_else(has_a_parent, _hex(table.parents), _repeated(None, pyarrow.string(), len(table))),
    }


def _places(table: Table) -> dict[str, Any]:
    processes, process_indexes = _distinct(table.processes)
    found = {
        name: _array([getattr(process, name) for process in processes], _kind(name)).take(process_indexes)
        for name in rows.WHERE
    }
    # A thread's key is its own only within its process, so each pair of the two gets a number.
    threads = _numbers(table.threads, pyarrow.uint64()).dictionary_encode()
    keys = threads.dictionary.to_pylist()
    pairs = compute.add(compute.multiply(process_indexes.cast(pyarrow.int64()), len(keys)), threads.indices)
    pairs = pairs.dictionary_encode()
    distinct = (divmod(pair, len(keys)) for pair in pairs.dictionary.to_pylist())
    names = [processes[process].threads.get(keys[thread]) for process, thread in distinct]
    return found | {"thread": _array(names, pyarrow.string()).take(pairs.indices)}


def _times(table: Table) -> dict[str, Any]:
    starts, ends = _numbers(table.starts, pyarrow.int64()), _numbers(table.ends, pyarrow.int64())
    nanoseconds = compute.subtract(ends, starts).cast(pyarrow.float64(), safe=False)
    return {"start_time": starts, "end_time": ends, "duration": compute.divide(nanoseconds, 1e9)}
