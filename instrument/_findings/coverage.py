"""Says which part of a run the figures cover."""

from __future__ import annotations

import time

from instrument._analysis.summary import Summary
from instrument._recording.scan.totals import OTHER
from instrument._recording.window import WHOLE_RUN
from instrument._units import plural, printable


def _clock(moment: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment / 1e9))


def notes(summary: Summary) -> list[str]:
    return [*caveats(summary), *of_single_calls(summary)]


def caveats(summary: Summary) -> list[str]:
    """What the totals leave out, or do not tell apart."""
    return [note for note in (_window(summary), _partial(summary), _rare_names(summary)) if note]


def of_single_calls(summary: Summary) -> list[str]:
    """What only a view of single calls lacks."""
    return [note for note in (_removed(summary), _retired(summary)) if note]


def attached(summary: Summary) -> str:
    target = summary.tree.attached
    if target is None:
        return ""
    left = ", and left it running" if target.evidence.outlived_the_run else ""
    return (
        f"This covers only part of the job: instrument attached to pid {target.pid} as it ran{left}. "
        "So there is no request, and the run stays out of history."
    )


def _window(summary: Summary) -> str:
    window = summary.window
    if window == WHOLE_RUN:
        return ""
    parts = [f"under {printable(window.under)}"] if window.under is not None else []
    parts += [f"from {_clock(window.since)}"] * (window.since != WHOLE_RUN.since)
    parts += [f"until {_clock(window.until)}"] if window.until != WHOLE_RUN.until else []
    edges = " A call at an edge counts its time inside, and all its usage." * window.is_timed
    return f"Only the spans {' '.join(parts)}.{edges}"


def _rare_names(summary: Summary) -> str:
    if not summary.rare_calls:
        return ""
    return (
        f"The run has too many different names to keep apart, so {plural(summary.rare_calls, 'call')} of the "
        f"rarest are added up as {OTHER}. Put what varies in attributes."
    )


def _retired(summary: Summary) -> str:
    if not summary.retired_processes:
        return ""
    return f"Of {plural(summary.retired_processes, 'process')} that ended, only the totals of their spans are kept."


def _kept_since(summary: Summary) -> str:
    return f" Single calls are kept from {_clock(summary.detail_since)}." if summary.detail_since else ""


def _partial(summary: Summary) -> str:
    if summary.uncounted:
        folded = summary.dropped - summary.uncounted
        which = f", {summary.uncounted:,} of them uncounted" if folded and not summary.window.is_timed else ""
        return (
            f"These totals are partial: {plural(summary.dropped, 'span')} dropped{which}: {'; '.join(summary.lost)}. "
            f"Counts, totals and peaks are lower bounds, and whole paths may be missing.{_kept_since(summary)}"
        )
    if summary.lost:
        return f"The samples are partial: {'; '.join(summary.lost)}. Peaks are lower bounds.{_kept_since(summary)}"
    return ""


def _removed(summary: Summary) -> str:
    if not summary.dropped or summary.window.is_timed or _partial(summary):
        return ""
    views = "timelines, --by and the figures by function and worker" if summary.engine_tasks else "timelines and --by"
    return (
        f"The totals cover the whole run.{_kept_since(summary)} "
        f"INSTRUMENT_MAX_SIZE removed {plural(summary.dropped, 'earlier one')}, which {views} leave out."
    )
