"""The thread that waits for a task to pass its limit. It runs only while some task has one."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
from types import FrameType
from typing import TYPE_CHECKING

from instrument import _real
from instrument._capture.session.state import session
from instrument._control import board, launch, limits
from instrument._control.limits import Entry, Table
from instrument._control.rendezvous import Control
from instrument._guard import guarded, warn_once
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

if TYPE_CHECKING:
    from instrument._capture.limits.enforcement import Enforcement
    from instrument._capture.session.recorder import Recorder

_LOOK_EVERY = 1.0
_BOOT_WAIT = 120.0
_waited_in_vain: set[str] = set()
_watchers: dict[Recorder, Watcher] = {}
_signal = _main_thread = 0
lock = _real.thread.RLock()
"""Held to open or close a limit, and to send its exception. So none is sent to a task that has closed."""


def of(recorder: Recorder, control: Control) -> Watcher:
    """Hold the lock."""
    if recorder not in _watchers:
        for left in [each for each in _watchers if each not in session.recorders]:
            del _watchers[left]
        _watchers[recorder] = Watcher(recorder, control)
    return _watchers[recorder]


def sampler_listens(recorder: Recorder, control: Control) -> bool:
    """A leak does not wait for a sampler to start, so the task must."""
    with recorder.edges.aside():
        if control.wake():
            return True
    if control.path not in _waited_in_vain and (launch.sampler_pid(control) or recorder.want_sampler()):
        # On a slow machine, looking often or starting a second one would only hold up the first.
        began = time.monotonic()
        while (waited := time.monotonic() - began) < _BOOT_WAIT and not control.wake():
            if not (launch.is_booting(control) or launch.sampler_pid(control)):
                break
            time.sleep(0.005 + waited / 20)
    if not (listens := control.wake()):
        _waited_in_vain.add(control.path)
    return listens


class Watcher:
    def __init__(self, recorder: Recorder, control: Control) -> None:
        self.table = Table(limits.table_path(control, recorder.sampler_link.member_name), create=True)
        self.open: dict[Enforcement, Entry] = {}
        self._recorder, self._control = recorder, control
        self._alarm = limits.alarm_path(self.table.path)
        self._pipe: int | None = None
        self._wakes_at = self._used_at = 0.0
        assert sys.platform != "win32" and recorder.board is not None
        os.mkfifo(self._alarm, 0o600)
        recorder.board.set_flag(board.LIMITS)

    def add(self, enforcement: Enforcement, thread: int) -> Entry:
        """Hold the lock."""
        self._used_at = now = time.monotonic()
        if self._pipe is None:
            self._start()
        self.open[enforcement] = entry = self.table.post(enforcement.limits, now, thread)
        if now + entry.limits.max_time < self._wakes_at and self._pipe is not None:
            self._wakes_at = now + entry.limits.max_time
            with self._recorder.edges.aside(), tolerated():
                os.write(self._pipe, b"!")
        return entry

    def remove(self, enforcement: Enforcement) -> None:
        """Hold the lock."""
        if (entry := self.open.pop(enforcement, None)) is not None:
            self.table.withdraw(entry)

    def _start(self) -> None:
        assert sys.platform != "win32"
        pipe = os.open(self._alarm, os.O_RDWR | os.O_NONBLOCK)
        # The thread inherits this mask, so the program's signals still interrupt the program's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _real.thread.start_new_thread(self._run, (pipe,))
            self._pipe, self._wakes_at = pipe, 0.0
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self, pipe: int) -> None:
        select = _real.module("select")
        poll, sampler_due = select.poll(), time.monotonic() + _LOOK_EVERY
        poll.register(pipe, select.POLLIN)
        with guarded("enforcing a limit"):
            try:
                while self._look():
                    # Before the wait, since each call that gives up the GIL would delay the look after it.
                    with tolerated():
                        os.read(pipe, 1 << 12)
                    if any(each.is_within and self.table.answered(entry) for each, entry in self.open.copy().items()):
                        continue
                    if (now := time.monotonic()) > sampler_due:
                        sampler_due = now + _LOOK_EVERY
                        self._keep_sampler_running()
                    poll.poll(max(0, math.ceil((self._wakes_at - now) * 1000)))
            finally:
                with lock:
                    self._pipe = None if self._pipe == pipe else self._pipe
                os.close(pipe)

    def _look(self) -> bool:
        """False once the thread is no longer needed."""
        with lock:
            now = time.monotonic()
            if not self.open and now > self._used_at + _LOOK_EVERY:
                self._pipe = None
                return False
            self._wakes_at = min([now + _LOOK_EVERY, *(each.look(now) for each in list(self.open))])
            return True

    def _keep_sampler_running(self) -> None:
        if self.open and not (self._control.wake() or self._recorder.want_sampler()):
            warn_once("limits lost", "there is no sampler, so max_memory is not enforced and no task is killed.")


def claim_signal() -> None:
    """Only a signal ends the main thread's sleep or blocking read, so take one that the program does not use."""
    global _signal, _main_thread
    assert sys.platform == "linux"
    if _real.thread.get_native_id() != os.getpid():
        return
    _main_thread = _real.thread.get_ident()
    if not signal_for(_main_thread):
        numbers = range(signal.SIGRTMAX - 4, signal.SIGRTMIN, -1)  # Valgrind, QEMU and Java keep the last few.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        _signal = next((n for n in numbers if signal.getsignal(n) == signal.SIG_DFL and n not in blocked), 0)
        with contextlib.suppress(ValueError):  # None is free, or Python is embedded and has another main thread.
            signal.signal(_signal, _on_signal)


def signal_for(thread: int) -> int:
    """0 for any but the main thread, or if the program has taken our signal over."""
    return _signal if _signal and thread == _main_thread and signal.getsignal(_signal) is _on_signal else 0


def open_on(thread: int) -> list[Enforcement]:
    """The outermost first."""
    return [each for watcher in list(_watchers.values()) for each in list(watcher.open) if each.thread == thread]


def _on_signal(number: int, frame: FrameType | None) -> None:
    for each in open_on(_real.thread.get_ident()):
        if frame is not None and each.may_interrupt(frame):
            raise each.exception(frame)


def _after_fork() -> None:
    """The tasks that a child inherits are its parent's to stop."""
    global lock
    lock = _real.thread.RLock()
    _watchers.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
