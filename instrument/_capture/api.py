"""The small public functions, and the exact types of those that the hot path leaves untyped."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeVar, overload

from opentelemetry import trace

from instrument import _settings
from instrument._capture import spans
from instrument._capture.core import dynamo, hot, values
from instrument._capture.session.current import reconsider
from instrument._real import os
from instrument._settings import SamplerMode

if TYPE_CHECKING:
    from typing_extensions import Unpack


F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Profiled(Protocol):
    """What `profile(...)` returns: a context manager that is also a decorator."""

    def __enter__(self) -> trace.Span: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

    async def __aenter__(self) -> trace.Span: ...

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

    def __call__(self, function: F, /) -> F: ...


class Profile(Protocol):
    def __call__(self, event_type: str, extra_data: Mapping[Any, Any] | None = None) -> Profiled: ...


profile: Profile = hot.profile


def library(name: str) -> Profile:
    """A `profile` for a published library: under its own scope, and inert until the application records."""
    spans.check_arguments("library", name, None)
    return functools.partial(spans.scoped_profile, values.text(name))


@overload
def iterate(name: str, iterable: Iterable[T]) -> Iterator[T]: ...


@overload
def iterate(name: str, iterable: AsyncIterable[T]) -> AsyncIterator[T]: ...


@dynamo.traced_as(dynamo.no_waits)
def iterate(name: str, iterable: Any) -> Any:
    """The same items, with a span around each wait for one: `for batch in iterate("load", loader):`."""
    profile(name)
    if isinstance(iterable, AsyncIterable) and not isinstance(iterable, Iterable):
        return _AsyncWaits(name, aiter(iterable))
    return _Waits(name, iter(iterable))


_DONE = object()


class _Waits:
    """Not a generator, which would end at the first error where a loader goes on."""

    def __init__(self, name: str, items: Iterator[Any]) -> None:
        self._name, self._items = name, items

    def __iter__(self) -> _Waits:
        return self

    def __next__(self) -> Any:
        with profile(self._name):
            item = next(self._items, _DONE)
        if item is _DONE:
            raise StopIteration
        return item


class _AsyncWaits:
    def __init__(self, name: str, items: AsyncIterator[Any]) -> None:
        self._name, self._items = name, items

    def __aiter__(self) -> _AsyncWaits:
        return self

    async def __anext__(self) -> Any:
        with profile(self._name):
            item = await anext(self._items, _DONE)
        if item is _DONE:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        if close := getattr(self._items, "aclose", None):
            await close()


class _Settings(TypedDict, total=False):
    enabled: bool | str | None
    dir: str | os.PathLike[str] | None
    run_id: str | None
    interval: float | str | None
    sampler: SamplerMode | None
    max_size: int | str | None
    exit_timeout: float | str | None
    exact_peak: bool | str | None
    gpu: bool | str | None
    gpu_sync: bool | str | None
    name: str | None
    tags: Mapping[str, object] | str | None
    stacks: bool | str | None
    stack_interval: float | str | None
    faulthandler: bool | str | None


def configure(**settings: Unpack[_Settings]) -> None:
    """Set any `INSTRUMENT_*` setting from code, by its lower-case name. `None` hands it back to the environment."""
    _settings.update(settings)
    reconsider()
