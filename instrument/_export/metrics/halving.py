"""Sends metrics in smaller requests to a backend that finds them too large."""

from __future__ import annotations

from collections.abc import Sequence

from instrument._export.metrics.data import Datum, MetricDestination, ResourceData
from instrument._export.metrics.points import Metric
from instrument._export.otlp.outcome import ACCEPTED, Outcome

_Point = tuple[ResourceData, Metric, Datum]
_GROW_AFTER = 32


class Halving:
    """Given the same batch again after a `retry`, it sends only the points that were not taken."""

    def __init__(self, destination: MetricDestination) -> None:
        self._destination = destination
        self._most: int | None = None
        self._streak = 0
        self._batch: Sequence[ResourceData] | None = None
        self._unsent: list[_Point] = []
        self._outcome = ACCEPTED

    def __call__(self, batch: Sequence[ResourceData]) -> Outcome:
        if batch is not self._batch:
            self._batch, self._outcome = batch, ACCEPTED
            self._unsent = [
                (group, metric, d) for group in batch for metric, data in group.metrics.items() for d in data
            ]
        while self._unsent:
            piece = self._unsent[: self._most]
            outcome = self._destination(_grouped(piece))
            if outcome.kind == "retry":
                return outcome
            if outcome.kind == "too_large" and len(piece) > 1:
                self._most, self._streak = len(piece) // 2, 0
                continue
            if outcome.kind != "accepted":
                # If even one point is too large, a request for each of the others would fare no better.
                self._most, self._outcome = None if outcome.kind == "too_large" else self._most, outcome
                break
            del self._unsent[: len(piece)]
            if outcome.refused:
                self._outcome = outcome._replace(refused=self._outcome.refused + outcome.refused)
            self._streak += 1
            if self._most and self._streak % _GROW_AFTER == 0 and len(piece) == self._most:
                self._most *= 2
        self._batch, self._unsent = None, []
        return self._outcome


def _grouped(points: list[_Point]) -> list[ResourceData]:
    groups: dict[int, ResourceData] = {}
    for group, metric, datum in points:
        if id(group) not in groups:
            groups[id(group)] = group._replace(metrics={})
        groups[id(group)].metrics.setdefault(metric, []).append(datum)
    return list(groups.values())
