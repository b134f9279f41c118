"""How a run ended, why, and whether its totals are whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import deaths, failures, threads
from instrument._analysis.deaths import Death
from instrument._analysis.failures import Failure
from instrument._analysis.summary import Summary
from instrument._kernel import process
from instrument._recording import status
from instrument._recording.journal import Journal
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.status import Status

_UNFINISHED = {"running": "the run has not ended", "unknown": "it is not known whether the run has ended"}
_BROKEN_POOL = ("BrokenProcessPool", "TerminatedWorkerError")
_WITH_ITS_PARENT_NS = 500_000_000


class Verdict(NamedTuple):
    status: Status
    partial: tuple[str, ...] = ()
    """Why the totals lack something. A run that was killed or failed has whole totals of what it did."""
    deaths: Sequence[Death] = ()
    failures: Sequence[Failure] = ()
    doubt: str = ""
    """Why the status is `unknown`."""
    vanished: threads.LastStacks | None = None
    """A worker that recorded nothing itself, and whose loss may have broken or hung its pool."""


def _is_here(journal: Journal) -> bool:
    """On its own host, reading a run copies what a dead sampler left."""
    return journal.facts.pid_space == process.pid_space()


def of(summary: Summary) -> Verdict:
    outcome = status.judge(summary.folder, summary.journals)
    partial = [*summary.lost, *filter(None, [_UNFINISHED.get(outcome.status)])]
    if summary.problems and not summary.lost:
        partial.append("part of the recording could not be read")
    unseen = (journal.liveness for journal in outcome.lost if not (journal.liveness.witnessed or _is_here(journal)))
    if any((beat.due or 0) > 1 for end in unseen for beat in end.vitals.beats[-1:]):
        partial.append("its last seconds may not have been copied to this folder")
    doubts = (main.journal.liveness.evidence for main in outcome.mains if main.status == "unknown" and main.journal)
    doubt = next(filter(None, doubts), "the end of its recording is missing") if outcome.status == "unknown" else ""
    found = deaths.find(summary, outcome), failures.find(summary, outcome)
    return Verdict(outcome.status, tuple(partial), *found, doubt, _vanished(summary, *found))


def _vanished(summary: Summary, died: Sequence[Death], failed: Sequence[Failure]) -> threads.LastStacks | None:
    ends = [each.time for each in failed if each.fatal and each.type.endswith(_BROKEN_POOL)]
    for death in died:
        if death.stacks and any(each.place.call.startswith("multiprocessing.") for each in death.stacks.positions):
            ends.append(death.time - _WITH_ITS_PARENT_NS)
    return threads.vanished_worker(StackLookup(summary.folder), min(ends)) if ends else None
