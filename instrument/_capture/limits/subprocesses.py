"""Tells which of the process's children a task started.

The kernel lists the children of each thread, which settles it for a task that has its thread to itself. Coroutines and
generators share theirs. For them an audit hook notes who is about to start a process, and the next child is theirs.
"""

from __future__ import annotations

import contextvars
import functools
import sys

from instrument import _real
from instrument._capture.limits import frames
from instrument._guard import guarded
from instrument._kernel import runaway
from instrument._real import os

_STARTS = frozenset(("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"))

# A thread that a task hands work to, through `asyncio.to_thread` for one, has the task's context.
_in_context: contextvars.ContextVar[tuple[Subprocesses, ...]] = contextvars.ContextVar("limited", default=())
_sharing: set[Subprocesses] = set()


class Subprocesses:
    def __init__(self, anchor: object | None) -> None:
        """`anchor` is the frame of a task that shares its thread."""
        self._anchor = anchor
        self._thread = _real.thread.get_native_id()
        self._before = set(_children(self._thread)) if anchor is None else set()
        self._claimed: set[int] = set()
        self._starting: dict[int, set[int]] = {}
        """For each thread that is starting a process for this task, the children that it had before."""
        if anchor is not None:
            _listen()
            _sharing.add(self)
            _in_context.set((*(each for each in _in_context.get() if each in _sharing), self))

    def note_start(self, thread: int, children: list[int], callers: list[object]) -> None:
        self._settle(thread, children)
        # A generator shares its context with its consumer, so on its own thread only the stack can tell.
        by_context = self in _in_context.get() and (thread != self._thread or frames.may_await(self._anchor))  # type: ignore[arg-type]
        if by_context or self._anchor in callers:
            self._starting[thread] = set(children)

    def _settle(self, thread: int, children: list[int]) -> None:
        if (before := self._starting.pop(thread, None)) is not None:
            self._claimed.update([child for child in children if child not in before][:1])

    def kill(self) -> None:
        for thread in list(self._starting):
            self._settle(thread, _children(thread))
        if self._anchor is None:
            started = set(_children(self._thread)) - self._before
        else:
            threads = map(int, os.listdir("/proc/self/task"))
            started = self._claimed.intersection(child for thread in threads for child in _children(thread))
        runaway.kill_trees(started)

    def close(self) -> None:
        _sharing.discard(self)
        self._anchor = None


def _children(thread: int) -> list[int]:
    return runaway.children_of_thread(os.getpid(), thread)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)
    os.register_at_fork(after_in_child=_sharing.clear)


def _audit(event: str, arguments: object) -> None:
    if event in _STARTS and _sharing:
        with guarded("noting who starts a subprocess"):
            thread = _real.thread.get_native_id()
            children, callers = _children(thread), list[object](frames.stack(sys._getframe()))
            for each in list(_sharing):
                each.note_start(thread, children, callers)
