"""Fields of a record, and a sketch's buckets. Compiled code gets the same functions from `fields.h`."""

from __future__ import annotations

import math
import struct
from zlib import crc32

from instrument._journal.format import WHOLE

__all__ = ["bucket_of", "f64", "holds", "i64", "is_whole", "u8", "u16", "u32", "u64"]

_U16, _U32, _U64, _I64, _F64 = (struct.Struct("<" + code).unpack_from for code in "HIQqd")
BUCKETS_PER_DOUBLING, LEAST_EXPONENT = 128, -24
BUCKETS = 80 * BUCKETS_PER_DOUBLING + 1


def u8(data: bytes, at: int) -> int:
    return data[at]


def u16(data: bytes, at: int) -> int:
    return int(_U16(data, at)[0])


def u32(data: bytes, at: int) -> int:
    return int(_U32(data, at)[0])


def u64(data: bytes, at: int) -> int:
    return int(_U64(data, at)[0])


def i64(data: bytes, at: int) -> int:
    return int(_I64(data, at)[0])


def f64(data: bytes, at: int) -> float:
    return float(_F64(data, at)[0])


def is_whole(data: bytes, at: int, end: int) -> bool:
    return crc32(data[at:end]) == WHOLE


def holds(data: bytes, at: int, size: int, text: bytes) -> bool:
    return data[at : at + size] == text


def bucket_of(value: float) -> int:
    """Bucket 0 is for zero and whatever else is too small."""
    if not value >= 2.0**LEAST_EXPONENT:
        return 0
    fraction, exponent = math.frexp(value)
    step = int((2 * fraction - 1) * BUCKETS_PER_DOUBLING)
    return min(BUCKETS - 1, 1 + (exponent - 1 - LEAST_EXPONENT) * BUCKETS_PER_DOUBLING + step)


def middle_of(bucket: int) -> float:
    """Within 0.4% of every value in the bucket."""
    doublings, step = divmod(bucket - 1, BUCKETS_PER_DOUBLING)
    return math.ldexp(1 + (step + 0.5) / BUCKETS_PER_DOUBLING, doublings + LEAST_EXPONENT) if bucket else 0.0
