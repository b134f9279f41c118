"""Sends what is left of a run, once, for `instrument export`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from instrument._export import cursor, destinations
from instrument._export.backoff import Backoff
from instrument._export.destinations import Console
from instrument._export.shipper import Shipper
from instrument._journal import layout
from instrument._journal.run import Run

# How long to go on trying without getting anywhere: a backend that is busy, and one that is not there.
_PATIENCE, _PATIENCE_IF_DOWN = 30.0, 2.0


class Result(NamedTuple):
    accepted: int
    unsent: int
    reason: str
    problems: list[str]


def export(folder: str, *, everything: bool, console: Console, progress: Callable[[int, int, int], None]) -> Result:
    """`progress` gets the segments done, all of them, and the spans accepted so far."""
    targets = destinations.from_environment(console)
    journals = Run(folder).journals(layout.PROGRAM)
    done, total = 0, sum(map(len, journals.values()))
    accepted = unsent = 0
    reason, problems, given_up = "", [], False
    backoff, advanced = Backoff(), time.monotonic()
    for name, numbers in journals.items():
        if everything or not cursor.load(folder, name).complete:
            shipper = Shipper(folder, name, targets, "all" if everything else "unsent")
            shipper.look()
            while not given_up and (outcome := shipper.ship()) is not None:
                reason = outcome.reason if outcome.kind == "rejected" or outcome.refused else reason
                if outcome.kind == "retry":
                    backoff.failed(outcome)
                    if given_up := backoff.until > advanced + (_PATIENCE_IF_DOWN if outcome.down else _PATIENCE):
                        reason = outcome.reason
                    else:
                        time.sleep(backoff.remaining)
                else:
                    backoff, advanced = Backoff(), time.monotonic()
                read = sum(number < shipper.journal.position[0] for number in numbers)
                progress(done + read, total, accepted + shipper.accepted)
            accepted += shipper.accepted
            unsent += shipper.rejected + shipper.count_unsent()
            problems += shipper.journal.problems
        done += len(numbers)
        progress(done, total, accepted)
    return Result(accepted, unsent, reason, problems)
