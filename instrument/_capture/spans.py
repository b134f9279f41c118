"""Every case of a span that the hot path leaves out: providers, profilers, foreign parents, errors, reuse."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import forks, stacking
from instrument._capture.core import context, dynamo, values
from instrument._capture.core.hot import (
    STRANDED,
    TRACED,
    LiveSpan,
    connect,
    encode_if_simple,
    profile,
    put_back,
    random_id,
)
from instrument._capture.core.primitives import clock
from instrument._capture.details import Details
from instrument._capture.details import details_of as details_of
from instrument._capture.readable import SCOPE
from instrument._capture.readable import member as member
from instrument._capture.session.current import application_records, current_recorder
from instrument._capture.session.current import recorder_of_this_call as recorder_of_this_call
from instrument._capture.session.state import session
from instrument._guard import failed, guarded, pass_on_if_the_programs
from instrument._journal import attributes as codec
from instrument._journal import format

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

_LOW = (1 << 64) - 1


class Processed(NamedTuple):
    """An open span of the program's own provider."""

    context: trace.SpanContext
    """Held so that its `id` stays its own."""
    span: LiveSpan
    source: weakref.ref[Any]


processed: dict[int, Processed] | None = None
"""Once our processor is on the program's provider: that provider's open spans, by the `id` of their context."""


class NullSpan(trace.NonRecordingSpan):
    def set_extra_data(self, extra_data: object) -> None:
        """As on Ray's profile events."""


NULL_SPAN = NullSpan(trace.INVALID_SPAN_CONTEXT)


def context_of(span: LiveSpan) -> trace.SpanContext:
    if span.recorder is None:
        return trace.INVALID_SPAN_CONTEXT
    flags, state = trace.TraceFlags(format.to_trace_flags(span.flags)), getattr(span.details, "trace_state", None)
    return trace.SpanContext(span.high << 64 | span.low, span.id, False, flags, state)


async def awaited(method: Callable[..., Any], *arguments: Any) -> Any:
    """For `async with`."""
    return method(*arguments)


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


@dynamo.traced_as(dynamo.no_span)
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
    return stacking.decorate(function, _factory(span), stepped=False)


def enter_afresh(span: LiveSpan) -> Any:
    """Enter a span when no recorder is running yet, or when this `profile()` object has been used before."""
    if span.recorder is not None and span.flags & TRACED:
        return span  # `with tracer.start_span(...)` ends the span, and does not make it current.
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
    name, attributes, encoded = _name_and_attributes(span, details)
    if not recorder.plain:
        recorder.wait_for_gpu()

    outer = without_stale_spans(outer)
    above: Any = outer.get(context.SPAN_KEY)
    inside = outer
    if above is None and recorder.inherited:
        inside = Context({**recorder.inherited, **outer})
        above = inside.get(context.SPAN_KEY)
    ours = type(above) is LiveSpan
    found = (above if ours else trace.get_current_span(inside)).get_span_context()
    parent = found if found.is_valid else None
    # Decided at the root only, so that a provider set in mid-trace does not split the trace.
    if not ours or above.flags & format.DELEGATED:
        try:
            _delegate(recorder, details, name, attributes, inside, found)
        except Exception as error:
            failed("starting a span through the program's TracerProvider", error)
    trace_state: trace.TraceState | None
    if (own := details.context) is not None:
        trace_id, sampled, trace_state, number = own.trace_id, own.trace_flags & 1, own.trace_state, own.span_id
        # The SDK draws from `random`, so after `random.seed()` it can repeat the id of an open span.
        span.id = number = random_id() if number in recorder.delegated else number
        recorder.delegated.add(number)
        flags |= format.DELEGATED
    else:
        trace_id = parent.trace_id if parent else random_id() << 64 | random_id()
        sampled = above.flags & format.SAMPLED if ours else recorder.sampler.keeps(trace_id, parent)
        trace_state = parent.trace_state if parent else None
        if details.sample is not None:
            (sampled, trace_state), details.sample = details.sample(trace_id), None
        span.id = random_id()

    exported_parent = above.id if ours else parent.span_id if parent else 0
    parent_id = _recorded_parent(recorder, outer, above, parent, trace_id) or exported_parent
    lineage: dict[str, codec.Value] = {}
    if parent_id != exported_parent:
        lineage["parent"] = f"{exported_parent:016x}"
    if trace_state:
        details.trace_state, lineage["trace_state"] = trace_state, trace_state.to_header()
        flags |= format.HAS_TRACE_STATE
    if details.scope is not None:
        encoded += codec.encode_one(format.SCOPE, details.scope)
    if sampled:
        flags |= format.SAMPLED
    if found.is_remote and parent is not None:
        flags |= format.REMOTE_PARENT
    flags |= format.from_trace_flags((own or found).trace_flags) & format.RANDOM_TRACE_ID

    span.high, span.low, span.flags = trace_id >> 64, trace_id & _LOW, flags
    start = None if details.start_time is None else recorder.monotonic(details.start_time)
    span._open(recorder, start, parent_id, name, encoded)
    if lineage:
        details.kept[format.LINEAGE] = span._note(format.LINEAGE, "", codec.encode(lineage), 0, start)
    if recorder.nvtx is not None and start is None and not flags & format.MARK:
        details.range = recorder.nvtx.open(name, attributes.get("cname"))
    return inside if own is None else Context({**inside, context.OWN_SPAN_KEY: span})


def _recorded_parent(
    recorder: Recorder, outer: Context, above: Any, parent: trace.SpanContext | None, trace_id: int
) -> int | None:
    """The span to go under in the recording, where the true parent is one of the program's own provider's."""
    recorded = processed.get(id(parent)) if processed else None
    if recorded is not None:
        return recorded.span.id
    nearest: Any = outer.get(context.OWN_SPAN_KEY)
    if nearest is not None:
        in_this_trace = nearest.high << 64 | nearest.low == trace_id
        return nearest.id if nearest is not above and in_this_trace else None
    if type(above) is not LiveSpan and parent is not None and not parent.is_remote:
        # The program's own root span is not in the recording, but the one that started the program is.
        return recorder.root_parent
    return None


def without_stale_spans(within: Context) -> Context:
    """Past the spans that are current only because they were ended where this context was out of reach."""
    while type(span := within.get(context.SPAN_KEY)) is LiveSpan:
        if span.flags & STRANDED:
            earlier = span.details.displaced
        elif forks.has_ended_in_parent(span) and within.get(context.BOUND_KEY) is not span:
            earlier = span.outer or {}
        else:
            break
        within = Context(within)
        _revert(within, earlier)
    return within


def _name_and_attributes(span: LiveSpan, details: Details) -> tuple[str, dict[str, Any], bytes]:
    """Cleaned, and the attributes also encoded."""
    name, data = span.label, span.data
    encoded = b"" if data is None else encode_if_simple(data)
    if encoded is not None and len(name) <= format.MAX_NAME:
        return name if name.isascii() else values.text(name), dict(data or ()), encoded
    name, attributes = values.text(name), values.clean(data)
    if details.renames and "name" in attributes and data.get("name") is not None:
        attributes["instrument.event_type"], name = name, values.text(values.describe(attributes["name"]))
    if len(span.label) > format.MAX_NAME:
        attributes[format.TRUNCATED] = int(attributes.get(format.TRUNCATED, 0)) + 1  # type: ignore[arg-type]
    return name, attributes, codec.encode(attributes)


def _delegate(
    recorder: Recorder,
    details: Details,
    name: str,
    attributes: dict[str, codec.Value],
    inside: Context,
    parent: trace.SpanContext,
) -> None:
    if (provider := context.provider()) is None:
        return
    links = [trace.Link(target) for target in details.links] if details.links else ()
    tracer = recorder.tracer(provider, details.scope or SCOPE)
    if processed is not None:
        inside = Context({**inside, context.TWIN_KEY: True})
    twin = tracer.start_span(name, inside, attributes=attributes, links=links, start_time=details.start_time)
    own = twin.get_span_context()
    if own.is_valid and own != parent:
        details.delegate, details.context = twin, own


def annotate(span: LiveSpan, method: str, *arguments: Any) -> None:
    try:
        if is_open(span):
            getattr(details_of(span), method)(span, *arguments)
    except RecursionError:
        pass  # There may be no room even to call `failed`.
    except Exception as error:
        failed(f"{method}()", error)


def end(span: LiveSpan, end_time: int | None = None) -> None:
    if not is_open(span):
        return
    recorder, details = span.recorder, details_of(span)
    end_time = details.end_time if end_time is None else end_time
    if not recorder.plain:
        recorder.wait_for_gpu()
    span._end(recorder, None if end_time is None else recorder.monotonic(end_time))
    if details.end_flag is not None:
        details.end_flag[0] = 1
    if details.range is not None and recorder.nvtx is not None:
        recorder.nvtx.close(details.range)
    if details.delegate is not None:
        recorder.delegated.discard(span.id)
        try:
            details.delegate.end(end_time)
        except Exception as error:
            failed("ending a span through the program's TracerProvider", error)


def leave(span: LiveSpan, error: BaseException | None) -> None:
    """End a span and put back the context from before it, if it is current here.

    It is not when a generator is closed from somewhere else, and then that place's context must stay as it is.
    """
    here = context.get()
    current: Any = here.get(context.SPAN_KEY)
    while current is not span and type(current) is LiveSpan and current.recorder is not None:
        if current.details is not None and current.details.origin is span:
            span = current
            break
        earlier = current.details.displaced if current.flags & STRANDED else current.outer
        current = earlier and earlier.get(context.SPAN_KEY)
    if (outer := span.outer) is not None:
        # Another library's span that was left current inside ours hides the chain.
        is_current = current is span or here.get(context.OWN_SPAN_KEY) is span
        if not (is_current and put_back(span)) and span._is_ours():
            _strand(span)
    span.inner = span.outer = span.reset_token = None
    try:
        if error is not None and is_open(span):
            details_of(span).fail(span, error, getattr(_nearest(outer), "id", 0))
    except BaseException as failure:
        # After a RecursionError, `LiveSpan.__exit__` records the failure and the end with fewer frames.
        if not isinstance(failure, RecursionError):
            end(span)
        raise
    end(span)


def _nearest(within: Context | None) -> LiveSpan | None:
    """The innermost span of ours in that context."""
    found = within and within.get(context.OWN_SPAN_KEY, within.get(context.SPAN_KEY))
    return found if type(found) is LiveSpan else None


def _strand(span: LiveSpan) -> None:
    """The thread or task that opened the span still has it as the current one, and cannot be reached from here.

    So the `Context` object that it holds is changed in place. The flag is for copies of that, such as with baggage.
    """
    details, parent = details_of(span), _nearest(span.outer)
    details.displaced = span.outer
    span.flags |= STRANDED
    for held in (span.inner, *(details.borrowers or ())):
        _revert(held, span.outer)
        if parent is not None:
            above = details_of(parent)
            above.borrowers = above.borrowers or deque(maxlen=16)
            above.borrowers.append(held)
    details.borrowers = None


def _revert(held: Context, earlier: Context | Any) -> None:
    for key in (context.SPAN_KEY, context.OWN_SPAN_KEY, context.TASK_KEY):
        if key in earlier:
            dict.__setitem__(held, key, earlier[key])
        else:
            dict.pop(held, key, None)


def interrupted(span: LiveSpan, error: BaseException) -> None:
    """`error` came up inside our own code. The span must not stay open or current, whoever's error it is."""
    try:
        if is_open(span):
            leave(span, error)
    except Exception as another:
        pass_on_if_the_programs(another)
    if not isinstance(error, Exception):
        raise error
    failed("recording a span", error)


@dynamo.traced_as(dynamo.no_mark)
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


dynamo.traced_as(dynamo.no_span)(profile)
trace.Span.register(LiveSpan)
connect(session, sys.modules[__name__])
