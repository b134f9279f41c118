"""Whether this process may read another's memory, and the ways to be given the right."""

from __future__ import annotations

import sys

from instrument._kernel.files import field, number, read
from instrument._kernel.refusals import tolerated
from instrument._real import os

_CAP_SYS_PTRACE = 1 << 19
_GET_THE_RIGHT = "use sudo, or in a container add the capability SYS_PTRACE"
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
    scope = ptrace_scope()
    if scope == 2:
        return f"only root may read a process (kernel.yama.ptrace_scope is 2); {_GET_THE_RIGHT}"
    if scope > 2:
        return f"nobody may read a process (kernel.yama.ptrace_scope is {scope}); only a reboot can lower that"
    return None


def ptrace_scope() -> int:
    """Yama's restriction as it applies to this process: 0 for none, 1 for ancestors only, more for a refusal."""
    scope = number("/proc/sys/kernel/yama/ptrace_scope") or 0
    return 0 if scope in (1, 2) and _may_read_any() else scope


def why_refused(pid: int) -> str:
    """Why the kernel does not let this process read that one, and what would allow it."""
    if _may_read_any():
        return "a security policy refuses, such as seccomp's, AppArmor's or SELinux's; allow process_vm_readv in it"
    status = read(f"/proc/{pid}/status")
    user = field(status, b"Uid:")
    if user is not None and user != os.geteuid():
        return f"it belongs to another user (uid {user}); be that user, or {_GET_THE_RIGHT}"
    # These are refused whatever Yama says. The files of a process that is not dumpable belong to root.
    if _capabilities(status, b"CapPrm:") & ~_capabilities(read("/proc/self/status"), b"CapEff:") or _is_closed(pid):
        return f"it has privileges, or has made itself not dumpable; {_GET_THE_RIGHT}"
    if ptrace_scope() == 1:
        return (
            "only its ancestors may read it (kernel.yama.ptrace_scope is 1); start the job with `instrument run`, "
            f"or {_GET_THE_RIGHT}"
        )
    return f"the system refuses to let it be read; {_GET_THE_RIGHT}"


def _is_closed(pid: int) -> bool:
    with tolerated():
        return os.stat(f"/proc/{pid}/environ").st_uid != os.geteuid()
    return False


def _may_read_any() -> bool:
    return bool(_capabilities(read("/proc/self/status"), b"CapEff:") & _CAP_SYS_PTRACE)


def _capabilities(status: bytes | None, label: bytes) -> int:
    words = (status or b"").partition(label)[2].split()
    return int(words[0], 16) if words else 0


def allow_reader(pid: int) -> None:
    """Tell Yama that this process may be read by that one, unless a library here needs to name its own reader."""
    from instrument._remote import frames

    own_maps = read("/proc/self/maps") or b""
    if not any(name in own_maps for name in _NAME_THEIR_OWN_READER):
        frames.allow_reader(pid)
