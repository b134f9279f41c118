"""Puts the spans of hosts whose clocks differ into an order that can have happened.

Each host stamps its spans by its own wall clock, and a host is moved only when its times are impossible: a span
began before its parent on another host, or an engine's tasks began after the program that submitted them ended.
"""

from __future__ import annotations

from collections import defaultdict

from instrument._journal.model import Process
from instrument._recording.table import Table

Clock = tuple[object, object]
# Less than this is within what clock synchronization promises, and not worth a remark.
_NOTICEABLE = 1_000_000


def _clock(process: Process) -> Clock:
    return process.host, process._fact("pid_space", "str")


def align(table: Table, row_of: dict[int, int]) -> dict[str, int]:
    """Shift the times in `table`, and return the shift of each process that was moved."""
    stretches: dict[Clock, list[tuple[Process, range]]] = defaultdict(list)
    for process, rows in table.stretches:
        stretches[_clock(process)].append((process, rows))
    if len(stretches) < 2:
        return {}
    # For each clock, the spans on other clocks whose parents are on it.
    below: dict[Clock, dict[Clock, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    clock_of = {span_id: _clock(table.process(row)) for span_id, row in row_of.items()}
    for clock, own in stretches.items():
        for row in (row for _, rows in own for row in rows):
            if clock_of.get(parent := table.parents[row], clock) != clock:
                below[clock_of[parent]][clock].append((row_of[parent], row))
    followers = {clock for children in below.values() for clock in children}
    settled = [clock for clock in stretches if clock not in followers] or [next(iter(stretches))]
    shifts: dict[str, int] = {}
    for leader in settled:
        for clock, pairs in below[leader].items():
            if clock in settled:
                continue
            settled.append(clock)
            if shift := _shift(table, pairs, stretches[leader]):
                for process, rows in stretches[clock]:
                    shifts[process.id] = shift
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
