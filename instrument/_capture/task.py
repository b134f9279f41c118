"""`monitored`: a span that also measures what it used."""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from opentelemetry.trace import SpanContext, TraceFlags

from instrument import _settings
from instrument._capture import spans, stacking
from instrument._capture.core import context, dynamo, nvtx, values
from instrument._capture.core.hot import LiveSpan, profile, put
from instrument._capture.core.primitives import *  # noqa: F403
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._capture.usage import gpu
from instrument._capture.usage.totals import COROUTINE, GENERATOR, PLAIN, Edge, TaskTotals, amend
from instrument._guard import failed, guarded, pass_on_if_the_programs, signals_deferred, warn_once
from instrument._journal import format, usage
from instrument._journal.format import FINAL, FIRST
from instrument._journal.usage import Usage
from instrument._real import time
from instrument._settings import SamplerMode

if TYPE_CHECKING:
    from datetime import timedelta

    from instrument._capture.session.recorder import Recorder

# ruff: noqa: F405
F = TypeVar("F", bound=Callable[..., Any])
_UNKNOWN = Usage()
_modules = sys.modules
_HOLDERS = functools.partial, functools.partialmethod, functools.cached_property, functools.singledispatchmethod
_TASK_KEY = context.TASK_KEY
_PROVIDER_SLOT, _PROVIDER_NAME = context.PROVIDER_SLOT, context.PROVIDER_NAME
# Compiled code has no frame of its own.
_CALLER = 1 if sys._getframe().f_globals is globals() else 0
_RESUMABLE = 0x20 | 0x80 | 0x200  # CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR, without importing `inspect`
# How long a `per-task` task waits for its sampler: while the first one boots, and after.
_BOOT_WAIT, _FORK_WAIT = 1.0, 0.05
# The longest wait of a task whose peak only the sampler can see. A boot takes a tenth of a second on an idle machine.
_HIDDEN_PEAK_WAIT = 3.0


class _Turn:
    """Tells whether an event loop has come round since now. If it has, a block that is still open has awaited."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        loop.call_soon(setattr, self, "loop", None, context=contextvars.Context())


_turn: _Turn | None = None


def _this_turn(loop: Any) -> _Turn:
    # One for all the tasks of a turn: a notebook's cell may run millions before its loop comes round.
    global _turn
    turn = _turn
    if turn is None or turn.loop is not loop:
        turn = _turn = _Turn(loop)
    return turn


def _may_yield() -> bool:
    """Whether the caller is inside a generator or a coroutine, as under Trio, and so can give up its thread unseen."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_flags & _RESUMABLE:
        frame = frame.f_back
    return frame is not None


class Task:
    """What `with monitored(...) as task` gives."""

    def __init__(
        self,
        name: str | None,
        attributes: Mapping[Any, Any] | None = None,
        interval: float | None = None,
        sampler: SamplerMode | None = None,
        on_finish: Callable[[Usage], object] | None = None,
    ) -> None:
        self._prepare(name, attributes, interval, sampler, on_finish)

    def _prepare(
        self,
        name: str | None,
        attributes: Mapping[Any, Any] | None,
        interval: float | None,
        sampler: SamplerMode | None,
        on_finish: Callable[[Usage], object] | None,
    ) -> None:
        self._name = name
        self._attributes = attributes
        self._interval = interval
        self._sampler = sampler
        self._on_finish = on_finish
        self._links: Sequence[str] = ()
        """Each as `LiveSpan._link` gave it."""
        self._kind = PLAIN
        self._may_await = True
        self._span: Any = None
        self._totals: TaskTotals | None = None
        self._gpu: gpu.TaskGpu | None = None
        self._mode: SamplerMode = "shared"
        self._turn: _Turn | None = None
        self._record: bytes | None = None
        self._usage = _UNKNOWN

    @property
    def usage(self) -> Usage:
        """What the task used. Every figure is `None` until it has ended, and while recording is off."""
        if (record := self._record) is not None:
            self._usage, self._record = usage.from_numbers(format.numbers_in(record)), None
        return self._usage

    def _name_for(self, function: Any) -> str:
        return self._name if self._name is not None else _name_of(function)

    def __call__(self, function: F) -> F:
        name = self._name_for(function)
        make = functools.partial(new_task, name, self._attributes, self._interval, self._sampler, self._on_finish)
        wrapper: F = stacking.decorate(function, make, stepped=True)
        return wrapper

    def __enter__(self) -> Task:
        if session.off:
            return self
        if self._span is not None:
            raise RuntimeError("this monitored() is already open. Call monitored() once for each block")
        name = self._name if self._name is not None else sys._getframe(_CALLER).f_code.co_name
        try:
            try:
                recorder = session.started()
                if recorder is None:
                    recorder = current_recorder(sampled=self._sampler != "off")
                # An edge that the recursion limit cut short would spoil the figures of every later task.
                if recorder is not None and has_frames(24):
                    self._open(recorder, self._make_span(name))
            except RecursionError:
                pass  # There may be no room even to call `failed`.
            except Exception as error:
                failed("starting a task", error)
        except BaseException as error:
            # `with` calls no `__exit__` after this, and a task left open would overlap every later one.
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __aenter__(self) -> Awaitable[Task]:
        if self._name is None:
            self._name = sys._getframe(_CALLER).f_code.co_name
        return spans.awaited(self.__enter__)

    def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Awaitable[None]:
        return spans.awaited(self.__exit__, kind, error, traceback)

    # As on a span. They do nothing unless the task is open and recorded.

    def set_attribute(self, key: str, value: object) -> None:
        if (span := self._span) is not None:
            span.set_attribute(key, value)

    def set_attributes(self, attributes: Mapping[Any, Any]) -> None:
        if (span := self._span) is not None:
            span.set_attributes(attributes)

    def add_event(self, name: str, attributes: Mapping[Any, Any] | None = None, timestamp: int | None = None) -> None:
        if (span := self._span) is not None:
            span.add_event(name, attributes, timestamp)

    def _make_span(self, name: str) -> LiveSpan:
        span: LiveSpan = profile(name, self._attributes)
        if self._attributes is not None and "name" in self._attributes:
            spans.details_of(span).renames = False
        if self._links and lookup(_PROVIDER_SLOT, _PROVIDER_NAME, True) is not None:
            spans.details_of(span).links = tuple(map(_parse_link, self._links))
        return span

    def _open(self, recorder: Recorder, span: LiveSpan) -> None:
        self._mode = mode = self._sampler or recorder.mode
        shared = mode == "shared"
        per_task = not shared and mode == "per-task"
        if shared or per_task:
            if not recorder.sampled:
                recorder.want_sampler()
            if recorder.edges.sampler_deadline:
                _wait_for_sampler_if_needed(recorder)
        if span.__enter__() is not span:
            return
        self._span = span
        if self._links:
            span._write_links(self._links)
        interval = recorder.interval if self._interval is None else self._interval
        if per_task and recorder.board is not None:
            recorder.wait_for_sampler(_BOOT_WAIT)
        if recorder.gpu:
            self._open_gpu(recorder)
        totals = TaskTotals.__new__(TaskTotals)
        totals.prepare(self._kind, lookup(span.inner, _TASK_KEY, None), span)
        self._totals, request = totals, b"" if self._gpu is None else self._gpu.request
        process_peak = recorder.edges.open(totals, interval if shared or per_task else 0.0, per_task, request)
        set_item(span.inner, _TASK_KEY, totals)  # Nobody else has seen this context yet.
        span._keep(self._first_record(totals.first.record(FIRST, span.id)))
        if self._kind == GENERATOR:
            totals.note_sharing(format.SUSPENDS)
        if not shared or self._interval is not None or process_peak > recorder.peak_due:
            recorder.task_began(span.id, mode, interval)
        if totals.wakes_sampler:
            recorder.want_sampler()
        if per_task:
            _wait_for_fork(recorder, totals.slot, span, True)
        loop = nvtx.running_loop() if self._may_await and not totals.stepped and "asyncio.events" in _modules else None
        self._turn = _this_turn(loop) if loop else None
        if totals.interrupts_another and self._turn is None and self._may_await and _may_yield():
            totals.cpu_is_ambiguous = True

    def _open_gpu(self, recorder: Recorder) -> None:
        with guarded("reading the GPU"), recorder.edges.aside():
            self._gpu = gpu.TaskGpu(recorder.edges.aside)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        span, totals = self._span, self._totals
        if span is None:
            return
        self._span = self._totals = None
        measured = False
        try:
            if totals is not None and totals.is_open and span._is_ours():
                self._close(span.recorder, span, totals)
                measured = True
        except Exception as failure:
            failed("measuring a task", failure)
        finally:
            if not measured and totals is not None and span._is_ours():
                _abandon(span, totals, self._mode)
            span.__exit__(kind, error, traceback)
        if measured and self._on_finish is not None:
            self._finish(self._on_finish, span)

    def _finish(self, on_finish: Callable[[Usage], object], span: LiveSpan) -> None:
        try:
            on_finish(self.usage)
        except Exception as failure:
            pass_on_if_the_programs(failure)
            # The task's own result or exception comes first.
            raised = f"{type(failure).__name__}: {values.describe(failure)}"
            warn_once("on_finish", f"on_finish of {span.label!r} raised {raised}")

    def _close(self, recorder: Recorder, span: LiveSpan, totals: TaskTotals) -> None:
        if not recorder.plain:
            recorder.wait_for_gpu()
        if self._turn is not None and self._turn.loop is None:
            totals.cpu_is_ambiguous = True
        slot = totals.slot
        last = recorder.edges.close(totals)
        record = self._usage_record(totals.usage_record(last), totals, last)
        if self._gpu is not None:
            record = _with_gpu(record, self._gpu, span, totals)
        self._record = record
        span._keep(last.record(FINAL, span.id) + record)
        if span.details is not None and span.details.delegate is not None:
            span.details.delegate.set_attributes(usage.as_attributes(self.usage))
        if self._mode != "shared":
            recorder.task_ended(span.id, self._mode)
            if self._mode == "per-task":
                _wait_for_fork(recorder, slot, span, False)

    def _stop(self) -> None:
        """Be over now, for a caller that learns the outcome later and then calls `__exit__`."""
        span, totals = self._span, self._totals
        if totals is not None and totals.is_open and span._is_ours():
            with guarded("measuring a task"):
                self._close(span.recorder, span, totals)
            spans.details_of(span).end_time = time.monotonic_ns() + span.recorder.writer.wall_offset
            put(span.outer)

    def _conclude(self, attributes: dict[str, Any]) -> None:
        """Set attributes once, just before the end."""
        if (span := self._span) is not None and span._is_ours():
            span._conclude(attributes)

    # For a subclass that measures something else.

    def _first_record(self, record: bytes) -> bytes:
        return record

    def _usage_record(self, record: bytes, totals: TaskTotals, last: Edge) -> bytes:
        return record

    # For `decorators.StepScope`, which drives generators and coroutines.

    def _stepped(self, *, awaits: bool) -> None:
        self._kind = COROUTINE if awaits else GENERATOR

    def _suspend(self) -> None:
        self._step("suspend")

    def _resume(self) -> None:
        self._step("resume")

    def _step(self, which: str) -> None:
        try:
            if self._totals is not None and self._totals.is_open and self._span._is_ours():
                getattr(self._span.recorder.edges, which)(self._totals)
        except Exception as error:
            if self._totals is not None:
                self._totals.cpu_is_ambiguous = True
            failed("measuring a task", error)


def new_task(name: Any, attributes: Any, interval: Any, sampler: Any, on_finish: Any) -> Task:
    """For each call of a decorated function."""
    return Task(name, attributes, interval, sampler, on_finish)


def _parse_link(link: str) -> SpanContext:
    ids, flags = link[: format.LINK_IDS], link[format.LINK_IDS :]
    return SpanContext(int(ids[:32], 16), int(ids[32:], 16), True, TraceFlags(int(flags, 16)))


def _abandon(span: LiveSpan, totals: Any, mode: SamplerMode) -> None:
    with guarded("measuring a task"):
        if totals.is_open or totals.slot:
            span.recorder.edges.abandon(totals)
        if mode == "off":
            span.recorder.task_ended(span.id, mode)


def _with_gpu(record: bytes, on_gpu: gpu.TaskGpu, span: LiveSpan, totals: TaskTotals) -> bytes:
    with guarded("reading the GPU"), span.recorder.edges.aside():
        record = amend(record, usage.FIELDS, **on_gpu.finish(span, totals.seen, span.recorder.board))
    return record


def _wait_for_sampler_if_needed(recorder: Recorder) -> None:
    """Below an earlier peak of the process, only the sampler can see a task's. So such a task waits while it boots."""
    from instrument._control.board import SERVED

    edges, board = recorder.edges, recorder.board
    edges.sampler_deadline = deadline = min(edges.sampler_deadline, time.monotonic() + _HIDDEN_PEAK_WAIT)
    if board is not None and not board.flag(SERVED) and time.monotonic() < deadline:
        if not edges.would_hide_a_peak():
            return
        is_coming = recorder.want_sampler()
        while is_coming and not board.flag(SERVED) and time.monotonic() < deadline:
            time.sleep(0.002)
    edges.sampler_deadline = 0.0


def _wait_for_fork(recorder: Recorder, slot: int, span: LiveSpan, forked: bool) -> None:
    """Until the task's own sampler has come, or has gone."""
    deadline = time.monotonic() + _FORK_WAIT
    while slot and recorder.board and recorder.board.is_forked(slot, span.id) != forked and time.monotonic() < deadline:
        time.sleep(0.0005)


def _name_of(function: Any) -> str:
    function = getattr(function, "__func__", None) or getattr(function, "fget", function)
    while isinstance(function, _HOLDERS) and not hasattr(function, "__qualname__"):
        function = function.func
    name: str = getattr(function, "__qualname__", None) or type(function).__qualname__
    return name.rpartition("<locals>.")[2]


@overload
def monitored(
    name: str | None = None,
    *,
    attributes: Mapping[Any, Any] | None = None,
    interval: float | str | None = None,
    sampler: SamplerMode | None = None,
    on_finish: Callable[[Usage], object] | None = None,
    max_memory: int | str | None = None,
    max_time: float | str | timedelta | None = None,
) -> Task: ...


@overload
def monitored(
    name: F,
    *,
    attributes: Mapping[Any, Any] | None = None,
    interval: float | str | None = None,
    sampler: SamplerMode | None = None,
    on_finish: Callable[[Usage], object] | None = None,
    max_memory: int | str | None = None,
    max_time: float | str | timedelta | None = None,
) -> F: ...


def monitored(
    name: Any = None,
    *,
    attributes: Any = None,
    interval: Any = None,
    sampler: Any = None,
    on_finish: Any = None,
    max_memory: Any = None,
    max_time: Any = None,
) -> Any:
    """Measure what a task uses: `@monitored`, `@monitored("name", ...)` or `with monitored("name") as task:`.

    `interval` and `sampler` override the settings for this task. `on_finish` gets its `Usage`.
    Past `max_memory` or `max_time`, `LimitExceeded` is raised in the task.
    """
    function = None
    if callable(name) or hasattr(type(name), "__get__"):
        function, name = name, None
    try:
        spans.check_arguments("monitored", "" if name is None else name, attributes)
        interval = None if interval is None else _settings.parse("interval", interval)
        sampler = None if sampler is None else _settings.parse("sampler", sampler)
        if on_finish is not None and not callable(on_finish):
            raise TypeError(f"on_finish must be callable, not {type(on_finish).__name__}")
    except (TypeError, ValueError):
        if _settings.current().enabled:
            raise
        name, attributes, interval, sampler, on_finish = (name and values.describe(name), None, None, None, None)
    if max_memory is None and max_time is None:
        task = Task(name, attributes, interval, sampler, on_finish)
    else:
        task = _limited_task()((max_memory, max_time), name, attributes, interval, sampler, on_finish)
    return task if function is None else task(function)


@functools.cache
def _limited_task() -> Callable[..., Task]:
    with signals_deferred():
        from instrument._capture.limits.task import Limited

    return type("LimitedTask", (Limited, Task), {"__module__": __name__})


dynamo.traced_as(dynamo.no_span)(new_task)
dynamo.traced_as(dynamo.no_span)(monitored)
