"""Settles whose code a process's script is, while its file can still be read.

A reader of the recording has only a file's name, and where a script lies says little: a user keeps scripts in `bin/`,
and may ask us to run one from inside `site-packages`. So the answer is recorded in the name, which `origin` reads.
"""

from __future__ import annotations

import re

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._stacks import origin, sources
from instrument._stacks.origin import Frame, Stack

_LONGEST_ENTRY_POINT = 2048
_MOST_SCRIPTS, _MOST_SENDERS, _MOST_FILES = 1000, 8, 20_000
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
        """By the file of each script or cell, the name to record."""
        self._renamed: set[str] = {sources.SENT}
        self._ordinary: set[str] = set()
        """Files that have been seen, and keep their names."""
        self._scripts: list[str] = []
        self._senders: dict[Frame, str] = {}
        """The file of each function that was sent to a worker."""
        self._notebooks = sources.Notebooks()

    def named(self, stack: Stack, pid: int | None, *, is_main: bool, is_command: bool) -> Stack:
        """The stack as it is to be recorded. `is_command` says that the user asked us to run its process."""
        # As Python starts, it runs frozen modules of its own with nothing above them, just as it later runs the script.
        if is_main and stack and stack[0][0] == "<module>" and not stack[0][1].startswith("<frozen "):
            self._meet(stack[0][1], is_command)
        files = {frame[1] for frame in stack}
        if files <= self._ordinary:
            return stack
        if len(self._ordinary) > _MOST_FILES:
            self._ordinary.clear()
        for file in files - self._ordinary - self._renamed:
            self._meet_file(file, pid)
        return tuple(map(self._renamed_frame, stack))

    def _renamed_frame(self, frame: Frame) -> Frame:
        name, file, line, first_line = frame
        if file == sources.SENT:
            file = self._sender_of((name, file, first_line, first_line))
        return name, self._names.get(file, file), line, first_line

    def _sender_of(self, function: Frame) -> str:
        """The one script of the run that has this function at this line."""
        if function not in self._senders and len(self._senders) < _MOST_SCRIPTS:
            found = [script for script in self._scripts if sources.defines(sources.lines_of(script), function)]
            self._senders[function] = found[0] if len(found) == 1 else sources.SENT
        return self._senders.get(function, sources.SENT)

    def _meet_file(self, file: str, pid: int | None) -> None:
        folder, has_room = f"/proc/{pid}/cwd", len(self._names) < _MOST_SCRIPTS
        if has_room and sources.is_cell(file):
            self._names[file] = self._notebooks.name_of(file, folder)
            self._renamed.add(file)
        elif has_room and file not in self._names and sources.is_translated(file, folder):
            self._names[file] = f"{file}[generated]"
            self._renamed.add(file)
        else:
            self._ordinary.add(file)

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
            self._ordinary.discard(file)
        if origin.library(name) is None and len(self._scripts) < _MOST_SENDERS:
            self._scripts.append(file)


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
