"""A job's files in memory: in `/dev/shm` or another tmpfs, by `memfd_create`, or as System V segments.

The kernel charges such a file to whoever filled it, for as long as it exists, but does not say who that was. A limit
must never stop a job for the files of another, so only what is certainly the job's counts. There are two kinds of
evidence:

- The job has been seen with the file open or mapped for writing, or is the segment's creator.
- The job has its control group to itself, so that what the group was charged meanwhile is the job's.

The user's other new files are `unattributed`. A report mentions them, and nothing adds them.
"""

from __future__ import annotations

import math
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from instrument._kernel import cgroup, mounts, process, tree
from instrument._kernel.files import HAS_PROC, kibibytes, read
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

# Nothing is searched until the shared memory of the host, or that which the job has mapped, moves by this much.
_NOTICED = 2 << 20
# A job that replaces a file with one of the same size leaves those totals as they were.
_RECHECK_EVERY = 1.0
# After a search, wait this many times as long as it took.
_REST, _LONGEST_REST = 100, 5.0
_MOST_FILES = 100_000
_ANY_SIZE = 1 << 62
# A control group with more processes of others than this is a shared one, and they are not worth following.
_MOST_STRANGERS = 16
_SEGMENTS = -1
"""In place of a device, for System V segments."""

_Inode = tuple[int, int]
"""A device and a number."""


class SharedMemory(NamedTuple):
    certain: int
    """The job's shared mappings and files, each byte once."""
    unattributed: int = 0
    """Files that this user made meanwhile, with no evidence that the job did."""


class _File(NamedTuple):
    path: str
    size: int


class _Mapping(NamedTuple):
    path: str
    length: int
    writable: bool


class _Search:
    """When one kind of search is due: once something has changed, and it has rested from the last time."""

    def __init__(self) -> None:
        self._levels = math.inf, math.inf
        self._done_at = self._rest_until = self._cpu = 0.0

    def note_change(self) -> None:
        self._levels = math.inf, math.inf

    def begin(self, on_host: int, mapped: int, *, recheck: bool) -> bool:
        """True if it is due. Call `end` after it."""
        now = time.monotonic()
        moved = max(abs(on_host - self._levels[0]), abs(mapped - self._levels[1])) >= _NOTICED
        stale = recheck and now > self._done_at + _RECHECK_EVERY
        if now < self._rest_until or not (moved or stale):
            return False
        self._levels, self._done_at, self._cpu = (on_host, mapped), now, time.thread_time()
        return True

    def end(self) -> None:
        self._rest_until = self._done_at + min(_LONGEST_REST, _REST * (time.thread_time() - self._cpu))


class SharedMemoryMeter:
    """Reads one job's shared memory again and again.

    Listing every tmpfs can take long, while looking at what the job holds is quick and must be frequent, or a file
    would be closed before it was seen. So the two are separate searches.
    """

    def __init__(self, began: float, memory_cgroup: str | None) -> None:
        """`began` is when the job started, in seconds since the epoch."""
        self._began = began
        # Slurm gives each rank a group of its own, so take the step's.
        self._cgroup = _JobCgroup(memory_cgroup.partition("/task_")[0]) if memory_cgroup else None
        self._listing, self._holdings = _Search(), _Search()
        self._new_files: dict[_Inode, _File] = {}
        self._older_sizes: dict[_Inode, int] = {}
        """Of the files that were there before the job. If it writes to one, only the growth is its own."""
        self._claims: dict[_Inode, _File] = {}
        """The files that the job has held, each with the most of it that can be the job's."""
        self._ours: dict[_Inode, _File] = {}
        """Those of them that the latest search found, each with the bytes that count."""
        self._measured = SharedMemory(0)
        self._on_host = 0

    def read(self, trees: Mapping[int, Collection[int]], mapped: int) -> SharedMemory:
        """`trees` has the pids below each of the job's top processes, and `mapped` is what they have mapped."""
        if not HAS_PROC:
            return SharedMemory(mapped)
        on_host = kibibytes(read("/proc/meminfo"), b"Shmem:") or 0
        recheck = sum(self._measured) >= _NOTICED
        if self._listing.begin(on_host, mapped, recheck=recheck):
            self._list_files()
            self._listing.end()
            self._holdings.note_change()
        if self._holdings.begin(on_host, mapped, recheck=recheck):
            self._measured, self._on_host = self._measure(trees, mapped, on_host), on_host
            self._holdings.end()
        # What the host has freed since the search may have been the job's.
        certain = max(0, self._measured.certain - max(0, self._on_host - on_host))
        # Several trees may all have mapped the same pages, which only a search can tell.
        return self._measured._replace(certain=max(certain, mapped if len(trees) == 1 else 0))

    def _list_files(self) -> None:
        self._new_files, older = {}, {}
        for folder in filter(_is_in_use, _tmpfs_folders()):
            for path, info in _files_below(folder):
                inode = _inode(info)
                if self._is_new(info):
                    self._new_files[inode] = _File(path, _size(info))
                    if inode in self._older_sizes:
                        older[inode] = min(_size(info), self._older_sizes[inode])
                else:
                    older[inode] = _size(info)
        self._older_sizes = older
        # A claim outlives its file's name until here, in case the file was only moved.
        self._claims = {
            inode: claim for inode, claim in self._claims.items() if inode in self._ours or inode in self._new_files
        }

    def _is_new(self, info: os.stat_result) -> bool:
        """By the change time, which a copy or an archive cannot set back."""
        return stat.S_ISREG(info.st_mode) and info.st_uid == _user() and info.st_ctime >= self._began

    def _measure(self, trees: Mapping[int, Collection[int]], mapped: int, on_host: int) -> SharedMemory:
        pids = {pid for members in trees.values() for pid in members}
        mappings = [_shared_mappings(members) for members in trees.values()] if mapped >= _NOTICED else []
        if mappings:
            # `mapped` was read a moment earlier. A file that has been unmapped since would count twice.
            mapped = min(mapped, sum(mapping.length for of_tree in mappings for mapping in of_tree.values()))
        self._update_ours(self._held_files(pids, mappings))

        in_files = sum(file.size for file in self._ours.values())
        also_mapped = sum(
            min(mapping.length, self._ours[inode].size)
            for of_tree in mappings
            for inode, mapping in of_tree.items()
            if inode in self._ours
        )
        only_mapped = min(mapped - also_mapped, on_host - in_files if on_host else mapped)
        certain = in_files + max(0, only_mapped)
        unattributed = sum(file.size for inode, file in self._new_files.items() if inode not in self._ours)
        found = SharedMemory(certain, unattributed)
        return self._cgroup.correct(found, pids | trees.keys()) if self._cgroup else found

    def _held_files(self, pids: Collection[int], mappings: list[dict[_Inode, _Mapping]]) -> dict[_Inode, _File]:
        """What the job can write to at this moment, with whole sizes."""
        # A file is chosen by its name first, since asking a stalled network mount about it would hang.
        devices = _tmpfs_devices()
        places = ("/memfd:", *(folder.rstrip("/") + "/" for folder in devices))
        candidates = list(_open_for_writing(pids, places))
        for of_tree in mappings:
            for inode, mapping in of_tree.items():
                if mapping.writable and inode[0] in devices.values() and (info := _stat_as(mapping.path, inode)):
                    candidates.append((mapping.path, info))
        held = {
            _inode(info): _File(path, _size(info))
            for path, info in candidates
            if self._is_new(info) and (info.st_dev in devices.values() or path.startswith("/memfd:"))
        }
        return held | dict(_segments(pids, self._ours))

    def _update_ours(self, held: dict[_Inode, _File]) -> None:
        """A file stays the job's after it is closed, until it is deleted."""
        self._ours = {inode: self._without_older_part(inode, file) for inode, file in held.items()}
        for inode, claim in list(self._claims.items()):
            if inode in held:
                continue
            path = self._new_files.get(inode, claim).path  # The listing knows its name if it was moved.
            info = _stat_as(claim.path, inode) or _stat_as(path, inode)
            if info is not None:
                # It went on growing until the job closed it. Any growth after that is someone else's.
                self._claims[inode] = file = _File(path, min(_size(info), claim.size))
                self._ours[inode] = self._without_older_part(inode, file)
        self._claims |= {inode: _File(file.path, _ANY_SIZE) for inode, file in held.items()}

    def _without_older_part(self, inode: _Inode, file: _File) -> _File:
        return file._replace(size=max(0, file.size - self._older_sizes.get(inode, 0)))


class _JobCgroup:
    """What the job's memory cgroup tells of its shared memory.

    The group is the job's alone for as long as no other process in it runs. So the shell or the init process that
    only waits for the job does not matter, while a test runner or a second job does.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._stranger_clocks: dict[int, float] | None = None
        self._not_the_jobs: int | None = None
        """The part of the group's shared memory that was there before the job had it to itself."""

    def correct(self, found: SharedMemory, job: Collection[int]) -> SharedMemory:
        """`found` is what the files tell, and `job` has the job's pids."""
        charged = cgroup.shared_memory(self._folder)
        if charged is None:
            return found
        clocks = self._read_stranger_clocks(job)
        if self._not_the_jobs is None and clocks == {}:
            self._not_the_jobs = max(0, charged - sum(found))  # The job began before this first reading.
        elif self._not_the_jobs is None or clocks is None or clocks != self._stranger_clocks:
            self._not_the_jobs = charged
        self._not_the_jobs, self._stranger_clocks = min(self._not_the_jobs, charged), clocks

        # What the group was not charged for is not the job's. The kernel brings that figure up to date in batches.
        most = charged + charged // 16 + _NOTICED
        certain = min(max(found.certain, charged - self._not_the_jobs), most)
        return SharedMemory(certain, max(0, min(sum(found), most) - certain))

    def _read_stranger_clocks(self, job: Collection[int]) -> dict[int, float] | None:
        """The CPU time of each process in the group that is neither the job's nor ours. None if that is not known."""
        members, clocks = cgroup.processes(self._folder), dict[int, float]()
        if members is None:
            return None
        for pid in members:
            if pid in job:
                continue
            if len(clocks) == _MOST_STRANGERS:
                return None
            if not _descends_from(pid, job) and not tree.is_ours(pid) and (clock := process.clock(pid)) is not None:
                clocks[pid] = clock
        return clocks


def _descends_from(pid: int, ancestors: Collection[int]) -> bool:
    """For a process that was born after the job's pids were read."""
    while pid > 1 and pid not in ancestors and (state := process.stat(pid)):
        pid = state.parent
    return pid in ancestors


def _tmpfs_folders() -> set[str]:
    return {mount.point for mount in mounts.table() if mounts.is_in_memory(mount) and "ro" not in mount.options}


def _tmpfs_devices() -> dict[str, int]:
    devices = {}
    for folder in _tmpfs_folders():
        with tolerated():
            devices[folder] = os.stat(folder).st_dev
    return devices


def _is_in_use(folder: str) -> bool:
    if sys.platform != "win32":
        with tolerated():
            info = os.statvfs(folder)
            # A tmpfs with no size limit does not count its blocks.
            return not info.f_blocks or (info.f_blocks - info.f_bfree) * info.f_frsize >= _NOTICED
    return False


def _files_below(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Those on its own file system that take any space."""
    folders, count, device = [top], 0, None
    with tolerated():
        device = os.stat(top).st_dev
    while folders and count < _MOST_FILES:
        with tolerated(), os.scandir(folders.pop()) as entries:
            for entry in entries:
                count += 1
                with tolerated():
                    info = entry.stat(follow_symlinks=False)
                    if info.st_dev == device and stat.S_ISDIR(info.st_mode):
                        folders.append(entry.path)
                    elif info.st_dev == device and _size(info):
                        yield entry.path, info


def _open_for_writing(pids: Iterable[int], places: tuple[str, ...]) -> Iterator[tuple[str, os.stat_result]]:
    """The files whose names start with one of `places`, including those that were deleted or never had a name."""
    for pid in pids:
        with tolerated():
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{descriptor}"
                with tolerated():
                    path = os.readlink(link)
                    # The link's own permissions tell how the file was opened.
                    if path.startswith(places) and os.lstat(link).st_mode & stat.S_IWUSR:
                        yield path, os.stat(link)


def _shared_mappings(pids: Iterable[int]) -> dict[_Inode, _Mapping]:
    """The files with no disk that these processes have mapped, each with the sum of its mappings' lengths."""
    found: dict[_Inode, _Mapping] = {}
    for pid in pids:
        for line in (read(f"/proc/{pid}/maps") or b"").splitlines():
            # File systems with no device have major number 0, and mappings of no file have minor 0 too.
            words = line.split(None, 5) if b" 00:" in line else ()
            if len(words) < 6 or words[3] == b"00:00":
                continue
            addresses, permissions, _, numbers, number, path = words
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            minor = int(numbers.partition(b":")[2], 16)
            device = _SEGMENTS if path.startswith(b"/SYSV") else (minor & 0xFF) | (minor >> 8 << 20)
            known = found.get((device, int(number))) or _Mapping(os.fsdecode(path), 0, False)
            writable = known.writable or (b"w" in permissions and b"s" in permissions)
            found[device, int(number)] = _Mapping(known.path, known.length + end - start, writable)
    return found


def _segments(pids: Collection[int], ours: Collection[_Inode]) -> Iterator[tuple[_Inode, _File]]:
    """The System V segments that these processes created, and those already known to be `ours`."""
    for line in (read("/proc/sysvipc/shm") or b"").splitlines()[1:]:
        words = line.split()
        if len(words) >= 16:
            inode, creator, resident, swapped = (_SEGMENTS, int(words[1])), *map(int, (words[4], *words[14:16]))
            if inode in ours or creator in pids:
                yield inode, _File("", resident + swapped)


def _stat_as(path: str, inode: _Inode) -> os.stat_result | None:
    """None unless the path still names that file."""
    with tolerated():
        info = os.lstat(path)
        return info if _inode(info) == inode else None
    return None


def _inode(info: os.stat_result) -> _Inode:
    return info.st_dev, info.st_ino


def _size(info: os.stat_result) -> int:
    return info.st_blocks * 512 if sys.platform != "win32" else 0


def _user() -> int:
    return os.geteuid() if sys.platform != "win32" else 0
