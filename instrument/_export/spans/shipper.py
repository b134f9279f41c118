"""Sends one journal's spans, a batch at a time, and keeps its cursor."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from instrument._export.otlp import aftermath, cursor, resource
from instrument._export.otlp.cursor import AFTER_THE_END, Scope
from instrument._export.otlp.outcome import ACCEPTED, Outcome
from instrument._export.spans import stacks
from instrument._guard import guarded
from instrument._journal import format
from instrument._journal.attributes import Value
from instrument._journal.model import Span, flags_of
from instrument._journal.reader import Position
from instrument._kernel.locks import locked
from instrument._recording.journal import Journal
from instrument._settings import variable

Destination = Callable[[Mapping[str, Value], Sequence[Span]], Outcome]
Queued = tuple[Position, Span]

_SMALL_REQUEST = 4096
_GROW_AFTER = 32


class Shipper:
    def __init__(self, journal: Journal, destinations: Sequence[Destination], scope: Scope = "new") -> None:
        self.journal, self.folder, self.name = journal, journal.folder, journal.name
        self.finished = False
        """The process has ended, and all its spans have been dealt with."""
        self.accepted = self.rejected = 0
        self.unnoted = False
        """The cursor could not be written, so another exporter would send the same spans again."""
        self._destinations = destinations
        self._scope = scope
        self._cursor = cursor.load(self.folder, self.name)
        # Each segment stands alone, so those that have been dealt with need not be read.
        self._first = {"new": self._cursor.sent, "unsent": self._cursor.first_unsent, "all": (0, 0)}[scope][0]
        self._source: Iterator[Queued] = iter(())
        self._next_source: Callable[[], Iterator[Queued]] | None = None
        self._queue: list[Queued] = []
        self._after: Position = (0, 0)
        self._over = False
        self._delivered = 0
        self._outcome = ACCEPTED
        size = variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
        self._batch_size = self._full_size = min(max(1, int(size)), 1 << 20) if size.isdecimal() else 4096
        self._splits = True
        self._streak = 0
        self._skipped = None if self._first else 0

    @property
    def dropped(self) -> int:
        """Spans that the recording lost before we could read them, unless they were a provider's to send."""
        if self._skipped is None or self.journal.facts.provider_resource is not None:
            return 0
        return max(0, self.journal.dropped - self._skipped)

    def look(self, *, alive: bool = False) -> None:
        """Take in what has been written up to now. `ship` then sends it."""
        self._next_source = lambda: self._spans(alive)

    def _spans(self, alive: bool) -> Iterator[Queued]:
        journal = self.journal
        # The program's own provider has sent the spans that it was able to end.
        sampled = format.SAMPLED
        mask = sampled if self._scope == "all" else sampled | format.DELEGATED
        for item in journal.read(lambda number: number >= self._first, alive=alive):
            if self._skipped is None:
                self._skipped = journal.dropped
            if type(item) is Span and flags_of(item) & mask == sampled:
                yield journal.position, item
        if journal.process.state in ("dead", "exited"):
            for index, span in enumerate(aftermath.spans(journal), 1):
                if flags_of(span) & sampled:
                    yield (AFTER_THE_END, index), span
            self._over = True

    def _due(self, entries: list[Queued]) -> list[Queued]:
        sent, holes = self._cursor.sent, self._scope == "unsent"
        if self._scope == "all" or not entries or entries[0][0] > sent:
            return entries
        return [entry for entry in entries if entry[0] > sent or (holes and self._cursor.in_hole(entry[0]))]

    def _fill(self) -> None:
        self._queue = self._due(self._queue)
        while len(self._queue) < self._batch_size:
            if entries := list(itertools.islice(self._source, self._batch_size - len(self._queue))):
                self._queue += self._due(entries)
            elif self._next_source is not None and not self._over:
                self._source, self._next_source = self._next_source(), None
            else:
                return

    def ship(self) -> Outcome | None:
        """Send one batch. None when there is nothing left of what `look` saw."""
        self._fill()
        if not self._queue and not self._over:
            return None
        with contextlib.ExitStack() as stack:
            # Held across the request, so that two exporters never send the same spans. A recording that is
            # read-only, or on a full disk, can still be sent.
            with contextlib.suppress(OSError):
                stack.enter_context(locked(cursor.lock_path(self.folder, self.name)))
            saved = cursor.load(self.folder, self.name)
            if saved != self._cursor and saved.sent >= self._cursor.sent and not self.unnoted:
                self._cursor, self._delivered, self._outcome = saved, 0, ACCEPTED
                self._fill()
            outcome = self._send() if self._queue else None
            if outcome is None and self._over:
                self.finished = True
                self._cursor.complete = not self._cursor.holes
            if outcome is None or outcome.kind in ("accepted", "rejected"):
                try:
                    cursor.save(self.folder, self.name, self._cursor)
                    self.unnoted = False
                except OSError:
                    self.unnoted = True
        return outcome

    def _send(self) -> Outcome:
        batch = self._queue[: self._batch_size]
        spans = [span for _, span in batch]
        with guarded("adding stacks to spans"):
            stacks.annotate(self.folder, spans)
        source = resource.attributes(self.journal.process, os.path.basename(self.folder))
        # Those that took the batch before a later one failed do not get it again.
        for destination in self._destinations[self._delivered :]:
            result = destination(source, spans)
            if result.kind == "too_large" and len(batch) > 1 and self._splits:
                self._batch_size, self._streak = len(batch) // 2, 0
                return result
            if result.kind == "retry":
                self._batch_size = len(batch) if self._delivered else self._batch_size
                return result
            self._delivered += 1
            self._outcome = self._outcome if result == ACCEPTED else result
        outcome, self._outcome, self._delivered = self._outcome, ACCEPTED, 0
        accepted = outcome.kind == "accepted"
        refused = min(outcome.refused, len(batch)) if accepted else len(batch)
        self.accepted += len(batch) - refused
        self.rejected += refused
        # A follower has not sent the holes that lie before the cursor, and must not close them.
        after = max(self._after, self._cursor.sent) if self._scope == "new" else self._after
        self._cursor.advance(after, batch[-1][0], accepted=accepted)
        self._after = batch[-1][0]
        del self._queue[: len(batch)]
        self._resize(outcome)
        return outcome if accepted else outcome._replace(kind="rejected")

    def _resize(self, outcome: Outcome) -> None:
        if outcome.kind == "too_large":
            # One span was at fault, or else the backend says this of everything and splitting only multiplies requests.
            self._batch_size, self._splits = self._full_size, self._splits and outcome.size > _SMALL_REQUEST
        elif outcome.kind == "accepted":
            self._splits, self._streak = True, self._streak + 1
            if self._streak % _GROW_AFTER == 0:
                self._batch_size = min(2 * self._batch_size, self._full_size)

    def count_unsent(self) -> int:
        """Use up the rest without sending it."""
        count = 0
        self._fill()
        while self._queue:
            count, self._queue = count + len(self._queue), []
            self._fill()
        return count
