"""How `instrument run` learns what ended a script that never imports us: by `boot/sitecustomize.py`, on `PYTHONPATH`.

The folder is put there for a command that is Python, or whose business is to start other programs, such as a shell.
Each Python takes it off again as it starts, and appends a note to a file if it fails. `boot/_instrument_step.py` is
that side.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from instrument import _secrets
from instrument._capture.session import ending
from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os

if TYPE_CHECKING:
    from instrument._settings import Settings

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_PYTHON = re.compile(r"python(3[\d.t]*)?(\.exe)?", re.IGNORECASE)
_STARTS_PROGRAMS = re.compile(
    r"(ba|da|a|z|k|mk|c|tc|fi)?sh|g?make|just|uvx?|pixi|(micro)?mamba|srun|mpirun|mpiexec"
    r"|time|timeout|nice|ionice|nohup|setsid|stdbuf|taskset|numactl|flock|xargs|unshare"
)
# With these, Python would not read the file, and so would leave our variables to the script.
_ISOLATING = re.compile(r"-[bBdiOPqsuvx]*[EIS]")
_TAKE_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_ASSIGNMENT = re.compile(r"(?!PYTHONPATH=)\w+=")
# `${PYTHONPATH:-src}`, `${PYTHONPATH:+...}`, `[ -z "$PYTHONPATH" ]`, and make's `?=` and `ifndef`. An empty default,
# as scripts under `set -u` have, gives the same path with our entry as without it.
_TESTS_THE_PATH = re.compile(
    r"""\$\{PYTHONPATH:?(?:[-=](?!\}|""|'')|[+?])
      | (?:-[znv]|ifn?def)\ +"?\$?\{?PYTHONPATH\b
      | \bPYTHONPATH[ \t]*\?=""",
    re.VERBOSE,
)
_FILE_NAME = re.compile(r"[\w./-]+")
_SCRIPT_ENDINGS = (".sh", ".bash", ".zsh", ".mk", ".env", ".envrc")
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_MOST_SCRIPTS, _LONGEST_SCRIPT = 64, 1 << 18
_LONGEST_NOTES = 2 << 20
# Of many ranks the first to fail tells why, and of a script's many steps the last.
_KEPT_AT_EACH_END = 8


def variables(command: Sequence[str], callers: Mapping[str, str], settings: Settings, notes: str) -> dict[str, str]:
    """Those to add for a command. The exceptions of its Python processes go to the file `notes`, which must exist."""
    added = {}
    words = _past_env(command)
    if notes and _may_run_python(words) and (callers.get("PYTHONPATH") or not _tests_the_path(words)):
        added["_INSTRUMENT_FAILURE_FILE"] = notes
    if settings.stacks == "thread" or settings.faulthandler:
        added["_INSTRUMENT_STAY_ON_PATH"] = "1"
    if not added:
        return {}
    added["_INSTRUMENT_CALLERS_PATH"] = f"={callers['PYTHONPATH']}" if "PYTHONPATH" in callers else "unset"
    return added | {"PYTHONPATH": os.pathsep.join(filter(None, (_BOOT, callers.get("PYTHONPATH"))))}


def _past_env(words: Sequence[str]) -> list[str]:
    is_env = words and os.path.basename(words[0]) == "env"
    return list(itertools.dropwhile(_ASSIGNMENT.match, words[1:]) if is_env else words)


def _may_run_python(words: Sequence[str]) -> bool:
    import shutil

    if not words:
        return False
    name = os.path.basename(words[0])
    if _PYTHON.fullmatch(name):
        return not _is_isolated(words)
    if _STARTS_PROGRAMS.fullmatch(name):
        return True
    beginning = b"\0"
    with tolerated():
        beginning = layout.read_file(shutil.which(words[0]) or words[0], 256)
    if not beginning.startswith(b"#!"):
        return b"\0" not in beginning  # A text with no such line is given to sh.
    interpreter = _past_env(os.fsdecode(beginning[2:].partition(b"\n")[0]).split())
    is_python = bool(interpreter and _PYTHON.fullmatch(os.path.basename(interpreter[0])))
    return not (is_python and _is_isolated(interpreter))


def _tests_the_path(words: Sequence[str]) -> bool:
    """Whether the command asks if `PYTHONPATH` is set. Our entry would change its answer, and so what the job does."""
    if _PYTHON.fullmatch(os.path.basename(words[0])):
        return False
    return any("PYTHONPATH" in text and _TESTS_THE_PATH.search(text) for text in _scripts(words))


def _scripts(words: Sequence[str]) -> Iterator[str]:
    """The command's own text, then that of the files which it names, and of the scripts which those name in turn."""
    import shutil

    command = " ".join(words)
    yield command
    named = [*words, *_FILE_NAME.findall(command)]
    paths = [shutil.which(words[0]) or words[0], *named]
    if any(os.path.basename(name) in ("make", "gmake") for name in named):
        paths += [os.path.join(folder, name) for folder in (".", *named) for name in _MAKEFILES]
    seen: set[str] = set()
    while paths and len(seen) < _MOST_SCRIPTS:
        path = os.path.abspath(paths.pop(0))
        # Reading a pipe would take its contents from the job.
        if path in seen or not os.path.isfile(path):
            continue
        seen.add(path)
        text = ""
        with tolerated():
            text = os.fsdecode(layout.read_file(path, _LONGEST_SCRIPT))
        if "\0" in text:
            continue
        yield text
        for name in set(_FILE_NAME.findall(text)):
            if name.endswith(_SCRIPT_ENDINGS):
                # What is left of `$(dirname "$0")/env.sh` or `$HERE/env.sh` is looked for beside the script.
                paths += [name, os.path.join(os.path.dirname(path), name.partition("/")[2] or name)]


def _is_isolated(python: Sequence[str]) -> bool:
    own = (word for before, word in itertools.pairwise(python) if before not in _TAKE_A_VALUE)
    return any(map(_ISOLATING.match, itertools.takewhile(lambda word: word.startswith("-"), own)))


def take_failures(notes: str) -> list[dict[str, Any]]:
    """Remove the file, and return its notes in their order, with secrets masked."""
    lines = []
    with tolerated():
        lines = layout.read_file(notes, _LONGEST_NOTES).splitlines()
        os.unlink(notes)
    del lines[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]
    found = []
    for line in lines:
        with suppress(SyntaxError, ValueError):  # A full disk cuts a line short.
            note = ast.literal_eval(line.decode())
            _secrets.remember(note.pop("variables"))
            found.append(note | {"failure": ending.masked(note["failure"])})
    return found
