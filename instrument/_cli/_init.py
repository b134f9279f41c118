"""Runs a command as an init would: forwards signals, reaps orphans, and ends as the command did."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from instrument._capture.job import Ending
from instrument._capture.recorder import Recorder
from instrument._control import board
from instrument._kernel import process
from instrument._kernel.tree import WITNESS

_FORWARDED = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
    if hasattr(signal, name)
]


class Supervisor:
    """The command stays in our process group, so Ctrl-C and a scheduler's signals reach it by themselves.

    Forwarding those too would deliver them twice. Nothing in a signal says whether it was sent to the whole
    group, so an idle shell stands by as a witness: if the signal ended it, the command has had it as well.
    """

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Supervisor:
        for number in _FORWARDED:
            # What was ignored, as under `nohup`, stays ignored for the command.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, self._forward)
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._call_witness()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._witness is not None:
            self._witness.communicate()

    def _call_witness(self) -> None:
        if self._witness is not None:
            self._witness.communicate()
        with contextlib.suppress(OSError):
            self._witness, null = None, subprocess.DEVNULL
            command = ["/bin/sh", "-c", "ulimit -c 0; read line", WITNESS]
            self._witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null)

    def _forward(self, number: int, frame: object) -> None:
        if self._child is None:
            self._early.append(number)
            return
        if self._witness is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._witness.wait(0.1)
                self._call_witness()
                return
        if self._child.returncode is None and sys.platform != "win32":
            os.kill(self._child.pid, number)

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> Ending:
        self._child = child = subprocess.Popen(command, env=variables, close_fds=False)
        for number in self._early:
            os.kill(child.pid, number)
        if sys.platform != "linux":
            return Ending(child.wait())
        # Left as a zombie at first, since its entry still tells whether it had children of its own.
        while (done := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and done.si_pid != child.pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(done.si_pid, os.WNOHANG)
        state = process.stat(child.pid)
        child.returncode = 0
        _, status, used = os.wait4(child.pid, 0)
        return Ending(os.waitstatus_to_exitcode(status), used.ru_maxrss * 1024, state and state.reaped_faults > 0)


def wait_for_our_children(recorders: Sequence[Recorder]) -> None:
    """A container ends with its first process, and the sampler must have copied and exported what it can."""
    deadline = time.monotonic() + 3
    for own in recorders:
        if own.board is not None and own.control is not None:
            own.board.set_flag(board.CLOSED)
            while own.control.wake() and time.monotonic() < deadline:
                time.sleep(0.02)


def exit_like(status: int) -> int:
    """Die of the same signal, so that whoever started us sees what they would have seen."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core worth having is the command's.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
