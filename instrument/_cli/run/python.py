"""Which Python runs the script or module of `instrument run`.

`instrument run x.py` stands in for `python x.py`, so it must use the same interpreter and packages. Those are the
active environment's, also when instrument is installed somewhere else, as pipx and `uv tool` do it. Someone who
types the path of one particular `instrument`, or `python -m instrument`, has chosen an environment, and gets that.
"""

from __future__ import annotations

import os
import shutil
import sys


def for_scripts() -> str:
    if not _found_on_path():
        return sys.executable
    path = os.pathsep.join(_callers_path())
    return shutil.which("python", path=path) or shutil.which("python3", path=path) or sys.executable


def _found_on_path() -> bool:
    """A shell passes on the path that it found, and not the word that was typed, so look the word up again.

    Links are not followed: the file behind pipx's link is only reached by typing its path.
    """
    folder, name = os.path.split(sys.argv[0])
    found = shutil.which(name)
    return found is not None and os.path.normpath(os.path.dirname(found)) == os.path.normpath(folder)


def _callers_path() -> list[str]:
    """pyenv's shim, which sets `PYENV_DIR`, puts the folder of the command that it starts ahead of the caller's own.

    It does so only for a folder under `PYENV_ROOT`. The variables alone prove nothing, since every descendant of a
    shim inherits them: a tool such as tox may have put its own environment first on purpose.
    """
    folders = os.get_exec_path()
    root = os.environ.get("PYENV_ROOT")
    is_pyenvs = "PYENV_DIR" in os.environ and root is not None and folders[0].startswith(os.path.join(root, ""))
    started_by_shim = is_pyenvs and folders[0] == os.path.dirname(sys.argv[0])
    return folders[1:] if started_by_shim else folders
