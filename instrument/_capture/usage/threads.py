"""A thread that runs tasks, and its counters."""

from __future__ import annotations

import sys

from instrument import _real
from instrument._capture.usage.totals import Edge, TaskTotals
from instrument._kernel.calls import *  # noqa: F403
from instrument._kernel.own import ProcFile
from instrument._kernel.process import Io
from instrument._real import time

# ruff: noqa: F405
# Beyond this many threads each opens its counters when it needs them, so that we never use up descriptors.
_KEEP_OPEN = 32


def no_io() -> memoryview:
    """Four counts, in the order of `Io`."""
    return memoryview(bytearray(32)).cast("q")


def current_greenlet() -> int:
    """An id, since a reference would keep an abandoned greenlet alive. It is 0 for a thread's main one, or none."""
    get_current = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    current = get_current() if get_current else None
    return 0 if current is None or current.parent is None else id(current)


class TaskThread:
    def __init__(self, native_id: int, process_ours: memoryview) -> None:
        self.native_id = native_id
        self._ours = no_io()
        self._process_ours = process_ours
        self._files: dict[str, ProcFile] = {}
        self._known: Io | None = None
        self._known_at = -1.0

        # The rest is kept by `Overlap` and its `Remainder`.
        self.stack: list[TaskTotals] = []
        """The tasks that are running on this thread, innermost last."""
        self.user = self.system = 0.0
        self.io: Io | None = None
        """`user`, `system` and `io` are the thread's counters as it last read them itself."""
        self.clock = 0.0
        self.seen_io: Io | None = None
        """`clock` and `seen_io` are its counters as any thread last read them."""
        self.children = b""
        """The pids of its child processes, as it last listed them."""
        self.spawned = 0.0
        """The CPU of those that the sampler had seen when we last asked."""
        self.last_clock: float | None = None
        """The thread's CPU as it ended."""

    def disown(self, index: int, count: int) -> None:
        """Count bytes as ours, and so as no task's."""
        add_to_word(self._ours, index, count)
        add_to_word(self._process_ours, index, count)

    def _file(self, name: str) -> ProcFile:
        file = self._files.get(name)
        if file is None:
            file = ProcFile(f"/proc/thread-self/{name}")
            if _real.thread._count() < _KEEP_OPEN:
                self._files[name] = file
        return file

    def read_io(self) -> Io | None:
        """This thread's I/O, less ours."""
        file = self._file("io")
        found = self._io_in(file, self)
        return self._io_in(file, self) if found is None and file.recover() else found

    def io_at(self, edge: Edge) -> Io | None:
        """As `read_io`, just after the edge was read. While the process's I/O stands still, so does this."""
        if edge.own_io != self._known_at:
            self._known, self._known_at = self.read_io(), edge.own_io
        return self._known

    def peek_io(self, reader: TaskThread) -> Io | None:
        """As `read_io`, on the thread of `reader`."""
        return self._io_in(self._files.get("io") or ProcFile(f"/proc/self/task/{self.native_id}/io"), reader)

    def _io_in(self, file: ProcFile, reader: TaskThread) -> Io | None:
        found = io_counts(file.descriptor, self._ours, 0)
        reader.disown(0, found.size)
        if isnan(found.read):
            return None
        return int(found.read), int(found.written), int(found.disk_read), int(found.disk_written)

    def read_children(self) -> bytes:
        """The pids of the children that this thread started and that nobody has waited for."""
        text = self._file("children").read()
        self.disown(0, len(text))
        return text


class ThreadExitHook:
    """Kept in a thread's local storage, which that thread clears as it ends. After that its clock cannot be read."""

    def __init__(self, thread: TaskThread) -> None:
        self._thread = thread
        self._tools = _real.thread.get_native_id, time.thread_time  # The module's names may be gone by then.

    def __del__(self) -> None:
        native_id, clock = self._tools
        if native_id() == self._thread.native_id:
            self._thread.last_clock = clock()
