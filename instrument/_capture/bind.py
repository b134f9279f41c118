"""Carries the current span and run across threads, processes and hosts: `bind` and `environ`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import decorators
from instrument._capture.core import context, propagation
from instrument._capture.core.hot import put
from instrument._capture.session.current import current_recorder, reconsider
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._real import os
from instrument._settings import Settings, variable

P = ParamSpec("P")
R = TypeVar("R")


class Carrier(NamedTuple):
    """All that another process needs in order to go on with this trace and run. Plain data."""

    headers: dict[str, str]
    folder: str | None
    """The run's folder, or None if recording is off."""
    settings: dict[str, Any]
    # The sender's variables. A worker's variable beats the carrier, unless it was only inherited from the sender.
    dir_variable: str = ""
    enabled_variable: str = ""

    @property
    def may_export(self) -> bool:
        """Not a field of its own, which the carriers that an earlier version pickled would lack."""
        return "unexported" not in self.settings

    def adopt(self) -> Context:
        """Make this process part of the run, and return the context to work under."""
        with session.lock:
            active = session.recorder
            if active is None or not active.unforked[0] or active.folder != self.folder:
                with guarded("joining the caller's run"):
                    _borrow_settings(self)
            return propagation.extract(self.headers)

    def as_settings(self) -> dict[str, Any]:
        if self.folder is None:
            return {"enabled": False}
        root, run = os.path.split(self.folder)
        if variable("INSTRUMENT_DIR") not in ("", self.dir_variable):
            root = _settings.parse("dir", variable("INSTRUMENT_DIR"))
        known = {name: value for name, value in self.settings.items() if name in Settings._fields}
        return known | {"dir": root, "run_id": run}


def _borrow_settings(source: Carrier) -> None:
    wanted = source.as_settings()
    if wanted == session.borrowed_settings and wanted.items() <= _settings.configured.items():
        return
    first = not session.borrowed_settings
    _restore_settings()
    before = _settings.current()
    inherited = variable("INSTRUMENT_ENABLED") == source.enabled_variable != ""
    if not before.enabled and (not inherited or "enabled" in _settings.configured):
        return
    if first:
        session.has_own_run = bool(session.recorders or before.run_id or _settings.configured)
    if not source.may_export:
        session.unexported.add(wanted["dir"])
    session.borrowed_settings = wanted
    session.displaced_settings = {name: _settings.configured.get(name) for name in wanted}
    _settings.update(wanted)
    reconsider()


def _end_call() -> None:
    """After its last bound call, a worker goes back to its own run, or turns recording back on."""
    session.bound_calls -= 1
    if not session.bound_calls and (session.has_own_run or session.borrowed_settings.get("enabled") is False):
        _restore_settings()


def _restore_settings() -> None:
    if borrowed := session.borrowed_settings:
        # Keep whatever the worker has configured since it borrowed them.
        now, displaced = _settings.configured, session.displaced_settings
        _settings.update({name: old for name, old in displaced.items() if now.get(name) == borrowed[name]})
        session.borrowed_settings = {}
        reconsider()


def carrier(current: Context | None = None) -> Carrier:
    recorder = current_recorder()
    if recorder is None:
        return Carrier({}, None, {})
    current = context.get() if current is None else current
    if context.SPAN_KEY not in current:
        current = Context({**recorder.inherited, **current})
    defaults = Settings._field_defaults
    settings = {k: v for k, v in recorder.settings._asdict().items() if v != defaults[k] or k in _settings.configured}
    # The first call imports. That is no task's I/O, and a pool pickles in one thread while it forks in another.
    with session.lock, contextlib.nullcontext() if propagation.can_inject() else recorder.edges.aside():
        headers = propagation.inject(current)
    if not recorder.may_export:
        settings["unexported"] = True
    return Carrier(headers, recorder.folder, settings, variable("INSTRUMENT_DIR"), variable("INSTRUMENT_ENABLED"))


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
            with session.lock:
                session.bound_calls += 1
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if isinstance(self._source, Carrier):
            with guarded("leaving the caller's run"), session.lock:
                _end_call()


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
    if not found.may_export:
        from instrument._capture.session import run_folder

        variables[run_folder.UNEXPORTED] = variables["INSTRUMENT_DIR"]
    return variables | {name.upper(): value for name, value in found.headers.items()}


# A bound callable that an earlier version pickled, and that still waits in a queue, names this module.
sys.modules["instrument._capture.carry"] = sys.modules[__name__]
