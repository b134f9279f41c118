"""`INSTRUMENT_STACKS=thread`: a thread that samples its own process, for where it cannot be read from outside.

It needs the GIL, so it is blind while native code holds that. Nor can it tell a wait for the GIL or for a CPU, or a
collection of garbage, from work: all count as `cpu`.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

from instrument._guard import guarded
from instrument._kernel.files import HAS_PROC, read
from instrument._kernel.refusals import tolerated
from instrument._real import open_file, os, thread, time
from instrument._remote.descriptors import Descriptors
from instrument._remote.resident import AnonymousMemory
from instrument._remote.states import Cause, State
from instrument._remote.waits import Waits, futex_address
from instrument._stacks.growth import Growth
from instrument._stacks.log import Process, StackLog, Thread
from instrument._stacks.origin import Frame, Stack
from instrument._stacks.pace import Pace

_SHARE = 0.015
_FLUSH_EVERY_NS = 100_000_000
_MOST_FRAMES = 2048
_WORKING = Cause(State.CPU)


class SamplingThread:
    def __init__(self, log: StackLog, facts: dict[str, Any], interval: float) -> None:
        self._log = log
        self._facts = facts
        self._entry = Process(log, facts | {"inside": True})
        self._pace = Pace(interval)
        self._growth = Growth(self._entry)
        self._memory = AnonymousMemory(os.getpid()) if HAS_PROC else None
        # A search makes thousands of calls, and after each this thread may have to wait for the GIL.
        self._waits = Waits(os.getpid(), _own_memory, descriptors=Descriptors(finds_other_ends=False))
        self._threads: dict[int, Thread] = {}
        self._cpu: dict[int, float] = {}
        self._sampled_at = time.monotonic_ns()
        self._main = sys.modules["threading"].main_thread().ident if "threading" in sys.modules else thread.get_ident()
        # Held for as long as sampling is to go on, and for as long as it does.
        self._wanted, self._running = thread.allocate_lock(), thread.allocate_lock()
        self._wanted.acquire()
        self._running.acquire()
        thread.start_new_thread(self._run, ())

    def relearn(self, facts: dict[str, Any]) -> None:
        """From another thread."""
        self._facts = facts

    def stop(self) -> None:
        self._wanted.release()
        self._running.acquire(timeout=1)

    def _run(self) -> None:
        with guarded("sampling stacks"):
            flushed_at = 0
            while not self._wanted.acquire(timeout=self._pace.step()):
                self._sample(now := time.monotonic_ns())
                if now > flushed_at + _FLUSH_EVERY_NS:
                    flushed_at = now
                    self._pace.settle(_SHARE)
                    self._entry.learn(**self._facts)
                    # Nobody will record that this process has ended. So even the latest sample is given some time.
                    self._log.flush(time.monotonic_ns(), anyway=True)
            now = time.monotonic_ns()
            for each in self._threads.values():
                each.lose(now)
            self._log.flush(now)
        self._running.release()

    def _sample(self, now: int) -> None:
        frames, known, earlier = sys._current_frames(), self._threads, self._cpu
        del frames[thread.get_ident()]
        # Reading a thread's cause releases the GIL, and the threads move on.
        stacks = {ident: _stack(frame) for ident, frame in frames.items()}
        del frames
        self._threads, self._cpu = {}, {}
        for ident, stack in stacks.items():
            self._threads[ident] = each = known.pop(ident, None) or self._meet(ident)
            self._cpu[ident] = cpu = _cpu_time(each.ids[1])
            # No other thread is running Python just now, so only its clock can tell whether it is at work.
            each.effort = max(0.0, cpu - earlier.get(ident, cpu)) * 1e9
            share = min(100, 10 * round(10 * each.effort / max(1, now - self._sampled_at)))
            cause = self._cause(each, share)
            each.see(now, stack, 100 if cause == _WORKING else 0, cause, cpu=share)
        for each in known.values():
            each.see(now, (), 0)
        self._growth.note(now, self._memory.read() if self._memory else None, list(self._threads.values()))
        self._sampled_at = now
        self._log.rounds.append(now)
        self._pace.samples += 1

    def _cause(self, sampled: Thread, share: int) -> Cause:
        native = sampled.ids[1]
        if not (HAS_PROC and native):
            return _WORKING if share >= 50 else Cause(State.OTHER)
        if not sampled.effort and sampled.cause is not None and sampled.cause != _WORKING:
            return sampled.cause
        if share == 100:
            return _WORKING
        call = read(f"/proc/self/task/{native}/syscall")
        if call is None:
            return _WORKING if share >= 50 else self._waits.cause(native, b"")
        # A thread that runs Python code is waiting for us to give the GIL back, which is a futex as a lock is.
        if call.startswith(b"running") or (share and futex_address(call) is not None):
            return _WORKING
        return self._waits.cause(native, call)

    def _meet(self, ident: int) -> Thread:
        known = getattr(sys.modules.get("threading"), "_active", {}).get(ident)
        native = os.getpid() if ident == self._main and HAS_PROC else getattr(known, "native_id", None) or 0
        return Thread(self._entry, ident, native, main=ident == self._main)


def _cpu_time(native: int) -> float:
    """Where a thread has no clock that another can read, the whole process's stands in."""
    if sys.platform == "linux" and native:
        with tolerated():
            return time.clock_gettime(~native << 3 | 6)
    return time.process_time() - time.thread_time()


def _own_memory(address: int, size: int) -> bytes:
    """Through the kernel, so that an address that is no longer mapped gives an error and not a crash."""
    with open_file("/proc/self/mem", "rb") as memory:
        return os.pread(memory.fileno(), size, address)


def _name(code: CodeType) -> str:
    """With its classes but not the functions around those, as the compiled reader gives it."""
    qualified: str = getattr(code, "co_qualname", "").rpartition(">.")[2]
    is_method = qualified.endswith(f".{code.co_name}") and code.co_name.isidentifier()
    return qualified if is_method else code.co_name


def _stack(frame: FrameType | None) -> Stack:
    found: list[Frame] = []
    while frame is not None and len(found) < _MOST_FRAMES:
        code = frame.f_code
        found.append((_name(code), code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_firstlineno))
        frame = frame.f_back
    return tuple(reversed(found))
