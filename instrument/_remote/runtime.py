"""Finds the interpreter in another process."""

from __future__ import annotations

from instrument._kernel.files import read


def maps(pid: int) -> bytes:
    return read(f"/proc/{pid}/maps") or b""


def _mappings(maps: bytes) -> list[tuple[int, int, bytes]]:
    """Each mapping of a file: its start, its end, and its offset, device and inode."""
    rows = (line.split(None, 5) for line in maps.splitlines())
    return [
        (int(row[0].partition(b"-")[0], 16), int(row[0].partition(b"-")[2], 16), b" ".join(row[2:5]))
        for row in rows
        if row[4] != b"0"
    ]


class Runtime:
    """`_PyRuntime` lies at the same distance from the start of its file in every process that maps that file."""

    def __init__(self, address: int) -> None:
        below = [mapping for mapping in _mappings(read("/proc/self/maps") or b"") if mapping[0] <= address]
        # It may be in the zeroed part that follows the file's last mapping.
        file = below[-1][2].partition(b" ")[2]
        start, _, self._first_mapping = next(mapping for mapping in below if mapping[2].endswith(b" " + file))
        self._distance = address - start

    def find(self, maps: bytes) -> int | None:
        """Its address in the process with these `maps`. None if that runs another build, or no Python."""
        if (at := maps.find(b" " + self._first_mapping + b" ")) < 0:
            return None
        return int(maps[maps.rfind(b"\n", 0, at) + 1 : at].partition(b"-")[0], 16) + self._distance
