"""How a run ended, why, and whether its totals are whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis import deaths, failures, threads
from instrument._analysis.deaths import Death
from instrument._analysis.failures import Failure
from instrument._analysis.summary import Summary
from instrument._kernel import process
from instrument._recording import blame, status
from instrument._recording.processes import ProcessNode
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.status import Status

_BROKEN_POOL = ("BrokenProcessPool", "TerminatedWorkerError")
# Whoever waits for a dead worker may take a timeout or two to fail.
_LONGEST_AFTERMATH_NS = 120_000_000_000
_WITH_ITS_PARENT_NS = 500_000_000


class Vanished(NamedTuple):
    """A worker that recorded nothing itself, and whose loss may have broken or hung its pool."""

    stacks: threads.LastStacks
    exit_code: int | None
    """If it is known to have exited."""


class Verdict(NamedTuple):
    status: Status
    partial: tuple[str, ...] = ()
    """Why the totals lack something. A run that was killed or failed has whole totals of what it did."""
    deaths: Sequence[Death] = ()
    failures: Sequence[Failure] = ()
    doubt: str = ""
    """Why the status is `unknown`."""
    vanished: Vanished | None = None
    has_ended: bool = True
    """Also where it is not known how."""
    failed_ranks: Sequence[ProcessNode] = ()
    """The first to go wrong first. Victims that have nothing to tell are in neither `deaths` nor `failures`."""

    @property
    def death_came_first(self) -> bool:
        """Whether the first death, and not the first fatal failure, is what ended the run."""
        failure = next((each for each in self.failures if each.fatal), None)
        if not self.deaths or failure is None:
            return bool(self.deaths)
        death = self.deaths[0]
        if self.status == "killed" and death.cause not in ("killed", deaths.EXITED):
            return True
        # A worker that its parent stopped, or that the run had long done without, is not why the run failed.
        if not death.main and (death.node.evidence.stop_signal or failure.time - death.time > _LONGEST_AFTERMATH_NS):
            return False
        return not failure.ended or blame.in_order([failure.ended[0], death.node])[0] is death.node


def of(summary: Summary) -> Verdict:
    outcome = status.judge(summary.tree)
    undecided = [main.ending for main in outcome.mains if main.ending.status == "unknown"]
    has_ended = outcome.status != "running" and all(ending.is_over for ending in undecided) and bool(outcome.mains)
    partial = list(summary.lost)
    if summary.tree.attached is not None:
        partial.append("it was attached to a running job, and covers only part of it")
    if outcome.status == "running":
        partial.append("the run has not ended")
    elif outcome.status == "unknown":
        partial.append(f"it is not known {'how the run ended' if has_ended else 'whether the run has ended'}")
    if summary.problems and not summary.lost:
        partial.append("part of the recording could not be read")
    if any(map(_may_lack_its_last_seconds, outcome.lost)):
        partial.append("its last seconds may not have been copied to this folder")
    doubt = ""
    if outcome.status == "unknown":
        doubt = undecided[0].reason if undecided else "the end of its recording is missing"
    died, failed = deaths.find(summary, outcome), failures.find(summary, outcome)
    vanished = _vanished(summary, died, failed)
    return Verdict(outcome.status, tuple(partial), died, failed, doubt, vanished, has_ended, outcome.failed_ranks)


def _may_lack_its_last_seconds(node: ProcessNode) -> bool:
    """A spool is copied every few seconds. On its own host, reading a run copies what a dead sampler left."""
    known = node.evidence
    if known.witnessed or node.pid_space == process.pid_space() or not known.vitals.beats:
        return False
    return (known.vitals.beats[-1].due or 0) > 1


def _vanished(summary: Summary, died: Sequence[Death], failed: Sequence[Failure]) -> Vanished | None:
    if any(not death.main and death.stacks for death in died):
        return None  # It is known which worker was lost.
    stacks = _lost_worker(StackLookup(summary.folder), died, failed)
    if stacks is None:
        return None
    sampled = stacks.positions[0].thread.process
    nodes = (node for node in summary.tree.nodes if (node.pid_space, node.pid) == (sampled.space, sampled.pid))
    exit_code = next((node.ending.exit_code for node in nodes), None)
    # A pool replaces a worker that has done its share of tasks, and that one exits with 0.
    was_replaced = exit_code == 0 and not any(each.fatal for each in failed)
    return None if was_replaced else Vanished(stacks, exit_code)


def _lost_worker(lookup: StackLookup, died: Sequence[Death], failed: Sequence[Failure]) -> threads.LastStacks | None:
    """A broken pool proves that a worker was lost. A pool that was killed as it waited may only have been slow."""
    if broke := [each.time for each in failed if each.fatal and each.type.endswith(_BROKEN_POOL)]:
        end = min(broke)
        return threads.vanished_worker((each for each in lookup.gone() if each.seen < end), end)
    if killed := [each.time for each in died if each.main and each.stacks and _may_wait_for_a_pool(each.stacks)]:
        end = min(killed)
        # An old last sample does not show that it went first: the reader may have had no CPU since.
        went_first = (each for each in lookup.gone() if each.gone_by < end - _WITH_ITS_PARENT_NS)
        return threads.vanished_worker(went_first, end)
    return None


def _may_wait_for_a_pool(stacks: threads.LastStacks) -> bool:
    return any(
        each.waits_for_others or each.thread.cause is None for each in stacks.positions if not each.thread.running
    )
