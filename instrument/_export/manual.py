"""Sends what is left of a run, once, for `instrument export`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from instrument._control.progress import metrics_are_optional
from instrument._errors import InstrumentError
from instrument._export import destinations
from instrument._export.destinations import Console
from instrument._export.metrics.data import MetricDestination
from instrument._export.metrics.shipper import Meter, sole_sender
from instrument._export.otlp import cursor
from instrument._export.otlp.cursor import Scope
from instrument._export.otlp.outcome import Outcome
from instrument._export.otlp.retry import Backoff
from instrument._export.spans.shipper import Destination, Shipper
from instrument._journal import layout
from instrument._recording import status
from instrument._recording.journal import journals
from instrument._recording.run import Run

# How long to go on trying without getting anywhere: a backend that is busy, and one that is not there.
_PATIENCE, _PATIENCE_IF_DOWN = 30.0, 2.0

OnProgress = Callable[[int, int, int], None]
"""Gets the segments done, all of them, and the spans accepted so far."""


@dataclass
class Result:
    accepted: int = 0
    unsent: int = 0
    dropped: int = 0
    reason: str = ""
    points: int = 0
    metrics_problem: str = ""
    unnoted: bool = False
    """What was sent could not be noted in the recording."""
    problems: list[str] = field(default_factory=list)


def export(folder: str, *, everything: bool, console: Console, progress: OnProgress) -> Result:
    Run(folder)  # It refuses a newer format.
    status.wait_for_heartbeats(folder)
    result, optional = Result(), metrics_are_optional()
    scope: Scope = "all" if everything else "unsent"
    given_up = False
    if targets := destinations.for_spans(console):
        given_up = _export_spans(folder, targets, scope, progress, result)
    # Optional metrics go to the same backend, so there is no point in trying it again.
    if not (given_up and optional):
        try:
            _export_metrics(folder, destinations.for_metrics(console), scope, result, patient=not optional)
        except InstrumentError as error:
            result.metrics_problem = str(error)
    if optional:
        result.metrics_problem = ""
    return result


def _attempts(ship: Callable[[], Outcome | None], *, patient: bool = True) -> Iterator[Outcome]:
    """What becomes of each batch. A `retry` is the last: it means that we have given up."""
    backoff, advanced = Backoff(), time.monotonic()
    while (outcome := ship()) is not None:
        if outcome.kind != "retry":
            yield outcome
            backoff, advanced = Backoff(), time.monotonic()
            continue
        backoff.failed(outcome)
        if backoff.until > advanced + (_PATIENCE if patient and not outcome.down else _PATIENCE_IF_DOWN):
            yield outcome
            return
        time.sleep(backoff.remaining)


def _export_spans(
    folder: str, targets: Sequence[Destination], scope: Scope, progress: OnProgress, result: Result
) -> bool:
    """True if it gave up on the backend."""
    programs = journals(folder, layout.PROGRAM)
    done, total, given_up = 0, sum(len(journal.segments) for journal in programs), False
    progress(done, total, 0)
    for journal in programs:
        numbers = journal.segments.copy()
        if scope == "all" or not cursor.load(folder, journal.name).complete:
            shipper = Shipper(journal, targets, scope)
            shipper.look()
            for outcome in () if given_up else _attempts(shipper.ship):
                given_up = outcome.kind == "retry"
                result.reason = result.reason if outcome.kind == "too_large" else outcome.reason or result.reason
                read = sum(number < journal.position[0] for number in numbers)
                progress(done + read, total, result.accepted + shipper.accepted)
            result.accepted += shipper.accepted
            result.unsent += shipper.rejected + shipper.count_unsent()
            result.dropped += shipper.dropped
            result.problems += journal.problems
            result.unnoted |= shipper.unnoted and shipper.accepted > 0
        done += len(numbers)
        progress(done, total, result.accepted)
    return given_up


def _export_metrics(
    folder: str, targets: Sequence[MetricDestination], scope: Scope, result: Result, *, patient: bool
) -> None:
    hosts = {journal.facts.pid_space for journal in journals(folder, layout.PROGRAM)} if targets else ()
    for pid_space in sorted(filter(None, hosts)):
        with sole_sender(folder, pid_space) as held:
            if not held:
                continue  # A live exporter has them.
            meter = Meter(folder, pid_space, targets, scope)
            meter.look()
            for outcome in _attempts(meter.ship, patient=patient):
                result.metrics_problem = outcome.reason or result.metrics_problem
                if outcome.kind != "accepted":
                    result.points += meter.accepted
                    return
            result.points += meter.accepted
