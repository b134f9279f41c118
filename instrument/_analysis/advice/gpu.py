"""GPUs that the job holds and hardly uses."""

from __future__ import annotations

from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.advice.wording import LONG_ENOUGH_TO_IDLE, Advice
from instrument._analysis.curves import Curves

_GPU_IDLE = 0.25


def idle_gpu(curves: Curves) -> Iterator[Advice]:
    watched = [d for d in curves.devices if d.held and len(d.utilization) * curves.step >= LONG_ENOUGH_TO_IDLE]
    idle = [device for device in watched if (device.mean_utilization or 0) < _GPU_IDLE]
    if idle:
        worst = min(idle, key=lambda device: device.mean_utilization or 0)
        yield Advice(
            "idle_gpu",
            f"{worst.name if len(idle) == 1 else f'{len(idle)} of {len(watched)} GPUs'} sat mostly idle.",
            f"{worst.name} was busy for {worst.mean_utilization:.0%} of "
            f"{units.duration(len(worst.utilization) * curves.step)}.",
            remedy="Look for waits on data, small batches or work left on the CPU.",
        )
