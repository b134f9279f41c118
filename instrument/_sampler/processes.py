"""Lists every process of the run on this host, whether it imports instrument or not.

The kernel tells nobody but a parent that a process has started, so the sampler looks for new ones at each tick, and
sooner just after a change, when a script is about to start its next step. It does say when one ends, and the sampler
wakes for that. What is written here is evidence: what it means is decided when the run is read.
"""

from __future__ import annotations

import dataclasses
import select
import signal
import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from instrument._capture.session import ranks
from instrument._control.rendezvous import Member
from instrument._journal.processes import ProcessList, ProcessRecord
from instrument._kernel import cgroup, process, programs, tree
from instrument._kernel.allowance import Allowance
from instrument._kernel.exit_status import ExitWatch
from instrument._kernel.files import HAS_PROC
from instrument._kernel.lineage import Followed, Lineage
from instrument._kernel.process import Stat

# Seconds between looks. The gap starts short after a change, and doubles.
_SHORTEST_GAP, _USUAL_GAP = 0.01, 0.1
_SHARE_OF_A_CORE = 0.005
# CPU seconds that it costs the sampler to wake up at all.
_COST_OF_WAKING = 0.0003
# A process that records has samples of its own, so it is read only this often, in seconds.
_READ_MEMBER_EVERY = 1.0
# The usage of a live process is written again once it is older by this share, within these bounds in seconds.
_OLDER_BY, _REWRITE_SOONEST, _REWRITE_LATEST = 0.1, 1.0, 60.0
# A victim of the OOM killer frees its memory before it is seen to end, at about 1 GB/s.
_OOM_DELAY, _FREEING_SECONDS_PER_BYTE = 2.0, 1e-9


class _OomKills:
    """The kills in one memory cgroup that no process's end has accounted for."""

    def __init__(self, folder: str, count: int | None) -> None:
        self._folder = folder
        self._count = count
        self._noticed: deque[float] = deque(maxlen=1000)

    def look(self) -> None:
        count = cgroup.oom_kills(self._folder)
        if count is not None and self._count is not None:
            self._noticed.extend([time.monotonic()] * (count - self._count))
        self._count = count

    def has_one(self, within: float) -> bool:
        """Whether one was noticed in so many seconds."""
        self.look()
        return bool(self._noticed) and self._noticed[-1] >= time.monotonic() - within

    def account_for_one(self) -> None:
        self._noticed.pop()


class _Earlier(NamedTuple):
    """What a process had used before `instrument attach` came, which is not the run's."""

    user: float
    system: float
    reaped: float
    peak_mark: int | None


@dataclass(eq=False)
class _Entry:
    """A process that has not been seen to end."""

    followed: Followed
    state: Stat
    """As last read while it had its memory."""
    record: ProcessRecord
    exit: ExitWatch
    oom_kills: _OomKills | None
    alive_at: int = 0
    """Nanoseconds since the epoch."""
    clock: float | None = None
    """Its CPU clock when it was last read. With the same clock, nothing about it has changed."""
    read_at: float = 0.0
    write_at: float = 0.0
    earlier: _Earlier | None = None

    def learn(self, **facts: Any) -> None:
        self.record = dataclasses.replace(self.record, **facts)

    def learn_cpu(self, state: Stat) -> None:
        user, system, reaped = _cpu_of(state)
        if (earlier := self.earlier) is not None:
            # The split between the two is an estimate that wavers.
            total = max(0.0, user + system - earlier.user - earlier.system)
            system = min(total, max(0.0, system - earlier.system))
            user, reaped = total - system, max(0.0, reaped - earlier.reaped)
        self.learn(cpu_user=round(user, 6), cpu_system=round(system, 6), reaped_cpu=round(reaped, 6))


def _cpu_of(state: Stat) -> tuple[float, float, float]:
    """Its own user and system time, and that of the children that it has reaped."""
    user, system = process.cpu(state._replace(reaped_user=0.0, reaped_system=0.0))
    return user, system, state.reaped_user + state.reaped_system


class _Exits:
    """Tells which processes have ended, in that order. Without pidfds it tells of none, and a look finds them."""

    def __init__(self) -> None:
        self._epoll = select.epoll() if sys.platform == "linux" else None
        self._entries: dict[int, _Entry] = {}
        self.descriptors = [] if self._epoll is None else [self._epoll.fileno()]

    def add(self, entry: _Entry) -> None:
        if self._epoll is not None and entry.exit.descriptor is not None:
            self._epoll.register(entry.exit.descriptor, select.EPOLLIN)
            self._entries[entry.exit.descriptor] = entry

    def remove(self, entry: _Entry) -> None:
        # Closing the pidfd would not do this, since the sampler's forks hold copies of it.
        if self._epoll is not None and entry.exit.descriptor is not None:
            self._epoll.unregister(entry.exit.descriptor)
            del self._entries[entry.exit.descriptor]

    def ended(self) -> list[_Entry]:
        return [] if self._epoll is None else [self._entries[descriptor] for descriptor, _ in self._epoll.poll(0)]


class Census:
    def __init__(self, first: Member) -> None:
        self._space, self._host = process.pid_space(), process.host_name()
        self._list = ProcessList(first.folder, self._space, first.settings["max_size"])
        self._lineage = Lineage()
        self._entries: dict[int, _Entry] = {}
        """By pid."""
        self._exits = _Exits()
        self._ends_of_members: dict[str, ProcessRecord | None] = {}
        """By journal, from `admit` until `take_end`."""
        self._oom_kills: dict[str, _OomKills] = {}
        self._new_pythons: list[tuple[int, str | None]] = []
        self._allowance = Allowance()
        self._gap = _SHORTEST_GAP
        self._looked_at = self._oom_kills_at = 0.0
        self._attached_at = time.time_ns() if first.attached else 0
        for record in self._list.unended():
            self._resume(record, first)

    @property
    def descriptors(self) -> list[int]:
        """Readable once a process has ended. Then call `note_ends`."""
        return self._exits.descriptors

    def admit(self, member: Member) -> None:
        """A process has joined the run. The launcher or program that it works for belongs to the run too."""
        launcher = member.facts.get("launcher")
        above = process.stat(launcher) if launcher else None
        if above is not None and above.start <= member.start:
            self._entry_of(above, member)
        state = process.stat(member.pid)
        if state is not None and state.start == member.start:
            entry = self._entry_of(state, member)
            entry.oom_kills = self._oom_kills_of(member)
            self._ends_of_members[member.journal] = None
            entry.learn(journal=member.journal, rank=member.facts.get("rank"))
            self._write(entry)
            if (target := member.attached_state()) is not None:
                self._entry_of(target, member)
                for followed in self._lineage.search():
                    self._add(followed)
            self._list.write()
        self._gap = _SHORTEST_GAP

    def look(self) -> float:
        """Find the new processes and read the others, if that is due. Returns the seconds until it next is."""
        now = time.monotonic()
        # A little early is better than a wake-up of its own.
        if now < self._looked_at + self._gap / 2:
            return self._looked_at + self._gap - now if self._gap < _USUAL_GAP else _USUAL_GAP
        if not self._allowance.is_open(_SHARE_OF_A_CORE):
            return _USUAL_GAP
        cpu = time.process_time() - (_COST_OF_WAKING if self._gap < _USUAL_GAP else 0.0)
        self._looked_at, self._gap = now, min(_USUAL_GAP, 2 * self._gap)
        self._end([entry for entry in list(self._entries.values()) if not self._read_if_due(entry, now)])
        for followed in self._lineage.search():
            self._add(followed)
        if now > self._oom_kills_at + 1:
            self._oom_kills_at = now
            for kills in self._oom_kills.values():
                kills.look()
        self._list.write()
        self._allowance.spend(time.process_time() - cpu)
        return self._gap

    def take_new_pythons(self) -> list[tuple[int, str | None]]:
        """The pid and the program of each that was found since the last call. Workers are like their parents."""
        found, self._new_pythons = self._new_pythons, []
        return found

    def note_size(self, member: Member, resident: int) -> None:
        """A process that records is seldom read here, and its last size decides whether an OOM kill was its own."""
        entry = self._entries.get(member.pid)
        if entry is not None and resident and entry.state.start == member.start:
            entry.followed.state = entry.state._replace(resident=resident)

    def take_end(self, member: Member) -> ProcessRecord | None:
        """How a process that has stopped recording ended. None if it lives on."""
        is_alive = process.is_alive(member.pid, member.start)
        self.note_ends()
        entry = self._entries.get(member.pid)
        if entry is not None and entry.state.start == member.start and not is_alive:
            self._end([entry])  # The system has no pidfds to tell of it.
            self._list.write()
        end = self._ends_of_members.pop(member.journal, None)
        if end is not None or is_alive:
            return end
        # It was gone before the sampler had started.
        oom_kills = self._oom_kills_of(member)
        if oom_kills is None or not oom_kills.has_one(_OOM_DELAY):
            return None
        oom_kills.account_for_one()
        return ProcessRecord(ended=True, oom=True)

    def note_ends(self) -> None:
        ended = self._exits.ended()
        for entry in ended:
            entry.alive_at = time.time_ns()
        self._end(ended)
        self._list.write()

    def finish(self) -> None:
        """The sampler is leaving, and some processes may live on."""
        self.note_ends()
        self._end([entry for entry in list(self._entries.values()) if not self._read(entry)])
        for entry in self._entries.values():
            self._list.put(dataclasses.replace(entry.record, seen_time=entry.alive_at))
        self._list.write()

    # Meeting a process

    def _entry_of(self, state: Stat, member: Member) -> _Entry:
        known = self._entries.get(state.pid)
        if known is not None and known.record.start == state.start:
            return known
        if known is not None:
            self._end([known])
        # It may have joined before the processes between it and the rest of the run were found.
        if state.parent not in self._entries:
            for followed in self._lineage.search():
                self._add(followed)
        return self._entries.get(state.pid) or self._add(self._lineage.follow(state), member)

    def _add(self, followed: Followed, member: Member | None = None) -> _Entry:
        state = followed.state
        above = self._entries.get(state.parent)
        parent = above.state if above else process.stat(state.parent)
        record = ProcessRecord(
            self._space,
            self._host,
            state.pid,
            state.start,
            state.parent,
            parent and parent.start,
            start_time=int(process.created_exactly(state) * 1e9),
        )
        inherited = above.oom_kills if above else None
        entry = self._watch(followed, record, self._oom_kills_of(member) if member else inherited)
        self._identify(entry)
        self._read(entry)
        self._write(entry)
        return entry

    def _resume(self, record: ProcessRecord, member: Member) -> None:
        """Go on with a process that an earlier sampler of the run had listed."""
        state = process.stat(record.pid or 0)
        if state is not None and state.start == record.start:
            self._watch(self._lineage.follow(state), record, self._oom_kills_of(member))
        else:
            self._list.put(dataclasses.replace(record, ended=True))

    def _watch(self, followed: Followed, record: ProcessRecord, oom_kills: _OomKills | None) -> _Entry:
        state = followed.state
        entry = _Entry(followed, state, record, ExitWatch(state.pid, state.start), oom_kills, time.time_ns())
        if (record.start_time or 0) < self._attached_at:
            entry.earlier = _Earlier(*_cpu_of(state), process.status(state.pid).peak)
            entry.learn(start_time=self._attached_at)
        self._entries[state.pid] = entry
        self._exits.add(entry)
        return entry

    def _oom_kills_of(self, member: Member) -> _OomKills | None:
        folder = member.facts.get("memory_cgroup")
        if folder and folder not in self._oom_kills:
            self._oom_kills[folder] = _OomKills(folder, member.facts.get("oom_kills"))
        return self._oom_kills.get(folder or "")

    def _identify(self, entry: _Entry) -> None:
        """Find out what it runs, as it is first seen and after an `exec`."""
        state, program = entry.state, programs.program_of(entry.state.pid)
        above = self._entries.get(entry.record.parent or 0)
        is_fork = state.forked and HAS_PROC  # Without /proc, any process may be one.
        # A worker's command line is multiprocessing's, and a fork's may have been written over with a title.
        works_for_parent = above is not None and (is_fork or program.spawned or program.helper)
        variables = programs.environment(state.pid)
        rank = ranks.rank(variables)
        entry.learn(
            program=above.record.program if above and works_for_parent else program.name or entry.record.program,
            python=program.python,
            forked=is_fork,
            spawned=program.spawned and not is_fork,
            helper=program.helper and not is_fork,
            rank=entry.record.rank if rank is None else rank,
            under_torchrun=entry.record.under_torchrun or "TORCHELASTIC_RUN_ID" in variables,
        )
        if program.python and not (is_fork or works_for_parent):
            self._new_pythons.append((state.pid, program.name))
        self._gap = _SHORTEST_GAP

    # While it lives

    def _read_if_due(self, entry: _Entry, now: float) -> bool:
        """False if it has ended."""
        if entry.record.journal is not None and now < entry.read_at + _READ_MEMBER_EVERY:
            return True
        entry.read_at = now
        is_alive = self._read(entry)
        if is_alive and now >= entry.write_at:
            self._write(entry)
        return is_alive

    def _read(self, entry: _Entry) -> bool:
        """Bring its record up to date. False if it has ended."""
        before, now = entry.state, time.time_ns()
        clock = process.clock(before.pid)
        if clock is not None and clock == entry.clock and before.status != "running":
            entry.alive_at = now
            return True
        state = process.stat(before.pid)
        if state is None or state.start != before.start:
            return False
        entry.clock = clock
        entry.learn_cpu(state)
        if state.status == "zombie":
            return False
        entry.alive_at = now
        # Without any memory it is in the middle of its exit, and has no command line or peak to read.
        if state.virtual:
            entry.state = state
            if (state.image, state.forked) != (before.image, before.forked):
                self._note_exec(entry, before)
            if state.faults != before.faults or entry.record.peak_memory is None:
                peak = process.status(state.pid).peak or state.resident
                if entry.earlier is not None and peak == entry.earlier.peak_mark:
                    peak = state.resident
                entry.learn(peak_memory=max(peak, entry.record.peak_memory or 0))
        return True

    def _note_exec(self, entry: _Entry, before: Stat) -> None:
        if tree.is_ours(before.pid):
            self._forget(entry)
            self._list.remove(entry.record)
            return
        if before.forked:
            entry.learn(peak_memory=None)  # Those were its parent's pages.
        self._identify(entry)
        entry.write_at = 0.0

    def _write(self, entry: _Entry) -> None:
        if entry.state.pid not in self._entries:
            return  # It has turned out to be one of ours.
        age = (entry.alive_at - (entry.record.start_time or 0)) / 1e9
        entry.write_at = time.monotonic() + min(_REWRITE_LATEST, max(_REWRITE_SOONEST, age * _OLDER_BY))
        self._list.put(dataclasses.replace(entry.record, seen_time=entry.alive_at))

    # Its end

    def _end(self, ended: list[_Entry]) -> None:
        # The largest first, since that is whom the OOM killer picks.
        for entry in sorted(ended, key=lambda entry: -entry.state.resident):
            status = entry.exit.status()
            zombie = process.stat(entry.state.pid)
            if zombie is not None and zombie.start == entry.state.start:
                entry.learn_cpu(zombie)
            self._forget(entry)
            entry.learn(ended=True, seen_time=entry.alive_at, status=status, oom=self._met_oom_killer(entry, status))
            self._list.put(entry.record)
            if entry.record.journal in self._ends_of_members:
                self._ends_of_members[entry.record.journal] = entry.record
            self._gap = _SHORTEST_GAP

    def _met_oom_killer(self, entry: _Entry, status: int | None) -> bool:
        if entry.oom_kills is None or status not in (None, -signal.SIGKILL):
            return False
        size = entry.state.resident
        if not entry.oom_kills.has_one(_OOM_DELAY + size * _FREEING_SECONDS_PER_BYTE):
            return False
        larger = (other for other in self._entries.values() if other.state.resident > size)
        if any(_is_exiting(other.state) and other.exit.status() in (None, -signal.SIGKILL) for other in larger):
            return False
        entry.oom_kills.account_for_one()
        return True

    def _forget(self, entry: _Entry) -> None:
        self._entries.pop(entry.state.pid, None)
        self._exits.remove(entry)
        self._lineage.forget(entry.followed)
        entry.exit.close()


def _is_exiting(known: Stat) -> bool:
    """A large victim can take longer to go than the small processes that end because of it."""
    state = process.stat(known.pid)
    return state is None or state.start != known.start or not state.virtual
