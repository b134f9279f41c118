"""Finds a task's code on the stack, and describes where it is."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import opcode
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

from instrument import _real
from instrument._guard import WRAPPER_FILE, is_our_frame
from instrument._stacks import origin

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__")
# Numbers 3 and 4 are set aside for no kind of tool. Debuggers and coverage, at 0 and 1, keep theirs.
_TOOLS = (4, 3, 5, 2)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def stacks_of(threads: Collection[int]) -> dict[int, list[FrameType]]:
    """The stacks of other threads, innermost first."""
    if sys.version_info < (3, 12) and threads and gc.isenabled():
        # These Pythons may collect garbage as they make the object for a frame. A finalizer can then hand the GIL to
        # the frame's thread, which leaves the frame, and following `f_back` from there crashes the process.
        gc.disable()
        try:
            return _read_stacks(threads)
        finally:
            gc.enable()
    if HAS_GIL or not threads:
        return _read_stacks(threads)
    # Without the GIL a frame could end while we read it. So each thread that is about to leave one waits at a gate.
    tool, events = monitoring_tool(), monitoring().events
    leaving = events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND
    gate = _real.thread.RLock()

    def wait_at_gate(*event: object) -> None:
        with gate:
            pass

    with gate:
        for event in leaving:
            monitoring().register_callback(tool, event, wait_at_gate)
        usual = monitoring().get_events(tool)
        monitoring().set_events(tool, usual + sum(leaving))
        try:
            return _read_stacks(threads)
        finally:
            monitoring().set_events(tool, usual)


def _read_stacks(threads: Collection[int]) -> dict[int, list[FrameType]]:
    innermost = sys._current_frames() if threads else {}
    # Our own frame is among them, and would hold all the others in a cycle.
    innermost.pop(_real.thread.get_ident(), None)
    return {thread: list(stack(innermost.get(thread))) for thread in threads}


def monitoring() -> Any:
    """`sys.monitoring`, which came with Python 3.12."""
    return vars(sys)["monitoring"]


@functools.cache
def monitoring_tool() -> int:
    for tool in _TOOLS:
        if monitoring().get_tool(tool) is None:
            monitoring().use_tool_id(tool, "instrument")
            return tool
    raise OSError("every tool id of sys.monitoring is taken")


def opener(frame: FrameType) -> FrameType:
    """The frame with the `with` statement, past ours and those of context managers that wrap the task."""
    for each in stack(frame):
        if _wraps_the_task(each):
            continue
        if each.f_code.co_filename == WRAPPER_FILE or not (is_our_frame(each) or _is_contextlib(each)):
            return each
    return frame


def _wraps_the_task(frame: FrameType) -> bool:
    """Whether the frame is entering a context manager, which may be written as a generator."""
    caller = frame.f_back
    if caller is not None and _is_contextlib(caller) and suspends(frame):
        return caller.f_code.co_name in _ENTERING
    return frame.f_code.co_name in _ENTERING


def _is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "contextlib"


def suspends(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _SUSPENDS)


def in_greenlet() -> bool:
    module = sys.modules.get("greenlet")
    return module is not None and module.getcurrent().parent is not None


def may_await(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def is_at_await(frame: FrameType) -> bool:
    """For a suspended frame. An asynchronous generator may be at a `yield` instead, while its consumer runs on."""
    if not frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR:
        return may_await(frame)
    code = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4]
    for number, argument in zip(code[::2], code[1::2], strict=True):
        name = opcode.opname[number]
        # The low bits of RESUME's argument say what the frame resumes from, and 3 is an `await`.
        if name == "YIELD_FROM" or (name == "RESUME" and argument & 3 == 3):
            return True
    return False


def suspended_frames(suspended: object) -> list[FrameType]:
    """Those of a generator or coroutine and of all that it waits for, innermost first."""
    found = []
    while suspended is not None:
        suspended = _unwrapped(suspended)
        frame = _first_attribute(suspended, "cr_frame", "gi_frame", "ag_frame")
        if frame is not None:
            found.append(frame)
        suspended = _first_attribute(suspended, "cr_await", "gi_yieldfrom", "ag_await")
    return found[::-1]


def waits_for_something(suspended: object) -> bool:
    """False for a generator that is at a `yield`."""
    return _first_attribute(_unwrapped(suspended), "cr_await", "ag_await") is not None


def _unwrapped(suspended: Any) -> Any:
    if type(suspended).__module__ == "instrument._capture.decorators":
        suspended = suspended._inner
    if type(suspended).__name__ in ("coroutine_wrapper", "async_generator_asend"):
        return gc.get_referents(suspended)[0]
    return suspended


def _first_attribute(owner: object, *names: str) -> Any:
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)


def describe(innermost_first: Iterable[FrameType]) -> origin.Stack:
    """The program's frames, outermost first, without those that a worker inherited."""
    theirs = (frame for frame in innermost_first if not is_our_frame(frame))
    described = ((frame.f_code.co_name, frame.f_code.co_filename, _line(frame), 0) for frame in theirs)
    return tuple(itertools.takewhile(lambda frame: not origin.starts_worker(frame), described))[::-1]


def describe_traceback(first: TracebackType | None) -> origin.Stack:
    theirs = ((frame, line) for frame, line in traceback.walk_tb(first) if not is_our_frame(frame))
    return tuple((frame.f_code.co_name, frame.f_code.co_filename, line or 0, 0) for frame, line in theirs)


def _line(frame: FrameType) -> int:
    if frame.f_lineno:
        return frame.f_lineno
    # The jump at the end of a loop may have no line.
    earlier = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return earlier[-1] if earlier else frame.f_code.co_firstlineno
