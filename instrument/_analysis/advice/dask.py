"""Dask's own memory limit, under which a worker spills results, then pauses, and is at last killed by its nanny."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from instrument import _units as units
from instrument._analysis.advice.wording import (
    MIB,
    Advice,
    amounts,
    round_up,
    sentences,
    share_of_the_run,
    short,
    spell_for_dask,
)
from instrument._analysis.deaths import Death
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._journal.model import Process, facts_of

_MUCH_SPILLED, _LONG_SPILL = 16 * MIB, 0.1
# Dask's default for `distributed.worker.memory.target`.
_SPILLS_AT = 0.6
# Results fall to the workers unevenly, and otherwise in each run.
_HEADROOM = 1.15


class Limit(NamedTuple):
    memory: int
    evidence: str


def spilled_at_once(processes: Iterable[Process]) -> int:
    return sum(facts_of(process).most_spilled or 0 for process in processes)


def limit_without_spilling(summary: Summary) -> Limit | None:
    """The `memory_limit` under which the fullest worker would have kept all its results in memory."""
    workers = []
    for process in summary.processes:
        facts = facts_of(process)
        if not facts.worker_memory_limit:
            continue
        share = facts.spill_share or _SPILLS_AT
        held = max(summary.peaks.get(process.id) or 0, summary.tree.own_peak(process) or 0)
        if facts.spilled_bytes:
            # Dask goes by the sizes that results claim, and they may take less than that. These reached its threshold.
            held = max(held, round(share * facts.worker_memory_limit))
            # The first release recorded only the sum of all that was spilled, which is at least as much.
            held += facts.most_spilled or facts.spilled_bytes
        workers.append((held / share, held, share))
    needed, held, share = max(workers, default=(0, 0, 0))
    if not needed:
        return None
    evidence = (
        f"The fullest worker had up to {units.size(held)} to hold, and Dask spills from {share:.0%} of its limit."
    )
    return Limit(round_up(needed * _HEADROOM), evidence)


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
        f"Give Dask's workers more memory for {which}: try {amounts(memory, None)} each.",
        f"{units.plural(len(deaths), 'worker')} {probably}died at the memory_limit of "
        f"{units.size(limit)}. That is only a lower bound of what it needs, and twice as much is a guess.",
        spell_for_dask(memory),
        {"memory": memory, "cores": None, "guess": True},
        remedy="Or use smaller chunks, or fewer threads_per_worker.",
        background="Dask cannot spill what a running task holds.",
        scheduler="Dask",
    )


def spilling(summary: Summary, ending: Verdict) -> Iterator[Advice]:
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
    workers = max(1, sum(bool(each.worker_memory_limit) for each in facts))
    share = share_of_the_run(seconds / workers, summary)
    at_the_limit = f" at their memory_limit of {units.size(limit)}" if limit else ""
    evidence = sentences(
        f"Writing results out and reading them back took {units.duration(seconds)} in all." if moves else "",
        "A paused worker starts no task until its memory falls." if pauses else "",
    )
    figures = {"spilled_bytes": spilled if spilled or not moves else None, "pauses": pauses, "memory_limit": limit}
    # How much was spilled must be known. After a worker's death, `worker_ran_out` gives the limit.
    enough = None if figures["spilled_bytes"] is None or out_of_memory(ending) else limit_without_spilling(summary)
    how_far = f" to {amounts(enough.memory, None)}" if enough else ""
    yield Advice(
        "spilling",
        f"Dask's workers {' and '.join(did)}{at_the_limit}.",
        evidence,
        spell_for_dask(enough.memory) if enough else (),
        figures | {"memory": enough and enough.memory},
        remedy=f"Raise memory_limit{how_far}, add workers, or keep fewer results.",
        background=enough.evidence if enough else "",
        share=share,
        scheduler="Dask",
    )
