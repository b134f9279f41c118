"""Sends one journal's spans, a batch at a time, and keeps its cursor."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from instrument._export import sources
from instrument._export.otlp import resource, variables
from instrument._export.otlp.outcome import ACCEPTED, Outcome
from instrument._export.spans import stacks
from instrument._guard import guarded
from instrument._journal import delivery, format
from instrument._journal.attributes import Value
from instrument._journal.delivery import Place, Scope
from instrument._journal.model import Span, flags_of
from instrument._kernel.locks import locked
from instrument._recording.journal import Journal

Destination = Callable[[Mapping[str, Value], Sequence[Span]], Outcome]
Queued = tuple[Place, Span]

_DEFAULT_BATCH, _LARGEST_BATCH = 4096, 1 << 16
# A batch is cut short once this much of the journal has been read for it, since one span may have a megabyte.
_BYTES_AT_ONCE = 4 << 20
_SMALL_REQUEST = 4096
_GROW_AFTER = 32


class _BatchSize:
    """Halves when the backend finds a batch too large, and grows back as it accepts."""

    def __init__(self) -> None:
        wanted = variables.count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
        self.spans = self._full = _DEFAULT_BATCH if wanted is None else min(max(1, wanted), _LARGEST_BATCH)
        self._halving_helps = True
        self._streak = 0

    def halve(self, count: int) -> bool:
        """After a batch of so many spans was too large. False if a smaller one would be no use."""
        if count == 1 or not self._halving_helps:
            return False
        self.spans, self._streak = count // 2, 0
        return True

    def settle(self, outcome: Outcome) -> None:
        """After a batch that will not be tried again."""
        if outcome.kind == "too_large":
            # One span was at fault, or else the backend says this of everything and splitting only multiplies requests.
            self.spans = self._full
            self._halving_helps = self._halving_helps and outcome.size > _SMALL_REQUEST
        elif outcome.kind == "accepted":
            self._halving_helps = True
            self._streak += 1
            if self._streak % _GROW_AFTER == 0:
                self.spans = min(2 * self.spans, self._full)


class Shipper:
    def __init__(
        self, journal: Journal, destinations: Sequence[Destination], scope: Scope = "new", *, elsewhere: bool = False
    ) -> None:
        """`elsewhere` says that `destinations` are not where the journal was meant to go."""
        self.journal, self.folder, self.name = journal, journal.folder, journal.name
        self.finished = False
        """The process is known to have ended, and all its spans have been dealt with."""
        self.accepted = self.rejected = 0
        self.unnoted = False
        """The cursor could not be written, so another exporter would send the same spans again."""
        self._destinations = destinations
        self._scope = scope
        self._elsewhere = elsewhere
        self._cursor = delivery.load_cursor(self.folder, self.name, elsewhere=elsewhere)
        # Each segment stands alone, so those that have been dealt with need not be read.
        start = {"new": self._cursor.sent, "unsent": self._cursor.first_unsent, "all": (0, 0)}[scope]
        self._first_segment = start[0]
        self._dropped_before: int | None = None if self._first_segment else 0
        """The spans that the reader missed by skipping those segments. None until it has begun."""
        self._reading: Iterator[Queued | None] | None = None
        self._next_reading: Callable[[], Iterator[Queued | None]] | None = None
        self._queue: list[Queued] = []
        self._last_sent: Place = (0, 0)
        self._batch_size = _BatchSize()
        # Of the batch at the head of the queue: how many destinations have had it, and the worst that they said.
        self._delivered = 0
        self._outcome = ACCEPTED

    @property
    def dropped(self) -> int:
        """Spans that the recording lost before we could read them, unless they were a provider's to send."""
        if self._dropped_before is None or self.journal.facts.provider_resource is not None:
            return 0
        return max(0, self.journal.dropped - self._dropped_before)

    def look(self, *, alive: bool = False) -> None:
        """Take in what has been written up to now. `ship` then sends it."""
        self._next_reading = lambda: self._read(alive)

    def _read(self, alive: bool) -> Iterator[Queued | None]:
        """None marks a place at which to end a batch."""
        journal = self.journal
        # The program's own provider has sent the spans that it was able to end.
        mask = format.SAMPLED if self._scope == "all" else format.SAMPLED | format.DELEGATED
        previous, bytes_read = journal.position, 0
        for item in journal.read(lambda number: number >= self._first_segment, alive=alive):
            if self._dropped_before is None:
                self._dropped_before = journal.dropped
            if type(item) is Span and flags_of(item) & mask == format.SAMPLED:
                place = journal.position
                yield place, item
                if place[0] != previous[0]:
                    bytes_read += previous[1]
                    if bytes_read > _BYTES_AT_ONCE:
                        bytes_read = 0
                        yield None
                previous = place
        if journal.process.state in ("dead", "exited"):
            for number, span in enumerate(sources.open_spans(journal), 1):
                if flags_of(span) & format.SAMPLED:
                    yield self._cursor.place_of_open_span(journal.position, number), span

    def _still_due(self, entries: list[Queued]) -> list[Queued]:
        cursor = self._cursor
        if self._scope == "all" or not entries or entries[0][0] > cursor.sent:
            return entries
        if self._scope == "unsent":
            return [entry for entry in entries if entry[0] > cursor.sent or cursor.in_hole(entry[0])]
        return [entry for entry in entries if entry[0] > cursor.sent]

    def _fill(self) -> None:
        """Top up the queue. It is left empty only when all that `look` saw has been dealt with."""
        self._queue = self._still_due(self._queue)
        # A batch that is waiting for another try does not grow, or an outage would draw the journal into memory.
        while not self._queue and (self._reading or self._next_reading) and not self.finished:
            if self._reading is None and self._next_reading is not None:
                self._reading, self._next_reading = self._next_reading(), None
            self._queue = self._still_due(self._take(self._batch_size.spans))

    def _take(self, most: int) -> list[Queued]:
        entries: list[Queued] = []
        for entry in self._reading or ():
            if entry is None:
                return entries
            entries.append(entry)
            if len(entries) == most:
                return entries
        self._reading = None
        return entries

    def ship(self) -> Outcome | None:
        """Send one batch. None when there is nothing left of what `look` saw."""
        self._fill()
        if not self._queue and self._caught_up() == self._cursor and not self._has_ended():
            return None
        with contextlib.ExitStack() as stack:
            # Held across the request, so that two exporters never send the same spans. A recording that is
            # read-only, or on a full disk, can still be sent.
            with contextlib.suppress(OSError):
                stack.enter_context(locked(os.path.join(self.folder, f"{self.name}.lock")))
            self._follow_other_exporters()
            if self._queue:
                outcome = self._send()
            else:
                outcome, self._cursor, self.finished = None, self._caught_up(), self._has_ended()
            if outcome is None or outcome.kind in ("accepted", "rejected"):
                self._save_cursor()
        return outcome

    def _has_ended(self) -> bool:
        return sources.end_is_known(self.journal)

    def _caught_up(self) -> delivery.Cursor:
        """The cursor as it should be once the queue is empty."""
        cursor, position = self._cursor, self.journal.position
        if self.journal.process.state not in ("dead", "exited"):
            # Segments that have nothing for us to send must not pass for a backlog.
            in_a_later_segment = position[0] > max(1, cursor.sent[0])
            return dataclasses.replace(cursor, sent=position) if in_a_later_segment else cursor
        known, whole = self._has_ended(), not cursor.holes
        return delivery.Cursor(max(cursor.sent, position), cursor.holes, whole and known, whole and not known)

    def _follow_other_exporters(self) -> None:
        saved = delivery.load_cursor(self.folder, self.name, elsewhere=self._elsewhere)
        if saved != self._cursor and saved.sent >= self._cursor.sent and not self.unnoted:
            self._cursor, self._delivered, self._outcome = saved, 0, ACCEPTED
            self._fill()

    def _save_cursor(self) -> None:
        try:
            delivery.save_cursor(delivery.cursor_path(self.folder, self.name, elsewhere=self._elsewhere), self._cursor)
            self.unnoted = False
        except OSError:
            self.unnoted = True

    def _send(self) -> Outcome:
        batch = self._queue[: self._batch_size.spans]
        spans = [span for _, span in batch]
        with guarded("adding stacks to spans"):
            stacks.annotate(self.folder, spans)
        source = resource.attributes(self.journal.process, os.path.basename(self.folder))
        # Those that took the batch before a later one failed do not get it again.
        for destination in self._destinations[self._delivered :]:
            result = destination(source, spans)
            if result.kind == "retry" or (result.kind == "too_large" and self._batch_size.halve(len(batch))):
                return result
            self._delivered += 1
            if result != ACCEPTED:
                self._outcome = result
        outcome, self._outcome, self._delivered = self._outcome, ACCEPTED, 0
        self._settle(batch, outcome)
        return outcome if outcome.kind == "accepted" else outcome._replace(kind="rejected")

    def _settle(self, batch: list[Queued], outcome: Outcome) -> None:
        accepted = outcome.kind == "accepted"
        refused = min(outcome.refused, len(batch)) if accepted else len(batch)
        self.accepted += len(batch) - refused
        self.rejected += refused
        # A follower has not sent the holes that lie before the cursor, and must not close them.
        after = max(self._last_sent, self._cursor.sent) if self._scope == "new" else self._last_sent
        self._last_sent = batch[-1][0]
        self._cursor.advance(after, self._last_sent, accepted=accepted)
        del self._queue[: len(batch)]
        self._batch_size.settle(outcome)

    def count_unsent(self) -> int:
        """Use up the rest without sending it."""
        count = 0
        self._fill()
        while self._queue:
            count += len(self._queue)
            self._queue = []
            self._fill()
        return count
