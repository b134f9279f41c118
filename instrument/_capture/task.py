"""`monitored`: a span that also measures what it used."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, TypeVar, overload

from instrument import _settings
from instrument._capture import context, gpu, nvtx, recorder, spans, values, wrap
from instrument._capture.account import COROUTINE, GENERATOR, PLAIN, Account
from instrument._capture.hot import Span, profile, state
from instrument._capture.recorder import Recorder
from instrument._guard import failed, guarded, warn_once
from instrument._journal import format, usage
from instrument._journal.usage import Usage
from instrument._settings import SamplerMode

F = TypeVar("F", bound=Callable[..., Any])
_UNKNOWN = Usage()
_GPU_FIELDS = slice(usage.FIELDS.index("peak_gpu_memory"), usage.FIELDS.index("gpu_energy") + 1)
# How long a `per-task` task waits for its sampler: while the first one boots, and after.
_BOOT_WAIT, _FORK_WAIT = 1.0, 0.05


class Task:
    """What `with monitored(...) as task` gives."""

    _kind = PLAIN
    _span: Any = None
    _account: Account | None = None
    _slot = 0
    _gpu: gpu.TaskGpu | None = None
    _mode: SamplerMode = "shared"
    _loop_turned: Any = None
    _numbers: list[Any] | None = None
    _usage = _UNKNOWN

    def __init__(
        self,
        name: str | None,
        attributes: Mapping[Any, Any] | None = None,
        interval: float | None = None,
        sampler: SamplerMode | None = None,
        on_finish: Callable[[Usage], object] | None = None,
    ) -> None:
        self._name = name
        self._attributes = attributes
        self._interval = interval
        self._sampler = sampler
        self._on_finish = on_finish

    @property
    def usage(self) -> Usage:
        """What the task used. Every figure is `None` until it has ended, and while recording is off."""
        if self._numbers is not None:
            self._usage, self._numbers = usage.from_numbers(self._numbers), None
        return self._usage

    def __call__(self, function: F) -> F:
        name = self._name if self._name is not None else _name_of(function)
        make = functools.partial(Task, name, self._attributes, self._interval, self._sampler, self._on_finish)
        wrapper: F = wrap.wrap(function, make, stepped=True)
        return wrapper

    def __enter__(self) -> Task:
        if state.off:
            return self
        if self._span is not None:
            raise RuntimeError("this monitored() is already open. Call monitored() once for each block")
        name = self._name if self._name is not None else sys._getframe(1).f_code.co_name
        try:
            sink = recorder.current(sampled=self._sampler != "off")
            if sink is not None:
                self._open(sink, self._make_span(name))
        except Exception as error:
            failed("starting a task", error)
        return self

    def _make_span(self, name: str) -> Span:
        span: Span = profile(name, self._attributes)
        return span

    def _open(self, sink: Recorder, span: Span) -> None:
        self._mode = mode = self._sampler or sink.settings.sampler
        if mode != "off" and not sink.sampled:
            sink.want_sampler()
        if span.__enter__() is not span:
            return
        self._span = span
        account, ledger, board = Account(self._kind), sink.ledger, sink.board
        parent = span.inner.get(context.TASK_KEY)
        dict.__setitem__(span.inner, context.TASK_KEY, account)
        interval = self._interval or sink.settings.interval
        if mode == "per-task" and board is not None:
            sink.wait_for_sampler(_BOOT_WAIT)
        if sink.gpu:
            with guarded("reading the GPU"), ledger.aside():
                self._gpu = gpu.TaskGpu()
        with ledger.lock:
            ledger.open(account, parent)
            self._account = account
            # Posted after the mark is reset, so that the sampler cannot give this task an older peak.
            if mode != "off" and board is not None:
                self._slot = board.post(span.id, interval, mode == "per-task", self._gpu.request if self._gpu else b"")
        first = account.first
        numbers = self._first_numbers(first.numbers())
        spans.details_of(span).keep(span, format.FIRST, format.numbers(format.FIRST, first.time, span.id, numbers))
        sink.task_began(mode, interval)
        if mode == "per-task" and board is not None:
            deadline = time.monotonic() + _FORK_WAIT
            while not board.is_forked(self._slot, span.id) and time.monotonic() < deadline:
                time.sleep(0.0005)
        if not account.stepped and (loop := nvtx.running_loop()):
            # If this runs before the block ends, the block has awaited and the thread has run other things.
            self._loop_turned = loop.call_soon(setattr, account, "blurred", True)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        span, account = self._span, self._account
        if span is None:
            return
        self._span = self._account = None
        measured = False
        try:
            if account is not None and span.sink.unforked[0]:
                self._close(span.sink, span, account)
                measured = True
        except Exception as failure:
            failed("measuring a task", failure)
        finally:
            span.__exit__(kind, error, traceback)
        if measured and self._on_finish is not None:
            try:
                self._on_finish(self.usage)
            except Exception as failure:
                # The task's own result or exception comes first.
                warn_once("on_finish", f"on_finish of {span.label!r} raised {type(failure).__name__}: {failure}")

    def _close(self, sink: Recorder, span: Span, account: Account) -> None:
        sink.wait_for_gpu()
        ledger, seen = sink.ledger, None
        with ledger.lock:
            last = ledger.close(account)
            if self._slot and sink.board is not None:
                seen, self._slot = sink.board.withdraw(self._slot, span.id), 0
        if self._loop_turned is not None:
            self._loop_turned.cancel()
        self._numbers = numbers = self._adjust(account.usage(last, seen, sink.writer.mapped), seen)
        if self._gpu is not None:
            with guarded("reading the GPU"), ledger.aside():
                numbers[_GPU_FIELDS] = self._gpu.finish(span, seen)
        records = format.numbers(format.FINAL, last.time, span.id, last.numbers())
        records += format.numbers(format.USAGE, last.time, span.id, numbers)
        span.details.keep(span, format.USAGE, records)
        if span.details.delegate is not None:
            span.details.delegate.set_attributes(usage.as_attributes(self.usage))
        sink.task_ended(self._mode)

    def _first_numbers(self, numbers: tuple[Any, ...]) -> tuple[Any, ...]:
        return numbers

    def _adjust(self, numbers: list[Any], seen: Any) -> list[Any]:
        return numbers

    # For `wrap.Scope`, which drives generators and coroutines.

    def _stepped(self, *, awaits: bool) -> None:
        self._kind = COROUTINE if awaits else GENERATOR

    def _suspend(self) -> None:
        self._step("suspend")

    def _resume(self) -> None:
        self._step("resume")

    def _step(self, which: str) -> None:
        try:
            if self._account is not None and self._span.sink.unforked[0]:
                getattr(self._span.sink.ledger, which)(self._account)
        except Exception as error:
            failed("measuring a task", error)


def _name_of(function: Any) -> str:
    function = getattr(function, "__func__", function)
    while isinstance(function, functools.partial):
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
) -> Task: ...


@overload
def monitored(
    name: F,
    *,
    attributes: Mapping[Any, Any] | None = None,
    interval: float | str | None = None,
    sampler: SamplerMode | None = None,
    on_finish: Callable[[Usage], object] | None = None,
) -> F: ...


def monitored(
    name: Any = None,
    *,
    attributes: Any = None,
    interval: Any = None,
    sampler: Any = None,
    on_finish: Any = None,
) -> Any:
    """Measure what a task uses: `@monitored`, `@monitored("name", ...)` or `with monitored("name") as task:`.

    `interval` and `sampler` override the settings for this task. `on_finish` gets its `Usage`.
    """
    function = None
    if callable(name) or isinstance(name, classmethod):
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
        name, attributes, interval, sampler, on_finish = (
            name and values.describe(name),
            None,
            None,
            None,
            None,
        )
    task = Task(name, attributes, interval, sampler, on_finish)
    return task if function is None else task(function)
