"""Tells which of the process's children a task started, and ends them.

The kernel lists the children of each thread, which settles it for a task that has its thread to itself. Coroutines and
generators share theirs. For them an audit hook notes who is about to start a process, and the next child is theirs.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from types import FrameType
from typing import Any, NamedTuple

from instrument import _real
from instrument._capture.limits import frames, pools
from instrument._guard import guarded
from instrument._kernel import runaway
from instrument._real import os

_STARTS = frozenset(("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"))
# Seconds for a pool to end its workers, before we kill them.
_POOL_PATIENCE = 3.0

# A thread that a task hands work to, through `asyncio.to_thread` for one, has the task's context.
_in_context: contextvars.ContextVar[tuple[Subprocesses, ...]] = contextvars.ContextVar("limited", default=())
_sharing: set[Subprocesses] = set()


class _Left(NamedTuple):
    """The processes that were not killed, for the reasons that `pools` gives."""

    in_pools: set[int]
    in_executors: set[int]


class Subprocesses:
    def __init__(self, anchor: FrameType | None) -> None:
        """`anchor` is the frame of a task that shares its thread."""
        self._anchor = anchor
        self._has_thread_to_itself = anchor is None
        self._is_closed = False
        self._ending = _real.thread.RLock()
        self._terminations: list[Any] = []
        self._thread, self._ident = _real.thread.get_native_id(), _real.thread.get_ident()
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
        has_own_context = thread != self._thread or (self._anchor is not None and frames.may_await(self._anchor))
        if (has_own_context and self in _in_context.get()) or self._anchor in callers:
            self._starting[thread] = set(children)

    def _settle(self, thread: int, children: list[int]) -> None:
        """Claim the first child that the thread has started since it was about to start one for this task."""
        before = self._starting.pop(thread, None)
        if before is not None:
            new_children = [child for child in children if child not in before]
            self._claimed.update(new_children[:1])

    def _started(self) -> set[int]:
        for thread in list(self._starting):
            self._settle(thread, _children(thread))
        if self._has_thread_to_itself:
            return set(_children(self._thread)) - self._before
        if not self._claimed:
            return set()
        threads = map(int, os.listdir("/proc/self/task"))
        return self._claimed.intersection(child for thread in threads for child in _children(thread))

    def interrupt(self, *, frees_memory: bool) -> bool:
        """End them while the task is still running, since it or its clean-up may be waiting for them.

        False if some serve an executor that is still open, and which the task's clean-up may yet shut down.
        """
        with self._ending:
            if self._is_closed:
                return True
            started = self._started()
            if started and not frees_memory and self._is_submitting():
                return False
            return not self._end(started, frees_memory).in_executors

    def _is_submitting(self) -> bool:
        return any(map(pools.may_start_workers, frames.stacks_of([self._ident])[self._ident]))

    def end_all(self, *, frees_memory: bool) -> None:
        """End them as the task ends."""
        with self._ending:
            left = self._end(self._started(), frees_memory)
            for finished in self._terminations:
                finished.acquire(timeout=_POOL_PATIENCE)
            if left.in_pools:
                runaway.kill_trees(left.in_pools & self._started())

    def _end(self, started: set[int], frees_memory: bool) -> _Left:
        left = _Left(set(), set())
        if not started:
            return left
        pool_workers = pools.pool_workers()
        executor_workers = set() if frees_memory else pools.workers_of_open_executors()
        for child in started:
            # Under a fork server, the workers are that child's children.
            family = {child, *runaway.children_of(child)}
            if family & pool_workers:
                left.in_pools.update(family & pool_workers, [child])
            elif family & executor_workers:
                left.in_executors.add(child)
            else:
                runaway.kill_trees([child])
        for worker in left.in_pools & pool_workers:
            runaway.kill_trees(runaway.children_of(worker))
        self._terminations += map(pools.terminate_in_background, pools.open_pools_with(left.in_pools))
        return left

    def close(self) -> None:
        """What starts from now on is not the task's."""
        _sharing.discard(self)
        self._is_closed = True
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
