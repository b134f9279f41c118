"""A process's anonymous memory, from a file of `/proc` that stays open between readings."""

from __future__ import annotations

from instrument._kernel.process import PAGE
from instrument._kernel.refusals import tolerated
from instrument._real import os


class _OpenFile:
    """A file of `/proc` that is read a hundred times a second. Opening it costs more than reading it."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        with tolerated():
            self._descriptor = os.open(path, os.O_RDONLY)

    def read(self) -> bytes:
        """Empty if it is missing, or its process has gone."""
        try:
            return os.pread(self._descriptor, 512, 0)
        except OSError:
            return b""

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


class AnonymousMemory:
    def __init__(self, pid: int) -> None:
        self._file = _OpenFile(f"/proc/{pid}/statm")

    def read(self) -> int | None:
        pages = self._file.read().split()
        return (int(pages[1]) - int(pages[2])) * PAGE if pages and pages[1] != b"0" else None
