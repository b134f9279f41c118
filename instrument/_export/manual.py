"""Sends what is left of a run, once, for `instrument export`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from instrument._control.progress import metrics_are_optional
from instrument._errors import InstrumentError
from instrument._export import destinations, sources
from instrument._export.destinations import Console
from instrument._export.metrics.data import MetricDestination
from instrument._export.metrics.shipper import Meter, sole_sender
from instrument._export.otlp.outcome import Backoff, Outcome
from instrument._export.sources import Choice
from instrument._export.spans.shipper import Destination, Shipper
from instrument._journal import delivery, layout
from instrument._journal.delivery import Scope, Signal
from instrument._recording import inference, status
from instrument._recording.journal import Journal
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
    withheld: int = 0
    """Processes that have unsent spans for another destination."""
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


def _choose(folder: str, signal: Signal, scope: Scope) -> Choice:
    choice = sources.choose(folder, signal)
    return choice._replace(withheld=()) if scope == "all" else choice


def _programs(folder: str) -> dict[str, list[int]]:
    return {name: numbers for name, numbers in layout.journals(folder).items() if name.startswith(layout.PROGRAM)}


def _export_spans(
    folder: str, targets: Sequence[Destination], scope: Scope, progress: OnProgress, result: Result
) -> bool:
    """True if it gave up on the backend."""
    programs, choice, heartbeats = _programs(folder), _choose(folder, "TRACES", scope), inference.Heartbeats(folder)
    done, total, given_up = 0, sum(map(len, programs.values())), False
    progress(done, total, 0)
    for name, numbers in programs.items():
        cursor = delivery.load_cursor(folder, name, elsewhere=choice.elsewhere)
        is_unsent = scope == "all" or not delivery.is_all_sent(folder, name, cursor)
        if is_unsent and name in choice.withheld:
            result.withheld += 1
        elif is_unsent:
            journal = Journal(folder, name, numbers.copy())
            journal.heartbeats = heartbeats
            shipper = Shipper(journal, targets, scope, elsewhere=choice.elsewhere)
            shipper.look()
            # Once we have given up, the other journals are read only to count what is left.
            if not given_up:
                for outcome in _attempts(shipper.ship):
                    given_up = outcome.kind == "retry"
                    if outcome.reason and outcome.kind != "too_large":
                        result.reason = outcome.reason
                    read = sum(number < journal.position[0] for number in numbers)
                    progress(done + read, total, result.accepted + shipper.accepted)
            _add_up(shipper, result)
        done += len(numbers)
        progress(done, total, result.accepted)
    return given_up


def _add_up(shipper: Shipper, result: Result) -> None:
    result.accepted += shipper.accepted
    result.unsent += shipper.rejected + shipper.count_unsent()
    result.dropped += shipper.dropped
    result.problems += shipper.journal.problems
    result.unnoted |= shipper.unnoted and shipper.accepted > 0


def _export_metrics(
    folder: str, targets: Sequence[MetricDestination], scope: Scope, result: Result, *, patient: bool
) -> None:
    if not targets:
        return
    hosts = {Journal(folder, name, numbers).facts.pid_space for name, numbers in _programs(folder).items()}
    choice = _choose(folder, "METRICS", scope)
    for pid_space in sorted(filter(None, hosts)):
        with sole_sender(folder, pid_space) as held:
            if not held:
                continue  # A live exporter has them.
            meter = Meter(folder, pid_space, targets, scope, choice=choice)
            meter.look()
            for outcome in _attempts(meter.ship, patient=patient):
                result.metrics_problem = outcome.reason or result.metrics_problem
                if outcome.kind != "accepted":
                    result.points += meter.accepted
                    return
            result.points += meter.accepted
