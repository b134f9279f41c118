"""What only some spans have: attributes set later, events, links, a status, a twin in the program's provider."""

from __future__ import annotations

import time
import traceback
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags, TraceState

from instrument._capture.core import values
from instrument._capture.core.hot import LiveSpan
from instrument._journal import attributes as codec
from instrument._journal import format


def type_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _only_stops(error: BaseException) -> bool:
    if isinstance(error, Exception):
        return False
    if isinstance(inner := getattr(error, "exceptions", None), tuple):
        return all(map(_only_stops, inner))
    # By name, so that asyncio, Trio and greenlet need not be imported.
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint(("GeneratorExit", "CancelledError", "Cancelled", "GreenletExit"))


class Details:
    # Defaults live on the class, so that making one costs next to nothing.
    delegate: Any = None
    """The span of the program's own provider, which gets everything that the journal gets."""
    trace_state: TraceState | None = None
    range: Any = None
    origin: LiveSpan | None = None
    """The `profile()` object that this span stands in for, when that is used more than once."""
    scope: str | None = None
    renames = True
    """Whether an attribute `name` is shown in place of the name. That is Ray's rule, and so only `profile`'s."""
    start_time: int | None = None
    links: tuple[SpanContext, ...] = ()
    """For the delegate, whose sampler may ask for them as it starts."""
    _cleaner: values.Cleaner | None = None
    _status = StatusCode.UNSET

    def __init__(self) -> None:
        self.kept: dict[int, bytes] = {}
        """The latest record of each kind that a new segment must restate."""

    def restate(self, span: LiveSpan) -> bytes:
        records = b"".join(tuple(self.kept.values()))
        if self._cleaner is None:
            return records
        return records + format.note(format.ATTRIBUTES, 0, span.id, "", codec.encode(dict(self._cleaner.values)))

    def keep(self, span: LiveSpan, kind: int, record: bytes) -> None:
        self.kept[kind] = record
        span.recorder.store(record)

    def span_context(self, span: LiveSpan) -> SpanContext:
        if self.delegate is not None:
            found: SpanContext = self.delegate.get_span_context()
            return found
        if span.recorder is None:
            return trace.INVALID_SPAN_CONTEXT
        flags = TraceFlags(span.flags & format.SAMPLED)
        return SpanContext(span.high << 64 | span.low, span.id, False, flags, self.trace_state)

    def set_attributes(self, span: LiveSpan, attributes: Mapping[Any, Any]) -> None:
        self._cleaner = self._cleaner or values.Cleaner()
        if kept := self._cleaner.add(attributes):
            span.recorder.store(format.note(format.ATTRIBUTES, time.monotonic_ns(), span.id, "", codec.encode(kept)))
            if self.delegate is not None:
                self.delegate.set_attributes(kept)

    def set_extra_data(self, span: LiveSpan, extra_data: Mapping[Any, Any]) -> None:
        self.set_attributes(span, extra_data)
        if extra_data.get("name") is not None:
            self.update_name(span, extra_data["name"])

    def add_event(
        self, span: LiveSpan, name: object, attributes: Mapping[Any, Any] | None, timestamp: int | None, flags: int = 0
    ) -> None:
        text, cleaned = values.text(values.describe(name)), values.clean(attributes)
        moment = span.recorder.monotonic(timestamp)
        span.recorder.store(format.note(format.EVENT, moment, span.id, text, codec.encode(cleaned), flags))
        if self.delegate is not None:
            self.delegate.add_event(text, cleaned, timestamp)

    def add_link(self, span: LiveSpan, target: SpanContext, attributes: Mapping[Any, Any] | None) -> None:
        cleaned = values.clean(attributes)
        ids = f"{target.trace_id:032x}{target.span_id:016x}"
        span.recorder.store(format.note(format.LINK, time.monotonic_ns(), span.id, ids, codec.encode(cleaned)))
        if self.delegate is not None:
            self.delegate.add_link(target, cleaned)

    def update_name(self, span: LiveSpan, name: object) -> None:
        text = values.text(values.describe(name))
        self.keep(span, format.RENAME, format.note(format.RENAME, time.monotonic_ns(), span.id, text))
        if self.delegate is not None:
            self.delegate.update_name(text)

    def set_status(self, span: LiveSpan, status: Status | StatusCode, description: str | None) -> None:
        code = status if isinstance(status, StatusCode) else status.status_code
        # By the specification OK is final, and UNSET cannot be set.
        if code is StatusCode.UNSET or self._status is StatusCode.OK:
            return
        self._status = code
        text = (description if isinstance(status, StatusCode) else status.description) or ""
        text = values.text(values.describe(text), format.MAX_VALUE) if code is StatusCode.ERROR else ""
        self.keep(span, format.STATUS, format.note(format.STATUS, time.monotonic_ns(), span.id, text, flags=code.value))
        if self.delegate is not None:
            self.delegate.set_status(Status(code, text or None))

    def record_exception(
        self,
        span: LiveSpan,
        error: BaseException,
        attributes: Mapping[Any, Any] | None,
        timestamp: int | None,
        escaped: bool,
    ) -> None:
        # Formatting reads the source files, which is not the enclosing task's I/O.
        with span.recorder.edges.aside():
            stack = "".join(traceback.format_exception(error))
        described = {
            "exception.type": type_name(error),
            "exception.message": values.describe(error),
            "exception.stacktrace": stack[-format.MAX_VALUE :],
        }
        self.add_event(span, "exception", described | dict(attributes or {}), timestamp)

    def fail(self, span: LiveSpan, error: BaseException) -> None:
        """Record the exception that is leaving the span, unless it is only a way to stop."""
        stops = _only_stops(error)
        if stops or (isinstance(error, SystemExit) and error.code in (None, 0)):
            return
        self.set_attributes(span, {"error.type": type_name(error)})
        self.set_status(span, StatusCode.ERROR, f"{type(error).__name__}: {values.describe(error)}")
        self.record_exception(span, error, None, None, True)
