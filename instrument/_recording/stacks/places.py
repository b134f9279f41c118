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

# Python 3.12 runs most of these inside their function, and a reader thinks of them as its lines.
_INLINE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
# A thread that waits in one of these is waiting for another thread or process to hand something over.
_HAND_OVERS = {"threading", "queue", "multiprocessing", "concurrent", "joblib", "loky"}
_PLUMBING = {"selectors", "", "importlib"}


class Activity(NamedTuple):
    """Where a thread was, and why. Samples are added up by this."""

    stack: Stack
    state: State | None = None
    """None in a recording without states, and for a growth of memory."""
    waits_on: str | None = None
    """None where it is not known, or was one of too many to keep apart."""
    holds_gil: bool = False
    """It had the GIL while another thread waited for it."""


class Place(NamedTuple):
    """What one stack means to a reader."""

    frame: Frame
    call: str
    """The library function that the line had called, or ""."""
    own: bool
    role: str
    frames: Stack
    """The whole stack, innermost first, without what a worker inherited from its parent."""
    handing_over: bool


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
    at = _importer(frames) if own is None else len(frames) - 1 - own
    libraries = (name for frame in frames[: at if own is not None else None] if (name := origin.library(frame[1])))
    handing_over = next((name for name in libraries if name not in _PLUMBING), None) in _HAND_OVERS
    return Place(frames[at], _call(frames[:at]), own is not None, role, tuple(frames), handing_over)


def _importer(frames: Sequence[Frame]) -> int:
    """The frame that began the outermost import, or else the innermost frame."""
    imports = (at + 1 for at, frame in enumerate(frames[:-1]) if frame[0] == "_find_and_load")
    at = max(imports, default=0)
    while at and at < len(frames) - 1 and origin.library(frames[at][1]) == "importlib":
        at += 1
    return at


def _call(frames: Sequence[Frame]) -> str:
    """The outermost of these library frames that has a name worth giving."""
    named = [(package, frame[0]) for frame in reversed(frames) if (package := origin.library(frame[1]))]
    if named and named[0][0] == "importlib" and named[0][1] in ("_find_and_load", "_handle_fromlist"):
        return next((f"import {package}" for package, name in named if name == "<module>"), "import")
    public = (each for each in named[:6] if not each[1].startswith(("_", "wrap", "decorate", "inner")))
    return ".".join(next(public, named[0])) if named else ""
