"""From the system call that a thread is blocked in to its state, and what it waits on.

All of it is read from `/proc` and from the process's memory while the thread sleeps. A thread that wakes meanwhile may
leave a descriptor closed or its arguments overwritten, so nothing here trusts what it reads. The state is cheap, and is
always found. A name can take a search, and is left out when the searches have used up their share of a CPU.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence

from instrument._kernel import system_calls
from instrument._kernel.files import read
from instrument._kernel.refusals import tolerated
from instrument._kernel.system_calls import Call
from instrument._real import open_file, os
from instrument._remote.costs import Reused
from instrument._remote.descriptors import MOST_PIDS, Descriptors, Relevance, Target, is_device, listed
from instrument._remote.holders import link_of
from instrument._remote.states import Action, Cause, State
from instrument._remote.thread_ids import ids_by_namespace

ReadMemory = Callable[[int, int], "bytes | None"]
"""Takes an address and a size. It may give fewer bytes or None, or raise OSError."""

_ON_NAMES_OF_FILES = (
    *("stat", "lstat", "fstat", "newfstatat", "statx", "access", "faccessat", "readlink", "readlinkat"),
    *("mkdir", "mkdirat", "rmdir", "unlink", "unlinkat", "rename", "renameat", "renameat2"),
)
_BY_CALL_ALONE = {
    **dict.fromkeys(_ON_NAMES_OF_FILES, Cause(State.DISK)),
    **dict.fromkeys(("futex_waitv", "semop", "semtimedop"), Cause(State.LOCK)),
    **dict.fromkeys(("nanosleep", "clock_nanosleep"), Cause(State.SLEEP)),
    **dict.fromkeys(("pause", "rt_sigsuspend", "rt_sigtimedwait"), Cause(State.SLEEP, "a signal")),
    **dict.fromkeys(("sync", "syncfs", "msync", "io_getevents", "io_pgetevents"), Cause(State.DISK)),
    # After `vfork` the parent is held, uninterruptibly, until its child calls `exec`.
    **dict.fromkeys(("vfork", "clone", "clone3"), Cause(State.CHILD)),
    # These wait uninterruptibly too, but for other threads that use the process's map of memory.
    **dict.fromkeys(("mmap", "munmap", "mremap", "mprotect", "madvise", "brk"), Cause(State.OTHER)),
}
_READS = "read", "readv", "pread64", "preadv", "preadv2", "recvfrom", "recvmsg", "recvmmsg", "getdents64"
_WRITES = "write", "writev", "pwrite64", "pwritev", "pwritev2", "sendto", "sendmsg", "sendmmsg", "sendfile"
_FLUSHES = "fsync", "fdatasync", "sync_file_range", "fallocate", "ftruncate"
_ON_A_DESCRIPTOR: dict[str, Action | None] = {
    **dict.fromkeys(_READS, Action.READ),
    **dict.fromkeys((*_WRITES, *_FLUSHES), Action.WRITE),
    **dict.fromkeys(("accept", "accept4", "splice", "copy_file_range", "ioctl"), None),
    "connect": Action.CONNECT,
}
"""Each has the descriptor as its first argument."""

# Parts of the name of the kernel's function in which a thread sleeps. The first that matches decides.
_BY_KERNEL_FUNCTION = (
    ((b"futex", b"locks_", b"flock", b"fcntl_setlk", b"semtimedop"), State.LOCK),
    ((b"nanosleep", b"sys_pause", b"sigsuspend", b"sigtimedwait"), State.SLEEP),
    ((b"do_wait", b"kernel_wait", b"vfork", b"kernel_clone"), State.CHILD),
    ((b"pipe_", b"wait_for_partner", b"fifo_open"), State.PIPE),
    ((b"unix_", b"inet_", b"tcp_", b"sk_wait", b"sk_stream", b"skb_", b"sock_"), State.SOCKET),
    ((b"request_wait_answer", b"fuse_", b"nfs_", b"rpc_wait"), State.DISK),
    ((b"freezer", b"refrigerator", b"_stop", b"get_signal", b"userfault", b"do_exit"), State.OTHER),
)

_MOST_POLLED, _LONGEST_PATH, _PAGE = 128, 1024, 4096
_POLLED = struct.Struct("ih2x")
_POLLIN, _POLLOUT = 1, 4
_BY_EVENTS = {_POLLIN: Action.READ, _POLLOUT: Action.WRITE}
LOCKS = Cause(State.LOCK), Cause(State.LOCK, action=Action.TIME_OUT)
"""A wait on a futex, without and with a timeout."""
_LOCKING_COMMANDS = 7, 38  # F_SETLKW and F_OFD_SETLKW
_P_PID, _P_PIDFD = 1, 3

_shared_descriptors = functools.cache(Descriptors)


def futex_address(text: bytes) -> int | None:
    """The address that a thread waits at, if this is the text of a call of `futex`."""
    call = system_calls.parse(text)
    return call.arguments[0] if call is not None and call.name == "futex" else None


def search_time() -> float:
    """The CPU seconds that the searches have taken so far. They keep to budgets of their own, 1% of a core in all."""
    return _shared_descriptors().search_time


def can_change(cause: Cause) -> bool:
    """Whether it is worth asking again while the thread stays blocked.

    A child may call `exec`, a pipe may pass to another process, or a search may have been cut short.
    """
    is_file_lock = cause.state is State.LOCK and cause.waits_on is not None
    return is_file_lock or cause.state in (State.CHILD, State.PIPE, State.SOCKET)


def cause_of_program(pid: int) -> Cause | None:
    """What the main thread of a program that is not Python is blocked on. None if it is running, or cannot be read."""
    text = read(f"/proc/{pid}/task/{pid}/syscall")
    if not text or text.startswith(b"running"):
        return None

    def read_memory(address: int, size: int) -> bytes:
        with open_file(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    return Waits(pid, read_memory).cause(pid, text)


class Waits:
    """For the threads of one process."""

    def __init__(
        self,
        pid: int,
        read_memory: ReadMemory,
        machine: str = system_calls.MACHINE,
        descriptors: Descriptors | None = None,
    ) -> None:
        self._pid, self._read_memory, self._machine = pid, read_memory, machine
        self._descriptors = descriptors or _shared_descriptors()
        self._named_pipe = ""
        self._several: Reused[Cause] = Reused(most=32)
        """The causes of waits on many descriptors or children at once."""

    def cause(self, thread: int, text: bytes, uninterruptible: bool = False) -> Cause:
        """`text` is that of the thread's `syscall` in `/proc`, or empty if it cannot be read."""
        call = system_calls.parse(text, self._machine)
        if call is None:
            # Outside any call only a page fault blocks. Most end before the thread can be seen as uninterruptible.
            is_page_fault = text.startswith(b"-1 ")
            return self._by_kernel_function(thread, uninterruptible or is_page_fault)
        if call.name in _BY_CALL_ALONE:
            return _BY_CALL_ALONE[call.name]
        if call.name in _ON_A_DESCRIPTOR:
            return self._on_descriptor(thread, call, uninterruptible)._replace(action=_ON_A_DESCRIPTOR[call.name])
        match call.name:
            case "futex":
                has_timeout = call.arguments[3] != 0
                return LOCKS[has_timeout]
            case "poll" | "ppoll":
                return self._on_polled(call)
            case "select" | "pselect6":
                return self._on_any(self._selected(call))
            case "epoll_wait" | "epoll_pwait" | "epoll_pwait2":
                return self._on_epoll(call.integer(0))
            case "wait4":
                return self._on_child(call.integer(0))
            case "waitid" if call.integer(0) == _P_PIDFD:
                return self._on_any([call.integer(1)])
            case "waitid":
                return self._on_child(call.integer(1) if call.integer(0) == _P_PID else -1)
            case "flock":
                return self._descriptors.file_lock(self._pid, call.integer(0))
            case "fcntl" if call.integer(1) in _LOCKING_COMMANDS:
                return self._descriptors.file_lock(self._pid, call.integer(0))
            case "open" | "openat":
                return self._opening(thread, call.arguments[0 if call.name == "open" else 1])
        return self._by_kernel_function(thread, uninterruptible)

    def _by_kernel_function(self, thread: int, uninterruptible: bool) -> Cause:
        """For a page fault, a call that is not listed, and a kernel that does not show us calls."""
        function = read(f"/proc/{self._pid}/task/{thread}/wchan") or b""
        for parts, state in _BY_KERNEL_FUNCTION:
            if any(part in function for part in parts):
                return Cause(state)
        return Cause(State.DISK if uninterruptible else State.OTHER)

    def _memory(self, address: int, size: int) -> bytes:
        if 0 < address < (1 << 63) - size and size > 0:
            with tolerated():
                return self._read_memory(address, size) or b""
        return b""

    # One descriptor or file

    def _on_descriptor(self, thread: int, call: Call, uninterruptible: bool) -> Cause:
        descriptor = call.integer(0)
        link = link_of(self._pid, descriptor)
        if not link:
            return self._by_kernel_function(thread, uninterruptible)
        if is_device(link):
            is_disk = uninterruptible and call.name != "ioctl"
        elif link.startswith("/"):
            is_disk = uninterruptible or not self._is_named_pipe(thread, link)
        else:
            is_disk = False
        if is_disk:
            return Cause(State.DISK, self._descriptors.masked(self._pid, link))
        return self._descriptors.target(self._pid, descriptor, link).cause

    def _is_named_pipe(self, thread: int, path: str) -> bool:
        """`stat` would tell, but can hang with a file's server. The last is kept, since the thread may have woken."""
        if path != self._named_pipe and self._by_kernel_function(thread, False).state is State.PIPE:
            self._named_pipe = path
        return path == self._named_pipe

    def _opening(self, thread: int, address: int) -> Cause:
        """That waits for the disk, or for the other end of a named pipe."""
        path = self._string(address)
        state = self._by_kernel_function(thread, uninterruptible=True).state
        # Had the thread moved on, its memory could hold anything there, and that must not be recorded.
        again = system_calls.parse(read(f"/proc/{self._pid}/task/{thread}/syscall") or b"", self._machine)
        is_still_opening = again is not None and again.name.startswith("open") and address in again.arguments[:2]
        if not (path and is_still_opening and path == self._string(address)):
            return Cause(state)
        return Cause(state, self._descriptors.masked(self._pid, os.fsdecode(path)), action=Action.OPEN)

    def _string(self, address: int) -> bytes:
        """Empty if it is too long. It is read page by page, since it may end just before memory that is not mapped."""
        data = self._memory(address, min(_LONGEST_PATH, _PAGE - address % _PAGE))
        if b"\0" not in data:
            data += self._memory(address + len(data), _LONGEST_PATH - len(data))
        string, is_whole, _ = data.partition(b"\0")
        return string if is_whole else b""

    # Several descriptors

    def _on_polled(self, call: Call) -> Cause:
        size = _POLLED.size * min(_MOST_POLLED, call.arguments[1] & 0xFFFFFFFF)
        entries = self._memory(call.arguments[0], size)
        if len(entries) != size:
            return Cause(State.OTHER)
        polled = {descriptor: events for descriptor, events in _POLLED.iter_unpack(entries) if descriptor >= 0}
        directions = {events & (_POLLIN | _POLLOUT) for events in polled.values()}
        action = _BY_EVENTS.get(directions.pop()) if len(directions) == 1 else None
        return self._on_any(list(polled))._replace(action=action)

    def _selected(self, call: Call) -> list[int] | None:
        """From its three sets of bits. None if they cannot be read.

        Up to Python 3.10, `time.sleep` is a `select` of nothing.
        """
        count, bits = max(0, min(call.integer(0), 8 * _PAGE)), 0
        size = (count + 7) // 8
        for address in filter(None, call.arguments[1:4]):
            one_set = self._memory(address, size)
            if len(one_set) != size:
                return None
            bits |= int.from_bytes(one_set, "little")
        return list(itertools.islice(_set_bits(bits & (1 << count) - 1), _MOST_POLLED))

    def _on_epoll(self, descriptor: int) -> Cause:
        return self._several.get(descriptor, lambda: self._most_relevant(self._watched_by(descriptor)))

    def _watched_by(self, epoll: int) -> list[int] | None:
        with tolerated(), open_file(f"/proc/{self._pid}/fdinfo/{epoll}", "rb") as lines:
            watched = (int(line.split()[1]) for line in lines if line.startswith(b"tfd:"))
            return list(itertools.islice(watched, _MOST_POLLED))
        return None

    def _on_any(self, descriptors: list[int] | None) -> Cause:
        if descriptors is None or len(descriptors) <= 2:
            return self._most_relevant(descriptors)
        return self._several.get(tuple(descriptors), lambda: self._most_relevant(descriptors))

    def _most_relevant(self, descriptors: list[int] | None) -> Cause:
        if descriptors is None:
            return Cause(State.OTHER)
        if not descriptors:
            return Cause(State.SLEEP)
        return _combined([self._descriptors.target(self._pid, each, link_of(self._pid, each)) for each in descriptors])

    # Children

    def _on_child(self, wanted: int) -> Cause:
        """`wanted` is a pid as the process knows it. If not positive, it stands for any child, or any of a group."""
        if wanted > 0 and self._shares_our_pids:
            return self._descriptors.wait_for(State.CHILD, [wanted])
        return self._several.get(("child", wanted), lambda: self._on_children(wanted))

    def _on_children(self, wanted: int) -> Cause:
        children = self._descriptors.holders.children(self._pid)[:MOST_PIDS]
        if wanted > 0:
            depth = len(_pids_by_namespace(self._pid)) - 1
            children = [each for each in children if _pids_by_namespace(each)[depth : depth + 1] == [wanted]]
        return self._descriptors.wait_for(State.CHILD, list(filter(self._descriptors.program, children)))

    @functools.cached_property
    def _shares_our_pids(self) -> bool:
        return len(_pids_by_namespace(self._pid)) <= 1


def _pids_by_namespace(pid: int) -> list[int]:
    return ids_by_namespace(f"/proc/{pid}/status")


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def _combined(targets: Sequence[Target]) -> Cause:
    """The most relevant give the state and the name. Any other process that could end the wait is waited for."""
    first = min(targets, key=lambda target: target.relevance)
    foremost = [each.cause for each in targets if each.relevance is first.relevance]
    names = [cause.waits_on for cause in foremost if cause.state is first.cause.state and cause.waits_on]
    others = [each for each in targets if each.relevance is not Relevance.OWN_PROCESS] or targets
    pids = sorted({pid for each in others for pid in each.cause.waits_for})
    return Cause(first.cause.state, listed(names), tuple(pids[:MOST_PIDS]))
