"""What /proc says about a process's use of the NVIDIA driver, for when NVML's pids cannot be trusted."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from instrument._guard import pass_on_if_the_programs
from instrument._kernel import process
from instrument._kernel.cgroup import FIRST_PID_NAMESPACE
from instrument._real import open_file, os
from instrument.gpu import _nvml
from instrument.gpu._devices import Process

_DEVICE_FILE = re.compile(rb"/dev/nvidia(ctl|-uvm|[0-9]+)$", re.MULTILINE)
_LONGEST_MEMORY_NS = 5_000_000_000


def pids_are_the_hosts() -> bool:
    """Whether NVML is certain to number processes as we do."""
    if sys.platform != "linux":
        return True
    try:
        return os.readlink("/proc/self/ns/pid") == FIRST_PID_NAMESPACE and not _nvml.in_wsl()
    except OSError as error:
        pass_on_if_the_programs(error)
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
    except OSError as error:
        pass_on_if_the_programs(error)
        return Client(maybe=True)
    return Client(bool(files), has_context, frozenset(int(name) for name in files if name.isdigit()))


def _mapped(pid: int) -> set[bytes]:
    with open_file(f"/proc/{pid}/maps") as maps:
        return set(_DEVICE_FILE.findall(maps.read()))


def _inherited(pid: int) -> bool:
    """A fork, such as a data loader's worker, may show its parent's mappings, and has no context."""
    state = process.stat(pid)
    return state is not None and state.forked and state.parent > 0 and b"-uvm" in _mapped(state.parent)


class Clients:
    """`inspect` with a memory, as the maps of one PyTorch process run to thousands of lines.

    The answers change when NVML's process lists do, or just after. So a change forgets them all, and from
    then on each is read again at doubling intervals. Where a sandbox lists all its processes under one pid, a new
    context shows only as a change of size, so that forgets those who had none.
    """

    def __init__(self) -> None:
        self._lists: Sequence[Sequence[Process] | None] = ()
        self._changed = self._now = 0
        self._scanned = False
        self._known: dict[int, tuple[int, Client]] = {}

    def advance(self, now_ns: int, lists: Sequence[Sequence[Process] | None]) -> None:
        before, self._lists, self._now = self._lists, lists, now_ns
        if _pids(lists) != _pids(before):
            self._changed, self._known = now_ns, {}
        self._known = {
            pid: (until, client)
            for pid, (until, client) in self._known.copy().items()
            if until > now_ns and (client.has_context or lists == before or not self._scanned)
        }

    def get(self, pid: int) -> Client:
        if (entry := self._known.get(pid)) is None:
            lifetime = min(self._now - self._changed, _LONGEST_MEMORY_NS)
            entry = self._known[pid] = (self._now + lifetime, inspect(pid))
        return entry[1]

    def holders(self) -> set[int]:
        """Every process that we can see to hold a context. For a container: a host has too many to look at."""
        self._scanned = True
        pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()] if process.proc_is_ours() else []
        return {pid for pid in pids if self.get(pid).has_context}


def _pids(lists: Sequence[Sequence[Process] | None]) -> list[set[int]]:
    return [{each.pid for each in listed or ()} for listed in lists]
