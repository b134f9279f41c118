"""Checks arguments on their way to C. ctypes wraps a number that does not fit, so -1 would name something."""

import math
import operator
from collections.abc import Iterable, Sequence

from instrument.gpu.dcgm import _abi
from instrument.gpu.dcgm._types import Entity


def number(what: str, value: int, low: int = 0, high: int = 2**32 - 1) -> int:
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{what} must be from {low} to {high}, not {value}")
    return operator.index(value)


def seconds(what: str, value: float, *, zero: bool = False) -> float:
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{what} must be a positive number of seconds, not {value}")
    return value


def choice(what: str, names: Sequence[str], value: str) -> int:
    """The reverse of `_decode.name`."""
    if value in names:
        return names.index(value)
    if isinstance(value, str) and value.isdecimal():
        return number(what, int(value))
    raise ValueError(f"{what} must be one of {', '.join(names)}, not {value!r}")


def text(what: str, value: str) -> bytes:
    raw = value.encode()
    if not 0 < len(raw) < _abi.MAX_STR_LENGTH or b"\0" in raw:
        raise ValueError(f"{what} must be 1 to {_abi.MAX_STR_LENGTH - 1} bytes with no NUL, not {value!r}")
    return raw


def entity(member: int | Entity) -> tuple[int, int]:
    """A bare number is a GPU id."""
    kind, entity_id = member if isinstance(member, tuple) else ("gpu", member)
    return choice("an entity's kind", _abi.ENTITY_KINDS, kind), number("an entity's id", entity_id)


def field_ids(ids: Iterable[int], *, grouped: bool = True) -> tuple[int, ...]:
    unique = tuple(dict.fromkeys(number("a field id", each, 1, 0xFFFF) for each in ids))
    # The header's maximum is the size of an array: dcgmFieldGroupCreate refuses that many.
    number("the number of fields", len(unique), 1, _abi.MAX_FIELD_IDS_PER_FIELD_GROUP - grouped)
    return unique
