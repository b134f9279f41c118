"""What the compiled loop saw of a process, and the rows that are made of it. All times are nanoseconds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from instrument._remote.states import Cause, State

if TYPE_CHECKING:
    from instrument._remote.frames import Thread

Stack = tuple[tuple[str, str, int, int], ...]
"""Outermost first, each frame's name, file, line and first line."""
Look = tuple[Stack, Cause | None, bool, bool, object]
"""A thread at one moment: the first fields of a `Row`. While nothing changes, it is the same object."""
Seen = tuple["Thread", Look, int]
"""A thread that had run, its look, and the CPU that it had used since the round before."""
Memory = tuple[int, int, int]
"""The resident bytes of anonymous and of shared memory, and the page faults if the tracker `counts_faults`."""
Reading = tuple[int, int, Memory | None, list[Seen]]
"""One round: its time, the process's `other_cpu`, its memory (None if that is as it was), and who had run."""

ENDED: Look = (), None, False, False, None
READY = frozenset({State.CPU, State.GC})
"""What a sample can say of a thread that is not blocked. How much of that time was `runnable`, only counters tell."""


@dataclass(eq=False, slots=True)
class Row:
    """One thread, for as long as it looked the same within a batch."""

    stack: Stack
    cause: Cause | None
    holds_gil: bool
    """It has the GIL while another thread waits for it."""
    in_native_code: bool
    """It is ready without the GIL, or is blocked on a futex that is not one of Python's locks."""
    detail: object
    """What `RemoteProcess.on_block` returned."""
    thread: Thread
    start: int
    end: int
    share: int = 0
    """For a thread that is ready, the percentage of the time that it is on a CPU."""
    cpu: int = 0
    """The percentage of a CPU to charge to the stack: the thread's own, and that of native threads."""
    native_wait: int = 0
    """The percentage of the time that those native threads waited for a CPU."""
