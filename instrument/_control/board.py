"""A process's board: shared memory with one slot for each task that is being sampled.

The program writes a slot's request and the sampler writes what it has seen. So the sampler need not parse a
busy journal to find the open tasks, and a task that ends has its sampled figures without asking for them.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from instrument._journal import format
from instrument._kernel import mapping

# Single bytes
EXITED = 0  # the interpreter is shutting down in good order
CLOSED = 1  # the process lives on, but has left this run
WRAPPER = 2  # it is `instrument run`, whose own memory is not the job's
RESETS = 3  # its peak mark is reset when a task begins, and so is true of every open task
# Numbers
MAPPED = 8  # resident bytes that are our journal's
SLOTS = 16
HOST_INTERVAL = 24  # 0 unless a ResourceMonitor is running
IDLE_INTERVAL = 32  # how often to sample while no task asks; 0 for never
_NUMBER = struct.Struct("<d")

_SLOT = 1024
_REQUEST = struct.Struct("<Qd?H")  # task, interval, per-task, size of the GPU request that follows
_ANSWER_AT = _SLOT - 96
_FORKED_AT = _SLOT - 8
_ID = struct.Struct("<Q")
_FREE = bytes(_ID.size)
_FIRST_SIZE = 8 * _SLOT


class Request(NamedTuple):
    slot: int
    task: int
    interval: float
    per_task: bool
    gpu: bytes


class Seen(NamedTuple):
    """What the sampler has seen of a task so far."""

    peak_memory: float | None = None
    max_children: float | None = None
    max_threads: float | None = None
    peak_gpu_memory: float | None = None
    gpu_utilization: float | None = None
    gpu_energy: float | None = None


_ANSWER_SIZE = _ID.size + 8 * len(Seen._fields) + format.CHECKSUM.size


class Board:
    def __init__(self, path: str, *, create: bool) -> None:
        self._path = path
        self._area = mapping.create(path, _FIRST_SIZE) if create else mapping.attach(path)
        self._free: list[int] = []
        self._slots = 0

    def flag(self, at: int) -> bool:
        return self._area[at] != 0

    def set_flag(self, at: int, value: bool = True) -> None:
        self._area[at] = value

    def number(self, at: int) -> float:
        value: float = _NUMBER.unpack_from(self._area, at)[0]
        return value

    def set_number(self, at: int, value: float) -> None:
        # Not `pack_into`, which clears the bytes first: the other side could read the zeros.
        self._area[at : at + 8] = _NUMBER.pack(value)

    # The program's side. Its callers hold the ledger's lock.

    def post(self, task: int, interval: float, per_task: bool, gpu: bytes) -> int:
        slot = self._free.pop() if self._free else self._new_slot()
        request = _REQUEST.pack(task, interval, per_task, len(gpu)) + gpu
        if len(request) > _ANSWER_AT:
            request = _REQUEST.pack(task, interval, per_task, 0)
        # The id last: it is what says that the slot is in use.
        self._area[slot + 8 : slot + len(request)] = request[8:]
        self._area[slot : slot + 8] = request[:8]
        return slot

    def _new_slot(self) -> int:
        slot = (self._slots + 1) * _SLOT
        if slot >= len(self._area):
            self._area = mapping.create(self._path, 2 * slot)
        self._slots += 1
        self.set_number(SLOTS, self._slots)
        return slot

    def withdraw(self, slot: int, task: int) -> Seen | None:
        self._area[slot : slot + 8] = _FREE
        self._free.append(slot)
        return self.answered(slot, task)

    def answered(self, slot: int, task: int) -> Seen | None:
        area, at = self._area, slot + _ANSWER_AT
        if _ID.unpack_from(area, at)[0] == task:
            for _ in range(100):
                answer = area[at : at + _ANSWER_SIZE]
                if crc32(answer) == format.WHOLE:
                    return Seen(*format.parse_numbers(answer[_ID.size : -4], len(Seen._fields)))
        return None

    def is_forked(self, slot: int, task: int) -> bool:
        return bool(_ID.unpack_from(self._area, slot + _FORKED_AT)[0] == task)

    # The sampler's side.

    def requests(self) -> Iterator[Request]:
        end = (int(self.number(SLOTS)) + 1) * _SLOT
        if end > len(self._area) and os.path.exists(self._path):
            self._area = mapping.attach(self._path)
        for slot in range(_SLOT, min(end, len(self._area)), _SLOT):
            task, interval, per_task, size = _REQUEST.unpack_from(self._area, slot)
            if task:
                at = slot + _REQUEST.size
                yield Request(slot, task, interval, per_task, self._area[at : at + size])

    def is_open(self, request: Request) -> bool:
        return bool(_ID.unpack_from(self._area, request.slot)[0] == request.task)

    def answer(self, request: Request, seen: Seen) -> None:
        values = [format.NAN if value is None else value for value in seen]
        at = request.slot + _ANSWER_AT
        if self.is_open(request):
            self._area[at : at + _ANSWER_SIZE] = format.seal(struct.pack(f"<Q{len(seen)}d", request.task, *values))

    def set_forked(self, request: Request) -> None:
        self._area[request.slot + _FORKED_AT : request.slot + _SLOT] = _ID.pack(request.task)
