"""Of several processes that went wrong together, which did so first.

When one rank dies, the others lose their connections or are terminated within milliseconds, and each witness notes its
own death with its own delay. So the order of the times alone can put a victim before its cause.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from instrument._recording.processes import ProcessNode

CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS", "SIGXCPU", "SIGXFSZ")

# On a crowded machine the sampler may learn of a death this much later than its victims do.
_NOTED_LATE_NS = 5_000_000_000
# How concurrent.futures, joblib, Celery, PyTorch and `subprocess` say that a process of theirs was killed.
_REPORTS_A_KILL = re.compile(
    r"BrokenProcessPool|TerminatedWorkerError|WorkerLostError|exited unexpectedly|killed by signal|\bSIGKILL\b"
)
# How Python, Gloo, NCCL and PyTorch's store say that the other end has gone.
_LOST_ITS_PEER = re.compile(
    r"ConnectionResetError|BrokenPipeError|EOFError|BrokenBarrierError|DistNetworkError|ncclRemoteError"
    r"|(?:reset|closed) by (?:remote )?peer|Broken pipe"
)


def _exception(node: ProcessNode) -> str:
    failure = node.ending.failure or {}
    return f"{failure.get('type')} {failure.get('message')}"


def reports_a_kill(node: ProcessNode) -> bool:
    return bool(_REPORTS_A_KILL.search(_exception(node)))


def lost_its_peer(node: ProcessNode) -> bool:
    return bool(_LOST_ITS_PEER.search(_exception(node)))


def has_a_cause_of_its_own(node: ProcessNode) -> bool:
    """Whether it ended in a way that the death of another process does not bring about."""
    ending = node.ending
    if ending.status == "killed":
        # A library of collectives may abort when it loses a peer.
        return ending.cause != "killed" or (ending.signal in CRASHES and ending.signal != "SIGABRT")
    failure = ending.failure or {}
    if not failure.get("stacktrace") or failure.get("type") == "KeyboardInterrupt":
        return False
    return not (reports_a_kill(node) or lost_its_peer(node))


def suspect(ranks: Iterable[ProcessNode], first_victim: ProcessNode) -> ProcessNode | None:
    """The rank that went without a word as another lost its peer. Before Linux 6.15 a crash may leave no more."""
    silent = [rank for rank in ranks if rank.ending.status == "unknown" and rank.ending.is_over]
    in_time = [rank for rank in silent if abs(rank.ending.time - first_victim.ending.time) < _NOTED_LATE_NS]
    return min(in_time, key=lambda rank: rank.ending.time, default=None) if lost_its_peer(first_victim) else None


def in_order(nodes: Iterable[ProcessNode]) -> list[ProcessNode]:
    """The first to go wrong first. One that may be a victim must be clearly earlier than one that cannot be."""
    listed = list(nodes)
    sigkilled = [node for node in listed if node.ending.signal == "SIGKILL"]

    def moment(node: ProcessNode) -> int:
        # A launcher kills all the ranks that are left, and the OOM killer only one.
        is_no_victim = has_a_cause_of_its_own(node) or sigkilled == [node] or node.ending.status == "unknown"
        return node.ending.time + (0 if is_no_victim else _NOTED_LATE_NS)

    return sorted(listed, key=moment)
