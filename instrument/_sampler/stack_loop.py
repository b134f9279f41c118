"""The stack reader's life: meet the run's Python processes, and sample them within a share of one core."""

from __future__ import annotations

import gc
import signal
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.session import facts, ranks
from instrument._context.log import SourceNotes
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded
from instrument._kernel import process, programs
from instrument._kernel.allowance import Allowance
from instrument._remote import access
from instrument._sampler.child import Wanted
from instrument._sampler.stack_targets import Target, Targets
from instrument._stacks.log import Process, StackLog
from instrument._stacks.pace import Pace

if TYPE_CHECKING:
    from instrument._stacks.outside import SampledProcess

STOP = signal.SIGURG
"""Asks the reader to write what it has, and leave."""

# Python and its data have left the CPU's caches by each flush, which makes one cost as much as several rounds.
_FLUSH_EVERY = 0.25
_SEARCH_EVERY = 0.05
# Shares of one core. Each kind of work has its own, so that none can starve another: a busy machine makes searching
# dear, and a process that is met late loses its samples. Sampling gets more for each further thread, up to a limit.
# Its share includes that of searching, so that it has what a quiet machine leaves of that.
_FOR_SEARCHING, _FOR_MEETING = 0.003, 0.005
_FOR_SAMPLING, _FOR_EACH_MORE, _FOR_SAMPLING_AT_MOST = 0.019, 0.002, 0.029
# CPU seconds, with which a pool that starts all at once is met at once.
_SAVED_FOR_MEETING = 0.1
# A process that has just begun or called `exec` has yet to load its interpreter.
# On a busy machine that can take any time, so it is also tried whenever it has run, within its first CPU seconds.
_TRIES, _CPU_TO_START = 6, 0.25
_QUICK_TRIES_UNDER_YAMA, _RETRY_EVERY = 100, 1.0
# Reading a process takes about 100 KiB here.
_MOST_PROCESSES = 500
_RESTATED_REFUSALS = 100
_TOO_MANY = f"{_MOST_PROCESSES} other processes of this host were being read"


def wants_stacks(member: Member) -> bool:
    settings = member.settings
    return settings.get("stacks") == "on" and settings["enabled"] and settings["sampler"] != "off" and not member.left


def new_log(member: Member) -> StackLog:
    return StackLog(member.local, member.settings["max_size"], facts.identity(), member.facts.get("working_directory"))


def serve(control: Control, member: Member, wanted: Wanted) -> None:
    from instrument._remote import frames

    gc.freeze()  # A collection would copy every page that this fork shares with the sampler.
    frames.shorten_time_slice()
    reader = _Reader(control, member)
    flush_at = time.monotonic()
    while not reader.sample_until(flush_at):
        # Sampling ends with the round that is nearest to the time, which may be just before it.
        now = time.monotonic() + reader.pace.interval / 2
        reader.find_processes(now)
        if now >= flush_at or reader.has_urgent_stacks():
            if not wanted():
                break
            flush_at = now + _FLUSH_EVERY
            reader.flush()
    reader.flush(is_last=True)


@dataclass
class _Unread:
    """A process that is no Python that we can read, or not yet."""

    image: int
    """Changes with an `exec`, after which it is tried afresh."""
    first_clock: float
    clock: float = 0.0
    clock_when_tried: float = 0.0
    """Its CPU time when it was found, at the latest search, and at the latest try."""
    tries: int = 0
    tried_at: float = 0.0
    is_hidden: bool = False
    """Yama is in the way. The process may yet let us in, when it imports instrument."""
    has_idle_interpreter: bool = False
    """It has loaded one that is not running. A program that embeds Python may start it at any time."""
    entry: Process | None = None

    def is_worth_a_try(self) -> bool:
        is_time_to_retry = time.monotonic() > self.tried_at + _RETRY_EVERY
        if self.is_hidden:
            return self.tries < _QUICK_TRIES_UNDER_YAMA or is_time_to_retry
        may_be_starting = self.clock_when_tried < min(self.clock, self.first_clock + _CPU_TO_START)
        return self.tries < _TRIES or may_be_starting or (self.has_idle_interpreter and is_time_to_retry)


class _Reader:
    def __init__(self, control: Control, member: Member) -> None:
        # Here, since the sampler itself imports this module, and has no use for the code that reads processes.
        from instrument._sampler.movement.watch import MovementWatch

        self.pace = Pace(member.settings["stack_interval"])
        self._control = control
        self._log = new_log(member)
        self._sources = SourceNotes(member.folder, member.facts.get("working_directory"), member.settings["max_size"])
        self._targets = Targets(control)
        self._movement = MovementWatch(member, self._log)
        self._sampled: dict[Target, SampledProcess] = {}
        self._unread: dict[Target, _Unread] = {}
        self._searching, self._meeting = Allowance(), Allowance(_SAVED_FOR_MEETING)
        self._search_at = 0.0
        self._has_put_off_a_search = False
        self._reads_a_non_member = False
        self._refusals = 0
        self._excused = 0.0
        """The CPU seconds of searches for what threads wait on. They must not slow sampling down."""

    def sample_until(self, moment: float) -> bool:
        """Returns sooner if stacks are urgent, or it is time to look for new ones. True if it was asked to stop."""
        from instrument._remote import frames

        remotes = tuple(sampled.remote for sampled in self._sampled.values())
        rounds = self._log.rounds if remotes else []
        interval, before = self.pace.interval, len(rounds)
        folder = self._targets.folder if self._reads_a_non_member else -1
        # A process that is not being read can become a Python with no new pid, by `exec`.
        quiet_pid = None if self._unread or not remotes else self._targets.quiet_pid()
        if quiet_pid is None or self._has_put_off_a_search:
            quiet_pid, moment = 0, min(moment, self._search_at)
        times = int(interval * 1e9), int(moment * 1e9)
        is_stopped = frames.take_rounds(remotes, rounds, *times, STOP, folder, quiet_pid)
        self.pace.samples += len(rounds) - before
        return is_stopped

    def has_urgent_stacks(self) -> bool:
        """A report may be waiting for those of a process that has ended, and one whose memory soars may be killed."""
        return any(sampled.remote.is_urgent() for sampled in self._sampled.values())

    def flush(self, *, is_last: bool = False) -> None:
        """The last one also records that the threads which have not moved were still there."""
        from instrument._remote import waits

        excused, self._excused = self._excused, waits.search_time()
        self.pace.excuse(self._excused - excused)
        further = max(0, sum(sampled.remote.thread_count() for sampled in self._sampled.values()) - 1)
        for_tasks = max((sampled.share_for_tasks for sampled in self._sampled.values()), default=0.0)
        self.pace.settle(min(_FOR_SAMPLING_AT_MOST - for_tasks, _FOR_SAMPLING + _FOR_EACH_MORE * further))
        now = time.monotonic_ns()
        with guarded("recording stacks"):
            for target, sampled in list(self._sampled.items()):
                if sampled.remote.has_ended:
                    self._sampled.pop(target).end()
                else:
                    sampled.record(now)
        with guarded("noting whether the run moves"):
            targets = list(filter(self._targets.is_to_be_read, self._targets.by_pid.values()))
            self.pace.excuse(self._movement.step(targets, self._sampled, now))
            if is_last:
                self._movement.finish()
        with guarded("recording stacks"):
            self._log.flush(now, anyway=is_last)
        with guarded("noting where the source's lines are"):
            self._sources.note(self._log.take_files())

    def find_processes(self, now: float) -> None:
        may_search = now >= self._search_at and self._searching.is_open(_FOR_SEARCHING)
        self._has_put_off_a_search = not may_search
        if now >= self._search_at:
            self._search_at = now + _SEARCH_EVERY
        # A stack reaches its spans only if its process's journal is known. So while a process is being read that may
        # yet join the run, that is checked every time, whatever the budget.
        if not (may_search or (self._reads_a_non_member and self._targets.may_have_new_members())):
            return
        began = time.thread_time()
        with guarded("finding the processes to read stacks from"):
            if self._targets.admit_members():
                self._follow_members()
            if may_search:
                self._targets.search()
            self._list_unread()
            searched = time.thread_time()
            self._searching.spend(searched - began)
            self._meet()
            self.pace.excuse(time.thread_time() - searched)
            self._targets.report_met()
            self._reads_a_non_member = not all(target.is_member for target in self._sampled)

    def _follow_members(self) -> None:
        for target, sampled in list(self._sampled.items()):
            if wants_stacks(target.member) and self._targets.is_to_be_read(target):
                sampled.entry.learn(**_relations(target))
            else:
                self._sampled.pop(target).end()
        for target, unread in self._unread.items():
            if target.is_member and unread.is_hidden:
                unread.tries = min(unread.tries, _TRIES)  # It may just have let us in.
        wanting = (each.member for each in self._targets.by_pid.values() if wants_stacks(each.member))
        self.pace.wanted = min((member.settings["stack_interval"] for member in wanting), default=self.pace.wanted)

    def _list_unread(self) -> None:
        known, self._unread = self._unread, {}
        for target in self._targets.by_pid.values():
            if target in self._sampled or not wants_stacks(target.member) or not self._targets.is_to_be_read(target):
                continue
            unread, clock = known.get(target), process.clock(target.pid) or 0.0
            if unread is None or not clock or clock != unread.clock:
                state = process.stat(target.pid)
                if state is None or state.start != target.followed.state.start or not state.virtual:
                    continue
                if unread is None or unread.image != state.image:
                    unread = _Unread(state.image, clock)
                unread.clock = clock
            self._unread[target] = unread

    def _meet(self) -> None:
        """Try the processes that are not being read. Members come first, and then those that were tried least."""
        waiting = [(target, unread) for target, unread in self._unread.items() if unread.is_worth_a_try()]
        for target, unread in sorted(waiting, key=lambda pair: (not pair[0].is_member, pair[1].tries)):
            if not self._meeting.is_open(_FOR_MEETING):
                break
            began = time.thread_time()
            if not target.is_still_the_wrapper():
                self._try(target, unread)
            self._meeting.spend(time.thread_time() - began)

    def _try(self, target: Target, unread: _Unread) -> None:
        unread.tries += 1
        unread.tried_at, unread.clock_when_tried = time.monotonic(), unread.clock
        variables = programs.environment(target.pid)
        is_wanted = target.is_member or target.member.attached or _settings.allow_stacks(variables)
        if not is_wanted or _is_resource_tracker(target.pid):
            return
        known = {"pid": target.pid, "parent": target.followed.state.parent, "rank": ranks.rank(variables)}
        reason = self._start_sampling(target, unread, known | _relations(target))
        if reason and unread.tries >= _TRIES and unread.entry is None:
            unread.entry = Process(self._log, known | _relations(target) | {"unread": reason})
            self._refusals += 1
            if self._refusals > _RESTATED_REFUSALS:
                unread.entry.end()

    def _start_sampling(self, target: Target, unread: _Unread, known: dict[str, object]) -> str | None:
        """Returns why a Python process cannot be read. None if it is being read now, or is no Python yet."""
        from instrument._remote import runtime
        from instrument._remote.process import open_process
        from instrument._stacks.outside import SampledProcess

        unread.is_hidden = unread.has_idle_interpreter = False
        try:
            remote = open_process(target.pid)
        except runtime.NotPython:
            return None
        except runtime.Starting:
            unread.has_idle_interpreter = True
            return None
        except runtime.Forbidden as refusal:
            if not (refusal.is_python or target.is_member):
                return None
            unread.is_hidden = target.wrapper is None and access.ptrace_scope() == 1
            return str(refusal)
        except runtime.Unreadable as reason:
            return str(reason)
        if (state := process.stat(target.pid)) is None or state.image != unread.image:
            return None  # It has called `exec` since, and its new environment may turn stacks off.
        if len(self._sampled) >= _MOST_PROCESSES:
            return _TOO_MANY
        entry = unread.entry or Process(self._log, known, is_command=self._targets.runs_the_users_script(target))
        entry.learn(**known, unread=None)
        self._sampled[target] = SampledProcess(remote, entry, self.pace)
        del self._unread[target]
        return None


def _is_resource_tracker(pid: int) -> bool:
    """multiprocessing's helper only ever waits."""
    return any("resource_tracker import main" in word for word in programs.arguments(pid))


def _relations(target: Target) -> dict[str, object]:
    known: dict[str, object] = {"under": target.member.journal, "wrapper": target.wrapper and target.wrapper.journal}
    if target.is_member:
        known["journal"] = target.member.journal
        # It may have set its rank after it started.
        if target.member.facts.get("rank") is not None:
            known["rank"] = target.member.facts["rank"]
    return known
