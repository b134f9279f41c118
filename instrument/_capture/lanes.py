"""A thread that runs tasks, and the I/O that we ourselves do on it."""

from __future__ import annotations

import threading
from typing import Any

from instrument._kernel import own, process
from instrument._kernel.process import Io

# Beyond this many threads each opens its counters when it needs them, so that we never use up descriptors.
_KEEP_OPEN = 32


class Lane:
    def __init__(self, process_ours: list[int]) -> None:
        self.native_id = threading.get_native_id()
        self.stack: list[Any] = []
        """The accounts that are running on this thread, innermost last."""
        self.hosted = 0
        self.user = self.system = 0.0
        self.io: Io | None = None
        self.clock = 0.0
        """The thread's CPU time when anyone last looked."""
        self._ours = [0, 0, 0, 0]
        self._process_ours = process_ours
        self._file = own.thread_io_file() if threading.active_count() <= _KEEP_OPEN else None

    def disown(self, index: int, count: int) -> None:
        """Count bytes as ours, and so as no task's."""
        self._ours[index] += count
        self._process_ours[index] += count

    def read_io(self) -> Io | None:
        """This thread's I/O, less ours."""
        file = self._file or own.thread_io_file()
        text = file.read()
        raw = process.parse_io(text)
        if raw is None:
            self.disown(0, len(text))
            return self.read_io() if file.recover() else None
        ours = self._ours
        found = raw[0] - ours[0], raw[1] - ours[1], raw[2] - ours[2], raw[3] - ours[3]
        self.disown(0, len(text))
        return found


class Aside:
    """Whatever I/O this thread does inside the block is ours."""

    def __init__(self, lane: Lane | None) -> None:
        self._lane = lane
        self._before: Io | None = None

    def __enter__(self) -> None:
        if self._lane is not None:
            self._before = self._lane.read_io()

    def __exit__(self, *error: object) -> None:
        if self._lane is not None and self._before is not None and (after := self._lane.read_io()):
            for index in range(4):
                self._lane.disown(index, after[index] - self._before[index])
