"""What to do about a run, in a few lines. docs/advice.md lists the rules and their thresholds."""

from __future__ import annotations

from collections.abc import Callable

from instrument._analysis.advice import cores, dask, event_loop, forks, gpu, loading, memory, request, threads
from instrument._analysis.advice.request import Need
from instrument._analysis.advice.wording import Advice
from instrument._analysis.curves import Curves
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict

__all__ = ["Advice", "advise"]


def advise(summary: Summary, curves: Curves, ending: Verdict, cover: Callable[[Need], Need]) -> list[Advice]:
    """`cover` raises the request to what earlier runs of the job needed."""
    leaks = list(memory.memory_growth(summary))
    return [
        # Growth comes first, since no request is enough for a leak.
        *(memory.still_growing(curves, ending) if ending.status != "finished" or not leaks else ()),
        *forks.copied_pages(summary),
        *dask.worker_ran_out(summary, ending),
        *request.request(cover(request.need(summary, curves, ending))),
        *request.task_request(summary, curves, ending),
        *dask.spilling(summary),
        *memory.throttled(curves),
        *memory.near_limit(curves, ending),
        *leaks,
        *loading.input_bound(summary),
        *event_loop.loop_blocked(summary),
        *cores.throttled(curves),
        *cores.starved(curves),
        *cores.idle_cores(curves, ending),
        *gpu.idle_gpu(curves),
        *threads.unbound(summary),
    ]
