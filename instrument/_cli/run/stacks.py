"""Reads the command's stacks in a thread of `instrument run`, where the sampler may not.

Under Yama's scope 1 only a process's ancestors may read it, and the sampler is nobody's ancestor. The right cannot be
handed on: the kernel checks it at each read of a thread's system call, and a fork does not inherit a named reader.
Anywhere else the reader is a fork of the sampler, where a stall or a crash harms nothing.
"""

from __future__ import annotations

import contextlib
import signal
import threading

from instrument._capture.session.recorder import Recorder
from instrument._control import ptrace
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded

# Seconds to wait for its last stacks. A read can block for as long as the target's memory is locked.
_PATIENCE = 2.0


class StackThread:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._is_wanted = True

    def start(self, recorder: Recorder) -> None:
        """Call it after the command was forked, and with the signals blocked that the main thread waits for."""
        if recorder.control is None or recorder.settings.stacks != "on" or not ptrace.is_restricted():
            return
        import resource

        from instrument._sampler import stack_loop

        # Each thread that is read holds descriptors. The command keeps the limit that it was given.
        with contextlib.suppress(ValueError, OSError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
        arguments = recorder, recorder.control, recorder.sampler_link.member
        thread = threading.Thread(target=self._read, args=arguments, daemon=True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [stack_loop.STOP])
        try:
            thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._thread = thread

    def _read(self, recorder: Recorder, control: Control, member: Member) -> None:
        from instrument._sampler import stack_loop

        aside = recorder.edges.aside()

        def wanted() -> bool:
            # What this thread has read from /proc must not pass for the job's I/O, also in a live run's samples.
            aside.__exit__()
            aside.__enter__()
            return self._is_wanted

        with guarded("reading stacks"), aside:
            stack_loop.serve(control, member, wanted)

    def stop(self) -> None:
        """Let it write what it has."""
        if self._thread is None or self._thread.ident is None:
            return
        from instrument._sampler import stack_loop

        self._is_wanted = False
        if self._thread.is_alive():
            signal.pthread_kill(self._thread.ident, stack_loop.STOP)
        self._thread.join(_PATIENCE)
