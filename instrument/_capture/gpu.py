"""A task's GPU figures, on the program's side."""

from __future__ import annotations

from instrument._capture.hot import Span
from instrument._control.board import Seen
from instrument._settings import Settings


def wanted(settings: Settings) -> bool:
    """Asked once for each recorder, so that tasks on a machine without a GPU pay nothing."""
    return False


def synchronize() -> None:
    from instrument.gpu import _torch

    _torch.synchronize()


class TaskGpu:
    """Made as a task begins, before its counters are read."""

    request = b""
    """What the sampler needs to know about this task's devices."""

    def finish(self, span: Span, seen: Seen | None) -> tuple[float | None, float | None, float | None]:
        """Peak memory, utilization and energy. Called after the task's counters are read."""
        return (None, None, None) if seen is None else (seen.peak_gpu_memory, seen.gpu_utilization, seen.gpu_energy)
