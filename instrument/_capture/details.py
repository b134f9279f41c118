"""What only some spans have: attributes set later, events, links, a status, a twin in the program's provider."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceState

from instrument._capture.core import context, stacktrace, values
from instrument._capture.core.hot import TRACED, LiveSpan, encode_if_simple
from instrument._journal import attributes as codec
from instrument._journal import format

# The SDK's spans keep as many events, and links.
_MOST_READABLE = 128


def _encode(span: LiveSpan, attributes: Mapping[Any, Any] | None) -> tuple[Mapping[str, Any], bytes]:
    """What is kept of them, and its bytes."""
    if not attributes:
        return {}, b""
    if (encoded := encode_if_simple(attributes)) is not None:
        return attributes, encoded
    cleaned = values.clean(values.as_in_opentelemetry(attributes) if span.flags & TRACED else attributes)
    return cleaned, codec.encode(cleaned)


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
    context: SpanContext | None = None
    trace_state: TraceState | None = None
    range: Any = None
    origin: LiveSpan | None = None
    """The `profile()` object that this span stands in for, when that is used more than once."""
    scope: str | None = None
    renames = True
    """Whether an attribute `name` is shown in place of the name. That is Ray's rule, and so only `profile`'s."""
    start_time: int | None = None
    end_time: int | None = None
    """Of a span that was over before its outcome was known."""
    links: tuple[SpanContext, ...] = ()
    """For the delegate, whose sampler may ask for them as it starts."""
    sample: Callable[[int], tuple[bool, TraceState | None]] | None = None
    """Decides by the trace's id whether it is exported, and gives its trace state."""
    displaced: Context | None = None
    """Of a stranded span: the context from before it."""
    borrowers: deque[Context] | None = None
    """The contexts of stranded children, in which this span is now the current one."""
    end_flag: Any = None
    """Of a span that was open across a fork: a shared byte, which is set at its end."""
    event_records: deque[bytes] | None = None
    link_records: deque[bytes] | None = None
    """The latest of each, where an instrumentation may ask for them."""
    _cleaner: values.Cleaner | None = None
    _status = StatusCode.UNSET
    _has_description = False

    def __init__(self) -> None:
        self.kept: dict[int, bytes] = {}
        """The latest record of each kind that a new segment must restate."""

    def restate(self, span: LiveSpan) -> bytes:
        records = b"".join(tuple(self.kept.values()))
        if self._cleaner is None:
            return records
        return records + format.note(format.ATTRIBUTES, 0, span.id, "", codec.encode(dict(self._cleaner.values)))

    def set_attributes(self, span: LiveSpan, attributes: Mapping[Any, Any]) -> None:
        if span.flags & TRACED:
            attributes = values.as_in_opentelemetry(attributes)
        if self._cleaner is None:
            # From here on the limits are counted, those that were set so far included.
            self._cleaner = values.Cleaner()
            if span.late:
                self._cleaner.add(codec.decode(b"".join(span.late.copy().values())))
            span.late = False
        if kept := self._cleaner.add(attributes):
            span._note(format.ATTRIBUTES, "", codec.encode(kept))
            if self.delegate is not None:
                self.delegate.set_attributes(kept)

    def tell_delegate(self, span: LiveSpan, key: str, value: Any) -> None:
        self.delegate.set_attribute(key, value)

    def set_extra_data(self, span: LiveSpan, extra_data: Mapping[Any, Any]) -> None:
        self.set_attributes(span, extra_data)
        if extra_data.get("name") is not None:
            self.update_name(span, extra_data["name"])

    def add_event(
        self, span: LiveSpan, name: object, attributes: Mapping[Any, Any] | None, timestamp: int | None, flags: int = 0
    ) -> None:
        text, (cleaned, encoded) = values.name(name), _encode(span, attributes)
        time = None if timestamp is None else span.recorder.monotonic(timestamp)
        record = span._note(format.EVENT, text, encoded, flags, time)
        if self.delegate is not None:
            self.delegate.add_event(text, cleaned, timestamp)
        elif context.own_provider is not None:
            self.event_records = _with_latest(self.event_records, record)

    def add_link(self, span: LiveSpan, target: SpanContext, attributes: Mapping[Any, Any] | None) -> None:
        if not target or not (target.is_valid or attributes or target.trace_state):
            return
        cleaned, encoded = _encode(span, attributes)
        if target.trace_state:
            encoded += codec.encode_one(format.LINK_STATE, target.trace_state.to_header())
        # The target's trace flags, then "whether it is remote is known" and "it is remote".
        flags = target.trace_flags & 3 | 0x40 | 0x80 * bool(target.is_remote)
        record = span._note(format.LINK, f"{target.trace_id:032x}{target.span_id:016x}", encoded, flags)
        if self.delegate is not None:
            self.delegate.add_link(target, cleaned)
        elif context.own_provider is not None:
            self.link_records = _with_latest(self.link_records, record)

    def update_name(self, span: LiveSpan, name: object) -> None:
        text = values.name(name)
        self.kept[format.RENAME] = span._note(format.RENAME, text, b"")
        if self.delegate is not None:
            self.delegate.update_name(text)

    def set_status(self, span: LiveSpan, status: Status | StatusCode, description: str | None) -> None:
        code = status if isinstance(status, StatusCode) else status.status_code
        given = description if isinstance(status, StatusCode) else status.description
        # The API's `use_span` and most instrumentations put an exception's text here, so it is masked.
        self._change_status(span, code, stacktrace.message_of(given) if given else "")

    def _change_status(self, span: LiveSpan, code: StatusCode, text: str) -> None:
        # By the specification OK is final, and UNSET cannot be set.
        if code is StatusCode.UNSET or self._status is StatusCode.OK:
            return
        # The SDK keeps the first reason for an error.
        if span.flags & TRACED and code is self._status and (self._has_description or not text):
            return
        self._status, self._has_description = code, bool(text)
        text = values.text(text, format.MAX_VALUE) if code is StatusCode.ERROR else ""
        self.kept[format.STATUS] = span._note(format.STATUS, text, b"", code.value)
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
        message = stacktrace.message_of(error)
        described = _described(error, message, stacktrace.whole(error, message, span.recorder))
        if span.flags & TRACED:
            described["exception.escaped"] = str(escaped)
        self.add_event(span, "exception", described | dict(attributes or {}), timestamp)

    def fail(self, span: LiveSpan, error: BaseException, parent: int) -> None:
        """Record the exception that is leaving the span for that parent, unless it is only a way to stop."""
        if span.flags & TRACED:
            span.data.fail(span, error)
            return
        if _only_stops(error) or (isinstance(error, SystemExit) and error.code in (None, 0)):
            return
        message = stacktrace.message_of(error)
        described = _described(error, message, stacktrace.leaving(error, message, span.recorder, span.id, parent))
        span.set_attribute("error.type", described["exception.type"])
        self._change_status(span, StatusCode.ERROR, f"{type(error).__name__}: {message}")
        self.add_event(span, "exception", described, None)


def details_of(span: LiveSpan) -> Details:
    if span.details is None:
        span.details = Details()
    return span.details


def _with_latest(records: deque[bytes] | None, record: bytes) -> deque[bytes]:
    records = deque(maxlen=_MOST_READABLE) if records is None else records
    records.append(record)
    return records


def _described(error: BaseException, message: str, stack: str) -> dict[str, str]:
    return {"exception.type": stacktrace.type_name(error), "exception.message": message, "exception.stacktrace": stack}
