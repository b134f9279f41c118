"""The Pythons that the stack reader is tested against. None but the default one has anything of ours installed."""

import sys
from pathlib import Path

from tests.components import location
from tests.missing import missing

_FROM_CONDA = ["3.10", "3.12", "3.13", "3.13t", "3.14", "free-threaded", "3.15"]
_PATHS = {
    "default": Path(sys.executable),  # In CI, pyenv's 3.11, which has a libpython.
    "debian": Path("/usr/bin/python3"),  # Stripped, and not position-independent.
    **{name: location.root() / "python" / name / "bin/python" for name in _FROM_CONDA},
}
NAMES = list(_PATHS)


def installed():
    return [str(path) for path in _PATHS.values() if path.exists()]


def need(name):
    if not _PATHS[name].exists():
        missing(f"{_PATHS[name]} is not installed. Install it with: .ci/components.sh")
    return str(_PATHS[name])
