"""The exit status of a process that is not our child."""

from __future__ import annotations

import functools
import struct
import sys
from contextlib import suppress
from typing import Any

from instrument._kernel import process
from instrument._kernel.files import read
from instrument._kernel.refusals import tolerated
from instrument._real import module, os

_SYS_PIDFD_OPEN = 434
# From <linux/pidfd.h>: the request, and of `struct pidfd_info` the mask and the wait status.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")
# Fields of /proc/PID/stat, counted from the one after the name.
_WCHAN, _EXIT_CODE = 32, 49


@functools.cache
def _libc() -> Any:
    return module("ctypes").CDLL(None)


def _open_pidfd(pid: int) -> int | None:
    """By the call's number, since Pythons that were built for old systems, as conda's are, lack `os.pidfd_open`."""
    with suppress(ImportError):  # A Python may be built without ctypes.
        descriptor: int = _libc().syscall(_SYS_PIDFD_OPEN, pid, 0)
        if descriptor >= 0:
            return descriptor
    return None


class ExitWatch:
    """Make it while the process is alive.

    From Linux 6.15 a pidfd keeps the status after the parent has reaped the process. Before that, the status can be
    read only while the process is a zombie, so a parent that is waiting for it mostly gets there first.
    """

    def __init__(self, pid: int, start: int) -> None:
        self._pid, self._start = pid, start
        self.descriptor: int | None = None
        """Becomes readable when the process ends. None where the system has no pidfds."""
        if sys.platform == "linux":
            self.descriptor = _open_pidfd(pid)
        state = process.stat(pid)
        if state is None or state.start != start:
            self.close()  # The pid may be another process's by now.

    def status(self) -> int | None:
        """The exit code, or minus the signal. None while the process lives, and where the kernel does not tell."""
        # In this order, so that a process that is reaped between the two is seen by the second.
        wait_status = self._of_the_zombie()
        if wait_status is None:
            wait_status = self._kept_by_the_pidfd()
        return None if wait_status is None else os.waitstatus_to_exitcode(wait_status)

    def _of_the_zombie(self) -> int | None:
        text = read(f"/proc/{self._pid}/stat") or b""
        state = process.parse_stat(self._pid, text)
        if state is None or state.start != self._start or state.status != "zombie":
            return None
        fields = text.rpartition(b")")[2].split()
        if len(fields) <= _EXIT_CODE:
            return None
        # To a reader who may not trace the process, the kernel shows both of these fields as 0.
        hidden = fields[_EXIT_CODE] == fields[_WCHAN] == b"0"
        return None if hidden else int(fields[_EXIT_CODE])

    def _kept_by_the_pidfd(self) -> int | None:
        if self.descriptor is not None:
            with tolerated():
                answer = module("fcntl").ioctl(self.descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                mask, wait_status = _PIDFD_INFO.unpack(answer)
                if mask & _PIDFD_INFO_EXIT:
                    return int(wait_status)
        return None

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
