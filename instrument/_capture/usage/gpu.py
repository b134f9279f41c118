"""A task's GPU figures, on the program's side. `instrument.gpu` is imported only where it has work to do."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from instrument._guard import pass_on_if_the_programs, signals_deferred
from instrument._journal.format import USAGE_PREFIX
from instrument._journal.usage import GPU_NOTE, GPU_ROUGH, rough_gpu_figures
from instrument._real import os, time

if TYPE_CHECKING:
    from instrument._capture.core.hot import LiveSpan
    from instrument._capture.usage.asides import Aside
    from instrument._control.board import Board, Seen
    from instrument._settings import Settings

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def wanted(settings: Settings) -> bool:
    """Asked once for each recorder, so that tasks on a machine without a GPU pay nothing."""
    return settings.gpu and _nvml_is_installed()


@functools.cache
def _nvml_is_installed() -> bool:
    if sys.platform != "linux":
        return False
    try:
        with signals_deferred():
            import ctypes

        # This searches for the library as `pynvml` would, and does not load it.
        ctypes.CDLL("libnvidia-ml.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except ImportError:
        return False
    except OSError as error:
        pass_on_if_the_programs(error)
        # The loader names a library that it cannot find, in any language, and is silent about one that it can.
        return "libnvidia-ml" not in str(error)
    return True


def synchronize() -> None:
    if "torch" in sys.modules:
        from instrument.gpu import _torch

        _torch.synchronize()


def parse_request(request: bytes) -> tuple[int | None, list[str | None]]:
    """When the task began, and its values of `_VARIABLES`. One that was too long for the board is empty."""
    began, *values = (request or b"\0\0").split(b"\0")
    return int(began) if began else None, [os.fsdecode(value[1:]) if value else None for value in values]


class TaskGpu:
    """Made as a task begins, before its counters are read."""

    def __init__(self, aside: Callable[[], Aside]) -> None:
        from instrument.gpu import _edge, _torch

        # Frameworks set these for each task, so the sampler's own environment will not do.
        values = ["" if value is None else f"={value}" for value in map(os.environ.get, _VARIABLES)]
        self._aside = aside
        self._marks = _torch.allocator_marks()
        self._edge = _edge.read_edge(aside)
        self._began = time.monotonic_ns()
        self.request = os.fsencode("\0".join([str(self._began), *values]))

    def finish(self, span: LiveSpan, seen: Seen | None, shared: Board | None) -> dict[str, float | None]:
        """The GPU's fields of `Usage`. Called after the task's counters are read."""
        from instrument._control.board import GPU_EDGE_MEMORY, GPU_SHARED_UNTIL
        from instrument.gpu import _attribution, _edge, _meter, _torch

        sampled, now = None, time.monotonic_ns()
        if seen is not None and seen.gpu is not None:
            memory, utilization, energy, *_, reason, devices, counted = seen.gpu.at(now / 1e9)
            size = None if memory is None else int(memory)
            sampled = _meter.GpuUsage(size, utilization, energy, devices, reason, counted or 0.0)
        usage = _edge.finish(self._edge, sampled, self._aside, _edge.highest_since(self._began))
        if shared and (at_this_edge := _edge.highest_since(now)) > shared.number(GPU_EDGE_MEMORY):
            shared.set_number(GPU_EDGE_MEMORY, at_this_edge)  # For the tasks of the processes above this one.
        shared_until = shared.number(GPU_SHARED_UNTIL) if shared else 0.0
        # Only the sampler knows which processes are the run's. Until it has looked, any other may be.
        if shared_until >= self._began / 1e9 or (not shared_until and usage.had_company):
            usage = usage.without_energy()
        if usage.reason not in (None, _attribution.UNUSED):
            span.set_attribute(GPU_NOTE, usage.reason)
        seconds = (now - self._began) / 1e9
        if rough := rough_gpu_figures(seconds, usage.gpu_utilization, usage.gpu_energy, usage.counted):
            span.set_attribute(GPU_ROUGH, rough)
        if peak := _torch.allocator_peak(self._marks):
            span.set_attribute(USAGE_PREFIX + "peak_torch_memory", peak.size)
            span.set_attribute(USAGE_PREFIX + "peak_torch_memory_exact", peak.exact)
        return {name: getattr(usage, name) for name in ("peak_gpu_memory", "gpu_utilization", "gpu_energy")}
