"""What became of a process whose end no sampler saw, from the heartbeats that it left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from instrument import _units as units
from instrument._journal import heartbeat, layout
from instrument._journal.heartbeat import Beat, Vitals
from instrument._journal.liveness import Liveness
from instrument._journal.model import Process, State, facts_of
from instrument._journal.reader import Reader
from instrument._kernel import cgroup
from instrument._kernel import process as kernel
from instrument._real import os, time

# Seconds for which a heartbeat may be overdue: until the process is in doubt, and until it is taken for dead.
_LATE, PATIENCE = 2.0, 8.0
_FULL = 0.9
# Seconds from the last record to the kill, at most: the sampler looks every tenth of a second.
_UNSEEN = 0.3
# Seconds. Slurm checks time limits twice a minute, and Slurm and Kubernetes send SIGKILL 30 s after SIGTERM.
_GRACE = 90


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
    if judged.state == "unknown":
        if not (judged.vitals.beats or facts.watched):
            return judged._replace(evidence="it ran elsewhere, with no sampler to leave a heartbeat")
        if (state := _state(journal, judged.vitals, min(began, heartbeats.read_at))) is None:
            return judged._replace(evidence="its host's clock is ahead of this one")
        evidence = "" if state == "running" else "its heartbeat stopped" if state == "dead" else "its heartbeat is late"
        judged = judged._replace(state=state, certain=False, evidence=evidence)
    if judged.state == "dead" and facts.limit_exceeded:
        return judged._replace(cause="limit_exceeded", certain=True, evidence=facts.limit_exceeded)
    return _explain(journal, judged) if judged.state == "dead" and judged.cause == "killed" else judged


def _state(journal: Reader, vitals: Vitals, at: int) -> State | None:
    beat = vitals.beats[-1] if vitals.beats else Beat(0)
    seen = max(beat.time, journal.last_time + journal.clock_ahead)
    # By its own clock, the file server's and the run's. Any of them may be the one that agrees with ours.
    times = (seen, seen + (beat.file_clock or 0) * 1e9, seen - journal.clock_ahead)
    ages = [(at - each) / 1e9 - (beat.due or 3.0) for each in times if each < time.time_ns() + PATIENCE * 1e9]
    if not ages:
        return None
    return "running" if min(ages) < _LATE else "unknown" if min(ages) < PATIENCE else "dead"


def _explain(journal: Reader, end: Liveness) -> Liveness:
    facts, beats = facts_of(journal.process), end.vitals.beats
    seen = max(end.time, journal.last_time + journal.clock_ahead)
    if facts.time_limit_at and -3 < seen / 1e9 - facts.time_limit_at < _GRACE:
        return end._replace(evidence="probably at the scheduler's time limit, which was due just then")
    if any(beat.signal and seen - beat.time < _GRACE * 1e9 for beat in beats):
        return end._replace(evidence="the job was sent SIGTERM, as when it is cancelled, preempted or out of time")
    if evidence := _over_the_workers_limit(journal, beats, seen):
        return end._replace(cause="oom_killed", certain=False, evidence=evidence)
    if end.witnessed:
        return end  # The sampler read the OOM killer's count.
    if evidence := _ran_into_the_limit(end.vitals, seen) or _counted_since(journal, end.vitals, seen):
        return end._replace(cause="oom_killed", certain=False, evidence=evidence)
    return end


def _over_the_workers_limit(journal: Reader, beats: Sequence[Beat], seen: int) -> str | None:
    """Dask's nanny terminates a worker at 95% of its `memory_limit`, and may see a rise before the sampler does."""
    facts = facts_of(journal.process)
    if not facts.worker_memory_limit or facts.stopping:
        return None
    held = max((beat.memory or 0 for beat in beats if seen - beat.time < 1.5e9), default=0)
    terminated = layout.read_json(heartbeat.stop_path(journal.folder, journal.name)).get("signal") == "SIGTERM"
    if held < facts.worker_memory_limit * 0.8 and not terminated:
        return None
    limit = f"Dask's memory_limit of {units.size(facts.worker_memory_limit)}"
    return (
        f"its nanny terminated it, as it does near {limit}" if terminated else f"it held {units.size(held)} of {limit}"
    )


def _ran_into_the_limit(vitals: Vitals, seen: int) -> str | None:
    if not vitals.cgroup:
        return None
    last, due = vitals.cgroup[-1], vitals.beats[-1].due or 1.0
    # A sampler that died on its own, earlier, says nothing of the end.
    if not last.used or not last.limit or seen > last.time + (due + _LATE) * 1e9:
        return None
    before = vitals.cgroup[-2] if len(vitals.cgroup) > 1 else last
    rate = (last.used - (before.used or last.used)) / max(0.02, (last.time - before.time) / 1e9)
    # What a spool had yet to copy is lost too.
    reaches = last.used > last.limit / 2 and last.used + rate * max(_UNSEEN, due - 1) >= last.limit
    if last.used < last.limit * _FULL and not reaches:
        return None
    return (
        f"the job and its sampler stopped together, with the cgroup at {units.size(last.used)} of its "
        f"{units.size(last.limit)}{' and rising fast' * reaches}"
    )


def _counted_since(journal: Reader, vitals: Vitals, seen: int) -> str | None:
    """The cgroup's count has no dates or names, so a kill is put down to this process only if it is a likely victim."""
    process, facts = journal.process, facts_of(journal.process)
    beat = vitals.beats[-1] if vitals.beats else Beat(0)
    before = facts.oom_kills if beat.oom_kills is None else beat.oom_kills
    if facts.pid_space != kernel.pid_space() or before is None or not process.memory_limit:
        return None
    held = beat.memory or process.peak_memory or 0
    kills = (cgroup.oom_kills(facts.memory_cgroup) or 0) - before
    if kills <= 0 or held < process.memory_limit / 4 or kills <= _others_killed(journal, seen):
        return None
    return "the OOM killer has struck in its cgroup since it was last seen, and it was a large process there"


def _others_killed(journal: Reader, since: int) -> int:
    """How many later deaths in this cgroup the samplers of any run put down to the OOM killer."""
    paths = (
        os.path.join(run, name)
        for run in layout.runs(os.path.dirname(journal.folder))
        for name in layout.names_in(run)
        if name.endswith(".end")
    )
    group = facts_of(journal.process).memory_cgroup
    return sum(
        death.get("cause") == "oom_killed" and type(death.get("time")) is int and death["time"] > since
        for death in map(layout.read_json, paths)
        if death.get("memory_cgroup") == group
    )
