"""`monitored`: a span that also measures what it used."""

from __future__ import annotations

import contextvars
import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from instrument import _settings
from instrument._capture import context, gpu, links, nvtx, recorder, spans, values, wrap
from instrument._capture.account import COROUTINE, GENERATOR, PLAIN, Account, Edge
from instrument._capture.hot import Span, profile, state
from instrument._capture.primitives import *  # noqa: F403
from instrument._guard import failed, guarded, warn_once
from instrument._journal import format, usage
from instrument._journal.usage import Usage
from instrument._settings import SamplerMode

if TYPE_CHECKING:
    from instrument._capture.sink import Recorder

# ruff: noqa: F405
F = TypeVar("F", bound=Callable[..., Any])
_UNKNOWN = Usage()
_modules = sys.modules
_TASK_KEY = context.TASK_KEY
_set_item = dict.__setitem__  # A context refuses to be changed, but nobody else has seen this one yet.
# Compiled code has no frame of its own.
_CALLER = 1 if sys._getframe().f_globals is globals() else 0
_GPU_FIELDS = slice(usage.FIELDS.index("peak_gpu_memory"), usage.FIELDS.index("gpu_energy") + 1)
# How long a `per-task` task waits for its sampler: while the first one boots, and after.
_BOOT_WAIT, _FORK_WAIT = 1.0, 0.05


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
        self._name = name
        self._attributes = attributes
        self._interval = interval
        self._sampler = sampler
        self._on_finish = on_finish
        self._links: Sequence[str] = ()
        self._kind = PLAIN
        self._span: Any = None
        self._account: Account | None = None
        self._slot = 0
        self._gpu: gpu.TaskGpu | None = None
        self._mode: SamplerMode = "shared"
        self._turn: _Turn | None = None
        self._numbers: list[Any] | None = None
        self._usage = _UNKNOWN

    @property
    def usage(self) -> Usage:
        """What the task used. Every figure is `None` until it has ended, and while recording is off."""
        if (numbers := self._numbers) is not None:
            self._usage = usage.from_numbers([None if number != number else number for number in numbers])
            self._numbers = None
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
        name = self._name if self._name is not None else sys._getframe(_CALLER).f_code.co_name
        try:
            try:
                sink = state.recorder
                if sink is None or not sink.unforked[0]:
                    sink = recorder.current(sampled=self._sampler != "off")
                if sink is not None:
                    self._open(sink, self._make_span(name))
            except Exception as error:
                failed("starting a task", error)
        except BaseException as error:
            # `with` calls no `__exit__` after this, and a task left open would overlap every later one.
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def _make_span(self, name: str) -> Span:
        span: Span = profile(name, self._attributes)
        if self._attributes is not None and "name" in self._attributes:
            spans.details_of(span).renames = False
        if self._links and context.PROVIDER_SLOT.get(context.PROVIDER_NAME, True) is not None:
            spans.details_of(span).links = tuple(map(links.parse, self._links))
        return span

    def _open(self, sink: Recorder, span: Span) -> None:
        self._mode = mode = self._sampler or sink.settings.sampler
        if mode != "off" and not sink.membership.sampled:
            sink.want_sampler()
        if span.__enter__() is not span:
            return
        self._span = span
        if self._links:
            _write_links(span, self._links)
        ledger, board = sink.ledger, sink.board
        interval = self._interval or sink.settings.interval
        if mode == "per-task" and board is not None:
            sink.wait_for_sampler(_BOOT_WAIT)
        if sink.gpu:
            with guarded("reading the GPU"), ledger.aside():
                self._gpu = gpu.TaskGpu()
        with ledger.turn():
            self._account = account = ledger.open(self._kind, span.inner.get(_TASK_KEY), board)
            account.span = span
            while ledger.newly_overlapped:
                _note_sharing(ledger.newly_overlapped.pop(), format.OVERLAPPED)
            # Posted after the mark is reset, so that the sampler cannot give this task an older peak.
            if mode != "off" and board is not None:
                self._slot = board.post(span.id, interval, mode == "per-task", self._gpu.request if self._gpu else b"")
        _set_item(span.inner, _TASK_KEY, account)
        first = account.first
        _keep(span, numbers_record(format.FIRST, first.time, span.id, self._first_numbers(first.numbers())))
        if self._kind == GENERATOR:
            _note_sharing(account, format.SUSPENDS)
        if mode != "shared" or self._interval is not None or ledger.process_peak > sink.peak_due:
            sink.task_began(mode, interval)
        if mode == "per-task":
            _wait_for_fork(sink, self._slot, span, True)
        loop = nvtx.running_loop() if "asyncio.events" in _modules and not account.stepped else None
        self._turn = _this_turn(loop) if loop else None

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
            if not measured and account is not None and span.sink.unforked[0]:
                self._abandon(span.sink, span, account)
            span.__exit__(kind, error, traceback)
        if measured and self._on_finish is not None:
            try:
                self._on_finish(self.usage)
            except Exception as failure:
                # The task's own result or exception comes first.
                warn_once("on_finish", f"on_finish of {span.label!r} raised {type(failure).__name__}: {failure}")

    def _close(self, sink: Recorder, span: Span, account: Account) -> None:
        if not sink.plain:
            sink.wait_for_gpu()
        ledger, slot, seen = sink.ledger, self._slot, None
        if self._turn is not None and self._turn.loop is None:
            account.blurred = True
        with ledger.turn():
            last = ledger.close(account)
            if slot and sink.board is not None:
                self._slot = 0
                seen = sink.board.withdraw(slot, span.id)
        numbers = self._adjust(account.usage(last, seen, sink.writer.mapped), seen, account.first, last)
        if self._gpu is not None:
            with guarded("reading the GPU"), ledger.aside():
                numbers[_GPU_FIELDS] = self._gpu.finish(span, seen)
        self._numbers = numbers
        final = numbers_record(format.FINAL, last.time, span.id, last.numbers())
        _keep(span, final + numbers_record(format.USAGE, last.time, span.id, numbers))
        if span.details is not None and span.details.delegate is not None:
            span.details.delegate.set_attributes(usage.as_attributes(self.usage))
        if self._mode != "shared":
            sink.task_ended(self._mode)
        if self._mode == "per-task":
            _wait_for_fork(sink, slot, span, False)

    def _abandon(self, sink: Recorder, span: Span, account: Account) -> None:
        sink.ledger.abandoned.append((account, self._slot, span.id))
        self._slot = 0
        with guarded("measuring a task"), sink.ledger.turn():
            sink.ledger.drop_abandoned()

    def _conclude(self, attributes: dict[str, Any]) -> None:
        """Set attributes once, just before the end. Plain ones skip the cleaning, which is most of the cost."""
        if (span := self._span) is None or not span.sink.unforked[0]:
            return
        if span.details is None and (encoded := simple_attributes(attributes)) is not None:
            _keep(span, note_record(format.ATTRIBUTES, 0, span.id, "", encoded))
        else:
            span.set_attributes(attributes)

    def _first_numbers(self, numbers: tuple[Any, ...]) -> tuple[Any, ...]:
        return numbers

    def _adjust(self, numbers: list[Any], seen: Any, first: Edge, last: Edge) -> list[Any]:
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
            if self._account is not None:
                self._account.blurred = True
            failed("measuring a task", error)


def _keep(span: Span, records: bytes) -> None:
    """Store them, and have a new segment restate them along with the span's beginning."""
    span.record += records
    try:
        span.sink.write(records)
    except ValueError:
        span.sink.append(records, 0)


def _write_links(span: Span, targets: Sequence[str]) -> None:
    now = time.monotonic_ns()
    span.sink.store(b"".join([note_record(format.LINK, now, span.id, link[: links.IDS], b"") for link in targets]))


def _note_sharing(account: Account, flag: int) -> None:
    """Should the process die, its samples must not pass for this task's own."""
    if (span := account.span) is not None:
        _keep(span, format.record(format.FIRST, account.first.time, span.id, b"", flag))


def _wait_for_fork(sink: Recorder, slot: int, span: Span, forked: bool) -> None:
    """Until the task's own sampler has come, or has gone."""
    deadline = time.monotonic() + _FORK_WAIT
    while slot and sink.board and sink.board.is_forked(slot, span.id) != forked and time.monotonic() < deadline:
        time.sleep(0.0005)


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
