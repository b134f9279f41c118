"""Describes a task's result, and leaves the program as it was."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from typing import Any

from dask.sizeof import sizeof

from instrument._journal import engine

TYPE = "instrument.dask.result_type"
SHAPE = "instrument.dask.result_shape"
DTYPE = "instrument.dask.result_dtype"
_SCALARS = frozenset({int, float, bool, str, type(None)})
_ITEMS, _ROWS, _DEPTH = 10, 100, 4


def describe(result: object) -> dict[str, Any]:
    kind = type(result)
    if kind in _SCALARS:
        return {TYPE: kind.__name__, engine.RESULT_SIZE: sys.getsizeof(result)}
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    found: dict[str, Any] = {TYPE: module + kind.__qualname__}
    # These run the result's own code, which may raise anything. Then the figure is absent.
    with contextlib.suppress(Exception):
        found[engine.RESULT_SIZE] = _size(result, _DEPTH)
    with contextlib.suppress(Exception):
        shape = _declared(result, "shape")
        if isinstance(shape, tuple) and all(type(length) is int for length in shape):
            found[SHAPE] = tuple(shape)
    with contextlib.suppress(Exception):
        if (dtype := _declared(result, "dtype")) is not None:
            found[DTYPE] = str(dtype)
    return found


def _declared(result: object, name: str) -> Any:
    """Never through `__getattr__`, which on a proxy is a remote call and on a data frame is a column."""
    return getattr(result, name) if hasattr(type(result), name) else None


def _size(value: Any, depth: int) -> int:
    """Dask's estimate, but from an even sample. Its own draws from the global generators, which programs seed."""
    if isinstance(value, list | tuple | set | frozenset | dict):
        if not value or not depth:
            return sys.getsizeof(value)
        if isinstance(value, list | tuple):
            sample = list(value[:: math.ceil(len(value) / _ITEMS)])
        else:
            sample = list(itertools.islice(value, _ITEMS))
        scale = len(value) / len(sample)
        if isinstance(value, dict):
            sample += itertools.islice(value.values(), _ITEMS)
        return sys.getsizeof(value) + int(scale * sum(_size(item, depth - 1) for item in sample))
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index):
        return _pandas_size(value, pandas)
    return int(sizeof(value))


def _pandas_size(value: Any, pandas: Any) -> int:
    if isinstance(value, pandas.MultiIndex):
        return int(value.nbytes)
    if isinstance(value, pandas.Index):
        return _column_size(value)
    # `items()` would make a Series of each column, at many times the cost.
    columns = value._iter_column_arrays() if isinstance(value, pandas.DataFrame) else [value.array]
    return _pandas_size(value.index, pandas) + sum(map(_column_size, columns))


def _column_size(column: Any) -> int:
    size, dtype = int(column.nbytes), column.dtype
    if len(column) and dtype.kind == "O" and (dtype.name == "object" or getattr(dtype, "storage", "") == "python"):
        sample = column[:: math.ceil(len(column) / _ROWS)]
        size += sum(map(sys.getsizeof, sample)) * len(column) // len(sample)
    return size
