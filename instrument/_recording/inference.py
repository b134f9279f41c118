"""Whether a process that cannot be asked is alive, from the heartbeats that its sampler left."""

from __future__ import annotations

from collections import defaultdict

from instrument._journal import heartbeat, layout
from instrument._journal.heartbeat import Beat, Vitals
from instrument._journal.liveness import Liveness
from instrument._journal.model import Process, State, facts_of
from instrument._journal.reader import Reader
from instrument._real import os, time

# Seconds for which a heartbeat may be overdue: until the process is in doubt, and until it is taken for dead.
LATE, PATIENCE = 2.0, 8.0
_GROUNDS = {"running": "", "unknown": "its heartbeat is late", "dead": "its heartbeat stopped"}


class Heartbeats:
    """The heartbeats of a run, read once for all of its journals, and again when that reading is old."""

    def __init__(self, folder: str) -> None:
        self.read_at = 0
        self._folder = folder
        self._samplers: dict[str | None, dict[str, list[int]]] = {}
        self._indexes: dict[str | None, heartbeat.Index] = {}

    def of(self, process: Process) -> Vitals:
        if (now := time.time_ns()) > self.read_at + 1e9:
            self.read_at, self._samplers, self._indexes = now, defaultdict(dict), {}
            for name, numbers in layout.journals(self._folder).items():
                if name.startswith(layout.SAMPLER):
                    sampler = Reader(self._folder, name).peek(numbers[-1])
                    self._samplers[facts_of(sampler).pid_space][name] = numbers
        facts = facts_of(process)
        if facts.pid_space not in self._indexes:
            self._indexes[facts.pid_space] = heartbeat.Index(self._folder, self._samplers[facts.pid_space])
        return self._indexes[facts.pid_space].vitals(process.id, facts.memory_cgroup)


def infer(journal: Reader, judged: Liveness, began: int, heartbeats: Heartbeats) -> Liveness:
    """For a journal with no exit in it. `judged` is what was known at `began`, before the journal was read."""
    process, facts = journal.process, facts_of(journal.process)
    if judged.state == "running" or process.pid is None:
        return judged
    if not judged.witnessed:
        # The copy of a journal stands still while its process goes on.
        if judged.state == "unknown" and os.path.exists(os.path.join(journal.folder, f"{journal.name}.copy")):
            return judged
        vitals = heartbeats.of(process)
        judged = judged._replace(vitals=vitals, time=vitals.beats[-1].time if vitals.beats else 0)
    if judged.state == "dead":
        return judged
    if not (judged.vitals.beats or facts.watched):
        return judged._replace(evidence="it ran elsewhere, with no sampler to leave a heartbeat")
    state = _state(journal, judged.vitals, min(began, heartbeats.read_at))
    if state is None:
        return judged._replace(evidence="its host's clock is ahead of this one")
    return judged._replace(state=state, certain=False, evidence=_GROUNDS[state])


def _state(journal: Reader, vitals: Vitals, at: int) -> State | None:
    beat = vitals.beats[-1] if vitals.beats else Beat(0)
    seen = max(beat.time, journal.last_time + journal.clock_ahead)
    # By its own clock, the file server's and the run's. Any of them may be the one that agrees with ours.
    times = (seen, seen + (beat.file_clock or 0) * 1e9, seen - journal.clock_ahead)
    ages = [(at - each) / 1e9 - (beat.due or 3.0) for each in times if each < time.time_ns() + PATIENCE * 1e9]
    if not ages:
        return None
    if min(ages) < LATE:
        return "running"
    return "unknown" if min(ages) < PATIENCE else "dead"
