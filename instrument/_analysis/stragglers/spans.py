"""Finds the rank, host or worker that takes longer than the others in one path of spans."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.stragglers.straggler import MATTERS, SLOWER, By, Comparison, Straggler, noticeable
from instrument._analysis.summary import Node, Summary
from instrument._recording.table import Table
from instrument._remote.states import State

_ENOUGH_TASKS = 3
_BLOCKED = State.LOCK, State.PIPE, State.SOCKET

_Calls = Mapping[str, list[int]]
"""The rows of one path, by the name of the group that made them."""


def compare(summary: Summary, by: By, members: Mapping[str, list[int]], window: float) -> Comparison:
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
    # An engine's workers take their tasks from it, and do not wait for each other inside them.
    waits = [] if table.engine_tasks else [node for node in calls if _is_wait(summary, node, calls[node], window)]
    found, has_compared = [], False
    for node in summary.root.walk():
        # Where ranks wait, a path that only one of them has, such as a checkpoint, may be what they wait for.
        if len(times.get(node, ())) < (1 if waits else 2) or node in waits:
            continue
        each = _time_of_a_call(table, times[node], calls[node])
        if not each:
            continue
        has_compared = True
        slowest = max(each, key=each.__getitem__)
        count, others = len(calls[node][slowest]), [time for name, time in each.items() if name != slowest]
        seconds, typical = each[slowest] * count, statistics.median(others or [0]) * count
        # On a crowded machine chance decides which gets least of a CPU, so all of that wait may be the slowest one's.
        # The median of an engine's many tasks is proof against chance.
        needed = seconds if table.engine_tasks else seconds - _states(summary, node).get(State.RUNNABLE, 0.0)
        if needed > typical * SLOWER and needed - typical > noticeable(window):
            share = min(1.0, (seconds - typical) / (summary.duration or 1.0))
            found.append(Straggler(by, (slowest,), seconds, typical, share, len(members) - 1, node.path))
    if found:
        return Comparison(max(found, key=lambda one: one.seconds - one.typical))
    uneven = [node for node in waits if _spread(times[node].values()) / 1e9 > noticeable(window)]
    if uneven:
        return Comparison(doubt=f"they wait for each other in {units.path(uneven[0].path[-2:])}, but no span shows why")
    return Comparison(doubt="" if has_compared else "they have too few spans in common")


def _time_of_a_call(table: Table, self_times: Mapping[str, int], calls: _Calls) -> dict[str, float]:
    """An engine gives a slow worker fewer tasks, so groups are compared on what each would take for as many calls."""
    if not table.engine_tasks:
        return {name: max(0, time) / 1e9 / len(calls[name]) for name, time in self_times.items()}
    # One slow call says nothing of the worker that happened to get it.
    enough = {name: rows for name, rows in calls.items() if len(rows) >= _ENOUGH_TASKS}
    if len(enough) < 2:
        return {}
    return {name: statistics.median_low(map(table.duration, rows)) for name, rows in enough.items()}


def _spread(values: Iterable[int]) -> int:
    listed = list(values)
    return max(listed) - min(listed)


def _states(summary: Summary, node: Node) -> dict[State | None, float]:
    """The seconds of all its threads in each state."""
    seconds: dict[State | None, float] = defaultdict(float)
    for sample in functions.of(summary).by_path.get(node, ()):
        seconds[sample.state] += sample.wall
    return seconds


def _is_wait(summary: Summary, node: Node, calls: _Calls, window: float) -> bool:
    """Groups that wait for each other in a span enter it at different times, and leave it together.

    In work it is the other way round. Where the times show neither, the states of its threads decide.
    """
    table = summary.table
    entering = leaving = 0
    for together in zip(*(sorted(rows, key=table.starts.__getitem__) for rows in calls.values()), strict=False):
        entering += _spread(table.starts[row] for row in together)
        leaving += _spread(table.ends[row] for row in together)
    if entering > 2 * leaving and entering / 1e9 > window * MATTERS:
        return True
    if leaving >= 2 * entering:
        return False
    states = _states(summary, node)
    return sum(states.get(state, 0.0) for state in _BLOCKED) > sum(states.values()) / 2
