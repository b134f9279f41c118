"""The columns of `rows()` as Arrow, whose schema gives a column its type even where it has no value."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from instrument._journal.usage import Usage
from instrument._load.rows import COLUMNS, Columns

try:
    import pyarrow
except ImportError:
    raise ImportError(
        "this needs PyArrow. Install the extra `arrow` of instrument-sdk, or: pip install pyarrow"
    ) from None

_KINDS = {"float": pyarrow.float64(), "int": pyarrow.int64(), "bool": pyarrow.bool_()}
_NOT_TEXT = dict.fromkeys(("try", "pid", "rank", "start_time", "end_time"), "int") | {"duration": "float"}
_NOT_TEXT |= {field.name: str(field.type).split()[0] for field in dataclasses.fields(Usage)}


def schema(*more_texts: str) -> Any:
    names = (*COLUMNS, *more_texts)
    return pyarrow.schema((name, _KINDS[_NOT_TEXT[name]] if name in _NOT_TEXT else pyarrow.string()) for name in names)


def batch(found: Columns, kinds: Any) -> Any:
    count = len(found["name"] or ())
    return pyarrow.record_batch([_array(found[field.name], field.type, count) for field in kinds], schema=kinds)


def _array(values: Any, kind: Any, count: int) -> Any:
    if values is None:
        return pyarrow.nulls(count, kind)
    try:
        return pyarrow.array(values, kind)
    except OverflowError:  # Only a foreign recording has such figures.
        return pyarrow.array([value if value is None or abs(value) < 1 << 63 else None for value in values], kind)


def table(parts: Iterable[Columns]) -> Any:
    kinds = schema()
    return pyarrow.Table.from_batches([batch(found, kinds) for found in parts], kinds)
