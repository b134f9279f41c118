"""The hot path: the beginning and the end of a span.

This file runs as plain Python, and Cython compiles it with the types in `hot.pxd`. The common span is handled
here whole. Whatever is rare goes to `spans.py` and to the span's `Details`.
"""

from typing import Any

from opentelemetry.context import Context

from instrument._capture.core import context
from instrument._capture.core.primitives import *  # noqa: F403
from instrument._journal import format

# ruff: noqa: F405
_get_context = context.get
_set_context = context.set_bare
_Context = Context
_Remote = context.RemoteParent
_SPAN_KEY = context.SPAN_KEY
_PROVIDER_SLOT = context.PROVIDER_SLOT
_PROVIDER_NAME = context.PROVIDER_NAME
_MAX_NAME = format.MAX_NAME
_SAMPLED = format.SAMPLED
_DELEGATED = format.DELEGATED
_ATTRIBUTES, _LINK, _LINK_IDS = format.ATTRIBUTES, format.LINK, format.LINK_IDS
# A child of a span with one of these flags needs more than its ids.
_RARE = format.DELEGATED | format.HAS_TRACE_STATE


class Sink:
    """What a span needs from the recorder of its process."""

    def __init__(self, unforked: Any) -> None:
        self.unforked = unforked
        self.write: Any = None
        self.open: set[Span] = set()
        self.ended = 0
        # `attend` is called after this moment, and when the thread changes.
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

    def attend(self) -> None:
        raise NotImplementedError

    def append(self, record: Any, spans: Any) -> None:
        raise NotImplementedError


class State:
    """The process-wide switch."""

    def __init__(self) -> None:
        self.recorder: Any = None
        self.off = False
        # Set by `spans.py`, which imports this module.
        self.rare: Any = None
        self.null: Any = None

    def started(self) -> Any:
        """The recorder, if this very process has started one."""
        sink = self.recorder
        return sink if sink is not None and byte_at(sink.unforked, 0) else None


_state = State()
state = _state


class Span:
    """A span that is its own context manager. It is registered as an OpenTelemetry `Span`."""

    __slots__ = (
        "data",
        "details",
        "flags",
        "high",
        "id",
        "inner",
        "label",
        "low",
        "outer",
        "record",
        "sink",
    )
    label: Any
    data: Any
    details: Any
    sink: Any
    outer: Any
    inner: Any
    record: Any
    id: int
    high: int
    low: int
    flags: int

    def __enter__(self) -> Any:
        sink = _state.recorder
        if sink is None or not byte_at(sink.unforked, 0) or self.sink is not None:
            return _state.null if _state.off else _state.rare.enter_afresh(self)
        try:
            outer = _get_context()
            parent = lookup(outer, _SPAN_KEY, None)
            name = self.label
            attributes = b"" if self.data is None else simple_attributes(self.data)
            if attributes is None or self.details is not None or not sink.plain:
                return _state.rare.enter(self, sink, outer)
            if len(name) > _MAX_NAME or not name.isascii():
                return _state.rare.enter(self, sink, outer)
            if type(parent) is Span:
                above = parent
                if above.flags & _RARE:
                    return _state.rare.enter(self, sink, outer)
                high, low, parent_id, flags = above.high, above.low, above.id, above.flags & _SAMPLED
            elif parent is None and sink.plain_roots and lookup(_PROVIDER_SLOT, _PROVIDER_NAME, True) is None:
                parent_id, flags = sink.root_parent, sink.root_flags
                if parent_id:
                    high, low = sink.root_high, sink.root_low
                else:
                    high, low = random_bits(64), random_bits(64) or 1
            elif (
                type(parent) is _Remote and sink.plain_remotes and lookup(_PROVIDER_SLOT, _PROVIDER_NAME, True) is None
            ):
                high, low, parent_id, flags = parent.ids
            else:
                return _state.rare.enter(self, sink, outer)
            now = clock()
            thread = thread_id()
            if now > sink.due or thread != sink.thread:
                sink.attend()
                now = clock()
            self.id = random_bits(64) or 1
            self.high, self.low, self.flags = high, low, flags
            self.record = record = begin_record(flags, now, self.id, parent_id, high, low, thread, name, attributes)
            self.outer, self.sink = outer, sink
            # Open first, so that a segment that another thread begins just now restates it.
            sink.open.add(self)
            try:
                store(sink.write, record)
            except ValueError:
                sink.append(record, 0)
            self.inner = inner = copy_as(_Context, outer)
            set_item(inner, _SPAN_KEY, self)
            set_variable(_set_context, inner)
            return self
        except BaseException as error:
            _state.rare.interrupted(self, error)
            return _state.null

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        sink = self.sink
        if sink is None:
            return
        try:
            if (
                kind is not None
                or self.details is not None
                or not byte_at(sink.unforked, 0)
                or _get_context() is not self.inner
            ):
                _state.rare.leave(self, error)
                return
            record = end_record(clock(), self.id)
            set_variable(_set_context, self.outer)
            self.inner = self.outer = None
            # Closed first, so that a new segment cannot restate a span that ended in the old one.
            sink.open.discard(self)
            try:
                store(sink.write, record)
            except ValueError:
                sink.append(self.record + record, 1)
            sink.ended += 1
        except BaseException as failure:
            _state.rare.interrupted(self, failure)

    # For tasks.

    def _is_ours(self) -> Any:
        """False in a fork of the process that opened it."""
        return byte_at(self.sink.unforked, 0) != 0

    def _store(self, records: Any) -> None:
        """As the recorder's `store`, with no Python call."""
        try:
            store(self.sink.write, records)
        except ValueError:
            self.sink.append(records, 0)

    def _keep(self, records: Any) -> None:
        """Store them, and have a new segment restate them along with the span's beginning."""
        self.record += records
        self._store(records)

    def _conclude(self, attributes: Any) -> None:
        """Set attributes once, just before the end. Plain ones skip the cleaning, which is most of the cost."""
        if self.details is None and (encoded := simple_attributes(attributes)) is not None:
            self._keep(note_record(_ATTRIBUTES, 0, self.id, "", encoded))
        else:
            self.set_attributes(attributes)

    def _link(self) -> Any:
        """Itself as a link's target."""
        # Under a provider the id that the backend knows is its twin's.
        number = self.get_span_context().span_id if self.flags & _DELEGATED else self.id
        return link_text(self.high, self.low, number, self.flags & _SAMPLED)

    def _write_links(self, targets: Any) -> None:
        now = clock()
        self._store(b"".join([note_record(_LINK, now, self.id, link[:_LINK_IDS], b"") for link in targets]))

    def __call__(self, function: Any) -> Any:
        return _state.rare.decorate(self, function)

    def __reduce__(self) -> Any:
        return profile, (self.label, self.data)

    def get_span_context(self) -> Any:
        return _state.rare.details_of(self).span_context(self)

    # What programs and processors read from an SDK span. A `__getattr__` would slow every span.

    @property
    def name(self) -> Any:
        return _state.rare.of_delegate(self, "name")

    @property
    def attributes(self) -> Any:
        return _state.rare.of_delegate(self, "attributes")

    @property
    def context(self) -> Any:
        return _state.rare.of_delegate(self, "context")

    @property
    def parent(self) -> Any:
        return _state.rare.of_delegate(self, "parent")

    @property
    def kind(self) -> Any:
        return _state.rare.of_delegate(self, "kind")

    @property
    def resource(self) -> Any:
        return _state.rare.of_delegate(self, "resource")

    @property
    def start_time(self) -> Any:
        return _state.rare.of_delegate(self, "start_time")

    @property
    def status(self) -> Any:
        return _state.rare.of_delegate(self, "status")

    @property
    def instrumentation_scope(self) -> Any:
        return _state.rare.of_delegate(self, "instrumentation_scope")

    def is_recording(self) -> Any:
        return _state.rare.is_open(self)

    def set_attribute(self, key: Any, value: Any) -> None:
        _state.rare.annotate(self, "set_attributes", {key: value})

    def set_attributes(self, attributes: Any) -> None:
        _state.rare.annotate(self, "set_attributes", attributes)

    def set_extra_data(self, extra_data: Any) -> None:
        _state.rare.annotate(self, "set_extra_data", extra_data)

    def add_event(self, name: Any, attributes: Any = None, timestamp: Any = None) -> None:
        _state.rare.annotate(self, "add_event", name, attributes, timestamp)

    def add_link(self, context: Any, attributes: Any = None) -> None:
        _state.rare.annotate(self, "add_link", context, attributes)

    def update_name(self, name: Any) -> None:
        _state.rare.annotate(self, "update_name", name)

    def set_status(self, status: Any, description: Any = None) -> None:
        _state.rare.annotate(self, "set_status", status, description)

    def record_exception(
        self, exception: Any, attributes: Any = None, timestamp: Any = None, escaped: Any = False
    ) -> None:
        _state.rare.annotate(self, "record_exception", exception, attributes, timestamp, escaped)

    def end(self, end_time: Any = None) -> None:
        _state.rare.end(self, end_time)


def profile(event_type: Any, extra_data: Any = None) -> Any:
    """Mark a span, with `with profile("load"):` or as the decorator `@profile("load")`.

    `extra_data` becomes the span's attributes. As in Ray, its `name` overrides the name that is shown, and its
    `cname` the colour.
    """
    if type(event_type) is not str or (extra_data is not None and type(extra_data) is not dict):
        return _state.rare.profile_unusual(event_type, extra_data)
    span = new_object(Span)
    span.label = event_type
    span.data = extra_data
    span.details = span.sink = None
    return span


def put(value: Any) -> None:
    """Make a context current."""
    set_variable(_set_context, value)


def encode_if_simple(attributes: Any) -> Any:
    """Their bytes, or None if they need cleaning."""
    return simple_attributes(attributes)


def reseed_ids(seed: Any) -> None:
    reseed(seed)
