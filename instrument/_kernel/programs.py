"""Which program another process runs.

A command line can hold secrets, so a `Program` has only one name: the executable's, or for an interpreter its
script's or module's. Where an interpreter's options cannot be told from its script, it keeps its own name.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from instrument._kernel.files import HAS_PROC, read
from instrument._kernel.refusals import tolerated
from instrument._real import os

_PYTHON = re.compile(r"(python|pypy)[\d.]*[dmt]*|platform-python[\d.]*", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[\w.+-]+")
# The kernel keeps only so much of the name by which a program was started.
_KERNEL_NAME_LENGTH = 15
# The field of `stat`, counted from the one after the name.
_ARGUMENTS_ADDRESS = 45
_HELPER_CODE = re.compile(r"from [\w.]+\.(resource_tracker|forkserver) import main\b")
_WORKER_CODE = "from multiprocessing.spawn import spawn_main"
_WORKER_MODULE = ".popen_loky_posix"


class Program(NamedTuple):
    name: str | None = None
    python: bool = False
    spawned: bool = False
    """multiprocessing or joblib started it as a worker."""
    helper: bool = False
    """It is multiprocessing's resource tracker or fork server."""


class _Grammar(NamedTuple):
    """As much of an interpreter's options as it takes to find its script."""

    names: re.Pattern[str]
    without_script: str = ""
    """The letters of the options with which there is no script."""
    with_value: str = ""
    """The letters of the options that take a value."""
    long_with_value: tuple[str, ...] = ()


_PYTHON_GRAMMAR = _Grammar(_PYTHON, "cm", "WX", ("--check-hash-based-pycs", "--jit"))
_SHELL_GRAMMAR = _Grammar(re.compile(r"(ba|da|a|z|k|mk)?sh"), "cs", "oO", ("--rcfile", "--init-file"))
# These have too many options to list. A word counts as their script only if it is a file with one of these endings.
_SCRIPT_ENDINGS = {
    re.compile(r"perl[\d.]*"): (".pl",),
    re.compile(r"ruby[\d.]*"): (".rb",),
    re.compile(r"node(js)?"): (".js", ".mjs", ".cjs"),
    re.compile(r"R|Rscript"): (".R", ".r"),
    re.compile(r"julia"): (".jl",),
    re.compile(r"php[\d.]*"): (".php",),
    re.compile(r"lua(jit)?[\d.]*"): (".lua",),
    re.compile(r"java"): (".jar",),
}


def executable(pid: int) -> str:
    """The file that the process is running, or "" if that cannot be told."""
    with tolerated():
        return os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
    return ""


def directory(pid: int) -> str:
    """Its working directory, or "" if that cannot be told."""
    with tolerated():
        return os.readlink(f"/proc/{pid}/cwd")
    return ""


def arguments(pid: int) -> list[str]:
    if not HAS_PROC:
        from instrument._kernel import portable

        return portable.arguments(pid)
    return os.fsdecode(read(f"/proc/{pid}/cmdline") or b"").split("\0")[:-1]


def environment(pid: int) -> dict[str, str]:
    """The variables that the process started with."""
    entries = os.fsdecode(read(f"/proc/{pid}/environ") or b"").split("\0")
    return {name: value.strip() for name, _, value in (entry.partition("=") for entry in entries)}


def rename(name: str) -> None:
    """Set this process's name as `top` and `pkill` see it."""
    with tolerated(), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(name.encode())


def retitle(old: str, new: str) -> None:
    """Change one of this process's arguments as `ps` shows them, within the room that it had at first."""
    at = (read("/proc/self/cmdline") or b"").find(b"\0" + old.encode() + b"\0")
    fields = (read("/proc/self/stat") or b"").rpartition(b")")[2].split()
    if at >= 0 and len(fields) > _ARGUMENTS_ADDRESS:
        with tolerated(), open("/proc/self/mem", "wb", buffering=0) as memory:
            os.pwrite(memory.fileno(), new.encode().ljust(len(old), b"\0"), int(fields[_ARGUMENTS_ADDRESS]) + at + 1)


def program_of(pid: int) -> Program:
    words = arguments(pid)
    started_as = os.fsdecode(read(f"/proc/{pid}/comm") or b"").removesuffix("\n")
    file = os.path.basename(executable(pid))
    called = os.path.basename(words[0]) if words else ""
    # The first word gives `sh` for dash and `sort` for busybox. But a program can put any text there, so it counts
    # only if the kernel started a file of that name.
    is_confirmed = not HAS_PROC or called[:_KERNEL_NAME_LENGTH] == started_as
    name = called if is_confirmed and _PLAIN_NAME.fullmatch(called) else file or started_as
    if _PYTHON.fullmatch(file or name):
        return _python_program(name, words[1:])
    if _SHELL_GRAMMAR.names.fullmatch(name):
        letter, word = _first_operand(_SHELL_GRAMMAR, words[1:])
        return Program(name if letter else os.path.basename(word) or name)
    return Program(_other_script(pid, name, started_as, words[1:]) or name or None)


def _python_program(name: str, words: Sequence[str]) -> Program:
    letter, word = _first_operand(_PYTHON_GRAMMAR, words)
    if letter == "c":
        return Program(name, True, spawned=word.startswith(_WORKER_CODE), helper=bool(_HELPER_CODE.match(word)))
    if letter == "m":
        return Program(word or name, True, spawned=word.endswith(_WORKER_MODULE))
    return Program(os.path.basename(word.removesuffix("/__main__.py").rstrip("/")) or name, True)


def _first_operand(grammar: _Grammar, words: Sequence[str]) -> tuple[str, str]:
    """No letter and the script, or an option's letter that rules a script out and its value. Both may be empty."""
    rest = iter(words)
    for word in rest:
        if word == "-":
            break
        if word == "--":
            return "", next(rest, "")
        if not word.startswith(("-", "+")):
            return "", word
        if word.startswith("--"):
            if word in grammar.long_with_value:
                next(rest, "")
            continue
        for after, letter in enumerate(word[1:], 2):
            if letter in grammar.without_script:
                return letter, word[after:] or next(rest, "")
            if letter in grammar.with_value:
                if not word[after:]:
                    next(rest, "")
                break
    return "", ""


def _other_script(pid: int, name: str, started_as: str, words: Sequence[str]) -> str | None:
    endings = next((found for names, found in _SCRIPT_ENDINGS.items() if names.fullmatch(name)), ())
    for word in words:
        path = word.removeprefix("--file=")  # As Rscript hands it to R.
        if path.startswith("-"):
            continue
        script = os.path.basename(path)
        # Through a `#!` line, whatever the interpreter, the kernel names the process after the script.
        is_by_first_line = script[:_KERNEL_NAME_LENGTH] == started_as and name[:_KERNEL_NAME_LENGTH] != started_as
        seen_from_here = f"/proc/{pid}/root{path}" if path.startswith("/") else f"/proc/{pid}/cwd/{path}"
        is_script = (is_by_first_line or script.endswith(endings)) and os.path.isfile(seen_from_here)
        return script if is_script else None
    return None
