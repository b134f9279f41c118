"""The usual source of stacks: a process that is read from outside."""

from __future__ import annotations

from typing import TYPE_CHECKING

from instrument._remote.process import RemoteProcess
from instrument._remote.rows import READY, Memory, Row, Seen
from instrument._remote.states import Cause, Gil, State
from instrument._stacks.awaits import SHARE_FOR_TASKS, Awaits, Idle, Turns
from instrument._stacks.footprint import Footprint
from instrument._stacks.growth import Growth
from instrument._stacks.log import Process, Thread
from instrument._stacks.origin import Stack
from instrument._stacks.pace import Pace

if TYPE_CHECKING:
    from instrument._remote import frames


class SampledProcess:
    def __init__(self, remote: RemoteProcess, entry: Process, pace: Pace) -> None:
        self.entry = entry
        self.remote = remote
        self._growth = Growth(entry)
        self._footprint = Footprint(remote.pid)
        remote.counts_faults = self._footprint.copies is not None
        self._awaits = Awaits(remote.interpreter, pace.excuse)
        remote.on_block = self._awaits.on_block
        self._loops: dict[frames.Thread, Turns] = {}
        """For the threads that have been seen in an idle event loop."""
        self.threads: dict[frames.Thread, Thread] = {}
        self._waiting_for_natives: set[Thread] = set()
        """The threads in the state `native`."""
        self._recorded_until = self._dropped = self._other_cpu = 0

    @property
    def share_for_tasks(self) -> float:
        """Of a core, what reading asyncio's tasks may take beside sampling. All processes share it."""
        return SHARE_FOR_TASKS if self._loops else 0.0

    def awaits_of(self, remote: frames.Thread) -> list[tuple[Stack, Cause]]:
        """All that a thread's event loop is waiting for, the largest share first. Nothing unless it is idle."""
        if remote not in self._loops:
            return []
        return [(self.threads[remote].named(stack), cause) for stack, cause in self._loops[remote].awaits()]

    def only_waits_for_a_hand_over(self, remote: frames.Thread) -> bool:
        """See `Turns`."""
        return remote in self._loops and self._loops[remote].only_waits_for_a_hand_over

    def awaits_on_other_tasks(self, remote: frames.Thread) -> list[tuple[Stack, Cause]]:
        """Those of an idle loop that wait at a queue, a lock or the like, whether or not its samples show them."""
        return [(self.threads[remote].named(stack), cause) for stack, cause in self._awaits.handed_over(remote)]

    def record(self, until: int) -> None:
        """Hand the log what was seen since the last call, in order of time."""
        self._recorded_until = until
        self._awaits.catch_up()
        readings, (continuing, *beginning) = self.remote.take(until)
        for row in continuing:
            self._see(row)
        for (time, other_cpu, memory, seen), rows in zip(readings, beginning, strict=True):
            self._advance_loops(time)
            for row in rows:
                self._see(row)
            ran = self._who_ran(seen, other_cpu)
            if ran or memory:
                self._growth.note(time, self._level(memory, ran) if memory else None, ran)
        self._advance_loops(until)
        # Each telling restates all of the process's facts, so the count is told only as it doubles or gains 100.
        if self.remote.dropped > min(2 * self._dropped, self._dropped + 100):
            self._tell_dropped()

    def _who_ran(self, seen: list[Seen], other_cpu: int) -> list[Thread]:
        """Since the round before, each with its effort. Native threads' work counts for those that wait for them."""
        efforts = {self.threads[remote]: effort for remote, _, effort in seen if remote in self.threads}
        native_effort, self._other_cpu = max(0, other_cpu - self._other_cpu), other_cpu
        for thread in self._waiting_for_natives:
            efforts[thread] = efforts.get(thread, 0) + native_effort
        for thread, effort in efforts.items():
            thread.effort = effort
        return list(efforts)

    def _advance_loops(self, until: int) -> None:
        for turns in self._loops.values():
            turns.advance(until)

    def _level(self, memory: Memory, ran: list[Thread]) -> int:
        level = self._footprint.level(*memory)
        if copies := self._footprint.copies:
            self._growth.note_copies(copies.copied, copies.inherited, ran)
        return level

    def _see(self, row: Row) -> None:
        remote = row.thread
        if remote in self._loops:
            self._loops[remote].end(row.start)
        if remote in self.threads:
            self._waiting_for_natives.discard(self.threads[remote])
        if row.cause is None:
            self._loops.pop(remote, None)
            if remote in self.threads:
                self.threads.pop(remote).see(row.start, (), 0)
            return
        thread = self.threads.get(remote)
        if thread is None:
            is_main = remote.native == self.remote.pid
            thread = self.threads[remote] = Thread(self.entry, remote.ident, remote.native, main=is_main)
        if row.cause.state is State.NATIVE:
            self._waiting_for_natives.add(thread)
        if isinstance(row.detail, Idle):
            if remote not in self._loops:
                self._loops[remote] = Turns(thread)
            self._loops[remote].begin(row.start, row.detail, row.cause)
            return
        gil = self._use_of_the_gil(row, row.cause.state)
        thread.see(row.start, row.stack, row.share, row.cause, cpu=row.cpu, native_wait=row.native_wait, gil=gil)

    def _use_of_the_gil(self, row: Row, state: State) -> Gil:
        if row.holds_gil:
            return Gil.CONTENDED
        if state is State.NATIVE:
            return Gil.RELEASED
        if state not in READY or self.remote.interpreter.layout["free_threaded"]:
            return Gil.NOT_KNOWN
        return Gil.RELEASED if row.in_native_code else Gil.HELD

    def _tell_dropped(self) -> None:
        self._dropped = self.remote.dropped
        self.entry.learn(dropped=self._dropped)

    def end(self) -> None:
        last_seen = max(self.remote.seen_at, self._recorded_until)
        self.record(last_seen)
        for thread in self.threads.values():
            thread.lose(last_seen)
        self._tell_dropped()
        self.entry.end()
