"""Where a host's processes and threads stand in a pause, in the form that docs/format.md describes."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any

from instrument._capture.session import ranks
from instrument._kernel import process, programs
from instrument._remote import waits
from instrument._remote.states import STOPPED, Cause, State
from instrument._sampler.movement.processes import ProcessWatch
from instrument._sampler.movement.threads import ThreadWatch
from instrument._stacks import origin
from instrument._stacks.log import StackLog
from instrument._stacks.origin import Stack

# Past this many different frames in stacks, further stacks keep only their ends.
_MOST_FRAMES, _FRAMES_AT_EACH_END = 200_000, 10


class Snapshots:
    """Of one pause. Make it as the pause begins: CPU is counted from then."""

    def __init__(self, log: StackLog, processes: Collection[ProcessWatch], now: int) -> None:
        self._log, self._began = log, now
        self._of_processes = {each: process.clock(each.target.pid) for each in processes}
        self._of_threads = {watch: watch.remote.cpu_time for each in processes for watch in each.threads.values()}
        self._frames: dict[origin.Frame, int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._frames_in_stacks = 0

    def take(self, processes: Collection[ProcessWatch], now: int) -> dict[str, Any]:
        self._frames, self._stacks, self._frames_in_stacks = {}, {}, 0
        described = [self._process(each, now) for each in processes]
        frames = [(name, self._log.shown(file), line, first) for name, file, line, first in self._frames]
        return {"host": process.host_name(), "frames": frames, "stacks": list(self._stacks), "processes": described}

    def _process(self, watch: ProcessWatch, now: int) -> dict[str, Any]:
        pid, is_stopped = watch.target.pid, watch.is_stopped()
        clock = process.clock(pid) or 0.0
        cpu = clock - (self._of_processes.get(watch) or clock)
        rank = watch.sampled.entry.facts.get("rank") if watch.sampled else ranks.rank(programs.environment(pid))
        described = (self._thread(watch, each, now, is_stopped=is_stopped) for each in watch.threads.values())
        threads = list(filter(None, described))
        # An await does not say what else its loop is listening to.
        has_a_loop = any(each.awaits for each in watch.threads.values())
        return {
            "pid": pid,
            "parent": watch.target.followed.state.parent,
            "rank": rank,
            "program": watch.program().name,
            "python": watch.sampled is not None or watch.program().python,
            "cores": _cores(cpu * 1e9, now - self._began),
            "stopped": is_stopped,
            "cause": _stored(waits.cause_of_program(pid)) if has_a_loop or not threads else None,
            "threads": threads,
        }

    def _thread(self, owner: ProcessWatch, watch: ThreadWatch, now: int, *, is_stopped: bool) -> dict[str, Any] | None:
        """None for a thread that has no frames but ours."""
        remote, awaits = watch.remote, list(watch.awaits)
        _, stack, cause = watch.place
        if cause is None:
            stack = watch.thread.stack  # It was stopped before we met it.
        elif cause == Cause(State.SLEEP) and watch.has_come_back and not watch.thread.is_main:
            # A timer that was seen at its chore, such as running a program, is not in one long sleep either.
            cause = Cause(State.SLEEP, waits_for=(owner.target.pid,))
        # A loop's samples show the tasks that are at work. If those only sleep, what the rest wait for matters more.
        if owner.sampled is not None and awaits and all(each.waits_on is None for _, each in awaits):
            awaits = list(dict.fromkeys([*owner.sampled.awaits_on_other_tasks(remote), *awaits]))
            stack, cause = awaits[0]
        if not origin.without_ours(stack):
            return None
        return {
            "ident": remote.ident,
            "native": remote.native,
            "main": watch.thread.is_main,
            "since": watch.place.time + time.time_ns() - time.monotonic_ns(),
            "cores": _cores(remote.cpu_time - self._of_threads.get(watch, 0), now - self._began),
            "cores_in_life": _cores(remote.cpu_time, now - watch.met_at),
            "woke": watch.ran_at > self._began,
            "place": self._place(stack, Cause(State.OTHER, STOPPED) if is_stopped else cause),
            "awaits": [self._place(*each) for each in awaits],
        }

    def _place(self, stack: Stack, cause: Cause | None) -> tuple[int, object]:
        frames = origin.without_ours(stack)
        if self._frames_in_stacks > _MOST_FRAMES and len(frames) > 2 * _FRAMES_AT_EACH_END:
            frames = frames[:_FRAMES_AT_EACH_END] + frames[-_FRAMES_AT_EACH_END:]
        numbers = tuple(self._frames.setdefault(frame, len(self._frames)) for frame in reversed(frames))
        if numbers not in self._stacks:
            self._stacks[numbers] = len(self._stacks)
            self._frames_in_stacks += len(numbers)
        return self._stacks[numbers], _stored(cause)


def _stored(cause: Cause | None) -> object:
    return None if cause is None else cause.stored


def _cores(cpu: float, length: int) -> float:
    return round(max(0.0, cpu) / max(1, length), 3)
