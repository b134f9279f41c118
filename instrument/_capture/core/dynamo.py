"""What `torch.compile` sees in place of our functions, so that it compiles a model as if it had no spans.

Its tracer, Dynamo, follows a function's attribute `_torchdynamo_inline` where there is one. So torch is not imported,
and a call outside the compiler costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from instrument._capture.core.hot import give_attribute
from instrument._journal.usage import Usage

F = TypeVar("F", bound=Callable[..., Any])


def traced_as(twin: Callable[..., Any]) -> Callable[[F], F]:
    def attach(function: F) -> F:
        give_attribute(function, "_torchdynamo_inline", twin)
        return function

    return attach


class Inert:
    """What `as span` and `as task` give in compiled code."""

    usage = Usage()

    def is_recording(self) -> bool:
        return False

    def _nothing(self, *arguments: Any, **options: Any) -> None:
        return None

    set_attribute = set_attributes = set_extra_data = add_event = add_link = _nothing
    update_name = set_status = record_exception = end = _nothing


_INERT = Inert()


def no_span(*arguments: Any, **options: Any) -> Any:
    # Exactly this class: inside any other, Dynamo cannot resume after a graph break.
    return nullcontext(_INERT)


def no_mark(name: Any, attributes: Any = None) -> None:
    return None


def no_waits(name: Any, iterable: Any) -> Any:
    return iter(iterable)
