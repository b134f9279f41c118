"""How `instrument run` gets into a script that never imports us: by `boot/sitecustomize.py`, on `PYTHONPATH`.

A command that is itself Python gets it for its uncaught exception, and takes it off the path as it starts. It stays
there, for every Python below, only when the user has asked for the sampling thread or for `faulthandler`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from instrument._capture.session import ending
from instrument._guard import guarded
from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os

if TYPE_CHECKING:
    from instrument._settings import Settings

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_PYTHON = re.compile(r"python[\d.t]*(\.exe)?", re.IGNORECASE)
# With these, Python would not read the file, and so would leave our variables to the script.
_ISOLATING = re.compile(r"-[bBdiOPqsuvx]*[EIS]")
_TAKE_A_VALUE = ("-W", "-X")


def variables(command: Sequence[str], callers: Mapping[str, str], settings: Settings, note: str) -> dict[str, str]:
    """Those to add for a command whose first word is the path of its program. Its exception goes to the file `note`."""
    added = {"_INSTRUMENT_FAILURE_FILE": note} if _is_python(command) else {}
    if settings.stacks != "thread" and not settings.faulthandler:
        if not added:
            return {}
        added["_INSTRUMENT_CALLERS_PATH"] = f"={callers['PYTHONPATH']}" if "PYTHONPATH" in callers else "unset"
    return added | {"PYTHONPATH": os.pathsep.join(filter(None, (_BOOT, callers.get("PYTHONPATH"))))}


def _is_python(command: Sequence[str]) -> bool:
    """Also a script whose first line names Python, such as `pytest`."""
    words = list(command)
    if not _PYTHON.fullmatch(os.path.basename(words[0])):
        first = b""
        with tolerated():
            first = layout.read_file(words[0], 256).partition(b"\n")[0]
        words = os.fsdecode(first[2:]).split() if first.startswith(b"#!") else []
        words = words[1:] if words and os.path.basename(words[0]) == "env" else words
        if not (words and _PYTHON.fullmatch(os.path.basename(words[0]))):
            return False
    own = (word for before, word in itertools.pairwise(words) if before not in _TAKE_A_VALUE)
    return not any(map(_ISOLATING.match, itertools.takewhile(lambda word: word.startswith("-"), own)))


def note_failure(path: str) -> None:
    """In the script, as it exits."""
    with guarded("noting the program's exception"), tolerated():
        if failure := ending.uncaught():
            layout.write_json(path, failure)


def take_failure(path: str) -> dict[str, str] | None:
    """In the wrapper: the `type`, `message` and `stacktrace` that the script noted."""
    noted = layout.read_json(path)
    with tolerated():
        os.unlink(path)
    return {name: str(noted.get(name, "")) for name in ("type", "message", "stacktrace")} if noted else None
