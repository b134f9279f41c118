"""Records the stacks that `faulthandler` left for the processes that crashed."""

from __future__ import annotations

import time

from instrument._control.rendezvous import Control, Member
from instrument._journal import layout
from instrument._kernel import process
from instrument._sampler.stacks import targets
from instrument._stacks import crash
from instrument._stacks.log import Process, StackLog, Thread


class Crashes:
    def __init__(self, control: Control, member: Member) -> None:
        self._control = control
        self._member = member
        self._log: StackLog | None = None

    def collect(self) -> None:
        for name in layout.names_in(self._control.path):
            pid = name.removesuffix(crash.SUFFIX)
            if pid.isdecimal() and ((state := process.stat(int(pid))) is None or state.status == "zombie"):
                facts, stack = crash.read(self._control.file(name))
                layout.remove(self._control.file(name))
                if stack:
                    self._log = log = self._log or targets.new_log(self._member)
                    thread = Thread(Process(log, facts | {"crashed": True}), 0, 0, main=True)
                    thread.see(now := time.monotonic_ns(), stack, 100)
                    thread.lose(now)
                    thread.process.end()
                    log.flush(now)
