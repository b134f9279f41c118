"""Holds tasks to their limits: tells a process when one has passed its own, and kills it if the task does not stop."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable

from instrument._control import board, limits
from instrument._control.limits import GRACE, Breach, Entry, Table
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded
from instrument._journal import layout
from instrument._kernel import process, runaway
from instrument._sampler.watched import Watched, state_of

# The kernel rounds a process's start down to its clock tick.
_TICK = 0.01


class _Limited:
    """A process that has had a task with a limit."""

    def __init__(self, member: Member, table: Table) -> None:
        self.table = table
        self.killed_for: str | None = None
        self._member = member
        state = state_of(member)
        self._gauge = runaway.Gauge(process.created(state) if state else time.time(), member.facts.get("memory_cgroup"))
        self._lowest = math.inf

    def check(self) -> float:
        """Returns when to check again."""
        now, within, due = time.monotonic(), [], math.inf
        for entry in self.table.entries():
            if (answer := self.table.answered(entry)) is None:
                within.append(entry)
            elif now >= max(answer[1], entry.running_since) + GRACE:
                self._kill(entry, answer[0])
        # Read after the entries, so that no task is judged by what came before it.
        lowest = min((entry.limits.max_memory for entry in within), default=math.inf)
        memory = self._read_memory(lowest, now) if lowest < math.inf else 0
        for entry in within:
            if breach := entry.limits.breach(memory, now - entry.began):
                self.table.answer(entry, breach, now)
                self._sound_alarm()
            else:
                due = min(due, entry.began + entry.limits.max_time)
        return min(due, self._gauge.due) if lowest < math.inf else due

    def _read_memory(self, lowest: float, now: float) -> int:
        """0 if no reading is due."""
        if (now < self._gauge.due and lowest >= self._lowest) or (root := state_of(self._member)) is None:
            return 0
        self._lowest = lowest
        return self._gauge.read(root, lowest)

    def _sound_alarm(self) -> None:
        with contextlib.suppress(OSError), open(limits.alarm_path(self.table.path), "wb", 0, opener=_at_once) as pipe:
            pipe.write(b"!")

    def _kill(self, entry: Entry, breach: Breach) -> None:
        if self.killed_for or (root := state_of(self._member)) is None:
            return
        began = time.time() - (time.monotonic() - entry.began) - _TICK
        children = map(process.stat, runaway.children_of_thread(root.pid, entry.thread))
        started = [child.pid for child in children if child and process.created_exactly(child) > began]
        if self.table.is_open(entry):
            self.killed_for = f"{breach}, and the task had not stopped {GRACE:.0f} s later"
            runaway.send([root], signal.SIGKILL)
            runaway.kill_trees(started)


def _at_once(path: str, flags: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_NONBLOCK)


class Enforcer:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._limited: dict[str, _Limited] = {}

    def check(self, everyone: Iterable[Watched]) -> float:
        """Returns when to check again, on the monotonic clock."""
        due = math.inf
        for watched in everyone:
            if watched.board.flag(board.LIMITS):
                with guarded("enforcing a limit"):
                    due = min(due, self._limited_of(watched.member).check())
        return due

    def _limited_of(self, member: Member) -> _Limited:
        if member.name not in self._limited:
            table = Table(limits.table_path(self._control, member.name), create=False)
            self._limited[member.name] = _Limited(member, table)
        return self._limited[member.name]

    def forget(self, member: Member) -> dict[str, object]:
        """What to add to the record of the process's death."""
        path, limited = limits.table_path(self._control, member.name), self._limited.pop(member.name, None)
        if limited is None:
            return {}
        layout.remove(path)
        layout.remove(limits.alarm_path(path))
        return {"cause": "limit_exceeded", "reason": limited.killed_for} if limited.killed_for else {}
