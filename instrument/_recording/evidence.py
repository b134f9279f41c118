"""All that a recording says about the end of one process. `endings.py` decides what it means.

There are four witnesses: the process itself, the sampler, `instrument run` for its command, and the kernel of this
host. Each function here adds what one of them said. Stored values are checked: a recording may come from anywhere.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from instrument._journal import heartbeat, layout
from instrument._journal.heartbeat import Vitals
from instrument._journal.liveness import exit_status_in
from instrument._journal.model import Facts, Process, State, facts_of
from instrument._journal.processes import ProcessRecord
from instrument._kernel import process as kernel
from instrument._real import os
from instrument._recording.journal import Journal

Failure = Mapping[str, Any]
"""The `type`, `message` and `stacktrace` of the exception that ended a process. `SystemExit` also has a `status`."""


@dataclass(frozen=True)
class Evidence:
    state: State = "unknown"
    """`running`, `dead` or `unknown`. Whether a dead process exited is for the table to say."""
    is_inferred: bool = False
    """The state rests on heartbeats alone."""
    grounds: str = ""
    """In words, why the state is inferred or unknown."""
    time: int = 0
    """Of its exit record, or else when it was last known to be alive. By the run's clock."""
    clock_ahead: int = 0
    """Add this for the time by its own host's clock, which heartbeats go by."""

    # What the process said.
    records: bool = False
    """It has a journal."""
    exit_record: bool = False
    called_os_exit: bool = False
    failure: Failure | None = None
    replaced: bool = False
    notes_exits: bool = False
    """Had it exited, by whatever way of Python's, it would have left a record."""
    notes_stops: bool = False
    """It leaves a note for each multiprocessing worker that it stops."""
    open_spans: bool = False
    records_missing: bool = False
    """The end of its journal is lost, and an exit record may have been in it."""

    # What others saw.
    exit_status: int | None = None
    """Its exit code, or minus the signal."""
    witnessed: bool = False
    """The sampler or `instrument run` outlived it, and read the OOM killer's count."""
    oom_kill: bool = False
    """That count rose as it ended."""
    earlier_oom_kill: bool = False
    """It had risen some seconds before."""
    limit: str = ""
    """In words, the user's limit for which we stopped it."""
    stopped_at: int | None = None
    """When `instrument run` was told to stop it or began to at a limit, by its host's clock."""
    stalled_at: int | None = None
    """When `instrument run --max-stall` began to stop it, by its host's clock."""
    stop_signal: str | None = None
    """The last that its parent, or `instrument run`, sent in order to stop it."""
    outlived_the_run: bool = False
    """It was running when `instrument attach` left. What became of it since is no part of the run."""
    vitals: Vitals = field(default_factory=Vitals)

    # Where it ran.
    process: Process = field(default_factory=lambda: Process(""))
    """Its own facts or, for the command of `instrument run`, those that it inherited."""
    folder: str = ""

    @property
    def facts(self) -> Facts:
        return facts_of(self.process)

    @property
    def left_at_once(self) -> bool:
        """If it exited, it did so without unwinding its stack, and so in the middle of whatever it was doing."""
        return self.called_os_exit or not self.exit_record

    @property
    def host_time(self) -> int:
        return self.time + self.clock_ahead


def last_seen(journal: Journal) -> int:
    """When the process was last known to be alive, by the run's clock."""
    by_the_sampler = journal.liveness.time and journal.liveness.time - journal.clock_ahead
    return max(journal.last_time, by_the_sampler)


def of_journal(journal: Journal) -> Evidence:
    """Of the program that wrote a journal, whose last segment has been read."""
    facts, seen, state = journal.facts, journal.liveness, journal.process.state
    stem = os.path.join(journal.folder, journal.name)
    exit_status = seen.status if facts.exit_status is None else exit_status_in(facts.exit_status)
    if exit_status is None and (facts.exited or state == "dead"):
        exit_status = _status_at(stem)
    limit = seen.evidence if seen.cause == "limit_exceeded" else ""
    if state == "dead":
        limit = facts.limit_exceeded or limit
    return Evidence(
        state="dead" if state == "exited" else state,
        is_inferred=not seen.certain,
        grounds="" if seen.cause == "limit_exceeded" else seen.evidence,
        time=last_seen(journal),
        clock_ahead=journal.clock_ahead,
        records=True,
        exit_record=bool(facts.exited),
        called_os_exit=facts.exit_status is not None,
        failure=facts.failure,
        replaced=bool(facts.replaced) or seen.replaced,
        notes_exits=bool(facts.notes_exits),
        notes_stops=bool(facts.notes_stops),
        open_spans=bool(journal.open),
        records_missing=journal.incomplete,
        exit_status=exit_status,
        witnessed=seen.witnessed,
        oom_kill=seen.cause == "oom_killed",
        limit=limit or ("it passed a limit" if seen.cause == "limit_exceeded" else ""),
        stop_signal=_stop_signal(journal) if state == "dead" else None,
        vitals=seen.vitals,
        process=journal.process,
        folder=journal.folder,
    )


def _status_at(stem: str) -> int | None:
    """The C library is told the status after Python has finished, so that goes to a file of its own."""
    return exit_status_in(layout.read_json(stem + heartbeat.STATUS).get("status"))


def _stop_signal(journal: Journal) -> str | None:
    return _text(layout.read_json(heartbeat.stop_path(journal.folder, journal.name)).get("signal"))


def _text(stored: object) -> str | None:
    return stored[:1024] if isinstance(stored, str) else None


def _time(stored: object) -> int | None:
    return stored if type(stored) is int and 0 < stored < 1 << 63 else None


def with_kernel(known: Evidence, pid_space: str | None, pid: int | None, start: int | None) -> Evidence:
    """For a process with no journal. Only its own host can be asked."""
    if pid is None or start is None or pid_space != kernel.pid_space():
        return known
    return replace(known, state="running" if kernel.is_alive(pid, start) else "dead", is_inferred=False, grounds="")


def with_exit_note(known: Evidence, path: str) -> Evidence:
    """A program that imports us but records nothing leaves a note as it exits, if it had workers."""
    note = layout.read_json(path)
    time = _time(note.get("time"))
    if time is None:
        return known
    failure, exit_status = note.get("failure"), exit_status_in(note.get("status"))
    return replace(
        known,
        time=time - known.clock_ahead,
        exit_record=True,
        notes_stops=bool(note.get("notes_stops")),
        failure=failure if isinstance(failure, dict) else None,
        exit_status=_status_at(path) if exit_status is None else exit_status,
    )


def with_sampler(known: Evidence, record: ProcessRecord) -> Evidence:
    if not (known.records or known.exit_record) and record.seen_time:
        known = replace(known, time=record.seen_time - known.clock_ahead)
    if not record.ended:
        return known
    known = replace(known, state="dead", is_inferred=False, grounds="", oom_kill=known.oom_kill or record.oom)
    exit_status = exit_status_in(record.status)
    if exit_status is None:
        return known
    return replace(known, exit_status=exit_status, witnessed=True)


def with_failure(known: Evidence, noted: Mapping[str, Any]) -> Evidence:
    """What our `sitecustomize` noted in a Python process below `instrument run`."""
    if known.failure or not isinstance(noted.get("failure"), dict):
        return known
    time = _time(noted.get("time"))
    if time is not None and not known.records:
        known = replace(known, time=time - known.clock_ahead)
    return replace(known, failure=noted["failure"], exit_record=True)


def with_wrapper(known: Evidence, command: Mapping[str, Any]) -> Evidence:
    """`instrument run` is its command's parent, so it is told the exit status on any system."""
    # It notes these before its first signal, so the cause is known even if it is then killed itself.
    known = replace(known, stopped_at=_time(command.get("stopped_at")))
    if stalled_at := _time(command.get("stalled_at")):
        known = replace(known, stalled_at=stalled_at, limit=_text(command.get("limit")) or known.limit)
    exit_status = exit_status_in(command.get("status"))
    if exit_status is None:
        # `instrument attach` is not its parent, and may see no more than that it has gone.
        return replace(known, state="dead", is_inferred=False, grounds="") if command.get("ended") else known
    return replace(
        known,
        state="dead",
        is_inferred=False,
        grounds="",
        exit_status=exit_status,
        witnessed=True,
        # The sampler knows which of several deaths an OOM kill explains, and `instrument run` does not.
        oom_kill=known.oom_kill or (bool(command.get("oom_kill")) and not (known.records and known.witnessed)),
        earlier_oom_kill=bool(command.get("earlier_oom_kill")),
        limit=_text(command.get("limit")) or known.limit,
        stop_signal=_text(command.get("stop_signal")),
    )
