"""The files in memory that a job made: in `/dev/shm` or another tmpfs, by `memfd_create`, or as System V segments.

The kernel charges them to the job for as long as they exist, but does not say who made one. So a file that this user
wrote since the job began is the job's if the job has it open or mapped, or wrote enough while it grew.
"""

from __future__ import annotations

import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from instrument._kernel import mounts
from instrument._kernel.files import HAS_PROC, field, kibibytes, read
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

_NOTICED = 2 << 20
# A job that replaces a file with one of the same size leaves the host's total as it was.
_BUSY, _BUSY_EVERY = 32 << 20, 1.0
# After a search, wait this many times as long as it took.
_REST, _LONGEST_REST = 100, 5.0
# A rest ends early for a likely new peak. Each must be higher by a step, which keeps such searches few.
_LEAST_STEP, _STEP = 16 << 20, 0.1
_MOST_FILES = 100_000
_SEGMENTS = -1
"""In place of a device, for System V segments."""

_Inode = tuple[int, int]
"""A device and a number."""


class _File(NamedTuple):
    size: int = 0
    ours: int = 0
    """The bytes of it that are the job's."""
    doubtful: int = 0
    """Growth that the job's counters did not explain. They are read first and may lag, so it gets one more chance."""


class MadeFiles:
    def __init__(self, began: float, memory_cgroup: str | None) -> None:
        self._began = began
        self._cgroup = memory_cgroup
        self._files: dict[_Inode, _File] = {}
        self._segments: set[int] = set()
        self._in_folders: dict[str, int] = {}
        self._credit = 0
        self._on_host = self._mapped = 0
        self._searched_at = self._rest_until = 0.0
        self._shared = self._unattributed = self._doubtful = self._highest = 0

    def read(self, trees: Sequence[Collection[int]], mapped: int, produced: int) -> tuple[int, int]:
        """The job's shared memory with its files, and the size of the files that may or may not be its own.

        `mapped` is the shared memory that these trees of pids have mapped, and `produced` what they can have written
        since the last call.
        """
        self._credit += produced
        now, early = time.monotonic(), HAS_PROC and self._expect_new_peak()
        if early or (HAS_PROC and now >= self._rest_until):
            on_host = _on_host()
            moved = max(abs(on_host - self._on_host), abs(mapped - self._mapped)) >= _NOTICED
            busy = self._credit >= _BUSY or self._doubtful > 0
            if early or moved or (busy and now > self._searched_at + _BUSY_EVERY):
                cpu = time.thread_time()
                self._search(trees, mapped, on_host)
                self._on_host, self._mapped, self._searched_at = on_host, mapped, now
                self._highest = max(self._highest, self._shared)
                self._rest_until = now + min(_LONGEST_REST, _REST * (time.thread_time() - cpu))
        # Several trees may all have mapped the same pages, which only a search can tell.
        return max(mapped if len(trees) == 1 or not HAS_PROC else 0, self._shared), self._unattributed

    def _expect_new_peak(self) -> bool:
        """By how far tmpfs has grown while the job wrote. A peak can be over before the rest is."""
        needed = self._highest + max(_LEAST_STEP, int(self._highest * _STEP)) - self._shared
        if self._credit < needed or self._grown() + self._doubtful < needed:
            return False
        self._highest = self._shared + needed
        return True

    def _grown(self) -> int:
        """Since the last search. In the host's total, what other containers free can hide it."""
        in_folders = sum(_used(point) - used for point, used in self._in_folders.items())
        return max(in_folders, _on_host() - self._on_host)

    def _search(self, trees: Sequence[Collection[int]], mapped: int, on_host: int) -> None:
        pids = [pid for tree in trees for pid in tree]
        points = {mount.point for mount in mounts.table() if mounts.is_in_memory(mount) and "ro" not in mount.options}
        self._in_folders = {point: _used(point) for point in points}
        folders = [point for point, used in self._in_folders.items() if used >= _NOTICED]
        held = dict(self._open_files(pids, folders))
        held.update(self._system_v(pids))
        sizes = {inode: size for folder in folders for inode, size in self._listed(folder)} | held
        lengths = [_mapped_lengths(tree) for tree in trees] if mapped >= _NOTICED and sizes else []
        self._attribute(sizes, set(held).union(*lengths))

        ours = sum(file.ours for file in self._files.values())
        self._doubtful = sum(file.doubtful for file in self._files.values())
        counted_twice = sum(
            min(length, self._files[inode].ours)
            for of_tree in lengths
            for inode, length in of_tree.items()
            if inode in self._files
        )
        self._shared = ours + max(0, min(mapped - counted_twice, on_host - ours if on_host else mapped))
        self._unattributed = sum(sizes.values()) - ours
        # What its control group was not charged for is not the job's.
        if self._shared + self._unattributed >= _NOTICED and (most := self._in_cgroup()) is not None:
            self._shared = min(self._shared, most)
            self._unattributed = min(self._unattributed, most - self._shared)

    def _attribute(self, sizes: dict[_Inode, int], held: set[_Inode]) -> None:
        known, self._files = self._files, {}
        credit, self._credit = self._credit, 0
        claims: dict[_Inode, tuple[int, int]] = {}
        for inode, size in sizes.items():
            before = known.get(inode) or _File()
            grown, kept = max(0, size - before.size), min(size, before.ours)
            if inode in held:
                self._files[inode] = _File(size, size)
                credit -= grown
            else:
                self._files[inode] = _File(size, kept)
                if claim := min(size - kept, grown + before.doubtful):
                    claims[inode] = claim, grown
        share = max(0, credit) / (sum(claim for claim, _ in claims.values()) or 1)
        for inode, (claim, grown) in claims.items():
            # A small file takes a whole page, so the bytes written can fall well short of the space used.
            granted = claim if share >= 0.5 else int(claim * share)
            size, kept, _ = self._files[inode]
            self._files[inode] = _File(size, kept + granted, min(grown, claim - granted))
        # Counters can also run ahead of the files, by the length of one large write.
        self._credit = min(max(0, credit - sum(claim for claim, _ in claims.values())), _BUSY - 1)

    def _is_new(self, info: os.stat_result) -> bool:
        """By the change time, which a copy or an archive cannot set back."""
        return stat.S_ISREG(info.st_mode) and info.st_uid == _user() and info.st_ctime >= self._began

    def _listed(self, top: str) -> Iterator[tuple[_Inode, int]]:
        folders, count, device = [top], 0, None
        with tolerated():
            device = os.stat(top).st_dev
        while folders and count < _MOST_FILES:
            with tolerated(), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    count += 1
                    with tolerated():
                        if (info := entry.stat(follow_symlinks=False)).st_dev != device:
                            continue
                        if stat.S_ISDIR(info.st_mode):
                            folders.append(entry.path)
                        elif self._is_new(info):
                            yield (info.st_dev, info.st_ino), _size(info)

    def _open_files(self, pids: list[int], folders: list[str]) -> Iterator[tuple[_Inode, int]]:
        """These include files that were deleted or never had a name."""
        places = ("/memfd:", *(folder.rstrip("/") + "/" for folder in folders))
        devices = set()
        for folder in folders:
            with tolerated():
                devices.add(os.stat(folder).st_dev)
        for pid in pids:
            with tolerated():
                for name in os.listdir(f"/proc/{pid}/fd"):
                    # By its name first: asking a stalled network mount about a file would hang.
                    with tolerated():
                        if (path := os.readlink(link := f"/proc/{pid}/fd/{name}")).startswith(places):
                            info = os.stat(link)
                            if (info.st_dev in devices or path.startswith("/memfd:")) and self._is_new(info):
                                yield (info.st_dev, info.st_ino), _size(info)

    def _system_v(self, pids: list[int]) -> Iterator[tuple[_Inode, int]]:
        known, self._segments = self._segments, set()
        for line in (read("/proc/sysvipc/shm") or b"").splitlines()[1:]:
            words = line.split()
            if len(words) >= 16 and (int(words[1]) in known or int(words[4]) in pids):
                self._segments.add(int(words[1]))
                yield (_SEGMENTS, int(words[1])), int(words[14]) + int(words[15])

    def _in_cgroup(self) -> int | None:
        if not self._cgroup:
            return None
        # Slurm gives each rank a group of its own, so ask the step's.
        text = read(f"{self._cgroup.partition('/task_')[0]}/memory.stat")
        in_group = field(text, b"total_shmem ") or field(text, b"shmem ")
        # The kernel brings this figure up to date in batches.
        return None if in_group is None or field(text, b"total_swap ") else in_group + in_group // 16 + _NOTICED


def _on_host() -> int:
    return kibibytes(read("/proc/meminfo"), b"Shmem:") or 0


def _user() -> int:
    return os.geteuid() if sys.platform != "win32" else 0


def _size(info: os.stat_result) -> int:
    return info.st_blocks * 512 if sys.platform != "win32" else 0


def _used(folder: str) -> int:
    if sys.platform != "win32":
        with tolerated():
            info = os.statvfs(folder)
            # A tmpfs with no size limit does not count its blocks.
            return (info.f_blocks - info.f_bfree) * info.f_frsize if info.f_blocks else _NOTICED
    return 0


def _mapped_lengths(pids: Iterable[int]) -> dict[_Inode, int]:
    """How many bytes of each file these processes have mapped."""
    lengths: dict[_Inode, int] = {}
    for pid in pids:
        for line in (read(f"/proc/{pid}/maps") or b"").splitlines():
            # File systems with no device have major number 0, and mappings of no file have minor 0 too.
            if b" 00:" in line and len(words := line.split(None, 5)) == 6 and words[3] != b"00:00":
                start, end = (int(address, 16) for address in words[0].split(b"-"))
                minor = int(words[3].partition(b":")[2], 16)
                device = _SEGMENTS if words[5].startswith(b"/SYSV") else (minor & 0xFF) | (minor >> 8 << 20)
                lengths[device, int(words[4])] = lengths.get((device, int(words[4])), 0) + end - start
    return lengths
