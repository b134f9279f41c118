"""The hot path: the beginning and the end of a span.

This file runs as plain Python, and Cython compiles it with the types in `hot.pxd`. The common span is handled
here whole. Whatever is rare goes to the slow path, `spans.py`, and to the span's `Details`. That module imports this
one, so it hands itself to `connect`, and mypy checks the calls through the type-only import.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from instrument._capture.core import context
from instrument._capture.core.primitives import *  # noqa: F403
from instrument._guard import pass_on_if_the_programs
from instrument._journal import format

if TYPE_CHECKING:
    from instrument._capture import spans as _slow
    from instrument._capture.details import Details
    from instrument._capture.session.recorder import Recorder
    from instrument._capture.usage.edges import EdgeReader
    from instrument._settings import SamplerMode

# ruff: noqa: F405
_get_context = context.get
_set_context = context.set_bare
_reset_context = context.reset
_Context = Context
_Remote = context.RemoteParent
_SPAN_KEY = context.SPAN_KEY
_PROVIDER_SLOT = context.PROVIDER_SLOT
_PROVIDER_NAME = context.PROVIDER_NAME
_MAX_NAME = format.MAX_NAME
# The flags that a child takes from its parent.
_OF_A_TRACE = format.SAMPLED | format.RANDOM_TRACE_ID
_TRACE_FLAGS = tuple(map(format.to_trace_flags, range(_OF_A_TRACE + 1)))
_DELEGATED = format.DELEGATED
_ORIGIN = format.ORIGIN
_ATTRIBUTES, _LINK, _LINK_IDS = format.ATTRIBUTES, format.LINK, format.LINK_IDS
STRANDED = 0x100
"""A flag that is never recorded: the span was closed from another context, and is still current in its own."""
TRACED = _TRACED = 0x200
"""Nor is this one: the span came from our `TracerProvider`, and its `data` is now a `provider.Source`."""
INHERITED = _INHERITED = 0x400
"""Nor this: the span was open when this process was forked, and its own process may end it. See `forks.py`."""
# A child of a span with one of these flags needs more than its ids.
_RARE = format.DELEGATED | format.HAS_TRACE_STATE | STRANDED | INHERITED
# So many attributes of so many bytes are within every limit, and need no counting.
_MOST_LATE, _LONGEST_LATE = 128, 8000
_RECURSION_ERROR = simple_attribute("error.type", "RecursionError") or b""


def _no_room(record: bytes) -> None:
    raise ValueError("earlier records are waiting")


class BaseRecorder:
    """The fields of `Recorder` that compiled code reads for every span and task."""

    edges: EdgeReader
    mode: SamplerMode
    interval: float
    gpu: bool
    sampled: bool
    """Something needs the sampler, so it is kept running."""
    peak_due: int
    """The process's peak is recorded once it is above this."""

    def __init__(self, unforked: Any) -> None:
        self.unforked = unforked
        self.write: Any = None
        self.open: set[LiveSpan] = set()
        self.ended = 0
        self.backlog: list[tuple[bytes, int]] = []
        # `attend` is called after this moment, and when the thread's serial number is another.
        self.due = 0
        self.thread = 0
        # No profiler is attached, and no span waits for the GPU.
        self.plain = False
        # A root span follows from the four fields below. With no parent it draws its own trace id.
        self.plain_roots = False
        self.root_high = 0
        self.root_low = 0
        self.root_parent = 0
        self.root_flags = 0
        # A child of another process's span is exported if that one is.
        self.plain_remotes = False

    def put(self, record: Any, spans: Any) -> None:
        """Store a record that `write` refused. At the recursion limit it waits: a new segment takes many frames."""
        try:
            room = has_frames(50)
        except RecursionError:  # In plain Python even that call takes a frame.
            room = False
        if not room:
            self.backlog.append((record, spans))
            self.write = _no_room
            return
        if isinstance(refusal := sys.exc_info()[1], ValueError):
            pass_on_if_the_programs(refusal)
        waiting, self.backlog = self.backlog, []
        for entry in (*waiting, (record, spans)):
            self.append(*entry)  # type: ignore[attr-defined]


class Switch:
    """The fields of `Session` that compiled code reads."""

    recorder: Recorder | None
    off: bool

    def started(self) -> Recorder | None:
        """The recorder, if this very process has started one."""
        recorder = self.recorder
        return recorder if recorder is not None and byte_at(recorder.unforked, 0) else None


_session = Switch()
_null: Any = None


def connect(session: Switch, slow_path: Any) -> None:
    global _session, _slow, _null
    _session, _slow, _null = session, slow_path, slow_path.NULL_SPAN


def _has_no_provider() -> Any:
    """Or only ours, which needs no twin of a span."""
    found = lookup(_PROVIDER_SLOT, _PROVIDER_NAME, True)
    return found is None or found is context.own_provider


def _is_only_inherited(span: LiveSpan) -> Any:
    """And still open in its own process, so that a child of it is as common as any."""
    return span.flags & _RARE == _INHERITED and not byte_at(span.details.end_flag, 0)


def _readable(name: str) -> Any:
    return property(lambda span: _slow.member(span, name))


class LiveSpan:
    """A span that is its own context manager. It is registered as an OpenTelemetry `Span`."""

    # Instrumentations set attributes of their own on a span, and hold it weakly.
    __slots__ = (
        *("data", "details", "ended_at", "flags", "high", "id", "inner", "label", "late", "low", "outer"),
        *("record", "recorder", "reset_token", "__dict__", "__weakref__"),
    )
    label: Any
    data: Any
    # Both are None until they are needed. With `Any` in place of `None`, mypy checks each use but asks for no test.
    details: Details | Any
    recorder: Recorder | Any
    late: Any
    """Attributes that were set after the beginning, each encoded, by key. False once `Details` keeps them."""
    outer: Any
    inner: Any
    reset_token: Any
    record: Any
    id: int
    high: int
    low: int
    flags: int
    ended_at: int

    def __enter__(self) -> Any:
        recorder = _session.recorder
        try:
            if recorder is None and not _session.off:
                recorder = _slow.recorder_of_this_call()
            if recorder is None or not byte_at(recorder.unforked, 0) or self.recorder is not None:
                return _null if _session.off else _slow.enter_afresh(self)
        except RecursionError:
            return _null
        try:
            outer = _get_context()
            inner = copy_as(_Context, self._begin(recorder, outer))
            set_item(inner, _SPAN_KEY, self)
            self.outer, self.inner = outer, inner
            self.reset_token = set_variable(_set_context, inner)
            return self
        except RecursionError:
            return _null
        except BaseException as error:
            _slow.interrupted(self, error)
            return _null

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        recorder = self.recorder
        if recorder is None:
            return
        try:
            if (
                kind is not None
                or self.details is not None
                or self.reset_token is None
                or not byte_at(recorder.unforked, 0)
                or _get_context() is not self.inner
            ):
                _slow.leave(self, error)
                return
            try:
                set_variable(_reset_context, self.reset_token)
            except ValueError as refusal:
                pass_on_if_the_programs(refusal)
                _slow.leave(self, None)
                return
            self.inner = self.outer = self.reset_token = None
            self._end(recorder)
        except RecursionError:
            # No room for the slow path. Each call here takes no more frames than the beginning did.
            try:
                if self.outer is not None and _get_context() is self.inner:
                    set_variable(_set_context, self.outer)
                self.inner = self.outer = self.reset_token = None
                if byte_at(recorder.unforked, 0):
                    try:
                        if kind is RecursionError:
                            self._store(self._out_of_frames())
                    finally:
                        self._end(recorder)
            except RecursionError:
                pass
        except BaseException as failure:
            _slow.interrupted(self, failure)

    def __aenter__(self) -> Any:
        return _slow.awaited(self.__enter__)

    def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        return _slow.awaited(self.__exit__, kind, error, traceback)

    def _out_of_frames(self) -> Any:
        """The records of a span that fails with `RecursionError`, where there is no room to write its stack trace."""
        kind = note_record(_ATTRIBUTES, 0, self.id, "", _RECURSION_ERROR, 0)
        return kind + note_record(format.STATUS, 0, self.id, "RecursionError", b"", 2)

    def _begin(self, recorder: Recorder, outer: Context) -> Context:
        """Record the beginning, under the span of `outer`, and leave the current context as it is.

        Returns the context to add this span to, for a caller that goes on to make it current.
        """
        parent = lookup(outer, _SPAN_KEY, None)
        name = self.label
        attributes = b"" if self.data is None else simple_attributes(self.data)
        if attributes is None or self.details is not None or not recorder.plain:
            return _slow.begin(self, recorder, outer)
        if len(name) > _MAX_NAME or not (name.isascii() or is_encodable(name)):
            return _slow.begin(self, recorder, outer)
        if type(parent) is LiveSpan:
            above = parent
            if above.flags & _RARE and not _is_only_inherited(above):
                return _slow.begin(self, recorder, outer)
            high, low, parent_id, flags = above.high, above.low, above.id, above.flags & _OF_A_TRACE
        elif parent is None and recorder.plain_roots and _has_no_provider():
            parent_id, flags = recorder.root_parent, recorder.root_flags
            if parent_id:
                high, low = recorder.root_high, recorder.root_low
            else:
                high, low = random_bits(64), random_bits(64) or 1
        elif type(parent) is _Remote and recorder.plain_remotes and _has_no_provider():
            high, low, parent_id, flags = parent.ids
        else:
            return _slow.begin(self, recorder, outer)
        now = clock()
        if now > recorder.due or thread_serial() != recorder.thread:
            recorder.attend(thread_serial())
            now = clock()
        self.id = random_bits(64) or 1
        self.high, self.low, self.flags = high, low, flags
        self.record = record = begin_record(flags, now, self.id, parent_id, high, low, thread_id(), name, attributes)
        self.recorder = recorder
        # Open first, so that a segment that another thread begins just now restates it.
        recorder.open.add(self)
        try:
            store(recorder.write, record)
        except ValueError:
            recorder.put(record, 0)
        return outer

    def _open(self, recorder: Recorder, time: Any, parent: Any, name: Any, attributes: Any) -> None:
        """The last step of `_begin`, for the slow path, which has set the ids and flags."""
        if clock() > recorder.due or thread_serial() != recorder.thread:
            recorder.attend(thread_serial())
        self.record = record = begin_record(
            self.flags,
            clock() if time is None else time,
            self.id,
            parent,
            self.high,
            self.low,
            thread_id(),
            name,
            attributes,
        )
        self.recorder = recorder
        recorder.open.add(self)
        self._store(record)

    def _end(self, recorder: Recorder, time: Any = None) -> None:
        """Record the end, from any thread. A span with details needs `spans.end` around this."""
        now = clock() if time is None else time
        record = end_record(now, self.id)
        try:
            # Closed first, so that a new segment cannot restate a span that ended in the old one.
            recorder.open.remove(self)
            self.ended_at = now
            store(recorder.write, record)
        except KeyError as error:
            pass_on_if_the_programs(error)
            return  # It has ended already.
        except ValueError:
            try:
                record = self._restated() + record
            except RecursionError:
                record = self.record + record
            recorder.put(record, 1)
        recorder.ended += 1

    def _restated(self) -> Any:
        """The records with which a new segment says all that it must about this open span."""
        records = self.record
        if late := self.late:
            records += note_record(_ATTRIBUTES, 0, self.id, "", b"".join(late.copy().values()), 0)
        return records if self.details is None else records + self.details.restate(self)

    def _note(self, kind: Any, text: Any, attributes: Any, flags: Any = 0, time: Any = None) -> Any:
        record = note_record(kind, clock() if time is None else time, self.id, text, attributes, flags)
        self._store(record)
        return record

    def _set_simply(self, key: Any, value: Any) -> Any:
        """Set an attribute that needs no cleaning on an open span. False if it is not that simple."""
        if self.late is False or self.recorder is None or not self._is_ours() or self not in self.recorder.open:
            return False
        if (encoded := simple_attribute(key, value)) is None or len(encoded) > _LONGEST_LATE:
            return False
        if (late := self.late) is None:
            late = self.late = {}
        elif len(late) >= _MOST_LATE and key not in late:
            return False
        late[key] = encoded
        self._note(_ATTRIBUTES, "", encoded)
        return True

    # For tasks.

    def _is_ours(self) -> Any:
        """False in a fork of the process that opened it."""
        return byte_at(self.recorder.unforked, 0) != 0

    def _store(self, records: Any) -> None:
        """As the recorder's `store`, with no Python call."""
        try:
            store(self.recorder.write, records)
        except ValueError:
            self.recorder.put(records, 0)

    def _keep(self, records: Any) -> None:
        """Store them, and have a new segment restate them along with the span's beginning."""
        self.record += records
        self._store(records)

    def _conclude(self, attributes: Any) -> None:
        """Set attributes once, just before the end. Plain ones skip the cleaning, which is most of the cost."""
        if self.details is None and (encoded := simple_attributes(attributes)) is not None:
            self._keep(note_record(_ATTRIBUTES, 0, self.id, "", encoded, 0))
        else:
            self.set_attributes(attributes)

    def _adopt(self, source: Any) -> None:
        """Make a span that has just begun one of our `TracerProvider`'s."""
        self.data = source
        self.flags |= _TRACED
        self._keep(note_record(_ORIGIN, 0, self.id, "", source.scope, source.number))

    def _link(self) -> Any:
        """Itself as a link's target."""
        # Under a provider the id that the backend knows is its twin's.
        number = self.get_span_context().span_id if self.flags & _DELEGATED else self.id
        return link_text(self.high, self.low, number, _TRACE_FLAGS[self.flags & _OF_A_TRACE])

    def _write_links(self, targets: Any) -> None:
        now = clock()
        self._store(b"".join([note_record(_LINK, now, self.id, link[:_LINK_IDS], b"", 0) for link in targets]))

    def __call__(self, function: Any) -> Any:
        return _slow.decorate(self, function)

    def __reduce__(self) -> Any:
        return profile, (self.label, self.data)

    def get_span_context(self) -> Any:
        details = self.details
        return details.context if details is not None and details.context else _slow.context_of(self)

    # What programs and processors read from an SDK span. A `__getattr__` would slow every span.
    name = _readable("name")
    attributes = _readable("attributes")
    _attributes = _readable("_attributes")
    context = _readable("context")
    parent = _readable("parent")
    kind = _readable("kind")
    resource = _readable("resource")
    start_time = _readable("start_time")
    end_time = _readable("end_time")
    status = _readable("status")
    events = _readable("events")
    links = _readable("links")
    instrumentation_scope = _readable("instrumentation_scope")
    instrumentation_info = _readable("instrumentation_info")
    dropped_attributes = _readable("dropped_attributes")
    dropped_events = _readable("dropped_events")
    dropped_links = _readable("dropped_links")
    to_json = _readable("to_json")

    def is_recording(self) -> Any:
        return self.recorder is not None and self._is_ours() and self in self.recorder.open

    def set_attribute(self, key: Any, value: Any) -> None:
        try:
            if not self._set_simply(key, value):
                _slow.annotate(self, "set_attributes", {key: value})
            elif self.details is not None and self.details.delegate is not None:
                _slow.annotate(self, "tell_delegate", key, value)
        except RecursionError:
            pass

    def set_attributes(self, attributes: Any) -> None:
        if type(attributes) is dict and len(attributes) <= _MOST_LATE:
            for key, value in tuple(attributes.items()):
                self.set_attribute(key, value)
        else:
            _slow.annotate(self, "set_attributes", attributes)

    def set_extra_data(self, extra_data: Any) -> None:
        _slow.annotate(self, "set_extra_data", extra_data)

    def add_event(self, name: Any, attributes: Any = None, timestamp: Any = None) -> None:
        _slow.annotate(self, "add_event", name, attributes, timestamp)

    def add_link(self, context: Any, attributes: Any = None) -> None:
        _slow.annotate(self, "add_link", context, attributes)

    def update_name(self, name: Any) -> None:
        _slow.annotate(self, "update_name", name)

    def set_status(self, status: Any, description: Any = None) -> None:
        _slow.annotate(self, "set_status", status, description)

    def record_exception(
        self, exception: Any, attributes: Any = None, timestamp: Any = None, escaped: Any = False
    ) -> None:
        _slow.annotate(self, "record_exception", exception, attributes, timestamp, escaped)

    def end(self, end_time: Any = None) -> None:
        if end_time is None and self.details is None and self.recorder is not None and self._is_ours():
            self._end(self.recorder)
        else:
            _slow.end(self, end_time)


def profile(event_type: Any, extra_data: Any = None) -> Any:
    """Mark a span, with `with profile("load"):` or as the decorator `@profile("load")`.

    `extra_data` becomes the span's attributes. As in Ray, its `name` overrides the name that is shown, and its
    `cname` the colour.
    """
    if type(event_type) is not str or (extra_data is not None and type(extra_data) is not dict):
        return _slow.profile_unusual(event_type, extra_data)
    span = new_object(LiveSpan)
    span.label = event_type
    span.data = extra_data
    span.details = span.recorder = span.outer = span.reset_token = span.late = None
    return span


class Current:
    """The usual `start_as_current_span`. Nothing begins until it is entered, since it may be used as a decorator."""

    __slots__ = "attributes", "name", "source", "span"

    def __init__(self, source: Any, name: Any, attributes: Any) -> None:
        self.source, self.name, self.attributes = source, name, attributes

    def __enter__(self) -> Any:
        name, attributes = self.name, self.attributes
        if type(name) is str and (attributes is None or simple_attributes(attributes) is not None):
            span = profile(name, attributes)
        else:
            span = self.source.new_span(name, attributes)
        self.span = span
        if span.__enter__() is not span:
            return self.source.unrecorded(name)
        try:
            span._adopt(self.source)
        except BaseException as error:
            _slow.interrupted(span, error)
        return span

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.span.__exit__(kind, error, traceback)

    def __call__(self, function: Any) -> Any:
        return self.source.decorate(function, self.name, self.attributes)


def put(value: Any) -> None:
    """Make a context current."""
    set_variable(_set_context, value)


def encode_if_simple(attributes: Any) -> Any:
    """Their bytes, or None if they need cleaning."""
    return simple_attributes(attributes)


def random_id() -> Any:
    return random_bits(64) or 1


def put_back(span: LiveSpan) -> Any:
    """Make the context from before the span current. False if this is only a copy of the one that it began in."""
    token, span.reset_token = span.reset_token, None
    try:
        if token is not None:
            set_variable(_reset_context, token)
            return True
    except (ValueError, RuntimeError) as refusal:  # The second: we were interrupted just after using the token.
        pass_on_if_the_programs(refusal)
    set_variable(_set_context, span.outer)
    return token is None


def give_attribute(function: Any, name: Any, value: Any) -> None:
    """`setattr`, also for a compiled function."""
    set_function_attribute(function, name, value)


def reseed_ids(seed: Any) -> None:
    reseed(seed)
