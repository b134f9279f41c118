"""The sampler's life: get elected, watch the run's processes on this host, and leave after the last."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import time

from instrument._control import board, launch
from instrument._control.board import Board, Request
from instrument._control.rendezvous import Control, Member
from instrument._journal.spool import Spool
from instrument._sampler import single
from instrument._sampler.budget import Budget
from instrument._sampler.exporter import Exporter
from instrument._sampler.log import Log
from instrument._sampler.watched import Watched

_LONGEST_NAP = 0.1
_CHORES_EVERY = 1.0
_COPY_EVERY = 2.0


def serve(control: Control) -> None:
    # A scheduler sends these to every process of a job. We must outlive it, to record how it ended.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (lock := _get_elected(control)) is None:
        return
    sampler = Sampler(control, lock)
    launch.report_ready(control)
    _sweep(control)
    while True:
        sampler.run()
        # Deaf first, then a last look: whoever joins after it finds no sampler and starts one.
        sampler.stop_listening()
        if not sampler.admit():
            break
        sampler.listen()
    sampler.finish()


def _get_elected(control: Control) -> int | None:
    """Waits for a sampler that is leaving, but not for one that is serving."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and not control.wake():
        try:
            lock = os.open(control.path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), os.stat(control.path)):
                return lock
        os.close(lock)
        time.sleep(0.02)
    with contextlib.suppress(OSError):
        launch.report_ready(control)
    return None


def _sweep(own: Control) -> None:
    """Clear up after runs whose sampler was killed along with them."""
    for control in Control.all_under(os.path.dirname(own.path)):
        with contextlib.suppress(OSError):
            if time.time() - os.stat(control.path).st_mtime > 60 and not (control.has_live_member() or control.wake()):
                for member in filter(None, map(control.member, control.member_names())):
                    if member.local != member.folder:
                        Spool(member.local, member.folder, member.settings["max_size"]).forget(member.journal)
                    control.forget(member)
                control.remove()


class Sampler:
    def __init__(self, control: Control, lock: int) -> None:
        self._control = control
        self._lock = lock
        self._watched: dict[str, Watched] = {}
        self._singles: dict[int, tuple[int, Watched, Request]] = {}
        self._log: Log | None = None
        self._spool: Spool | None = None
        self._exporter: Exporter | None = None
        self._exit_timeout = 0.0
        self._budget = Budget()
        self._chores_at = self._copied_at = self._resume_at = 0.0
        self.listen()

    def listen(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._control.wake_path, 0o600)
        self._pipe = os.open(self._control.wake_path, os.O_RDWR | os.O_NONBLOCK)

    def stop_listening(self) -> None:
        os.close(self._pipe)

    def admit(self) -> bool:
        """Take on the processes that have joined. True if there is any to watch."""
        for name in self._control.member_names():
            if name not in self._watched and (member := self._control.member(name)):
                try:
                    self._watched[name] = Watched(member, Board(self._control.board_path(member), create=False))
                except (OSError, ValueError):
                    self._control.forget(member)
                    continue
                self._prepare_for(member)
        return bool(self._watched)

    def _prepare_for(self, member: Member) -> None:
        self._log = self._log or Log(member)
        if member.local != member.folder and self._spool is None:
            self._spool = Spool(member.local, member.folder, member.settings["max_size"])
        if member.facts["exports"] and self._exporter is None:
            self._exporter = Exporter(self._control, member.folder)
        self._exit_timeout = max(self._exit_timeout, member.settings["exit_timeout"])
        # A process that has called `exec` joins again, and its old self will never end its spans.
        for name, other in list(self._watched.items()):
            same = (other.member.pid, other.member.start) == (member.pid, member.start)
            if same and other.member.facts.get("image") != member.facts.get("image"):
                self._bury(min((name, member.name), key=lambda n: self._watched[n].member.facts.get("image", 0)))
                break

    def run(self) -> None:
        """Until every process has ended and export is drained."""
        self.admit()
        while True:
            if self._exporter is not None:
                self._exporter.keep_running()
            nap = self._tick()
            self._do_chores()
            if self._exporter is not None and self._watched:
                self._exporter.carry_on()
            elif not self._watched:
                if self._exporter is None or self._exporter.is_drained(self._exit_timeout):
                    return
                nap = 0.02
            if select.select([self._pipe], [], [], nap)[0]:
                os.read(self._pipe, 4096)
                self.admit()

    def _tick(self) -> float:
        """Sample what is due, and return how long to sleep."""
        nap, shortest, sampled = _LONGEST_NAP, float("inf"), False
        for name, watched in list(self._watched.items()):
            if watched.board.flag(board.CLOSED) or watched.state() is None:
                self._bury(name)
                continue
            requests = list(watched.board.requests())
            shared = [request for request in requests if not (request.per_task and self._fork_for(watched, request))]
            interval = min(
                (r.interval for r in shared),
                default=0 if requests else watched.board.number(board.IDLE_INTERVAL),
            )
            nap = min(nap, watched.member.settings["interval"])
            if not interval or self._log is None:
                continue
            shortest, now = min(shortest, interval), time.monotonic()
            due = watched.sampled_at + interval
            # A little early is better than a wake-up of its own for each process.
            if now >= max(due - interval / 10, self._resume_at):
                watched.sample(shared, self._log, interval, slowed=self._resume_at > due)
                watched.sampled_at, due, sampled = now, now + interval, True
            nap = min(nap, max(due, self._resume_at) - time.monotonic())
        if sampled:
            self._resume_at = time.monotonic() + self._budget.pause(shortest)
        self._reap_singles()
        return max(0.0, nap)

    def _fork_for(self, watched: Watched, request: Request) -> bool:
        if request.task not in self._singles:
            try:
                pid = single.fork(watched, request, [self._lock, self._pipe])
            except OSError:
                return False  # No more processes: this one samples the task itself.
            self._singles[request.task] = pid, watched, request
            watched.board.set_forked(request)
        return True

    def _reap_singles(self) -> None:
        for task, (pid, watched, request) in list(self._singles.items()):
            over = not watched.board.is_open(request) or watched.member.name not in self._watched
            if over:
                os.kill(pid, signal.SIGKILL)
            if os.waitpid(pid, 0 if over else os.WNOHANG)[0]:
                del self._singles[task]

    def _bury(self, name: str) -> None:
        watched = self._watched.pop(name)
        with contextlib.suppress(OSError):
            # Drained first: whoever sees the death must also see every span that ended before it.
            if self._spool is not None:
                self._spool.copy()
                self._spool.forget(watched.member.journal)
            watched.record_death(self._log.wall_offset if self._log else 0)
        self._control.forget(watched.member)

    def _do_chores(self) -> None:
        now = time.monotonic()
        if now < self._chores_at:
            return
        self._chores_at = now + _CHORES_EVERY
        self.admit()
        for watched in self._watched.values():
            watched.note_oom_kills()
        if self._log is not None:
            self._log.check()
        if self._spool is not None and now > self._copied_at + _COPY_EVERY - 0.5:
            self._copied_at = now
            try:
                self._spool.copy()
            except OSError as error:
                self._control.leave_warning("disk", f"cannot copy the recording to INSTRUMENT_DIR ({error}).")

    def finish(self) -> None:
        if self._exporter is not None:
            self._exporter.stop()
        if self._spool is not None:
            with contextlib.suppress(OSError):
                self._spool.finish()
        self._control.remove()
