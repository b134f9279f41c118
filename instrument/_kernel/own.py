"""This process's own counters, read at the edges of every task, and so as cheaply as the kernel allows.

A figure that is unknown is NaN, so that the compiled code needs no Python object for any.
"""

from __future__ import annotations

import errno
import weakref
from math import nan
from stat import S_ISREG

from instrument._kernel import process
from instrument._kernel.calls import *  # noqa: F403
from instrument._kernel.calls import IoReading
from instrument._kernel.files import HAS_PROC, kibibytes, raise_unless_the_kernels
from instrument._kernel.process import PAGE
from instrument._real import os

# ruff: noqa: F405
_RARE_LENGTH = 4096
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
        """The whole file, which only an empty read ends. Empty if it cannot be read."""
        text = b""
        while chunk := read_at(self.descriptor, len(text)):
            text += chunk
            # A file of the program's that has taken our number could go on for ever.
            if len(text) >= _RARE_LENGTH and not self._is_ours():
                return b""
        return text

    def _is_ours(self) -> bool:
        return _identity(self.descriptor) == (self._device, self.inode)

    def recover(self) -> bool:
        """After a read that made no sense: open the file again if it was taken from us."""
        if self._missing or self._is_ours():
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
        self._mark = nan
        self._mark_faults = self._single_at = -1

    def _read(self, file: ProcFile) -> bytes:
        text = file.read()
        self.spent += len(text)
        return text

    def io(self, ours: memoryview) -> IoReading:
        """I/O of the process and the children that it reaped, less `ours` and what was `spent` before."""
        found = io_counts(self._io.descriptor, ours, self.spent)
        self.spent += found.size
        return self.io(ours) if isnan(found.read) and self._io.recover() else found

    def memory(self) -> tuple[float, float]:
        """Resident bytes, and those of them that are backed by files."""
        pages = page_counts(self._statm.descriptor)
        self.spent += pages.size
        if not isnan(pages.resident):
            return pages.resident * PAGE, pages.files * PAGE
        if self._statm.recover():
            return self.memory()
        state = self._stat()
        return (state.resident, state.resident) if state else (nan, nan)

    def peak(self, most_resident: int, faults: int) -> float:
        """The kernel's peak mark, given those figures of a fresh `process_usage`, which mostly spare reading it."""
        if 0 <= self._floor < most_resident:
            return most_resident
        # Nothing becomes resident without a page fault.
        if faults != self._mark_faults:
            mark = kibibytes(self._read(self._status), b"VmHWM:")
            if mark is None and self._status.recover():
                mark = kibibytes(self._read(self._status), b"VmHWM:")
            if mark is not None:
                self._floor = most_resident
            self._mark, self._mark_faults = nan if mark is None else mark, faults or -1
        return self._mark

    def read_peak(self) -> float:
        """As `peak`, with no `process_usage`."""
        return kibibytes(self._read(self._status), b"VmHWM:") or nan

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
                mark, faults = self.peak(used.peak, used.faults), used.faults
                used = process_usage()
                if used.faults == faults:
                    break
            self._mark_faults = -1
            os.write(descriptor, b"5")
            return max(0 if isnan(mark) else int(mark), used.peak if used.peak > self._floor else 0)
        except OSError as error:
            raise_unless_the_kernels(error)
            return None
        finally:
            os.close(descriptor)

    def threads(self, faults: int) -> float:
        # A thread cannot be started without a page fault, but it can end without one.
        if faults == self._single_at:
            return 1
        count = self._count_threads()
        self._single_at = faults if count == 1 and faults else -1
        return count

    def _count_threads(self) -> float:
        folder = self._threads
        links = count_links(folder.descriptor, folder.inode)
        if links > 2:
            return links - 2
        folder.recover()
        state = self._stat()
        return state.threads if state else nan

    def _stat(self) -> process.Stat | None:
        if not HAS_PROC:
            return process.stat(os.getpid())
        return process.parse_stat(os.getpid(), self._read(ProcFile("/proc/self/stat")))


def note_exit_status(path: str) -> None:
    """Have this process write its exit status to a file, unless that is 0. Compiled, and with glibc only."""
    encoded = os.fsencode(path)
    keep_exit_status(encoded)
