"""Carries the current span and run across threads, processes and hosts: `bind` and `environ`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture import context, lineage, place, recorder, wrap
from instrument._guard import guarded

P = ParamSpec("P")
R = TypeVar("R")


class Carrier(NamedTuple):
    """All that another process needs in order to go on with this trace and run. Plain data."""

    headers: dict[str, str]
    folder: str | None
    """The run's folder, or None if recording is off."""
    settings: dict[str, Any]

    def adopt(self) -> Context:
        """Make this process part of the run, and return the context to work under."""
        with guarded("joining the caller's run"):
            settings = self.settings | {"enabled": self.folder is not None}
            if self.folder is not None:
                settings |= {"dir": os.path.dirname(self.folder), "run_id": os.path.basename(self.folder)}
            if not _is_ours(self.folder):
                place.joined = None
                _settings.update(settings)
                recorder.reconsider()
        return lineage.extract(self.headers)


def _is_ours(folder: str | None) -> bool:
    settings = _settings.current()
    if folder is None or not settings.enabled:
        # A worker that was turned off by its own environment stays off.
        return not settings.enabled and (folder is None or "enabled" not in _settings.configured)
    if recorder.recorders and recorder.recorders[-1].place.folder == folder:
        return True
    return settings.run_id is not None and os.path.join(settings.root, settings.run_id) == folder


def carrier(current: Context | None = None) -> Carrier:
    own = recorder.current()
    current = context.get() if current is None else current
    if own is None:
        return Carrier({}, None, {})
    if context.SPAN_KEY not in current:
        current = Context({**own.inherited, **current})
    defaults = _settings.Settings()._asdict()
    settings = {name: value for name, value in own.settings._asdict().items() if value != defaults[name]}
    return Carrier(lineage.inject(current), own.place.folder, settings)


class Under:
    """Makes a context current for a block."""

    def __init__(self, source: Context | Carrier) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return Under, (self._source if isinstance(self._source, Carrier) else carrier(self._source),)

    def __call__(self) -> Under:
        return Under(self._source)

    def __enter__(self) -> None:
        self._outer = context.get()
        context.put(self._source.adopt() if isinstance(self._source, Carrier) else self._source)

    def __exit__(self, *error: object) -> None:
        context.put(self._outer)


class Bound:
    def __init__(self, function: Callable[..., Any], under: Under) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._under = under
        self._call = wrap.wrap(functools.partial(function), under, stepped=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bound, (self._function, self._under)


def bind(fn: Callable[P, R]) -> Callable[P, R]:
    """A picklable callable that runs `fn` under the current span, in another thread, process or host."""
    if not callable(fn):
        raise TypeError(f"bind() takes a callable, not {type(fn).__name__}")
    return Bound(fn, Under(context.get()))


def environ() -> dict[str, str]:
    """The variables that make a subprocess continue this trace and run: `env=os.environ | environ()`."""
    found = carrier()
    if found.folder is None:
        return {"INSTRUMENT_ENABLED": "0"}
    settings = found.settings | {
        "dir": os.path.dirname(found.folder),
        "run_id": os.path.basename(found.folder),
    }
    if _settings.configured.get("enabled"):
        settings["enabled"] = True
    variables = {f"INSTRUMENT_{name.upper()}": str(value) for name, value in settings.items()}
    return variables | {name.upper(): value for name, value in found.headers.items()}
