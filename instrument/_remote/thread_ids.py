"""Finds the kernel's id of a thread that Python knows by its `threading.get_ident()`.

That is the address of the C library's record of the thread, which holds the id. Python's own copy is no use: 3.10 has
none, and early 3.11 keeps the parent's after a fork.
"""

from __future__ import annotations

import os
import sys

from instrument._kernel.files import read
from instrument._remote.elf import Copy

# The id's place in that record with glibc and with musl. With anything else, the record is searched.
_USUAL_PLACES = {"x86_64": (720, 48), "aarch64": (208, 32)}
_ID_SIZE, _RECORD_SIZE = 4, 1024


class ThreadIds:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._place: int | None = None
        self._is_in_a_namespace = _innermost_id(f"/proc/{pid}/status") not in (pid, None)
        self._inner_ids: dict[int, int | None] = {}
        """In a PID namespace, what each thread calls itself, by the id that our `/proc` gives it."""

    def find(self, copy: Copy, ident: int) -> int:
        """The id under which our `/proc` lists the thread. 0, or one that is not listed, if the process lacks it."""
        if self._place is None:
            self._place = self._find_place(copy, ident)
        if self._place is None:
            return 0
        inner_id = _id_at(copy, ident + self._place)
        return self._outer_ids().get(inner_id, 0) if self._is_in_a_namespace else inner_id

    def _find_place(self, copy: Copy, ident: int) -> int | None:
        ids = self._outer_ids()
        for place in _USUAL_PLACES.get(os.uname().machine, ()):
            if _id_at(copy, ident + place) in ids:
                return place
        places = [place for place in range(0, _RECORD_SIZE, _ID_SIZE) if _id_at(copy, ident + place) in ids]
        return places[0] if len(places) == 1 else None

    def _outer_ids(self) -> dict[int, int]:
        """Each thread's id in our `/proc`, by the id that it has in its own PID namespace."""
        try:
            listed = [int(name) for name in os.listdir(f"/proc/{self._pid}/task")]
        except OSError:
            return {}
        if not self._is_in_a_namespace:
            return {each: each for each in listed}
        known = self._inner_ids
        self._inner_ids = {
            each: known.get(each) or _innermost_id(f"/proc/{self._pid}/task/{each}/status") for each in listed
        }
        return {inner: outer for outer, inner in self._inner_ids.items() if inner}


def _id_at(copy: Copy, address: int) -> int:
    return int.from_bytes(copy(address, _ID_SIZE) or b"", sys.byteorder, signed=True)


def ids_by_namespace(status_file: str) -> list[int]:
    """What a process or a thread is called in our pid namespace, and in each below that down to its own."""
    status = read(status_file) or b""
    return list(map(int, status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()))


def _innermost_id(status_file: str) -> int | None:
    ids = ids_by_namespace(status_file)
    return ids[-1] if ids else None
