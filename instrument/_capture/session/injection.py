"""How `instrument run` gets into a script that never imports us: by `boot/sitecustomize.py`, on `PYTHONPATH`.

A command that is itself Python gets it for its uncaught exception, and takes it off the path as it starts. It stays
there, for every Python below, only when the user has asked for the sampling thread or for `faulthandler`.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os

if TYPE_CHECKING:
    from instrument._settings import Settings

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_PYTHON = re.compile(r"python(3[\d.t]*)?(\.exe)?", re.IGNORECASE)
# With these, Python would not read the file, and so would leave our variables to the script.
_ISOLATING = re.compile(r"-[bBdiOPqsuvx]*[EIS]")
_TAKE_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_ASSIGNMENT = re.compile(r"(?!PYTHONPATH=)\w+=")
_START_RANKS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}
_LONGEST_NOTE = 1 << 16


def variables(command: Sequence[str], callers: Mapping[str, str], settings: Settings, note: str) -> dict[str, str]:
    """Those to add for a command. Its uncaught exception, or those of its ranks, go to the file `note`."""
    words = _past_env(command)
    added = {"_INSTRUMENT_FAILURE_FILE": note} if _is_python(words) else {}
    if added and _START_RANKS & {os.path.basename(words[0]), *words[2:3]}:
        added["_INSTRUMENT_LAUNCHER"] = "1"
    if settings.stacks != "thread" and not settings.faulthandler:
        if not added:
            return {}
        added["_INSTRUMENT_CALLERS_PATH"] = f"={callers['PYTHONPATH']}" if "PYTHONPATH" in callers else "unset"
    return added | {"PYTHONPATH": os.pathsep.join(filter(None, (_BOOT, callers.get("PYTHONPATH"))))}


def _past_env(words: Sequence[str]) -> list[str]:
    is_env = words and os.path.basename(words[0]) == "env"
    return list(itertools.dropwhile(_ASSIGNMENT.match, words[1:]) if is_env else words)


def _is_python(words: Sequence[str]) -> bool:
    """Also a script whose first line names Python, such as `pytest`."""
    import shutil

    if words and not _PYTHON.fullmatch(os.path.basename(words[0])):
        first = b""
        with tolerated():
            first = layout.read_file(shutil.which(words[0]) or words[0], 256).partition(b"\n")[0]
        words = _past_env(os.fsdecode(first[2:]).split()) if first.startswith(b"#!") else []
    if not (words and _PYTHON.fullmatch(os.path.basename(words[0]))):
        return False
    own = (word for before, word in itertools.pairwise(words) if before not in _TAKE_A_VALUE)
    return not any(map(_ISOLATING.match, itertools.takewhile(lambda word: word.startswith("-"), own)))


def take_failure(path: str) -> dict[str, str] | None:
    """The `type`, `message`, `stacktrace` and `rank` of the first exception noted. The others follow from it."""
    with tolerated(), suppress(SyntaxError, ValueError):
        first = layout.read_file(path, _LONGEST_NOTE).partition(b"\n")[0]
        os.unlink(path)
        return dict(ast.literal_eval(first.decode()))
    return None
