"""One Python process, read again and again. tracker.c does the reading, and calls on this for what is new."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from instrument._kernel.files import read
from instrument._kernel.process import turns_on_a_cpu
from instrument._remote import frames, waits
from instrument._remote.ledger import Ledger
from instrument._remote.rows import ENDED, Reading, Row, Stack
from instrument._remote.runtime import Interpreter
from instrument._remote.states import STOPPED, Cause, State

# What a thread waits on is asked again after this long, and then ever less often for as long as it stays blocked.
_ASK_AGAIN_AFTER_NS, _ASK_AGAIN_AT_LEAST_EVERY_NS = 50_000_000, 10_000_000_000
_SLEEP = Cause(State.SLEEP)
_REUSE_FOR_A_LOOP_NS = 100_000_000
_STOPPED = Cause(State.OTHER, STOPPED)


class _Blocked(NamedTuple):
    turns: int
    """While the thread's count stays at this, it has not woken."""
    since: int
    ask_again_at: int


class RemoteProcess(frames.Tracker):
    def __init__(self, interpreter: Interpreter) -> None:
        super().__init__(interpreter, Cause(State.CPU), Cause(State.GC), Cause(State.GIL))
        self.interpreter = interpreter
        self.pid = interpreter.pid
        self.on_block: Callable[[frames.Thread, Stack], object] | None = None
        """Called at the sample, when a thread has run and is blocked again. What it returns is the row's `detail`."""
        self._threads: dict[tuple[int, int], frames.Thread] = {}
        """By the address of its state, and its `ident`."""
        self._waits = waits.Waits(self.pid, interpreter.copy)
        self._to_ask_again: dict[frames.Thread, _Blocked] = {}
        """The threads whose cause can change while they are blocked."""
        self._turns_at_sleep: dict[frames.Thread, int] = {}
        self._causes_of_loops: dict[frames.Thread, tuple[Cause, int]] = {}
        self._poll = Cause(State.SLEEP, waits_for=(self.pid,))
        self._ledger = Ledger(self.pid)

    def take(self, end: int) -> tuple[list[Reading], list[list[Row]]]:
        """The readings since the last call, and their rows as `Ledger.settle` gives them. `end` is monotonic."""
        readings = self.readings.copy()
        self.readings.clear()
        for thread, blocked in list(self._to_ask_again.items()):
            if thread.turns != blocked.turns:
                del self._to_ask_again[thread]
            elif end >= blocked.ask_again_at:
                self.look_again(thread)
        return readings, self._ledger.settle(readings, end)

    def thread_count(self) -> int:
        return len(self._threads)

    # What tracker.c calls

    def list_threads(self, now: int) -> list[frames.Thread]:
        """Follow the new threads, and end the rows of those that have gone."""
        try:
            listed = self.interpreter.threads()
        except OSError:
            self.has_ended = True
            return []
        # Up to Python 3.11 a thread has its creator's id until it first runs, so such a list is soon out of date.
        self.must_list = not listed or len({ident for _, ident in listed}) < len(listed)
        known, self._threads = self._threads, {}
        for key in listed or list(known):
            if key in known and not known[key].is_gone:
                self._threads[key] = known.pop(key)
        followed = {thread.ident for thread in self._threads.values()}
        # The oldest come first, so that an id goes to the thread that really has it.
        for address, ident in reversed(listed or ()):
            if ident not in followed:
                followed.add(ident)
                self._follow(address, ident)
        for thread in known.values():
            thread.is_gone = True
            self._causes_of_loops.pop(thread, None)
            self._to_ask_again.pop(thread, None)
            self._turns_at_sleep.pop(thread, None)
        if known:
            self.readings.append((now, self.other_cpu, None, [(thread, ENDED, 0) for thread in known.values()]))
        return list(self._threads.values())

    def _follow(self, address: int, ident: int) -> None:
        thread = frames.Thread(self.pid, self.interpreter.native_id(ident), address, ident)
        if thread.is_gone:
            # A child between `fork` and its clean-up, or between `vfork` and `exec`, lists its parent's threads.
            self.must_list = True
        else:
            self._threads[address, ident] = thread

    def explain(self, thread: frames.Thread, stack: Stack, now: int) -> tuple[Cause, bool, object]:
        """A blocked thread's cause, whether the same call at this stack will always have it, and the row's `detail`."""
        detail = self.on_block(thread, stack) if self.on_block else None
        cause, is_fresh = (self._cause(thread), True) if detail is None else self._cause_of_a_loop(thread, now)
        if cause == _SLEEP and self._sleeps_again(thread, stack):
            cause = self._poll
        earlier = self._to_ask_again.pop(thread, None)
        if waits.can_change(cause) or not is_fresh:
            since = earlier.since if earlier and earlier.turns == thread.turns else now
            pause = min(max(now - since, _ASK_AGAIN_AFTER_NS), _ASK_AGAIN_AT_LEAST_EVERY_NS)
            self._to_ask_again[thread] = _Blocked(thread.turns, since, now + pause)
        is_lasting = cause in (*waits.LOCKS, self._poll) and detail is None
        return cause, is_lasting, None if cause is _STOPPED else detail

    def _cause(self, thread: frames.Thread) -> Cause:
        if self.is_stopped:
            return _STOPPED
        call = thread.call
        status = b"S" if waits.futex_address(call) else self._status(thread)
        return _STOPPED if status in (b"T", b"t") else self._waits.cause(thread.native, call, status == b"D")

    def _cause_of_a_loop(self, thread: frames.Thread, now: int) -> tuple[Cause, bool]:
        """A busy event loop is back in the same call at every sample. The flag says that the cause is fresh."""
        cause, read_at = self._causes_of_loops.get(thread, (None, 0))
        if cause is not None and now < read_at + _REUSE_FOR_A_LOOP_NS:
            return cause, False
        cause = self._cause(thread)
        self._causes_of_loops[thread] = cause, now
        return cause, True

    def _sleeps_again(self, thread: frames.Thread, stack: Stack) -> bool:
        """Whether it has woken since we last saw it, only to sleep at the same place."""
        was_asleep_here = thread.look is not None and thread.look[0] == stack and thread.look[1] in (_SLEEP, self._poll)
        if was_asleep_here:
            return thread.turns > self._turns_at_sleep.get(thread, 0)
        # `thread.turns` was read before its call, and may lack the turn in which it fell asleep.
        self._turns_at_sleep[thread] = turns_on_a_cpu(f"/proc/{self.pid}/task/{thread.native}")
        return False

    def _status(self, thread: frames.Thread) -> bytes:
        stat = read(f"/proc/{self.pid}/task/{thread.native}/stat") or b""
        return stat.rpartition(b") ")[2][:1]


def open_process(pid: int) -> RemoteProcess:
    """Raises a kind of `runtime.NoInterpreter`, which says why it cannot be read."""
    return RemoteProcess(Interpreter(pid))
