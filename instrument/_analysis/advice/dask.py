"""Dask's own memory limit, under which a worker spills results, then pauses, and is at last killed by its nanny."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis.advice.wording import MIB, Advice, amounts, round_up, short, spell_for_dask
from instrument._analysis.deaths import Death
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._journal.model import facts_of

_MUCH_SPILLED, _LONG_SPILL = 16 * MIB, 0.1


def out_of_memory(ending: Verdict) -> list[Death]:
    """The workers that died at Dask's limit. Under a tighter one of the cgroup, it is the job that needs more."""
    return [
        death
        for death in ending.deaths
        if death.cause == "oom_killed"
        and (limit := facts_of(death.process).worker_memory_limit)
        and limit == death.process.memory_limit
    ]


def worker_ran_out(summary: Summary, ending: Verdict) -> Iterator[Advice]:
    if not (deaths := out_of_memory(ending)):
        return
    limit, dead = max(death.process.memory_limit or 0 for death in deaths), {death.process for death in deaths}
    # A task can take much more than the limit before the nanny looks.
    memory = round_up(max(2 * limit, *(1.5 * (death.memory or 0) for death in deaths)))
    running = Counter(span.name for span, node in summary.unended.items() if node.engine_tasks and span.process in dead)
    which = " or ".join(short(name) for name, _ in running.most_common(2)) or "the job"
    probably = "" if all(death.certain for death in deaths) else "probably "
    yield Advice(
        "task_request",
        f"Give Dask's workers more memory for {which}: try {amounts(memory, None)} each. "
        "Or use smaller chunks, or fewer threads_per_worker.",
        f"{units.plural(len(deaths), 'worker')} {probably}died at the memory_limit of "
        f"{units.size(limit)}. Dask cannot spill what a running task holds. "
        "The limit is only a lower bound of what it needs, and twice as much is a guess.",
        spell_for_dask(memory),
        {"memory": memory, "cores": None, "guess": True},
    )


def spilling(summary: Summary) -> Iterator[Advice]:
    facts = [facts_of(process) for process in summary.processes]
    spilled, pauses = sum(each.spilled_bytes or 0 for each in facts), sum(each.pauses or 0 for each in facts)
    moves = [node for node in summary.root.walk() if node.name in ("dask.spill", "dask.unspill")]
    seconds = sum(node.total_time for node in moves)
    # Earlier releases recorded each spill, but no total.
    if spilled < _MUCH_SPILLED and not pauses and (spilled or seconds < _LONG_SPILL):
        return
    limit = min(filter(None, (each.worker_memory_limit for each in facts)), default=None)
    did = [f"spilled {units.size(spilled) if spilled else 'results'} to disk"] if moves or spilled else []
    did += [f"paused {units.plural(pauses, 'time')}"] if pauses else []
    evidence = [f"Each worker has a memory_limit of {units.size(limit)}."] if limit else []
    evidence += [f"Writing results out and reading them back took {units.duration(seconds)}."] if moves else []
    evidence += ["A paused worker starts no task until its memory falls."] if pauses else []
    yield Advice(
        "spilling",
        f"Dask's workers {' and '.join(did)}: raise memory_limit, add workers, or keep fewer results.",
        " ".join(evidence),
        figures={"spilled_bytes": spilled if spilled or not moves else None, "pauses": pauses, "memory_limit": limit},
    )
