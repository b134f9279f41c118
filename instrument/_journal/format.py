"""The bytes of a segment, format version 1."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any
from zlib import crc32

VERSION = 1
MAGIC = b"INSTJRNL"

# magic, version, file size, wall clock minus monotonic clock, spans ended before this segment, and the offset at
# which the previous segment's records ended. Every later version keeps the magic, the version and the checksum's place.
HEADER = struct.Struct("<8sIQqQQ")
CHECKSUM = struct.Struct("<I")
# The only bytes that change in place, with a checksum of their own: what was lost for want of a next segment.
LOST = struct.Struct("<QQ")  # records, and the spans among them
LOST_AT = HEADER.size + CHECKSUM.size
RECORDS_AT = LOST_AT + LOST.size + CHECKSUM.size

# Every record starts with kind, flags, whole size, time and subject, and ends with a checksum.
# The time is signed, since one that a program gives may lie before the host booted.
HEAD = struct.Struct("<BBIqQ")
# then parent, trace id (high and low half), thread and the name's length; then name and attributes
BEGIN_HEAD = struct.Struct("<BBIqQQQQQH")
# then the text's length; then text and attributes
NOTE_HEAD = struct.Struct("<BBIqQI")
SMALLEST = HEAD.size + CHECKSUM.size
# The CRC-32 of any bytes followed by their own CRC-32.
WHOLE = 0x2144DF1C
# The system's id of a thread has so many bits. Above them, readers count the earlier threads that had the same id.
THREAD_BITS = 48
THREAD_MASK = (1 << THREAD_BITS) - 1

BEGIN, END = 0xE1, 0xE2
ATTRIBUTES, EVENT, LINK, STATUS, RENAME, LINEAGE = range(0xE3, 0xE9)  # notes
FIRST, FINAL, USAGE, SAMPLE = range(0xE9, 0xED)  # numbers
PROCESS, THREAD, HOST, GPU = range(0xED, 0xF1)  # facts, as JSON
STACKS = 0xF5  # a part of a compressed stream of JSON
ORIGIN = 0xFD  # a note: the kind and scope of a span that came through the OpenTelemetry API

# Flags of BEGIN. MARK also applies to EVENT.
OVERLAPPED, SUSPENDS = 1, 2  # flags of a FIRST with no numbers: why the samples are not this task's alone
SAMPLED, REMOTE_PARENT, DELEGATED, MARK, HAS_TRACE_STATE, RANDOM_TRACE_ID = 1, 2, 4, 8, 16, 32
LINK_TRACE_FLAGS, LINK_REMOTE = 0x03, 0x80  # flags of a LINK: those of its target's context
AFRESH = 1  # flag of STACKS: its stream and its numbering begin here

STACK_JOURNAL = "stacks"  # the name in the facts of a journal of stacks
GPU_JOURNAL = "gpus"  # and in those of a journal of GPU readings
STACK_TICK = 10_000  # nanoseconds in one step of a stack's time
LAST_STACK = -1  # in place of a share of a CPU: the thread's process ended with it here

LINK_IDS = 48  # the text of a LINK: so many hex digits, of the trace's id and the span's
MAX_NAME = 4096  # characters
MAX_VALUE = 64 << 10  # characters or bytes in one value
MAX_ITEMS = 4096  # in one list
MAX_DEPTH = 16  # of nested lists and mappings in one value
MAX_ATTRIBUTES = 1024  # on one span, event or link
MAX_ATTRIBUTE_BYTES = 1 << 20  # all of them together
MAX_EVENTS = 1024  # and links, on one span
MAX_RECORD = 4 << 20
MAX_SEGMENT = 1 << 30

# Attributes with a meaning of their own.
TRUNCATED = "instrument.truncated"
SCOPE = "otel.scope.name"
LINK_STATE = "w3c.tracestate"
USAGE_PREFIX = "instrument.task."

NAN = float("nan")


def from_trace_flags(trace_flags: int) -> int:
    """The flags of a BEGIN for those of a W3C `traceparent`, which are 1 for sampled and 2 for a random trace id."""
    return (SAMPLED if trace_flags & 1 else 0) | (RANDOM_TRACE_ID if trace_flags & 2 else 0)


def to_trace_flags(flags: int) -> int:
    return (1 if flags & SAMPLED else 0) | (2 if flags & RANDOM_TRACE_ID else 0)


def seal(body: bytes) -> bytes:
    return body + CHECKSUM.pack(crc32(body))


def header(size: int, wall_offset: int, spans_before: int, previous_end: int = 0) -> bytes:
    return seal(HEADER.pack(MAGIC, VERSION, size, wall_offset, spans_before, previous_end)) + lost(0, 0)


def lost(records: int, spans: int) -> bytes:
    return seal(LOST.pack(records, spans))


def record(kind: int, time: int, subject: int, payload: bytes = b"", flags: int = 0) -> bytes:
    return seal(HEAD.pack(kind, flags, SMALLEST + len(payload), time, subject) + payload)


def note(kind: int, time: int, span: int, text: str = "", attributes: bytes = b"", flags: int = 0) -> bytes:
    encoded = text.encode()
    size = NOTE_HEAD.size + len(encoded) + len(attributes) + CHECKSUM.size
    return seal(NOTE_HEAD.pack(kind, flags, size, time, span, len(encoded)) + encoded + attributes)


def pack_numbers(values: Sequence[float | None]) -> bytes:
    """Doubles hold every count of bytes exactly, and NaN stands for unknown."""
    return struct.pack(f"<{len(values)}d", *[NAN if value is None else value for value in values])


def numbers(kind: int, time: int, subject: int, values: Sequence[float | None]) -> bytes:
    return record(kind, time, subject, pack_numbers(values))


def parse_numbers(payload: bytes, count: int) -> list[float | None]:
    """Exactly `count` values: later versions may append more, and earlier ones wrote fewer."""
    present = min(count, len(payload) // 8)
    values = struct.unpack_from(f"<{present}d", payload)
    return [value if abs(value) < 1e30 else None for value in values] + [None] * (count - present)


def numbers_in(whole: bytes) -> list[float | None]:
    """Of a whole record."""
    return parse_numbers(whole[HEAD.size :], (len(whole) - SMALLEST) // 8)


def facts(kind: int, time: int, subject: int, values: dict[str, Any]) -> bytes:
    import json

    return record(kind, time, subject, json.dumps(values, separators=(",", ":")).encode())


def whole_size(data: bytes, at: int) -> int:
    """The size of the record at `at`, or 0 if no whole record is there."""
    if at + SMALLEST > len(data):
        return 0
    size: int = HEAD.unpack_from(data, at)[2]
    fits = SMALLEST <= size <= min(MAX_RECORD, len(data) - at)
    return size if fits and crc32(data[at : at + size]) == WHOLE else 0


def end_of_records(data: bytes, at: int = RECORDS_AT) -> int:
    """Where a segment's whole records end. Its writer may be in the middle of the next."""
    while size := whole_size(data, at):
        at += size
    return at
