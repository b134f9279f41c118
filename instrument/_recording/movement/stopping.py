"""Whether a run was stopped from outside, and when that began.

A job that is told to stop moves again: its handlers run, spans close, and its processes end one by one. None of that
is progress, so the pause that counts is the one in which the signal came.
"""

from __future__ import annotations

from typing import NamedTuple

from instrument._journal.movement import LONGEST_DYING_NS
from instrument._recording import status
from instrument._recording.movement.pauses import SHORTEST_STALL
from instrument._recording.processes import ProcessNode, ProcessTree

_SENT_FROM_OUTSIDE = None, "SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM"
# A shell exits with 128 plus the signal that killed its command, and `timeout` with 124.
_RELAYED_STOPS = 124, 129, 130, 137, 143


class Stopping(NamedTuple):
    """Times are nanoseconds since the epoch, by the run's clock."""

    time: int
    is_exact: bool
    """Someone saw the signal arrive. Otherwise `time` is when the first of its main processes was gone."""
    for_a_stall: bool = False
    """`instrument run --max-stall` stopped it."""


def find(tree: ProcessTree, outcome: status.Outcome) -> Stopping | None:
    """Of a run that is over. None if it came to its end by itself."""
    stalled = [node.evidence.stalled_at - node.evidence.clock_ahead for node in tree.nodes if node.evidence.stalled_at]
    if stalled:
        return Stopping(min(stalled), is_exact=True, for_a_stall=True)
    # As with the OOM killer, it was getting somewhere.
    if any(node.ending.cause == "limit_exceeded" and "max_memory" in node.ending.reason for node in outcome.mains):
        return None
    end = max((node.end_time for node in outcome.mains), default=0)
    signals = [moment for node in tree.nodes for moment in _signals_seen(node) if moment > end - LONGEST_DYING_NS]
    # A sampler outlives the job for a moment, and a scheduler may then clear it away with a signal.
    if signals and min(signals) <= end:
        return Stopping(min(signals), is_exact=True)
    suspects = _left_waiting(outcome, end) or outcome.culprits[:1] or outcome.mains
    ends = [node.ending.time or node.end_time for node in suspects if _was_cut_short(node)]
    return Stopping(min(ends), is_exact=False) if ends else None


def _left_waiting(outcome: status.Outcome, end: int) -> list[ProcessNode]:
    """Where one rank died and the run went on without it, the main processes that were stopped at its `end`."""
    if not outcome.culprits:
        return []
    first, lately = outcome.culprits[0].ending, end - int(SHORTEST_STALL * 1e9)
    # SIGTERM comes to all at once, and then the rest may only be slow to leave.
    if first.time > lately or (first.signal == "SIGTERM" and first.time > end - LONGEST_DYING_NS):
        return []
    return [node for node in outcome.mains if node.end_time > lately and _was_cut_short(node)]


def _signals_seen(node: ProcessNode) -> list[int]:
    evidence = node.evidence
    moments = [beat.time for beat in evidence.vitals.beats if beat.signal]
    if evidence.stopped_at:
        moments.append(evidence.stopped_at)
    return [moment - evidence.clock_ahead for moment in moments]


def _was_cut_short(node: ProcessNode) -> bool:
    """A crash, or a lack of memory, is a process's own doing: it was getting somewhere."""
    ending = node.ending
    if node.evidence.outlived_the_run:
        return True  # `instrument attach` left.
    if ending.status == "unknown":
        return not node.evidence.replaced
    if ending.status == "killed":
        return ending.cause != "oom_killed" and ending.signal in _SENT_FROM_OUTSIDE
    return (ending.failure or {}).get("type") == "KeyboardInterrupt" or ending.exit_code in _RELAYED_STOPS
