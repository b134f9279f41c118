"""What a scheduler would charge for a job's processes: the memory that the kernel cannot take back without swap.

That is anonymous memory, shared memory and tmpfs files whether mapped or not, and page tables. Resident memory is
no measure of it: it has the clean pages of mapped files, and lacks what is in tmpfs and not mapped.

`TreeMeter` reads one process tree. `JobMeter` adds up trees, and adds the files that they made and our own processes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from instrument._kernel import marks, process
from instrument._kernel.files import HAS_PROC, field, kibibytes, read
from instrument._kernel.process import PAGE, Stat
from instrument._kernel.tmpfs import SharedMemoryMeter
from instrument._kernel.tree import Tree
from instrument._real import time

_HUGE_PAGE = PAGE * (PAGE // 8)


class Charge(NamedTuple):
    """In bytes, with pages that processes share counted once."""

    anonymous: int = 0
    shared: int = 0
    """Shared memory and tmpfs files."""
    page_tables: int = 0
    own: int = 0
    """Our sampler, exporter and wrapper."""
    spike: int = 0
    """How far above `total` it went since the reading before, as far as that can be told."""
    mapped_files: int = 0
    """Resident, but not charged for good: the kernel drops them when memory is short."""
    unattributed: int = 0
    """Tmpfs files that this user made meanwhile, with no evidence that the job did. They are not in `total`."""
    rough: bool = False
    """The kernel does not tell what is shared or what is a file, so `total` may be too high."""

    @property
    def total(self) -> int:
        return self.anonymous + self.shared + self.page_tables + self.own


class TreeReading(NamedTuple):
    charge: Charge
    """Of what its processes have mapped."""
    pids: frozenset[int]
    above_resident: int
    """How far it went above its resident memory since the reading before, mapped files included."""
    unmapped: int
    """Shared memory that it has unmapped since then. Any spike includes it, since it may have been freed."""


class _Memory(NamedTuple):
    state: Stat
    mark: int
    charge: Charge
    status: bytes | None

    @property
    def level(self) -> marks.Level:
        # The mark is read after `state`, and has what the process took meanwhile. So does the size beside it.
        return marks.Level(max(self.state.resident, kibibytes(self.status, b"VmRSS:") or 0), self.mark)


def _parse(state: Stat, status: bytes | None, rollup: bytes | None) -> _Memory:
    """With `rollup`, pages that it shares with other processes count in proportion."""
    mark, tables = kibibytes(status, b"VmHWM:") or 0, kibibytes(status, b"VmPTE:") or 0
    if (anonymous := kibibytes(status, b"RssAnon:")) is None:
        return _Memory(state, mark, Charge(state.resident, page_tables=tables, rough=True), status)
    shared, files, swapped = (kibibytes(status, label) or 0 for label in (b"RssShmem:", b"RssFile:", b"VmSwap:"))
    if (proportional := kibibytes(rollup, b"Pss:")) is not None:
        swapped = kibibytes(rollup, b"SwapPss:") or 0
        if (part := kibibytes(rollup, b"Pss_Anon:")) is not None:
            anonymous, shared = part, kibibytes(rollup, b"Pss_Shmem:") or 0
        else:  # Before Linux 5.3 the share is not split by kind.
            anonymous = min(anonymous, proportional)
            shared = min(shared, proportional - anonymous)
    return _Memory(state, mark, Charge(anonymous + swapped, shared, tables, mapped_files=files), status)


def _status(pid: int) -> bytes | None:
    return read(f"/proc/{pid}/status") if HAS_PROC else None


def _add(charges: Sequence[Charge]) -> Charge:
    if len(charges) == 1:
        return charges[0]
    return Charge(
        sum(each.anonymous for each in charges),
        sum(each.shared for each in charges),
        sum(each.page_tables for each in charges),
        spike=sum(each.spike for each in charges),
        # Processes of one job mostly map the same files.
        mapped_files=max((each.mapped_files for each in charges), default=0),
        rough=any(each.rough for each in charges),
    )


def of_processes(pids: Iterable[int]) -> int:
    """The charge for a few processes that have little in common, such as ours."""
    return sum(_parse(state, _status(pid), None).charge.total for pid in pids if (state := process.stat(pid)))


class TreeMeter:
    """Reads one process tree again and again."""

    def __init__(self) -> None:
        self._members: dict[int, _Memory] = {}
        self._last = Charge()
        self._faults = 0
        self._huge_faults, self._huge_faults_due = 0, 0.0

    def read(self, tree: Tree, members: Sequence[Stat], watched_spike: int = 0) -> TreeReading:
        """Call it after `tree.memory(members)`, whose dear readings it uses.

        `watched_spike` is one that was seen by other means since the last reading, and may be hidden from the marks.
        """
        before, self._members = self._members, {}
        now = self._read_members(tree, members, before)
        above = max(watched_spike, sum(_spike(before.get(pid), each) for pid, each in self._members.items()))
        faulted = self._most_faulted_in(members, needed=above > 0)
        last, self._last = self._last, now

        # A mark counts mapped files too, which are not charged. They come in many pages to a fault, and charged memory
        # only one, so the faults bound how far the charge can have risen.
        peak = min(max(last.total, now.total) + above, last.total + faulted)
        charge = now._replace(spike=int(max(0, peak - now.total)) if above else 0)
        return TreeReading(charge, frozenset(state.pid for state in members), above, max(0, last.shared - now.shared))

    def _most_faulted_in(self, members: Sequence[Stat], *, needed: bool) -> float:
        """The most bytes of charged memory that they can have taken since the last reading."""
        before, self._faults = self._faults, sum(state.faults + state.reaped_faults for state in members)
        huge = self._huge_pages_faulted(at_once=needed)
        if not self._faults:
            return math.inf  # This kernel does not count them.
        return max(0, self._faults - before) * PAGE + huge

    def _read_members(self, tree: Tree, members: Sequence[Stat], before: dict[int, _Memory]) -> Charge:
        for state, status, rollup in tree.shares() if len(members) > 1 else ():
            known = before.get(state.pid)
            self._members[state.pid] = known if known and known.status is status else _parse(state, status, rollup)
        # A member with no share is dying or has not called `exec` yet, or else the kernel keeps its share from us.
        hidden = [state for state in members if state.pid not in self._members] if len(members) > 1 else []
        hidden = [state for state in hidden if _hides_its_share(state)]
        if self._members:
            self._members |= {state.pid: _parse(state, _status(state.pid), None) for state in hidden}
            now = _add([each.charge for each in self._members.values()])
            return now._replace(rough=now.rough or any(state.forked for state in hidden))
        for state in members:
            known = before.get(state.pid)
            same = known is not None and len(before) == len(members) and _key(known.state) == _key(state)
            self._members[state.pid] = known if known and same else _parse(state, _status(state.pid), None)
        charges = [each.charge for each in self._members.values()]
        if len(members) < 2:
            return _add(charges)
        if len(hidden) == len(members):
            return _add(charges)._replace(rough=True)
        # A member left in mid-reading, so what is shared cannot be told this once.
        return max([self._last, *charges], key=lambda each: each.total)

    def _huge_pages_faulted(self, at_once: bool) -> int:
        """At least the bytes since the reading before. The kernel counts them only for the whole host."""
        if not at_once and time.monotonic() < self._huge_faults_due:
            return 0
        earlier, self._huge_faults_due = self._huge_faults, time.monotonic() + 2
        count = field(read("/proc/vmstat"), b"thp_fault_alloc ")
        self._huge_faults = count or 0
        return (self._huge_faults - earlier) * _HUGE_PAGE


def _hides_its_share(state: Stat) -> bool:
    if read(f"/proc/{state.pid}/smaps_rollup"):
        return False
    return (now := process.stat(state.pid)) is not None and now.resident > 0


def _key(state: Stat) -> tuple[int, int, int]:
    return state.start, state.resident, state.faults


def _spike(before: _Memory | None, now: _Memory) -> int:
    if before is now:
        return 0  # Most members of a large tree have not changed, and are not worth parsing.
    return marks.spike(before.level if before else marks.NEWBORN, now.level)


class JobMeter:
    """Reads the charge for trees that share a memory limit, none of which is inside another."""

    def __init__(self, began: float, memory_cgroup: str | None) -> None:
        """`began` is when the job's first process started, in seconds since the epoch."""
        self._shared = SharedMemoryMeter(began, memory_cgroup)
        self._not_mapped = 0
        """The job's shared memory that no process had mapped at the last reading."""

    def read(self, trees: Mapping[int, TreeReading], own: int = 0) -> Charge:
        """`trees` has the latest reading of each, by the pid at its top."""
        mapped = _add([tree.charge for tree in trees.values()])
        shared = self._shared.read({top: tree.pids for top, tree in trees.items()}, mapped.shared)
        # A segment that was unmapped but still exists is in the total, so it must not be in the spike as well.
        before, self._not_mapped = self._not_mapped, max(0, shared.certain - mapped.shared)
        in_spikes = sum(min(tree.unmapped, tree.charge.spike) for tree in trees.values())
        spike = mapped.spike - min(in_spikes, max(0, self._not_mapped - before))
        return mapped._replace(shared=shared.certain, own=own, spike=spike, unattributed=shared.unattributed)
