"""Every case of a span that the hot path leaves out: providers, profilers, foreign parents, errors, reuse."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import decorators
from instrument._capture.core import context, values
from instrument._capture.core.hot import LiveSpan, connect, encode_if_simple, profile, put
from instrument._capture.core.primitives import begin_record, clock, end_record, random_bits, thread_id
from instrument._capture.details import Details
from instrument._capture.session.current import application_records, current_recorder
from instrument._capture.session.state import session
from instrument._guard import failed, guarded
from instrument._journal import attributes as codec
from instrument._journal import format

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

SCOPE = "instrument"
_LOW = (1 << 64) - 1


class NullSpan(trace.NonRecordingSpan):
    def set_extra_data(self, extra_data: object) -> None:
        """As on Ray's profile events."""


NULL_SPAN = NullSpan(trace.INVALID_SPAN_CONTEXT)


def details_of(span: LiveSpan) -> Details:
    if span.details is None:
        span.details = Details()
    return span.details


def of_delegate(span: LiveSpan, name: str) -> Any:
    if span.details is None or span.details.delegate is None:
        raise AttributeError(f"a span has {name!r} only under the program's own TracerProvider")
    return getattr(span.details.delegate, name)


def is_open(span: LiveSpan) -> bool:
    """False also for a span inherited through a fork: that one is the parent's to record and to end."""
    recorder = span.recorder
    return recorder is not None and bool(recorder.unforked[0]) and span in recorder.open


def check_arguments(caller: str, name: object, attributes: object) -> None:
    if not isinstance(name, str):
        hint = f'. Write @{caller}("a name")' if callable(name) else ""
        raise TypeError(f"{caller}() takes a string as its name, not {type(name).__name__}{hint}")
    if attributes is not None and not isinstance(attributes, Mapping):
        raise TypeError(f"{caller}() takes a mapping as its attributes, not {type(attributes).__name__}")


def profile_unusual(event_type: object, extra_data: object) -> Any:
    """`profile()` for arguments that are not exactly a `str` and a `dict`."""
    if _settings.current().enabled:
        check_arguments("profile", event_type, extra_data)
    elif callable(event_type):
        return event_type
    span = profile(values.text(event_type if isinstance(event_type, str) else type(event_type).__name__))
    span.data = extra_data if isinstance(extra_data, Mapping) else None
    return span


def scoped_profile(scope: str, event_type: str, extra_data: object = None) -> Any:
    span = profile(event_type, extra_data)
    if type(span) is LiveSpan:
        details_of(span).scope = scope
    return span


def _factory(span: LiveSpan) -> functools.partial[Any]:
    if span.details is not None and span.details.scope is not None:
        return functools.partial(scoped_profile, span.details.scope, span.label, span.data)
    return functools.partial(profile, span.label, span.data)


def decorate(span: LiveSpan, function: Any) -> Any:
    return decorators.wrap(function, _factory(span), stepped=False)


def enter_afresh(span: LiveSpan) -> Any:
    """Enter a span when no recorder is running yet, or when this `profile()` object has been used before."""
    if span.details is not None and span.details.scope is not None and not application_records():
        return NULL_SPAN
    if current_recorder() is None:
        return NULL_SPAN
    if span.recorder is not None:
        # Others may still hold the first use as their parent, so each later use is a span of its own.
        details_of(span)
        origin, span = span, _factory(span)()
        details_of(span).origin = origin
    return span.__enter__()


def begin(span: LiveSpan, recorder: Recorder, outer: Context, flags: int = 0) -> Context:
    """As `LiveSpan._begin`, for every span that it passes on."""
    details = details_of(span)
    simple = encode_if_simple(span.data)
    name, attributes = values.text(span.label), values.clean(span.data) if simple is None else dict(span.data)
    if details.renames and "name" in attributes and span.data.get("name") is not None:
        attributes["instrument.event_type"], name = name, values.text(values.describe(attributes["name"]))
    if len(span.label) > format.MAX_NAME:
        attributes[format.TRUNCATED] = int(attributes.get(format.TRUNCATED, 0)) + 1  # type: ignore[arg-type]
        simple = None
    recorder.attend()
    recorder.wait_for_gpu()

    inside = outer if context.SPAN_KEY in outer else Context({**recorder.inherited, **outer})
    above = trace.get_current_span(inside)
    parent = found if (found := above.get_span_context()).is_valid else None
    ours: Any = above
    # Decided at the root only, so that a provider set in mid-trace does not split the trace.
    if type(ours) is not LiveSpan or ours.flags & format.DELEGATED:
        with guarded("starting a span through the program's TracerProvider"):
            _delegate(recorder, details, name, attributes, inside)
    if details.delegate is not None:
        own = details.delegate.get_span_context()
        trace_id, sampled, trace_state = own.trace_id, own.trace_flags.sampled, own.trace_state
        # The SDK draws from `random`, so after `random.seed()` it can repeat the id of an open span.
        span.id = random_bits(64) if own.span_id in recorder.delegated else own.span_id
        recorder.delegated.add(span.id)
        flags |= format.DELEGATED
    else:
        trace_id = parent.trace_id if parent else random_bits(128) or 1
        sampled = (
            bool(ours.flags & format.SAMPLED) if type(ours) is LiveSpan else recorder.sampler.keeps(trace_id, parent)
        )
        trace_state = parent.trace_state if parent else None
        span.id = random_bits(64) or 1

    parent_id = ours.id if type(ours) is LiveSpan else parent.span_id if parent else 0
    lineage: dict[str, codec.Value] = {}
    nearest: Any = outer.get(context.OWN_SPAN_KEY)
    if nearest is not None and nearest is not ours and nearest.high << 64 | nearest.low == trace_id:
        lineage["parent"], parent_id = f"{parent_id:016x}", nearest.id
    elif nearest is None and recorder.root_parent and type(ours) is not LiveSpan and parent and not parent.is_remote:
        # The program's own root span is not in the recording, but the one that started the program is.
        lineage["parent"], parent_id = f"{parent_id:016x}", recorder.root_parent
    if trace_state:
        details.trace_state, lineage["trace_state"] = trace_state, trace_state.to_header()
        flags |= format.HAS_TRACE_STATE
    if details.scope is not None:
        attributes[format.SCOPE], simple = details.scope, None
    flags |= format.SAMPLED * sampled | format.REMOTE_PARENT * bool(parent and parent.is_remote)

    span.high, span.low, span.flags = trace_id >> 64, trace_id & _LOW, flags
    start, encoded = recorder.monotonic(details.start_time), simple or codec.encode(attributes)
    span.record = begin_record(flags, start, span.id, parent_id, span.high, span.low, thread_id(), name, encoded)
    span.recorder = recorder
    recorder.open.add(span)
    recorder.store(span.record)
    if lineage:
        details.keep(span, format.LINEAGE, format.note(format.LINEAGE, start, span.id, "", codec.encode(lineage)))
    if recorder.nvtx is not None and details.start_time is None and not flags & format.MARK:
        details.range = recorder.nvtx.open(name, attributes.get("cname"))
    return inside if details.delegate is None else Context({**inside, context.OWN_SPAN_KEY: span})


def _delegate(
    recorder: Recorder, details: Details, name: str, attributes: dict[str, codec.Value], inside: Context
) -> None:
    if (provider := context.provider()) is None:
        return
    links = [trace.Link(target) for target in details.links]
    tracer = recorder.tracer(provider, details.scope or SCOPE)
    twin = tracer.start_span(name, inside, attributes=attributes, links=links, start_time=details.start_time)
    own = twin.get_span_context()
    if own.is_valid and own != trace.get_current_span(inside).get_span_context():
        details.delegate = twin


def annotate(span: LiveSpan, method: str, *arguments: Any) -> None:
    try:
        if is_open(span):
            getattr(details_of(span), method)(span, *arguments)
    except Exception as error:
        failed(f"{method}()", error)


def end(span: LiveSpan, end_time: int | None = None) -> None:
    if not is_open(span):
        return
    recorder, details = span.recorder, details_of(span)
    recorder.wait_for_gpu()
    record = end_record(clock() if end_time is None else recorder.monotonic(end_time), span.id)
    recorder.open.discard(span)
    try:
        recorder.write(record)
    except ValueError:
        recorder.append(span.record + details.restate(span) + record, 1)
    recorder.ended += 1
    if details.range is not None and recorder.nvtx is not None:
        recorder.nvtx.close(details.range)
    if details.delegate is not None:
        recorder.delegated.discard(span.id)
        with guarded("ending a span through the program's TracerProvider"):
            details.delegate.end(end_time)


def leave(span: LiveSpan, error: BaseException | None) -> None:
    """End a span and put back the context from before it, if it is current here.

    It is not when a generator is closed from somewhere else, and then that place's context must stay as it is.
    """
    current: Any = context.get().get(context.SPAN_KEY)
    while type(current) is LiveSpan and current is not span:
        if current.details is not None and current.details.origin is span:
            span = current
            break
        current = current.outer and current.outer.get(context.SPAN_KEY)
    # Another library's span that was left current inside ours hides the chain.
    if span.outer is not None and (current is span or context.get().get(context.OWN_SPAN_KEY) is span):
        put(span.outer)
    span.inner = span.outer = None
    try:
        if error is not None and is_open(span):
            details_of(span).fail(span, error)
    finally:
        end(span)


def interrupted(span: LiveSpan, error: BaseException) -> None:
    """`error` came up inside our own code. The span must not stay open or current, whoever's error it is."""
    with contextlib.suppress(Exception):
        if is_open(span):
            leave(span, error)
    if not isinstance(error, Exception):
        raise error
    failed("recording a span", error)


def mark(name: str, attributes: Mapping[Any, Any] | None = None) -> None:
    """Record an instant: an event on the current span, or a span of no length where there is none."""
    if session.off:
        return
    if _settings.current().enabled:
        check_arguments("mark", name, attributes)
    with guarded("recording a mark"):
        if (recorder := current_recorder()) is None:
            return
        outer = context.get()
        current: Any = outer.get(context.SPAN_KEY)
        if type(current) is LiveSpan and is_open(current):
            details_of(current).add_event(current, name, attributes, None, format.MARK)
        else:
            span = profile(name, attributes)
            details_of(span).renames = False
            details_of(span).start_time = now = clock() + recorder.writer.wall_offset
            begin(span, recorder, outer, format.MARK)
            end(span, now)
        if recorder.nvtx is not None:
            recorder.nvtx.mark(values.text(name), attributes and attributes.get("cname"))


trace.Span.register(LiveSpan)
connect(session, sys.modules[__name__])
# A pickled `profile()` from an earlier version names this module.
sys.modules["instrument._capture.hot"] = sys.modules[LiveSpan.__module__]
