"""A recorded span in OpenTelemetry's terms, within the standard limits. Both encoders start from this."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from instrument._export.otlp import variables
from instrument._journal import format, origin
from instrument._journal.attributes import Value
from instrument._journal.model import NO_NOTES, Event, Link, Span, notes_of

SCOPE = origin.encode("instrument", "", "")
INTERNAL, _KINDS = 0, range(5)  # The values of the API's `SpanKind`.
_PRECIOUS = ("error.type", format.USAGE_PREFIX)
T = TypeVar("T")
Attached = TypeVar("Attached", Event, Link)


def _limit(default: int | None, *names: str) -> int | None:
    limit = variables.count(variables.first_set(*(f"OTEL_{name}_LIMIT" for name in names)))
    return default if limit is None else limit


class Limits(NamedTuple):
    attributes: int | None
    events: int | None
    links: int | None
    event_attributes: int | None
    link_attributes: int | None
    length: int | None

    @classmethod
    def from_environment(cls) -> Limits:
        return cls(
            _limit(128, "SPAN_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"),
            _limit(128, "SPAN_EVENT_COUNT"),
            _limit(128, "SPAN_LINK_COUNT"),
            _limit(128, "EVENT_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"),
            _limit(128, "LINK_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"),
            _limit(None, "SPAN_ATTRIBUTE_VALUE_LENGTH", "ATTRIBUTE_VALUE_LENGTH"),
        )


class Shape(NamedTuple):
    scope: bytes
    """For `origin.decode`. Spans are grouped by these bytes."""
    kind: int
    parent_id: int
    trace_state: str
    attributes: dict[str, Value]
    events: Sequence[tuple[Event, int]]
    """Each with the number of its attributes that were dropped."""
    links: Sequence[tuple[Link, int, str]]
    """The same, and its target's trace state."""
    dropped_attributes: int
    dropped_events: int
    dropped_links: int


def _newest(items: Sequence[T], limit: int | None) -> Sequence[T]:
    return items if limit is None or len(items) <= limit else items[len(items) - limit :]


def _within(attributes: dict[str, Value], count: int | None, length: int | None) -> dict[str, Value]:
    if count is not None and len(attributes) > count:
        # The first stay, as in the SDK. But a failure and a task's usage are recorded last, and matter most.
        kept = set(sorted(attributes, key=lambda key: not key.startswith(_PRECIOUS))[:count])
        attributes = {key: value for key, value in attributes.items() if key in kept}
    if length is None:
        return attributes
    return {key: _shorten(value, length) for key, value in attributes.items()}


def _shorten(value: Value, length: int) -> Value:
    if isinstance(value, tuple):
        return tuple(item[:length] if isinstance(item, str) else item for item in value)
    return value[:length] if isinstance(value, str) else value


def _trim(item: Attached, count: int | None, length: int | None) -> tuple[Attached, int]:
    kept = _within(item.attributes, count, length)
    return item._replace(attributes=kept), len(item.attributes) - len(kept)


def _link(link: Link, limits: Limits) -> tuple[Link, int, str]:
    attributes = dict(link.attributes)
    state = _trace_state(attributes.pop(format.LINK_STATE, ""))
    return *_trim(link._replace(attributes=attributes), limits.link_attributes, limits.length), state


def _trace_state(recorded: Value) -> str:
    # The SDK logs a state that it cannot parse, and this one may come from a damaged recording.
    return state if (state := str(recorded)).isprintable() else ""


@functools.lru_cache(256)
def _library(name: str) -> bytes:
    return origin.encode(name, "", "")


def shape(span: Span, limits: Limits) -> Shape:
    notes, attributes, parent = notes_of(span), span.attributes, span.parent_id or 0
    if notes.origin is not None:
        kind, scope = notes.origin[0] if notes.origin[0] in _KINDS else INTERNAL, notes.origin[1]
    else:
        kind, scope = INTERNAL, _library(str(attributes.pop(format.SCOPE))) if format.SCOPE in attributes else SCOPE
    kept = _within(attributes, limits.attributes, limits.length)
    if notes is NO_NOTES:
        return Shape(scope, kind, parent, "", kept, (), (), len(attributes) - len(kept), 0, 0)
    events = [_trim(event, limits.event_attributes, limits.length) for event in _newest(notes.events, limits.events)]
    links = [_link(link, limits) for link in _newest(notes.links, limits.links)]
    if "parent" in notes.lineage:
        with contextlib.suppress(ValueError):
            parent = int(str(notes.lineage["parent"]), 16) % (1 << 64)
    return Shape(
        scope,
        kind,
        parent,
        _trace_state(notes.lineage.get("trace_state", "")),
        kept,
        events,
        links,
        len(attributes) - len(kept),
        notes.dropped_events + len(notes.events) - len(events),
        notes.dropped_links + len(notes.links) - len(links),
    )
