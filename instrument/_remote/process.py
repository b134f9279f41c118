"""One Python process, read again and again. Only the threads that have run since the last reading are walked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from instrument._kernel import process
from instrument._remote.activity import AnonymousMemory, ThreadActivity
from instrument._remote.runtime import Interpreter

# A process's CPU clock lags by a scheduler tick, which would hide short bursts. So it is trusted only after a rest.
_RESTED_NS = 1_000_000_000
_LIST_THREADS_EVERY_NS = 250_000_000


@dataclass(eq=False)
class RemoteThread:
    ident: int
    """What `threading.get_ident()` gives in it."""
    native: int
    activity: ThreadActivity
    stack: tuple[tuple[str, str, int, int], ...] = ()
    """Outermost first, each frame's name, file, line and first line."""


class Changes(NamedTuple):
    """Since the reading before. A thread that is in neither list is where it was."""

    ran: list[RemoteThread]
    ended: list[RemoteThread]
    memory: int | None = None
    """The process's anonymous memory, if that may have changed."""


class RemoteProcess:
    def __init__(self, interpreter: Interpreter) -> None:
        self.pid = interpreter.pid
        self.interpreter = interpreter
        self.dropped = 0
        """How many stacks changed under us, however often they were read."""
        self._memory = AnonymousMemory(self.pid)
        self._resident = b""
        self._threads: dict[tuple[int, int], RemoteThread] = {}
        """By the address of its state, and its `ident`."""
        self._clock: float | None = None
        self._list_threads_at = self._ran_at = 0

    def read(self, now: int) -> Changes | None:
        """None once the process has ended, or has called `exec`. `now` is monotonic, in nanoseconds."""
        if self._is_at_rest(now):
            return Changes([], [])
        try:
            ended = self._list_threads(now)
        except OSError:
            return None
        ran = [thread for (address, _), thread in self._threads.items() if self._read_thread(address, thread)]
        if not ran:
            return Changes(ran, ended)
        self._ran_at = now
        if ran[-1].activity.resident == self._resident:
            return Changes(ran, ended)
        self._resident = ran[-1].activity.resident
        return Changes(ran, ended, self._memory.read())

    def _is_at_rest(self, now: int) -> bool:
        if now - self._ran_at <= _RESTED_NS:
            return False
        before, self._clock = self._clock, process.clock(self.pid)
        return before is not None and before == self._clock

    def _list_threads(self, now: int) -> list[RemoteThread]:
        """Follow new threads, if there may be any, and return those that have ended."""
        if now <= self._list_threads_at and not self.interpreter.has_new_threads():
            return []
        listed = self.interpreter.threads()
        # Up to Python 3.11 a thread has its creator's id until it first runs, so such a list is soon out of date.
        is_settled = listed and len({ident for _, ident in listed}) == len(listed)
        self._list_threads_at = now + _LIST_THREADS_EVERY_NS if is_settled else 0
        known, self._threads = self._threads, {}
        for key in listed or list(known):
            if key in known and not known[key].activity.gone:
                self._threads[key] = known.pop(key)
            else:
                self._follow(key)
        return list(known.values())

    def _follow(self, key: tuple[int, int]) -> None:
        _, ident = key
        native = self.interpreter.native_id(ident)
        activity = ThreadActivity(self.pid, native)
        if activity.gone:
            # A child between `fork` and its clean-up, or between `vfork` and `exec`, lists its parent's threads.
            self._list_threads_at = 0
        else:
            self._threads[key] = RemoteThread(ident, native, activity)

    def _read_thread(self, address: int, thread: RemoteThread) -> bool:
        """True if it has run, and its stack is up to date."""
        activity = thread.activity
        if not activity.has_run():
            if activity.gone:
                self._list_threads_at = 0
            return False
        stack = self.interpreter.stack(address, activity.share > 0)
        if stack is None:
            activity.forget()
            self._list_threads_at = 0
            self.dropped += 1
            return False
        thread.stack = stack
        return True


def open_process(pid: int) -> RemoteProcess:
    """Raises a kind of `runtime.NoInterpreter`, which says why it cannot be read."""
    return RemoteProcess(Interpreter(pid))
