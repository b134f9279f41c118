"""The figures of a whole run. Every view takes them from here, so that each quantity has one value."""

from __future__ import annotations

from typing import NamedTuple

from instrument._analysis import catalog
from instrument._analysis.curves import Curves
from instrument._analysis.deaths import Death
from instrument._analysis.summary import Node, Summary
from instrument._journal.model import facts_of
from instrument._recording.status import Status
from instrument._recording.window import WHOLE_RUN

# In seconds, and as a share of the run. Every program takes a moment to get to its first span.
_LEAST_TIME_OUTSIDE_SPANS, _LEAST_SHARE_OUTSIDE_SPANS = 0.5, 0.1
# A sample of a peak differs from the kernel's own figure by a few pages.
_SAME_PEAK = 0.01


class Figures(NamedTuple):
    """Times are in seconds and sizes in bytes. None stands for not known, and part of a run has only `span_time`."""

    span_time: float
    """From the start of the first span to the end of the last. A report calls it "spans cover"."""
    start_time: float | None = None
    elapsed: float | None = None
    """From the start of the job's first process to the end of its last. A report calls it "took"."""
    cpu_time: float | None = None
    peak_memory: int | None = None
    """The most that was resident at once, on the fullest host."""
    peak_exact: bool = False
    charged_memory: int | None = None
    """The most that a limit or a scheduler would have counted. It leaves mapped files out, and takes tmpfs files in."""

    @property
    def spans_cover_less(self) -> bool:
        """Whether so much of the run lies outside its spans that a reader needs both lengths."""
        if self.elapsed is None:
            return True
        outside = self.elapsed - self.span_time
        return outside >= max(_LEAST_TIME_OUTSIDE_SPANS, _LEAST_SHARE_OUTSIDE_SPANS * self.elapsed)


def of(summary: Summary, curves: Curves, status: Status) -> Figures:
    if summary.window != WHOLE_RUN:
        return Figures(summary.duration)
    fullest = curves.allocations[0] if curves.allocations else None
    charges = [allocation.parts.total for allocation in curves.allocations if allocation.parts]
    start_time, elapsed = extent(summary, status)
    return Figures(
        span_time=summary.duration,
        start_time=start_time,
        elapsed=elapsed,
        cpu_time=_cpu_time(summary, curves),
        peak_memory=fullest.peak if fullest else None,
        peak_exact=bool(fullest and fullest.peak_exact),
        charged_memory=max(charges, default=None),
    )


def with_the_runs_peak(death: Death, figures: Figures) -> Death:
    """For a run's only process. Its peak was sampled, but whoever reaped it may have learned the same one exactly."""
    peak = figures.peak_memory
    if figures.peak_exact and peak and death.memory and abs(death.memory - peak) <= _SAME_PEAK * peak:
        return death._replace(memory=peak, exact=True)
    return death


def extent(summary: Summary, status: Status) -> tuple[float | None, float | None]:
    """When the job started, and how long it took.

    Under `instrument run` that is the command's own time: the wrapper starts before it and reports after it.
    """
    if summary.start_time and _commands(summary):
        return summary.start_time / 1e9, summary.duration
    return catalog.extent(summary.journals, status)


def _commands(summary: Summary) -> list[Node]:
    """The tasks that `instrument run` made of its commands, if every span of the run lies in one of them."""
    wrappers = {
        process.name for process in summary.processes if facts_of(process).command or facts_of(process).attached
    }
    outermost = list(summary.root.children.values())
    return outermost if all(node.name in wrappers and node.count for node in outermost) else []


def _cpu_time(summary: Summary, curves: Curves) -> float | None:
    if any(allocation.lacks_a_parent for allocation in curves.allocations):
        return None
    return summary.tree.cpu_time(curves.cpu_times)
