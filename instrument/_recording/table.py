"""A run's spans as columns: some fifty bytes a span, so that millions fit in memory."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

from instrument._journal import engine
from instrument._journal.model import NO_NOTES, Process, Span
from instrument._journal.usage import FIELDS, Usage, from_numbers

_NAN = float("nan")
_MOST_FAILED = 1000
_ENGINE_KEY = engine.NAME.encode()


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
    """Row `i` of each column describes one span."""

    def __init__(self, spans: Iterable[Span], visit: Callable[[int, Span], None] | None = None) -> None:
        """`visit` is shown every span with its row, for a view that needs more than the columns."""
        self.ids, self.parents = array("Q"), array("Q")
        self.starts, self.ends = array("q"), array("q")
        self.threads = array("Q")
        """Keys of `Process.threads`."""
        self.names: list[str] = []
        self.errors: list[int] = []
        self.failed: dict[int, Span] = {}
        """The first of `errors`, whole."""
        self.engine_tasks: dict[int, EngineTask] = {}
        self.unended: dict[int, Span] = {}
        """The spans that were killed or are still open, whole."""
        self.tasks: dict[int, int] = {}
        self._usages = array("d")
        add_id, add_parent, add_name = self.ids.append, self.parents.append, self.names.append
        add_start, add_end, add_thread = self.starts.append, self.ends.append, self.threads.append
        firsts: list[tuple[Process, int]] = []
        process = None
        for span in spans:
            if not 0 <= span.start_time <= span.end_time < 1 << 63:
                continue  # Only a foreign recording has such times.
            if span.process is not process:
                process = span.process
                firsts.append((process, len(self.names)))
            add_id(span.span_id)
            add_parent(span._parent)
            add_name(span.name)
            add_start(span.start_time)
            add_end(span.end_time)
            add_thread(span.thread & 0xFFFF_FFFF_FFFF_FFFF)
            if span._notes is not NO_NOTES:
                self._note(len(self.names) - 1, span)
            if visit is not None:
                visit(len(self.names) - 1, span)
        bounds = [first for _, first in firsts] + [len(self)]
        self.stretches = [(owner, range(first, bounds[at + 1])) for at, (owner, first) in enumerate(firsts)]
        """The rows of each process. A process may have several stretches."""

    def __len__(self) -> int:
        return len(self.names)

    def _note(self, row: int, span: Span) -> None:
        if span.status == "error":
            self.errors.append(row)
            if len(self.failed) < _MOST_FAILED:
                self.failed[row] = span
        if span.killed or not span.ended:
            self.unended[row] = span
        if (usage := span.usage) is not None:
            self.tasks[row] = len(self._usages)
            self._usages.extend([_NAN if value is None else value for value in vars(usage).values()])
            if task := engine_task(span):
                self.engine_tasks[row] = task

    def rows_of_parents(self) -> dict[int, int]:
        """The row of each span that is a parent, by its id."""
        wanted = set(self.parents) - {0}
        return {self.ids[row]: row for row in compress(range(len(self)), map(wanted.__contains__, self.ids))}

    def process(self, row: int) -> Process:
        return self.stretches[bisect_right(self.stretches, row, key=lambda stretch: stretch[1].start) - 1][0]

    def duration(self, row: int) -> float:
        return (self.ends[row] - self.starts[row]) / 1e9

    def usage(self, row: int) -> Usage | None:
        if (at := self.tasks.get(row)) is None:
            return None
        return from_numbers([value if value == value else None for value in self._usages[at : at + len(FIELDS)]])
