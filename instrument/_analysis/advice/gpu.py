"""GPUs that set the job's pace, and those that it holds and hardly uses."""

from __future__ import annotations

from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis import shares
from instrument._analysis.advice.wording import LONG_ENOUGH_TO_IDLE, SHORT, Advice, share_of_the_run
from instrument._analysis.curves import Curves
from instrument._analysis.gpu_waits import IDLE
from instrument._analysis.summary import Summary

# While a GPU is this busy, no change to the code on the CPU can gain more than the rest.
_FULLY_BUSY = 0.9
_LEAST_SHARE = 0.3


def gpu_bound(summary: Summary, curves: Curves) -> Iterator[Advice]:
    """A kernel that waits for another rank is as busy as any. So all the GPUs must be, and the run must not hang."""
    held = [device for device in curves.devices if device.held]
    if not held or summary.movement.stall is not None:
        return
    bins = [at for at in held[0].own_utilization if all(d.own_utilization.get(at, 0) >= _FULLY_BUSY for d in held)]
    seconds = len(bins) * curves.step
    share = share_of_the_run(seconds, summary)
    if seconds < SHORT or share < _LEAST_SHARE:
        return
    # A process on the side may keep a GPU busy while the run waits for something else.
    if sum(line.share for line in shares.of(summary).lines if line.gpu) < share / 2:
        return
    subject = f"{held[0].name} sets" if len(held) == 1 else f"The {len(held)} GPUs set"
    yield Advice(
        "gpu_bound",
        f"{subject} the pace for {share:.0%} of the run, so more cores do not help there.",
        f"For {units.duration(seconds)}, {'it was' if len(held) == 1 else 'each was'} at least {_FULLY_BUSY:.0%} busy.",
        remedy="See which kernels take the time, with torch.profiler or nsys.",
        background="A thread spins while it waits for a GPU, so that wait counts as CPU time.",
        share=share,
        figures={"busy_time": seconds, "share": share},
    )


def idle_gpu(curves: Curves) -> Iterator[Advice]:
    watched = [d for d in curves.devices if d.held and len(d.utilization) * curves.step >= LONG_ENOUGH_TO_IDLE]
    idle = [device for device in watched if (device.mean_utilization or 0) < IDLE]
    if idle:
        worst = min(idle, key=lambda device: device.mean_utilization or 0)
        yield Advice(
            "idle_gpu",
            f"{worst.name if len(idle) == 1 else f'{len(idle)} of {len(watched)} GPUs'} sat mostly idle.",
            f"{worst.name} was busy for {worst.mean_utilization:.0%} of "
            f"{units.duration(len(worst.utilization) * curves.step)}.",
            remedy="Look for waits on data, small batches or work left on the CPU.",
        )
