"""The task of `instrument attach`: what a process and its descendants used while we looked on."""

from __future__ import annotations

import os
import time
from typing import Any

from instrument._capture.session.recorder import Recorder
from instrument._capture.usage.totals import Edge, TaskTotals, amend
from instrument._cli.run.task import Exit, Job
from instrument._control import board, ptrace
from instrument._control.board import Seen
from instrument._guard import guarded
from instrument._journal import model, usage
from instrument._kernel import process
from instrument._kernel.attached import AttachedTree
from instrument._kernel.exit_status import ExitWatch
from instrument._kernel.process import Stat
from instrument._kernel.tree import Descendants, Tree

_PATIENCE = 10.0
_IO_FIELDS = ("read_bytes", "write_bytes", "disk_read_bytes", "disk_write_bytes")


class AttachedJob(Job):
    def __init__(self, name: str, target: Stat) -> None:
        super().__init__(name)
        self._target = target
        self._watch = ExitWatch(target.pid, target.start)
        self._tree = AttachedTree(target.pid, target.start, without=os.getpid())
        self._first = self._latest = Descendants()
        self._first_memory = 0
        self._target_has_ended = False
        self._status: int | None = None

    @property
    def descriptors(self) -> list[int]:
        """Readable once the target has ended. Then call `look`."""
        return [] if self._watch.descriptor is None else [self._watch.descriptor]

    def look(self) -> bool:
        """Read the tree. False once all of it has ended."""
        if self._status is None:
            self._status = self._watch.status()
        self._latest = self._tree.read()
        if not self._target_has_ended and not self._is_there():
            self._target_has_ended = True
            if self._status is None:
                self._status = self._watch.status()
            self._watch.close()
        return bool(self._latest.alive)

    def conclude(self) -> None:
        """Call it last in the task."""
        self.look()
        self._command = {"pid": self._target.pid, "start": self._target.start, "ended": self._target_has_ended}
        if self._status is not None:
            self.ended(Exit(self._status))
        self._stacks.stop()
        if self._span is not None:
            with guarded("leaving the job"):
                recorder = self._span.recorder
                recorder.sampler_link.renew(recorder.settings, leaving=True)  # No more stacks are read.
                if self._status is None:
                    recorder.learn(command=self._command)

    def _wait_for_sampler(self, recorder: Recorder) -> None:
        """The job does not wait for us, so the task begins only once all that looks at it is ready."""
        deadline, control, shared = time.monotonic() + _PATIENCE, recorder.control, recorder.board
        recorder.wait_for_sampler(_PATIENCE)
        if control is None or shared is None:
            return
        sampler_reads_stacks = recorder.settings.stacks == "on" and not ptrace.is_restricted()
        while time.monotonic() < deadline and self._is_there():
            if os.path.exists(control.found_path) if sampler_reads_stacks else shared.flag(board.SERVED):
                return
            time.sleep(0.005)

    def _is_there(self) -> bool:
        return process.is_alive(self._target.pid, self._target.start)

    def _first_record(self, record: bytes) -> bytes:
        self._tree.count_from_now()
        self._first = self._latest = self._tree.read()
        self._first_memory = Tree().memory(self._first.alive)
        self._span.recorder.learn(start_time=time.time_ns())  # The run is as long as this task.
        self._span.recorder.want_sampler()  # Its samples count from the moment that it sees this task.
        figures = {"cpu_user": 0.0, "cpu_system": 0.0, "memory": self._first_memory, **self._io()}
        return amend(super()._first_record(record), model.SAMPLE_NUMBERS, **figures)

    def _io(self) -> dict[str, int | None]:
        return dict(zip(_IO_FIELDS, self._latest.io, strict=True)) if self._tree.has_io else dict.fromkeys(_IO_FIELDS)

    def _usage_record(self, record: bytes, totals: TaskTotals, last: Edge) -> bytes:
        """The kernel's peak marks may be from before we came, so the peak is that of the samples."""
        found, seen = self._latest, totals.seen or Seen()
        memory = Tree().memory(found.alive)
        peak = max(self._first_memory, memory, int(seen.peak_memory or 0))
        self._cpu_time = found.user + found.system
        # The record of this edge follows.
        last.own_user = last.own_system = 0.0
        last.others_user, last.others_system, last.memory = found.user, found.system, memory
        last.read, last.written, last.disk_read, last.disk_written = found.io
        figures: dict[str, Any] = {
            "cpu_user": found.user,
            "cpu_system": found.system,
            "cpu_time": self._cpu_time,
            "start_memory": self._first_memory,
            "peak_memory": peak or None,
            "memory_growth": peak - self._first_memory,
            "peak_exact": False,
            "max_children": max(len(self._first.alive) - 1, len(found.alive) - 1, int(seen.max_children or 0)),
            "max_threads": max(self._target.threads, int(seen.max_threads or 0)),
        }
        return amend(record, usage.FIELDS, **figures, **self._io())
