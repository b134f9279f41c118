"""Single calls as columns: under a hundred bytes for a plain span, so that millions fit in memory."""

from __future__ import annotations

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from instrument._journal import decode, engine, format, segments, usage
from instrument._journal.model import Mark, Process, Span, head_of
from instrument._journal.usage import Usage

if TYPE_CHECKING:
    from instrument._recording.scan.totals import Node

NUMBER_COLUMNS = 8
FAILED = 1 << 8
"""In the column `flags`, above those of the begin record."""
_MOST_FAILED = 1000
_ENGINE_KEY = engine.NAME.encode()


class RowOptions(NamedTuple):
    """What a table has beyond what every view needs."""

    most_marks: int = 0
    edges: bool = False
    """The counters that a task read as it began and ended. They are most of a task's bytes."""
    slices: bool = False
    """Beside the table, the stacks in slices of time: see `Summary.slices`."""


class Detail(NamedTuple):
    """What the columns do not say of a span."""

    records: bytes | Span
    """Its begin record and notes. A span that did not end is here whole, since no record says what became of it."""
    usage: bytes | None = None
    """A task's usage record."""
    rare_path: tuple[str, ...] | None = None
    """Its own path, if its node stands for many rare ones."""


class EngineTask(NamedTuple):
    """One try of a task that Dask, Ray or Parsl ran."""

    id: str
    attempt: int
    dependencies: tuple[str, ...]
    result_size: int | None
    worker: str | None


def engine_task(span: Span) -> EngineTask | None:
    if _ENGINE_KEY not in span._encoded and engine.NAME not in span._notes.attributes:
        return None
    found = span.attributes
    attempt, size, worker = found.get(engine.TRY), found.get(engine.RESULT_SIZE), found.get(engine.WORKER)
    dependencies = found.get(engine.DEPENDENCIES)
    return EngineTask(
        str(found.get(engine.TASK_ID, f"{span.span_id:016x}")),
        attempt if isinstance(attempt, int) else 0,
        tuple(map(str, dependencies)) if isinstance(dependencies, tuple) else (),
        size if isinstance(size, int) else None,
        worker if isinstance(worker, str) else None,
    )


class Table:
    """Row `i` of each column describes one span. The scanner gives the rows in the order that the spans ended.

    Times are whole, even where a window cuts a span. The indexes, such as `errors`, are made on first use, so add all
    the rows before asking for one.
    """

    def __init__(
        self,
        numbers: Sequence[array[int]] = (),
        nodes: Iterable[Node] = (),
        processes: Iterable[Process] = (),
        details: Iterable[Detail | bytes | None] = (),
        marks: Iterable[Mark] = (),
    ) -> None:
        self.numbers = list(numbers) or [array("Q") for _ in range(NUMBER_COLUMNS)]
        self.ids, self.parents, self.trace_highs, self.trace_lows = self.numbers[:4]
        """A parent of 0 stands for none."""
        self.starts, self.ends, self.threads, self.flags = self.numbers[4:]
        """A thread is a key of `Process.threads`."""
        self.nodes = list(nodes)
        self.processes = list(processes)
        self.details = list(details)
        """None for a span with no attributes or notes. Bytes stand for a `Detail` that has only `records`."""
        self.marks = list(marks)

    def __len__(self) -> int:
        return len(self.nodes)

    # Making one table from others

    def append(self, span: Span, node: Node, rare_path: tuple[str, ...] | None = None) -> None:
        high, low, parent, flags, _ = head_of(span)
        if span.status == "error":
            flags |= FAILED
        values = span.span_id, parent, high, low, span.start_time, span.end_time, span.thread % 2**64, flags
        for column, value in zip(self.numbers, values, strict=True):
            column.append(value)
        self.nodes.append(node)
        self.processes.append(span.process)
        self.details.append(Detail(span, None, rare_path))

    def extend(self, other: Table) -> None:
        for column, more in zip(self.numbers, other.numbers, strict=True):
            column.extend(more)
        self.nodes += other.nodes
        self.processes += other.processes
        self.details += other.details
        self.marks += other.marks

    def select(self, rows: Sequence[int]) -> Table:
        """A table of these rows, in this order."""
        return Table(
            [array("Q", map(column.__getitem__, rows)) for column in self.numbers],
            map(self.nodes.__getitem__, rows),
            map(self.processes.__getitem__, rows),
            map(self.details.__getitem__, rows),
            self.marks,
        )

    def move_to(self, node_of: Callable[[Node], Node], process_of: Callable[[Process], Process]) -> None:
        """Make the rows refer to the nodes and processes of another walk."""
        nodes = {node: node_of(node) for node in set(self.nodes)}
        if any(new.is_rare for new in nodes.values()):
            for row, node in enumerate(self.nodes):
                if nodes[node].is_rare:
                    self.details[row] = self._with_own_path(row)
        self.nodes = list(map(nodes.__getitem__, self.nodes))
        processes = {process: process_of(process) for process in {*self.processes, *(m.process for m in self.marks)}}
        self.processes = list(map(processes.__getitem__, self.processes))
        self.marks = [mark._replace(process=processes[mark.process]) for mark in self.marks]
        for span in self._whole_spans().values():
            span.process = processes[span.process]

    def _with_own_path(self, row: int) -> Detail:
        detail = self.detail(row) or Detail(b"")
        return detail._replace(rare_path=self.path(row))

    # One row

    def detail(self, row: int) -> Detail | None:
        found = self.details[row]
        return Detail(found) if isinstance(found, bytes) else found

    def path(self, row: int) -> tuple[str, ...]:
        found = self.details[row]
        return found.rare_path if isinstance(found, Detail) and found.rare_path else self.nodes[row].path

    def process(self, row: int) -> Process:
        return self.processes[row]

    def duration(self, row: int) -> float:
        return (self.ends[row] - self.starts[row]) / 1e9

    def usage(self, row: int) -> Usage | None:
        found = self.details[row]
        if not isinstance(found, Detail):
            return None
        if isinstance(found.records, Span):
            return found.records.usage
        if found.usage is None:
            return None
        return usage.from_numbers(format.parse_numbers(segments.parse(found.usage).payload, len(usage.FIELDS)))

    def span(self, row: int) -> Span:
        records, used, _ = self.detail(row) or (b"", None, None)
        if isinstance(records, Span):
            return records
        process, thread, start, end = self.processes[row], self.threads[row], self.starts[row], self.ends[row]
        if records:
            offset = start - format.HEAD.unpack_from(records)[3]
            return decode.whole_span(records + (used or b""), process, thread, offset, end)
        head = self.ids[row], self.parents[row], self.trace_highs[row], self.trace_lows[row], self.flags[row] % FAILED
        return decode.plain_span(self.names[row], head, process, thread, start, end)

    # Indexes

    @functools.cached_property
    def names(self) -> list[str]:
        names = list(map(attrgetter("name"), self.nodes))
        for row, path in self.rare_paths.items():
            names[row] = path[-1]
        return names

    @functools.cached_property
    def detailed(self) -> list[int]:
        """The rows that have details."""
        return list(compress(range(len(self)), self.details))

    def _full_details(self) -> Iterator[tuple[int, Detail]]:
        return ((row, found) for row in self.detailed if isinstance(found := self.details[row], Detail))

    def _whole_spans(self) -> dict[int, Span]:
        return {row: found.records for row, found in self._full_details() if isinstance(found.records, Span)}

    @functools.cached_property
    def rare_paths(self) -> dict[int, tuple[str, ...]]:
        return {row: found.rare_path for row, found in self._full_details() if found.rare_path}

    @functools.cached_property
    def errors(self) -> list[int]:
        return [row for row in self.detailed if self.flags[row] & FAILED]

    @functools.cached_property
    def failed(self) -> dict[int, Span]:
        """The first of `errors`."""
        return {row: self.span(row) for row in self.errors[:_MOST_FAILED]}

    @functools.cached_property
    def unended(self) -> dict[int, Span]:
        """The spans that were killed or are still open."""
        candidates = ((row, self.span(row)) for row in sorted({*self.errors, *self._whole_spans()}))
        return {row: span for row, span in candidates if span.killed or not span.ended}

    @functools.cached_property
    def tasks(self) -> dict[int, None]:
        """The rows that have a usage, as an ordered set."""
        whole = {row for row, span in self._whole_spans().items() if span.usage is not None}
        return dict.fromkeys(row for row, found in self._full_details() if found.usage is not None or row in whole)

    @functools.cached_property
    def engine_tasks(self) -> dict[int, EngineTask]:
        found = {}
        for row, detail in self._full_details():
            may_be_one = isinstance(detail.records, Span) or _ENGINE_KEY in detail.records
            if may_be_one and row in self.tasks and (task := engine_task(self.span(row))):
                found[row] = task
        return found

    @functools.cached_property
    def rows_by_process(self) -> dict[Process, array[int]]:
        processes = set(self.processes)
        if len(processes) == 1:
            return {processes.pop(): array("I", range(len(self)))}
        found: dict[Process, array[int]] = defaultdict(lambda: array("I"))
        for row, process in enumerate(self.processes):
            found[process].append(row)
        return dict(sorted(found.items(), key=lambda item: item[0].id))

    @functools.cached_property
    def row_of_parent(self) -> dict[int, int]:
        """The row of each span that is a parent, by its id."""
        wanted = set(self.parents) - {0}
        return {self.ids[row]: row for row in compress(range(len(self)), map(wanted.__contains__, self.ids))}

    def by_start(self) -> list[int]:
        """The rows in order of start. Of two that start together, the longer comes first."""
        rows = sorted(range(len(self) - 1, -1, -1), key=self.ends.__getitem__, reverse=True)
        rows.sort(key=self.starts.__getitem__)
        return rows
