"""A run by rank, host or worker: how the work was balanced, and who held the others up."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from instrument._analysis import totals
from instrument._analysis.summary import Node, Summary
from instrument._journal.model import Process, facts_of
from instrument._journal.usage import Usage
from instrument._recording.table import Table

By = Literal["rank", "host", "worker"]

# Those who are on time spend longest in these: they are waiting for the straggler.
_WAITING = re.compile(r"wait|barrier|sync|all.?reduce|all.?gather|broadcast|idle", re.IGNORECASE)
_SLOWER, _MATTERS = 1.2, 0.05
_ENOUGH_TASKS = 3


class Group(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    """Its engine tasks, or where the run has none its outermost spans."""
    busy: float
    """Seconds in which at least one of those ran."""
    idle: float
    """The rest of the time from the first group's start to the last one's end."""
    usage: Usage | None


class Straggler(NamedTuple):
    group: str
    path: tuple[str, ...]
    seconds: float
    typical: float
    """The median of the other groups."""


class Balance(NamedTuple):
    by: By
    groups: list[Group]
    straggler: Straggler | None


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
        if not summary.tree.is_the_jobs(process) or (by == "rank" and process.rank is None):
            continue
        name = {"rank": str(process.rank), "host": hosts[process.id]}.get(by)
        if name is not None or not table.engine_tasks:
            members[name or process.worker or f"{hosts[process.id]} pid {process.pid}"] += rows
            continue
        for row in rows:
            if (task := table.engine_tasks.get(row)) is not None:
                members[task.worker or process.worker or f"{hosts[process.id]} pid {process.pid}"].append(row)
    return dict(sorted(members.items(), key=lambda item: [*_natural(item[0])]))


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
    return Balance(by, groups, _straggler(summary, by, {name: members[name] for name in outermost}, window))


def noticeable(window: float, share: float = _MATTERS) -> float:
    """The least delay that matters to a run this long. Imports, collections and a busy host cause smaller ones."""
    return max(0.1, min(1.0, window / 5), window * share)


def _is_wait(table: Table, calls: Iterable[list[int]], window: float) -> bool:
    """Groups that wait for each other in a span enter it at different times, and leave it together."""
    entering = leaving = 0
    for together in zip(*(sorted(rows, key=table.starts.__getitem__) for rows in calls), strict=False):
        starts, ends = [table.starts[row] for row in together], [table.ends[row] for row in together]
        entering += max(starts) - min(starts)
        leaving += max(ends) - min(ends)
    return entering > 2 * leaving and entering / 1e9 > window * _MATTERS


def _straggler(summary: Summary, by: By, members: dict[str, list[int]], window: float) -> Straggler | None:
    """Ranks that wait for each other all take equally long, so compare them path by path, by self time."""
    table = summary.table
    times: dict[Node, Counter[str]] = defaultdict(Counter)
    calls: dict[Node, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, rows in members.items():
        inside = set(rows)
        for row in rows:
            if table.engine_tasks and row not in table.engine_tasks:
                continue
            took = table.ends[row] - table.starts[row]
            times[summary.nodes[row]][name] += took
            calls[summary.nodes[row]][name].append(row)
            if not table.engine_tasks and (above := summary.row_of.get(table.parents[row], -1)) in inside:
                times[summary.nodes[above]][name] -= took
    waits = {node for node, rows in calls.items() if by == "rank" and _is_wait(table, rows.values(), window)}
    found = []
    for node in summary.root.walk():
        # Where ranks wait, a path that only one of them has, such as a checkpoint, may be what they wait for.
        if len(times.get(node, ())) < (1 if waits else 2) or node in waits or _WAITING.search(node.name):
            continue
        # An engine gives a slow worker fewer tasks, so compare what each would take for as many calls.
        each = {name: max(0, time) / 1e9 / len(calls[node][name]) for name, time in times[node].items()}
        if table.engine_tasks:
            # One slow call says nothing of the worker that happened to get it.
            enough = {name: rows for name, rows in calls[node].items() if len(rows) >= _ENOUGH_TASKS}
            each = {name: statistics.median_low(map(table.duration, rows)) for name, rows in enough.items()}
            if len(each) < 2:
                continue
        slowest = max(each, key=each.__getitem__)
        count, others = len(calls[node][slowest]), [time for name, time in each.items() if name != slowest]
        seconds, typical = each[slowest] * count, statistics.median(others or [0]) * count
        if seconds > typical * _SLOWER and seconds - typical > noticeable(window):
            found.append(Straggler(slowest, node.path, seconds, typical))
    most = max((one.seconds - one.typical for one in found), default=0)
    # Two ranks mirror each other: one works longer, and the other then waits as much longer. Work comes first.
    return next((one for one in found if one.seconds - one.typical > most * 0.6), None)
