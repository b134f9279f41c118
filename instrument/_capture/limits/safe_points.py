"""Where an exception can be raised in code that does not expect one, without leaving a lock held.

`KeyboardInterrupt` can arrive between taking a lock and the `try` that releases it, or just before a `with` statement
calls `__exit__`. A stop waits for a better place: the start of an ordinary statement of the program's own code. Code
that never comes to one is looping or blocked, and is stopped at a turn of the loop or in the call that blocks.
"""

from __future__ import annotations

import dis
import enum
import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from instrument._capture.limits import pools
from instrument._guard import WRAPPER_FILE, is_our_frame

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NEVER_FALL_THROUGH = frozenset((
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE",
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE",
))  # fmt: skip
# These functions take or give back something for their caller, so no line of theirs is ordinary.
_BRACKETING = frozenset(("__enter__", "__exit__", "__aenter__", "__aexit__", "__del__", "acquire", "release"))
_NATIVE_ACQUIRE = re.compile(r"acquire(_lock|_restore)?\b")
# The modules of ours whose frames only pass a call on to the program's code.
_PASSING_THROUGH = ("instrument._capture.decorators", "instrument._capture.stacking", "instrument.integrations")


class Hazard(enum.IntEnum):
    """What an exception would put at risk. Each is worse than the one before."""

    NONE = 0
    CLEAN_UP = 1
    """A lock is being taken or given back, or something is being cleaned up. That is soon over."""
    IMPORT = 2
    """A module would be left half imported, and many cannot be imported a second time."""
    CERTAIN = 3
    """A lock of `threading`, an executor or our own records would be left broken."""


@dataclass(frozen=True)
class Points:
    """The places in one function's bytecode."""

    statements: frozenset[int]
    """The offsets at which an ordinary line begins."""
    loops: frozenset[int]
    """The offsets that each turn of a loop passes, on any line."""
    delicate_lines: frozenset[int]
    """`with` lines, the bodies of `except` and `finally`, and whatever lies between an acquire and a release."""
    locking_lines: frozenset[int]
    """The lines with a call that may return holding a lock."""
    inline_bodies: frozenset[int]
    """The offsets on those lines that are past the locking, as in the body of `with lock: time.sleep(60)`."""


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_standard_library(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in sys.stdlib_module_names


def hazard_while_running(stack: Sequence[FrameType]) -> Hazard:
    """`stack` has the frames within the task, innermost first."""
    innermost = stack[0]
    if is_our_frame(innermost) or module_of(innermost) == "threading":
        return Hazard.CERTAIN
    return max(hazard_while_blocked(stack), Hazard(is_standard_library(innermost)))


def hazard_while_blocked(stack: Sequence[FrameType]) -> Hazard:
    """The innermost frame is in a call that is allowed to fail, so only what its callers are doing matters."""
    for frame in stack:
        if _must_finish(frame):
            return Hazard.CERTAIN
    return max(map(_hazard_of_caller, stack[1:]), default=Hazard.NONE)


def _must_finish(frame: FrameType) -> bool:
    module = module_of(frame)
    if module == "threading":
        # The caller of the first would release another thread's lock, and that of the second would lose a thread.
        return frame.f_code.co_name in ("_acquire_restore", "start")
    if pools.may_start_workers(frame):
        return True
    # Only `task` calls the program's code, for `on_finish`.
    return module.startswith(f"{__package__}.") and module != f"{__package__}.task"


def _hazard_of_caller(frame: FrameType) -> Hazard:
    module = module_of(frame)
    if module == "importlib._bootstrap":
        return Hazard.IMPORT
    if is_our_frame(frame) and frame.f_code.co_filename != WRAPPER_FILE:
        return Hazard.NONE if module.startswith(_PASSING_THROUGH) else Hazard.CLEAN_UP
    return Hazard.CLEAN_UP if frame.f_lineno in points_in(frame.f_code).delicate_lines else Hazard.NONE


@functools.lru_cache(maxsize=1024)
def points_in(code: CodeType) -> Points:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2) if line}
    delicate = _clean_up_lines(instructions, line_at) | _lines_holding_a_lock(instructions, line_at)
    if code.co_name in _BRACKETING:
        delicate = set(line_at.values())
    locking = {line_at.get(each.offset, 0) for each in instructions if _may_take_a_lock(each)}
    statements = {offset for offset in _line_starts(instructions, line_at) if line_at[offset] not in delicate}
    loops = _loop_points(instructions, getattr(bytecode, "exception_entries", ()))
    bodies = _inline_bodies(instructions, line_at)
    return Points(frozenset(statements), frozenset(loops), frozenset(delicate), frozenset(locking), frozenset(bodies))


def _can_raise_at(instruction: dis.Instruction) -> bool:
    """From Python 3.11 the instructions that cannot fail, such as the `NOP` of a `try`, may be in no handler's range.

    An exception there would skip every `finally` and `with` of its frame. These instructions are always in range.
    """
    return instruction.opname.startswith("LOAD_") or instruction.opname == "FOR_ITER"


def _line_starts(instructions: list[dis.Instruction], line_at: dict[int, int]) -> set[int]:
    starts, previous_line = set(), None
    for each in instructions:
        line = line_at.get(each.offset)
        if line is None or each.opname in ("NOP", "PUSH_NULL", "RESUME", "NOT_TAKEN"):
            continue
        if line != previous_line and _can_raise_at(each):
            starts.add(each.offset)
        previous_line = line
    return starts


def _clean_up_lines(instructions: list[dis.Instruction], line_at: dict[int, int]) -> set[int]:
    """The lines that have code which only an exception leads to.

    The compiler writes a `finally` body and a `with` statement's exit twice, once for exceptions, so this finds both.
    """
    index_of = {each.offset: index for index, each in enumerate(instructions)}
    # An `async for` ends by way of an exception, but what follows it is ordinary code.
    waiting = [0, *(index for index, each in enumerate(instructions) if each.opname == "END_ASYNC_FOR")]
    reached = set()
    while waiting:
        index = waiting.pop()
        if index in reached or index == len(instructions):
            continue
        reached.add(index)
        each = instructions[index]
        if each.opcode in _JUMPS and not each.opname.startswith("SETUP_"):
            waiting.append(index_of[each.argval])
        if each.opname not in _NEVER_FALL_THROUGH:
            waiting.append(index + 1)
    exceptional = (each for index, each in enumerate(instructions) if index not in reached)
    return {line_at[each.offset] for each in exceptional if _does_work(each) and each.offset in line_at}


def _does_work(instruction: dis.Instruction) -> bool:
    """The compiler's own handlers only move values about, and borrow the line of whatever stands before them."""
    name = instruction.opname
    return name == "WITH_EXCEPT_START" or (name.startswith("LOAD_") and name != "LOAD_CONST")


def _lines_holding_a_lock(instructions: list[dis.Instruction], line_at: dict[int, int]) -> set[int]:
    """From each line that names an acquire to the next that names a release, or else to the function's end."""
    acquires = {line_at.get(each.offset, 0) for each in instructions if _names(each, "acquire")}
    releases = {line_at.get(each.offset, 0) for each in instructions if _names(each, "release")}
    last_line = max(line_at.values(), default=0)
    holding: set[int] = set()
    for first in acquires:
        last = min((line for line in releases if line >= first), default=last_line)
        holding.update(range(first, last + 1))
    return holding


def _names(instruction: dis.Instruction, word: str) -> bool:
    return instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST" and word in instruction.argrepr


def _may_take_a_lock(instruction: dis.Instruction) -> bool:
    """Only a native call counts here. One that is written in Python, such as `acquire_slot`, has a frame of its own."""
    if instruction.opname == "WITH_EXCEPT_START" or _names(instruction, "_enter_"):
        return True
    return _names(instruction, "acquire") and _NATIVE_ACQUIRE.search(instruction.argrepr) is not None


def _inline_bodies(instructions: list[dis.Instruction], line_at: dict[int, int]) -> set[int]:
    """What follows the last context manager of each `with` line, up to the line's end or a lock that it names."""
    bodies: dict[int, list[int]] = {}
    for index, each in enumerate(instructions):
        is_entering = each.opname == "LOAD_SPECIAL" and "__enter__" in each.argrepr  # From Python 3.14.
        if is_entering or each.opname in ("SETUP_WITH", "BEFORE_WITH"):
            line = line_at.get(each.offset, 0)
            body = bodies[line] = []
            # The next two may call `__enter__` and store its result, before the statement's handler covers them.
            for later in instructions[index + 3 :]:
                if line_at.get(later.offset) != line or _may_take_a_lock(later):
                    break
                body.append(later.offset)
    return {offset for body in bodies.values() for offset in body}


def _loop_points(instructions: list[dis.Instruction], handlers: Sequence[Any]) -> set[int]:
    """The first instruction of each loop's body, and the jump back to it."""

    def has_handler(instruction: dis.Instruction) -> bool:
        return any(handler.start <= instruction.offset < handler.end for handler in handlers)

    points = set()
    for index, jump in enumerate(instructions):
        if jump.opcode not in _JUMPS or jump.argval > jump.offset or "JUMP" not in jump.opname:
            continue
        body = [each for each in instructions[:index] if each.offset >= jump.argval and each.opname != "NOP"]
        if body and body[0].opname == "SEND":
            continue  # The loop inside an `await`.
        # The compiler adds some jumps after it has laid out the handlers' ranges, and those are in none.
        if not body or has_handler(jump) or not has_handler(body[-1]):
            points.add(jump.offset)
        if body and _can_raise_at(body[0]):
            points.add(body[0].offset)
    return points
