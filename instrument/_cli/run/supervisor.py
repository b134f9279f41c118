"""Runs a command as an init would: forwards signals, reaps orphans, and ends as the command did."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from instrument._cli.run import caller
from instrument._cli.run.limits import CommandLimits
from instrument._cli.run.stalls import StallWatch
from instrument._cli.run.task import Exit, Job
from instrument._control.limits import Limits
from instrument._kernel import process, runaway
from instrument._kernel.tree import WITNESS

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
# Slurm and systemd signal a job's processes one by one.
_STAGGER = 0.05


class Witness:
    """An idle shell in our process group. Nothing in a signal says whether the whole group had it, but this can."""

    def __init__(self, numbers: set[int]) -> None:
        # A trap interrupts `read`, and only the end of its input is to end the shell.
        script = "".join(f"trap 'echo {number:d}; t=1' {number:d}; " for number in numbers)
        script += 'while t=; if read line; then echo .; else [ "$t" ]; fi; do :; done'
        self._shell: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            pipe, null = subprocess.PIPE, subprocess.DEVNULL
            self._shell = subprocess.Popen(["/bin/sh", "-c", script, WITNESS], 0, stdin=pipe, stdout=pipe, stderr=null)
        self.ask()

    def ask(self) -> set[int]:
        """The signals that it has had since it was last asked."""
        answer = b""
        with contextlib.suppress(OSError):
            if self._shell and self._shell.stdin and self._shell.stdout:
                self._shell.stdin.write(b"\n")
                while b"." not in answer and select.select([self._shell.stdout], [], [], 5)[0]:
                    answer += self._shell.stdout.read(4096) or b"."
        if b".\n" not in answer and _is_in_foreground():
            return {signal.SIGINT, signal.SIGQUIT}  # With no shell to ask, these are most likely the terminal's.
        return {int(word) for word in answer.split() if word.isdigit()}

    def dismiss(self) -> None:
        if self._shell is not None:
            self._shell.kill()
            self._shell.communicate()


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class Supervisor:
    """The command stays in our process group, so Ctrl-C and a scheduler's signals reach it by themselves.

    Only those that were sent to us alone are forwarded. They are blocked and then waited for, so none
    interrupts the recording of how the command ended.
    """

    def __enter__(self) -> Supervisor:
        if sys.platform == "win32":
            self._handler = signal.signal(signal.SIGINT, lambda number, frame: None)
            return self
        # What was ignored, as under `nohup`, stays ignored for the command.
        self._ignored = caller.ignored_signals()
        self._numbers: set[int] = {getattr(signal, name) for name in _FORWARDED} - self._ignored
        # Some systems discard a signal that has no handler, even while it is blocked.
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._witness = Witness(self._numbers)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *self._numbers})
        return self

    def __exit__(self, *error: object) -> None:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, self._handler)
            return
        self._witness.dismiss()
        self._take_pending()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def run(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        limits: Limits | None,
        job: Job,
        stalls: StallWatch,
    ) -> Exit:
        if sys.platform == "win32":
            # Windows itself would find only an .exe. Descriptors that we inherited are the command's too.
            found = [shutil.which(command[0]) or command[0], *command[1:]]
            with subprocess.Popen(found, env=variables, close_fds=False) as child:
                job.started(child.pid)
                return Exit(child.wait())
        self._witness.ask()  # What it has had so far, the command has not.
        # Or a process that outlives its parent would leave the tree, and take its usage along.
        if sys.platform == "linux":
            runaway.adopt_orphans()
        held = limits and CommandLimits(limits, stalls, job.stopping)
        pid = caller.start(command, variables, self._ignored, self._mask)
        job.started(pid)
        stalls.start(job.recorder)
        while (exit := _reap(pid)) is None:
            number = self._wait(held)
            if signal.Signals(number).name in _STOPPING:
                job.stopping()
            if number != signal.SIGCHLD:
                self._forward({number}, pid)
        stalls.stop()
        if held is None or held.breach is None:
            return exit
        held.finish()
        return exit._replace(breach=held.breach, stopped_by=held.last_signal)

    def _wait(self, held: CommandLimits | None) -> int:
        """The next signal. SIGCHLD also stands for the time to check the limits again."""
        assert sys.platform != "win32"
        numbers = {signal.SIGCHLD, *self._numbers}
        if held is None or sys.platform != "linux":
            return signal.sigwait(numbers)
        received = signal.sigtimedwait(numbers, held.check())
        return received.si_signo if received and received.si_signo in numbers else signal.SIGCHLD

    def _forward(self, received: set[int], pid: int) -> None:
        time.sleep(_STAGGER)
        shared = self._witness.ask()
        # Until both have the same story: the witness may have told of a signal that we have yet to take.
        while more := self._take_pending():
            received |= more
            shared |= self._witness.ask()
        with contextlib.suppress(OSError):
            for number in received - shared if os.getpgid(pid) == os.getpgrp() else received:
                os.kill(pid, number)

    def _take_pending(self) -> set[int]:
        return {signal.sigwait({number}) for number in self._numbers & signal.sigpending()}


def _reap(pid: int) -> Exit | None:
    """Reap every child that has ended. None while the command has not."""
    if sys.platform != "linux":
        done, status = os.waitpid(pid, os.WNOHANG)
        return Exit(os.waitstatus_to_exitcode(status)) if done else None
    # Left as a zombie at first, since its entry still tells whether it had children of its own.
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG):
        state = process.stat(pid) if ended.si_pid == pid and process.proc_is_ours() else None
        _, status, used = os.wait4(ended.si_pid, 0)
        if ended.si_pid == pid:
            return Exit(os.waitstatus_to_exitcode(status), used.ru_maxrss * 1024, state and state.reaped_faults > 0)
    return None


def exit_like(status: int) -> int:
    """Die of the same signal, so that whoever started us sees what they would have seen."""
    if sys.platform == "win32":
        return status - (status >> 31 << 32)  # That of a crash has its top bit set, and Python takes it signed.
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core worth having is the command's.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
