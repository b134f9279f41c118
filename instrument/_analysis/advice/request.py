"""What one run needed from a scheduler, for the job and for one call of an engine's function."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis import figures
from instrument._analysis.advice import dask, wording
from instrument._analysis.advice.cores import cores_to_request, explain_cores, whole_cores
from instrument._analysis.advice.wording import MIB, SHORT, Advice, amounts, on_host, round_up
from instrument._analysis.curves import Allocation, Curves
from instrument._analysis.summary import Node, Summary
from instrument._analysis.verdict import Verdict
from instrument._journal import engine
from instrument._journal.model import facts_of
from instrument._recording.window import WHOLE_RUN

_TINY = 100 * MIB
HEADROOM = 1.25
# The code of the interpreter and its libraries is not charged for good, but with no room for it a job crawls.
_ROOM_FOR_CODE = 48 * MIB
# Time varies more than memory, from host to host. Until a history shows by how much, it gets more headroom.
FIRST_TIME_HEADROOM = 1.4
# Seconds. A scheduler's clock runs while the job is being started, too.
_ROOM_TO_START = 30
# Slurm's `--signal` warns a job this many seconds before its limit, unless it is told otherwise.
_WARNED_BEFORE = 60
_WORTH_A_WORD = 16 * MIB
# Libraries alone come to this much.
_MANY_MAPPED = 64 * MIB
# For a recording that did not measure them: the sampler or the wrapper, and the exporter.
_ONE_OF_OURS, _EXPORTER = 15 * MIB, 26 * MIB


class Need(NamedTuple):
    """What one run says that the job needs on its fullest host."""

    memory: int | None
    """The bytes to request, with headroom and rounded up. None where the run cannot tell."""
    cores: int | None = None
    evidence: str = ""
    """How the figures came about, or why there are none."""
    guess: bool = False
    """The job ran out of memory, so its true need is not known."""
    trivial: bool = False
    """The run is too short or small for a request to be worth the words."""
    slurm_tasks: int = 1
    each_host: bool = False
    figures: Mapping[str, Any] = {}
    peak: int | None = None
    """The bytes that it needed, with no headroom."""
    duration: float | None = None
    """The seconds that it took. None unless that is how long the whole job takes."""
    background: str = ""
    """The part of the evidence that would not change what anyone requests."""
    scheduler: str = ""

    @property
    def time(self) -> int | None:
        """The seconds to request."""
        return None if self.duration is None else time_with_headroom(self.duration)


def need(summary: Summary, curves: Curves, ending: Verdict) -> Need:
    if not curves.allocations:
        return Need(None, evidence="It has no spans.")
    if summary.tree.attached is not None:
        return Need(None, evidence="It covers only part of the job.")
    busiest = max(curves.allocations, key=lambda allocation: cores_to_request(allocation, summary, curves) or 0)
    cores = cores_to_request(busiest, summary, curves)
    if dask.out_of_memory(ending):
        return Need(None, evidence="A Dask worker ran out of memory.")
    of_cores = "" if cores is None else explain_cores(busiest, summary, curves)
    found = _after_running_out(curves, ending) or _withheld(summary, ending) or _measured(curves, of_cores)
    if found.memory is None:
        return found
    evidence = found.evidence
    duration = None if found.guess else _duration(summary, curves, ending)
    background = found.background
    if duration is not None:
        background += f" The run took {units.duration(duration)}."
    elif not found.guess:
        stalled = ", since this run ended in a stall" if summary.movement.stall else ""
        evidence += f" How long the whole job takes is not known{stalled}."
    if ending.deaths and not found.guess:
        evidence += " A process was killed, so the whole job may need more."
    return found._replace(
        cores=cores,
        duration=duration,
        evidence=evidence,
        background=background,
        scheduler=wording.scheduler_of(curves.allocations[0]),
        trivial=not found.guess and (summary.duration < SHORT or (found.trivial and (cores or 1) == 1)),
        slurm_tasks=_slurm_tasks(busiest, summary),
        each_host=wording.several_hosts(curves),
    )


def _withheld(summary: Summary, ending: Verdict) -> Need | None:
    """What a job had used when it stopped says little about what it needs."""
    if ending.status != "finished":
        return Need(None, evidence=f"Its status is {ending.status}.")
    if summary.window != WHOLE_RUN:
        return Need(None, evidence="Only part of it was read.")
    return Need(None, evidence=f"Its recording is partial: {'; '.join(ending.partial)}.") if ending.partial else None


def _after_running_out(curves: Curves, ending: Verdict) -> Need | None:
    death = next((death for death in ending.deaths if death.cause == "oom_killed"), None)
    victim = death and next((one for one in curves.allocations if death.process in one.processes), None)
    if death is None or victim is None or ending.status == "running":
        return None
    if not (reached := victim.memory_limit or victim.charge):
        return None
    return Need(
        round_up(2 * reached),
        evidence=f"It {'' if death.certain else 'probably '}ran out of memory at "
        f"{'its limit of ' if victim.memory_limit else ''}{units.size(reached)}{on_host(victim, curves)}. "
        "That is only a lower bound of what it needs, and twice as much is a guess.",
        guess=True,
    )


def memory_with_headroom(peak: float, headroom: float = HEADROOM) -> int:
    return round_up(max(peak * headroom, min(peak + _ROOM_FOR_CODE, peak * 1.5)))


def time_with_headroom(seconds: float, headroom: float = FIRST_TIME_HEADROOM) -> int:
    """In seconds, rounded up to minutes, which Slurm counts in, and for a long job to five or fifteen of them."""
    wanted = max(seconds * headroom, seconds + _ROOM_TO_START)
    unit = 60 if wanted <= 3600 else 300 if wanted <= 6 * 3600 else 900
    return math.ceil(wanted / unit) * unit


def _duration(summary: Summary, curves: Curves, ending: Verdict) -> float | None:
    """From the start of the first process to the end of the last, if that is how long the whole job takes."""
    start, duration = figures.extent(summary, ending.status)
    if not start or not duration or any(death.path for death in ending.deaths):
        return None
    # A job that is stopped in a stall may still exit with 0. Its time says only how long it was left to stand.
    if summary.movement.stall is not None:
        return None
    # Only its workers recorded, so the program may have run for long before them and after.
    if any(allocation.lacks_a_parent for allocation in curves.allocations):
        return None
    # A job that catches the scheduler's signal at its time limit, saves its work and exits has not got to its end.
    limits = (facts_of(process).time_limit_at for process in summary.processes)
    if any(limit and start + duration >= limit - min(_WARNED_BEFORE, duration / 10) for limit in limits):
        return None
    return duration


def _measured(curves: Curves, of_cores: str) -> Need:
    largest = max(curves.allocations, key=lambda allocation: allocation.charge or 0)
    parts, charged = largest.parts, largest.charged
    if parts is None:
        return _from_resident_memory(largest, curves, of_cores)
    named = {
        "anonymous": parts.anonymous,
        "shared memory and tmpfs files": parts.shared,
        "in a spike between samples": parts.spike,
        "page tables": parts.page_tables,
        "instrument's own": parts.own,
    }
    listed = ", ".join(f"{units.size(size)} {name}" for name, size in named.items() if size >= 2 * MIB)
    evidence = f"Charged memory peaked at {units.size(parts.total)}{on_host(largest, curves)}{of_cores}."
    background = (
        f"Charged memory is what a limit counts, for all processes together: {listed}. "
        f"The request adds at least {HEADROOM - 1:.0%}."
    )
    if charged.mapped_files >= _MANY_MAPPED:
        background += f" {units.size(charged.mapped_files)} of mapped files are left out: the kernel can drop those."
    if parts.spike >= max(_MANY_MAPPED, parts.total / 4):
        evidence += " If the spike was a mapped file, less will do."
    if charged.unattributed >= _WORTH_A_WORD:
        evidence += (
            f" Another {units.size(charged.unattributed)} of tmpfs files could not be attributed: "
            "add that if the job made them."
        )
    if charged.rough:
        evidence += " This system does not tell which pages are shared, so they count in every process: less may do."
    if spilled := dask.spilled_at_once(largest.processes):
        background += f" It also has room for the {units.size(spilled)} that Dask's workers spilled."
    apart = {"mapped_files": charged.mapped_files, "unattributed": charged.unattributed}
    return Need(
        memory_with_headroom(parts.total + spilled),
        peak=parts.total + spilled,
        evidence=evidence,
        background=background,
        trivial=max(largest.peak or 0, parts.total - parts.own, charged.mapped_files) < _TINY,
        figures={"peak": parts.total, "parts": parts._asdict(), **apart, "rough": charged.rough},
    )


def _from_resident_memory(allocation: Allocation, curves: Curves, of_cores: str) -> Need:
    """For a run with no sampler, or from a release that did not record the charge."""
    if not allocation.peak:
        return Need(None, evidence="Its memory was not measured.")
    if allocation.charged.largest_alone:
        return Need(None, evidence="Only the largest of its processes was measured.")
    facts = [facts_of(process) for process in allocation.processes]
    own = _ONE_OF_OURS * (allocation.charged.sampled + any(each.wrapper for each in facts))
    own += _EXPORTER * any(each.exports for each in facts)
    ours = f"{units.size(own)} for instrument's own and " if own else ""
    return Need(
        memory_with_headroom(allocation.peak + own),
        peak=allocation.peak + own,
        evidence=f"Memory peaked at {units.peak(allocation.peak, allocation.peak_exact)}{on_host(allocation, curves)}"
        f"{of_cores}. This recording has only resident memory, which counts mapped files and lacks tmpfs files.",
        background=f"The request adds {ours}at least {HEADROOM - 1:.0%}.",
        trivial=allocation.peak < _TINY,
        figures={"peak": allocation.peak + own, "parts": None, "rough": True},
    )


def _slurm_tasks(allocation: Allocation, summary: Summary) -> int:
    """`srun torchrun` has one task on a host, whatever the number of ranks."""
    tasks = {facts_of(process).slurm_task for process in allocation.processes} - {None}
    # Earlier releases recorded only the rank.
    if not tasks and allocation.parts is None and "torchrun" not in summary.id:
        tasks = {process.rank for process in allocation.processes if process.scheduler == "slurm"} - {None}
    return len(tasks) or 1


def task_request(summary: Summary, curves: Curves, ending: Verdict) -> Iterator[Advice]:
    """An engine schedules call by call, so size its hungriest function."""
    if summary.duration < SHORT or ending.status == "running" or dask.out_of_memory(ending):
        return
    functions: dict[str, list[Node]] = defaultdict(list)
    for node in summary.root.walk():
        if node.engine_tasks:
            functions[node.name].append(node)
    sized = [(peak, name) for name, nodes in functions.items() if (peak := _peak_of_a_call(nodes))]
    peak, name = max(sized, default=(0, ""))
    if peak < 2 * _TINY:
        return
    nodes, memory = functions[name], round_up(peak * HEADROOM)
    cores = max((whole_cores(node.most_cores) for node in nodes if node.most_cores is not None), default=None)
    exact = all(node.usage and node.usage.peak_exact for node in nodes)
    evidence = (
        f"Over {units.plural(sum(node.count for node in nodes), 'call')}, each alone in its worker, "
        f"the worker peaked at {units.peak(peak, exact)}."
    )
    if (mapped := max((one.charged.mapped_files for one in curves.allocations), default=0)) >= peak / 2:
        evidence += f" Up to {units.size(min(mapped, peak))} of that may be mapped files, which the kernel can drop."
    if ending.status != "finished" or ending.partial:
        evidence += " The run is not whole, so other calls may need more."
    headline = f"Give each call of {wording.short(name)} {amounts(memory, cores)}."
    spellings, background = wording.spell(memory, cores), ""
    if limit := dask.limit_without_spilling(summary):
        memory, spellings = limit.memory, wording.spell_for_dask(limit.memory)
        headline = f"Give each of Dask's workers {amounts(memory, cores)} for {wording.short(name)}."
        background = limit.evidence
    yield Advice(
        "task_request",
        headline,
        evidence,
        spellings,
        {"memory": memory, "cores": cores},
        background=background,
        scheduler=_engine_of(nodes),
    )


def _engine_of(nodes: list[Node]) -> str:
    """Such as "Ray"."""
    names = (call.attributes.get(engine.NAME) for node in nodes for call in node.slowest)
    return str(next(filter(None, names), "")).capitalize()


def _peak_of_a_call(nodes: list[Node]) -> int | None:
    usages = [node.usage for node in nodes if node.usage and not (node.killed or node.open)]
    # An overlapped peak is the whole process's, and a killed call's is a lower bound.
    if len(usages) < len(nodes) or any(usage.overlapped for usage in usages):
        return None
    # The peak of a function that takes next to nothing is whatever its worker held already.
    if max(usage.memory_growth or 0 for usage in usages) < _WORTH_A_WORD:
        return None
    return max(usage.peak_memory or 0 for usage in usages)
