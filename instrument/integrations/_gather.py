"""Brings a run's journals together over an engine's own connection, where hosts share no folder.

A worker runs `serve`, which keeps no state, so any worker of a host can answer for it. The caller runs `gather`.
A segment only grows, so the length of its records says whether a copy is up to date.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from instrument._capture import engines
from instrument._capture.session import flush
from instrument._capture.session.current import current_recorder
from instrument._capture.session.recorder import Recorder
from instrument._control import rendezvous
from instrument._guard import warn_once
from instrument._journal import delivery, format, layout, movement, processes
from instrument._journal.model import Process
from instrument._journal.retention import Retention
from instrument._kernel import process
from instrument._real import os, time
from instrument._recording.journal import journals
from instrument._units import plural
from instrument.integrations import _clock

CHUNK = 4 << 20
"""The most bytes of segments in one reply."""
_LARGEST_SMALL_FILE = 4 << 20
_AT_ONCE = 8
_MOST_NAMED = 5
_JOURNAL = re.compile(r"[ps]-[0-9a-f]{16}")
_SMALL_FILE = re.compile(
    rf"{_JOURNAL.pattern}\.(status|stop)|{processes.FILE.pattern}|{movement.FILE.pattern}|{movement.SNAPSHOT.pattern}"
)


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
    small_files: dict[str, bytes]
    """The host's list of processes, how they exited or were stopped, and when they moved."""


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
        is_shared = os.path.exists(os.path.join(folder, request.probe))
        return Reply(source, _list(recorder, is_shared), [])
    pieces: list[tuple[Segment, bytes | None]] = []
    room, journals_here = CHUNK, layout.journals(folder)
    for segment, offset in request.wanted:
        if room <= 0:
            break
        # With one source, a journal that is not here is gone. With more, it may be another host's.
        if segment.journal in journals_here or len(request.listed) == 1:
            data = _read(folder, segment.journal, segment.number, min(room, segment.used - offset), offset)
            pieces.append((segment, data or None))
            room -= len(data)
    return Reply(source, None, pieces)


def _read(folder: str, journal: str, number: int, limit: int = format.MAX_SEGMENT, at: int = 0) -> bytes:
    try:
        return layout.read_file(layout.segment_path(folder, journal, number), limit, at)
    except FileNotFoundError:
        return b""


def _list(recorder: Recorder, is_shared: bool) -> Listing:
    folder = recorder.folder
    flush.copy_spool(recorder)
    # Only its own host can tell that a process is dead. Judged first, so that its journal is whole when listed.
    deaths = {}
    for each in journals(folder):
        if each.judge() == "dead":
            witnessed = layout.read_json(layout.death_path(folder, each.name))
            deaths[each.name] = witnessed or {"cause": each.liveness.cause}
    flush.copy_spool(recorder)
    if is_shared:
        return Listing([], deaths, {}, 0, {}, process.pid_space(), {})
    segments: list[Segment] = []
    cursors = {}
    for journal, numbers in layout.journals(folder).items():
        if cursor := layout.read_json(layout.cursor_path(folder, journal)):
            cursors[journal] = cursor
        segments += _segments_of(folder, journal, numbers, is_dead=journal in deaths)
    dropped = layout.read_count(os.path.join(folder, layout.DROPPED), "spans")
    return Listing(segments, deaths, cursors, dropped, _clock.notes(folder), process.pid_space(), _small_files(folder))


def _segments_of(folder: str, journal: str, numbers: list[int], *, is_dead: bool) -> Iterator[Segment]:
    for number in numbers:
        data = _read(folder, journal, number)
        if not data:
            continue  # The size cap has just taken it.
        is_growing = number == numbers[-1] and not is_dead
        whole_records = data[: format.end_of_records(data)] if is_growing else data
        yield Segment(journal, number, _used(whole_records), len(data))


def _small_files(folder: str) -> dict[str, bytes]:
    found = {}
    for name in filter(_SMALL_FILE.fullmatch, layout.names_in(folder)):
        with contextlib.suppress(FileNotFoundError):
            found[name] = layout.read_file(os.path.join(folder, name), _LARGEST_SMALL_FILE)
    return found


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
    request = GatherRequest(carrier, probe, frozenset(), [])
    retention = Retention(os.path.dirname(folder), recorder.settings.max_size)
    claims: dict[str, _Download] = {}
    try:
        with ThreadPoolExecutor(_AT_ONCE, "instrument-gather") as pool:
            downloads = {name: _Download(folder, retention, request, claims) for name in workers}
            results = {name: pool.submit(downloads[name].run, ask, patience) for name, ask in workers.items()}
    finally:
        layout.remove(os.path.join(folder, probe))
    errors = {name: result.exception() for name, result in results.items() if result.exception()}
    for name, error in errors.items():
        warn_once("gather", f"gathering from {name} failed ({type(error).__name__}: {error}). Call gather() again.")
    return not errors


class Finished(NamedTuple):
    """A process of which no gather can bring more."""

    process: Process
    is_copy: bool
    """It had ended when its journal was copied. Otherwise it writes to this very folder."""


def finished_processes() -> Iterator[Finished]:
    recorder = current_recorder(sampled=False)
    if recorder is None:
        return
    for journal in journals(recorder.folder, layout.PROGRAM):
        is_copy = delivery.is_copy(recorder.folder, journal.name)
        has_ended = journal.facts.exited or os.path.exists(layout.death_path(recorder.folder, journal.name))
        if has_ended or not is_copy:
            yield Finished(journal.process, is_copy)


def warn_of_departed(kind: str, names: Collection[str]) -> None:
    listed = ", ".join(sorted(names)[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
    warn_once(
        "gather departed",
        f"{plural(len(names), kind)} ({listed}) ended before gather() had all that was recorded there. "
        "Copy the files of this run's folder on that host into the one here.",
    )


class _Download:
    """The conversation with one worker."""

    def __init__(self, folder: str, retention: Retention, request: GatherRequest, claims: dict[str, _Download]) -> None:
        self._folder = folder
        self._retention = retention
        self._request = request
        self._claims = claims
        self._listed: set[str] = set()
        self._pending: dict[Segment, bytearray] = {}
        self._deaths: dict[str, dict[str, Any]] = {}

    def run(self, ask: Ask, patience: int) -> None:
        fruitless_replies = 0
        while fruitless_replies < patience:
            fruitless_replies = 0 if self._ask_once(ask) else fruitless_replies + 1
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

    def _ask_once(self, ask: Ask) -> bool:
        """True if the reply brought something new."""
        wanted = [(segment, len(data)) for segment, data in self._pending.items()]
        sent = time.time_ns()
        reply = ask(self._request._replace(listed=frozenset(self._listed), wanted=wanted))
        ahead = _clock.Offset().narrow(sent, reply.arrived, reply.answered, time.time_ns())
        if reply.listing is not None and reply.source not in self._listed:
            self._listed.add(reply.source)
            # The workers of one host all list the same files, so only the first to answer is asked for them.
            if self._claims.setdefault(reply.source, self) is self:
                self._plan(reply.source, reply.listing, ahead)
            return True
        for segment, data in reply.pieces:
            self._take(segment, data)
        return bool(reply.pieces)

    def _plan(self, source: str, listing: Listing, ahead: _clock.Offset) -> None:
        if not _is_well_formed(source, listing):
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
            path = layout.clock_path(self._folder, pid_space)
            if not os.path.exists(path):
                layout.write_json(path, note)
        for name, data in listing.small_files.items():
            # A worker on this very host has a list of processes with the same name as ours.
            is_also_ours = name == os.path.basename(processes.path_of(self._folder, process.pid_space()))
            if not is_also_ours:
                layout.write_file(os.path.join(self._folder, name), data)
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
        """`data` is None if the segment has gone from its host."""
        if data is None:
            del self._pending[segment]
            return
        self._pending[segment] += data
        if len(self._pending[segment]) >= segment.used:
            self._store(segment, bytes(self._pending.pop(segment)))

    def _store(self, segment: Segment, data: bytes) -> None:
        if not self._lacks(segment):
            return
        path = layout.segment_path(self._folder, segment.journal, segment.number)
        if not os.path.exists(path):
            self._retention.claim(self._folder, segment.size)
        # Its own host exports it. This keeps the exporters here from sending it again.
        layout.write_file(os.path.join(self._folder, f"{segment.journal}.copy"), b"")
        layout.write_file(path, data, segment.size)


def _is_well_formed(source: str, listing: Listing) -> bool:
    """Its names become paths here, and its sizes those of files."""
    labels = source, listing.pid_space, *listing.clocks
    names = *(segment.journal for segment in listing.segments), *listing.deaths, *listing.cursors
    return (
        all(label.isalnum() for label in labels)
        and all(_JOURNAL.fullmatch(name) for name in names)
        and all(_SMALL_FILE.fullmatch(name) for name in listing.small_files)
        and all(0 < segment.number < 10**12 for segment in listing.segments)
        and all(0 <= segment.used <= segment.size <= format.MAX_SEGMENT for segment in listing.segments)
    )


def _progress(cursor: Mapping[str, Any]) -> tuple[int, ...]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return int(cursor["complete"]), int(cursor["segment"]), int(cursor["offset"])
    return ()
