"""Decorates a function of any kind, and keeps its kind, name, signature and tracebacks."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable
from typing import Any

from instrument._capture.core import context, dynamo, wrapper_code
from instrument._capture.core.hot import put
from instrument._guard import is_our_frame, need_frames


class StepScope:
    """Makes a span current for each step of a generator or coroutine, and for nothing in between."""

    def __init__(self, manager: Any, *, awaits: bool) -> None:
        self._manager = manager
        self._stepped = getattr(manager, "_stepped", None)
        self._overdue = getattr(manager, "_overdue", None)
        self._awaits = awaits
        self._inner: Any = None

    def step(self, advance: Callable[..., Any], *arguments: Any) -> Any:
        room = True
        if self._inner is None:
            try:
                need_frames(8)
            except RecursionError:
                room = False  # Our own error would be chained to the program's.
        if not room:
            return advance(*arguments)
        outer = self._resume()
        try:
            # A task that passed its limit while it was suspended.
            if self._overdue and advance.__name__ != "close":
                suspended = getattr(advance, "__self__", None)
                if suspended is not None and (error := self._overdue(suspended)):
                    return suspended.throw(error)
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
    while first is not None and is_our_frame(first.tb_frame):
        first = first.tb_next
    BaseException.with_traceback(error, first)  # A frozen dataclass refuses the assignment.


def wrap(function: Any, make: Callable[[], Any], *, stepped: bool, call: Any = None) -> Any:
    """`make()` gives the context manager for one call. `stepped` is for those that must see each `await`.

    `call` is called in place of the function, if it is given.
    """
    # An object's kind is that of its `__call__`.
    like = function if inspect.isroutine(function) or isinstance(function, functools.partial) else function.__call__
    if inspect.isasyncgenfunction(like):
        body = wrapper_code.ASYNC_GENERATOR
    elif inspect.isgeneratorfunction(like):
        body = wrapper_code.GENERATOR
    elif inspect.iscoroutinefunction(like):
        body = wrapper_code.STEPPED_COROUTINE if stepped else wrapper_code.COROUTINE
    else:
        body = wrapper_code.FUNCTION
    wrapper = wrapper_code.build(
        body,
        function,
        function=call or function,
        make=make,
        hide=hide_our_frames,
        StepScope=StepScope,
        Steps=Steps,
        first_step=first_step,
        compiling=dynamo.compiling,
    )
    if getattr(getattr(like, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE:
        wrapper = types.coroutine(wrapper)
    return functools.update_wrapper(wrapper, function)


def first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Hide `inner` from the event loop, which would otherwise close it and its wrapper at the same time."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
