"""What to do about a run, in a few lines. docs/advice.md lists the rules and their thresholds."""

from __future__ import annotations

from collections.abc import Sequence

from instrument._analysis.advice import (
    cores,
    dask,
    event_loop,
    forks,
    gpu,
    growth,
    interpreter,
    loading,
    memory,
    next_run,
    request,
    threads,
)
from instrument._analysis.advice.next_run import PastRun
from instrument._analysis.advice.wording import Advice
from instrument._analysis.curves import Curves
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict

__all__ = ["Advice", "PastRun", "advise"]


def advise(summary: Summary, curves: Curves, ending: Verdict, past: Sequence[PastRun]) -> list[Advice]:
    """`past` has the earlier runs of the job, the oldest first."""
    return [
        # What should be put right comes before the request, since that would change it. None is enough for a leak.
        *interpreter.gil_bound(summary),
        *interpreter.gc_heavy(summary),
        *cores.oversubscribed(summary, curves),
        *gpu.gpu_bound(summary, curves),
        # A known cause of growth goes before the bare fact.
        *forks.copied_pages(summary),
        *growth.advise(summary, curves, ending),
        *dask.worker_ran_out(summary, ending),
        *next_run.advise(request.need(summary, curves, ending), past),
        *request.task_request(summary, curves, ending),
        *dask.spilling(summary, ending),
        *memory.throttled(curves),
        *memory.near_limit(curves, ending),
        *loading.input_bound(summary),
        *event_loop.loop_blocked(summary),
        *cores.too_few(summary, curves),
        *cores.idle_cores(summary, curves, ending),
        *gpu.idle_gpu(curves),
        *threads.unbound(summary),
    ]
