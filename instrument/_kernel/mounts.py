"""Which file system a folder is on."""

import functools
import re
import sys
from typing import NamedTuple

from instrument._kernel.files import read
from instrument._real import os

# Local, and written in place. A network mount can stall a store into a mapping, and a copy-on-write file
# system (btrfs, ZFS) needs new blocks for it even after preallocation: on a full disk that is SIGBUS.
_SAFE_TO_MAP = frozenset({"ext2", "ext3", "ext4", "xfs", "tmpfs", "ramfs", "rootfs", "overlay"})
# The local disks of macOS and Windows, where a store goes to the cache and a full disk fails only its writing out.
_SAFE_TO_MAP |= {"apfs", "hfs", "local disk"}
_WINDOWS_DRIVES = {2: "removable disk", 3: "local disk", 4: "network drive"}
_MACOS_DATA = "/System/Volumes/Data"
_IN_MEMORY = frozenset({"tmpfs", "ramfs", "rootfs"})
_LEFT_FREE = 32 << 20


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: tuple[str, ...]


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text) if "\\" in text else text


def table() -> list[Mount]:
    if sys.platform == "win32":
        return []
    if sys.platform != "linux":
        from instrument._kernel import portable

        # macOS shows the folders of its data volume at the root as well.
        mounts = ((point.removeprefix(_MACOS_DATA) or "/", kind.lower()) for point, kind in portable.mounts())
        return [Mount("/", point, kind, ()) for point, kind in mounts]
    return _parse(read("/proc/self/mountinfo") or b"")


@functools.lru_cache(maxsize=1)
def _parse(text: bytes) -> list[Mount]:
    found = []
    for line in os.fsdecode(text).split("\n"):
        left, _, right = (part.split(" ") for part in line.partition(" - "))
        if len(left) > 4 and len(right) > 2:
            found.append(Mount(_unescape(left[3]), _unescape(left[4]), right[0], tuple(right[2].split(","))))
    return found


def file_system(path: str) -> str | None:
    """The type of the file system that holds `path`, which need not exist yet."""
    if sys.platform == "win32":
        import ctypes

        # Listing the volumes would wake each of them, and wait for any that is on the network.
        drive = os.path.splitdrive(os.path.realpath(path))[0] + os.sep
        return _WINDOWS_DRIVES.get(ctypes.WinDLL("kernel32").GetDriveTypeW(drive))
    inside = os.path.realpath(path) + "/"
    inside = inside.removeprefix(_MACOS_DATA) if sys.platform == "darwin" else inside
    kind, longest = None, 0
    for mount in table():
        prefix = mount.point.rstrip("/") + "/"
        if inside.startswith(prefix) and len(prefix) >= longest:
            kind, longest = mount.kind, len(prefix)
    return kind


def safe_to_map(path: str) -> bool:
    kind = file_system(path)
    # In a chroot Linux may list no mount at all, and then there is nowhere better to go.
    return kind in _SAFE_TO_MAP or (kind is None and sys.platform == "linux")


def in_memory(path: str) -> bool:
    return file_system(path) in _IN_MEMORY


def is_in_memory(mount: Mount) -> bool:
    return mount.kind in _IN_MEMORY


def _space(path: str) -> tuple[int, int] | None:
    """The free and the total bytes of the file system that holds `path`, which need not exist yet."""
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    if sys.platform == "win32":
        import shutil

        usage = shutil.disk_usage(path)
        return usage.free, usage.total
    info = os.statvfs(path)
    # A tmpfs with no limit, and some FUSE file systems, give no size.
    return (info.f_bavail * info.f_frsize, info.f_blocks * info.f_frsize) if info.f_blocks else None


def free_bytes(path: str) -> int | None:
    space = _space(path)
    return space[0] if space else None


def spare_bytes(path: str) -> int | None:
    """What can be written to this file system while leaving the program some room for its own files."""
    if (space := _space(path)) is None:
        return None
    free, total = space
    return free - min(_LEFT_FREE, total // 8)
