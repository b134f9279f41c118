"""All that a report says beyond the tree of spans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import cluster, groups
from instrument._analysis.advice import Advice, advise
from instrument._analysis.cluster import Cluster
from instrument._analysis.groups import Balance, By
from instrument._analysis.summary import Summary
from instrument._recording.run import Run


class Findings(NamedTuple):
    advice: Sequence[Advice] = ()
    cluster: Cluster | None = None
    balance: Balance | None = None


def find(summary: Summary, run: Run, by: By | None = None) -> Findings:
    return Findings(advise(summary, run), cluster.analyze(summary), by and groups.balance(summary, by))
