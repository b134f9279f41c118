"""A run's status, from the endings of its processes. Every command that names a status gets it here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from instrument._journal import layout
from instrument._real import time
from instrument._recording import blame
from instrument._recording.endings import Ending, Status
from instrument._recording.evidence import last_seen
from instrument._recording.inference import PATIENCE
from instrument._recording.journal import Journal, journals
from instrument._recording.processes import ProcessNode, ProcessTree, Role, is_under_a_recording

__all__ = ["Outcome", "Status", "judge", "last_seen", "wait_for_heartbeats"]

_SECOND = 1_000_000_000
# A worker that was last seen this close to its parent's exit went with it.
_SHUTDOWN = 3 * _SECOND // 2
# torchrun gives the other ranks 30 s to stop, before it kills them and fails itself.
_LONGEST_WINDING_UP = 40 * _SECOND
# Where the kernel did not give the sampler the moment of each death, those this close cannot be put in order.
_UNORDERED = 3 * _SECOND // 10
# The kernel rounds the start of a process down to a whole number of these.
_TICK = _SECOND // 100


class Outcome(NamedTuple):
    status: Status
    mains: list[ProcessNode]
    """The processes whose endings make up the status: the program, its ranks, or the command of `instrument run`."""
    steps: list[ProcessNode]
    """The programs and ranks that such a command started."""
    culprits: list[ProcessNode]
    """Those of both that made the run fail, the first to go wrong first."""
    lost: list[ProcessNode]
    """The processes that died, other than those that were shut down."""
    failed_ranks: list[ProcessNode]
    """The ranks that went wrong and were not started again, the first first. Their launcher may not have told."""


def judge(tree: ProcessTree) -> Outcome:
    mains = [main for root in tree.roots for main in _mains_from(root)]
    if not mains:  # Only an engine's workers recorded.
        mains = [node for node in tree.nodes if node.journals]
    steps = {main: _steps_of(main) for main in mains}
    went_wrong = filter(_went_wrong, mains)
    culprits = blame.in_order(each for main in went_wrong for each in _culprits_under(main, steps[main]))
    failed_ranks = blame.in_order(each for main in mains for each in _failed_ranks_under(main, steps[main]))
    all_steps = [step for found in steps.values() for step in found]
    lost = _Losses(mains, all_steps, culprits, failed_ranks).among(tree.nodes)
    return Outcome(_status(tree, mains, culprits), mains, all_steps, culprits, lost, failed_ranks)


def _mains_from(root: ProcessNode) -> Iterator[ProcessNode]:
    """The topmost processes whose endings are known. A launcher only passes on what its ranks did."""
    waiting = [root]
    for node in waiting:
        if node.command is not None:
            yield node.command
            # The end of `instrument attach` does nothing to the job.
            was_killed_early = node.ending.status == "killed" and not (node.evidence.exit_record or node.is_attached)
            if was_killed_early and node.command.ending.status in ("finished", "failed", "unknown"):
                yield node
        elif node.journal is not None:
            if node.journal.process.worker is None and not node.ending.was_shut_down:
                yield node
        elif node.role in (Role.MAIN, Role.RANK) and node.pid is not None and node.ending.status != "unknown":
            yield node
        else:
            waiting += [child for child in node.children if child.journals or child.role is not Role.WORKER]


def _steps_of(main: ProcessNode) -> list[ProcessNode]:
    if not main.is_command:
        return []
    return [node for node in main.walk()[1:] if node.role in (Role.MAIN, Role.RANK) and not is_under_a_recording(node)]


def _went_wrong(node: ProcessNode) -> bool:
    return node.ending.status in ("failed", "killed") and not node.ending.was_shut_down


def _culprits_under(main: ProcessNode, steps: list[ProcessNode]) -> list[ProcessNode]:
    """A shell or a launcher fails because a step or a rank did. That one tells why."""
    went_wrong = list(filter(_went_wrong, steps))
    if main.ending.cause == "limit_exceeded" or not went_wrong:
        return [main]
    last = max(went_wrong, key=_done_at)
    if main.ending.exit_code is None and not _shared_an_interrupt(last, main):
        return [main]
    if not _was_passed_on(last, main):
        return [main]
    # Ranks run together. Of a script's steps, those that had ended before this one began were tolerated.
    return [step for step in went_wrong if not _began_after(last, step)]


def _done_at(step: ProcessNode) -> int:
    """By its own word where there is one. The sampler may notice its end only when the next step has begun."""
    return step.ending.time if step.evidence.exit_record else step.end_time


def _began_after(later: ProcessNode, step: ProcessNode) -> bool:
    began_by = later.start_time + _TICK if later.start_time else later.end_time
    return later is not step and began_by > _done_at(step)


def _failed_ranks_under(main: ProcessNode, steps: list[ProcessNode]) -> list[ProcessNode]:
    """A shell's `wait` exits with 0 whatever they did, and mpirun with the first one's code."""
    latest = {step.rank: step for step in sorted(steps, key=lambda step: step.start_time or 0) if step.is_rank}
    failed = [rank for rank in latest.values() if rank.ending.status in ("failed", "killed")]
    if main.ending.status == "killed" or main.evidence.stop_signal:
        # Ranks that went with the whole job have nothing to add.
        is_news = any(blame.has_a_cause_of_its_own(rank) and rank.ending.cause != main.ending.cause for rank in failed)
    else:
        is_news = any(rank.ending.signal != "SIGTERM" for rank in failed)
    if not is_news:
        return []
    first = blame.in_order(failed)[0]
    suspect = None if blame.has_a_cause_of_its_own(first) else blame.suspect(latest.values(), first)
    return failed if suspect is None else [suspect, *failed]


def _shared_an_interrupt(step: ProcessNode, command: ProcessNode) -> bool:
    """Ctrl-C ends a shell together with its step. That is one failure, and only the step knows its line."""
    of_step, of_command = step.ending.failure or {}, command.ending.failure or {}
    return of_step.get("type") == of_command.get("type") == "KeyboardInterrupt" and not of_command.get("stacktrace")


def _was_passed_on(step: ProcessNode, command: ProcessNode) -> bool:
    """Whether the command's exit code is the news of this step's end, and not of something after it."""
    if command.ending.time - step.end_time > _LONGEST_WINDING_UP:
        return False
    for later in command.walk():
        began_afterwards = later.start_time is not None and _began_after(later, step) and step not in later.ancestors()
        if began_afterwards and (later.role in (Role.MAIN, Role.RANK) or _went_wrong(later)):
            return False
    # A shell passes on the step's own code. A launcher gives 1, and `make` 2.
    own_code = _exit_code_of(step.ending)
    return own_code is None or command.ending.exit_code in (own_code, 1, 2)


def _exit_code_of(ending: Ending) -> int | None:
    """The sampler may miss a brief step's code, but Python's follows from the exception that ended it."""
    if ending.exit_code is not None or ending.status != "failed" or not ending.failure:
        return ending.exit_code
    if ending.failure.get("type") == "KeyboardInterrupt":
        return None  # Python then ends by SIGINT.
    code = ending.failure.get("status", 1)
    return code if isinstance(code, int) else None


def _status(tree: ProcessTree, mains: list[ProcessNode], culprits: list[ProcessNode]) -> Status:
    statuses = {main.ending.status for main in mains}
    if "running" in statuses:
        return "running"
    ended_at = max((main.ending.time for main in mains), default=0)
    if any(_works_on(node, ended_at, after_failure=bool(culprits)) for node in tree.nodes):
        return "running"
    if culprits:
        return culprits[0].ending.status
    return "unknown" if "unknown" in statuses or not mains else "finished"


def _works_on(node: ProcessNode, mains_ended_at: int, *, after_failure: bool) -> bool:
    """Whether a process keeps the run going after its main ones, as a daemon does."""
    journal = node.journal
    if journal is None or node.ending.status != "running":
        return False
    is_engines = journal.process.worker is not None
    if is_engines and not journal.open:
        return False
    # A pool's workers may wait for ever for a parent that was killed.
    if after_failure and (is_engines or journal.facts.lifetime or node.is_wrapper):
        return False
    # Elsewhere, its last heartbeat may be from just before its container ended.
    return node.ending.certain or node.ending.time > mains_ended_at + _SHUTDOWN


class _Losses:
    """Which deaths are news. Pools and launchers kill their processes as a matter of course."""

    def __init__(
        self, mains: list[ProcessNode], steps: list[ProcessNode], culprits: list[ProcessNode], ranks: list[ProcessNode]
    ) -> None:
        self._first_rank = ranks[0] if ranks else None
        self._mains = dict.fromkeys(mains)
        self._programs = dict.fromkeys([*mains, *steps])
        self._culprits = dict.fromkeys(culprits)
        self._victims = {victim for program in self._programs for victim in _victims_reported_by(program)}

    def among(self, nodes: list[ProcessNode]) -> list[ProcessNode]:
        lost = [node for node in nodes if self._is_lost(node)]
        return [node for node in lost if not _is_told_by_another(node, lost)]

    def _is_lost(self, node: ProcessNode) -> bool:
        if node is self._first_rank and node.ending.status == "unknown":
            return True
        if node.ending.was_shut_down or node.ending.status not in ("killed", "failed"):
            return False
        if node in self._programs:
            return self._is_lost_program(node)
        if node.journal is not None:
            return not node.is_wrapper and self._is_lost_worker(node, node.journal)
        # Programs are killed for many good reasons, and with no spans to go by only the clearest evidence counts.
        if node.ending.cause == "oom_killed" and node.ending.certain:
            return True
        return node.role is Role.WORKER and (node in self._victims or node.ending.signal in blame.CRASHES)

    def _is_lost_program(self, node: ProcessNode) -> bool:
        if node.ending.status != "killed":
            # Where its launcher kept us from seeing the exception, its last stack is all that there is to show.
            return node is self._first_rank and not node.journals and not node.evidence.failure
        if node in self._mains or node.journal is not None or node is self._first_rank:
            return True
        # A launcher terminates the other ranks once one has gone wrong. With no spans, they have nothing to add.
        is_first = node is next(iter(self._culprits), None)
        return node in self._culprits and (is_first or node.ending.signal != "SIGTERM")

    def _is_lost_worker(self, worker: ProcessNode, journal: Journal) -> bool:
        ending, known, lifetime = worker.ending, worker.evidence, journal.facts.lifetime
        if ending.status == "failed":
            return known.open_spans and known.left_at_once
        if known.exit_record:
            return False  # Its work was done.
        has_cause_of_its_own = ending.cause != "killed" and ending.certain
        if has_cause_of_its_own or ending.signal in blame.CRASHES or worker in self._victims:
            return True

        owner = next((above for above in worker.ancestors() if above in self._programs), None)
        # An engine announces each shutdown, and a parent that has imported us notes each worker that it stops.
        would_be_announced = lifetime == "announced"
        would_be_noted = bool(lifetime and owner and owner.evidence.notes_stops and known.witnessed)
        would_be_noted = would_be_noted and not known.stop_signal
        if not (known.open_spans or would_be_announced or would_be_noted):
            return False
        owners = [owner] if owner else list(self._programs)
        if not owners or any(each.ending.status in ("running", "killed", "unknown") for each in owners):
            return True
        # Daemon workers are stopped at exit, which is noted only if they were forked.
        needs_margin = not (would_be_announced or (would_be_noted and lifetime == "noted"))
        return ending.time < max(each.ending.time for each in owners) - (_SHUTDOWN if needs_margin else 0)


def _victims_reported_by(program: ProcessNode) -> list[ProcessNode]:
    """A pool that loses a worker kills the others and raises at once. The worker that died first is the lost one."""
    if not blame.reports_a_kill(program):
        return []
    lately = [node for node in program.walk()[1:] if node.end_time > program.ending.time - 2 * _SHUTDOWN]
    killed = [node for node in lately if node.ending.status == "killed" and not node.evidence.stop_signal]
    exited = [node for node in lately if node.role is Role.WORKER and node.ending.exit_code is not None]
    exited = [node for node in exited if node.evidence.left_at_once]

    def order(node: ProcessNode) -> tuple[bool, int]:
        # A large victim can take longer to go than the workers that are terminated because of it.
        return node.ending.signal == "SIGTERM" or node.ending.exit_code == 0, node.end_time

    first = min([*killed, *exited], key=order, default=None)
    if first is None or first not in killed:
        return []
    if all(node.ending.signal for node in killed):
        return [first]
    return [node for node in killed if node.evidence.open_spans and node.end_time <= first.end_time + _UNORDERED]


def _is_told_by_another(node: ProcessNode, lost: list[ProcessNode]) -> bool:
    """A shell that died with its step, or said that it had, is the same death with less detail."""
    if not node.is_command or node.journals:
        return False
    return any(
        node in other.ancestors()
        and other.ending.cause == node.ending.cause
        and abs(other.ending.time - node.ending.time) < 2 * _SHUTDOWN
        for other in lost
    )


def wait_for_heartbeats(folder: str) -> None:
    """Wait until each process elsewhere has shown that it is alive, or is taken for dead: ten seconds or so at most.

    Without this, a job that was killed a moment ago passes for a live one.
    """
    deadline = time.monotonic() + PATIENCE + 5
    elsewhere = [each for each in journals(folder, layout.PROGRAM) if each.judge() == "unknown"]
    doubtful = {each: last_seen(each) for each in elsewhere if _in_doubt(each)}
    while doubtful and time.monotonic() < deadline:
        time.sleep(0.25)
        doubtful = {each: seen for each, seen in doubtful.items() if _in_doubt(each) and last_seen(each) == seen}


def _in_doubt(journal: Journal) -> bool:
    return journal.skim().process.state in ("running", "unknown") and not journal.liveness.certain
