"""A run by rank, host or worker: how the work was balanced, and who held the others up."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from instrument._analysis import totals
from instrument._analysis.stragglers import spans, stacks, straggler
from instrument._analysis.stragglers.straggler import By, Comparison, Straggler, Where
from instrument._analysis.summary import Summary
from instrument._journal.model import Process, facts_of
from instrument._journal.usage import Usage
from instrument._recording.processes import ProcessNode, Role
from instrument._recording.stacks import tracks
from instrument._recording.table import Table

MOST_SPANS_TO_COMPARE = 150_000
"""Comparing spans takes a row for each, so in a larger run that waits to be asked for."""


class Group(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    """Its engine tasks, or where the run has none its outermost spans. 0 for one that is known by its stacks."""
    busy: float | None
    """Seconds in which at least one of those ran, or else in which it was not waiting for others."""
    idle: float | None
    """The rest of the time from the first group's start to the last one's end."""
    usage: Usage | None
    line: Where | None = None
    """Where one that is known by its stacks spent most time."""


class Balance(NamedTuple):
    by: By
    groups: list[Group]
    straggler: Straggler | None
    doubt: str = ""
    """Why it is not known whether there is a straggler. With neither, none stands out."""
    compared_for: float | None = None
    """The seconds at the end of the run in which stacks were compared, if that is not all of it."""


def host_names(processes: Iterable[Process]) -> dict[str, str]:
    """By process id. Hosts that share a name are told apart by their boot and pid namespace."""
    spaces: dict[str, dict[object, int]] = defaultdict(dict)
    ordered = sorted(processes, key=lambda process: (facts_of(process).shift != 0, process.start_time or 0))
    for process in ordered:
        known = spaces[process.host or "?"]
        known.setdefault(facts_of(process).pid_space, len(known) + 1)
    return {
        process.id: host + (f" #{spaces[host][facts_of(process).pid_space]}" if len(spaces[host]) > 1 else "")
        for process in ordered
        for host in [process.host or "?"]
    }


def _members(summary: Summary, by: By) -> dict[str, list[int]]:
    table, hosts = summary.table, host_names(summary.processes)
    members: dict[str, list[int]] = defaultdict(list)
    for process, rows in table.rows_by_process.items():
        if not summary.tree.is_the_jobs(process) or (by == "rank" and not _is_a_rank(summary, process)):
            continue
        name = {"rank": str(process.rank), "host": hosts[process.id]}.get(by)
        if name is not None or not table.engine_tasks:
            members[name or process.worker or f"{hosts[process.id]} pid {process.pid}"] += rows
            continue
        for row in rows:
            if (task := table.engine_tasks.get(row)) is not None:
                members[task.worker or process.worker or f"{hosts[process.id]} pid {process.pid}"].append(row)
    return dict(sorted(members.items(), key=lambda item: [*_natural(item[0])]))


def _is_a_rank(summary: Summary, process: Process) -> bool:
    node = summary.tree.node_of(process)
    return process.rank is not None if node is None else node.is_rank


def _natural(text: str) -> Iterator[tuple[int, str]]:
    return ((len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", text))


def _outermost(summary: Summary, rows: list[int]) -> list[int]:
    table, inside = summary.table, set(rows)
    if table.engine_tasks:
        return [row for row in rows if row in table.engine_tasks]
    return [row for row in rows if summary.row_of.get(table.parents[row]) not in inside]


def _outermost_tasks(summary: Summary, rows: list[int]) -> Iterator[int]:
    """Those with no task of the group above them, so that nothing counts twice."""
    table = summary.table
    tasks = {row for row in rows if row in (table.engine_tasks or table.tasks)}
    for row in tasks:
        above: int | None = row
        for _ in range(summary.nodes[row].depth):
            above = None if above is None else summary.row_of.get(table.parents[above])
            if above in tasks and row not in table.engine_tasks:
                break
        else:
            yield row


def covered(table: Table, rows: Iterable[int]) -> float:
    """Seconds in which at least one of these spans ran."""
    total = reached = 0
    for row in sorted(rows, key=table.starts.__getitem__):
        total += max(0, table.ends[row] - max(reached, table.starts[row]))
        reached = max(reached, table.ends[row])
    return total / 1e9


def balance(summary: Summary, by: By) -> Balance:
    """Stacks say more than spans, so they are asked first. An engine's tasks are compared as spans alone."""
    of_spans = _by_spans(summary, by)
    if summary.engine_tasks:
        return of_spans
    of_stacks = _BY_STACKS[by](summary)
    groups = _joined(of_spans.groups, of_stacks.groups)
    found = of_stacks.straggler or of_spans.straggler
    if found is not None or not of_stacks.doubt:
        return of_stacks._replace(groups=groups, straggler=found, doubt="")
    # Spans can clear the groups only where all have some, and stacks saw nothing of them.
    has_no_stacks = all(group.busy is None for group in of_stacks.groups)
    if has_no_stacks and len(of_spans.groups) == len(groups) > 1:
        return of_spans
    return of_stacks._replace(groups=groups)


def _joined(of_spans: list[Group], of_stacks: list[Group]) -> list[Group]:
    """Those of the spans if all have some, with what only the stacks and the list of processes know."""
    if len(of_spans) < len(of_stacks):
        return of_stacks
    known = {group.name: group for group in of_stacks}
    joined = []
    for group in of_spans:
        other = known.get(group.name, group)
        joined.append(group._replace(usage=group.usage or other.usage, line=other.line))
    return joined


def stragglers(summary: Summary, *, every_span: bool) -> list[Straggler]:
    """Those that a report names without being asked: among ranks, and among workers."""
    by_stacks = stacks.of(summary)
    may_read_spans = every_span or summary.count - summary.dropped <= MOST_SPANS_TO_COMPARE
    if summary.engine_tasks:
        found = [_by_spans(summary, "worker").straggler] if may_read_spans else []
        return list(filter(None, found))
    of_ranks = by_stacks.among_ranks.straggler
    ranks_with_spans = {node.rank for node in summary.tree.nodes if node.is_rank and node.journals}
    if of_ranks is None and may_read_spans and len(ranks_with_spans) > 1:
        of_ranks = _by_spans(summary, "rank").straggler
    return list(filter(None, [of_ranks or by_stacks.among_workers.straggler]))


def _by_spans(summary: Summary, by: By) -> Balance:
    table, members = summary.table, _members(summary, by)
    outermost = {name: found for name, rows in members.items() if (found := _outermost(summary, rows))}
    first = min((table.starts[row] for rows in outermost.values() for row in rows), default=0)
    window = (max((table.ends[row] for rows in outermost.values() for row in rows), default=0) - first) / 1e9
    groups = []
    for name, rows in outermost.items():
        usages = [usage for row in _outermost_tasks(summary, members[name]) if (usage := table.usage(row))]
        busy = covered(table, rows)
        groups.append(Group(name, len(rows), busy, max(0.0, window - busy), totals.combine(usages) if usages else None))
    if by == "worker" and table.engine_tasks:
        unused = {process.worker for process in summary.processes if process.worker} - outermost.keys()
        groups += [Group(name, 0, 0.0, window, None) for name in sorted(unused)]
    return Balance(by, groups, *spans.compare(summary, by, {name: members[name] for name in outermost}, window))


# Groups that need no span


def _ranks_by_stacks(summary: Summary) -> Balance:
    by_stacks = stacks.of(summary)
    found = by_stacks.among_ranks.straggler
    window = tracks.length([track for rank in by_stacks.ranks for track in rank.mains])
    groups = []
    for rank in by_stacks.ranks:
        busy = rank.busy_time(found and found.waiting_at) if rank.mains else None
        idle = None if busy is None else max(0.0, window - busy)
        groups.append(Group(str(rank.number), 0, busy, idle, _usage(rank.nodes), straggler.main_line(rank.totals)))
    return _balance(summary, "rank", groups, by_stacks.among_ranks)


def _hosts_by_stacks(summary: Summary) -> Balance:
    """A host is as busy as its ranks are on average, and is the straggler if all the slow ranks are its own."""
    names = host_names(summary.processes)
    nodes: dict[str, list[ProcessNode]] = defaultdict(list)
    for node in summary.tree.nodes:
        if node.role is not Role.WRAPPER and (journal := node.nearest_journal()) is not None:
            nodes[names[journal.process.id]].append(node)
    of_ranks = _ranks_by_stacks(summary)
    by_number = {group.name: group for group in of_ranks.groups}
    ranks = {host: {node.rank for node in here if node.is_rank} for host, here in nodes.items()}
    groups = []
    for host in sorted(nodes, key=lambda name: [*_natural(name)]):
        own = [by_number[str(rank)] for rank in ranks[host]]
        busy, idle = _mean([group.busy for group in own]), _mean([group.idle for group in own])
        groups.append(Group(host, 0, busy, idle, _usage(nodes[host], with_descendants=False)))
    if sum(map(bool, ranks.values())) < 2:
        doubt = "the run has only one host" if len(nodes) < 2 else "they run no ranks, and have no spans in common"
        return Balance("host", groups, None, doubt)
    found = of_ranks.straggler
    slow = [host for host in nodes if found and ranks[host] & set(found.ranks)]
    on_one_host = found._replace(by="host", names=(slow[0],)) if found and len(slow) == 1 else None
    return _balance(summary, "host", groups, Comparison(on_one_host, of_ranks.doubt))


def _workers_by_stacks(summary: Summary) -> Balance:
    by_stacks = stacks.of(summary)
    groups = []
    for pool in by_stacks.pools:
        busy = [stretch for worker in pool for stretch in worker.busy]
        if not busy or not pool[0].track.is_main:
            continue
        window = (max(end for _, end, _ in busy) - min(start for start, _, _ in busy)) / 1e9
        for worker in pool:
            line = straggler.main_line(worker.busy_totals)
            groups.append(
                Group(worker.name, 0, worker.busy_time, window - worker.busy_time, _usage([worker.node]), line)
            )
    found = by_stacks.among_workers
    if not (groups or found.straggler or found.doubt):
        found = Comparison(doubt="no stacks were read of a pool with several workers")
    return _balance(summary, "worker", sorted(groups, key=lambda group: [*_natural(group.name)]), found)


_BY_STACKS: dict[By, Callable[[Summary], Balance]] = {
    "rank": _ranks_by_stacks,
    "host": _hosts_by_stacks,
    "worker": _workers_by_stacks,
}


def _balance(summary: Summary, by: By, groups: list[Group], found: Comparison) -> Balance:
    return Balance(by, groups, found.straggler, found.doubt, stacks.of(summary).partial_period)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _usage(nodes: Sequence[ProcessNode], *, with_descendants: bool = True) -> Usage:
    """The CPU of these processes together, and the peak of the largest."""
    every = [each for node in nodes for each in node.walk()] if with_descendants else nodes
    times = [node.cpu_time for node in every if node.cpu_time is not None]
    peak = max((node.peak_memory for node in every if node.peak_memory), default=None)
    return Usage(cpu_time=sum(times) if times else None, peak_memory=peak)
