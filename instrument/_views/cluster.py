"""The report's sections on ranks, hosts, workers and an engine's tasks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from instrument import _units as units
from instrument._analysis.cluster import Cluster
from instrument._analysis.groups import Balance, Group, covered
from instrument._analysis.summary import Summary
from instrument._findings import stragglers
from instrument._findings.cells import shorten
from instrument._journal.usage import Usage
from instrument._units import plural, printable
from instrument._views.screen import Cell, Screen

_MOST_ROWS, _MOST_NAMED = 12, 3


def show_balance(balance: Balance, summary: Summary, screen: Screen, *, tasks: bool, full: bool) -> None:
    groups = balance.groups if full else _worth_a_row(balance)
    screen.line()
    if not groups and balance.straggler is None:
        advice = "To compare them, put @monitored on the function that they run."
        screen.paragraph(f"No {balance.by} recorded a span, and {balance.doubt or 'stacks show none'}. {advice}")
        return
    if groups:
        _groups(balance, groups, screen, tasks=tasks)
        for line in stragglers.main_lines(balance, summary)[:_MOST_NAMED]:
            screen.paragraph(line, indent="  ")
    if len(groups) < len(balance.groups):
        screen.line(f"… the most and least busy of {len(balance.groups):,}; --full shows them all", "dim")
    if balance.straggler is not None:
        screen.paragraph(stragglers.conclusion(balance), "yellow", indent="  ")
    elif not tasks:
        screen.paragraph(stragglers.conclusion(balance), "dim", indent="  ")


def _worth_a_row(balance: Balance) -> list[Group]:
    if len(balance.groups) <= _MOST_ROWS:
        return balance.groups
    ranked = sorted(balance.groups, key=lambda group: group.busy or 0.0)
    kept = {group.name for group in ranked[: _MOST_ROWS // 2] + ranked[-_MOST_ROWS // 2 :]}
    if balance.straggler is not None:
        kept.add(balance.straggler.names[0])
    return [group for group in balance.groups if group.name in kept]


def _groups(balance: Balance, groups: Sequence[Group], screen: Screen, *, tasks: bool) -> None:
    has_counts = tasks or any(group.count for group in groups)
    headings: list[str] = [balance.by, "busy", "idle", "CPU", "peak memory"]
    if has_counts:
        headings.insert(1, "tasks" if tasks else "spans")
    rows: list[list[Cell]] = []
    for group in groups:
        usage = group.usage or Usage()
        idle = None if group.busy is None or group.idle is None else group.idle / ((group.busy + group.idle) or 1)
        row: list[Cell] = [printable(group.name), units.duration(group.busy), units.percent(idle)]
        row += [units.duration(usage.cpu_time), units.peak(usage.peak_memory, usage.peak_exact)]
        if has_counts:
            row.insert(1, f"{group.count:,}")
        rows.append(row)
    screen.table(headings, rows)


def show(cluster: Cluster, summary: Summary, screen: Screen, *, workers: bool, full: bool) -> None:
    table = summary.table
    functions = cluster.functions if full else cluster.functions[:_MOST_ROWS]
    screen.line()
    screen.table(
        ["function", "tasks", "total", "median", "CPU", "peak", "results"],
        [
            [
                printable(function.name),
                f"{function.calls:,}",
                *map(units.duration, (function.total_time, function.median_time, function.cpu_time)),
                *map(units.size, (function.peak_memory, function.result_size)),
            ]
            for function in functions
        ],
    )
    if len(functions) < len(cluster.functions):
        screen.line(f"… {len(cluster.functions) - len(functions):,} more; --full shows them", "dim")
    if any(function.peak_memory is None for function in functions):
        screen.line("A peak is shown only for tasks that had their process to themselves.", "dim")
    if workers:
        show_balance(cluster.workers, summary, screen, tasks=True, full=full)

    def listed(title: str, entries: Sequence[tuple[int, str]]) -> None:
        for at, (row, figure) in enumerate(entries[: None if full else _MOST_NAMED]):
            task = table.engine_tasks[row]
            name = task.id if table.names[row] in task.id else f"{table.names[row]} {task.id}"
            screen.line(f"{'' if at else title:<14}{figure:>9}  {shorten(printable(name), screen.width - 25)}")

    screen.line()
    listed("Slowest", [(row, units.duration(table.duration(row))) for row in cluster.slowest])
    listed("Largest peak", [(row, units.size((table.usage(row) or Usage()).peak_memory)) for row in cluster.largest])
    if not cluster.largest:
        listed(
            "Largest result",
            [(row, units.size(table.engine_tasks[row].result_size)) for row in cluster.largest_results],
        )
    listed(
        "Stragglers",
        [(row, f"{table.duration(row) / (median or 1e-9):,.0f}× usual") for row, median in cluster.stragglers],
    )
    if retries := sum(function.retries for function in cluster.functions):
        screen.line(f"{'Retries':<14}{retries:>9,}")
    _critical_path(cluster, summary, screen)


def _critical_path(cluster: Cluster, summary: Summary, screen: Screen) -> None:
    table, path = summary.table, cluster.critical_path
    elapsed = max(map(table.ends.__getitem__, table.engine_tasks)) - min(
        map(table.starts.__getitem__, table.engine_tasks)
    )
    steps = []
    for name, same in groupby(path, key=table.names.__getitem__):
        rows = list(same)
        times = f" ×{len(rows):,}" if len(rows) > 1 else ""
        steps.append(f"{shorten(printable(name), 30)}{times} ({units.duration(sum(map(table.duration, rows)))})")
    if len(steps) > 8:
        steps[4:-3] = ["…"]
    screen.line()
    screen.paragraph(
        f"Critical path: {units.duration(covered(table, path))} of {units.duration(elapsed / 1e9)}, through "
        f"{plural(len(path), 'task')}: {' → '.join(steps)}",
        indent="  ",
    )
