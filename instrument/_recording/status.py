"""How a run ended: as its main processes did. Every command that names a status gets it here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from instrument._journal import heartbeat, layout
from instrument._kernel import process as kernel
from instrument._real import os, time
from instrument._recording.inference import PATIENCE
from instrument._recording.journal import Journal, journals

Status = Literal["running", "finished", "failed", "killed", "unknown"]
# A worker that was last seen this close to its parent's exit went with it.
_SHUTDOWN_NS = 1_500_000_000


class Main(NamedTuple):
    """A process that no other process of the run started: the program, a rank, or `instrument run`."""

    status: Status
    time: int
    """When it was last known to be alive."""
    journal: Journal | None = None
    """None where only its workers recorded."""
    failure: dict[str, Any] | None = None
    notes_stops: bool = False


class Outcome(NamedTuple):
    status: Status
    mains: list[Main]
    """With the programs directly under `instrument run`."""
    lost: list[Journal]
    """The processes that died, other than workers that their parent shut down."""


def judge(folder: str, programs: Sequence[Journal]) -> Outcome:
    """From the programs' journals, of which the last segments must have been read."""
    family = _Family(
        folder, [journal for journal in programs if journal.process.pid is not None or journal.process.state == "dead"]
    )
    lost = [journal for journal in family.journals if family.was_lost(journal)]
    return Outcome(_status(family, lost), list(family.mains.values()), lost)


def wait_for_heartbeats(folder: str) -> None:
    """Wait until each process elsewhere has shown that it is alive, or is taken for dead: ten seconds or so at most.

    Without this, a job that was killed a moment ago passes for a live one.
    """
    deadline = time.monotonic() + PATIENCE + 5
    elsewhere = [each for each in journals(folder, layout.PROGRAM) if each.judge() == "unknown"]
    doubtful = {each: last_seen(each) for each in elsewhere if _in_doubt(each)}
    while doubtful and time.monotonic() < deadline:
        time.sleep(0.25)
        doubtful = {each: seen for each, seen in doubtful.items() if _in_doubt(each) and last_seen(each) == seen}


def _in_doubt(journal: Journal) -> bool:
    return journal.skim().process.state in ("running", "unknown") and not journal.liveness.certain


def last_seen(journal: Journal) -> int:
    return max(journal.last_time, journal.liveness.time and journal.liveness.time - journal.clock_ahead)


def _status(family: _Family, lost: list[Journal]) -> Status:
    wrappers = [main for main in family.mains.values() if main.journal and main.journal.facts.wrapper]
    deciding = [main for key, main in family.mains.items() if key not in family.wrapped]
    statuses = {main.status for main in deciding}
    over = max((main.time for main in deciding), default=0)
    bad = [main for main in deciding if main.status in ("killed", "failed")]
    # A pool's workers may wait for ever for a parent that was killed.
    others = (
        journal for journal in family.journals if not (bad and (journal.facts.lifetime or journal.process.worker))
    )
    if "running" in statuses or any(_works_on(journal, over) for journal in others):
        return "running"
    if not bad:
        return "unknown" if "unknown" in statuses or not deciding else "finished"
    # The first to go wrong is the cause: a launcher then ends the other ranks, and itself fails.
    if all(main.status == "failed" and main in wrappers for main in bad):
        inner = (family.mains[key] for key in family.wrapped)
        bad = [m for m in inner if m.status == "failed" or (m.status == "killed" and m.journal in lost)] or bad
    return min(bad, key=lambda main: main.time).status


def _works_on(journal: Journal, over: int) -> bool:
    """Whether a process keeps the run going after its main ones. An engine's idle worker does not."""
    if journal.process.state != "running" or journal.facts.exited or journal.facts.ending:
        return False
    if journal.process.worker is not None and not journal.open:
        return False
    # Elsewhere, its last heartbeat may be from just before its container ended.
    return journal.liveness.certain or last_seen(journal) > over + _SHUTDOWN_NS


def _own_status(journal: Journal) -> Status:
    state, facts = journal.process.state, journal.facts
    if facts.ending in ("killed", "failed"):
        return "killed" if facts.ending == "killed" else "failed"
    # `instrument run` is still there as it prints its report.
    if facts.exited or state == "exited":
        return "failed" if facts.failure else "finished"
    if state == "dead":
        # The record of its exit may be among those that are missing.
        return "unknown" if journal.incomplete and not journal.liveness.witnessed else "killed"
    return state


def _exit_status(stem: str) -> dict[str, Any] | None:
    """As a failure, unless it was 0 or is not known."""
    code = layout.read_json(stem + heartbeat.STATUS).get("status")
    return {"type": "SystemExit", "message": f"exit status {code}", "status": code} if type(code) is int else None


_Key = tuple[str | None, object]


class _Family:
    """Which processes of a run are main ones, and which work for them."""

    def __init__(self, folder: str, programs: list[Journal]) -> None:
        self._folder = folder
        self.journals = programs
        self.mains: dict[object, Main] = {}
        self.wrapped: set[object] = set()
        self._main_of: dict[str, Main | None] = {}
        self._by_pid: dict[_Key, list[Journal]] = {}
        for journal in sorted(programs, key=lambda journal: journal.last_time):
            self._by_pid.setdefault((journal.facts.pid_space, journal.process.pid), []).append(journal)
        # Parents first.
        for journal in sorted(programs, key=lambda journal: len(journal.facts.ancestors or ())):
            self._place(journal)
        if not self.mains:  # Only an engine's workers recorded.
            self.mains = {journal.name: self._as_main(journal) for journal in programs}

    def _find(self, journal: Journal, pid: object) -> Journal | None:
        """The process that had this pid as `journal`'s began."""
        found = self._by_pid.get((journal.facts.pid_space, pid), ()) if type(pid) is int else ()
        older = [each for each in found if (each.facts.start or 0) <= (journal.facts.start or 0)]
        return max(reversed(older), key=lambda each: each.facts.start or 0, default=None)

    def _place(self, journal: Journal) -> None:
        facts = journal.facts
        pids = (facts.root_pid, *(facts.ancestors or (journal.process.parent_pid,)))
        above = next((each for pid in pids if (each := self._find(journal, pid)) and each is not journal), None)
        if self._find(journal, journal.process.pid) not in (journal, None):
            self._main_of[journal.name] = None  # It called `exec`, and goes on in another journal.
        elif above is not None and not above.facts.wrapper:
            self._main_of[journal.name] = self.mains.get(above.name) or self._main_of.get(above.name)
        elif root := self._unrecorded_root(journal, wrapped=above is not None):
            self._main_of[journal.name] = self.mains.setdefault(key := (facts.pid_space, facts.root_pid), root)
            self.wrapped |= {key} if above else set()
        elif journal.process.worker is not None or self._stop_signal(journal):
            self._main_of[journal.name] = self.mains.get(above.name) if above else None
        else:
            self.mains[journal.name] = self._as_main(journal, wrapped=above is not None)
            self.wrapped |= {journal.name} if above else set()

    def _as_main(self, journal: Journal, *, wrapped: bool = False) -> Main:
        status, failure = _own_status(journal), journal.facts.failure
        # `instrument run` records the exit status itself.
        if status == "finished" and not wrapped and journal.process.worker is None:
            failure = _exit_status(os.path.join(self._folder, journal.name))
            status = "failed" if failure else status
        if status == "killed" and (journal.facts.stopping or self._stop_signal(journal) == "SIGTERM"):
            status = "finished"
        return Main(status, last_seen(journal), journal, failure, bool(journal.facts.notes_stops))

    def _unrecorded_root(self, worker: Journal, *, wrapped: bool) -> Main | None:
        facts = worker.facts
        if facts.root_pid is None or facts.root_start is None:
            return None
        if known := self.mains.get((facts.pid_space, facts.root_pid)):
            return known
        path = heartbeat.exit_path(self._folder, facts.pid_space, facts.root_pid, facts.root_start)
        note = layout.read_json(path)
        if type(ended := note.get("time")) is int:
            failure = note["failure"] if isinstance(note.get("failure"), dict) else None
            failure = failure or (None if wrapped else _exit_status(path))
            status: Status = "failed" if failure else "finished"
            return Main(status, ended - worker.clock_ahead, None, failure, bool(note.get("notes_stops")))
        if facts.pid_space != kernel.pid_space():
            return None
        if kernel.is_alive(facts.root_pid, facts.root_start):
            return Main("running", 0, notes_stops=bool(facts.root_notes_exit))
        # It may have written the note since we looked.
        noted = os.path.exists(path)
        return Main("running" if noted else "killed", last_seen(worker)) if facts.root_notes_exit else None

    def _stop_signal(self, journal: Journal) -> object:
        dead = journal.process.state == "dead"
        return dead and layout.read_json(heartbeat.stop_path(self._folder, journal.name)).get("signal")

    def was_lost(self, journal: Journal) -> bool:
        facts, end = journal.facts, journal.liveness
        if (own := self.mains.get(journal.name)) is not None:
            return own.status == "killed" and not self._exited_at_once(journal)
        if journal.process.state != "dead" or (journal.incomplete and not end.witnessed):
            return False
        if end.cause != "killed" and end.certain:
            return True
        main, stop = self._main_of[journal.name], self._stop_signal(journal)
        # Dask's nanny terminates a worker that is over its limit. One that is closed says so itself.
        announces = facts.lifetime == "announced"
        if facts.stopping or (stop == "SIGTERM" and not announces):
            return False
        noted = bool(facts.lifetime and main and main.notes_stops and end.witnessed and not stop)
        # Idle, it may have left by `os._exit`, as forks do.
        if not (journal.open or noted or announces):
            return False
        parents = [main] if main else list(self.mains.values())
        if any(parent.status in ("running", "killed", "unknown") for parent in parents) or not parents:
            return True
        margin = 0 if announces or (noted and facts.lifetime == "noted") else _SHUTDOWN_NS
        return last_seen(journal) < max(parent.time for parent in parents) - margin

    def _exited_at_once(self, journal: Journal) -> bool:
        """`instrument run` saw it exit with a status, so it called `os._exit`, and it left no span open."""
        parent = self._find(journal, journal.process.parent_pid)
        watched = parent is not None and parent.facts.wrapper and parent.facts.ending != "killed"
        return bool(watched and parent and parent.process.state != "dead" and not journal.open)
