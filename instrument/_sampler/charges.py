"""The charge for all of a run's processes on this host that share a memory limit.

Trees overlap, and tmpfs files and our own processes belong to no one tree. So the sum is made here, where the pids
still mean something, and every sample carries it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence
from typing import Any

from instrument._control.rendezvous import Member
from instrument._kernel import cgroup, charge, process
from instrument._kernel.charge import Charge, JobMeter, TreeMeter, TreeReading
from instrument._kernel.files import HAS_PROC
from instrument._kernel.process import Stat
from instrument._kernel.tree import Tree, children_of

_OWN_EVERY = 1.0
# After reading a tree for the charge alone, wait this many times as long as it took.
_REST = 200


class _Top:
    """A process with no other of the job above it, and the latest reading of its tree."""

    def __init__(self, pid: int, wrapper: bool) -> None:
        self.pid = pid
        self.wrapper = wrapper
        self.reading: TreeReading | None = None
        self.read_at = self._rest_until = 0.0
        self._meter = TreeMeter()
        self._tree = Tree()

    def take(self, tree: Tree, members: Sequence[Stat], watched_spike: int = 0) -> None:
        self.reading, self.read_at = self._meter.read(tree, members, watched_spike), time.monotonic()

    def refresh(self, oldest: float) -> None:
        """For a launcher that does not record, or a parent that is sampled less often than its workers."""
        if self.read_at >= oldest or time.monotonic() < self._rest_until:
            return
        cpu = time.thread_time()
        if (root := process.stat(self.pid)) is None or root.status == "zombie":
            self.reading = None
            return
        below = self._tree.descendants(root)
        members = below.alive if self.wrapper else (root, *below.alive)
        self._tree.memory(members)
        self.take(self._tree, members)
        self._rest_until = self.read_at + _REST * (time.thread_time() - cpu)


class JobCharge:
    def __init__(self, first: Member) -> None:
        self._members: dict[str, Member] = {}
        self._tops: dict[int, _Top] = {}
        self._tops_due = self._own_due = self._read_at = 0.0
        self._sampler, self._own = os.getpid(), 0
        started = process.stat(_outermost(first)) or process.stat(first.pid)
        folder = first.facts.get("memory_cgroup")
        self._meter = JobMeter(process.created(started) if started else time.time(), folder)
        high = cgroup.at(folder).memory_high() if folder else None
        self._throttling_folder = high[1] if high else None
        self.charge: Charge | None = None
        self.sample_fields: dict[str, Any] = {}

    def join(self, member: Member) -> None:
        self._members[member.name] = member
        # One below a known top changes nothing, and a large pool would otherwise cost a search for each worker.
        if self._tops.keys().isdisjoint(member.facts.get("ancestors") or ()):
            self._tops_due = 0.0

    def read(self, pid: int, tree: Tree, members: Sequence[Stat], interval: float, watched_spike: int) -> int:
        """Call it as `pid` is sampled. Returns how far its tree went above its resident memory since the last time."""
        if (now := time.monotonic()) >= self._tops_due:
            self._tops_due = now + 2.0
            self._find_tops()
        above = 0
        if (own_top := self._tops.get(pid)) is not None:
            own_top.take(tree, members, watched_spike)
            above = own_top.reading.above_resident if own_top.reading else 0
        # The samples of one tick share one sum.
        if above or now - self._read_at > interval / 2 or (own_top is not None and len(self._tops) == 1):
            self._read_at = now
            self._add_up(now - max(0.1, interval) * 1.5)
        return above

    def _add_up(self, oldest: float) -> None:
        trees: dict[int, TreeReading] = {}
        for pid, top in self._tops.items():
            # One that has ended must not count beside the one that follows it.
            if len(self._tops) > 1 and top.read_at < self._read_at - 0.01 and process.clock(pid) is None and HAS_PROC:
                self._tops_due = 0.0
                continue
            top.refresh(oldest)
            if top.reading is not None:
                trees[pid] = top.reading
                top.reading = top.reading._replace(charge=top.reading.charge._replace(spike=0))
        self.charge = self._meter.read(trees, self._read_own()) if trees else None
        self.sample_fields = _sample_fields(self.charge) if self.charge else {}
        if self._throttling_folder is not None:
            count, seconds = cgroup.memory_throttling(self._throttling_folder)
            self.sample_fields |= {"memory_throttles": count, "memory_wait": seconds}

    def _read_own(self) -> int:
        if (now := time.monotonic()) >= self._own_due and (sampler := process.stat(self._sampler)):
            self._own_due = now + _OWN_EVERY
            wrappers = {member.pid for member in self._members.values() if member.facts.get("wrapper")}
            wrappers &= self._tops.keys()
            self._own = charge.of_processes([self._sampler, *wrappers, *children_of(sampler)])
        return self._own

    def _find_tops(self) -> None:
        if len(self._members) > 1:
            self._members = {name: one for name, one in self._members.items() if process.is_alive(one.pid, one.start)}
        wrappers = {member.pid for member in self._members.values() if member.facts.get("wrapper")}
        pids = {pid for member in self._members.values() for pid in (member.pid, _outermost(member))}
        known = self._tops
        self._tops = {pid: known.get(pid) or _Top(pid, False) for pid in _without_descendants(pids)}
        for pid, top in self._tops.items():
            top.wrapper = pid in wrappers


def _sample_fields(now: Charge) -> dict[str, Any]:
    return {
        "charged_memory": now.total,
        "charged_spike": now.spike,
        "shared_memory": now.shared,
        "page_tables": now.page_tables,
        "own_memory": now.own,
        "mapped_files": now.mapped_files,
        "unattributed_memory": now.unattributed,
        "charge_is_rough": now.rough,
    }


def _outermost(member: Member) -> int:
    """Its launcher, such as torchrun or the parent of a pool, is part of the job even if that records nothing."""
    return int(member.facts.get("launcher") or member.pid)


def _without_descendants(pids: Collection[int]) -> list[int]:
    if len(pids) == 1:
        return list(pids)
    parents: dict[int, int | None] = {}

    def parent_of(pid: int) -> int | None:
        if pid not in parents:
            state = process.stat(pid)
            parents[pid] = state.parent if state and state.status != "zombie" and state.parent != pid else None
        return parents[pid]

    def is_top(pid: int) -> bool:
        above = parent_of(pid)
        alive = above is not None
        while above and above not in pids:
            above = parent_of(above)
        return alive and not above

    return [pid for pid in pids if is_top(pid)]


_jobs: dict[tuple[object, object], JobCharge] = {}


def join(member: Member) -> JobCharge:
    """The job that this process is part of. A sampler serves one run, which has one for each memory limit."""
    # Slurm gives each rank a group of its own, below the job's, which holds the limit.
    limit = member.facts.get("memory_limit")
    key = limit, member.facts.get("memory_cgroup") if limit and member.facts.get("scheduler") != "slurm" else None
    if key not in _jobs:
        _jobs[key] = JobCharge(member)
    _jobs[key].join(member)
    return _jobs[key]
