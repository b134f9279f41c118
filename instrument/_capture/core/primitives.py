"""What the hot path asks of the machine: the clock, ids and the bytes of its records.

The compiled hot path takes the same names from `primitives.h`, and a test holds the two to the same bytes.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
import struct
import sys
from _random import Random as _Generator
from math import isnan
from typing import Any
from zlib import crc32

from instrument import _real
from instrument._guard import need_frames
from instrument._journal import format
from instrument._journal.attributes import encode_one

__all__ = [
    "begin_record",
    "byte_at",
    "clock",
    "copy_as",
    "end_record",
    "has_frames",
    "is_encodable",
    "isnan",
    "link_text",
    "lookup",
    "new_object",
    "note_record",
    "numbers_record",
    "random_bits",
    "reseed",
    "set_function_attribute",
    "set_item",
    "set_variable",
    "simple_attribute",
    "simple_attributes",
    "store",
    "thread_id",
    "thread_serial",
]

_begin = format.BEGIN_HEAD.pack
_end = format.HEAD.pack
_checksum = format.CHECKSUM.pack
_key = struct.Struct("<H").pack
_sized = struct.Struct("<cI").pack
_integer = struct.Struct("<cq").pack
_float = struct.Struct("<cd").pack
_BEGIN, _END = format.BEGIN, format.END
_BEGIN_SIZE, _END_SIZE = format.BEGIN_HEAD.size + format.CHECKSUM.size, format.SMALLEST
_MOST_PAIRS, _MOST_ITEMS = 64, 256
_MOST_BYTES = _MOST_PAIRS * 517

clock = _real.time.monotonic_ns
thread_id: Any = _real.thread.get_ident
# Private, because `random.seed(0)` in the program must not make ids repeat.
_generator = _Generator()
random_bits = _generator.getrandbits
new_object: Any = getattr(operator, "call", object.__new__)
lookup: Any = dict.get
set_function_attribute = setattr
byte_at = operator.getitem
# A Context is a dict that refuses changes.
set_item = dict.__setitem__
store: Any = getattr(operator, "call", lambda function, argument: function(argument))
copy_as = store
# Its `held` is not empty while that thread is setting a variable.
_thread = _real.thread._local()
_serials = itertools.count(1)


class _Numbered(_real.thread._local):  # type: ignore[misc]
    def __init__(self) -> None:
        self.serial = next(_serials)


thread_serial: Any = functools.partial(getattr, _Numbered(), "serial")
"""A number that no other thread has had. A thread's id is given to the next as soon as it has ended."""


def _set_and_hold(setter: Any, value: Any) -> Any:
    """Before Python 3.12 the collector can run inside `ContextVar.set`.

    A finalizer that opens a span would then free the mapping that is being read, and crash the interpreter. So
    whoever interrupts a call holds what it displaces, until that call is over.
    """
    try:
        held = _thread.held
    except AttributeError:
        held = vars(_thread).setdefault("held", [])
    if held:
        held.append(contextvars.copy_context())
        return setter(value)
    try:
        held.append(None)
        return setter(value)
    finally:
        held.clear()


set_variable: Any = _set_and_hold if sys.version_info < (3, 12) else store


def has_frames(count: int) -> bool:
    """Whether the stack has room for so many more."""
    try:
        need_frames(count)
    except RecursionError:
        return False
    return True


def reseed(seed: bytes) -> None:
    _generator.seed(int.from_bytes(seed, "little"))


def begin_record(
    flags: int, time: int, span: int, parent: int, high: int, low: int, thread: int, name: str, attributes: bytes
) -> bytes:
    text = name.encode()
    size = len(text)
    body = _begin(_BEGIN, flags, _BEGIN_SIZE + size + len(attributes), time, span, parent, high, low, thread, size)
    body += text + attributes
    return body + _checksum(crc32(body))


def end_record(time: int, span: int) -> bytes:
    body = _end(_END, 0, _END_SIZE, time, span)
    return body + _checksum(crc32(body))


note_record = format.note


def numbers_record(kind: int, time: int, span: int, *numbers: float) -> bytes:
    return format.record(kind, time, span, struct.pack(f"<{len(numbers)}d", *numbers))


def link_text(high: int, low: int, span: int, flags: int) -> str:
    """A link's target as it travels through an engine: the text of its record, and then the trace flags."""
    return f"{high:016x}{low:016x}{span:016x}{flags:02x}"


def is_encodable(text: str) -> bool:
    """False if it has a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def simple_attribute(key: Any, value: Any) -> bytes | None:
    return simple_attributes({key: value}) if type(key) is str else None


def simple_attributes(data: Any) -> bytes | None:
    """Encoded attributes if they are few, short and of plain types, so that nothing needs cleaning."""
    if type(data) is not dict or len(data) > _MOST_PAIRS:
        return None
    encoded = b""
    try:
        for key, value in tuple(data.items()):
            if type(key) is not str or not 0 < len(key) < 256 or key == "name":
                return None
            kind, name = type(value), key.encode()
            if kind is int and -0x8000000000000000 <= value <= 0x7FFFFFFFFFFFFFFF:
                encoded += _key(len(name)) + name + _integer(b"i", value)
            elif kind is str and len(value) <= _MOST_BYTES:
                encoded += _key(len(name)) + name + _sized(b"s", len(text := value.encode())) + text
            elif kind is float:
                encoded += _key(len(name)) + name + _float(b"d", value)
            elif kind is bool:
                encoded += _key(len(name)) + name + (b"T" if value else b"F")
            elif (kind is list or issubclass(kind, tuple)) and _are_simple(value):
                encoded += encode_one(key, value)
            else:
                return None
    except UnicodeEncodeError:
        return None
    return encoded if len(encoded) <= _MOST_BYTES else None


def _are_simple(items: Any) -> bool:
    """All of one plain type, as in a shape."""
    if len(items) > _MOST_ITEMS:
        return False
    kinds = set(map(type, items))
    if kinds == {int}:
        return bool(min(items) >= -0x8000000000000000 and max(items) <= 0x7FFFFFFFFFFFFFFF)
    return len(kinds) <= 1 and kinds <= {str, float, bool}
