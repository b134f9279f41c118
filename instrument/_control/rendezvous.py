"""The control folder of one run on one host."""

from __future__ import annotations

import contextlib
import stat
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from instrument._journal import layout
from instrument._kernel import mounts
from instrument._kernel import process as kernel
from instrument._kernel.refusals import tolerated
from instrument._real import os


class Member(NamedTuple):
    """What a recording process tells the sampler, and its own descendants, about itself."""

    pid: int
    start: int
    journal: str
    folder: str
    """The run's folder."""
    local: str
    """Where the journal is written: `folder`, or a node-local folder that the sampler copies from."""
    settings: dict[str, Any]
    facts: dict[str, Any]
    since: float = 0.0
    """When it last turned to this run, on the monotonic clock."""
    may_export: bool = True
    left: bool = False
    """The process lives on, but its new subprocesses do not join this run."""

    @property
    def name(self) -> str:
        return f"{self.pid}.{self.start}.{self.journal}"

    @property
    def attached(self) -> tuple[int, int] | None:
        """For `instrument attach`, the pid and start of its target."""
        target = self.facts.get("attached")
        return (target["pid"], target["start"]) if target else None

    def attached_state(self) -> kernel.Stat | None:
        """Of that target, while it is there."""
        state = kernel.stat(self.attached[0]) if self.attached else None
        return state if state is not None and (state.pid, state.start) == self.attached else None


def _private_paths(memory_first: bool) -> list[str]:
    temporary = [os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp", "/tmp", "/var/tmp"]
    name = f"instrument-{os.geteuid() if sys.platform != 'win32' else 0}"
    parents = ["/dev/shm", *temporary] if memory_first else [*temporary, "/dev/shm"]
    return [os.path.join(os.path.abspath(parent), name) for parent in dict.fromkeys(parents)]


def _is_private(folder: str) -> bool:
    """Anyone can make this name first, so it must be a real folder, ours, and closed to others."""
    info = os.lstat(folder)
    closed = sys.platform == "win32" or (info.st_uid == os.geteuid() and not info.st_mode & 0o077)
    # Not `os.access`, which cannot tell a refusal from a folder that another run has just removed.
    read_only = sys.platform != "win32" and os.statvfs(folder).f_flag & os.ST_RDONLY
    return stat.S_ISDIR(info.st_mode) and closed and not read_only


def private_folders(*, memory_first: bool) -> Iterator[str]:
    """Node-local folders that only this user can enter, made on demand, best first."""
    for folder in _private_paths(memory_first):
        usable = False
        with tolerated():
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            usable = _is_private(folder)
        if usable and mounts.safe_to_map(folder):
            yield folder


def control_base() -> str | None:
    """The private folder for this user's control folders. It exists only while it holds one."""
    for folder in _private_paths(memory_first=True):
        usable = os.access(os.path.dirname(folder), os.W_OK | os.X_OK)
        with tolerated():
            usable = _is_private(folder)
        if usable and mounts.safe_to_map(folder):
            return folder
    return None


def digest(text: str) -> str:
    data = os.fsencode(text)
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


class Control:
    def __init__(self, path: str) -> None:
        self.path = path
        self.wake_path = self.file("wake")
        self.found_path = self.file("found")
        """Made once the reader of stacks has found the processes that `instrument attach` was given."""

    @classmethod
    def of_run(cls, base: str, folder: str) -> Control:
        return cls(os.path.join(base, f"{kernel.pid_space()}-{digest(os.path.realpath(folder))}"))

    @classmethod
    def all_under(cls, base: str) -> list[Control]:
        prefix = kernel.pid_space() + "-"
        return [cls(os.path.join(base, name)) for name in layout.names_in(base) if name.startswith(prefix)]

    def make(self) -> None:
        """Raises FileNotFoundError if another run has just removed the folder around it: try again."""
        base = os.path.dirname(self.path)
        for folder in (base, self.path):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
        # Checked last, because from now on it is not empty and cannot be replaced.
        if not _is_private(base):
            raise PermissionError(f"{base} is open to other users")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def board_path(self, member: Member) -> str:
        return self.file(f"{member.name}.board")

    def register(self, member: Member) -> None:
        layout.write_json(self.file(f"{member.name}.member"), member._asdict())

    def forget(self, member: Member) -> None:
        layout.remove(self.file(f"{member.name}.member"))
        layout.remove(self.board_path(member))

    def member_names(self) -> list[str]:
        return [name[:-7] for name in layout.names_in(self.path) if name.endswith(".member")]

    def member(self, name: str) -> Member | None:
        try:
            return Member(**layout.read_json(self.file(f"{name}.member")))
        except TypeError:
            return None

    def members(self) -> list[Member]:
        return list(filter(None, map(self.member, self.member_names())))

    def has_live_member(self) -> bool:
        return any(kernel.is_alive(*identity(name)) for name in self.member_names())

    def wake(self, message: bytes = b"!") -> bool:
        """Make the sampler look up now. False if there is none: a pipe with no reader refuses to open."""
        if sys.platform == "win32":
            return False
        listening = False
        with tolerated():
            os.close(os.open(self.wake_path, os.O_WRONLY | os.O_NONBLOCK))
            listening = message == b"!"  # A full pipe wakes it anyway, but takes no other message.
            # Being a reader too rules out SIGPIPE, should the sampler die just now.
            descriptor = os.open(self.wake_path, os.O_RDWR | os.O_NONBLOCK)
            try:
                os.write(descriptor, message)
                listening = True
            finally:
                os.close(descriptor)
        return listening

    def leave_warning(self, topic: str, message: str) -> None:
        """Our children have no terminal. The program prints this at `flush()` or at exit."""
        with tolerated():
            layout.write_json(self.file(f"{digest(topic)}.warning"), {"topic": topic, "message": message})

    def take_warnings(self) -> Iterator[tuple[str, str]]:
        for name in layout.names_in(self.path):
            if name.endswith(".warning") and (warning := layout.read_json(self.file(name))):
                layout.remove(self.file(name))
                yield warning["topic"], warning["message"]

    def remove(self, *, forget: bool = False) -> None:
        """Remove the folder, unless a process is just joining. `forget` says that its members are gone."""
        for member in self.members() if forget else ():
            self.forget(member)
        names = layout.names_in(self.path)
        # A board with no member is that of a process that is joining, or was killed as it joined.
        if any(n.endswith(".member") or (n.endswith(".board") and kernel.is_alive(*identity(n))) for n in names):
            return
        for name in names:
            layout.remove(self.file(name))
        with tolerated():
            os.rmdir(self.path)
            os.rmdir(os.path.dirname(self.path))


def identity(member_name: str) -> tuple[int, int]:
    pid, start, _ = member_name.split(".", 2)
    return int(pid), int(start)
