"""Every process of a run as one tree, whether it imports instrument or not.

A process can be known from its own journal, from the sampler's list, from a worker that names it as its program, or
from `instrument run`. The tree joins these by pid and start, gives each its role, and has `endings.py` judge it.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from instrument._journal import heartbeat, layout
from instrument._journal import processes as process_list
from instrument._journal.model import Process, Span, facts_of
from instrument._journal.processes import ProcessRecord
from instrument._recording import endings, evidence, first_release
from instrument._recording.endings import Ending
from instrument._recording.evidence import Evidence
from instrument._recording.journal import Journal, journals
from instrument._recording.stacks.lookup import StackLookup


class Role(enum.Enum):
    WRAPPER = "wrapper"
    """`instrument run` or `instrument attach`."""
    LAUNCHER = "launcher"
    """A shell, `make` or torchrun: it starts the job's programs or ranks, and waits."""
    MAIN = "main"
    RANK = "rank"
    WORKER = "worker"
    """A Python process that works for a main process, a rank or an engine."""
    HELPER = "helper"
    """multiprocessing's resource tracker or fork server, which run none of the job's code."""
    OTHER_PROGRAM = "other program"


@dataclass(eq=False)
class ProcessNode:
    """One process of the operating system. Times are nanoseconds since the epoch, by the run's clock."""

    pid_space: str | None
    pid: int | None
    start: int | None
    """In clock ticks after boot. Pids are reused, so a process is its pid and its start."""
    parent: ProcessNode | None = field(default=None, repr=False)
    """The nearest process of the run above it. An orphan stays under the one that started it."""
    children: list[ProcessNode] = field(default_factory=list, repr=False)
    role: Role = Role.MAIN
    is_python: bool = False
    is_command: bool = False
    """`instrument run` started it."""
    program: str | None = None
    rank: int | None = None
    host: str | None = None
    count: int = 1
    """Past a bound, the sampler adds up the ended processes of one program. Such a total has no pid."""
    start_time: int | None = None
    end_time: int = 0
    """When it ended, or was last known to be alive."""
    cpu_time: float | None = None
    peak_memory: int | None = None
    """These two are its own, without its children's."""
    ending: Ending = field(default_factory=lambda: Ending("unknown"))
    evidence: Evidence = field(default_factory=Evidence, repr=False)
    journals: list[Journal] = field(default_factory=list, repr=False)
    """Oldest first. It has several if it called `exec`, or left the run and came back."""
    record: ProcessRecord | None = field(default=None, repr=False)

    @property
    def journal(self) -> Journal | None:
        return self.journals[-1] if self.journals else None

    @property
    def is_wrapper(self) -> bool:
        return any(journal.facts.wrapper for journal in self.journals)

    @property
    def is_attached(self) -> bool:
        """It is a wrapper that came to a job which was already running."""
        return any(journal.facts.attached for journal in self.journals)

    @property
    def is_rank(self) -> bool:
        """Not a launcher, nor a process that only inherited the variable from a rank, as a loader's worker does.

        Unlike the role, this also holds for a rank that multiprocessing started.
        """
        working = Role.MAIN, Role.RANK, Role.WORKER
        if self.rank is None or self.role not in working:
            return False
        return not any(above.rank == self.rank and above.role in working for above in self.ancestors())

    @property
    def command(self) -> ProcessNode | None:
        """Of a wrapper."""
        return next((child for child in self.children if child.is_command), None)

    def ancestors(self) -> Iterator[ProcessNode]:
        """Nearest first."""
        above = self.parent
        while above is not None:
            yield above
            above = above.parent

    def walk(self) -> list[ProcessNode]:
        """Itself and all below it, parents first."""
        found = [self]
        for node in found:
            found += node.children
        return found

    def nearest_journal(self) -> Journal | None:
        """Its own, or that of the nearest process above it. The samples and spans there include this process."""
        return next((node.journal for node in (self, *self.ancestors()) if node.journal), None)


class ProcessTree:
    def __init__(
        self, folder: str, programs: Sequence[Journal], killed_spans: Iterable[Span] = (), retired: int = 0
    ) -> None:
        """`programs` have been read to their end, or skimmed. Only `first_release` needs `killed_spans`.

        `retired` is the number of processes whose journals a fold has left out of `programs`.
        """
        self._retired = retired
        self.roots = _Builder(folder, programs, list(killed_spans)).roots
        self.nodes = [node for root in self.roots for node in root.walk()]
        """Parents first."""
        self._by_journal = {journal.name: node for node in self.nodes for journal in node.journals}

    @classmethod
    def read(cls, folder: str) -> ProcessTree:
        """Without reading the run's spans."""
        return cls(folder, [journal.skim() for journal in journals(folder, layout.PROGRAM)])

    @property
    def attached(self) -> ProcessNode | None:
        """The process that `instrument attach` was given, if that made the run."""
        return next((root.command for root in self.roots if root.is_attached), None)

    def node_of(self, process: Process) -> ProcessNode | None:
        return self._by_journal.get(process.id)

    @property
    def count(self) -> int:
        """How many processes the job had, which is the figure that every view gives."""
        nodes = [node for node in self.nodes if node.role not in (Role.WRAPPER, Role.HELPER)]
        # The sampler has listed some of the retired ones, but not the briefest. Both figures are lower bounds.
        return max(sum(node.count for node in nodes), sum(bool(node.journals) for node in nodes) + self._retired)

    def is_the_jobs(self, process: Process) -> bool:
        """False for `instrument run`, whose task stands for its whole command and whose own usage is not the job's."""
        node = self.node_of(process)
        return node is None or node.role is not Role.WRAPPER

    def own_peak(self, process: Process) -> int | None:
        """As it recorded that itself."""
        return process.peak_memory if self.is_the_jobs(process) else None

    def recorded_above(self, process: Process) -> list[Process]:
        """The ancestors that record. Their samples include this process."""
        node = self.node_of(process)
        return [journal.process for above in (node.ancestors() if node else ()) for journal in above.journals]

    def lacks_its_program(self, process: Process) -> bool:
        """Whether this is a worker of a program that no samples cover."""
        node = self.node_of(process)
        if node is None or node.journal is None or node.journal.facts.root_pid is None:
            return False
        above = list(node.ancestors())
        return not any(each.is_wrapper or (each.journal and each.pid == node.journal.facts.root_pid) for each in above)

    def cpu_time(self, sampled: Mapping[str, float]) -> float | None:
        """Of the whole run. `sampled` has, by journal, the CPU of a process and its descendants at its last sample.

        A process's own total has only the children that it waited for, and the sampler's list lacks the briefest. Both
        are lower bounds, so the larger counts.
        """
        totals: dict[ProcessNode, float] = {}
        for node in reversed(self.nodes):
            own = 0.0 if node.is_wrapper else node.cpu_time or 0.0
            bounds = [own + sum(totals[child] for child in node.children)]
            bounds += [journal.facts.cpu_time or sampled.get(journal.name, 0.0) for journal in node.journals]
            totals[node] = max(bounds)
        # The processes in a total are also in the totals of their parents.
        return sum(totals[root] for root in self.roots if root.pid is not None or root.journals) or None


def _whole_number(stored: object) -> int | None:
    return stored if type(stored) is int and 0 <= stored < 1 << 63 else None


class _Builder:
    def __init__(self, folder: str, programs: Sequence[Journal], killed_spans: list[Span]) -> None:
        self._folder = folder
        self._nodes: list[ProcessNode] = []
        self._by_space: dict[str | None, list[ProcessNode]] = defaultdict(list)
        self._by_pid: dict[tuple[str | None, int], list[ProcessNode]] = defaultdict(list)
        self._clocks_ahead = {journal.facts.pid_space: journal.clock_ahead for journal in programs}
        self._workers_of: dict[ProcessNode, list[Journal]] = defaultdict(list)
        self._commands: dict[ProcessNode, Mapping[str, Any]] = {}
        self._failures: dict[ProcessNode, Mapping[str, Any]] = {}

        for journal in sorted(programs, key=lambda journal: journal.last_time):
            self._add_journal(journal)
        records = process_list.read(folder)
        if not records and not any(journal.facts.notes_exits for journal in programs):
            records = list(first_release.process_records(StackLookup(folder).processes()))
        for record in records:
            self._add_record(record)
        wrappers = [(node, node.journal) for node in self._nodes if node.journal and node.is_wrapper]
        for wrapper, journal in wrappers:
            self._add_failures(wrapper, journal)
        for node in list(self._nodes):
            self._link(node)
        for wrapper, journal in wrappers:
            self._add_command(
                wrapper,
                journal.facts.command or journal.facts.attached or first_release.command_of(journal, killed_spans),
            )

        self._nodes.sort(key=lambda node: node.start or 0)
        for node in self._nodes:
            if node.parent is not None:
                node.parent.children.append(node)
        self.roots = [node for node in self._nodes if node.parent is None]
        for root in self.roots:
            for node in root.walk():
                node.role = self._role_of(node)
                self._judge(node)

    # Which processes were there

    def _node(self, pid_space: str | None, pid: int | None, start: int | None) -> ProcessNode:
        """The one that is known already, or a new one."""
        same_pid = [] if pid is None else self._by_pid[pid_space, pid]
        for node in same_pid:
            if start is None or node.start in (start, None):
                node.start = node.start or start
                return node
        node = ProcessNode(pid_space, pid, start)
        same_pid.append(node)
        self._nodes.append(node)
        self._by_space[pid_space].append(node)
        return node

    def _holder_of(self, pid: object, below: ProcessNode) -> ProcessNode | None:
        """The process that had this pid as `below` started."""
        same_pid = self._by_pid.get((below.pid_space, pid), []) if type(pid) is int else []
        older = [node for node in same_pid if below.start is None or (node.start or 0) <= below.start]
        return max(older, key=lambda node: node.start or 0, default=None)

    def _add_journal(self, journal: Journal) -> None:
        process, facts = journal.process, journal.facts
        if process.pid is None and process.state != "dead":
            return  # It is being made just now.
        node = self._node(facts.pid_space, process.pid, facts.start)
        node.journals.append(journal)
        node.is_python, node.program, node.rank, node.host = True, process.name, process.rank, process.host
        node.start_time, node.peak_memory = process.start_time, process.peak_memory
        if facts.root_pid is not None and facts.root_start is not None:
            program = self._node(facts.pid_space, facts.root_pid, facts.root_start)
            self._workers_of[program].append(journal)
            if not program.journals:
                program.is_python, program.program, program.host = True, process.name, process.host

    def _add_record(self, record: ProcessRecord) -> None:
        node = self._node(record.pid_space, record.pid, record.start)
        node.record, node.count = record, record.count
        node.peak_memory = max(node.peak_memory or 0, record.peak_memory or 0) or None
        if record.cpu_user is not None:
            node.cpu_time = record.cpu_user + (record.cpu_system or 0.0)
        if not node.journals:
            node.is_python = node.is_python or record.python
            node.program, node.rank, node.host = record.program or node.program, record.rank, record.host
            node.start_time = record.start_time and record.start_time - self._clocks_ahead.get(node.pid_space, 0)

    def _add_failures(self, wrapper: ProcessNode, journal: Journal) -> None:
        """A step that fails at once may be gone before the sampler has seen it."""
        for noted in journal.facts.failures or ():
            if not isinstance(noted, dict) or _whole_number(noted.get("pid")) is None:
                continue
            node = self._node(wrapper.pid_space, noted["pid"], _whole_number(noted.get("start")))
            self._failures[node] = noted
            node.is_python = True
            if not node.journals and node.record is None:
                node.rank, node.host = _whole_number(noted.get("rank")), wrapper.host
                node.start_time = _whole_number(noted.get("start_time"))
                node.program = noted["program"] if isinstance(noted.get("program"), str) else None

    def _link(self, node: ProcessNode) -> None:
        """Each witness names other ancestors, and some of those are not the run's. The nearest that is counts."""
        if node.is_attached:
            return  # Its target may be its parent.
        if node.record is not None:
            parent = self._holder_of(node.record.parent, node)
            if parent is not None and node.record.parent_start in (parent.start, None):
                self._adopt(node, parent)
        for journal in node.journals:
            facts = journal.facts
            line = [self._holder_of(pid, node) for pid in facts.ancestors or [journal.process.parent_pid]]
            below = node
            for above in filter(None, line):
                self._adopt(below, above)
                below = above
            # `instrument run` may have adopted it before anyone looked.
            program = self._holder_of(facts.root_pid, node)
            if program is not None and program not in node.ancestors():
                node.parent = None
                self._adopt(node, program)
        if node in self._failures:
            self._adopt(node, self._holder_of(self._failures[node].get("parent"), node))

    @staticmethod
    def _adopt(node: ProcessNode, parent: ProcessNode | None) -> None:
        if node.parent is None and parent is not None and node not in (parent, *parent.ancestors()):
            node.parent = parent

    def _add_command(self, wrapper: ProcessNode, known: Mapping[str, Any]) -> None:
        pid = _whole_number(known.get("pid"))
        if pid is not None:
            command = self._node(wrapper.pid_space, pid, _whole_number(known.get("start")))
        else:
            command = self._first_child_of(wrapper) or self._node(wrapper.pid_space, None, None)
        if command is wrapper or command in wrapper.ancestors():
            return  # Only a damaged recording says so.
        command.parent, command.is_command = wrapper, True
        command.program, command.host = command.program or wrapper.program, wrapper.host
        self._commands[command] = known
        # All else below the wrapper came from its command, through processes that nobody saw.
        for node in self._by_space[wrapper.pid_space]:
            is_below = node.parent is wrapper or (node.parent is None and node in self._failures)
            if is_below and node is not command and node not in command.ancestors():
                node.parent = command

    def _first_child_of(self, wrapper: ProcessNode) -> ProcessNode | None:
        def parent_pid(node: ProcessNode) -> int | None:
            if node.journals:
                return node.journals[0].process.parent_pid
            return node.record.parent if node.record else None

        here = self._by_space[wrapper.pid_space]
        children = [node for node in here if node.parent is wrapper and parent_pid(node) == wrapper.pid]
        return min(children, key=lambda node: node.start or 0, default=None)

    # What each was for

    def _role_of(self, node: ProcessNode) -> Role:
        """Its ancestors have their roles already."""
        if node.is_wrapper:
            return Role.WRAPPER
        if node.record is not None and node.record.helper:
            return Role.HELPER
        if _is_pool_worker(node):
            return Role.WORKER
        working = (above for above in node.ancestors() if above.role in (Role.MAIN, Role.RANK, Role.WORKER))
        owner = next(working, None)
        if owner is None and _launches(node):
            return Role.LAUNCHER
        if node.rank is not None and (owner is None or owner.rank != node.rank):
            return Role.RANK
        if not node.is_python:
            return Role.OTHER_PROGRAM
        # A driver script that records nothing leaves the word to the programs that do.
        is_first_to_record = bool(node.journals) and not is_under_a_recording(node)
        return Role.MAIN if owner is None or is_first_to_record else Role.WORKER

    # How each ended

    def _judge(self, node: ProcessNode) -> None:
        known = self._own_evidence(node)
        if node in self._failures:
            known = evidence.with_failure(known, self._failures[node])
        if node.record is not None and not _has_left_the_run(node):
            known = evidence.with_sampler(known, node.record)
        if node.is_command:
            known = evidence.with_wrapper(known, self._commands[node])
        if self._outlived_the_run(node):
            known = replace(known, outlived_the_run=True)
        # What is known of the process now is about the program that it has become.
        if known.replaced and (known.state == "running" or known.exit_status is not None):
            known = replace(known, replaced=False)
        node.evidence, node.ending = known, endings.judge(known)
        seen_by_sampler = node.record.seen_time if node.record and node.record.seen_time else 0
        node.end_time = max(known.time, seen_by_sampler - known.clock_ahead)

    def _outlived_the_run(self, node: ProcessNode) -> bool:
        """Whether `instrument attach` has left, or was seen to be killed, and nobody saw this process end."""
        wrapper = next((above for above in node.ancestors() if above.is_attached), None)
        if wrapper is None or not (wrapper.evidence.exit_record or wrapper.evidence.witnessed):
            return False
        return not (node.record and node.record.ended) and not self._commands.get(node, {}).get("ended")

    def _own_evidence(self, node: ProcessNode) -> Evidence:
        if node.journal is not None:
            return evidence.of_journal(node.journal)
        known = Evidence(clock_ahead=self._clocks_ahead.get(node.pid_space, 0), folder=self._folder)
        if node.is_command and node.parent is not None:
            known = _shared_with_the_wrapper(node.parent.evidence)
            if node.parent.is_attached:  # Nothing of ours is in the process, so its silence says nothing.
                known = replace(known, notes_exits=False, notes_stops=False)
        elif node.parent is not None:
            known = replace(known, process=_surroundings(node.parent.evidence.process))
        # A live wrapper will tell how its command ended, and until then the kernel's "gone" would pass for a kill.
        if known.state != "running":
            known = evidence.with_kernel(known, node.pid_space, node.pid, node.start)
        if workers := self._workers_of.get(node):
            last_seen = max(known.time, *map(evidence.last_seen, workers))
            notes_exits = any(worker.facts.root_notes_exit for worker in workers)
            known = replace(known, time=last_seen, notes_exits=notes_exits, notes_stops=notes_exits)
            # After the kernel was asked, or one that exits in between would seem to have left no note.
            path = heartbeat.exit_path(self._folder, node.pid_space, node.pid, node.start)
            known = evidence.with_exit_note(known, path)
        return known


def _shared_with_the_wrapper(wrappers: Evidence) -> Evidence:
    """The wrapper's span and heartbeats are about its command. If it died before it could tell more, so did that."""
    return replace(wrappers, records=False, exit_record=False, failure=None, exit_status=None, records_missing=False)


def _surroundings(above: Process) -> Process:
    """What holds for every process of a job."""
    around = Process("", scheduler=above.scheduler, job_id=above.job_id)
    facts_of(around).time_limit_at = facts_of(above).time_limit_at
    return around


def _is_pool_worker(node: ProcessNode) -> bool:
    if node.journal is not None and (node.journal.process.worker or node.journal.facts.root_pid is not None):
        return True
    record = node.record
    is_fork_of_the_job = node.parent is not None and node.parent.is_python and not node.parent.is_wrapper
    return record is not None and record.python and (record.spawned or (record.forked and is_fork_of_the_job))


def _launches(node: ProcessNode) -> bool:
    if node.journals:
        return False
    below = node.walk()[1:]
    if not node.is_python:
        return any(each.is_python or each.rank != node.rank for each in below)
    return any(_has_a_rank_of_its_own(each, node) and not _is_pool_worker(each) for each in below)


def _has_a_rank_of_its_own(node: ProcessNode, above: ProcessNode) -> bool:
    """With one rank on each node, torchrun gives it the same number that `srun` gave torchrun."""
    if node.rank not in (None, above.rank):
        return True
    return bool(node.record and above.record and node.record.under_torchrun and not above.record.under_torchrun)


def is_under_a_recording(node: ProcessNode) -> bool:
    """Whether a process of the job above it has a journal."""
    return any(above.journals and not above.is_wrapper for above in node.ancestors())


def _has_left_the_run(node: ProcessNode) -> bool:
    """It went on with other work, as an engine's worker does, so its end is no longer the run's affair."""
    if node.journal is None:
        return False
    facts = node.journal.facts
    return bool(facts.exited) and facts.cpu_time is None and facts.exit_status is None
