"""The system call that a thread is blocked in, from the text of `/proc/PID/task/TID/syscall`."""

from __future__ import annotations

import sys
from typing import NamedTuple

from instrument._real import os

_NUMBERS: dict[str, tuple[int, int | None]] = {
    # The name: its number on x86-64, and in the generic table, which aarch64 uses and which lacks the older calls.
    "accept": (43, 202),
    "accept4": (288, 242),
    "access": (21, None),
    "brk": (12, 214),
    "clock_nanosleep": (230, 115),
    "clone": (56, 220),
    "clone3": (435, 435),
    "connect": (42, 203),
    "copy_file_range": (326, 285),
    "epoll_pwait": (281, 22),
    "epoll_pwait2": (441, 441),
    "epoll_wait": (232, None),
    "faccessat": (269, 48),
    "fallocate": (285, 47),
    "fcntl": (72, 25),
    "fdatasync": (75, 83),
    "flock": (73, 32),
    "fstat": (5, 80),
    "fsync": (74, 82),
    "ftruncate": (77, 46),
    "futex": (202, 98),
    "futex_waitv": (449, 449),
    "getdents64": (217, 61),
    "io_getevents": (208, 4),
    "io_pgetevents": (333, 292),
    "ioctl": (16, 29),
    "lstat": (6, None),
    "madvise": (28, 233),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "mremap": (25, 216),
    "msync": (26, 227),
    "munmap": (11, 215),
    "nanosleep": (35, 101),
    "newfstatat": (262, 79),
    "open": (2, None),
    "openat": (257, 56),
    "pause": (34, None),
    "poll": (7, None),
    "ppoll": (271, 73),
    "pread64": (17, 67),
    "preadv": (295, 69),
    "preadv2": (327, 286),
    "pselect6": (270, 72),
    "pwrite64": (18, 68),
    "pwritev": (296, 70),
    "pwritev2": (328, 287),
    "read": (0, 63),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "readv": (19, 65),
    "recvfrom": (45, 207),
    "recvmmsg": (299, 243),
    "recvmsg": (47, 212),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "rt_sigsuspend": (130, 133),
    "rt_sigtimedwait": (128, 137),
    "select": (23, None),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "sendfile": (40, 71),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "splice": (275, 76),
    "stat": (4, None),
    "statx": (332, 291),
    "sync": (162, 81),
    "sync_file_range": (277, 84),
    "syncfs": (306, 267),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "vfork": (58, None),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "write": (1, 64),
    "writev": (20, 66),
}
_GENERIC = {number: name for name, (_, number) in _NUMBERS.items() if number is not None}
NAMES: dict[str, dict[int, str]] = {
    "x86_64": {number: name for name, (number, _) in _NUMBERS.items()},
    "aarch64": _GENERIC,
    "riscv64": _GENERIC,
    "ppc64le": {114: "wait4", 221: "futex", 272: "waitid"},
}
"""By machine and number."""
MACHINE = os.uname().machine if sys.platform == "linux" else ""


class Call(NamedTuple):
    name: str
    arguments: tuple[int, ...]
    """All six registers, whatever the call takes."""

    def integer(self, at: int) -> int:
        """An argument of C's type `int`. The upper half of its register may hold anything."""
        value = self.arguments[at] & 0xFFFFFFFF
        return value - (1 << 32) if value >> 31 else value


def parse(text: bytes, machine: str = MACHINE) -> Call | None:
    """None for a thread that is running, is blocked outside any call, or is in one that is not listed here."""
    words = text.split()
    if len(words) < 7 or not words[0].isdigit():
        return None
    name = NAMES.get(machine, {}).get(int(words[0]))
    return None if name is None else Call(name, tuple(int(word, 16) for word in words[1:7]))
