"""A `TracerProvider` whose spans are `LiveSpan`s, so that any library's spans take the hot path into the recording.

A span begins as one of `profile` does. It then gets the flag `TRACED`, an ORIGIN record with its kind and scope, and
its `Source` in place of `data`. With that flag the slow path follows the SDK's rules where ours differ.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanKind, StatusCode

from instrument._capture import decorators, readable, spans
from instrument._capture.core import context, propagation, values
from instrument._capture.core.hot import TRACED, Current, LiveSpan, encode_if_simple, profile
from instrument._capture.session.current import current_recorder
from instrument._capture.session.flush import flush
from instrument._capture.session.state import session
from instrument._guard import failed, warn_once
from instrument._journal import attributes as codec
from instrument._journal import origin

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

_INTERNAL, _CLIENT = SpanKind.INTERNAL, SpanKind.CLIENT
_ENTRIES = (SpanKind.SERVER, SpanKind.CONSUMER)
_NEW_TRACE = Context({context.SPAN_KEY: trace.INVALID_SPAN})
MANY_OPEN = 2000
_MOST_SCOPES = 256


class TracerProvider(trace.TracerProvider):
    def __init__(self) -> None:
        make = functools.partial(Tracer, sampler=propagation.installed_sampler())
        # Some libraries ask for their tracer on every call.
        self._tracer = functools.lru_cache(_MOST_SCOPES)(make)

    def get_tracer(
        self,
        instrumenting_module_name: str,
        instrumenting_library_version: str | None = None,
        schema_url: str | None = None,
        attributes: Any = None,
        **newer: Any,
    ) -> Tracer:
        scope = encode_scope(instrumenting_module_name, instrumenting_library_version, schema_url, attributes)
        return self._tracer(scope)

    # What programs use of the SDK's provider.

    @property
    def resource(self) -> Any:
        return readable.resource()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        flush()

    def add_span_processor(self, span_processor: object) -> None:
        warn_once(
            "span processor",
            f"{type(span_processor).__name__} will get no spans: this TracerProvider exports by the OTEL_* variables "
            "and runs no processors. To keep it, set the SDK's provider first and then call "
            "instrument.integrations.opentelemetry.enable()",
        )


def the_provider() -> trace.TracerProvider:
    """There is one, so that the hot path can tell it from the program's own by identity."""
    if context.own_provider is None:
        context.own_provider = TracerProvider()
    return context.own_provider


def encode_scope(name: object, version: object, schema_url: object, attributes: Any) -> bytes:
    name, version, schema_url = (values.text(values.describe(each or "")) for each in (name, version, schema_url))
    return origin.encode(name, version, schema_url, codec.encode(values.clean(values.as_in_opentelemetry(attributes))))


class Source:
    """How a span was started. There is one for each way to call a tracer, not one for each span."""

    def __init__(self, tracer: Tracer, kind: SpanKind, records: bool, sets_status: bool, is_current: bool) -> None:
        self.scope, self.kind, self.number = tracer.scope, kind, kind.value
        self._records, self._sets_status, self._is_current = records, sets_status, is_current

    @staticmethod
    def new_span(name: Any, attributes: Any) -> LiveSpan:
        span: LiveSpan = profile(name if type(name) is str else values.name(name))
        if attributes:
            if encode_if_simple(attributes) is None:
                spans.details_of(span).renames = False
                attributes = values.as_in_opentelemetry(attributes)
            span.data = attributes
        return span

    @staticmethod
    def unrecorded(name: str, parent: Context | None = None) -> trace.Span:
        """While recording is off, the caller's trace still passes through. Older `NoOpTracer`s would drop it."""
        return trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())

    def decorate(self, function: Any, name: str, attributes: Any) -> Any:
        return _decorate(function, functools.partial(Current, self, name, attributes))

    def fail(self, span: LiveSpan, error: BaseException) -> None:
        """As the API's `use_span` does, or for `with tracer.start_span(...)` as the SDK's span."""
        if self._is_current and not isinstance(error, Exception):
            return
        if self._records:
            span.record_exception(error, escaped=not self._is_current)
        if self._sets_status:
            span.set_status(StatusCode.ERROR, f"{type(error).__name__}: {values.describe(error)}")


class Tracer(trace.Tracer):
    def __init__(self, scope: bytes, sampler: Any) -> None:
        self.scope, self._sampler = scope, sampler
        self._sources: dict[tuple[int, bool, bool, bool], Source] = {}
        self._internal, self._client = (self._source(kind, True, True, True) for kind in (_INTERNAL, _CLIENT))

    def _source(self, kind: SpanKind, records: bool, sets_status: bool, is_current: bool) -> Source:
        kind = kind if type(kind) is SpanKind else _INTERNAL
        # An enum's hash is Python code.
        if (found := self._sources.get(key := (id(kind), not records, not sets_status, is_current))) is None:
            found = self._sources[key] = Source(self, kind, records, sets_status, is_current)
        return found

    def start_as_current_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = _INTERNAL,
        attributes: Any = None,
        links: Sequence[Link] | None = None,
        start_time: int | None = None,
        record_exception: bool = True,
        set_status_on_exception: bool = True,
        end_on_exit: bool = True,
        **newer: Any,
    ) -> Any:
        if context is None and start_time is None and end_on_exit and not links and self._sampler is None:
            if record_exception and set_status_on_exception and (kind is _INTERNAL or kind is _CLIENT):
                return Current(self._internal if kind is _INTERNAL else self._client, name, attributes)
            if kind not in _ENTRIES or (session.recorder is not None and not session.recorder.root_parent):
                source = self._source(kind, record_exception, set_status_on_exception, True)
                return Current(source, name, attributes)
        rules = record_exception, set_status_on_exception
        start = functools.partial(self.start_span, name, context, kind, attributes, links, start_time, *rules)
        return _Used(start, end_on_exit, *rules)

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = _INTERNAL,
        attributes: Any = None,
        links: Sequence[Link] | None = None,
        start_time: int | None = None,
        record_exception: bool = True,
        set_status_on_exception: bool = True,
        **newer: Any,
    ) -> Any:
        try:
            if (recorder := session.started() or current_recorder()) is not None:
                source = self._source(kind, record_exception, set_status_on_exception, False)
                return self._start(recorder, source, name, context, attributes, links, start_time)
        except Exception as error:
            failed("recording a span", error)
        return Source.unrecorded(name, context)

    def _start(
        self,
        recorder: Recorder,
        source: Source,
        name: str,
        given: Context | None,
        attributes: Any,
        links: Sequence[Link] | None,
        start_time: int | None,
    ) -> LiveSpan:
        if len(recorder.open) > _abandoned.due:
            _abandoned.end(recorder)
        outer = context.get() if given is None else given
        # Under the span that started the program, all of a server's requests would be one endless trace.
        if recorder.root_parent and source.kind in _ENTRIES and context.SPAN_KEY not in outer:
            outer = _NEW_TRACE
        span = source.new_span(name, attributes)
        if start_time is not None:
            spans.details_of(span).start_time = start_time
        added: dict[str, Any] = {}
        if self._sampler is not None:
            spans.details_of(span).sample = functools.partial(self._sample, span, outer, source.kind, links, added)
        span._begin(recorder, outer)
        span._adopt(source)
        if added:
            span.set_attributes(added)
        for link in links or ():
            span.add_link(link.context, link.attributes)
        return span

    def _sample(
        self, span: LiveSpan, outer: Context, kind: SpanKind, links: Any, added: dict[str, Any], trace_id: int
    ) -> tuple[bool, trace.TraceState | None]:
        result = self._sampler.should_sample(outer, trace_id, span.label, kind, span.data, links or ())
        added.update(result.attributes or {})
        return result.decision.is_sampled(), result.trace_state


class _Used:
    """Any other `start_as_current_span`: as in the SDK, `start_span` and then the API's own `use_span`."""

    def __init__(self, start: Callable[[], trace.Span], *rules: bool) -> None:
        self._start, self._rules = start, rules

    def __enter__(self) -> trace.Span:
        self._use = trace.use_span(self._start(), *self._rules)
        return self._use.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
        return self._use.__exit__(kind, error, traceback)

    def __call__(self, function: Any) -> Any:
        return _decorate(function, functools.partial(_Used, self._start, *self._rules))


def _decorate(function: Any, make: Callable[[], Any]) -> Any:
    # The SDK's decorator takes a class too.
    return decorators.wrap(functools.partial(function) if isinstance(function, type) else function, make, stepped=False)


def end_abandoned(span: LiveSpan) -> None:
    span.set_attribute("instrument.unfinished", True)
    span.end(span.start_time)


class _Abandoned:
    """Ends the spans that a library has dropped without ending them. The SDK's are freed, but ours stay open."""

    due = MANY_OPEN

    def end(self, recorder: Recorder) -> None:
        # The probe is held as a span is that only the recorder still knows.
        probe: set[Any] = {object()}
        candidates = [*probe, *(span for span in recorder.open.copy() if span.flags & TRACED)]
        counts = list(map(sys.getrefcount, candidates))
        for span, count in zip(candidates[1:], counts[1:], strict=True):
            if count <= counts[0]:
                end_abandoned(span)
        self.due = max(MANY_OPEN, 2 * len(recorder.open))


_abandoned = _Abandoned()
