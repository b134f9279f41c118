"""Joins the hosts' logs of movement. A run stood still only while all of its hosts did.

Times are nanoseconds since the epoch, by the run's clock. The work is in proportion to the number of hosts.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from instrument._journal import layout, movement
from instrument._journal import processes as process_list
from instrument._journal.movement import SHORTEST_PAUSE_NS, HostLog, HostPause, Interval
from instrument._recording import clocks, status
from instrument._recording.movement import snapshots, stopping
from instrument._recording.movement.pauses import RUN_WORK_ELSEWHERE, LongWaits, Movement, Pause, PausedThread, Snapshot
from instrument._recording.movement.stopping import Stopping
from instrument._recording.processes import ProcessTree

_SECOND = 1_000_000_000
# How far a host's log may lag before the host counts as silent. A network file system may cache it for a minute.
_SILENT_AFTER_NS = 90 * _SECOND
# A log is written every 2 s at least, and a large process takes a while to die.
_UNWATCHED_END_NS = 15 * _SECOND
# A job's processes are signalled one by one, so its dying may show this long before the moment of its stop.
_SIGNALLING_NS = _SECOND
# If nobody saw a signal, one may still have come a scheduler's grace before the end. A stall survives such a burst of
# movement if the burst is short, both by the clock and beside the stall.
_LONGEST_GRACE_NS, _SHARE_OF_A_STALL = 120 * _SECOND, 0.25

_NOT_RECORDED = "its stacks were not being read"
_NO_LONGER = "its stacks are no longer being read"


class _Host:
    """One log, by the run's clock."""

    def __init__(self, log: HostLog, clock_ahead: int) -> None:
        self.log, self.clock_ahead = log, clock_ahead
        self.began = log.began - clock_ahead
        self.watched_until = log.pauses[-1].end - clock_ahead
        self._ends = [pause.end - clock_ahead for pause in log.pauses]

    def moving(self) -> Iterator[Interval]:
        moved_from = self.began
        for pause in self.log.pauses:
            start = pause.start - self.clock_ahead
            yield min(moved_from, start), start
            moved_from = pause.end - self.clock_ahead

    def seen_still(self) -> Iterator[Interval]:
        for pause in self.log.pauses:
            for start, end in pause.watched():
                yield start - self.clock_ahead, end - self.clock_ahead

    def pause_at(self, moment: int) -> HostPause | None:
        at = bisect.bisect_left(self._ends, moment)
        is_within = at < len(self._ends) and self.log.pauses[at].start - self.clock_ahead <= moment
        return self.log.pauses[at] if is_within else None


def look(folder: str) -> Movement:
    """For a run that is still going. The cost does not grow with its length."""
    return _of_a_live_run(folder, _hosts(folder, {}), _listed_spaces(folder))


def of_run(folder: str, tree: ProcessTree, shifts: Mapping[str, int]) -> Movement:
    """`shifts` are the nanoseconds that were added to the times of a journal, by its name."""
    journals = [journal for node in tree.nodes for journal in node.journals]
    hosts = _hosts(folder, {journal.facts.pid_space: shifts.get(journal.name, 0) for journal in journals})
    spaces = {node.pid_space for node in tree.nodes if node.pid_space}
    outcome = status.judge(tree)
    if outcome.status == "running":
        return _of_a_live_run(folder, hosts, spaces)
    if reason := _why_not_recorded(hosts, spaces):
        return Movement(not_known=reason)
    watched_until = max(host.watched_until for host in hosts)
    pauses = _pauses(folder, hosts, watched_until)
    stop = stopping.find(tree, outcome)
    if stop is None:
        return Movement(_stalls(pauses), None, watched_until)
    if watched_until < stop.time - _UNWATCHED_END_NS:
        return Movement(_stalls(pauses), None, watched_until, f"{_NOT_RECORDED} at its end")
    found = _with_last_pause(hosts, pauses, _interrupted(pauses, stop), watched_until, is_forced=stop.for_a_stall)
    if found.last_pause is None or found.stall is not None:
        return found
    return dataclasses.replace(found, long_waits=_long_waits(folder, hosts, stop, found.last_pause.longest_earlier))


def _hosts(folder: str, shifts: Mapping[str | None, int]) -> list[_Host]:
    return [
        _Host(log, clocks.noted_ahead(folder, log.space) - shifts.get(log.space, 0)) for log in movement.read(folder)
    ]


def _listed_spaces(folder: str) -> set[str]:
    return {match[1] for match in map(process_list.FILE.fullmatch, layout.names_in(folder)) if match}


def _why_not_recorded(hosts: Sequence[_Host], spaces: set[str]) -> str | None:
    if not hosts:
        return _NOT_RECORDED
    return None if spaces <= {host.log.space for host in hosts} else f"{_NOT_RECORDED} on all of its hosts"


def _of_a_live_run(folder: str, hosts: Sequence[_Host], spaces: set[str]) -> Movement:
    if reason := _why_not_recorded(hosts, spaces):
        return Movement(not_known=reason)
    newest = max(host.watched_until for host in hosts)
    last_began: dict[str, int] = {}
    for host in hosts:
        last_began[host.log.space] = max(host.began, last_began.get(host.log.space, 0))
    # A reader that was killed has not finished its log, but its successor has begun another.
    writing = [host for host in hosts if not host.log.finished and last_began[host.log.space] <= host.watched_until]
    # What a host has done since its log was last written is not known yet.
    watched_until = min((host.watched_until for host in writing), default=newest)
    if watched_until < max(newest, time.time_ns()) - _SILENT_AFTER_NS:
        stalls = _stalls(_pauses(folder, hosts, watched_until)[:-1])
        return Movement(
            stalls, None, newest, "one of its hosts has stopped recording" if len(spaces) > 1 else _NO_LONGER
        )
    pauses = _pauses(folder, hosts, watched_until)
    return _with_last_pause(writing, pauses, pauses[-1], watched_until, is_forced=False)


def _with_last_pause(
    hosts: Sequence[_Host], pauses: Sequence[Pause], last: Pause, watched_until: int, *, is_forced: bool
) -> Movement:
    stalls = _stalls(pause for pause in pauses if pause.start_time < last.start_time)
    unread = next(filter(None, (host.log.unread for host in hosts if host.watched_until >= last.start_time)), None)
    if unread is not None and not is_forced:
        return Movement(stalls, None, watched_until, f"the stacks of {unread} could not be read")
    last = dataclasses.replace(last, ended=False)
    if last.is_stall and not is_forced and (client := _client_of_unseen_work(last.snapshot)):
        return Movement(stalls, None, watched_until, f"what {client} had started was not recorded")
    return Movement((*stalls, last) if last.is_stall or is_forced else stalls, last, watched_until)


def _client_of_unseen_work(snapshot: Snapshot) -> str | None:
    """As in `instrument run -- srun python train.py`, where all that we can see of the job is a client that waits."""
    if snapshot.threads:
        return None
    return next((each.program for each in snapshot.processes if each.program in RUN_WORK_ELSEWHERE), None)


def _stalls(pauses: Iterable[Pause]) -> tuple[Pause, ...]:
    return tuple(pause for pause in pauses if pause.is_stall)


def _interrupted(pauses: Sequence[Pause], stop: Stopping) -> Pause:
    """The pause in which the run was stopped. If it was moving then, one of no length."""
    earlier = [pause for pause in pauses if pause.start_time <= stop.time]
    # A log that ends without any sign of dying was cut off with the job, and has its last pause as it was.
    candidates = [pause for pause in earlier if _lasted_until(pause, stop) or pause is pauses[-1]]
    longest = max(candidates, key=lambda pause: pause.duration, default=None)
    if longest is not None:
        return longest
    return Pause(stop.time, stop.time, 0.0, False, max((pause.duration for pause in earlier), default=0.0))


def _lasted_until(pause: Pause, stop: Stopping) -> bool:
    moved_for = stop.time - pause.end_time
    if moved_for <= _SIGNALLING_NS:
        return True
    is_brief = moved_for <= min(_LONGEST_GRACE_NS, _SHARE_OF_A_STALL * pause.duration * _SECOND)
    return is_brief and not stop.is_exact


def _long_waits(folder: str, hosts: Sequence[_Host], stop: Stopping, longest_pause: float) -> LongWaits:
    """Each is judged as a pause is, against both the run's earlier pauses and its own thread's earlier waits."""
    parts = []
    durations: dict[PausedThread, float] = {}
    for host in hosts:
        stored = movement.read_long_waits(folder, host.log.id)
        parts.append(snapshots.parse(stored, host.log.space, host.clock_ahead))
        for wait in snapshots.parse_waits(stored, parts[-1], host.clock_ahead):
            if wait.end is None or wait.end >= stop.time - _SIGNALLING_NS:
                end = min(stop.time, wait.end or host.watched_until)
                earlier = max(longest_pause, wait.longest_earlier)
                pause = Pause(wait.start, end, (end - wait.start) / 1e9, False, earlier)
                if pause.is_stall:
                    durations[wait.thread] = pause.duration
    return LongWaits(_joined(parts), durations, all(part.processes for part in parts))


def _pauses(folder: str, hosts: Sequence[_Host], until: int) -> list[Pause]:
    """In order, all marked as ended. The last is the time from the last movement to `until`, however short."""
    moving = _union(interval for host in hosts for interval in host.moving())
    moving = [(start, min(end, until)) for start, end in moving if start <= until] or [(until, until)]
    seen_still = _union(interval for host in hosts for interval in host.seen_still())
    ends_of_seen = [end for _, end in seen_still]
    pauses: list[Pause] = []
    longest = 0.0
    for at, (_, start) in enumerate(moving, 1):
        is_last = at == len(moving)
        end = until if is_last else moving[at][0]
        still_ns = 0
        for seen in range(bisect.bisect_right(ends_of_seen, start), len(seen_still)):
            if seen_still[seen][0] >= end:
                break
            still_ns += min(end, seen_still[seen][1]) - max(start, seen_still[seen][0])
        if still_ns >= SHORTEST_PAUSE_NS or is_last:
            read_snapshot = functools.partial(_snapshot, folder, hosts, (start + end) // 2)
            pauses.append(Pause(start, end, still_ns / 1e9, True, longest, read_snapshot))
            longest = max(longest, still_ns / 1e9)
    return pauses


def _union(intervals: Iterable[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _snapshot(folder: str, hosts: Sequence[_Host], moment: int) -> Snapshot:
    parts = []
    for host in hosts:
        if (pause := host.pause_at(moment)) is not None:
            stored = movement.read_snapshot(folder, host.log.id, pause)
            parts.append(snapshots.parse(stored, host.log.space, host.clock_ahead))
    return _joined(parts)


def _joined(parts: Sequence[Snapshot]) -> Snapshot:
    processes = tuple(process for part in parts for process in part.processes)
    return Snapshot(processes, tuple(thread for part in parts for thread in part.threads))
