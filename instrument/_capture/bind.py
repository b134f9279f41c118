"""Carries the current span and run across threads, processes and hosts: `bind` and `environ`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import decorators
from instrument._capture.core import context, propagation
from instrument._capture.core.hot import put, state
from instrument._capture.session import current as recorder
from instrument._capture.session import root_process
from instrument._guard import guarded
from instrument._settings import Settings, variable

P = ParamSpec("P")
R = TypeVar("R")


class Carrier(NamedTuple):
    """All that another process needs in order to go on with this trace and run. Plain data."""

    headers: dict[str, str]
    folder: str | None
    """The run's folder, or None if recording is off."""
    settings: dict[str, Any]
    # The sender's variables. A worker's own beat the carrier, but not those that it merely inherited.
    dir_variable: str = ""
    enabled_variable: str = ""

    def adopt(self) -> Context:
        """Make this process part of the run, and return the context to work under."""
        with recorder.lock:
            active = state.recorder
            if active is None or not active.unforked[0] or active.place.folder != self.folder:
                with guarded("joining the caller's run"):
                    _loan.take(self)
            return propagation.extract(self.headers)

    def as_settings(self) -> dict[str, Any]:
        if self.folder is None:
            return {"enabled": False}
        root, run = os.path.split(self.folder)
        if variable("INSTRUMENT_DIR") not in ("", self.dir_variable):
            root = _settings.parse("dir", variable("INSTRUMENT_DIR"))
        known = {name: value for name, value in self.settings.items() if name in Settings._fields}
        return known | {"dir": root, "run_id": run}


class _Loan:
    """The settings that this process has taken from a carrier, and its own that they displaced."""

    def __init__(self) -> None:
        self._taken: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._is_brief = False
        self.calls = 0
        """Bound calls that are running."""

    def take(self, source: Carrier) -> None:
        wanted = source.as_settings()
        if wanted == self._taken and wanted.items() <= _settings.configured.items():
            return
        first = not self._taken
        self._give_back()
        own = _settings.current()
        inherited = variable("INSTRUMENT_ENABLED") == source.enabled_variable != ""
        if not own.enabled and (not inherited or "enabled" in _settings.configured):
            return
        if first:
            self._is_brief = bool(recorder.recorders or own.run_id or _settings.configured)
        self._taken, self._own = wanted, {name: _settings.configured.get(name) for name in wanted}
        _settings.update(wanted)
        root_process.serves_others = True
        recorder.reconsider()

    def end_call(self) -> None:
        """A worker with a run of its own goes back to it, and none stays off for a caller's sake."""
        self.calls -= 1
        if not self.calls and (self._is_brief or self._taken.get("enabled") is False):
            self._give_back()

    def _give_back(self) -> None:
        if self._taken:
            # What the worker has configured since then stands.
            now = _settings.configured
            _settings.update({name: old for name, old in self._own.items() if now.get(name) == self._taken[name]})
            self._taken, root_process.serves_others = {}, False
            recorder.reconsider()


_loan = _Loan()


def carrier(current: Context | None = None) -> Carrier:
    own = recorder.current()
    if own is None:
        return Carrier({}, None, {})
    current = context.get() if current is None else current
    if context.SPAN_KEY not in current:
        current = Context({**own.inherited, **current})
    defaults = Settings._field_defaults
    settings = {k: v for k, v in own.settings._asdict().items() if v != defaults[k] or k in _settings.configured}
    # The first call imports. That is no task's I/O, and a pool pickles in one thread while it forks in another.
    with recorder.lock, contextlib.nullcontext() if propagation.can_inject() else own.ledger.aside():
        headers = propagation.inject(current)
    return Carrier(headers, own.place.folder, settings, variable("INSTRUMENT_DIR"), variable("INSTRUMENT_ENABLED"))


class Under:
    """Makes a context current for a block. Given a carrier, the process joins its run and stays there."""

    def __init__(self, source: Context | Carrier) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source if isinstance(self._source, Carrier) else carrier(self._source),)

    def __call__(self) -> Under:
        return type(self)(self._source)

    def __enter__(self) -> None:
        self._outer = context.get()
        put(self._source.adopt() if isinstance(self._source, Carrier) else self._source)

    def __exit__(self, *error: object) -> None:
        put(self._outer)


class Call(Under):
    """The same for one bound call, after which a worker may go back to its own run."""

    def __enter__(self) -> None:
        if isinstance(self._source, Carrier):
            with recorder.lock:
                _loan.calls += 1
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if isinstance(self._source, Carrier):
            with guarded("leaving the caller's run"), recorder.lock:
                _loan.end_call()


class Bound(functools.partial[Any]):
    """A `partial`, because `inspect` looks through those to tell coroutine and generator functions."""

    _parts: tuple[Callable[..., Any], Under]

    def __reduce__(self) -> tuple[Any, ...]:
        return bound, self._parts


def bound(function: Callable[..., Any], under: Under) -> Bound:
    made = Bound(
        decorators.wrap(functools.partial(function) if isinstance(function, type) else function, under, stepped=True)
    )
    functools.update_wrapper(made, function, updated=())
    made._parts = function, under
    return made


def bind(fn: Callable[P, R]) -> Callable[P, R]:
    """A picklable callable that runs `fn` under the current span, in another thread, process or host."""
    if not callable(fn):
        raise TypeError(f"bind() takes a callable, not {type(fn).__name__}")
    return bound(fn, Call(context.get()))


def environ() -> dict[str, str]:
    """The variables that make a subprocess continue this trace and run: `env=os.environ | environ()`."""
    found = carrier()
    if found.folder is None:
        return {"INSTRUMENT_ENABLED": "0"}
    variables = {f"INSTRUMENT_{name.upper()}": str(value) for name, value in found.as_settings().items()}
    return variables | {name.upper(): value for name, value in found.headers.items()}
