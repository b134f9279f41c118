"""Why a thread is where it is. Each sample of a thread has one state."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple


class State(str, Enum):
    """The values are stored in recordings, and shown to users."""

    CPU = "cpu"
    """Running its own code."""
    GC = "gc"
    """Running the garbage collector."""
    NATIVE = "native"
    """Waiting while its process's native threads compute."""
    RUNNABLE = "runnable"
    """Ready, but without a CPU."""
    GIL = "gil"
    """Ready, but without the GIL."""
    LOCK = "lock"
    CHILD = "child"
    PIPE = "pipe"
    SOCKET = "socket"
    DISK = "disk"
    SLEEP = "sleep"
    AWAIT = "await"
    """An event loop with nothing to run. Its time goes to the lines at which its tasks are suspended."""
    OTHER = "other"
    """Blocked on something else, or unreadable."""


WORKING = frozenset({State.CPU, State.GC, State.NATIVE, State.RUNNABLE, State.GIL, State.DISK})
"""A thread in one of these has something to do. In any other it may be idle."""
RUNNING = frozenset({State.CPU, State.GC, State.NATIVE, State.RUNNABLE})
"""A thread in one of these is shown as running, and in any other as waiting."""
FOR_OTHERS = frozenset({State.LOCK, State.PIPE, State.CHILD})
"""How threads and processes mostly wait for each other, and so also how a pool waits when it has nothing to do."""


LISTENING = "a connection to ", "a datagram to "
"""How `waits_on` begins for a server that waits for anyone to call, as opposed to a wait for a peer's answer."""
STOPPED = "SIGCONT"
"""The `waits_on` of each thread of a stopped process: the signal that lets it go on."""
_CAUSE_BYTES, _PID_BYTES = 300, 40


class Action(str, Enum):
    """What a blocked thread is trying to do. The values are stored in recordings."""

    READ = "read"
    WRITE = "write"
    OPEN = "open"
    CONNECT = "connect"
    TIME_OUT = "time out"
    """It waits for a lock, but only for so long."""


class Gil(IntEnum):
    """Whether a thread had the GIL. The values are stored in recordings."""

    NOT_KNOWN = 0
    """Also for a thread that only waits, and in a Python that has no GIL."""
    CONTENDED = 1
    """It had the GIL while another thread waited for it."""
    HELD = 2
    RELEASED = 3
    """It computed without the GIL, or native threads did so for it."""


class Cause(NamedTuple):
    """A thread's state, with what it waits on where that is known."""

    state: State
    waits_on: str | None = None
    """For users: a peer such as "127.0.0.1:5432", a file, or the name of a child or of a pipe's other end."""
    waits_for: tuple[int, ...] = ()
    """The processes of this host at the other end of that child, pipe, socket or file lock.

    A sleep has its own process here if it is a poll: the thread woke, only to sleep again at the same place.
    """
    action: Action | None = None

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> Cause:
        """Raises ValueError or TypeError if it is damaged."""
        state, waits_on, waits_for, *rest = stored
        action = Action(rest[0]) if rest else None
        return cls(State(state), waits_on, tuple(map(operator.index, waits_for)), action)

    @property
    def stored(self) -> tuple[object, ...]:
        """For JSON."""
        always = self.state.value, self.waits_on, self.waits_for
        return always if self.action is None else (*always, self.action.value)

    @property
    def size(self) -> int:
        """About how many bytes it takes in a table."""
        return _CAUSE_BYTES + len(self.waits_on or "") + _PID_BYTES * len(self.waits_for)
