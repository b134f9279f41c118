"""A process's descendants, and the memory that they hold together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from instrument._kernel import process
from instrument._kernel.files import HAS_PROC, kibibytes, raise_unless_the_kernels, read
from instrument._kernel.process import NO_IO, PAGE, Io, Stat, plus
from instrument._real import os, time

SAMPLER_MODULE = "instrument._sampler"
EXPORTER_MODULE = "instrument._export"
STACK_READER, CONTEXT_READER = "instrument._stacks", "instrument._context"
"""What forks of the sampler have in place of that argument."""
SAMPLER_NAME = "instrument-smpl"
"""What the sampler and its forks call themselves. Unlike a command line, a zombie still has it."""
WITNESS = "instrument-signal-witness"
_HAS_CHILD_LISTS = HAS_PROC and os.path.exists("/proc/thread-self/children")
# A proportional reading stays good until a process has changed by about this much.
_STALE_BYTES = 256 << 10
# Counted, and not timed, since the whole machine may stand still meanwhile.
_LOOKS_DURING_EXEC = 1000


class Branch(NamedTuple):
    """A child, alive or not yet reaped, with everything below it."""

    thread: int
    """The thread that started it, or 0 where the kernel does not tell."""
    cpu: float = 0.0
    io: Io = NO_IO


class Descendants(NamedTuple):
    alive: tuple[Stat, ...] = ()
    user: float = 0.0
    system: float = 0.0
    io: Io = NO_IO
    branches: Mapping[int, Branch] = {}
    """By the child's pid."""
    grown: Mapping[int, float] = {}
    """By thread, the CPU that its branches have used since the reading before."""
    unread: frozenset[tuple[int, int, float]] = frozenset()
    """Members whose I/O is missing from `io`: only root may read that of a zombie, or of a program that is setuid.

    Each is its branch, its pid and its CPU time, which stays the same only while it does no I/O.
    """


class _Share(NamedTuple):
    state: Stat
    proportional: int
    proportional_file: int
    resident_file: int
    shared_memory: int | None = None
    """Its proportional part of that. None where it may share anything with its parent."""
    status: bytes | None = None
    rollup: bytes | None = None


def children_of(state: Stat) -> list[int]:
    """Ours too, which a `Tree` leaves out."""
    return [pid for pid, _ in children_by_thread(state)]


def newest_pid() -> bytes:
    """The last that the system handed out. gVisor always says 0."""
    return (read("/proc/loadavg") or b"0").split()[-1]


def children_by_thread(state: Stat) -> list[tuple[int, int]]:
    """Each child's pid, and the thread that started it."""
    if not _HAS_CHILD_LISTS:
        from instrument._kernel import portable

        return [(pid, 0) for pid in portable.children(state.pid)]
    tasks = f"/proc/{state.pid}/task"
    try:
        threads = os.listdir(tasks) if state.threads > 1 else [str(state.pid)]
    except OSError as error:
        raise_unless_the_kernels(error)
        return []
    return [(int(pid), int(one)) for one in threads for pid in (read(f"{tasks}/{one}/children") or b"").split()]


def is_ours(pid: int) -> bool:
    """Our sampler and exporter are adopted by the program where it is PID 1 or a subreaper."""
    if HAS_PROC:
        line = command_line(pid)
        if not line:
            return read(f"/proc/{pid}/comm") == SAMPLER_NAME.encode() + b"\n"
        arguments = os.fsdecode(line).split("\0")
    else:
        from instrument._kernel import portable

        arguments = portable.arguments(pid)
    modules = {SAMPLER_MODULE, EXPORTER_MODULE, STACK_READER, CONTEXT_READER}
    return WITNESS in arguments or ("-S" in arguments and not modules.isdisjoint(arguments))


def command_line(pid: int) -> bytes:
    """It is empty for a moment during `exec`, and for good once the process has given its memory back."""
    for _ in range(_LOOKS_DURING_EXEC):
        text = read(f"/proc/{pid}/cmdline")
        if text != b"" or (state := process.stat(pid)) is None or not state.virtual:
            break
        time.sleep(0.0001)
    return text or b""


class Tree:
    """Reads the descendants of one process again and again, and skips what cannot have changed."""

    def __init__(self, patience: float = 1.0) -> None:
        """For `patience` seconds, a member that has used no CPU is taken to be as it was."""
        self._patience = patience
        self._forget_at = 0.0
        self._stats: dict[int, tuple[float, Stat]] = {}
        self._lists: dict[int, list[tuple[int, int]]] = {}
        self._ours: dict[tuple[int, int, bool], bool] = {}
        """By pid, start and `forked`: until its `exec`, a process shows its parent's command line."""
        self._members: list[int] = []
        self._newest_pid = self._walked_at = b""
        self._shares: dict[int, _Share] = {}
        self._io: dict[int, tuple[tuple[float, float], Io, bool]] = {}
        self._origins: dict[int, tuple[int, int]] = {}
        """For each member, the child that it is or is below, and the thread that started that child."""
        self._branches: dict[int, Branch] = {}
        self._marks: dict[tuple[int, int, int], int | None] = {}
        self.clocks: dict[int, float | None] = {}
        """After `branch`, each member's CPU clock. None if it was running, when its clock can be a tick behind."""

    def descendants(self, root: Stat) -> Descendants:
        """CPU and I/O here include zombies and what each descendant has reaped, but not `root` itself."""
        return self._add_up(self._walk(root))

    def branch(self, root: Stat, child: int, thread: int) -> Descendants | None:
        """As `descendants`, of one child and all below it. None if it is gone."""
        for _ in range(3):
            # Read first, so that whatever a member does from now on shows as a change.
            earlier = {pid: process.clock(pid) for pid in {child, *self.clocks}}
            if (top := process.stat(child)) is None or top.parent != root.pid:
                return None
            below, whole = self._search(top) if top.status != "zombie" else ([], True)
            states = [top, *below]
            if whole:
                break
        self._origins = {state.pid: (child, thread) for state in states}
        self.clocks = {state.pid: None if state.status == "running" else earlier.get(state.pid) for state in states}
        return self._add_up(states)

    def _add_up(self, states: list[Stat]) -> Descendants:
        user = system = 0.0
        unread = []
        known, self._io = self._io, {}
        earlier, self._branches = self._branches, {}
        for state in states:
            times = process.cpu(state)
            user += times[0]
            system += times[1]
            # A process that used no CPU did no I/O.
            before = known.get(state.pid)
            if before and before[0] == times and state.status != "running":
                _, io, refused = before
            else:
                refused = (fresh := process.io(state.pid)) is None and process.clock(state.pid) is not None
                io = fresh or (before[1] if before else NO_IO)
            self._io[state.pid] = times, io, refused
            child, thread = self._origins[state.pid]
            if refused:
                unread.append((child, state.pid, round(sum(times), 6)))
            if branch := self._branches.get(child):
                self._branches[child] = Branch(thread, branch.cpu + times[0] + times[1], plus(branch.io, io))
            else:
                self._branches[child] = Branch(thread, times[0] + times[1], io)
        all_io, grown = NO_IO, dict[int, float]()
        for child, branch in self._branches.items():
            all_io = plus(all_io, branch.io)
            if (more := branch.cpu - (earlier[child].cpu if child in earlier else 0.0)) > 0:
                grown[branch.thread] = grown.get(branch.thread, 0.0) + more
        alive = tuple(state for state in states if state.status != "zombie")
        return Descendants(alive, user, system, all_io, self._branches, grown, frozenset(unread))

    def _stat(self, pid: int) -> Stat | None:
        clock, known = process.clock(pid) if self._patience else None, self._stats.get(pid)
        if known is not None and known[0] == clock and known[1].status != "running":
            return known[1]
        self._lists.pop(pid, None)
        state = process.stat(pid)
        if state is not None and clock is not None:
            self._stats[pid] = clock, state
        return state

    def _children(self, state: Stat) -> list[tuple[int, int]]:
        if state.pid not in self._stats:
            return children_by_thread(state)
        if state.pid not in self._lists:
            self._lists[state.pid] = children_by_thread(state)
        return self._lists[state.pid]

    def _walk(self, root: Stat) -> list[Stat]:
        if (now := time.monotonic()) > self._forget_at:
            self._forget_at, self._stats, self._lists = now + self._patience, {}, {}
        # While the system has handed out no new pid, the tree has no new member.
        newest = newest_pid()
        if newest == self._newest_pid and newest != b"0":
            known = [state for pid in self._members if (state := self._stat(pid))]
            if len(known) == len(self._members) and all((s.pid, s.start, s.forked) in self._ours for s in known):
                return known
        # One that is reaped in mid-walk is in neither its own figures nor its parent's: go again.
        for _ in range(3):
            states, whole = self._search(root)
            if whole:
                break
        # A pid is handed out before its process is listed, so trust a walk only once it has repeated.
        members = [state.pid for state in states]
        self._newest_pid = newest if members == self._members and newest == self._walked_at else b""
        self._members, self._walked_at = members, newest
        return states

    def _search(self, root: Stat) -> tuple[list[Stat], bool]:
        found, whole = [root], True
        known, self._ours, self._origins = self._ours, {}, {}
        for parent in found:
            for pid, thread in self._children(parent):
                state = self._stat(pid)
                if state is None:
                    whole = False
                    self._lists.pop(parent.pid, None)
                elif (key := (pid, state.start, state.forked)) not in self._ours:
                    self._ours[key] = known[key] if key in known else is_ours(pid)
                    if not self._ours[key]:
                        found.append(state)
                        self._origins[pid] = (pid, thread) if parent is root else self._origins[parent.pid]
        return found[1:], whole

    def marks(self, members: Sequence[Stat]) -> dict[tuple[int, int], int]:
        """The peak mark of each, by its pid and start."""
        known, self._marks = self._marks, {}
        for state in members:
            key = state.pid, state.start, state.faults
            if key in known:
                self._marks[key] = known[key]
            elif not (state.forked and borrows_memory(state)):
                self._marks[key] = process.status(state.pid).peak
        return {key[:2]: mark for key, mark in self._marks.items() if mark is not None}

    def memory(self, members: Sequence[Stat]) -> int:
        """Resident bytes of a process and its descendants, with pages that they share counted once.

        Where the kernel cannot tell what is shared, this is the largest of them: a lower bound.
        """
        largest = max((state.resident for state in members), default=0)
        if len(members) < 2:
            return largest
        # Sharing is mutual: when one process changes, the shares of its relatives change too. Sizes alone do not
        # tell, since a member can swap a file for another of the same size.
        if len(members) != len(self._shares) or sum(map(self._drift, members)) > _STALE_BYTES:
            shares = [share for state in members[1:] if (share := _read_share(state))]
            # The first is often by far the largest, and reading its share takes time in proportion.
            if first := _unshared(members[0], shares) if _share_only_files(shares) else _read_share(members[0]):
                shares.append(first)
            self._shares = {share.state.pid: share for share in shares}
            # If one left in mid-reading, those read after it were given its part of the shared pages again.
            if not all(_still_holds(share.state) for share in shares):
                self._shares = {}
                return largest
        shares = list(self._shares.values())
        files = sum(share.proportional_file for share in shares)
        # Libraries are also shared with strangers, whose part of them this tree would need on its own.
        all_files = max([files, *(share.resident_file for share in shares)])
        return max(largest, sum(share.proportional for share in shares) - files + all_files)

    def shares(self) -> list[tuple[Stat, bytes | None, bytes | None]]:
        """What `memory` last went by, for several members: each one's `status` and, if it was read, `smaps_rollup`."""
        return [(share.state, share.status, share.rollup) for share in self._shares.values()]

    def _drift(self, state: Stat) -> int:
        share = self._shares.get(state.pid)
        if share is None or share.state.start != state.start:
            return _STALE_BYTES + 1
        return max(abs(state.resident - share.state.resident), (state.faults - share.state.faults) * PAGE)


def _still_holds(before: Stat) -> bool:
    now = process.stat(before.pid)
    return now is not None and now.resident >= before.resident // 2


def _read_share(state: Stat) -> _Share | None:
    rollup = read(f"/proc/{state.pid}/smaps_rollup")
    proportional = kibibytes(rollup, b"Pss:")
    if proportional is None or borrows_memory(state):
        return None
    files, status = kibibytes(rollup, b"Pss_File:"), read(f"/proc/{state.pid}/status")
    if files is None:
        return _Share(state, proportional, 0, 0, None, status, rollup)
    shared = None if state.forked else kibibytes(rollup, b"Pss_Shmem:")
    return _Share(state, proportional, files, kibibytes(status, b"RssFile:") or 0, shared, status, rollup)


def _share_only_files(shares: list[_Share]) -> bool:
    """But for a few pages, such as those of a pool's semaphores and of our own board."""
    known = [share.shared_memory for share in shares if share.shared_memory is not None]
    return 0 < len(known) == len(shares) and sum(known) <= _STALE_BYTES


def _unshared(state: Stat, others: list[_Share]) -> _Share:
    """The share of a process that has only files in common with the others."""
    status = read(f"/proc/{state.pid}/status")
    files = kibibytes(status, b"RssFile:") or 0
    common = min(files, sum(other.resident_file - other.proportional_file for other in others))
    return _Share(state, state.resident - common, files - common, files, None, status)


def borrows_memory(state: Stat) -> bool:
    """Between `vfork` and `exec` a child shows its parent's whole memory as its own."""
    mine = read(f"/proc/{state.pid}/statm")
    return mine is not None and mine == read(f"/proc/{state.parent}/statm")
