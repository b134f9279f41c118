"""A task with limits, and the same for a function that an engine runs as a task."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from instrument._capture import decorators, stacking
from instrument._capture.limits.enforcement import Enforcement, SureExit
from instrument._control.limits import Limits, parse
from instrument._limit_exceeded import LimitExceeded

if TYPE_CHECKING:
    from instrument._capture.task import F, Task
else:
    Task = object


class Limited(Task):
    """Mixed in with `Task` by the module of that class, which this one cannot import in turn."""

    def __init__(
        self, given: tuple[Any, Any], name: str | None, attributes: Any, interval: Any, sampler: Any, on_finish: Any
    ) -> None:
        super().__init__(name, attributes, interval, sampler, on_finish)
        self._limits = given if isinstance(given, Limits) else parse(*given) or Limits()
        self._given_sampler = sampler
        self._options = attributes, interval, sampler, on_finish
        self._enforcement: Enforcement | None = None
        self._is_stepped = False

    def __call__(self, function: F) -> F:
        make = functools.partial(type(self), self._limits, self._name_for(function), *self._options)
        wrapper: F = stacking.decorate(function, make, stepped=True)
        return wrapper

    def __enter__(self) -> Limited:
        if self._name is None:
            self._name = sys._getframe(1).f_code.co_name
        super().__enter__()
        self._enforcement = enforcement = Enforcement(self._limits, self._name, self._given_sampler)
        if self._is_stepped:
            enforcement._stepped(awaits=False)
        try:
            enforcement.__enter__()
        except BaseException as error:
            self._end(type(error), error, error.__traceback__)
            raise
        return self

    def _end(self, kind: type[BaseException] | None, error: BaseException | None, stack: TracebackType | None) -> None:
        try:
            if self._enforcement is not None:
                self._enforcement.close(kind, error, stack)
        except BaseException as raised:
            kind, error, stack = type(raised), raised, raised.__traceback__
            raise
        finally:
            self._enforcement = None
            super().__exit__(kind, error, stack)

    __exit__ = SureExit(_end)

    def _missed_by_exit(self) -> LimitExceeded | None:
        return self._enforcement._missed_by_exit() if self._enforcement else None

    # For `decorators.StepScope`.

    def _stepped(self, *, awaits: bool) -> None:
        super()._stepped(awaits=awaits)
        self._is_stepped = True

    def _suspend(self) -> None:
        if self._enforcement is not None:
            self._enforcement._suspend()
        super()._suspend()

    def _resume(self) -> None:
        super()._resume()
        if self._enforcement is not None:
            self._enforcement._resume()

    def _overdue(self, suspended: Any) -> LimitExceeded | None:
        return self._enforcement._overdue(suspended) if self._enforcement else None


def limited(function: Callable[..., Any], limits: Limits, name: str) -> Any:
    """A function of the same kind, which holds each call to `limits`. The caller opens the task's span around it."""
    return decorators.wrap(function, functools.partial(Enforcement, limits, name), stepped=True)
