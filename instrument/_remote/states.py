"""Why a thread is where it is. Each sample of a thread has one state."""

from __future__ import annotations

from enum import Enum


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
