"""Our decorator above another: it keeps what that one offers, and covers the work or says that it cannot."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from instrument._capture.decorators import wrap
from instrument._guard import warn_once

Decorate = Callable[[Any], Any]

# Ways to run a Ray, Celery or Dramatiq function that do not call it here.
_ELSEWHERE = frozenset(("remote", "delay", "apply_async", "send"))
# Python looks these up on the class, past `__getattr__`.
_SPECIAL = ("__bool__", "__contains__", "__enter__", "__exit__", "__iter__", "__len__", "__or__", "__setitem__")


def _context_managers() -> dict[types.CodeType, Decorate]:
    """The decorators of `contextlib`, by the code of the function that each returns."""
    made: tuple[Any, ...] = contextlib.contextmanager, contextlib.asynccontextmanager
    return {decorator(print).__code__: decorator for decorator in made}


_CONTEXT_MANAGERS = _context_managers()


def decorate(target: Any, make: Callable[[], Any], *, stepped: bool) -> Any:
    """As `decorators.wrap`, for whatever a decorator may be put above."""
    again = functools.partial(decorate, make=make, stepped=stepped)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(again(target.__func__))
    if isinstance(target, property):
        return _property(target, again)
    if isinstance(target, functools.cached_property):
        return type(target)(again(target.func))
    if isinstance(target, functools.singledispatchmethod | functools.partialmethod):
        return Method(target, again)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"only a function or method can be decorated, not {target!r}")
    if type(target) is types.FunctionType:
        if manager := _CONTEXT_MANAGERS.get(target.__code__):
            return functools.update_wrapper(manager(again(vars(target)["__wrapped__"])), target)
        return wrap(target, make, stepped=stepped, call=_checked(target))
    if _is_command(target):
        # Its group already holds this very object, and runs it without calling it.
        target.callback = target.callback and again(target.callback)
        return target
    wrapper = wrap(target, make, stepped=stepped, call=_checked(target))
    if inspect.isbuiltin(target) or inspect.ismethod(target) or type(target) is functools.partial:
        with contextlib.suppress(TypeError, ValueError):
            wrapper.__signature__ = inspect.signature(target)
        return wrapper
    kind: Any = type(target)
    return _proxy_class(kind)(wrapper, target, again)


def _property(target: property, again: Decorate) -> property:
    """Only the accessor that was defined last is under our decorator."""
    accessors = (target.fget, target.getter), (target.fset, target.setter), (target.fdel, target.deleter)
    defined = [(function, replace) for function, replace in accessors if function is not None]
    function, replace = max(reversed(defined), key=lambda pair: _first_line(pair[0]), default=(None, target.getter))
    return replace(again(function))


def _first_line(function: Any) -> int:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return 0 if code is None else int(code.co_firstlineno)


def _is_command(target: Any) -> bool:
    return any(kind.__name__ == "Command" and "click" in kind.__module__ for kind in type(target).__mro__)


def _is_lazy(function: Any) -> bool:
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(is_kind(function) for is_kind in kinds)


def _checked(target: Any) -> Any:
    """`target`, which warns if a decorator in it makes it return before the work is done. None if none can."""
    inner = inspect.unwrap(target)
    if inner is target or _is_lazy(target) or not _is_lazy(inner):
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        if any(hasattr(type(result), method) for method in ("__next__", "__anext__", "__await__", "__enter__")):
            _warn(inner, "covers only the call, and its work comes later")
        return result

    return call


def _warn(target: Any, what: str) -> None:
    name = getattr(target, "__qualname__", type(target).__qualname__)
    warn_once(f"decorator of {name}", f"the span of {name} {what}. Put our decorator below the other one.")


class Method:
    """Stands for a descriptor that is not callable until it is bound."""

    def __init__(self, target: Any, again: Decorate) -> None:
        self._target, self._again = target, again

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._again(self._target.__get__(instance, owner))


class Proxy(functools.partial[Any]):
    """Stands for a callable object, such as a cache, a compiled function or a model.

    A `partial`, because `inspect` looks through those to tell coroutine and generator functions.
    """

    def __new__(cls, wrapper: Any, target: Any, again: Decorate) -> Proxy:
        self = super().__new__(cls, wrapper)
        vars(self).update(__wrapped__=target, _instrument_again=again, __doc__=target.__doc__)
        vars(self)["__module__"] = getattr(target, "__module__", None)
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    @property
    def __signature__(self) -> inspect.Signature | None:
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(self.__wrapped__)
        return None

    def __getattr__(self, name: str) -> Any:
        if name in ("__copy__", "__deepcopy__"):  # They would give the object without our span.
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        if name in _ELSEWHERE and callable(found):
            _warn(self.__wrapped__, f"does not cover {name}()")
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or not hasattr(self.__wrapped__, "__dict__"):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (self._instrument_again, (self.__wrapped__,))

    def _instrument_get(self, instance: Any, owner: Any = None) -> Any:
        target = self.__wrapped__
        bound = target.__get__(instance, owner)
        if inspect.ismethod(bound) and bound.__func__ is target:
            return types.MethodType(self, bound.__self__)
        return self if bound is target else self._instrument_again(bound) if callable(bound) else bound

    def _instrument_getitem(self, key: Any) -> Any:
        """`kernel[grid](...)` is how Numba and Triton launch one."""
        item = self.__wrapped__[key]
        return self._instrument_again(item) if callable(item) and not hasattr(self.__wrapped__, "__len__") else item


@functools.lru_cache(maxsize=128)
def _proxy_class(kind: type) -> Any:
    def forward(name: str) -> Any:
        return lambda self, *arguments: getattr(self.__wrapped__, name)(*arguments)

    methods = {name: forward(name) for name in _SPECIAL}
    methods |= {"__get__": Proxy._instrument_get, "__getitem__": Proxy._instrument_getitem}
    present = {name: method for name, method in methods.items() if any(name in vars(base) for base in kind.__mro__)}
    # From Python 3.13 a `partial` would bind as a method.
    return type(kind.__name__, (Proxy,), {"__get__": lambda self, instance, owner=None: self} | present)
