"""Decorates a function of any kind, and keeps its kind, name, signature and tracebacks."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from instrument._capture.core import context
from instrument._capture.core.hot import put

_OURS = ("instrument._capture", "instrument.integrations")  # and the packages inside them


class StepScope:
    """Makes a span current for each step of a generator or coroutine, and for nothing in between."""

    def __init__(self, manager: Any, *, awaits: bool) -> None:
        self._manager = manager
        self._stepped = getattr(manager, "_stepped", None)
        self._awaits = awaits
        self._inner: Any = None

    def step(self, advance: Callable[..., Any], *arguments: Any) -> Any:
        outer = self._resume()
        try:
            return advance(*arguments)
        finally:
            # First, since it is what tells `__exit__` that there is something to end.
            self._inner = context.get()
            try:
                if self._stepped:
                    self._manager._suspend()
            finally:
                put(outer)

    def _resume(self) -> Any:
        outer = context.get()
        if self._inner is not None:
            put(self._inner)
            if self._stepped:
                self._manager._resume()
        else:
            if self._stepped:
                self._stepped(awaits=self._awaits)
            self._manager.__enter__()
        return outer

    def __enter__(self) -> StepScope:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._inner is not None:
            outer = context.get()
            try:
                self._resume()
            finally:
                try:
                    self._manager.__exit__(kind, error, traceback)
                finally:
                    put(outer)


class Steps:
    """A generator or awaitable, driven inside a scope. `yield from` and `await` pass everything through it."""

    def __init__(self, inner: Any, scope: StepScope) -> None:
        self._inner = inner
        self._step = scope.step

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self._step(self._inner.send, None)

    def send(self, value: Any) -> Any:
        return self._step(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._inner.throw, *error)

    def close(self) -> None:
        self._step(self._inner.close)


def hide_our_frames(error: BaseException) -> None:
    """Call this just before a bare `raise`, which from Python 3.11 takes the traceback as it then is."""
    first = error.__traceback__
    while first is not None and str(first.tb_frame.f_globals.get("__package__")).startswith(_OURS):
        first = first.tb_next
    BaseException.with_traceback(error, first)  # A frozen dataclass refuses the assignment.


def wrap(function: Any, make: Callable[[], Any], *, stepped: bool) -> Any:
    """`make()` gives the context manager for one call. `stepped` is for those that must see each `await`."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, make, stepped=stepped))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"only a function or method can be decorated, not {function!r}")
    # An object's kind is that of its `__call__`.
    like = function if inspect.isroutine(function) or isinstance(function, functools.partial) else function.__call__
    if inspect.isasyncgenfunction(like):
        wrapper = _async_generator(function, make)
    elif inspect.isgeneratorfunction(like):
        wrapper = _generator(function, make)
    elif inspect.iscoroutinefunction(like):
        wrapper = _stepped_coroutine(function, make) if stepped else _coroutine(function, make)
    else:
        wrapper = _function(function, make)
    if getattr(getattr(like, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE:
        wrapper = types.coroutine(wrapper)
    return functools.update_wrapper(wrapper, function)


def _function(function: Any, make: Callable[[], Any]) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            with make():
                return function(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return wrapper


def _coroutine(function: Any, make: Callable[[], Any]) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            with make():
                return await function(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return wrapper


def _stepped_coroutine(function: Any, make: Callable[[], Any]) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            with StepScope(make(), awaits=True) as scope:
                return await Steps(function(*args, **kwargs).__await__(), scope)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return wrapper


def _generator(function: Any, make: Callable[[], Any]) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        try:
            with StepScope(make(), awaits=False) as scope:
                return (yield from Steps(function(*args, **kwargs), scope))
        except BaseException as error:
            hide_our_frames(error)
            raise

    return wrapper


def first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Hide `inner` from the event loop, which would otherwise close it and its wrapper at the same time."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(function: Any, make: Callable[[], Any]) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        try:
            with StepScope(make(), awaits=True) as scope:
                inner = function(*args, **kwargs)
                step = first_step(inner)
                while True:
                    try:
                        # In a list, so that this frame does not keep the item alive while it is suspended.
                        item = [await Steps(step, scope)]
                    except StopAsyncIteration:
                        return
                    try:
                        step = inner.asend((yield item.pop()))
                    except GeneratorExit:
                        await Steps(inner.aclose(), scope)
                        raise
                    except BaseException as thrown:
                        step = inner.athrow(thrown)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return wrapper
