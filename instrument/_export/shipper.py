"""Sends one journal's spans, a batch at a time, and keeps its cursor."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from instrument._export import cursor, resource
from instrument._export.cursor import AFTER_THE_END
from instrument._export.destinations import Destination
from instrument._export.outcome import ACCEPTED, Outcome
from instrument._journal import fate, format, layout, reader
from instrument._journal.model import Span
from instrument._journal.reader import Journal, Position
from instrument._journal.run import Run
from instrument._kernel.locks import locked
from instrument._settings import variable

Scope = Literal["new", "unsent", "all"]
"""`unsent` adds what the backend once rejected, and `all` sends everything, even a provider's spans."""


class Shipper:
    def __init__(self, folder: str, name: str, destinations: Sequence[Destination], scope: Scope = "new") -> None:
        self.folder = folder
        self.name = name
        self.journal = Journal(folder, name)
        self.finished = False
        """The process has ended, and all its spans have been dealt with."""
        self.accepted = self.rejected = 0
        self._destinations = destinations
        self._scope = scope
        self._cursor = cursor.load(folder, name)
        self._source: Iterator[tuple[Position, Span]] = iter(())
        self._queue: list[tuple[Position, Span]] = []
        self._after: Position = (0, 0)
        self._looking = self._may_be_over = False
        self._over = False
        self._delivered = 0
        size = variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
        self._batch_size = max(1, int(size)) if size.isdecimal() else 4096

    def look(self, *, may_be_over: bool = True) -> None:
        """Take in what has been written up to now. `ship` then sends it."""
        self._looking, self._may_be_over = not self._over, may_be_over

    def _entries(self) -> Iterator[tuple[Position, Span]]:
        # Not `yield from`, which would close the source along with this generator.
        for entry in self._source:
            yield entry
        if self._looking and not self._over:
            self._looking, self._source = False, self._spans(self._may_be_over)
            for entry in self._source:
                yield entry

    def _spans(self, may_be_over: bool) -> Iterator[tuple[Position, Span]]:
        journal, verdict = self.journal, fate.Fate("running")
        if may_be_over and (numbers := self._numbers()):
            verdict = fate.judge(self.folder, reader.first_facts(self.folder, self.name, numbers[-1]))
        for item in journal.read(self._numbers()):
            if type(item) is Span:
                yield journal.position, item
        if fate.state_of(journal.process, verdict) in ("dead", "exited") and may_be_over:
            samples = Run(self.folder).sample_summaries([journal])[self.name] if journal.open else []
            for index, span in enumerate(fate.close_open_spans(journal, verdict, samples, time.time_ns()), 1):
                yield (AFTER_THE_END, index), span
            self._over = True

    def _numbers(self) -> list[int]:
        return layout.journals(self.folder).get(self.name, [])

    def _is_due(self, position: Position, span: Span) -> bool:
        if not span._flags & format.SAMPLED:
            return False
        if self._scope == "all":
            return True
        # The program's own provider has sent the spans that it was able to end.
        if span._flags & format.DELEGATED and position[0] != AFTER_THE_END:
            return False
        return position > self._cursor.sent or (self._scope == "unsent" and self._cursor.in_hole(position))

    def _fill(self) -> None:
        self._queue = [entry for entry in self._queue if self._is_due(*entry)]
        if len(self._queue) < self._batch_size:
            for entry in self._entries():
                if self._is_due(*entry):
                    self._queue.append(entry)
                    if len(self._queue) >= self._batch_size:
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
            if (saved := cursor.load(self.folder, self.name)) != self._cursor and saved.sent >= self._cursor.sent:
                self._cursor = saved
                self._fill()
            outcome = self._send() if self._queue else None
            if outcome is None and self._over:
                self.finished = True
                self._cursor.complete = not self._cursor.holes
            if outcome is None or outcome.kind in ("accepted", "rejected"):
                with contextlib.suppress(OSError):
                    cursor.save(self.folder, self.name, self._cursor)
        return outcome

    def _send(self) -> Outcome:
        batch = self._queue[: self._batch_size]
        spans = [span for _, span in batch]
        source = resource.attributes(self.journal.process, os.path.basename(self.folder))
        outcome = ACCEPTED
        # Those that took the batch before a later one failed do not get it again.
        for destination in self._destinations[self._delivered :]:
            result = destination(source, spans)
            if result.kind == "too_large" and len(batch) > 1:
                self._batch_size = len(batch) // 2
                return result
            if result.kind == "retry":
                self._batch_size = len(batch) if self._delivered else self._batch_size
                return result
            self._delivered += 1
            outcome = outcome if result == ACCEPTED else result
        accepted = outcome.kind == "accepted"
        refused = min(outcome.refused, len(batch)) if accepted else len(batch)
        self.accepted += len(batch) - refused
        self.rejected += refused
        self._cursor.advance(self._after, batch[-1][0], accepted=accepted)
        self._after, self._delivered = batch[-1][0], 0
        del self._queue[: len(batch)]
        return outcome if accepted else outcome._replace(kind="rejected")

    def count_unsent(self) -> int:
        """Use up the rest without sending it."""
        return sum(self._is_due(*entry) for entries in (self._queue, self._entries()) for entry in entries)
