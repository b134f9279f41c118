"""What one sampled stack means to a reader.

It is charged to the innermost line of the user's own code, with the library function that this line had called. Only a
stack with none of the user's code is charged to a library's function, or to the import that it is in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._remote.states import State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

Stack = tuple[Frame, ...]
"""Innermost first, unlike a stack as it is captured."""

MAIN, OTHER, BACKGROUND = "main thread", "thread", "background thread"
"""The name of the outermost frame of a sample, which has no file. A background thread hardly runs, and never ends."""
WORKER = "worker"
"""In place of MAIN, for the main thread of a process that multiprocessing started."""

OTHER_STACKS = "other stacks", "<other>", 0, 0
"""Stands for the rarest stacks, where a run has too many."""
MANY_OTHERS = "many others"
"""Stands for the rarest of what threads waited on."""
_PROGRAM, _NO_STACK = "<program>", "<no stack>"
NO_FRAMES = "no frames", _NO_STACK, 0, 0
"""Stands for a Python process that has no stack."""
STARTING = "starting", _NO_STACK, 0, 0
"""Counts again the part of that which came before its script's first line."""

# Python 3.12 runs most of these inside their function, and a reader thinks of them as its lines.
_INLINE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
_UNNAMED = {"<lambda>", *_INLINE}
_IMPORTS = "_find_and_load", "_handle_fromlist"
_WRAPPERS = "_", "wrap", "decorate", "inner"
# A call's name is looked for in so many frames.
_MOST_WRAPPERS = 6
# Phases are found within about so many calls: from the user's line, and from the start of an installed program.
_LEVELS_OF_A_CALL, _LEVELS_OF_A_PROGRAM = 6, 16


def program_frame(name: str) -> Frame:
    """Stands for another program. The stack that waits for it follows, where that is known."""
    return name, _PROGRAM, 0, 0


def is_program(stack: Stack) -> bool:
    return bool(stack) and stack[0][1] == _PROGRAM


def stands_for_a_process(stack: Stack) -> bool:
    """As opposed to a thread."""
    return bool(stack) and stack[0][1] in (_PROGRAM, _NO_STACK)


class Activity(NamedTuple):
    """Where a thread was, and why. Samples are added up by this."""

    stack: Stack
    state: State | None = None
    """None in a recording without states, and for a growth of memory."""
    waits_on: str | None = None
    """None where it is not known."""
    holds_gil: bool = False
    """It had the GIL while another thread waited for it."""


class Figures(NamedTuple):
    """What is added up for each activity. A checkpoint stores these in this order."""

    wall: float
    cpu: float
    memory: float
    """Bytes of growth. The others are seconds."""
    native_wait: float = 0.0
    clock: float = 0.0
    counted: float = 0.0
    followed: float = 0.0
    delegated: float = 0.0
    """See `division.Divided`."""
    cpu_with_gil: float = 0.0
    cpu_without_gil: float = 0.0
    """Of the rest of `cpu`, it is not known which it was."""


class Place(NamedTuple):
    """What one stack means to a reader. Its frames have plain names, without their classes."""

    frame: Frame
    call: str
    """The library function that the line had called, or ""."""
    own: bool
    role: str
    frames: Stack
    """The whole stack, innermost first, without what a worker inherited from its parent."""
    qualified: Stack
    """The same frames, with their classes where those are known."""
    depth: int
    """The index of `frame` in both."""

    @property
    def is_start_up(self) -> bool:
        """It is importing a library, or the interpreter is setting itself up."""
        if any(frame[0] == "_find_and_load" for frame in self.frames[: self.depth]):
            return True
        return not self.own and origin.library(self.frames[-1][1]) in ("importlib", "zipimport", "site")


def place(stack: Stack) -> Place | None:
    """`stack` may end with its thread's role."""
    role = stack[-1][0] if stack and not stack[-1][1] else ""
    frames: list[Frame] = []
    for frame, caller in zip(stack[:-1] if role else stack, [*stack[1:], None], strict=False):
        if origin.starts_worker(frame):
            role = WORKER if role == MAIN else role
            frames += [] if frames else [frame]
            break
        if frame[0] not in _INLINE or caller is None or caller[1] != frame[1]:
            frames.append(frame)
    if not frames:
        return None
    own = origin.own_frame(frames[::-1])
    at = _importer(frames) if own is None else _written_on_the_same_line(frames, len(frames) - 1 - own)
    plain = tuple(frame if "." not in frame[0] else (origin.plain_name(frame[0]), *frame[1:]) for frame in frames)
    return Place(plain[at], call_of(frames[:at]), own is not None, role, plain, tuple(frames), at)


def outline(stack: Stack) -> Stack:
    """A shorter stack that is charged to the same line, and still tells the phase of a library's call that it is in."""
    role = stack[-1:] if stack and not stack[-1][1] else ()
    end = next((at + 1 for at, frame in enumerate(stack) if origin.starts_worker(frame)), len(stack) - len(role))
    own = origin.own_frame(stack[:end][::-1])
    if own is None:
        return (*stack[:1], *stack[max(1, end - _LEVELS_OF_A_PROGRAM) : end], *role)
    at = end - 1 - own
    worker = [frame for frame in stack[at + 1 : end] if origin.starts_worker(frame)]
    return (*stack[: min(1, at)], *stack[max(min(1, at), at - _LEVELS_OF_A_CALL) : at + 1], *worker, *role)


def _written_on_the_same_line(frames: Sequence[Frame], at: int) -> int:
    """In `frame.apply(lambda row: ...)` the lambda's time is that of the call which it was given to."""
    name, file, line, _ = frames[at]
    if name not in _UNNAMED:
        return at
    outer = (index for index in range(at + 1, len(frames)) if frames[index][1] == file)
    nearest = next(outer, None)
    return nearest if nearest is not None and frames[nearest][2] == line else at


def _importer(frames: Sequence[Frame]) -> int:
    """The frame that began the outermost import, or else the innermost frame."""
    imports = (at + 1 for at, frame in enumerate(frames[:-1]) if frame[0] == "_find_and_load")
    at = max(imports, default=0)
    while at and at < len(frames) - 1 and origin.library(frames[at][1]) == "importlib":
        at += 1
    return at


def call_of(frames: Sequence[Frame]) -> str:
    """The outermost of these library frames that has a name worth giving."""
    named = [(package, frame[0]) for frame in reversed(frames) if (package := origin.library(frame[1]))]
    if not named:
        return ""
    if named[0][0] == "importlib" and named[0][1] in _IMPORTS:
        return next((f"import {package}" for package, name in named if name == "<module>"), "import")
    package, name = next((each for each in named[:_MOST_WRAPPERS] if is_public(each[1])), named[0])
    return name if "." in name else f"{package}.{name}"


def is_public(name: str) -> bool:
    """Whether it tells a user something, as `DataFrame.sort` and `Linear.__init__` do, and `wrapper` does not."""
    owner, _, plain = name.rpartition(".")
    if owner and plain.startswith("__") and plain.endswith("__"):
        return not owner.startswith("_")
    return not plain.startswith(_WRAPPERS)
