"""Where a task's code is on the stack, and where an exception may be raised in it."""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
import opcode
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from instrument._guard import WRAPPER_FILE, is_our_frame
from instrument._stacks import origin

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
"""Without it, the frames of another thread change as they are read."""
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__")
_YIELDS, _LOOKS = ("YIELD_VALUE", "SEND"), ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "JUMP_BACKWARD")


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def opener(frame: FrameType) -> FrameType:
    """The frame with the `with` statement, past ours and those of context managers that wrap the task."""
    for each in stack(frame):
        if each.f_code.co_filename == WRAPPER_FILE and not _wraps(each):
            return each
        if not (is_our_frame(each) or each.f_globals.get("__name__") == "contextlib" or _wraps(each)):
            return each
    return frame


def _wraps(frame: FrameType) -> bool:
    below = frame.f_back
    by_contextlib = below is not None and below.f_globals.get("__name__") == "contextlib"
    if below is not None and by_contextlib and suspends(frame):
        return below.f_code.co_name in _ENTERING
    return frame.f_code.co_name in _ENTERING


def suspends(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _SUSPENDS)


def in_greenlet() -> bool:
    module = sys.modules.get("greenlet")
    return module is not None and module.getcurrent().parent is not None


def may_await(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def awaits(frame: FrameType) -> bool:
    """For a suspended frame. An asynchronous generator may be at a `yield` instead, while its consumer runs on."""
    if not frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR:
        return may_await(frame)
    code = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4]
    following = ((opcode.opname[name], argument) for name, argument in zip(code[::2], code[1::2], strict=True))
    return any(name == "YIELD_FROM" or (name == "RESUME" and argument & 3 == 3) for name, argument in following)


def is_enforcing(frame: FrameType) -> bool:
    """Whether the thread is opening or closing a task with a limit."""
    return any(each.f_globals.get("__package__") == __package__ for each in stack(frame))


def raises_in_place(frame: FrameType, at: int) -> bool:
    """After any other instruction, a thread may reach a `yield` before it looks for an exception that was sent."""
    name = opcode.opname[frame.f_code.co_code[max(0, at)]]
    looks = at < 0 or any(part in name for part in ("CALL", "JUMP", "RESUME"))
    # From Python 3.13 on, a thread that gets the GIL back there sees the exception only at its next look.
    return looks and not (sys.version_info >= (3, 13) and suspends(frame) and _yields_first(frame, at))


def _yields_first(frame: FrameType, at: int) -> bool:
    code = list(dis.get_instructions(frame.f_code))
    start = next((each.argval for each in code if each.offset == at and each.opname == "JUMP_BACKWARD"), at + 1)
    following = (each.opname for each in code if each.offset >= start and each.opname in _YIELDS + _LOOKS)
    return next(following, "") in _YIELDS


def described(frame: FrameType | None) -> origin.Stack:
    theirs = [each for each in stack(frame) if not is_our_frame(each)]
    found = ((each.f_code.co_name, each.f_code.co_filename, _line(each), 0) for each in theirs)
    return tuple(itertools.takewhile(lambda each: not origin.starts_worker(each), found))[::-1]


def _line(frame: FrameType) -> int:
    # The jump at the end of a loop may have no line.
    earlier = (line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti)
    return frame.f_lineno or [frame.f_code.co_firstlineno, *earlier][-1]


def suspended_at(task: object) -> origin.Stack:
    """The stack of a suspended generator or coroutine, through all that it waits for."""
    found: list[origin.Frame] = []
    while task is not None:
        if type(task).__name__ in ("coroutine_wrapper", "async_generator_asend"):
            task = gc.get_referents(task)[0]
        if (frame := _any_of(task, "cr_frame", "gi_frame", "ag_frame")) is not None:
            found += described(frame)[-1:]
        task = _any_of(task, "cr_await", "gi_yieldfrom", "ag_await")
    return tuple(found)


def _any_of(task: object, *names: str) -> Any:
    return next((getattr(task, name) for name in names if hasattr(task, name)), None)
