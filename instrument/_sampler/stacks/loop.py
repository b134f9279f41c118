"""The stack reader's life: find the run's Python processes, and sample them within a share of one core."""

from __future__ import annotations

import gc
import os
import signal
import time
from dataclasses import dataclass

from instrument import _settings
from instrument._capture.session import ranks
from instrument._control import ptrace
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded
from instrument._kernel import frames, interpreter, process
from instrument._sampler.child import Wanted
from instrument._sampler.stacks import targets
from instrument._sampler.stacks.reader import ProcessReader
from instrument._sampler.stacks.targets import Finder, Found
from instrument._stacks.log import Process
from instrument._stacks.pace import Allowance, Pace

_FLUSH_EVERY = 0.1
_SEARCH_EVERY, _SEARCH_AT_LEAST_EVERY = 0.05, 1.0
# Shares of one core. Sampling gets more for each further process, up to a limit.
_FOR_SEARCHING, _FOR_SAMPLING, _FOR_EACH_MORE, _FOR_SAMPLING_AT_MOST = 0.003, 0.011, 0.002, 0.022
# A process that has just begun or called `exec` has yet to load its interpreter.
_TRIES, _TRIES_UNDER_YAMA = 6, 200
_IDLE_HELPER = b"resource_tracker import main"
_RESTATED_REFUSALS = 100
_ANOTHER_PYTHON = "it runs another Python than instrument's"
_REFUSED = "the system refused to let it be read"
_NOT_OUR_DESCENDANT = "Yama hides it (kernel.yama.ptrace_scope is 1); start the job with `instrument run`"


def serve(control: Control, member: Member, wanted: Wanted) -> None:
    gc.freeze()  # A collection would copy every page that this fork shares with the sampler.
    readers = Readers(control, member)
    due = flush_at = time.monotonic()
    while not signal.sigtimedwait([signal.SIGURG], max(0.0, min(due, flush_at) - time.monotonic())):
        if (now := time.monotonic()) >= due:
            readers.search(now)
            if readers.sample():
                flush_at = now  # A report may be waiting for its last stacks.
            due = now + readers.pace.step()
        if now >= flush_at - readers.pace.interval / 2:
            if not wanted():
                break
            flush_at = now + _FLUSH_EVERY
            readers.flush()
    readers.flush()


@dataclass
class _Unread:
    """A process that is no Python of ours, or not yet."""

    program: str
    tries: int = 0
    runtime: int | None = None
    """Known while only Yama is in the way. The process may yet let us in, when it imports instrument."""
    entry: Process | None = None


class Readers:
    def __init__(self, control: Control, member: Member) -> None:
        self._control = control
        self._log = targets.new_log(member)
        self._finder = Finder(control)
        self._runtime = interpreter.Runtime(frames.RUNTIME)
        self._readers: dict[tuple[int, int], ProcessReader] = {}
        self._unread: dict[tuple[int, int], _Unread] = {}
        self._searching = Allowance()
        self._searched_at = self._searched_fully_at = 0.0
        self._pids = interpreter.NewestPid()
        self._newest_pid: bytes | None = None
        self._unsettled = True
        self._sampled_at = self._refused = 0
        self.pace = Pace(member.settings["stack_interval"])

    def sample(self) -> bool:
        """True if a process has ended."""
        ended = [key for key, reader in self._readers.items() if not reader.sample(time.monotonic_ns())]
        for key in ended:
            self._readers.pop(key).end()
            self._unsettled = True
        self._sampled_at = time.monotonic_ns()
        self.pace.samples += 1
        return bool(ended)

    def flush(self) -> None:
        self.pace.settle(min(_FOR_SAMPLING_AT_MOST, _FOR_SAMPLING + _FOR_EACH_MORE * max(0, len(self._readers) - 1)))
        with guarded("recording stacks"):
            self._log.flush(self._sampled_at)

    def search(self, now: float) -> None:
        if now < self._searched_at + _SEARCH_EVERY or not self._searching.is_open(_FOR_SEARCHING):
            return
        self._searched_at, cpu = now, time.thread_time()
        newest, self._newest_pid = self._newest_pid, self._pids.read()
        started = newest != self._newest_pid or newest is None
        if started or self._unsettled or now > self._searched_fully_at + _SEARCH_AT_LEAST_EVERY:
            # A pid is handed out before its process is listed, so look once more.
            self._searched_fully_at, self._unsettled = now, started
            with guarded("finding the processes to read stacks from"):
                self._unsettled |= self._finder.members_changed()
                self._follow()
        self._searching.spend(cost := time.thread_time() - cpu)
        self.pace.excuse(cost)

    def _follow(self) -> None:
        unread, self._unread, intervals = self._unread, {}, []
        for found in self._finder.processes():
            pid, _ = key = found.state.pid, found.state.start
            if not targets.wants_stacks(found.member):
                if key in self._readers:
                    self._readers.pop(key).end()
                continue
            intervals.append(found.member.settings["stack_interval"])
            if key not in self._readers and found.is_still_the_wrapper():
                self._unsettled = True
                continue
            if key not in self._readers:
                program, before = interpreter.program(pid), unread.get(key)
                self._unread[key] = attempt = before if before and before.program == program else _Unread(program)
                if attempt.tries < _TRIES or attempt.runtime:
                    self._try(found, attempt)
            if key in self._readers:
                self._readers[key].entry.learn(**_relations(found))
        self.pace.wanted = min(intervals, default=self.pace.wanted)

    def _try(self, found: Found, attempt: _Unread) -> None:
        pid, variables = found.state.pid, interpreter.environment(found.state.pid)
        hopeful, attempt.tries = False, attempt.tries + 1
        wanted = pid == found.member.pid or _settings.allow_stacks(variables)
        if not wanted or _IDLE_HELPER in interpreter.arguments(pid):
            return
        known = {"pid": pid, "parent": found.state.parent, "rank": ranks.rank(variables), **_relations(found)}
        reason, maps = None, b"" if attempt.runtime else interpreter.maps(pid)
        if runtime := attempt.runtime or self._runtime.find(maps):
            try:
                reader = self._open(found, runtime)
            except PermissionError:
                hopeful = interpreter.ptrace_scope() == 1 and not found.wrapper
                reason = _NOT_OUR_DESCENDANT if hopeful else _REFUSED
            except OSError:
                pass  # Its interpreter is starting or finishing.
            else:
                (entry := attempt.entry or Process(self._log, known)).learn(unread=None)
                reader.record_as(entry)
                self._readers[pid, found.state.start] = reader
                del self._unread[pid, found.state.start]
                return
        elif b"/libpython" in maps or os.path.basename(attempt.program).startswith(("python", "pypy")):
            reason = _ANOTHER_PYTHON
        elif not maps and pid == found.member.pid and (state := process.stat(pid)) and state.virtual:
            reason = _REFUSED
        attempt.runtime = runtime if hopeful else None
        self._unsettled |= attempt.tries < (_TRIES_UNDER_YAMA if hopeful else _TRIES)
        if reason and attempt.tries == _TRIES:
            attempt.entry, self._refused = Process(self._log, known | {"unread": reason}), self._refused + 1
            if self._refused > _RESTATED_REFUSALS:
                attempt.entry.end()

    def _open(self, found: Found, runtime: int) -> ProcessReader:
        try:
            return ProcessReader(found.state.pid, runtime)
        except PermissionError:
            if found.wrapper is None:
                raise
        return ProcessReader(found.state.pid, runtime, ptrace.borrow(self._control, found.wrapper.pid, found.state.pid))


def _relations(found: Found) -> dict[str, object]:
    own = {"journal": found.member.journal} if found.member.pid == found.state.pid else {}
    # It may have set its rank after it started.
    if own and (rank := found.member.facts.get("rank")) is not None:
        own["rank"] = rank
    return {**own, "under": found.member.journal, "wrapper": found.wrapper and found.wrapper.journal}
