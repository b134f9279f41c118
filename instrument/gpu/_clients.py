"""What /proc says about a process's use of the NVIDIA driver, for when NVML's pids cannot be trusted."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from instrument._kernel import process
from instrument.gpu import _nvml

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO, a constant of the kernel
_DEVICE_FILE = re.compile(rb"/dev/nvidia(ctl|-uvm|[0-9]+)$", re.MULTILINE)
_LONGEST_MEMORY_NS = 5_000_000_000


def pids_are_the_hosts() -> bool:
    """Whether NVML is certain to number processes as we do."""
    if sys.platform != "linux":
        return True
    try:
        return os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE and not _nvml.in_wsl()
    except OSError:
        return False


@dataclass(frozen=True)
class Client:
    maybe: bool = False
    """It maps one of the driver's files, or would not let us look."""
    has_context: bool = False
    minors: frozenset[int] = frozenset()
    """The /dev/nvidiaN that it maps. Its contexts are on some of these."""


def inspect(pid: int) -> Client:
    try:
        files = _mapped(pid)
        # Merely starting CUDA opens the unified-memory file, and a context maps it.
        has_context = b"-uvm" in files and not _inherited(pid)
    except (FileNotFoundError, ProcessLookupError):
        return Client()
    except OSError:
        return Client(maybe=True)
    return Client(bool(files), has_context, frozenset(int(name) for name in files if name.isdigit()))


def _mapped(pid: int) -> set[bytes]:
    return set(_DEVICE_FILE.findall(Path(f"/proc/{pid}/maps").read_bytes()))


def _inherited(pid: int) -> bool:
    """A fork, such as a data loader's worker, may show its parent's mappings, and has no context."""
    state = process.stat(pid)
    return state is not None and state.forked and state.parent > 0 and b"-uvm" in _mapped(state.parent)


class Clients:
    """`inspect` with a memory, as the maps of one PyTorch process run to thousands of lines.

    The answers change when NVML's process lists do, or just after. So a change forgets them all, and from
    then on each is read again at doubling intervals.
    """

    def __init__(self) -> None:
        self._lists: object = None
        self._changed = self._now = 0
        self._known: dict[int, tuple[int, Client]] = {}

    def advance(self, now_ns: int, lists: object) -> None:
        self._now = now_ns
        if lists != self._lists:
            self._lists, self._changed, self._known = lists, now_ns, {}
        else:
            self._known = {pid: entry for pid, entry in self._known.items() if entry[0] > now_ns}

    def get(self, pid: int) -> Client:
        if pid not in self._known:
            lifetime = min(self._now - self._changed, _LONGEST_MEMORY_NS)
            self._known[pid] = (self._now + lifetime, inspect(pid))
        return self._known[pid][1]
