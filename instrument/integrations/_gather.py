"""Brings a run's journals together over an engine's own connection, where hosts share no folder.

A worker runs `serve`, which keeps no state, so any worker of a host can answer for it. The caller runs `gather`.
A segment only grows, so the length of its records says whether a copy is up to date.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from instrument._capture import engines
from instrument._capture.session import flush
from instrument._capture.session.current import current_recorder
from instrument._capture.session.recorder import Recorder
from instrument._control import rendezvous
from instrument._guard import warn_once
from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._kernel import process
from instrument._real import os, time
from instrument._recording.journal import journals
from instrument._units import plural
from instrument.integrations import _clock

CHUNK = 4 << 20
"""The most bytes of segments in one reply."""
_AT_ONCE = 8
_JOURNAL = re.compile(r"[ps]-[0-9a-f]{16}")


class Segment(NamedTuple):
    journal: str
    number: int
    used: int
    size: int


class Listing(NamedTuple):
    segments: list[Segment]
    deaths: dict[str, dict[str, Any]]
    cursors: dict[str, dict[str, Any]]
    dropped: int
    clocks: dict[str, dict[str, Any]]
    pid_space: str


class GatherRequest(NamedTuple):
    carrier: engines.Carrier
    probe: str
    """A file in the caller's folder. A worker that sees it shares that folder."""
    listed: frozenset[str]
    wanted: list[tuple[Segment, int]]
    """Each with the offset to go on from."""


class Reply(NamedTuple):
    source: str
    """Names the folder and the pid namespace that it is seen from."""
    listing: Listing | None
    pieces: list[tuple[Segment, bytes | None]]
    """None for a segment that the size cap has taken since it was listed."""
    arrived: int = 0
    answered: int = 0


Ask = Callable[[GatherRequest], Reply]
"""Runs `serve(request)` on a worker, and returns its result."""


def serve(request: GatherRequest) -> Reply:
    """List this host's part of the run, or read from it."""
    arrived = time.time_ns()
    return _serve(request)._replace(arrived=arrived, answered=time.time_ns())


def _serve(request: GatherRequest) -> Reply:
    with engines.Under(request.carrier):
        recorder = current_recorder(sampled=False)
    if recorder is None:
        return Reply("", None, [])
    folder = recorder.folder
    source = rendezvous.digest(f"{process.pid_space()} {folder}")
    if source not in request.listed:
        return Reply(source, _list(recorder, shared=os.path.exists(os.path.join(folder, request.probe))), [])
    pieces: list[tuple[Segment, bytes | None]] = []
    room, here = CHUNK, layout.journals(folder)
    for segment, at in request.wanted:
        # With one source, a journal that is not here is gone. With more, it may be another host's.
        if room > 0 and (segment.journal in here or len(request.listed) == 1):
            data = _read(folder, segment.journal, segment.number, min(room, segment.used - at), at)
            pieces.append((segment, data or None))
            room -= len(data)
    return Reply(source, None, pieces)


def _read(folder: str, journal: str, number: int, limit: int = format.MAX_SEGMENT, at: int = 0) -> bytes:
    try:
        return layout.read_file(layout.segment_path(folder, journal, number), limit, at)
    except FileNotFoundError:
        return b""


def _list(recorder: Recorder, *, shared: bool) -> Listing:
    folder = recorder.folder
    flush.copy_spool(recorder)
    # Only its own host can tell that a process is dead. Judged first, so that its journal is whole when listed.
    deaths = {}
    for each in journals(folder):
        if each.judge() == "dead":
            witnessed = layout.read_json(layout.death_path(folder, each.name))
            deaths[each.name] = witnessed or {"cause": each.liveness.cause}
    flush.copy_spool(recorder)
    if shared:
        return Listing([], deaths, {}, 0, {}, process.pid_space())
    segments, cursors = [], {}
    for journal, numbers in layout.journals(folder).items():
        if cursor := layout.read_json(layout.cursor_path(folder, journal)):
            cursors[journal] = cursor
        for number in numbers:
            if data := _read(folder, journal, number):
                live = number == numbers[-1] and journal not in deaths
                segments.append(
                    Segment(journal, number, _used(data[: format.end_of_records(data)] if live else data), len(data))
                )
    dropped = layout.read_count(os.path.join(folder, layout.DROPPED), "spans")
    return Listing(segments, deaths, cursors, dropped, _clock.notes(folder), process.pid_space())


def _used(data: bytes) -> int:
    return len(data.rstrip(b"\0"))


def gather(workers: Mapping[str, Ask], carrier: engines.Carrier, *, patience: int = 1) -> bool:
    """Copy what the workers' hosts have recorded into this process's run. True if all of it came.

    An engine that cannot choose the worker gives `patience`: how many replies in a row may bring nothing new.
    """
    recorder = current_recorder(sampled=False)
    if recorder is None or not workers:
        return True
    folder = recorder.folder
    layout.make_run(folder)
    probe = f"gather.{os.urandom(8).hex()}.tmp"
    layout.write_file(os.path.join(folder, probe), b"")
    request, retention = (
        GatherRequest(carrier, probe, frozenset(), []),
        Retention(os.path.dirname(folder), recorder.settings.max_size),
    )
    claims: dict[str, _Pull] = {}
    try:
        with ThreadPoolExecutor(_AT_ONCE, "instrument-gather") as pool:
            pulls = {name: _Pull(folder, retention, request, claims) for name in workers}
            results = {name: pool.submit(pulls[name].run, ask, patience) for name, ask in workers.items()}
    finally:
        layout.remove(os.path.join(folder, probe))
    errors = {name: error for name, result in results.items() if (error := result.exception())}
    for name, error in errors.items():
        warn_once("gather", f"gathering from {name} failed ({type(error).__name__}: {error}). Call gather() again.")
    return not errors


class _Pull:
    """The conversation with one worker."""

    def __init__(self, folder: str, retention: Retention, request: GatherRequest, claims: dict[str, _Pull]) -> None:
        self._folder = folder
        self._retention = retention
        self._request = request
        self._claims = claims
        self._listed: set[str] = set()
        self._pending: dict[Segment, bytearray] = {}
        self._deaths: dict[str, dict[str, Any]] = {}

    def run(self, ask: Ask, patience: int) -> None:
        idle = 0
        while idle < patience:
            wanted = [(segment, len(data)) for segment, data in self._pending.items()]
            sent = time.time_ns()
            reply = ask(self._request._replace(listed=frozenset(self._listed), wanted=wanted))
            ahead = _clock.Ahead().narrow(sent, reply.arrived, reply.answered, time.time_ns())
            idle = 0 if reply.pieces or (reply.listing and reply.source not in self._listed) else idle + 1
            if reply.listing is not None:
                self._listed.add(reply.source)
                # The workers of one host all list the same files.
                if self._claims.setdefault(reply.source, self) is self:
                    self._plan(reply.source, reply.listing, ahead)
            for segment, data in reply.pieces:
                self._take(segment, data)
            if patience == 1 and not self._pending:
                break
        # Last, or a span whose end has not come yet would show as killed.
        unfinished = {segment.journal for segment in self._pending}
        for journal, death in self._deaths.items():
            path = layout.death_path(self._folder, journal)
            if journal not in unfinished and not layout.read_json(path).get("time"):
                layout.write_json(path, death)
        if unfinished:
            raise OSError(f"{plural(len(self._pending), 'segment')} did not come")

    def _plan(self, source: str, listing: Listing, ahead: _clock.Ahead) -> None:
        labels = [source, listing.pid_space, *listing.clocks]
        names = [*(segment.journal for segment in listing.segments), *listing.deaths, *listing.cursors]
        sane = all(0 < s.number < 10**12 and 0 <= s.used <= s.size <= format.MAX_SEGMENT for s in listing.segments)
        if not (sane and all(map(str.isalnum, labels)) and all(map(_JOURNAL.fullmatch, names))):
            raise ValueError("it listed a file that is no part of a recording")
        self._deaths |= listing.deaths
        self._mark_cut_copies(listing)
        self._pending |= {segment: bytearray() for segment in listing.segments if self._lacks(segment)}
        # What the worker's host has exported must not be sent again from here.
        for journal, cursor in listing.cursors.items():
            path = layout.cursor_path(self._folder, journal)
            if _progress(cursor) > _progress(layout.read_json(path)):
                layout.write_json(path, cursor)
        for pid_space, note in listing.clocks.items():
            if not os.path.exists(path := layout.clock_path(self._folder, pid_space)):
                layout.write_json(path, note)
        _clock.note(self._folder, listing.pid_space, ahead)
        if listing.dropped:
            layout.write_json(os.path.join(self._folder, f"{layout.DROPPED}.{source}"), {"spans": listing.dropped})

    def _mark_cut_copies(self, listing: Listing) -> None:
        """A segment that was copied while it grew, and is gone from its host, must not pass for a whole one."""
        oldest = {segment.journal: segment.number for segment in reversed(listing.segments)}
        for journal, number in oldest.items():
            stale, following = (layout.segment_path(self._folder, journal, n) for n in (number - 1, number))
            if os.path.exists(stale) and not os.path.exists(following):
                os.truncate(stale, _used(_read(self._folder, journal, number - 1)))

    def _lacks(self, segment: Segment) -> bool:
        return _used(_read(self._folder, segment.journal, segment.number)) < segment.used

    def _take(self, segment: Segment, data: bytes | None) -> None:
        held = self._pending[segment]
        held += data or b""
        if data is None or len(held) >= segment.used:
            if data is not None and self._lacks(segment):
                path = layout.segment_path(self._folder, segment.journal, segment.number)
                if not os.path.exists(path):
                    self._retention.claim(self._folder, segment.size)
                # Its own host exports it. This keeps the exporters here from sending it again.
                layout.write_file(os.path.join(self._folder, f"{segment.journal}.copy"), b"")
                layout.write_file(path, bytes(held), segment.size)
            del self._pending[segment]


def _progress(cursor: Mapping[str, Any]) -> tuple[int, ...]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return int(cursor["complete"]), int(cursor["segment"]), int(cursor["offset"])
    return ()
