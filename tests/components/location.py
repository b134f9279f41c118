"""Where `.ci/components.sh` put the outside programs."""

import os
import shutil
from pathlib import Path

from tests.missing import missing

# Read at import: tests give their jobs, and sometimes themselves, a private HOME.
_ROOT = Path(
    os.environ.get("INSTRUMENT_TEST_COMPONENTS") or Path.home() / ".cache" / "instrument-components"
).absolute()


def root():
    return _ROOT


def need(relative_path):
    """The path of an installed file or folder."""
    path = root() / relative_path
    if not path.exists():
        missing(f"{path} is not installed. Install it with: .ci/components.sh")
    return path


def need_program(name):
    """The path of a program on PATH."""
    path = shutil.which(name)
    if path is None:
        missing(f"{name} is not on PATH")
    return path
