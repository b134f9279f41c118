"""What an exporter sends from: which of a run's journals are its to send, and the spans that they left open."""

from __future__ import annotations

import bisect
import os
import threading
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from instrument._control import fingerprint, routes
from instrument._control.rendezvous import Control
from instrument._journal import delivery, layout
from instrument._journal.delivery import UNKNOWN_DESTINATION, Signal
from instrument._journal.model import Sample, Span
from instrument._recording import evidence, unended
from instrument._recording.journal import Journal

# Seconds from a writer's claim of room until its segment is in the folder, unless it is held up.
_CLAIM_TO_SEGMENT = 3.0
# The shares of the time that listing a folder may take: while segments are being made, and while none seem to be.
_LISTING_WHEN_BUSY, _LISTING_WHEN_IDLE = 1 / 50, 1 / 10_000
# A sampler writes a process's last samples before it notes its death. With no such note, a reading may be this old.
_FRESH_NS = 2_000_000_000
_JOURNALS_PER_READING = 1000


class Share:
    """The journals of a live run that go by one route, and so are one exporter's to send."""

    def __init__(self, control: Control, route: str) -> None:
        self.route = route
        self._control = control
        self._table = routes.table(control)
        self.has_host = self._table.routes[:1] == [route]
        """It sends the readings of the host, too."""

    def refresh(self) -> set[str]:
        """Returns the journals that have changed their route."""
        before, self._table = self._table, routes.table(self._control)
        return {name for name, _ in self._table.moved.items() - before.moved.items()}

    def has(self, journal: Journal) -> bool:
        return self._table.route_of(journal.name, journal.facts.route) == self.route

    def is_anothers(self, journal: Journal) -> bool:
        return not self.has(journal) and self._table.route_of(journal.name, journal.facts.route) in self._table.routes


class Arrivals:
    """Finds the journals that are new in a run's folder.

    Listing the folder costs in proportion to all the workers that the run has ever had. But whoever makes a segment
    first adds to the size cap's tally, so while that file stands still, there is next to no chance of a new journal.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._known: set[str] = set()
        self._tally: object = None
        self._changed_at = self._listed_at = self._cost = 0.0

    def take(self, *, surely: bool = False) -> dict[str, list[int]]:
        """Each with the numbers of its segments. With `surely`, none is left for a later call."""
        if not (self._is_worth_listing() or surely):
            return {}
        self._listed_at, cpu = time.monotonic(), time.thread_time()
        found = layout.journals(self._folder)
        new = {name: segments for name, segments in found.items() if name not in self._known}
        self._known = set(found)
        self._cost = time.thread_time() - cpu
        return new

    def forget(self, name: str) -> None:
        """The next call of `take` has this journal again."""
        self._known.discard(name)
        self._listed_at = 0.0

    def _is_worth_listing(self) -> bool:
        now = time.monotonic()
        try:
            info = os.stat(layout.own_file(os.path.dirname(self._folder), layout.TALLY))
            tally: object = info.st_size, info.st_mtime_ns
        except OSError:
            tally = now  # With no tally to go by, anything may have changed.
        if tally != self._tally:
            self._tally, self._changed_at = tally, now
        busy = self._listed_at < self._changed_at + _CLAIM_TO_SEGMENT
        return now >= self._listed_at + self._cost / (_LISTING_WHEN_BUSY if busy else _LISTING_WHEN_IDLE)


class Choice(NamedTuple):
    """How `instrument export` treats a run whose processes had destinations of their own."""

    elsewhere: bool = False
    """None of them had this one. The user's word goes, but their own destinations are still owed their data."""
    withheld: Collection[str] = ()
    """Some of them had this one. These journals were meant for others."""


def choose(folder: str, signal: Signal) -> Choice:
    ours = fingerprint.of(signal, folder)
    meant = {name: delivery.destinations(folder, name).get(signal) for name in layout.journals(folder)}
    # The salt is missing beside a run that was moved, and then no fingerprint of ours can match.
    others = {name for name, destination in meant.items() if destination not in (None, ours)}
    if ours in meant.values():
        return Choice(withheld=others)
    return Choice(elsewhere=bool(others))


def is_meant_for(destination: str, folder: str, journal: str) -> bool:
    """Whether the journal's spans were certainly meant for the destination with this fingerprint."""
    return destination != UNKNOWN_DESTINATION and delivery.destinations(folder, journal).get("TRACES") == destination


def end_is_known(journal: Journal) -> bool:
    """Of a journal that has just been read. A process whose death is only inferred may have been paused."""
    return journal.process.state in ("dead", "exited") and not evidence.of_journal(journal).is_inferred


class _KeySamples(NamedTuple):
    """An open task's usage comes from the run's samples. They are read once for many processes that died together."""

    folder: str = ""
    read_at: int = 0
    journals: Collection[str] = ()
    samples: dict[str, list[Sample]] = {}  # noqa: RUF012

    def serve(self, journal: Journal) -> bool:
        if journal.folder != self.folder or journal.name not in self.journals:
            return False
        now = time.time_ns()
        last_seen = max(journal.liveness.time, journal.last_time + journal.clock_ahead)
        # A host whose clock is ahead must not cause a reading for each of its processes.
        return self.read_at >= (last_seen if journal.liveness.witnessed and last_seen <= now else now - _FRESH_NS)


def _read_key_samples(journal: Journal) -> _KeySamples:
    """Journals that are found together are sent in the order of their names, so this covers the next ones too."""
    now, names = time.time_ns(), list(layout.journals(journal.folder))
    at = bisect.bisect(names, journal.name)
    wanted = {journal.name, *(names[at:] + names[:at])[:_JOURNALS_PER_READING]}
    return _KeySamples(journal.folder, now, wanted, unended.key_samples(journal.folder, None, wanted))


class _LatestReading(threading.local):
    """Spans and metrics are sent by different threads, which may be at different journals."""

    value = _KeySamples()


_latest = _LatestReading()


def open_spans(journal: Journal) -> Iterator[Span]:
    """Of a journal that has been read to its end."""
    if journal.open:
        if not _latest.value.serve(journal):
            _latest.value = _read_key_samples(journal)
        yield from unended.spans([journal], samples=_latest.value.samples)
