"""PyTorch's side of a task: its allocator's peak, and the wait for its kernels.

torch is never imported, and is asked nothing until the program has started CUDA through it. Its peak is never
reset, since the program may be reading it too.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instrument.gpu import _switch


@dataclass(frozen=True)
class AllocatorMark:
    """One device's allocator at a task's edge, in bytes of tensors."""

    current: int = 0
    peak: int = 0
    ever_allocated: int = 0


@dataclass(frozen=True)
class AllocatorPeak:
    """The most that tensors took on any one device. If not `exact`, the truth is at least this."""

    size: int
    exact: bool


def _started() -> Any:
    torch = sys.modules.get("torch")
    # Another thread may be halfway through importing it.
    is_initialized = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    return torch if is_initialized is not None and is_initialized() else None


def allocator_marks() -> dict[int, AllocatorMark]:
    """Call at a task's start, and keep the result for `allocator_peak`."""
    torch = _started()
    if torch is None or not _switch.enabled():
        return {}
    marks = {}
    for index in range(torch.cuda.device_count()):
        try:
            stats = torch.cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]
        except (RuntimeError, KeyError):
            continue  # A plugged-in allocator, such as RMM, keeps no statistics.
        marks[index] = AllocatorMark(stats["current"], stats["peak"], stats["allocated"])
    return marks


def allocator_peak(start: Mapping[int, AllocatorMark]) -> AllocatorPeak | None:
    """Call at the task's end. `None` if nothing is known to have been allocated."""
    bounds = [_bounds(start.get(index, AllocatorMark()), end) for index, end in allocator_marks().items()]
    least = max((low for low, _ in bounds), default=0)
    return AllocatorPeak(least, all(high <= least for _, high in bounds)) if least else None


def _bounds(start: AllocatorMark, end: AllocatorMark) -> tuple[int, float]:
    """The least and the most that the task's peak on one device can be."""
    if end.peak > start.peak:
        return end.peak, end.peak
    # The asynchronous allocator leaves the running total at 0, so there it proves nothing.
    if end.ever_allocated == start.ever_allocated > 0:
        return start.current, start.current
    if end.peak < start.peak:
        # The program reset the peak during the task: this one is the task's, and an earlier one is lost.
        return max(start.current, end.peak), float("inf")
    return max(start.current, end.current), end.peak


def synchronize() -> None:
    """Wait for the kernels queued on every device on which PyTorch has a context."""
    torch = _started()
    # Waiting would abort the capture of a CUDA graph, during which no kernel runs anyway.
    if torch is None or torch.cuda.is_current_stream_capturing():
        return
    for index in range(torch.cuda.device_count()):
        # torch.cuda.synchronize() would create the missing context, at hundreds of MiB.
        if torch._C._cuda_hasPrimaryContext(index):
            torch.cuda.synchronize(index)
