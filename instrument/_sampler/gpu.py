"""Keeps a fork of the sampler reading the GPUs.

NVML can take seconds to start, block for as long as a device is in trouble, start threads, or crash. None of
that may happen in the sampler itself.
"""

from __future__ import annotations

import os
import signal
import time

from instrument._control.rendezvous import Control
from instrument._guard import Restarts
from instrument._sampler.child import Fork, Wanted


class GpuChild:
    def __init__(self, control: Control, fork: Fork) -> None:
        self._control = control
        self._fork = fork
        self._pid = 0
        self._restarts = Restarts()
        self._no_gpu = False

    def keep_running(self) -> None:
        if self._pid and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            # It leaves of its own accord only where there is no GPU.
            self._pid, self._no_gpu = 0, not ended[1]
        if not (self._pid or self._no_gpu) and (now := self._restarts.due(time.monotonic())):
            self._restarts = now
            self._pid = self._fork(self._work)

    def _work(self, wanted: Wanted) -> None:
        from instrument._sampler import gpu_loop

        gpu_loop.serve(self._control, wanted)

    def stop(self) -> None:
        # No wait: one that is stuck in the driver may take its time to die.
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
