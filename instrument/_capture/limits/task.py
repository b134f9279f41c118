"""A task with limits, and the same for a function that an engine runs as a task."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from instrument._capture import decorators, stacking
from instrument._capture.limits.enforcement import Enforcement
from instrument._control.limits import Limits, parse
from instrument._limit_exceeded import TaskStopped

if TYPE_CHECKING:
    from instrument._capture.task import F, Task
else:
    Task = object


class Limited(Task):
    """Mixed in with `Task` by the module of that class, which this one cannot import in turn."""

    def __init__(
        self, given: tuple[Any, Any], name: str | None, attributes: Any, interval: Any, sampler: Any, on_finish: Any
    ) -> None:
        """`given` is `max_memory` and `max_time`, as the user wrote them or already parsed."""
        super().__init__(name, attributes, interval, sampler, on_finish)
        self._limits = given if isinstance(given, Limits) else parse(*given) or Limits()
        self._given_sampler = sampler
        self._options = attributes, interval, sampler, on_finish
        self._enforcement: Enforcement | None = None

    def __call__(self, function: F) -> F:
        make = functools.partial(type(self), self._limits, self._name_for(function), *self._options)
        wrapper: F = stacking.decorate(function, make, stepped=True)
        return wrapper

    def __enter__(self) -> Limited:
        if self._name is None:
            self._name = sys._getframe(1).f_code.co_name
        super().__enter__()
        try:
            self._enforcement = Enforcement(self._limits, self._name, self._given_sampler)
            self._enforcement.__enter__()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._enforcement is not None:
                self._enforcement.__exit__(kind, error, traceback)
        except BaseException as raised:
            # The span records what leaves the task.
            kind, error, traceback = type(raised), raised, raised.__traceback__
            raise
        finally:
            self._enforcement = None
            super().__exit__(kind, error, traceback)

    # For `decorators.StepScope`.

    def _suspend(self) -> None:
        if self._enforcement is not None:
            self._enforcement._suspend()
        super()._suspend()

    def _resume(self) -> None:
        super()._resume()
        if self._enforcement is not None:
            self._enforcement._resume()

    def _overdue(self, suspended: Any) -> TaskStopped | None:
        return self._enforcement._overdue(suspended) if self._enforcement else None


def limited(function: Callable[..., Any], limits: Limits, name: str) -> Any:
    """A function of the same kind, which holds each call to `limits`. The caller opens the task's span around it."""
    return decorators.wrap(function, functools.partial(Enforcement, limits, name), stepped=True)
