"""How many cores a job needs, and whether it got too few or too many."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.advice.wording import LONG_ENOUGH_TO_IDLE, SHORT, Advice, on_host
from instrument._analysis.curves import Allocation, Curve, Curves
from instrument._analysis.verdict import Verdict

_THROTTLED = 0.1
_STARVED, _LEAST_WAIT = 0.3, 1.0
# A job that mostly sleeps can lose a second or two as it starts, so it must have waited longer.
_BUSY, _LEAST_WAIT_ASLEEP = 0.75, 5.0
_SLOWER = 1.1
_MOST_CORES = 1 << 16
# CPU time comes in ticks of 10 ms, so shorter windows would make one busy core look like more.
_CPU_WINDOW = 0.5
# The kernel counts a wait only as it ends, so on a crowded host waits come in lumps.
_WAIT_WINDOW = 2.0


def whole_cores(cores: float) -> int:
    return max(1, math.ceil(min(cores, _MOST_CORES) - 0.15))


def _windows(cores: Curve, step: float, seconds: float = _CPU_WINDOW) -> list[tuple[float, int]]:
    """The mean cores of each window, and how long it is in steps."""
    windows: dict[int, list[float]] = defaultdict(list)
    for index, value in cores.items():
        windows[int(index * step / seconds)].append(value)
    return [(sum(values) / len(values), len(values)) for values in windows.values()]


def use_of_cores(allocation: Allocation, step: float) -> str:
    most = max(mean for mean, _ in _windows(allocation.cores, step))
    return f"{allocation.mean_cores:.1f} cores on average and {most:.1f} at most"


def _is_throttled(allocation: Allocation, step: float) -> bool:
    watched = len(allocation.cores) * step
    return allocation.cpu_quota is not None and watched >= SHORT and allocation.throttled >= _THROTTLED * watched


def _wanted(allocation: Allocation, step: float) -> Curve | None:
    """The cores that it ran on or waited for, if it waited for much of the time."""
    waited = sum(allocation.waits.values()) * step
    used = sum(allocation.cores.get(index, 0) for index in allocation.waits) * step
    watched = len(allocation.waits) * step
    least = _LEAST_WAIT if used + waited >= _BUSY * watched else _LEAST_WAIT_ASLEEP
    # Many threads each wait a little, even with a core to spare.
    if waited < max(least, _STARVED * watched, _STARVED * used):
        return None
    return {index: waiting + allocation.cores.get(index, 0) for index, waiting in allocation.waits.items()}


def mean_wanted(allocation: Allocation, step: float) -> float | None:
    """None unless it was starved."""
    wanted = _wanted(allocation, step)
    return sum(wanted.values()) / len(wanted) if wanted else None


def fewest_cores(cores: Curve, step: float, window: float = _CPU_WINDOW) -> int:
    """With which the job would be about as quick. A short, wide phase can hold most of the work."""
    windows = _windows(cores, step, window)

    def enough(count: int) -> bool:
        return sum(steps * max(1, mean / count) for mean, steps in windows) <= _SLOWER * len(cores)

    return 1 + bisect.bisect_left(range(1, _MOST_CORES), True, key=enough)


def cores_to_request(allocation: Allocation, step: float) -> int | None:
    if len(allocation.cores) * step < SHORT / 2:
        return None
    found = [fewest_cores(allocation.cores, step)]
    # A job that was held back used less than it wanted.
    if _is_throttled(allocation, step):
        found.append(math.floor(allocation.cpu_quota or 0) + 1)
    if wanted := _wanted(allocation, step):
        found += fewest_cores(wanted, step, _WAIT_WINDOW), whole_cores(sum(wanted.values()) / len(wanted))
    return max(found)


def throttled(curves: Curves) -> Iterator[Advice]:
    held = [allocation for allocation in curves.allocations if _is_throttled(allocation, curves.step)]
    if held:
        worst = max(held, key=lambda allocation: allocation.throttled)
        yield Advice(
            "throttled",
            "The CPU quota slowed the job: raise it, or use fewer threads and processes.",
            f"A quota of {worst.cpu_quota:g} CPU{on_host(worst, curves)} throttled its control group for "
            f"{units.duration(worst.throttled)}, summed over CPUs, "
            f"in {units.duration(len(worst.cores) * curves.step)}.",
        )


def starved(curves: Curves) -> Iterator[Advice]:
    step = curves.step
    # Time under a quota counts as waiting too, and `throttled` names that cause.
    found = [
        (wanted, allocation)
        for allocation in curves.allocations
        if not _is_throttled(allocation, step) and (wanted := mean_wanted(allocation, step))
    ]
    if not found:
        return
    wanted, worst = max(found, key=lambda one: sum(one[1].waits.values()))
    waited, watched = sum(worst.waits.values()) * step, len(worst.waits) * step
    got = wanted - waited / watched
    mask = max(process.cpu_affinity or process.cpu_count or 0 for process in worst.processes)
    if mask and got >= 0.85 * mask:
        cause = f"it has more busy threads than its {units.plural(mask, 'core')}. Give it more, or start fewer"
    else:
        cause = "other work had its cores. Its times are longer than they would be on cores of its own"
    yield Advice(
        "starved",
        f"The job waited for a CPU{on_host(worst, curves)}: {cause}.",
        f"It wanted {wanted:.1f} cores on average and got {got:.1f}. Its threads were ready to run and waited for "
        f"{units.duration(waited)} in all, over {units.duration(watched)}.",
        figures={"wanted_cores": wanted, "wait_time": waited},
    )


def _allotted(allocation: Allocation) -> float:
    """The cores that were set aside for it. Those of a whole machine are nobody's loss, unless Slurm gave it."""
    most = 0.0
    for process in allocation.processes:
        mask = process.cpu_affinity or process.cpu_count or 0
        if process.cpu_quota:
            most = max(most, min(process.cpu_quota, mask or process.cpu_quota))
        elif process.scheduler == "slurm" or mask < (process.cpu_count or 0):
            most = max(most, mask)
    return most


def idle_cores(curves: Curves, ending: Verdict) -> Iterator[Advice]:
    # A job that has not got to its end may have its wide phase still before it.
    so_far = "" if ending.status == "finished" else " That is only as far as the job got."
    for allocation in sorted(curves.allocations, key=_allotted, reverse=True):
        watched, allotted = len(allocation.cores) * curves.step, _allotted(allocation)
        needed = cores_to_request(allocation, curves.step)
        if needed is None or watched < LONG_ENOUGH_TO_IDLE or _wanted(allocation, curves.step):
            continue
        if needed <= allotted / 2:
            yield Advice(
                "idle_cores",
                f"Cores sat idle{on_host(allocation, curves)}: {needed} of the {allotted:g} would do. "
                "Request fewer, or do more in parallel.",
                f"Over {units.duration(watched)} it used {use_of_cores(allocation, curves.step)}.{so_far}",
            )
            return
