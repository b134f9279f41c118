"""Shared mappings of files, which hold no descriptor and cannot raise SIGBUS."""

from __future__ import annotations

import errno
import functools
import mmap
import sys
from typing import Any

from instrument._guard import signals_deferred
from instrument._kernel.refusals import tolerated
from instrument._real import open_file, os

_MAP_FIXED = 0x10
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23


def create(path: str, size: int) -> mmap.mmap:
    """Map `path`, made or grown to `size` bytes."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
    try:
        _reserve(descriptor, size)
        return _map(descriptor, size)
    finally:
        os.close(descriptor)


def largest_file() -> int | None:
    """This process's limit on the size of a file."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def attach(path: str) -> mmap.mmap:
    """Map the whole of a file that `create` made."""
    with open_file(path, "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0)


def _reserve(descriptor: int, size: int) -> None:
    # Reserve the blocks now: a store into a hole on a full disk is SIGBUS, not OSError.
    if sys.platform == "linux":
        try:
            os.posix_fallocate(descriptor, 0, size)
            return
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    end = os.lseek(descriptor, 0, os.SEEK_END)
    while end < size:
        end += os.write(descriptor, bytes(size - end))


def _map(descriptor: int, size: int) -> mmap.mmap:
    # An `mmap` object keeps a duplicate of the descriptor and closes that number later. If the program has
    # closed all its descriptors meanwhile, the number is by then one of the program's own files.
    if sys.platform == "win32":
        return mmap.mmap(descriptor, size)
    if sys.version_info >= (3, 13):
        return mmap.mmap(descriptor, size, trackfd=False)
    try:
        with signals_deferred():
            import ctypes
    except ImportError:
        return mmap.mmap(descriptor, size)
    # Before Python 3.13 the way around is to lay the file over an anonymous mapping.
    area = mmap.mmap(-1, size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(area))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc_mmap()(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return area


@functools.cache
def _libc_mmap() -> Any:
    import ctypes

    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return call


def populate(area: mmap.mmap) -> None:
    """Fault in a new, empty mapping now, so that its memory and disk bytes fall due at one known moment."""
    if sys.platform == "linux":
        with tolerated():
            area.madvise(_MADV_POPULATE_WRITE)
            return
    area[:: mmap.PAGESIZE] = bytes(-(-len(area) // mmap.PAGESIZE))


def release_pages(area: mmap.mmap) -> None:
    """Take the mapping's pages out of this process's resident memory. The file keeps their contents."""
    if sys.platform == "linux":
        with tolerated():
            area.madvise(mmap.MADV_DONTNEED)


def fork_flag() -> mmap.mmap:
    """A page whose first byte is 1 here and 0 in a forked child, even after a fork that runs no hooks."""
    if sys.platform != "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY)
    else:
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        with tolerated():
            page.madvise(_MADV_WIPEONFORK)
    page[0] = 1
    return page
