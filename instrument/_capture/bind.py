"""Carries the current span and run across threads, processes and hosts: `bind` and `environ`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import decorators, spans
from instrument._capture.core import context, propagation
from instrument._capture.core.hot import put
from instrument._capture.session import callers
from instrument._capture.session.callers import Carrier
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._settings import Settings, variable

P = ParamSpec("P")
R = TypeVar("R")


def carrier(current: Context | None = None) -> Carrier:
    recorder = current_recorder()
    if recorder is None:
        return Carrier({}, None, {})
    current = spans.without_stale_spans(context.get()) if current is None else current
    if context.SPAN_KEY not in current:
        current = Context({**recorder.inherited, **current})
    defaults = Settings._field_defaults
    settings = {k: v for k, v in recorder.settings._asdict().items() if v != defaults[k] or k in _settings.configured}
    # The first call imports. That is no task's I/O, and a pool pickles in one thread while it forks in another.
    with session.lock, contextlib.nullcontext() if propagation.can_inject() else recorder.edges.aside():
        headers = propagation.inject(current)
    own_variables = variable("INSTRUMENT_DIR"), variable("INSTRUMENT_ENABLED")
    return Carrier(headers, recorder.folder, settings, *own_variables, unexported=not recorder.may_export)


class Under:
    """Makes a context current for a block. Given a carrier, the process joins its run and stays there."""

    _stays = True

    def __init__(self, source: Context | Carrier) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source if isinstance(self._source, Carrier) else carrier(self._source),)

    def __call__(self) -> Under:
        return type(self)(self._source)

    def __enter__(self) -> None:
        self._outer = context.get()
        if isinstance(self._source, Carrier):
            # The first one imports, and a fork must not come in the middle of that.
            with session.lock:
                put(self._source.context())
                callers.begin_call(self._source)
        else:
            put(self._source)

    def __exit__(self, *error: object) -> None:
        put(self._outer)
        if isinstance(self._source, Carrier):
            callers.end_call(self._source, stay=self._stays)


class Call(Under):
    """The same for one bound call, after which a worker may go back to its own run."""

    _stays = False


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
    current = spans.without_stale_spans(context.get())
    return bound(fn, Call(Context({**current, context.BOUND_KEY: current.get(context.SPAN_KEY)})))


def environ() -> dict[str, str]:
    """The variables that make a subprocess continue this trace and run: `env=os.environ | environ()`."""
    found = carrier()
    if found.folder is None:
        return {"INSTRUMENT_ENABLED": "0"}
    variables = {f"INSTRUMENT_{name.upper()}": str(value) for name, value in found.as_settings().items()}
    if found.unexported:
        from instrument._capture.session import run_folder

        variables[run_folder.UNEXPORTED] = variables["INSTRUMENT_DIR"]
    caller = callers.of_this_code()
    if caller is not None:
        variables |= callers.acceptable(caller.variables or {})
    return variables | {name.upper(): value for name, value in found.headers.items()}
