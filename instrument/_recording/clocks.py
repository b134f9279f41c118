"""The one correction for hosts whose clocks differ. It is applied as a journal is read, so all readers agree.

Where an engine's connection measured a host's clock, its note is subtracted. Beyond that a host is moved only when
its times are impossible: a span began before its parent on another host, or an engine's tasks began after the
program that submitted them ended.
"""

from __future__ import annotations

from collections import defaultdict

from instrument._journal import layout
from instrument._journal.model import Process, facts_of
from instrument._recording.table import Table

Clock = tuple[object, object]
Shifts = dict[Clock, int]
"""Nanoseconds to add to the times of each clock."""
# Less than this is within what clock synchronization promises, and not worth a remark.
_NOTICEABLE = 1_000_000


def clock_of(process: Process) -> Clock:
    return process.host, facts_of(process).pid_space


def ahead(folder: str, process: Process) -> int:
    """The nanoseconds to subtract from a process's times."""
    space = facts_of(process).pid_space or ""
    noted = layout.read_json(layout.clock_path(folder, space)).get("ahead") if space.isalnum() else 0
    return (noted if type(noted) is int and abs(noted) < 1 << 62 else 0) - facts_of(process).shift


def infer(table: Table) -> Shifts:
    """The shifts that make the times in `table` possible. The table is changed on the way."""
    row_of = table.rows_of_parents()
    stretches: dict[Clock, list[tuple[Process, range]]] = defaultdict(list)
    for process, rows in table.stretches:
        stretches[clock_of(process)].append((process, rows))
    # For each clock, the spans on other clocks whose parents are on it.
    below: dict[Clock, dict[Clock, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    clocks = {span_id: clock_of(table.process(row)) for span_id, row in row_of.items()}
    for clock, own in stretches.items():
        for row in (row for _, rows in own for row in rows):
            if clocks.get(parent := table.parents[row], clock) != clock:
                below[clocks[parent]][clock].append((row_of[parent], row))
    followers = {clock for children in below.values() for clock in children}
    settled = [clock for clock in stretches if clock not in followers] or list(stretches)[:1]
    shifts: Shifts = {}
    for leader in settled:
        for clock, pairs in below[leader].items():
            if clock in settled:
                continue
            settled.append(clock)
            if shift := _shift(table, pairs, stretches[leader]):
                shifts[clock] = shift
                for _, rows in stretches[clock]:
                    for row in rows:
                        table.starts[row] = min(max(0, table.starts[row] + shift), 1 << 62)
                        table.ends[row] = min(max(0, table.ends[row] + shift), 1 << 62)
    return shifts


def _shift(table: Table, pairs: list[tuple[int, int]], leader: list[tuple[Process, range]]) -> int:
    """The least shift that starts every child after its parent, if the times as they stand are impossible."""
    least = max(table.starts[parent] - table.starts[child] for parent, child in pairs)
    if least > _NOTICEABLE:
        return least
    tasks = [child for _, child in pairs if child in table.engine_tasks]
    if tasks and all(process.state in ("exited", "dead") for process, _ in leader):
        over = max(table.ends[row] for _, rows in leader for row in rows)
        parents_enclose = all(
            table.ends[parent] - table.starts[parent] >= table.ends[child] - table.starts[child]
            for parent, child in pairs
        )
        if parents_enclose and min(table.starts[row] for row in tasks) > over:
            return least
    return 0
