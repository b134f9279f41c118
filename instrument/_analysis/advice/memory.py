"""Memory that comes close to the limit, or is throttled at it."""

from __future__ import annotations

from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.advice.wording import Advice, on_host
from instrument._analysis.curves import Allocation, Curves
from instrument._analysis.verdict import Verdict

_NEAR_LIMIT = 0.9
_NOTABLE_WAIT = 0.05


def _is_throttled(allocation: Allocation) -> bool:
    """Page cache takes any job that reads files to `memory.high`. That is harmless unless the job then waits."""
    throttling, limit = allocation.charged.throttling, allocation.memory_limit
    if throttling is None or limit is None:
        return False
    if (allocation.charge or 0) > limit:
        return True
    waited = throttling.wait_time is None or throttling.wait_time >= _NOTABLE_WAIT * throttling.watched_time
    return throttling.times > 0 and waited


def throttled(curves: Curves) -> Iterator[Advice]:
    allocation = next(filter(_is_throttled, curves.allocations), None)
    if allocation is None or (throttling := allocation.charged.throttling) is None:
        return
    evidence = (
        f"Charged memory peaked at {units.size(allocation.charge)}{on_host(allocation, curves)}, and its control "
        f"group has a memory.high of {units.size(allocation.memory_limit)}."
    )
    if throttling.times:
        evidence += f" It was throttled {units.plural(throttling.times, 'time')}."
    if throttling.wait_time:
        waited, watched = units.duration(throttling.wait_time), units.duration(throttling.watched_time)
        evidence += f" It waited for memory for {waited} of {watched}."
    yield Advice(
        "memory_throttled",
        "The job was throttled at its memory limit (memory.high).",
        evidence,
        remedy="Raise the limit, or use less memory.",
        background="Past memory.high, page cache included, the kernel makes a job wait instead of killing it.",
        share=min(1.0, (throttling.wait_time or 0.0) / (throttling.watched_time or 1.0)),
        figures={"memory_limit": allocation.memory_limit, "times": throttling.times, "wait_time": throttling.wait_time},
    )


def near_limit(curves: Curves, ending: Verdict) -> Iterator[Advice]:
    if any(death.cause == "oom_killed" for death in ending.deaths):
        return
    shares = [
        (one.charge / limit, limit, one)
        for one in curves.allocations
        if one.charge and not one.charged.rough and (limit := one.memory_limit or one.processes[0].memory_total)
    ]
    share, limit, allocation = max(shares, key=lambda one: one[0], default=(0, 0, None))
    if allocation is not None and share >= _NEAR_LIMIT and not _is_throttled(allocation):
        fate = "throttled" if allocation.charged.throttling else "killed"
        whose = "the limit of" if allocation.memory_limit else "the host's"
        peak = units.peak(allocation.charge, allocation.peak_exact or allocation.parts is not None)
        yield Advice(
            "near_limit",
            f"Memory came close to the limit: a slightly larger input may get the job {fate}.",
            f"Charged memory peaked at {peak}{on_host(allocation, curves)}, "
            f"{share:.0%} of {whose} {units.size(limit)}.",
            remedy="Give it more memory, or have it hold less at once.",
        )
