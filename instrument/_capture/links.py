"""A link's target as text, which is how it travels through an engine and how the journal holds it."""

from __future__ import annotations

import struct
from typing import Any

from opentelemetry.trace import SpanContext, TraceFlags

from instrument._journal import format

IDS = 48
"""So many hex digits are the trace's id and the span's. The trace flags follow."""
_pack = struct.Struct(">QQQB").pack


def link_to(span: Any) -> str:
    # Under a provider the id that the backend knows is its twin's.
    number = span.get_span_context().span_id if span.flags & format.DELEGATED else span.id
    return _pack(span.high, span.low, number, span.flags & format.SAMPLED).hex()


def parse(link: str) -> SpanContext:
    return SpanContext(int(link[:32], 16), int(link[32:IDS], 16), True, TraceFlags(int(link[IDS:], 16)))
