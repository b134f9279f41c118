"""One walk through a run: from its checkpoint if it has one, to its end or to a given moment."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from instrument._journal import layout
from instrument._journal.model import Span
from instrument._recording import clocks, unended
from instrument._recording.journal import Journal
from instrument._recording.scan import checkpoint, kept
from instrument._recording.scan.checkpoint import Checkpoint
from instrument._recording.scan.scanner import NEVER, Frame, Hints, Scanner, failure_of
from instrument._recording.scan.source import Source
from instrument._recording.scan.stack_feed import StackFeed
from instrument._recording.scan.totals import Node, usage_record
from instrument._recording.stacks import reader as stack_reader
from instrument._recording.window import WHOLE_RUN, Window

Progress = Callable[[int, int], None]
"""Called with the segments read so far, and all of them."""


_MOST_WALKS = 5
# A record from this far in the future has a time that its program made up.
_WRONG_TIME = 60_000_000_000


def _merged(*parts: Hints) -> Hints:
    """Always a copy, since a scanner uses its hints up."""
    hints = Hints()
    for part in parts:
        hints.missed |= part.missed
        hints.early |= part.early
        hints.names |= part.names
    return hints


class Walk:
    def __init__(
        self,
        folder: str,
        shifts: clocks.Shifts,
        saved: Checkpoint | None,
        *,
        window: Window = WHOLE_RUN,
        hints: Hints | None = None,
        detail_only: bool = False,
        fold_until: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """With `detail_only`, or a window that cuts what was folded, the checkpoint only tells where parents were."""
        self.folder, self.shifts, self.window = folder, shifts, window
        self.root = Node("", None)
        self.scanner = scanner = Scanner(self.root, _merged(hints or Hints()), window.since, window.until)
        self._hints = hints
        self.resumed = saved is not None and not detail_only and window.holds(saved.start, saved.until)
        self.saved = saved
        self.segments = layout.journals(folder)
        names = {*self.segments, *(saved.journals if saved and self.resumed else ())}
        self.sources = [
            Source(folder, name, list(self.segments.get(name, ())), shifts, scanner)
            for name in sorted(names)
            if name.startswith(layout.PROGRAM)
        ]
        if saved is not None:
            checkpoint.restore(saved, scanner, totals=self.resumed)
        self.crossings = clocks.Crossings()
        scanner.crossing = self.crossings.add
        done = itertools.count(1)
        total = sum(number > source.position[0] for source in self.sources for number in source.segments)
        for source in self.sources:
            source.heartbeats = self.sources[0].heartbeats
            source.cursor.clock = self.crossings.number(source.process)
            source.progress = (lambda: progress(next(done), total)) if progress else None
            scanner.schedule(0 if source.position[0] else source.opening()[0], source.cursor)
        self.unended: dict[Span, Node] = {}
        self.samplers: list[Journal] = []
        self.feeds: list[StackFeed] = []
        if not detail_only:
            self._add_samplers(saved.stacks if saved and self.resumed else {}, fold_until or NEVER)
        if fold_until is not None:
            scanner.horizon, scanner.remember = time.time_ns() + _WRONG_TIME, checkpoint.RECENT_IDS
            for source in self.sources:
                source.may_go_on = True

    def _add_samplers(self, joined: dict[str, Any], stop: int) -> None:
        for name in (name for name in self.segments if name.startswith(layout.SAMPLER)):
            journal = Journal(self.folder, name, list(self.segments[name]), self.shifts)
            if stack_reader.is_stack_journal(journal):
                self.feeds.append(feed := StackFeed(journal, self.scanner, *joined.get(name, ())))
                feed.start(stop)
            else:
                self.samplers.append(journal)

    def hints(self) -> Hints | None:
        """All that is known for the next walk, or None if that would find nothing new."""
        found, given = self.scanner.found, self._hints
        if given is not None and not (found.early.keys() - given.early.keys() or found.names):
            return None
        return _merged(found, given or Hints()) if found.missed or found.names else None

    def infer_shifts(self) -> clocks.Shifts:
        return self.crossings.infer(((each.process, each.cursor.last_end) for each in self.sources), self.shifts)

    def close_unended(self) -> Iterator[tuple[Span, Node]]:
        """At the run's end, add the spans that are still open."""
        for source in self.sources:
            source.open = {key: frame.call(frame.start).span() for key, frame in source.cursor.open.items()}
        self.scanner.rows = -1
        for span in unended.spans(list(self.sources), self.shifts):
            frame = self.scanner.cursors[span.process.id].open.pop(span.span_id)
            if self._close(frame, span):
                yield span, frame.node

    def _close(self, frame: Frame, span: Span) -> bool:
        node, bar = frame.node, frame.node.bar
        frame.failed, frame.usage = False, None if span.usage is None else usage_record(span.usage)
        node.bar = NEVER
        self.scanner.end(frame, span.end_time if 0 <= span.end_time <= NEVER else -1)
        node.bar = bar
        if not frame.counted:
            return False
        node.add_slow(span.end_time - frame.start, kept.Unended(span))
        node.killed += span.killed
        node.open += not span.killed
        node.errors += span.status == "error"
        node.add_gpu_caveats(span)
        if span.status == "error" and not span.killed:
            node.add_failure(failure_of(span), kept.Unended(span), True)
        return True

    def finish(self) -> Walk:
        self.unended = {call.span(): node for node, call in self.scanner.killed}
        self.unended.update(self.close_unended())
        return self


def read(make: Callable[[Hints | None], Walk], stop: int = NEVER) -> Walk:
    """Walk until `stop`, and again if that left hints. Only spans recorded out of order need a third walk."""
    walk = make(None)
    walk.scanner.run(stop)
    for _ in range(_MOST_WALKS - 1):
        if (hints := walk.hints()) is None:
            break
        walk = make(hints)
        walk.scanner.run(stop)
    return walk


def whole(folder: str, shifts: clocks.Shifts, saved: Checkpoint | None, **options: Any) -> Walk:
    return read(lambda hints: Walk(folder, shifts, saved, hints=hints, **options)).finish()
