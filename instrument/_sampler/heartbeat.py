"""Records, as the job runs, what a reader will need should the sampler be killed along with it."""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from instrument._control import board
from instrument._control.rendezvous import Member
from instrument._journal import format, heartbeat, layout
from instrument._journal.heartbeat import Beat, CgroupUse
from instrument._kernel import cgroup
from instrument._kernel.refusals import tolerated
from instrument._sampler.filling import FillForecast
from instrument._sampler.log import Log
from instrument._sampler.watched import Watched

_EVERY, _IF_SPOOLED = 1.0, 3.0
# So that a beat falls on the tick before it is due, and not on the one after.
_A_LITTLE_EARLY = 0.05
_KEPT = 60
# Between beats a cgroup's use is recorded when it has moved by this share of its limit.
_STEP = 0.02
# Bytes a second. The nearer the limit, the sooner we look again, so that a fast allocation is seen before the kill.
_FASTEST_GROWTH = 4e9
_SHORTEST_NAP, _SHORTEST_IF_LEVEL, _LEVEL_AFTER = 0.02, 0.05, 2.0
_NEAR = 0.85


class _Group:
    def __init__(self, folder: str, limit: int) -> None:
        self.number = heartbeat.cgroup_number(folder)
        self.limit = limit
        self.limiting = cgroup.limiting_folder(folder, limit)
        self.recent: deque[CgroupUse] = deque(maxlen=_KEPT)
        self.rose_at = 0.0
        self.forecast = FillForecast(limit)


class Heartbeat:
    def __init__(self) -> None:
        self.nap = _EVERY
        """The longest that the sampler may sleep now."""
        self.urgent = False
        """What was just recorded may be the last, and should not wait in a spool."""
        self._groups: dict[str, _Group] = {}
        self._beats: dict[str, deque[Beat]] = {}
        self._due = self._look_at = 0.0
        self._file_clock: float | None = None
        # An ignored signal stays pending while it is blocked.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def beat(self, everyone: Collection[Watched], log: Log) -> None:
        now = time.monotonic()
        terminated = signal.SIGTERM in signal.sigpending()
        if terminated:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # This discards it.
        self.urgent = terminated
        if terminated or now >= self._due:
            self._due = now + _EVERY - _A_LITTLE_EARLY
            beating = list(everyone)
        else:
            beating = list(filter(self._has_news, everyone))
        kills = {folder: cgroup.oom_kills(folder) for folder in {_cgroup_of(each.member) for each in beating}}
        records = [self._beat(each, kills[_cgroup_of(each.member)], terminated, log) for each in beating]
        if beating or now >= self._look_at:
            records += self._look_at_groups(bool(beating), log)
            self._look_at = now + min(self.nap, 0.1) * 0.8
        for record in filter(None, records):
            log.write(record)

    def expects_an_oom_kill(self) -> bool:
        return any(group.forecast.is_about_to_fill(time.monotonic()) for group in self._groups.values())

    def _has_news(self, watched: Watched) -> bool:
        """It is new to us, or has grown by a tenth since its last beat."""
        if (recent := self._beats.get(watched.member.journal)) is None:
            return True
        return bool(recent) and _memory(watched) > 1.1 * (recent[-1].memory or 0)

    def _beat(self, watched: Watched, oom_kills: int | None, terminated: bool, log: Log) -> bytes:
        member, recent = watched.member, self._beats.setdefault(watched.member.journal, deque(maxlen=_KEPT))
        if time.monotonic_ns() - watched.alive_at > 200_000_000 and watched.state() is None:
            return b""
        if self._file_clock is None:
            self._file_clock = _file_clock(member.folder)
        if member.facts.get("memory_limit"):
            self._follow_group(_cgroup_of(member))
        beat = Beat(
            watched.alive_at + log.wall_offset,
            _memory(watched) or None,
            oom_kills,
            _EVERY if member.local == member.folder else _IF_SPOOLED,
            self._file_clock,
            signal.SIGTERM.value if terminated else None,
        )
        recent.append(beat)
        return format.numbers(heartbeat.HEARTBEAT, watched.alive_at, layout.journal_number(member.journal), beat[1:])

    def _follow_group(self, folder: str | None) -> None:
        """Only `memory.max` kills, so a group that has no more than a `memory.high` is not followed."""
        if folder and folder not in self._groups and (limit := cgroup.at(folder).memory_max()):
            self._groups[folder] = _Group(folder, limit)

    def _look_at_groups(self, beating: bool, log: Log) -> list[bytes]:
        records, self.nap = [], _EVERY
        uses = {folder: cgroup.unreclaimable(folder) for folder in {g.limiting for g in self._groups.values()}}
        for group in self._groups.values():
            if (used := uses[group.limiting]) is None:
                continue
            group.forecast.note(time.monotonic(), used)
            last = (group.recent[-1].used or 0) if group.recent else 0
            has_risen = used - last > group.limit * _STEP
            if has_risen:
                group.rose_at = time.monotonic()
            shortest = _SHORTEST_NAP if time.monotonic() < group.rose_at + _LEVEL_AFTER else _SHORTEST_IF_LEVEL
            self.nap = min(self.nap, max(shortest, (group.limit - used) / _FASTEST_GROWTH))
            if beating or abs(used - last) > group.limit * _STEP:
                now = time.monotonic_ns()
                if has_risen and used > group.limit * _NEAR:
                    self.urgent = True
                group.recent.append(CgroupUse(now + log.wall_offset, used, group.limit))
                records.append(format.numbers(heartbeat.CGROUP, now, group.number, (used, group.limit)))
        return records

    def forget(self, member: Member) -> dict[str, Any]:
        """The last records of a process that has ended, for the file about its death."""
        group = self._groups.get(_cgroup_of(member) or "")
        return {
            "memory_cgroup": _cgroup_of(member),
            "beats": list(self._beats.pop(member.journal, ())),
            "cgroup": list(group.recent) if group else [],
        }


def _memory(watched: Watched) -> int:
    return watched.tree_memory if watched.board.flag(board.DESCENDANTS_ONLY) else watched.resident


def _cgroup_of(member: Member) -> str | None:
    folder: str | None = member.facts.get("memory_cgroup")
    return folder


def _file_clock(folder: str) -> float:
    """A reader on another host is likelier to agree with the file server's clock than with a clock that is off."""
    probe, ahead = os.path.join(folder, f"{os.urandom(4).hex()}.tmp"), 0.0
    with tolerated():
        layout.write_file(probe, b"")
        ahead = os.stat(probe).st_mtime - time.time()
    layout.remove(probe)
    return ahead
