"""Keeps a fork of the sampler reading stacks.

Reading another process can block for as long as its memory is locked or swapped out, and what is read is untrusted.
Neither a stall nor a crash may reach the usage samples, and a slow usage sample must not bias the stacks.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable

from instrument._control.rendezvous import Control, Member
from instrument._guard import Restarts
from instrument._kernel import interpreter
from instrument._kernel.tree import SAMPLER_MODULE, STACK_READER
from instrument._sampler.child import Fork, Wanted
from instrument._sampler.stacks import targets
from instrument._sampler.stacks.crashes import Crashes
from instrument._stacks.log import Process

_PATIENCE = 1.0


class StackChild:
    def __init__(self, control: Control, fork: Fork) -> None:
        self._control = control
        self._fork = fork
        self._pid = 0
        self._restarts = Restarts()
        self._impossible = False
        self._crashes: Crashes | None = None

    def admit(self, member: Member) -> None:
        if member.settings.get("faulthandler") and self._crashes is None:
            self._crashes = Crashes(self._control, member)

    def keep_running(self, members: Iterable[Member]) -> None:
        if self._crashes is not None:
            self._crashes.collect()
        if self._impossible or (self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]):
            return
        self._pid = 0
        if (member := next(filter(targets.wants_stacks, members), None)) is None:
            return
        if reason := interpreter.why_no_reader():
            self._impossible, log = True, targets.new_log(member)
            Process(log, {"unread": reason})
            log.flush(time.monotonic_ns())
        elif now := self._restarts.due(time.monotonic()):
            self._restarts = now
            self._start(member)

    def _start(self, member: Member) -> None:
        def work(wanted: Wanted) -> None:
            from instrument._sampler.stacks import loop

            loop.serve(self._control, member, wanted)

        # The child is born with its own name and with the request to stop held back, so there is no moment without.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        interpreter.retitle(SAMPLER_MODULE, STACK_READER)
        try:
            self._pid = self._fork(work)
        finally:
            interpreter.retitle(STACK_READER, SAMPLER_MODULE)

    def stop(self) -> None:
        """Let it write what it has."""
        if self._crashes is not None:
            self._crashes.collect()
        if self._pid:
            os.kill(self._pid, signal.SIGURG)
            deadline = time.monotonic() + _PATIENCE
            while not os.waitpid(self._pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    os.kill(self._pid, signal.SIGKILL)
                    return
                time.sleep(0.002)
