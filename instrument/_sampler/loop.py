"""The sampler's life: get elected, watch the run's processes on this host, and leave after the last."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time

from instrument._control import board, launch
from instrument._control.board import Board
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded, relay_warnings
from instrument._journal.spool import Spool
from instrument._kernel import process, tree
from instrument._sampler import child, election
from instrument._sampler.budget import Budget, Pace
from instrument._sampler.context import ContextChild
from instrument._sampler.exporter import Exporters
from instrument._sampler.folding import Folding
from instrument._sampler.heartbeat import Heartbeat
from instrument._sampler.host import HostReadings
from instrument._sampler.keeper import Keeper
from instrument._sampler.limits import Enforcer
from instrument._sampler.log import Log
from instrument._sampler.processes import Census
from instrument._sampler.single import Singles
from instrument._sampler.speed import SpeedProbe
from instrument._sampler.spikes import Waiter
from instrument._sampler.stacks import StackChild
from instrument._sampler.watched import Watched

_LONGEST_NAP, _SHORTEST_IDLE_NAP, _NAP_WHILE_DRAINING = 0.1, 0.005, 0.02
# A program may wake us for each of ten thousand tasks a second.
_REST_AFTER_WAKING = 0.001
# The more processes there are, the less often each is checked for its death.
_LOOK_NS_EACH, _LOOK_NS_MOST = 5_000_000, 300_000_000
_CHORES_EVERY = 1.0
_COPY_EVERY = 2.0
_ANOTHER_RELEASE = (
    "the job has another release of instrument than the one that started its run, so its tasks' limits may not hold "
    "and their brief peaks may be missed. Install the same release in both."
)

_Series = tuple[Pace, float]
"""Its pace, and its interval or 0 while nobody asks."""


def serve(control: Control) -> None:
    relay_warnings(control.leave_warning)
    # A scheduler sends these to every process of a job. We must outlive it, to record how it ended.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # The board of each process holds a descriptor.
    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
    if (lock := election.get_elected(control)) is None:
        return
    sampler = Sampler(control, lock)
    launch.report_elected(control)
    with guarded("clearing up after earlier runs"):
        election.sweep(control)
    while True:
        sampler.run()
        # Close the wake pipe, then check once more for new processes. One that joins later starts a new sampler.
        sampler.stop_listening()
        if sampler.is_awaited or not sampler.admit():
            break
        sampler.listen()
    sampler.finish()


class Sampler:
    def __init__(self, control: Control, lock: int) -> None:
        self.is_awaited = False
        """The job has adopted us and waits for nothing else, so it cannot go on until we leave."""
        self._seemed_awaited = False
        self._control = control
        self._lock = lock
        self._watched: dict[str, Watched] = {}
        self._keepers: dict[str, Keeper] = {}
        self._singles = Singles(self._fork)
        self._gpu = child.Child()
        self._folding = Folding(control, self._fork)
        self._stacks = StackChild(control, self._fork)
        self._context = ContextChild(self._fork)
        self._host = HostReadings()
        self._log: Log | None = None
        self._census: Census | None = None
        self._spool: Spool | None = None
        self._exporters = Exporters(control)
        self._exit_timeout = 0.0
        self._speed = SpeedProbe()
        self._budget = Budget()
        self._waiter = Waiter()
        self._heartbeat = Heartbeat()
        self._limits = Enforcer(control)
        self._chores_at = self._copied_at = 0.0
        self.listen()

    def listen(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._control.wake_path, 0o600)
        self._pipe = os.open(self._control.wake_path, os.O_RDWR | os.O_NONBLOCK)

    def stop_listening(self) -> None:
        os.close(self._pipe)

    def _fork(self, work: child.Work) -> int:
        return child.fork((self._lock, self._pipe), work)

    def admit(self) -> bool:
        """Take on the processes that have joined. True if there is any to watch."""
        for name in self._control.member_names():
            if name not in self._watched and (member := self._control.member(name)):
                try:
                    shared = Board(self._control.board_path(member), create=False)
                    self._watched[name] = Watched(member, shared, self._speed)
                except (OSError, ValueError, LookupError, TypeError):
                    self._control.forget(member)
                    continue
                with guarded("taking on a process"):
                    self._prepare_for(member)
        return bool(self._watched)

    def _prepare_for(self, member: Member) -> None:
        if member.facts.get("board") != board.REVISION:
            self._control.leave_warning("release", _ANOTHER_RELEASE)
        self._log = self._log or Log(member)
        if member.local != member.folder and self._spool is None:
            self._spool = Spool(member.local, member.folder, member.settings["max_size"])
        with guarded("listing the run's processes"):
            self._census = self._census or Census(member)
            self._census.admit(member)
        self._exporters.admit(member)
        self._stacks.admit(member)
        self._context.admit(member)
        self._keepers[member.name] = Keeper(member)
        self._exit_timeout = max(self._exit_timeout, member.settings["exit_timeout"])
        self._drop_earlier_self(member)

    def _drop_earlier_self(self, member: Member) -> None:
        """A process that has called `exec` joins again, and its old self will never end its spans."""
        for other in [watched.member for watched in self._watched.values()]:
            is_same_process = (other.pid, other.start) == (member.pid, member.start)
            if is_same_process and other.facts.get("image") != member.facts.get("image"):
                self._drop(min(other, member, key=lambda each: each.facts.get("image", 0)).name)
                return

    def run(self) -> None:
        """Until every process has ended and export is drained, or the job is found waiting for us."""
        self.admit()
        was_woken = False
        while not self.is_awaited:
            with guarded("starting the exporter"):
                self._exporters.keep_running()
            self._do_chores()
            nap = self._tick()
            if self._watched:
                self._exporters.carry_on()
            elif self._exporters.are_drained(self._exit_timeout):
                return
            else:
                nap = _NAP_WHILE_DRAINING
            rest = min(nap, _REST_AFTER_WAKING) if was_woken else 0.0
            if rest:
                time.sleep(rest)
            was_woken = self._sleep(nap - rest)

    def _sleep(self, seconds: float) -> bool:
        """True if it was cut short, by a process's call or by its end."""
        for watched in self._watched.values():
            watched.board.set_flag(board.SERVED)
        watches = (watched.spikes for watched in self._watched.values())
        exits = self._census.descriptors if self._census else []
        cpu = time.process_time()
        readable = self._waiter.wait([self._pipe, *exits], seconds, watches)
        self._budget.exempt(time.process_time() - cpu)
        if self._pipe in readable:
            self._exporters.receive(os.read(self._pipe, 1 << 16))
            self.admit()
        return bool(readable)

    def _tick(self) -> float:
        """Sample what is due, and return how long to sleep."""
        series = []
        limits_due = self._limits.check(self._watched.values())
        with guarded("starting to read stacks"):
            self._stacks.keep_running(watched.member for watched in self._watched.values())
        next_look = self._list_processes()
        if (log := self._log) is not None:
            for watched in self._watched.values():
                if not watched.board.flag(board.CLOSED):
                    with guarded("sampling a process"):
                        series.append(self._sample(watched, log))
            with guarded("sampling the host"):
                boards = (watched.board for watched in self._watched.values())
                series.append(self._host.read_if_due(boards, log, self._budget))
            with guarded("recording a heartbeat"):
                self._heartbeat.beat(self._watched.values(), log)
                if self._heartbeat.urgent and self._spool is not None:
                    self._spool.copy()
        # After the samples, which have just seen most processes alive.
        self._drop_those_that_ended()
        with guarded("starting to fold the recording"):
            self._folding.keep_running(self._watched)
        with guarded("noting the run's context"):
            self._context.meet(self._census.take_new_pythons() if self._census else ())
            self._context.keep_running()
        self._budget.settle()
        self._singles.reap(self._watched.values())
        with guarded("starting to read the GPUs"):
            self._keep_reading_gpus()
        # A task at its process's own interval does not wake us, so we must come by that often.
        idle = max(_SHORTEST_IDLE_NAP, min((watched.interval for watched in self._watched.values()), default=0))
        next_reading = self._read_speed(series)
        now = time.monotonic()
        waits = [next_reading, *(pace.due(interval, self._budget) - now for pace, interval in series if interval)]
        return max(0.0, min(_LONGEST_NAP, idle, self._heartbeat.nap, limits_due - now, next_look, *waits))

    def _read_speed(self, series: list[_Series]) -> float:
        """Returns the seconds until the next reading of the cores' speed."""
        if intervals := [interval for _, interval in series if interval]:
            with guarded("measuring the cores' speed"):
                return self._speed.read_if_due(min(intervals))
        return _LONGEST_NAP

    def _keep_reading_gpus(self) -> None:
        """In a fork, since NVML can take seconds to start, block while a device is in trouble, or crash."""
        if not any(watched.wants_gpu() for watched in self._watched.values()) or self._gpu.is_running():
            return
        # It finishes of its own accord only where there is no GPU.
        if not self._gpu.has_finished:
            self._gpu.keep_running(lambda: self._fork(self._read_gpus))

    def _read_gpus(self, wanted: child.Wanted) -> None:
        from instrument._sampler import gpu_loop

        gpu_loop.serve(self._control, wanted)

    def _list_processes(self) -> float:
        """Returns the seconds until the next look for new ones."""
        with guarded("listing the run's processes"):
            if self._census is not None:
                for watched in self._watched.values():
                    self._census.note_size(watched.member, watched.resident)
                self._census.note_ends()
                return self._census.look()
        return _LONGEST_NAP

    def _sample(self, watched: Watched, log: Log) -> _Series:
        requests = watched.board.requests()
        shared = [request for request in requests if not (request.per_task and self._singles.serve(watched, request))]
        idle = 0 if requests else watched.board.number(board.IDLE_INTERVAL)
        interval = min((request.interval for request in shared), default=idle)
        # A sample during an OOM kill can cost the job a second process: see `filling`.
        if watched.pace.has_begun and self._heartbeat.expects_an_oom_kill():
            return watched.pace, 0
        at_a_top = watched.spikes.wants_sample and time.monotonic() >= self._budget.resume_at(watched.pace.light)
        watched.spikes.wants_sample = False
        # Whatever the budget, a process gets its first sample: it may be gone before the budget allows one.
        at_once = at_a_top or not watched.pace.has_begun
        if interval > 0 and watched.pace.take(interval, self._budget, anyway=at_once):
            watched.sample(shared, log, interval, watched.pace, self._budget)
        return watched.pace, interval

    def _drop_those_that_ended(self) -> None:
        lately = time.monotonic_ns() - min(_LOOK_NS_MOST, _LOOK_NS_EACH * len(self._watched))
        doubtful = (each for each in self._watched.values() if each.alive_at < lately or each.board.flag(board.CLOSED))
        if not any(map(_has_ended, doubtful)):
            return
        for name in [name for name, watched in self._watched.items() if _has_ended(watched)]:
            self._drop(name)

    def _drop(self, name: str) -> None:
        """Record the end of a process, and stop watching it."""
        watched = self._watched.pop(name)
        self._speed.forget(name)
        end = None
        with guarded("listing the run's processes"):
            end = self._census.take_end(watched.member) if self._census else None
        vitals = {**self._heartbeat.forget(watched.member), **self._limits.forget(watched.member)}
        with guarded("recording a process's end"), contextlib.suppress(OSError):
            if keeper := self._keepers.pop(name, None):
                keeper.close()
            # Drained first: whoever sees the death must also see every span that ended before it.
            if self._spool is not None:
                self._spool.copy()
                self._spool.forget(watched.member.journal)
            watched.record_death(self._log.wall_offset if self._log else 0, end, vitals)
        self._control.forget(watched.member)

    def _do_chores(self) -> None:
        now = time.monotonic()
        if now < self._chores_at:
            return
        self._chores_at = now + _CHORES_EVERY
        self.admit()
        # Twice, since a parent that is about to reap its last child looks the same for a moment.
        seems_awaited = self._is_all_that_our_parent_waits_for()
        self.is_awaited = seems_awaited and self._seemed_awaited
        self._seemed_awaited = seems_awaited
        for watched in self._watched.values():
            with guarded("sampling a process"):
                if not (watched.board.flag(board.EXITED) or watched.board.flag(board.CLOSED)):
                    self._keepers[watched.member.name].look()
        if self._log is not None:
            with guarded("checking the sampler's journal"):
                self._log.check()
        if self._spool is not None and now > self._copied_at + _COPY_EVERY - 0.5:
            self._copied_at = now
            with guarded("copying the recording"):
                self._spool.copy()

    def _is_all_that_our_parent_waits_for(self) -> bool:
        """The first process of a container, or a subreaper, adopts us. Its next span will start another sampler."""
        parent_pid = os.getppid()
        parent = next((each.state() for each in self._watched.values() if each.member.pid == parent_pid), None)
        if parent is None:
            return False
        children = filter(None, map(process.stat, tree.children_of(parent)))
        has_its_own = any(each.status != "zombie" and not tree.is_ours(each.pid) for each in children)
        return not has_its_own and process.is_waiting_for_a_child(parent)

    def finish(self) -> None:
        if self._census is not None:
            with guarded("listing the run's processes"):
                self._census.finish()
        self._singles.reap(())
        self._gpu.stop()
        self._folding.stop()
        with guarded("recording stacks"):
            self._stacks.stop()
        self._context.stop()
        self._exporters.stop()
        if self._spool is not None:
            with contextlib.suppress(OSError):
                self._spool.finish()
        self._control.remove()


def _has_ended(watched: Watched) -> bool:
    """Or has left the run."""
    return watched.board.flag(board.CLOSED) or watched.state() is None
