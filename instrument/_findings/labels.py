"""How a line of code is named in any view. `top --pid` needs this, and must not import the reading of a run."""

from __future__ import annotations

import os
import re

from instrument._findings.cells import shorten
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.profile import Line
from instrument._stacks import origin
from instrument._units import printable


def location(file: str, line: int) -> str:
    """Short, but so that the file can still be found."""
    if origin.library(file):
        file = re.sub(r".*/(?:(?:site|dist)-packages|python3\.\d+t?)/", "", file)
    elif os.path.isabs(file):
        file = os.path.basename(file)
    return printable(f"{file if len(file) <= 40 else '…' + file[-39:]}:{line}")


def label(name: str, file: str, line: int, call: str | None = None) -> str:
    return f"{shorten(printable(name), 40)} ({location(file, line)})" + _into(call)


def label_at(name: str, file: str, line: int, call: str | None) -> str:
    """As `label`, but a module's own code goes by its file alone."""
    return location(file, line) + _into(call) if name == "<module>" else label(name, file, line, call)


def label_of(where: Line | Place) -> str:
    return label_at(*where.frame[:3], where.call)


def _into(call: str | None) -> str:
    return f" → {printable(call)}" if call else ""
