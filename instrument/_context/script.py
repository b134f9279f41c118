"""Which script a run is of. Runs of one script are each other's history, unless the user names them.

Arguments are never recorded. So a command that does whatever its arguments say, as `make` and `sh -c` do, has no
script and no history: the alternative is a request for a small job that is sized by a large one.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from instrument._guard import suppress
from instrument._journal.layout import read_file
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._stacks import origin
from instrument._stacks.scripts import is_entry_point

_PYTHON = re.compile(r"python[\d.t]*")
_INTERPRETER = re.compile(rf"{_PYTHON.pattern}|(ba|da|z)?sh")
_RUNS_MODULES = re.compile(rf"{_PYTHON.pattern}|torchrun|accelerate|uv")
_LAUNCHER = re.compile(
    rf"{_INTERPRETER.pattern}|{_RUNS_MODULES.pattern}"
    r"|srun|mpirun|mpiexec|deepspeed|env|poetry|conda|opentelemetry-instrument"
)
_LAUNCHING_MODULES = ("torch.dist", "accelerate.commands")
_LONGEST_PATH = 1024


class Script(NamedTuple):
    path: str
    """For an installed module or command, its name in the working directory, since that is what it works on."""
    name: str
    installed: bool = False


def as_fact(script: Script | None, runs_folder: str) -> dict[str, object]:
    """Two runs are of one script if they have one of the `paths` in common.

    The second path is relative to the folder of runs, so that a project keeps its history when it is moved, or checked
    out somewhere else with that folder restored.
    """
    if script is None:
        return {"paths": []}
    paths = [script.path]
    with suppress(ValueError):  # They are on different drives.
        paths.append(os.path.relpath(os.path.realpath(script.path), os.path.realpath(runs_folder)))
    return {"paths": [path[-_LONGEST_PATH:] for path in paths], "name": script.name, "installed": script.installed}


def of_this_process(directory: str) -> Script | None:
    """`directory` is where it started. Code that is typed, as in a notebook, is no script."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "")
    if module.partition(".")[0] in ("ipykernel_launcher", "ipykernel", "IPython"):
        return None
    # A joblib worker runs a module of joblib's, but is given its parent's `sys.argv`.
    is_joblib_worker = ".popen_loky_" in module
    file = None if is_joblib_worker else getattr(main, "__file__", None)
    first_word = str(sys.argv[0]) if getattr(sys, "argv", None) else ""
    if not isinstance(file, str):
        file = first_word
    if not file or file.startswith(("-", "<")):
        return None
    if module not in ("", "__main__") and not is_joblib_worker and origin.library(file):
        found = _installed(module.removesuffix(".__main__"), directory)
    else:
        found = _file(os.path.join(directory, file), directory)
    # A tool that runs the user's script in its own process, as cProfile and coverage do, puts that first in `argv`.
    if found.installed and first_word.endswith(".py") and not origin.library(first_word):
        return _file(os.path.join(directory, first_word), directory)
    return found


def of_command(command: Sequence[str], executable: str | None, directory: str) -> Script | None:
    """`executable` is the file that the command's first word stands for."""
    if _LAUNCHER.fullmatch(os.path.basename(command[0])):
        return _launched_by(command, directory)
    if executable is None:
        return None
    path = os.path.abspath(os.path.join(directory, executable))
    was_named_by_path = os.sep in command[0]
    is_in_the_project = was_named_by_path and path.startswith(os.path.join(directory, ""))
    if _has_interpreter_line(path):
        is_the_users = was_named_by_path or path.endswith((".py", ".sh"))
        return _file(path, directory) if is_the_users or is_entry_point(path) else None
    return _file(path, directory) if is_in_the_project else None


def is_python(command: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(command).removesuffix(".exe")))


def _launched_by(command: Sequence[str], directory: str) -> Script | None:
    words = [os.path.basename(word) for word in command]
    for at in range(1, len(command)):
        before, word, path = words[at - 1], words[at], os.path.join(directory, command[at])
        follows_interpreter = bool(_INTERPRETER.fullmatch(before))
        if follows_interpreter and word == "-c":
            return None
        if before == "-m" and any(map(_RUNS_MODULES.fullmatch, words[:at])):
            if not word.startswith(_LAUNCHING_MODULES):
                return _module(word, directory)
        elif (follows_interpreter and os.path.exists(path)) or (word.endswith((".py", ".sh")) and os.path.isfile(path)):
            return _file(path, directory)
    return None


def _module(name: str, directory: str) -> Script:
    base = os.path.join(directory, *name.split("."))
    for path in (f"{base}.py", os.path.join(base, "__main__.py")):
        if os.path.isfile(path):
            return _file(path, directory)._replace(name=name)
    return _installed(name, directory)


def _file(path: str, directory: str) -> Script:
    path = os.path.abspath(path).removesuffix(os.sep + "__main__.py")
    name = os.path.basename(path)
    return _installed(name, directory) if is_entry_point(path) else Script(path, name)


def _installed(name: str, directory: str) -> Script:
    return Script(os.path.join(directory, name), name, installed=True)


def _has_interpreter_line(path: str) -> bool:
    with tolerated():
        return read_file(path, 2) == b"#!"
    return False
