"""Settles whose code a process's script is, while its file can still be read.

A reader of the recording has only a file's name, and where a script lies says little: a user keeps scripts in `bin/`,
and may ask us to run one from inside `site-packages`. So the answer is recorded in the name, which `origin` reads.
"""

from __future__ import annotations

import re

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._stacks import origin
from instrument._stacks.origin import Stack

_LONGEST_ENTRY_POINT = 2048
_MOST_SCRIPTS = 1000
# What an installer writes for a package's command has no lines but these.
_ENTRY_POINT_LINE = re.compile(
    r"""
    (\#|import\ |from\ \S+\ import\ |'''|if\ __name__\ ==|(el)?if\ sys\.argv\[0\]|sys\.argv\[0\]\ =).*
    | '\ '''
    | (sys\.exit\(|raise\ SystemExit\()?[\w.]+\(\)\)?
    |
    """,
    re.VERBOSE,
)
_BY_SETUPTOOLS = "EASY-INSTALL-ENTRY-SCRIPT"


class Scripts:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """By each script's file, the name to record."""
        self._renamed: set[str] = set()

    def named(self, stack: Stack, *, is_main: bool, is_command: bool) -> Stack:
        """The stack as it is to be recorded. `is_command` says that the user asked us to run its process."""
        if is_main and stack and stack[0][0] == "<module>":
            self._meet(stack[0][1], is_command)
        if not self._renamed or self._renamed.isdisjoint([frame[1] for frame in stack]):
            return stack
        return tuple([(name, self._names.get(file, file), line, first) for name, file, line, first in stack])

    def _meet(self, file: str, is_command: bool) -> None:
        if file in self._names or len(self._names) >= _MOST_SCRIPTS:
            return
        if is_entry_point(file):
            name = origin.entry_point(os.path.basename(file))
        elif is_command and origin.library(file):
            name = origin.as_the_users(file)
        else:
            name = file
        self._names[file] = name
        if name != file:
            self._renamed.add(file)


def is_entry_point(file: str) -> bool:
    """Whether it does nothing but call a package's `main`. Charged to that line, a whole run would be one row."""
    if file.endswith(".py") or not os.path.isabs(file):
        return False
    text = ""
    with tolerated():
        text = layout.read_file(file, _LONGEST_ENTRY_POINT + 1).decode(errors="replace")
    if not 0 < len(text) <= _LONGEST_ENTRY_POINT:
        return False
    return _BY_SETUPTOOLS in text or all(_ENTRY_POINT_LINE.fullmatch(line.strip()) for line in text.splitlines())
