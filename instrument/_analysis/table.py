"""A run's spans as columns: some forty bytes a span, so that millions fit in memory."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable

from instrument._journal.model import NO_NOTES, Span
from instrument._journal.usage import FIELDS, Usage, from_numbers

_NAN = float("nan")


class Table:
    """Row `i` of each column describes one span."""

    def __init__(self, spans: Iterable[Span], visit: Callable[[int, Span], None] | None = None) -> None:
        """`visit` is shown every span that has more than a name and times, with its row."""
        self.ids, self.parents = array("Q"), array("Q")
        self.starts, self.ends = array("q"), array("q")
        self.names: list[str] = []
        self.errors: list[int] = []
        self.unended: dict[int, Span] = {}
        """The spans that were killed or are still open, whole."""
        self.tasks: dict[int, int] = {}
        self._usages = array("d")
        add_id, add_parent, add_name = self.ids.append, self.parents.append, self.names.append
        add_start, add_end = self.starts.append, self.ends.append
        for span in spans:
            if not 0 <= span.start_time <= span.end_time < 1 << 63:
                continue  # Only a foreign recording has such times.
            add_id(span.span_id)
            add_parent(span._parent)
            add_name(span.name)
            add_start(span.start_time)
            add_end(span.end_time)
            if span._notes is not NO_NOTES:
                self._note(len(self.names) - 1, span)
            elif not span._encoded:
                continue
            if visit is not None:
                visit(len(self.names) - 1, span)

    def __len__(self) -> int:
        return len(self.names)

    def _note(self, row: int, span: Span) -> None:
        if span.status == "error":
            self.errors.append(row)
        if span.killed or not span.ended:
            self.unended[row] = span
        if (usage := span.usage) is not None:
            self.tasks[row] = len(self._usages)
            self._usages.extend([_NAN if value is None else value for value in vars(usage).values()])

    def usage(self, row: int) -> Usage | None:
        if (at := self.tasks.get(row)) is None:
            return None
        return from_numbers([value if value == value else None for value in self._usages[at : at + len(FIELDS)]])
