"""Has a run's context noted: its commit and machine at the start, and each Python as the job first uses it.

The files may be on a slow or hung mount, so a short-lived child reads them.
"""

from __future__ import annotations

import functools
import os
import shutil
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from instrument._context import log
from instrument._context.python import Interpreter
from instrument._control.rendezvous import Member
from instrument._kernel import process, programs
from instrument._kernel.refusals import tolerated
from instrument._kernel.tree import CONTEXT_READER, SAMPLER_MODULE
from instrument._sampler.child import Child, Fork, Wanted

_MOST_INTERPRETERS = 8


@dataclass
class _Python:
    """How one of the job's Python processes was started. The variables are only used to find its files."""

    command: str
    directory: str
    program: str | None
    variables: dict[str, str] = field(repr=False)

    def interpreter(self) -> Interpreter | None:
        path = os.path.join(self.directory, self.command) if os.sep in self.command else self.command
        executable = shutil.which(path, path=self.variables.get("PATH"))
        folders = filter(None, self.variables.get("PYTHONPATH", "").split(os.pathsep))
        search_path = tuple(os.path.abspath(os.path.join(self.directory, folder)) for folder in folders)
        return Interpreter(os.path.abspath(executable), search_path) if executable else None


class ContextChild:
    def __init__(self, fork: Fork) -> None:
        self._fork = fork
        self._child = Child()
        self._first: Member | None = None
        self._machine_is_due = True
        self._wrappers: set[int] = set()
        self._commands: set[tuple[str, str | None]] = set()
        self._due: list[_Python] = []

    def admit(self, member: Member) -> None:
        self._first = self._first or member
        facts = member.facts
        if facts.get("wrapper"):
            self._wrappers.add(member.pid)
            command, program = facts.get("interpreter"), facts.get("script", {}).get("name")
        else:
            command, program = facts.get("executable"), facts.get("name")
        if command:
            self._add(_Python(command, facts.get("working_directory", ""), program, programs.environment(member.pid)))

    def meet(self, pythons: Iterable[tuple[int, str | None]]) -> None:
        """Python processes that have just started, each with its program."""
        for pid, program in pythons:
            if pid in self._wrappers or len(self._commands) >= _MOST_INTERPRETERS:
                continue
            with tolerated():
                for command in programs.arguments(pid)[:1]:
                    self._add(_Python(command, os.readlink(f"/proc/{pid}/cwd"), program, programs.environment(pid)))

    def _add(self, python: _Python) -> None:
        key = python.command, None if os.sep in python.command else python.variables.get("PATH")
        if key not in self._commands and len(self._commands) < _MOST_INTERPRETERS:
            self._commands.add(key)
            self._due.append(python)

    def keep_running(self) -> None:
        if not self._child.is_running() and self._first is not None and (self._due or self._machine_is_due):
            self._child.keep_running(functools.partial(self._start, self._first))

    def _start(self, first: Member) -> int:
        programs.retitle(SAMPLER_MODULE, CONTEXT_READER)
        try:
            pid = self._fork(functools.partial(_note, first, self._machine_is_due, self._due))
        finally:
            programs.retitle(CONTEXT_READER, SAMPLER_MODULE)
        self._machine_is_due, self._due = False, []
        return pid

    def stop(self) -> None:
        """Give it a moment to finish. It ignores this signal."""
        self._child.stop(signal.SIGTERM)


def _note(first: Member, with_machine: bool, pythons: list[_Python], wanted: Wanted) -> None:
    path, since = log.path_of(first.folder, process.pid_space()), log.started(first.folder)
    if with_machine:
        script = next(iter(first.facts.get("script", {}).get("paths", ())), first.facts.get("working_directory"))
        # A job that was attached to may have begun at any earlier commit.
        log.append(path, [log.of_the_machine(None if first.attached else script, since)])
    for python in pythons:
        if interpreter := python.interpreter():
            known = {note.get("folder") for note in log.read(path)} - {None}
            notes = log.of_an_interpreter(interpreter, python.program, since)
            log.append(path, [note for note in notes if note.get("folder") not in known])
