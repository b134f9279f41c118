"""Keeps a fork of the sampler reading stacks, and records those that `faulthandler` left.

Reading another process can block for as long as its memory is locked or swapped out, and what is read is untrusted.
Neither a stall nor a crash may reach the usage samples, and a slow usage sample must not bias the stacks.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable

from instrument._control import ptrace
from instrument._control.rendezvous import Control, Member
from instrument._journal import layout
from instrument._kernel import process, programs
from instrument._kernel.tree import SAMPLER_MODULE, STACK_READER
from instrument._remote import access
from instrument._sampler import stack_loop
from instrument._sampler.child import Child, Fork
from instrument._stacks import crash
from instrument._stacks.log import Process, StackLog


class StackChild:
    def __init__(self, control: Control, fork: Fork) -> None:
        self._control = control
        self._fork = fork
        self._child = Child()
        self._impossible = False
        self._wrappers_read: bool | None = None
        self._crash_log: StackLog | None = None

    def admit(self, member: Member) -> None:
        if member.settings.get("faulthandler") and self._crash_log is None:
            self._crash_log = stack_loop.new_log(member)

    def keep_running(self, members: Iterable[Member]) -> None:
        self._collect_crashes()
        if self._impossible or self._child.is_running():
            return
        wanting = list(filter(stack_loop.wants_stacks, members))
        if wanting and self._wrappers_read is None:
            self._wrappers_read = ptrace.is_restricted()
        member = next(iter(_outside_wrappers(wanting) if self._wrappers_read else wanting), None)
        if member is None:
            return
        if reason := access.why_no_reader():
            self._impossible = True
            log = stack_loop.new_log(member)
            Process(log, {"unread": reason})
            log.flush(time.monotonic_ns())
        else:
            self._child.keep_running(lambda: self._start(member))

    def _start(self, member: Member) -> int:
        # The child is born with its own name and with the request to stop held back, so there is no moment without.
        signal.pthread_sigmask(signal.SIG_BLOCK, [stack_loop.STOP])
        programs.retitle(SAMPLER_MODULE, STACK_READER)
        try:
            return self._fork(lambda wanted: stack_loop.serve(self._control, member, wanted))
        finally:
            programs.retitle(STACK_READER, SAMPLER_MODULE)

    def _collect_crashes(self) -> None:
        if self._crash_log is None:
            return
        for name in layout.names_in(self._control.path):
            pid = name.removesuffix(crash.SUFFIX)
            if pid.isdecimal() and _has_ended(int(pid)):
                crash.record(self._control.file(name), self._crash_log)

    def stop(self) -> None:
        """Let it write what it has."""
        self._collect_crashes()
        self._child.stop(stack_loop.STOP)


def _outside_wrappers(members: list[Member]) -> list[Member]:
    """Those that no `instrument run` is above."""
    wrappers = {member.pid for member in members if member.facts.get("wrapper")}
    return [member for member in members if wrappers.isdisjoint([member.pid, *member.facts.get("ancestors", ())])]


def _has_ended(pid: int) -> bool:
    state = process.stat(pid)
    return state is None or state.status == "zombie"
