"""Whose code a file holds: the user's, a library's or ours."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from instrument._guard import WRAPPER_FILE
from instrument._real import os

Frame = tuple[str, str, int, int]
"""A function's name, its file, the line that is running, and the function's first line."""
Stack = tuple[Frame, ...]
"""Outermost first."""

_INSTALLED = re.compile(r".*(?:/(?:site|dist)-packages/(?:[^/]+\.egg/)?|\.whl/)([^/.]+)")
_STANDARD = re.compile(r"(?:.*/lib(?:64)?/(?:python|pypy)3\.\d+t?/|.*/Lib/|<frozen )([^/.>]+)")
_ENTRY_POINT = re.compile(r"<entry point (.+)>$")
_MARKED_AS_THE_USERS = re.compile(r".*/\./[^/]+$")
# The last is what cloudpickle calls a script's function in a worker.
_TYPED = ("<stdin>", "<ipython-input-", "<python-input-", "<console>", "<cell ", "<dynamic-code>")
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# What these call is the program's. What the rest of our code calls is our own work.
_WRAPPERS = (*(os.path.join("_capture", name) for name in ("api", "bind", "decorators", "stacking")), "integ")
# The job's Python may have a copy of instrument of its own.
_ANOTHER_COPY = re.compile(r".*/(?:site|dist)-packages/instrument/")


@functools.lru_cache(maxsize=8192)
def library(file: str) -> str | None:
    """The package or standard module that a file belongs to, "" for generated code, or None for the user's own."""
    path = file.replace("\\", "/")
    if _MARKED_AS_THE_USERS.match(path):
        return None
    if found := _INSTALLED.match(path) or _STANDARD.match(path) or _ENTRY_POINT.match(path):
        return found[1]
    return "" if not file or (file.startswith("<") and not file.startswith(_TYPED)) else None


@functools.lru_cache(maxsize=8192)
def is_installed(file: str) -> bool:
    """Whether it is a library's, other than Python's own."""
    return library(file) is not None and bool(_INSTALLED.match(file.replace("\\", "/")))


def plain_name(name: str) -> str:
    """A function's name without its class: `sort` for `DataFrame.sort`."""
    return name.rpartition(".")[2] or name


def entry_point(command: str) -> str:
    """The name under which the script of a package's command is recorded."""
    return f"<entry point {command}>"


def as_the_users(file: str) -> str:
    """Another path to the same file, which marks it as the user's own wherever it lies."""
    folder, name = os.path.split(file)
    return f"{folder}/./{name}"


def as_shown(file: str) -> str:
    """Without the mark of `as_the_users`."""
    return file.replace("/./", "/")


def starts_worker(frame: Frame) -> bool:
    """The frames outside this one are those that a worker inherited, or that started it."""
    return library(frame[1]) == "multiprocessing" and plain_name(frame[0]) in ("_bootstrap", "spawn_main", "_main")


def is_the_users_thread(stack: Sequence[Frame]) -> bool:
    """Whether a thread began in the user's code, as opposed to a library's loop that calls it."""
    outermost = next((frame for frame in stack if library(frame[1]) != "threading"), None)
    return outermost is not None and (library(outermost[1]) is None or outermost[1] == "<string>")


def own_frame(stack: Sequence[Frame]) -> int | None:
    """The index of the innermost frame that is the user's."""
    # Under `python -c` the program itself is "<string>". Otherwise that is code that a library generated.
    # multiprocessing starts its helpers that way too.
    is_helper = len(stack) > 1 and stack[1][0] == "main" and bool(library(stack[1][1]))
    is_typed = bool(stack) and stack[0][1] == "<string>" and not is_helper
    for index in range(len(stack) - 1, -1, -1):
        file = stack[index][1]
        if library(file) is None or (is_typed and file == "<string>"):
            return index
    return None


@functools.lru_cache(maxsize=8192)
def _within_our_package(file: str) -> str | None:
    """The rest of its path, if the file is ours."""
    if file.startswith(_OURS):
        return file[len(_OURS) :]
    copy = _ANOTHER_COPY.match(file)
    return file[copy.end() :] if copy else None


def without_ours(stack: Stack) -> Stack:
    """Our frames are left out, with the library calls that they made for their own sake."""
    kept: list[Frame] = []
    ours_from = None
    for frame in stack:
        if (module := _within_our_package(frame[1])) is not None:
            if ours_from is None and not module.startswith(_WRAPPERS):
                ours_from = len(kept)
        elif frame[1] != WRAPPER_FILE:
            kept.append(frame)
            if ours_from is not None and library(frame[1]) is None:
                ours_from = None
    return tuple(kept[:ours_from])
