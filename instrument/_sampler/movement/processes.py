"""Follows one process from step to step: its threads if it is Python, and its bytes and children in any case."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING

from instrument._kernel import process, programs, sockets, tree
from instrument._kernel.files import read
from instrument._remote.states import FOR_OTHERS, STOPPED, State
from instrument._sampler.movement.spans import SpanWatch
from instrument._sampler.movement.threads import Sample, ThreadWatch
from instrument._sampler.movement.wakes import WakeWatch
from instrument._sampler.stack_targets import Target
from instrument._stacks.log import Thread

if TYPE_CHECKING:
    from instrument._stacks.outside import SampledProcess

# Native threads cannot be told apart, and some are timers that wake each other through a descriptor. More bytes than
# this from one look to the next are data.
_NATIVE_CHATTER = 16 << 10
_STUCK_AFTER_NS = _LONGEST_CHORE_NS = 2_000_000_000
_SIGNAL_SEEN_WITHIN_NS = 400_000_000
# Parts of the name of the kernel's function in which a frozen thread sleeps, under either version of cgroups.
_FROZEN = b"freezer", b"refrigerator", b"get_signal"


class ProcessWatch:
    """Times are nanoseconds on the monotonic clock."""

    def __init__(self, target: Target, now: int, *, is_chore: bool) -> None:
        self.target = target
        self._is_chore = is_chore
        """A thread that seems to be a timer started it, as a monitor starts `nvidia-smi`."""
        self._met_at = now
        self.sampled: SampledProcess | None = None
        self.threads: dict[Thread, ThreadWatch] = {}
        self._at_work: list[ThreadWatch] = []
        self._at_chores: list[ThreadWatch] = []
        self._clock: float | None = None
        self._ran_at = self._bytes_read_at = self._sockets_read_at = 0
        self._bytes: dict[int | None, int] = {}
        """By thread, and under None those of the rest of the process."""
        self._reaped_faults = target.followed.state.reaped_faults
        self._reaped_when_woken, self._child_ended_at = self._reaped_faults, 0
        self._has_had_an_end = False
        self._mapped: int | None = None
        self._native_cpu = 0
        self._program: tuple[int, programs.Program] | None = None
        self._spans: SpanWatch | None = None

    def is_at_work(self, now: int) -> bool:
        """A chore is brief. The thread that starts a pool's workers may look like a timer too."""
        return not self._is_chore or now - self._met_at > _LONGEST_CHORE_NS

    def step_threads(
        self, now: int, samples: Mapping[Thread, Sequence[Sample]], members: Container[int], *, has_children: bool
    ) -> int:
        """When a thread that does the job's work has advanced or ended, or 0 if none has."""
        known, self.threads = self.threads, {}
        if self.sampled is not None:
            for remote, thread in self.sampled.threads.items():
                watch = known.get(thread)
                if watch is None:
                    watch = ThreadWatch(remote, thread, WakeWatch(self.sampled.remote.interpreter, remote), now)
                self.threads[thread] = watch
                if self.sampled.remote.is_stopped:
                    watch.wakes.forget()
                    watch.has_advanced = watch.was_woken = False
                    continue
                own = [sample for sample in samples.get(thread, ()) if not _is_stopped(sample)]
                awaits = self.sampled.awaits_of(remote)
                watch.step(now, own, awaits, self.sampled.remote.seen_at)
                if awaits and awaits == watch.awaits:
                    watch.runs_only_side_tasks = self.sampled.only_waits_for_a_hand_over(remote)
        has_lost_one = any(watch.thread not in self.threads for watch in self._at_work)
        self._sort_threads(now, members, has_children=has_children)
        was_woken = any(watch.was_woken for watch in self._at_work)
        if has_lost_one or (was_woken and not self._may_have_had_sigchld(now)):
            return now
        return max((watch.advanced_at for watch in self._at_work if watch.has_advanced), default=0)

    def _may_have_had_sigchld(self, now: int) -> bool:
        """When a timer's child ends, the signal can wake any other thread, which then goes back to its wait."""
        state = process.stat(self.target.pid) if self._has_run_a_timer(now) else None
        if state is None:
            return False
        earlier, self._reaped_when_woken = self._reaped_when_woken, state.reaped_faults
        timers = {watch.remote.native for watch in self._at_chores}
        children = (process.stat(pid) for pid, thread in tree.children_by_thread(state) if thread in timers)
        if earlier != state.reaped_faults or any(child is None or child.status == "zombie" for child in children):
            self._child_ended_at = now
        return now < self._child_ended_at + _SIGNAL_SEEN_WITHIN_NS

    def _sort_threads(self, now: int, members: Container[int], *, has_children: bool) -> None:
        self._at_work, self._at_chores = [], []
        for watch in self.threads.values():
            does_chores = watch.does_chores(members, has_children=has_children)
            (self._at_chores if does_chores else self._at_work).append(watch)
        if not any(watch.thread.is_main and watch.is_joining for watch in self._at_work):
            return
        # The main thread has left the work to the user's other threads, even if those only sleep and write. But
        # while one of them is stuck, that is likelier the one that it waits for, and the rest are heartbeats.
        others = [watch for watch in self.threads.values() if watch.has_own_code and not watch.thread.is_main]
        if not any(_is_stuck(watch, now) for watch in others):
            self._at_work += [watch for watch in self._at_chores if watch.has_own_code]
            self._at_chores = [watch for watch in self._at_chores if not watch.has_own_code]

    def started_as_a_chore(self, child: int, now: int) -> bool:
        if not self.is_at_work(now):
            return True
        if not self._has_run_a_timer(now):
            return False
        # A child that has gone already can no longer be traced to its thread.
        working = {watch.remote.native for watch in self._at_work}
        state = process.stat(self.target.pid)
        children = tree.children_by_thread(state) if state else []
        return not any(pid == child and thread in working for pid, thread in children)

    def _has_run_a_timer(self, since: int) -> bool:
        """Or may have, just before. What cannot be traced to a thread is then put down to that one."""
        return any(watch.ran_at > since - _LONGEST_CHORE_NS for watch in self._at_chores)

    # What takes a look at the kernel. A process that has not run is spared each of these.

    def note_whether_it_ran(self, now: int) -> None:
        clock = process.clock(self.target.pid)
        if clock != self._clock:
            self._clock, self._ran_at = clock, now

    def has_moved_bytes(self, now: int) -> bool:
        """Since the last call, through files and pipes. A child that came and went unseen counts too."""
        since = self._bytes_read_at
        if self._ran_at <= since:
            return False
        self._bytes_read_at = now
        pid, earlier = self.target.pid, self._bytes
        of_threads = {
            watch.remote.native: _bytes_in(f"/proc/{pid}/task/{watch.remote.native}/io")
            for watch in self.threads.values()
        }
        # After the threads' own, so that what they do meanwhile cannot make the rest seem to shrink and grow again.
        rest = max(earlier.get(None, 0), _bytes_in(f"/proc/{pid}/io") - sum(of_threads.values()))
        self._bytes = {None: rest}
        self._bytes.update(of_threads.items())
        grown = {key: count - earlier.get(key, count) for key, count in self._bytes.items()}
        has_reaped, has_mapped_more = self._has_reaped(), self._has_mapped_more()
        if self.sampled is None:
            return has_reaped or has_mapped_more or grown[None] > 0
        if any(grown[watch.remote.native] > 0 and not watch.runs_only_side_tasks for watch in self._at_work):
            return True
        if has_mapped_more and any(watch.is_running for watch in self._at_work):
            return True
        if has_reaped and not self._has_run_a_timer(since):
            return True
        # What a child or a thread has read and written passes to the rest as it ends, which may show only next time.
        had_an_end, self._has_had_an_end = self._has_had_an_end, has_reaped or not earlier.keys() <= self._bytes.keys()
        return grown[None] > _NATIVE_CHATTER and not (had_an_end or self._has_had_an_end)

    def _has_reaped(self) -> bool:
        state = process.stat(self.target.pid)
        if state is None:
            return False
        earlier, self._reaped_faults = self._reaped_faults, state.reaped_faults
        return state.reaped_faults != earlier

    def _has_mapped_more(self) -> bool:
        """Reading a mapped file that is in the cache, as loading a large library does, shows in no count of bytes."""
        pages = (read(f"/proc/{self.target.pid}/statm") or b"").split()
        earlier, self._mapped = self._mapped, int(pages[2]) if len(pages) > 2 else None
        return earlier is not None and self._mapped is not None and self._mapped > earlier

    def last_traffic(self, now: int, traffic: sockets.Traffic) -> int:
        """When the job's work last sent or got data over TCP, or 0. The kernel does not say which thread that was."""
        since = self._sockets_read_at
        if self._ran_at <= since:
            return 0
        self._sockets_read_at = now
        if self.sampled is None:
            return max((each.time for each in traffic.of(self.target.pid)), default=0)
        native_cpu, self._native_cpu = self._native_cpu, self.sampled.remote.other_cpu
        # The counters of a lone thread that polls are read only once a second, but its process has run.
        woken = [watch for watch in self._at_work if watch.ran_at > since or len(self.threads) == 1]
        if not woken:
            return 0
        ran_alone = native_cpu == self._native_cpu and not self._has_run_a_timer(since)
        peers = [name for watch in woken for name in _awaited_peers(watch)]
        if not (ran_alone or peers):
            return 0
        # Of more than two peers, a cause names one "and 3 more".
        may_be_any = ran_alone or "more" in peers
        return max((each.time for each in traffic.of(self.target.pid) if may_be_any or each.peer in peers), default=0)

    def last_span(self, now: int) -> int:
        """When the job's work last began or ended a span, or 0."""
        member = self.target.member
        if not self.target.is_member:
            return 0
        if self._spans is None or self._spans.journal != member.journal:
            self._spans = SpanWatch(member.local, member.journal)
        if self._ran_at <= self._spans.read_at:
            return 0
        return self._spans.latest(now, {watch.remote.ident for watch in self._at_chores})

    def program(self) -> programs.Program:
        """An `exec` changes it."""
        if self._program is None or self._program[0] != self._ran_at:
            self._program = self._ran_at, programs.program_of(self.target.pid)
        return self._program[1]

    def is_stopped(self) -> bool:
        """By a signal, a debugger or a cgroup's freezer."""
        state = process.stat(self.target.pid)
        if state is None or state.status in ("running", "stopped"):
            return state is not None and state.status == "stopped"
        function = read(f"/proc/{self.target.pid}/wchan") or b""
        return any(part in function for part in _FROZEN)


def _is_stopped(sample: Sample) -> bool:
    return sample.cause is not None and sample.cause.waits_on == STOPPED


def _is_stuck(watch: ThreadWatch, now: int) -> bool:
    is_blocked = watch.state in FOR_OTHERS or (watch.state is State.SOCKET and not watch.waits_for_a_caller)
    return is_blocked and now - watch.ran_at > _STUCK_AFTER_NS


def _awaited_peers(watch: ThreadWatch) -> list[str]:
    causes = [watch.place.cause, *(cause for _, cause in watch.awaits)]
    on_sockets = (cause for cause in causes if cause is not None and cause.state in (State.SOCKET, State.AWAIT))
    return [word for cause in on_sockets for word in (cause.waits_on or "").split()]


def _bytes_in(path: str) -> int:
    """Through calls, and from storage for a mapped file. What is written to one is left out, as our journal is one."""
    io = process.parse_io(read(path))
    return 0 if io is None else io[0] + io[1] + io[2]
