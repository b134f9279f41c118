"""What `torch.compile` sees in place of our functions, so that it compiles a model as if it had no spans.

Its tracer, Dynamo, follows a function's attribute `_torchdynamo_inline` where there is one. So torch is not imported,
and a call outside the compiler costs nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from instrument._capture.core.hot import give_attribute
from instrument._guard import suppress
from instrument._journal.usage import Usage

F = TypeVar("F", bound=Callable[..., Any])
# The instructions between a call and the use of what its `with` gives, in Python 3.10 to 3.14.
_ENTERING = ("SETUP_WITH", "BEFORE_WITH", "COPY", "LOAD_SPECIAL", "SWAP", "CALL")


def traced_as(twin: Callable[..., Any]) -> Callable[[F], F]:
    def attach(function: F) -> F:
        give_attribute(function, "_torchdynamo_inline", twin)
        return function

    return attach


class Inert:
    """What `as span` and `as task` give in compiled code."""

    usage = Usage()

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def __call__(self, function: F) -> F:
        return function

    def is_recording(self) -> bool:
        return False

    def _nothing(self, *arguments: Any, **options: Any) -> None:
        return None

    set_attribute = set_attributes = set_extra_data = add_event = add_link = _nothing
    update_name = set_status = record_exception = end = _nothing


def _is_a_bare_block() -> bool:
    """Whether the call that Dynamo is tracing is that of a `with` that has no `as`. Dynamo runs this as it traces."""
    with suppress(AttributeError, KeyError, TypeError):  # Its internals may have changed.
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().output.current_tx
        while tracer.f_globals.get("__name__", "").startswith((__name__, "torch._dynamo.")):
            tracer = tracer.parent
        following = (each.opname for each in tracer.instructions[tracer.instruction_pointer :])
        return next((name for name in following if name not in _ENTERING), "") == "POP_TOP"
    return False


vars(_is_a_bare_block)["_dynamo_marked_constant"] = True


def no_span(name: Any = None, *arguments: Any, **options: Any) -> Any:
    if callable(name):
        return name
    # Only inside a `nullcontext` that gives nothing can Dynamo resume after a graph break.
    return nullcontext() if _is_a_bare_block() else Inert()


def no_mark(name: Any, attributes: Any = None) -> None:
    return None


def no_waits(name: Any, iterable: Any) -> Any:
    return iter(iterable)


@traced_as(lambda: True)
def compiling() -> bool:
    return False
