"""All that a report says beyond the tree of spans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import cluster, groups
from instrument._analysis.advice import Advice, advise
from instrument._analysis.cluster import Cluster
from instrument._analysis.curves import Curves, trace
from instrument._analysis.groups import Balance, By
from instrument._analysis.history import digest
from instrument._analysis.history.compare import History, history_of
from instrument._analysis.summary import Summary
from instrument._recording.run import Run
from instrument._recording.window import WHOLE_RUN

_MOST_ROWS = 150_000


class Findings(NamedTuple):
    advice: Sequence[Advice] = ()
    cluster: Cluster | None = None
    balance: Balance | None = None
    cluster_left_out: bool = False
    history: History | None = None


def find(summary: Summary, run: Run, by: By | None = None, *, brief: bool = False) -> Findings:
    """With `brief`, a large run's engine tasks are left out, since comparing them takes a row for each span."""
    too_large = brief and by is None and summary.engine_tasks > 0 and summary.count - summary.dropped > _MOST_ROWS
    advice, history = advice_and_history(summary, run)
    return Findings(
        advice,
        None if too_large else cluster.analyze(summary),
        by and groups.balance(summary, by),
        too_large,
        history,
    )


def advice_and_history(summary: Summary, run: Run, curves: Curves | None = None) -> tuple[list[Advice], History | None]:
    if summary.window != WHOLE_RUN:
        return [], None  # What part of a run used says nothing of what to request for it.
    curves = curves or trace(summary, run)
    history = history_of(summary.folder, digest.of(summary, curves))
    return advise(summary, run, curves, history.cover), history
