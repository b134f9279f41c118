"""How many cores a job needs, and whether it got too few or too many."""

from __future__ import annotations

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.advice.wording import LONG_ENOUGH_TO_IDLE, SHORT, Advice, on_host, share_of_the_run
from instrument._analysis.curves import Allocation, Curve, Curves
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._recording.stacks.profile import Weighted
from instrument._remote.states import State
from instrument._stacks.origin import Frame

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
_READY = {State.CPU, State.GC, State.RUNNABLE}
# Python's own threads must account for this much of what threads add to the demand of their processes.
_PYTHONS_PART = 0.7
# Threads take turns at the GIL if they wait for it this long for each second in which they are ready to run.
_MUCH_AT_THE_GIL = 0.5
# As shares of the CPU that a job used.
_MUCH_SPINNING, _CHARGED_TO_LINES = 0.2, 0.8
# A job is oversubscribed while it has this many times as many busy threads as cores, and at least this many more.
_TIMES_THE_CORES, _THREADS_TOO_MANY = 1.75, 1.5
_OVERSUBSCRIBED_SHARE, _NATIVE_PART = 0.2, 0.25


def whole_cores(cores: float) -> int:
    return max(1, math.ceil(min(cores, _MOST_CORES) - 0.15))


def _windows(cores: Curve, step: float, seconds: float = _CPU_WINDOW) -> list[tuple[float, int]]:
    """The mean cores of each window, and how long it is in steps."""
    windows: dict[int, list[float]] = defaultdict(list)
    for index, value in cores.items():
        windows[int(index * step / seconds)].append(value)
    return [(sum(values) / len(values), len(values)) for values in windows.values()]


def _use_of_cores(allocation: Allocation, step: float) -> str:
    most = max(mean for mean, _ in _windows(allocation.cores, step))
    return f"{allocation.mean_cores:.1f} cores on average and {most:.1f} at most"


def _is_throttled(allocation: Allocation, step: float) -> bool:
    watched = len(allocation.cores) * step
    return allocation.cpu_quota is not None and watched >= SHORT and allocation.throttled >= _THROTTLED * watched


def _is_starved(allocation: Allocation, step: float) -> bool:
    """Whether it waited for a CPU for much of the time."""
    waited = sum(allocation.waits.values()) * step
    used = sum(allocation.cores.get(index, 0) for index in allocation.waits) * step
    watched = len(allocation.waits) * step
    least = _LEAST_WAIT if used + waited >= _BUSY * watched else _LEAST_WAIT_ASLEEP
    # Many threads each wait a little, even with a core to spare.
    return waited >= max(least, _STARVED * watched, _STARVED * used)


def _mean(curve: Curve) -> float:
    return sum(curve.values()) / len(curve) if curve else 0.0


def _mask(allocation: Allocation) -> int:
    """How many cores it may run on, or 0 if that is not known."""
    return max(process.cpu_affinity or process.cpu_count or 0 for process in allocation.processes)


def _cores_of(allocation: Allocation, step: float) -> int:
    """How many it has, or 0 if that is not known."""
    # Ranks may each have a mask of their own, and then together they get more than any one mask.
    got = max((mean for mean, _ in _windows(allocation.cores, step, _WAIT_WINDOW)), default=0)
    mask = max(_mask(allocation), round(got))
    return min(mask, math.ceil(allocation.cpu_quota or mask))


def _total(curves: Curves, curve_of: Callable[[Allocation], Curve]) -> float:
    """In seconds, over all hosts."""
    return curves.step * sum(sum(curve_of(allocation).values()) for allocation in curves.allocations)


def _native_wait(summary: Summary, curves: Curves) -> float:
    """How long native threads waited for a CPU, or 0 if that is only a small part of how long all threads did."""
    waited = sum(sample.native_wait for sample in functions.of(summary).samples)
    return waited if waited >= _NATIVE_PART * _total(curves, lambda each: each.waits) else 0.0


def demand(allocation: Allocation, summary: Summary, curves: Curves) -> Curve:
    """The cores that it would keep busy if it had all that it could use. Empty where that was not recorded.

    Each busy process can use a core. Whether its further threads can depends on what they are. Python's can, unless
    they take turns at the GIL. A library's native threads spin while they wait for each other, so they count only up
    to the cores that the job has.
    """
    samples = functions.of(summary).samples
    of_python = sum(sample.wall for sample in samples if sample.state in _READY)
    of_threads, of_processes = _total(curves, lambda it: it.thread_demand), _total(curves, lambda it: it.process_demand)
    at_the_gil = sum(sample.wall for sample in samples if sample.state is State.GIL)
    # A thread that waits for the GIL wakes every few milliseconds to ask for it. On a crowded host it then queues for a
    # CPU, and so looks as if it could use one.
    take_turns = at_the_gil > _MUCH_AT_THE_GIL * of_python
    if not take_turns and of_python - of_processes >= _PYTHONS_PART * (of_threads - of_processes):
        return allocation.thread_demand
    if at_the_gil > _native_wait(summary, curves):
        return allocation.process_demand
    cores, least = _cores_of(allocation, curves.step), allocation.process_demand
    return {at: max(least.get(at, 0), min(threads, cores)) for at, threads in allocation.thread_demand.items()}


def _mean_wanted(allocation: Allocation, summary: Summary, curves: Curves) -> float | None:
    """None unless it was starved."""
    if not _is_starved(allocation, curves.step):
        return None
    return _mean(demand(allocation, summary, curves)) or None


def fewest_cores(cores: Curve, step: float, window: float = _CPU_WINDOW) -> int:
    """With which the job would be about as quick. A short, wide phase can hold most of the work."""
    return _fewest(_windows(cores, step, window))


def _fewest(stretches: Sequence[tuple[float, float]]) -> int:
    """Each stretch has the cores that it keeps busy, and its length."""
    allowed = _SLOWER * sum(length for _, length in stretches)

    def enough(count: int) -> bool:
        return sum(length * max(1, busy / count) for busy, length in stretches) <= allowed

    return 1 + bisect.bisect_left(range(1, _MOST_CORES), True, key=enough)


def without_spinning(samples: Sequence[Weighted], cores: int, used: float) -> int | None:
    """The cores that its lines need, if much of the `used` seconds of CPU went to native threads that had no work.

    After a call, the threads of BLAS and OpenMP spin in case another comes. Their CPU is charged to the line that made
    the call, which then has more of it than all the cores could have given it while it ran. The excess is spinning.
    """
    walls: dict[Frame, float] = defaultdict(float)
    cpus: dict[Frame, float] = defaultdict(float)
    working = [sample for sample in samples if sample.state in _READY or sample.state is State.NATIVE]
    for sample in working:
        walls[sample.place.frame] += sample.wall
        cpus[sample.place.frame] += sample.cpu
    spinning = sum(max(0.0, cpus[frame] - cores * walls[frame]) for frame in walls)
    # The lines say nothing of CPU that is not charged to any, such as that of other programs.
    if spinning <= _MUCH_SPINNING * used or sum(cpus.values()) < _CHARGED_TO_LINES * used:
        return None
    for_one_thread = _fewest([(min(cores, cpus[frame] / wall), wall) for frame, wall in walls.items() if wall])
    clock = sum(sample.clock for sample in working)
    threads_at_once = sum(walls.values()) / clock if clock else 1
    return whole_cores(for_one_thread * threads_at_once)


def cores_to_request(allocation: Allocation, summary: Summary, curves: Curves) -> int | None:
    step = curves.step
    if len(allocation.cores) * step < SHORT / 2:
        return None
    used = fewest_cores(allocation.cores, step)
    # A job that was held back, by a quota or by other work, used less than it wanted.
    wanted = max(used, fewest_cores(demand(allocation, summary, curves), step, _WAIT_WINDOW))
    return min(wanted, _cores_without_spinning(allocation, summary, curves) or wanted)


def _cores_without_spinning(allocation: Allocation, summary: Summary, curves: Curves) -> int | None:
    cores, used = _cores_of(allocation, curves.step), _total(curves, lambda each: each.cores)
    return without_spinning(functions.of(summary).samples, cores, used) if cores else None


def explain_cores(allocation: Allocation, summary: Summary, curves: Curves) -> str:
    """The end of a sentence that begins with the peak of the job's memory."""
    most = max(mean for mean, _ in _windows(allocation.cores, curves.step))
    if _cores_without_spinning(allocation, summary, curves):
        return f", and CPU at {most:.1f} cores, but much of that was a library's native threads spinning between calls"
    if _mean_wanted(allocation, summary, curves):
        wanted = max(mean for mean, _ in _windows(demand(allocation, summary, curves), curves.step, _WAIT_WINDOW))
        return f", and its demand for CPU at {max(wanted, most):.1f} cores"
    return f", and CPU at {most:.1f} cores"


def _share_without_a_cpu(allocation: Allocation, waited: float, step: float) -> float:
    """`waited` is summed over threads, and so is compared with the time for which they ran."""
    used, watched = sum(allocation.cores.values()) * step, len(allocation.cores) * step
    return waited / max(waited + used, watched)


def _throttled(curves: Curves) -> Iterator[Advice]:
    held = [allocation for allocation in curves.allocations if _is_throttled(allocation, curves.step)]
    if held:
        worst = max(held, key=lambda allocation: allocation.throttled)
        yield Advice(
            "throttled",
            "The CPU quota slowed the job.",
            f"A quota of {worst.cpu_quota:g} CPU{on_host(worst, curves)} throttled its control group for "
            f"{units.duration(worst.throttled)}, summed over CPUs, "
            f"in {units.duration(len(worst.cores) * curves.step)}.",
            remedy="Raise the quota, or use fewer threads and processes.",
            share=_share_without_a_cpu(worst, worst.throttled, curves.step),
        )


def too_few(summary: Summary, curves: Curves) -> Iterator[Advice]:
    """A job whose libraries start too many threads waits for a CPU too, but more cores are not its remedy."""
    yield from _throttled(curves)
    if not any(oversubscribed(summary, curves)):
        yield from _starved(summary, curves)


def oversubscribed(summary: Summary, curves: Curves) -> Iterator[Advice]:
    step = curves.step
    native_wait = _native_wait(summary, curves)
    if not native_wait:
        return
    for allocation in curves.allocations:
        cores = _cores_of(allocation, step)
        too_many = max(_TIMES_THE_CORES * cores, cores + _THREADS_TOO_MANY)
        crowded = {at: threads for at, threads in allocation.thread_demand.items() if threads >= too_many}
        seconds = len(crowded) * step
        if not cores or seconds < max(_LEAST_WAIT, _OVERSUBSCRIBED_SHARE * len(allocation.cores) * step):
            continue
        threads = round(statistics.median(crowded.values()))
        processes = statistics.median(allocation.process_demand.get(at, 1) for at in crowded)
        # One process that got two cores counts as two here, so the limit errs on the low side.
        each = max(1, cores // max(1, round(processes)))
        yield Advice(
            "oversubscribed",
            f"{threads} busy threads share {units.plural(cores, 'core')}{on_host(allocation, curves)}.",
            f"For {units.duration(seconds)}, libraries such as BLAS and OpenMP had more threads than cores.",
            remedy=f"Limit them: OMP_NUM_THREADS={each}, or threadpoolctl.threadpool_limits({each}).",
            background=f"They waited {units.duration(native_wait)} in all for a CPU. Such threads spin while they wait "
            "for each other, so they are no reason to request more cores.",
            share=share_of_the_run(seconds, summary),
            figures={"threads": threads, "cores": cores, "threads_per_process": each, "wait_time": native_wait},
        )
        return


def _starved(summary: Summary, curves: Curves) -> Iterator[Advice]:
    step = curves.step
    # Time under a quota counts as waiting too, and `_throttled` names that cause.
    found = [each for each in curves.allocations if _is_starved(each, step) and not _is_throttled(each, step)]
    if not found:
        return
    worst = max(found, key=lambda allocation: sum(allocation.waits.values()))
    waited = sum(worst.waits.values()) * step
    got = _mean({index: worst.cores.get(index, 0) for index in worst.waits})
    wanted, mask = _mean_wanted(worst, summary, curves), _mask(worst)
    if mask and got >= 0.85 * mask:
        # Threads that take turns at the GIL queue for their one core too, and would gain nothing from another.
        if wanted is not None and wanted <= _SLOWER * mask:
            return
        cause = f"it has more busy threads than its {units.plural(mask, 'core')}"
        remedy = "Give it more cores, or start fewer threads and processes."
        share: float | None = _share_without_a_cpu(worst, waited, step)
    else:
        cause = "other work had its cores"
        remedy = "Give it cores of its own before you trust these times."
        # This slows every line alike and says nothing of the job, so it does not compete with the job's own causes.
        share = None
    against_demand = "" if wanted is None else f", against an average demand of {max(wanted, got):.1f}"
    yield Advice(
        "starved",
        f"The job waited for a CPU{on_host(worst, curves)}: {cause}.",
        f"It got {got:.1f} cores on average{against_demand}.",
        remedy=remedy,
        background=f"Its threads were ready to run and waited for {units.duration(waited)} in all.",
        share=share,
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


def idle_cores(summary: Summary, curves: Curves, ending: Verdict) -> Iterator[Advice]:
    # A job that has not got to its end may have its wide phase still before it.
    so_far = "" if ending.status == "finished" else " That is only as far as the job got."
    for allocation in sorted(curves.allocations, key=_allotted, reverse=True):
        watched, allotted = len(allocation.cores) * curves.step, _allotted(allocation)
        needed = cores_to_request(allocation, summary, curves)
        if needed is None or watched < LONG_ENOUGH_TO_IDLE or _is_starved(allocation, curves.step):
            continue
        # Cores on which threads only spin are not needed either, but they did not sit idle.
        if needed <= allotted / 2 and not _cores_without_spinning(allocation, summary, curves):
            yield Advice(
                "idle_cores",
                f"Cores sat idle{on_host(allocation, curves)}: {needed} of the {allotted:g} would do.",
                f"It used {_use_of_cores(allocation, curves.step)}.{so_far}",
                remedy="Request fewer, or do more in parallel.",
            )
            return
