"""Whether this process may read another's memory, and the ways to be given the right."""

from __future__ import annotations

import sys

from instrument._kernel.files import number, read
from instrument._real import os

_CAP_SYS_PTRACE = 1 << 19
# These name a reader of their own, to copy between ranks. A process has one such slot, and it cannot be read back.
_NAME_THEIR_OWN_READER = (b"/libmpi", b"/libuct", b"/libfabric", b"/libpsm")


def why_no_reader() -> str | None:
    """Why no process can be read from outside here. None if it can be tried."""
    if sys.platform != "linux":
        return "reading them from outside needs Linux"
    try:
        from instrument._remote import frames
    except ImportError:
        return "this install has no compiled reader, which needs CPython 3.10 to 3.14, its headers and a C compiler"
    if sys.hexversion != frames.BUILT_FOR:
        return "the reader was compiled for another release of Python; install instrument again"
    if (scope := ptrace_scope()) > 1:
        return f"the system forbids reading a process (kernel.yama.ptrace_scope is {scope})"
    return None


def ptrace_scope() -> int:
    """Yama's restriction as it applies to this process: 0 for none, 1 for ancestors only, more for a refusal."""
    scope = number("/proc/sys/kernel/yama/ptrace_scope") or 0
    if scope in (1, 2):
        rights = (read("/proc/self/status") or b"").partition(b"CapEff:")[2].split()[:1]
        return 0 if rights and int(rights[0], 16) & _CAP_SYS_PTRACE else scope
    return scope


def open_memory(pid: int) -> int:
    """A descriptor for reading only. The kernel checks the right to it now, and not at each read."""
    return os.open(f"/proc/{pid}/mem", os.O_RDONLY)


def allow_reader(pid: int) -> None:
    """Tell Yama that this process may be read by that one, unless a library here needs to name its own reader."""
    from instrument._remote import frames

    own_maps = read("/proc/self/maps") or b""
    if not any(name in own_maps for name in _NAME_THEIR_OWN_READER):
        frames.allow_reader(pid)
