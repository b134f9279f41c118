"""Finds the files of another process that may hold an interpreter, and what those export."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from instrument._kernel.files import read
from instrument._remote import elf

_PYTHON_FILE = re.compile(rb"/(lib)?(python|pypy)[^/]*$")
_MOST_BUILDS = 64


class File(NamedTuple):
    path: bytes
    start: int
    """Where the process has loaded it."""
    identity: tuple[bytes, bytes, int]
    """Its device, its inode, and the size of its code."""


_Places = dict[str, tuple[int, int] | None]
"""By a symbol's name, the index of the file that has it, and its distance from that file's start."""

# Looking symbols up is half the cost of meeting a process, and a pool's workers all run the same files.
_places_by_build: dict[tuple[object, ...], _Places] = {}


def candidate_files(pid: int) -> list[File]:
    """Raises OSError if the process is hidden or has ended.

    The executable comes first, as it does for the dynamic linker: it may have its own copy of a library's variable.
    """
    executable = os.readlink(b"/proc/%d/exe" % pid)
    headers: dict[bytes, int] = {}
    files: dict[bytes, File] = {}
    for line in (read(f"/proc/{pid}/maps") or b"").splitlines():
        if line.endswith(executable) or _PYTHON_FILE.match(line, line.rfind(b"/")):
            addresses, rights, place_in_file, device, inode, path = line.split(None, 5)
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if not int(place_in_file, 16):
                headers[path] = start
            # A file may also be mapped as plain data, and so only a header that is followed by code counts.
            if b"x" in rights and path in headers:
                files.setdefault(path, File(path, headers[path], (device, inode, end - start)))
    return sorted(files.values(), key=lambda file: file.path != executable)


class Symbols:
    def __init__(self, copy: elf.Copy, files: list[File]) -> None:
        self.files = files
        self.is_named_python = any(_PYTHON_FILE.search(file.path) for file in files)
        self._copy = copy
        self._build = tuple(file.identity for file in files)
        self._places = dict(_places_by_build.get(self._build, {}))

    @functools.cached_property
    def _images(self) -> list[elf.Image]:
        return [elf.Image(self._copy, file.start) for file in self.files]

    def address_of(self, name: str) -> int | None:
        if name not in self._places:
            self._places[name] = self._look_up(name)
        place = self._places[name]
        if place is None:
            return None
        index, distance = place
        return self.files[index].start + distance

    def _look_up(self, name: str) -> tuple[int, int] | None:
        for index, image in enumerate(self._images):
            if address := image.symbol(name):
                return index, address - self.files[index].start
        return None

    def needs_libpython(self) -> bool:
        return any(image.needs_library("libpython") for image in self._images)

    def remember(self) -> None:
        """What was found so far has proved right, and so holds for any process that runs the same files."""
        if len(_places_by_build) >= _MOST_BUILDS:
            forget_builds()
        _places_by_build[self._build] = dict(self._places)


def forget_builds() -> None:
    _places_by_build.clear()
