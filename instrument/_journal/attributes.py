"""Attributes as bytes: for each, a key, a type tag and a value."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from instrument._journal import format

Scalar = str | bool | int | float | bytes
Value = Scalar | tuple[Scalar, ...]

_KEY = struct.Struct("<H")
_SIZED = struct.Struct("<cI")
_INTEGER = struct.Struct("<cq")
_FLOAT = struct.Struct("<cd")
# Capture adds a few of its own to the program's.
MOST = 2 * format.MAX_ATTRIBUTES


def encode_one(key: str, value: Value) -> bytes:
    name = key.encode()
    return _KEY.pack(len(name)) + name + _encode_value(value)


def encode(attributes: Mapping[str, Value]) -> bytes:
    return b"".join([encode_one(key, value) for key, value in attributes.items()])


def _encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        text = value.encode()
        return _SIZED.pack(b"s", len(text)) + text
    if isinstance(value, bool):
        return b"T" if value else b"F"
    if isinstance(value, int):
        return _INTEGER.pack(b"i", value)
    if isinstance(value, float):
        return _FLOAT.pack(b"d", value)
    if isinstance(value, bytes):
        return _SIZED.pack(b"b", len(value)) + value
    return _SIZED.pack(b"l", len(value)) + b"".join(map(_encode_value, value))


def decode(data: bytes) -> dict[str, Value]:
    """The attributes in `data`, up to the first that is malformed or past a limit."""
    found: dict[str, Value] = {}
    at = 0
    try:
        for _ in range(MOST):
            if at >= len(data):
                break
            end = at + _KEY.size + _KEY.unpack_from(data, at)[0]
            key = data[at + _KEY.size : end].decode(errors="replace")
            if data[end : end + 1] == b"l":
                items, at = [], end + _SIZED.size
                if (count := _SIZED.unpack_from(data, end)[1]) > format.MAX_ITEMS:
                    break
                for _ in range(count):
                    item, at = _decode_scalar(data, at)
                    items.append(item)
                found[key] = tuple(items)
            else:
                found[key], at = _decode_scalar(data, end)
    except (struct.error, ValueError):
        pass
    return found


def _decode_scalar(data: bytes, at: int) -> tuple[Scalar, int]:
    tag = data[at : at + 1]
    if tag in (b"s", b"b"):
        start = at + _SIZED.size
        end = start + _SIZED.unpack_from(data, at)[1]
        if end <= min(len(data), start + 4 * format.MAX_VALUE):
            return data[start:end].decode(errors="replace") if tag == b"s" else data[start:end], end
    elif tag == b"i":
        return _INTEGER.unpack_from(data, at)[1], at + _INTEGER.size
    elif tag == b"d":
        return _FLOAT.unpack_from(data, at)[1], at + _FLOAT.size
    elif tag in (b"T", b"F"):
        return tag == b"T", at + 1
    raise ValueError("malformed attribute")
