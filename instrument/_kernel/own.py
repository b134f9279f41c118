"""This process's own counters, read at the edges of every task, and so as cheaply as the kernel allows."""

from __future__ import annotations

import errno
import os
import weakref
from stat import S_ISREG
from typing import Any

from instrument._kernel import process
from instrument._kernel.calls import *  # noqa: F403
from instrument._kernel.calls import Rusage
from instrument._kernel.files import HAS_PROC, kibibytes, raise_unless_the_kernels
from instrument._kernel.process import PAGE, Io

# ruff: noqa: F405
_holders: weakref.WeakValueDictionary[int, ProcFile] = weakref.WeakValueDictionary()


class ProcFile:
    """A `/proc` file that stays open, since opening it costs three times as much as reading it.

    The program may close our descriptor and reuse its number. `pread` leaves such a file as it was, and
    `recover` tells that it is no longer ours.
    """

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.inode = self._device = 0
        self._path = path
        self._tools = os.close, os.fstat  # A finalizer may run after the module's names are gone.
        self._missing = not HAS_PROC
        self.recover()

    def read(self) -> bytes:
        return read_start(self.descriptor) if self.descriptor >= 0 else b""

    def recover(self) -> bool:
        """After a read that made no sense: open the file again if it was taken from us."""
        if self._missing or _identity(self.descriptor) == (self._device, self.inode):
            return False
        self.descriptor = -1
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise_unless_the_kernels(error)
            self._missing = error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
            return False
        # Another of our files may have lost this number, and would take this one's text for its own.
        if (loser := _holders.get(descriptor)) is not None and loser.descriptor == descriptor:
            loser.descriptor = -1
        _holders[descriptor] = self
        self.descriptor = descriptor
        self._device, self.inode = _identity(descriptor) or (0, 0)
        return True

    def __del__(self) -> None:
        close, fstat = self._tools
        try:
            info = fstat(self.descriptor)
            if (info.st_dev, info.st_ino) == (self._device, self.inode):
                close(self.descriptor)
        except OSError:
            pass


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        info = os.fstat(descriptor)
    except OSError as error:
        raise_unless_the_kernels(error)
        return None
    return info.st_dev, info.st_ino


def io_less(text: bytes, ours: Any, spent: int) -> Io | None:
    """The counters in the text of an `io` file, less `ours`, and less `spent` bytes of reads."""
    at = word_numbers(text)
    if len(at) < 12 or not text.startswith(b"rchar:"):
        return None
    if at[1] is None or at[3] is None or at[9] is None or at[11] is None:
        return None
    return at[1] - ours[0] - spent, at[3] - ours[1], at[9] - ours[2], at[11] - ours[3]


class Own:
    """Reads the counters. `spent` is the bytes that doing so has added to the kernel's count of reads."""

    def __init__(self) -> None:
        self.spent = 0
        self._io = ProcFile("/proc/self/io")
        self._statm = ProcFile("/proc/self/statm")
        self._status = ProcFile("/proc/self/status")
        self._threads = ProcFile("/proc/self/task")
        # `ru_maxrss` is the peak mark, but never less than the size of whatever called `exec` to start us.
        # So it is the mark whenever it stands above the lowest that it has been seen at.
        self._floor = -1
        self._mark: int | None = None
        self._mark_faults = self._single_at = -1

    def _read(self, file: ProcFile) -> bytes:
        text = file.read()
        self.spent += len(text)
        return text

    def io(self, ours: Any) -> Io | None:
        """I/O of the process and the children that it reaped, less `ours` and what was `spent` before."""
        spent = self.spent
        found = io_less(self._read(self._io), ours, spent)
        return self.io(ours) if found is None and self._io.recover() else found

    def memory(self) -> tuple[int, int] | None:
        """Resident bytes, and those of them that are backed by files."""
        pages = word_numbers(self._read(self._statm))
        if len(pages) == 7 and pages[4] == pages[6] == 0 and pages[1] is not None and pages[2] is not None:
            return pages[1] * PAGE, pages[2] * PAGE
        if self._statm.recover():
            return self.memory()
        state = self._stat()
        return (state.resident, state.resident) if state else None

    def peak(self, used: Rusage) -> int | None:
        """The kernel's peak mark, given a fresh `process_usage`, which mostly spares reading it."""
        if 0 <= self._floor < used[2]:
            return used[2]
        # Nothing becomes resident without a page fault.
        if used[3] != self._mark_faults:
            mark = kibibytes(self._read(self._status), b"VmHWM:")
            if mark is None and self._status.recover():
                mark = kibibytes(self._read(self._status), b"VmHWM:")
            if mark is not None:
                self._floor = used[2]
            self._mark, self._mark_faults = mark, used[3] or -1
        return self._mark

    def reset_peak(self) -> int | None:
        """Lower the peak mark to what is resident, by writing one byte. Returns the old mark, or None if it cannot."""
        # Opened each time: a write through a descriptor that the program has reused would damage its file.
        try:
            descriptor = os.open("/proc/self/clear_refs", os.O_WRONLY)
        except OSError as error:
            raise_unless_the_kernels(error)
            return None
        try:
            # A container may have put /dev/null in its place, which would take the write and do nothing.
            if not S_ISREG(os.fstat(descriptor).st_mode):
                return None
            # Other threads run while we open or read a file, and a spike of theirs must not be wiped unseen.
            used = process_usage()
            for _ in range(3):
                mark, faults = self.peak(used), used[3]
                used = process_usage()
                if used[3] == faults:
                    break
            self._mark_faults = -1
            os.write(descriptor, b"5")
            return max(mark or 0, used[2] if used[2] > self._floor else 0)
        except OSError as error:
            raise_unless_the_kernels(error)
            return None
        finally:
            os.close(descriptor)

    def threads(self, faults: int) -> int | None:
        # A thread cannot be started without a page fault, but it can end without one.
        if faults == self._single_at:
            return 1
        count = self._count_threads()
        self._single_at = faults if count == 1 and faults else -1
        return count

    def _count_threads(self) -> int | None:
        folder = self._threads
        links = count_links(folder.descriptor, folder.inode)
        if links > 2:
            return links - 2
        folder.recover()
        state = self._stat()
        return state.threads if state else None

    def _stat(self) -> process.Stat | None:
        if not HAS_PROC:
            return process.stat(os.getpid())
        return process.parse_stat(os.getpid(), self._read(ProcFile("/proc/self/stat")))
