"""Turns whatever a program hands us into names and attributes that OpenTelemetry can carry. Never raises."""

from __future__ import annotations

import enum
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from instrument._guard import pass_on_if_the_programs
from instrument._journal import format
from instrument._journal.attributes import Scalar, Value
from instrument._real import os

_INT64 = range(-(1 << 63), 1 << 63)


def text(value: str, limit: int = format.MAX_NAME) -> str:
    """A plain `str` within the limit, with lone surrogates spelled out."""
    value = str.__getitem__(value, slice(limit))
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()[:limit]


def describe(value: object) -> str:
    try:
        return str(value)
    except Exception as error:
        pass_on_if_the_programs(error)
        return f"<{type(value).__name__}>"


def name(value: object) -> str:
    """A span's or an event's name. That of a `str` enum's member is its text, which `str()` does not give."""
    return text(value if isinstance(value, str) else describe(value))


class Cleaner:
    """Cleans the attributes of one span, event or link, and counts what it had to cut or leave out."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.truncated = 0
        self._sizes: dict[str, int] = {}
        self._room = format.MAX_ATTRIBUTE_BYTES

    def add(self, attributes: Mapping[Any, Any]) -> dict[str, Value]:
        """Take in `attributes`, and return those that were kept."""
        before, kept = self.truncated, {}
        try:
            items = list(itertools.islice(attributes.items(), format.MAX_ATTRIBUTES))
            self.truncated += len(attributes) - len(items)
        except Exception as error:
            pass_on_if_the_programs(error)
            items = []
            self.truncated += 1
        for raw_key, raw in items:
            key = self._text(raw_key if isinstance(raw_key, str) else describe(raw_key), format.MAX_NAME)
            try:
                value = self._value(raw)
            except Exception as error:
                pass_on_if_the_programs(error)
                value = self._text(describe(raw))
            growth = _size(key) + _size(value) - self._sizes.get(key, 0)
            if not key or growth > self._room or (key not in self.values and len(self.values) >= format.MAX_ATTRIBUTES):
                self.truncated += 1
                continue
            self._room -= growth
            self._sizes[key] = self._sizes.get(key, 0) + growth
            kept[key] = self.values[key] = value
        if self.truncated > before:
            kept[format.TRUNCATED] = self.values[format.TRUNCATED] = self.truncated
        return kept

    def _text(self, value: str, limit: int = format.MAX_VALUE) -> str:
        self.truncated += len(value) > limit
        return text(value, limit)

    def _value(self, value: Any) -> Value:
        if hasattr(value, "tolist") and getattr(value, "ndim", None) == 1 and len(value) <= format.MAX_ITEMS:
            value = value.tolist()
        if not isinstance(value, list | tuple | set | frozenset | range):
            return self._scalar(value)
        self.truncated += len(value) > format.MAX_ITEMS
        items = [self._scalar(item) for item in itertools.islice(value, format.MAX_ITEMS)]
        if isinstance(value, set | frozenset):
            items.sort(key=lambda item: (type(item).__name__, item))
        # A list must be of one type.
        kinds = set(map(type, items))
        if kinds == {int, float}:
            return tuple(map(float, items))
        return tuple(items) if len(kinds) <= 1 else tuple(map(str, items))

    def _scalar(self, value: Any) -> Scalar:
        if isinstance(value, enum.Enum):
            return self._text(describe(value.name))
        if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
            value = value.item()
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            whole = int(value)
            # Python refuses to print very long integers in decimal.
            return whole if whole in _INT64 else self._text(str(whole) if whole.bit_length() < 2000 else hex(whole))
        if isinstance(value, float):
            return float(value)
        if isinstance(value, bytes | bytearray):
            self.truncated += len(value) > format.MAX_VALUE
            return bytes(value[: format.MAX_VALUE])
        if isinstance(value, os.PathLike):
            return self._text(os.fsdecode(value))
        if isinstance(value, Mapping | list | tuple):
            import json

            return self._text(json.dumps(self._nested(value, 0, [format.MAX_ITEMS]), ensure_ascii=False))
        return self._text(value.isoformat() if hasattr(value, "isoformat") else describe(value))

    def _nested(self, value: Any, depth: int, room: list[int]) -> Any:
        """Bounded in depth and in items, so that a cycle or a huge structure costs little."""
        room[0] -= 1
        if not isinstance(value, Mapping | list | tuple):
            found = None if value is None else self._scalar(value)
            return describe(found) if isinstance(found, bytes) else found
        if depth >= format.MAX_DEPTH or len(value) > room[0]:
            self.truncated += 1
            if depth >= format.MAX_DEPTH:
                return "…"
        keys = itertools.takewhile(lambda _: room[0] > 0, value)
        if isinstance(value, Mapping):
            return {describe(key): self._nested(value[key], depth + 1, room) for key in keys}
        return [self._nested(item, depth + 1, room) for item in keys]


def _size(value: Value) -> int:
    if isinstance(value, tuple):
        return 5 + sum(map(_size, value))
    if isinstance(value, str):
        return 5 + (len(value) if value.isascii() else len(value.encode()))
    return 5 + len(value) if isinstance(value, bytes) else 9


def clean(attributes: Mapping[Any, Any] | None) -> dict[str, Value]:
    return Cleaner().add(attributes) if attributes else {}


def as_in_opentelemetry(attributes: Any) -> dict[Any, Any]:
    """Attributes that came through its API, where `None` means no value. For `profile` that is a word."""
    items = attributes.items() if isinstance(attributes, Mapping) else ()
    return {key: _as_in_opentelemetry(value) for key, value in items if value is not None}


def _as_in_opentelemetry(value: Any) -> Any:
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        # One more than is kept, so that the cut is counted.
        return tuple(map(_value_of_member, itertools.islice(value, format.MAX_ITEMS + 1)))
    return _value_of_member(value)


def _value_of_member(value: Any) -> Any:
    """To the SDK `HTTPStatus.NOT_FOUND` is the integer 404, and a member of a `StrEnum` is its text."""
    if isinstance(value, enum.Enum):
        for kind, plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
            if isinstance(value, kind):
                return plain(value)
    return value
