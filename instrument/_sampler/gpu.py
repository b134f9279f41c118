"""Keeps a fork of the sampler reading the GPUs.

NVML can take seconds to start, block for as long as a device is in trouble, start threads, or crash. None of
that may happen in the sampler itself.
"""

from __future__ import annotations

from instrument._control.rendezvous import Control
from instrument._sampler.child import Child, Fork, Wanted


class GpuChild:
    def __init__(self, control: Control, fork: Fork) -> None:
        self._control = control
        self._fork = fork
        self._child = Child()

    def keep_running(self) -> None:
        # It finishes of its own accord only where there is no GPU.
        if not (self._child.is_running() or self._child.has_finished):
            self._child.keep_running(lambda: self._fork(self._work))

    def _work(self, wanted: Wanted) -> None:
        from instrument._sampler import gpu_loop

        gpu_loop.serve(self._control, wanted)

    def stop(self) -> None:
        self._child.stop()
