"""The file `RUN/totals.fold`: the totals so far, the open spans, and the place in each journal.

The file is replaced at one stroke, and a reader goes on from its places. So whenever a fold is killed, and whichever
segments are still there, every span counts once. `scan/save.py` fills it, and `scan/restore.py` reads it back.
"""

from __future__ import annotations

import functools
import json
import math
import os
import zlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from instrument._journal import layout
from instrument._recording import clocks, first_release

_MAGIC = b"INSTFOLD"
_LARGEST = 256 << 20
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error)
"""What a file of the wrong shape raises."""

# Some values are stored as lists. These names give their order, which is part of the format: never change it.
PLACE = (
    *("segment", "offset", "ended", "missing", "refused", "last_time", "anchor"),
    *("segment_is_over", "incomplete", "after_loss", "was_refused"),
)
SAMPLING = ("divided_until", "rounds", "sampled_ns")
NODE_COUNTS = ("count", "errors", "killed", "engine_tasks", "first_start", "last_end")
SPAN_NUMBERS = ("end", "settled_until", "busy_since", "covered")
SPAN_FLAGS = ("ended", "counted", "has_children", "doubtful", "orphaned")


class Unusable(ValueError):
    def __init__(self, why: str = "is damaged") -> None:
        super().__init__(f"{layout.FOLD} {why}")


class Detail(NamedTuple):
    """How much a checkpoint keeps beside the totals, each figure for one path, process or run."""

    exact_values: int
    calls: int
    record_bytes: int
    parents: int
    sample_bins: int
    stacks: int


DETAILS = (
    Detail(10_000, 5, 1 << 20, 50_000, 2000, 20_000),
    Detail(500, 5, 8192, 2000, 500, 2000),
    Detail(50, 5, 2048, 200, 100, 300),
    Detail(10, 2, 512, 50, 25, 50),
    Detail(1, 1, 256, 10, 5, 10),
)
"""A fold takes the first that fits its share of the size cap."""


class Checkpoint(NamedTuple):
    start: int
    until: int
    """Its totals are of the spans that ended between these moments."""
    detail: int
    """An index of `DETAILS`."""
    shifts: clocks.Shifts
    journals: dict[str, Any]
    retired: dict[str, Any]
    spans: dict[str, Any]
    samples: dict[str, Any]
    stacks: dict[str, Any]
    sampling: tuple[int, ...]


def encode(saved: Checkpoint) -> bytes:
    values = saved._asdict() | {"shifts": list(saved.shifts.items())}
    packer = zlib.compressobj(3)
    return b"".join([_MAGIC, *(packer.compress(piece.encode()) for piece in _as_json(values, 3)), packer.flush()])


_dumps = json.JSONEncoder(separators=(",", ":")).encode


def _as_json(value: object, depth: int) -> Iterator[str]:
    """In pieces, since the whole text can be ten times the file, and the job is charged for a fold's memory."""
    if depth and value and isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield f"{',' if at else '{'}{_dumps(key)}:"
            yield from _as_json(item, depth - 1)
        yield "}"
    elif depth and value and isinstance(value, list):
        for at, item in enumerate(value):
            yield ("," if at else "[") + _dumps(item)
        yield "]"
    else:
        yield _dumps(value)


def load(folder: str) -> Checkpoint | None:
    """None if the run has none. Raises Unusable. The values inside its parts are checked by those who use them."""
    try:
        return _decode(layout.read_file(os.path.join(folder, layout.FOLD), _LARGEST))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None


@functools.lru_cache(maxsize=1)
def _decode(data: bytes) -> Checkpoint:
    try:
        values = first_release.complete_checkpoint(json.loads(_decompress(data.removeprefix(_MAGIC))))
        saved = Checkpoint(
            start=whole(values["start"]),
            until=whole(values["until"]),
            detail=whole(values["detail"], len(DETAILS) - 1),
            shifts={(host, space): signed(shift) for (host, space), shift in values["shifts"]},
            sampling=tuple(map(whole, values["sampling"])),
            **{name: dict(values[name]) for name in ("journals", "retired", "spans", "samples", "stacks")},
        )
        check(len(saved.sampling) == len(SAMPLING))
        for each in saved.samples.values():
            check(whole(each["next"]) and type(each["lost"]) is bool and type(each["rows"]) is list)
        for segment, joined, lost in saved.stacks.values():
            check(whole(segment) >= 0 and whole(joined) >= 0 and type(lost) is bool)
    except DAMAGE:
        raise Unusable from None
    return saved


def _decompress(data: bytes) -> str:
    unpacker = zlib.decompressobj()
    found = unpacker.decompress(data, _LARGEST)
    check(unpacker.eof)
    return found.decode()


def last_times_of_removed(saved: Checkpoint, present: Container[str]) -> list[int]:
    """When each folded journal that the size cap has removed was last written."""
    try:
        at = PLACE.index("last_time")
        return [whole(values["place"][at]) for name, values in saved.journals.items() if name not in present]
    except DAMAGE:
        return []


def forget() -> None:
    """Free the checkpoint that was last loaded."""
    _decode.cache_clear()


# A recording may come from anywhere, and compiled code trusts its numbers, so each stored value passes one of these.


def check(condition: object) -> None:
    if not condition:
        raise ValueError


def whole(value: Any, most: int = (1 << 63) - 1) -> int:
    check(type(value) is int and 0 <= value <= most)
    return int(value)


def count(value: Any) -> int:
    """A whole number with room left to count on."""
    return whole(value, (1 << 62) - 1)


def signed(value: Any) -> int:
    check(type(value) is int and abs(value) < 1 << 62)
    return int(value)


def real(value: Any) -> float:
    check(math.isfinite(value) and abs(value) < 1e100)
    return float(value)


def text(value: Any) -> str:
    return str.encode(value, errors="backslashreplace").decode()
