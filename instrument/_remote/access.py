"""Whether this process may read another's memory, and the ways to be given the right."""

from __future__ import annotations

import sys

from instrument._kernel.files import number, read

_CAP_SYS_PTRACE = 1 << 19
# These name a reader of their own, to copy between ranks. A process has one such slot, and it cannot be read back.
_NAME_THEIR_OWN_READER = (b"/libmpi", b"/libuct", b"/libfabric", b"/libpsm")


def why_no_reader() -> str | None:
    """Why no process can be read from outside here. None if it can be tried."""
    if sys.platform != "linux":
        return "reading them from outside needs Linux"
    if sys.maxsize < 1 << 32:
        return "reading them from outside needs a 64-bit Python"
    try:
        from instrument._remote import frames  # noqa: F401
    except ImportError:
        return "this install has no compiled reader, which comes with a wheel or needs a C compiler"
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


def why_refused(pid: int) -> str:
    """Why the kernel does not let this process read that one, and what would allow it."""
    if ptrace_scope() == 1:
        return "Yama hides it (kernel.yama.ptrace_scope is 1); start the job with `instrument run`"
    return "the system refused to let it be read"


def allow_reader(pid: int) -> None:
    """Tell Yama that this process may be read by that one, unless a library here needs to name its own reader."""
    from instrument._remote import frames

    own_maps = read("/proc/self/maps") or b""
    if not any(name in own_maps for name in _NAME_THEIR_OWN_READER):
        frames.allow_reader(pid)
