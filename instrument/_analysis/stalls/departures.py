"""The process that a stall waits for may no longer be there: a worker that was lost, or a rank that left early."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis.stalls.parties import Party, Process, Wait
from instrument._recording.endings import Ending
from instrument._recording.movement.pauses import Pause, PausedProcess
from instrument._recording.processes import ProcessNode, ProcessTree, Role
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.stacks.places import Place
from instrument._remote.states import Cause, State

# Any other wait explains itself.
_MAY_BE_FOR_ANYONE = {Wait.LOCK, Wait.HAND_OVER, Wait.POLL, Wait.PEER, Wait.LONG_CALL, Wait.IN_LIBRARY, Wait.JOIN}
# A process's end is movement, so it is not much later than the start of the pause.
_LATE_NS = 2_000_000_000
# A worker that was lost this long before a wait began is not its reason. A pool may miss a result much later.
_LONG_BEFORE_NS = 5_000_000_000


class Departure(NamedTuple):
    party: Party
    """At its last stack, if that is known."""
    ending: Ending


def find(pause: Pause, suspect: Party, parties: Sequence[Party], tree: ProcessTree, folder: str) -> Departure | None:
    """`suspect` is the likeliest cause among those that are still there."""
    if not _may_wait_for_anyone(suspect, parties):
        return None
    alive = {(party.process.facts.space, party.process.facts.pid) for party in parties}
    gone = [node for node in tree.nodes if node.pid and (node.pid_space, node.pid) not in alive]
    gone = [node for node in gone if node.ending.is_over and node.end_time < pause.start_time + _LATE_NS]
    workers = [node for node in gone if _was_lost_by(suspect, node)]
    ranks = _ranks_that_left(gone, suspect, parties)
    if not workers and not ranks:
        return None
    last_places = _last_places(folder)
    if workers:
        lost = max(workers, key=lambda node: (_went_wrong(node), node.end_time))
        return _departure(lost, last_places.get((lost.pid_space, lost.pid)), suspect.process)
    first = min(ranks, key=lambda node: (not _went_wrong(node), node.end_time))
    return _departure(first, last_places.get((first.pid_space, first.pid)), None)


def last_thread_to_end(pause: Pause, waiter: Party, folder: str) -> Place | None:
    """Where the user's thread was last seen that ended as this wait began. It may have been the one to end the wait."""
    facts = waiter.process.facts
    alive = {thread.native for thread in pause.snapshot.threads if thread.process is facts}
    start, end = pause.start_time - _LONG_BEFORE_NS, pause.start_time + _LATE_NS
    stacks = StackLookup(folder).stacks_between(facts.space, facts.pid, start, end)
    ended = [places.place(stack) for thread, stack in stacks if thread.native not in alive]
    # Its very last stack may be the one that printed its exception.
    return next((place for place in reversed(ended) if place is not None and place.own), None)


def _may_wait_for_anyone(suspect: Party, parties: Sequence[Party]) -> bool:
    if suspect.cause.state is State.CHILD or (suspect.waits_on_an_address and not suspect.is_in_native_library):
        return False
    if suspect.wait in _MAY_BE_FOR_ANYONE or (suspect.waits_for_its_own_process and suspect.is_in("multiprocessing")):
        return True
    spinning = [party for party in parties if party.is_main and party.process.is_rank and party.wait is Wait.COMPUTING]
    return suspect in spinning and len(spinning) > 1


def _went_wrong(node: ProcessNode) -> bool:
    return node.ending.status in ("killed", "failed") and not node.ending.was_shut_down


def _was_lost_by(waiter: Party, node: ProcessNode) -> bool:
    if node.role is not Role.WORKER:
        return False
    is_recent = node.end_time > waiter.since - _LONG_BEFORE_NS
    owner = next((above for above in node.ancestors() if above.role is not Role.HELPER), None)
    if waiter.waits_at_a_barrier:
        # A barrier misses any of its parties, whichever way that one left.
        return is_recent and (_is(owner, waiter.process) or _is(owner, waiter.process.parent))
    if not _is(owner, waiter.process):
        return False
    if waiter.waits_for_a_pool:
        # A pool that waits while none of its workers has a task has lost one, even if that worker exited with 0.
        return is_recent or _went_wrong(node)
    return is_recent and _went_wrong(node)


def _is(node: ProcessNode | None, process: Process | None) -> bool:
    if node is None or process is None:
        return False
    return (node.pid_space, node.pid) == (process.facts.space, process.facts.pid)


def _ranks_that_left(gone: Sequence[ProcessNode], suspect: Party, parties: Sequence[Party]) -> list[ProcessNode]:
    """If the rest are not all in the same place, the odd one among them is the better suspect."""
    mains = [party for party in parties if party.is_main and party.process.is_rank]
    lines = {party.place and party.place.frame[:2] for party in mains}
    if suspect not in mains or len(lines) > 1:
        return []
    present = {party.process.rank for party in mains}
    return [node for node in gone if node.is_rank and node.rank not in present]


def _last_places(folder: str) -> dict[tuple[str | None, int | None], Place | None]:
    mains = (thread for thread in StackLookup(folder).gone() if thread.main)
    return {(each.process.space, each.process.pid): places.place((*each.stack, each.role)) for each in mains}


def _departure(node: ProcessNode, place: Place | None, owner: Process | None) -> Departure:
    parent = owner.facts.pid if owner else None
    facts = PausedProcess(node.host, node.pid_space or "", node.pid or 0, parent, node.rank, node.program, True, 0.0)
    process = Process(facts, owner, is_rank=owner is None)
    return Departure(Party(process, place, Cause(State.OTHER), since=node.end_time, wait=Wait.GONE), node.ending)
