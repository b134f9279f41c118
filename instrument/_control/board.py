"""A process's board: shared memory with one slot for each task that is being sampled, and for each open limit.

The program writes a slot's request and the sampler writes what it has seen. So the sampler need not parse a
busy journal to find the open tasks, and a task that ends has its sampled figures without asking for them.
"""

from __future__ import annotations

import mmap
import struct
from typing import NamedTuple
from zlib import crc32

from instrument._journal import format
from instrument._kernel import mapping
from instrument._kernel.calls import *  # noqa: F403
from instrument._real import os, time

# ruff: noqa: F405
REVISION = 3
"""Of this layout. The job's Python may have another release of instrument than the sampler's. The first states none."""

# Single bytes
EXITED = 0  # the interpreter is shutting down in good order
CLOSED = 1  # the process lives on, but has left this run
DESCENDANTS_ONLY = 2  # its own CPU, memory and threads are left out of its samples
SPIKE_WATCH = 3  # the sampler is to watch it for spikes. The program sets this, and the sampler clears it
GPU = 4  # it wants GPU readings, and NVML is installed
LIMITS = 5  # it has had a task with a limit
SERVED = 6  # the sampler has started, and has taken it on
# Numbers
MAPPED = 8  # resident bytes that are our journal's
SLOTS = 16
HOST_INTERVAL = 24  # 0 unless a ResourceMonitor is running
IDLE_INTERVAL = 32  # how often to sample while no task asks; 0 for never
HOST_ASKED = 40  # when a ResourceMonitor last asked for a reading at once, on the monotonic clock
HOST_READ = 48  # the sampler's reply: the last HOST_ASKED that it has served
# Until when, on the monotonic clock, it shared a GPU with another process of the run. It is infinite while that lasts,
# negative if it never has, and 0 until the sampler has read the GPUs.
GPU_SHARED_UNTIL = 56
_OWN_IO = 64  # four integers: the bytes of this process's I/O that are ours, in the order of `Io`
_SWITCHES = 96  # two integers: its voluntary and involuntary context switches at the latest edge of a task
_MARK_AT_OPEN = 112  # an integer: its peak mark as the latest task began, with our journal
_HIDDEN_PEAKS = 120  # an integer: how many of its open tasks began well below that mark
GPU_EDGE_MEMORY = 128  # the most GPU memory that its tasks' edges have read. The sampler takes it, and leaves 0
# A hash table of words, each a thread's id below the CPU that was seen in the subprocesses that it started.
_SPAWNED, _SPAWNERS, _PROBES = 136, 111, 8
_THREAD_IDS, _SPAWNED_UNIT = 1 << 22, 1e-4
_NUMBER = struct.Struct("<d")

_SLOT = 1024
_REQUEST = struct.Struct("=Qd??H")  # id, interval, per-task, whether it is a limit, size of the GPU request after it
# A limit's slot has its numbers here, where a task's has the GPU request.
_LIMIT_AT = 24
# Each answer has its own writer. It is the task's id, a size, that many bytes and a checksum.
_GPU_ANSWER_AT = 400
# One word, so that it needs no checksum: KiB of resident memory, above the low bits of the task's id.
_SPIKE_AT, _SPIKE_TAGS = _SLOT - 56, 1 << 28
_ANSWER_AT = _SLOT - 48
_FORKED_AT = _SLOT - 8
_ANSWER = struct.Struct("=QH")
_GPU_NUMBERS = 7
_GPU_TEXT = _SPIKE_AT - _GPU_ANSWER_AT - _ANSWER.size - 8 * _GPU_NUMBERS - format.CHECKSUM.size
_ID = struct.Struct("=Q")
_FIRST_SIZE = 8 * _SLOT


class Request(NamedTuple):
    slot: int
    task: int
    interval: float
    per_task: bool
    gpu: bytes


class Limit(NamedTuple):
    """The place of a task's limits. `limits.Posting` says what the numbers there mean."""

    slot: int
    id: int


class GpuSeen(NamedTuple):
    """A task's GPU figures so far."""

    peak_gpu_memory: float | None = None
    gpu_utilization: float | None = None
    gpu_energy: float | None = None
    watts: float | None = None
    """The rate at which the energy was last growing."""
    read_at: float | None = None
    good_until: float | None = None
    """On the monotonic clock, like `read_at`. If no newer answer has come by then, the readings have stopped."""
    reason: str | None = None
    devices: tuple[str, ...] = ()
    counted: float | None = None
    """For how many seconds the energy is the counter's, and not an estimate."""

    def at(self, now: float) -> GpuSeen:
        """The figures of a task that ends now."""
        if self.read_at is None or self.good_until is None or now > self.good_until:
            # A peak stays true as a lower bound. A mean or a sum over part of the task would pass for the whole.
            return self._replace(gpu_utilization=None, gpu_energy=None, reason="the GPU readings were interrupted")
        if self.gpu_energy is None:
            return self
        return self._replace(gpu_energy=self.gpu_energy + (self.watts or 0) * (now - self.read_at))

    def for_death(self) -> tuple[float | str | None, ...]:
        """As the file of a process's death holds them."""
        return self.peak_gpu_memory, self.gpu_utilization, self.gpu_energy, self.counted, self.reason


class Seen(NamedTuple):
    """What the sampler has seen of a task so far."""

    peak_memory: float | None = None
    max_children: float | None = None
    max_threads: float | None = None
    gpu: GpuSeen | None = None
    peak_resident: int = 0
    """Of the process alone, as far as it was watched for spikes."""

    def raised_to(self, other: Seen) -> Seen:
        """The larger of each of the samples' three figures."""
        return Seen(
            max(self.peak_memory or 0, other.peak_memory or 0),
            max(self.max_children or 0, other.max_children or 0),
            max(self.max_threads or 0, other.max_threads or 0),
        )


def _spawner_at(number: int) -> int:
    return (_SPAWNED >> 3) + number % _SPAWNERS


class Board:
    def __init__(self, path: str, *, create: bool) -> None:
        self._path = path
        self._map(mapping.create(path, _FIRST_SIZE) if create else mapping.attach(path))
        self._last_slot, self._last_interval = 0, 0.0
        self._free: list[int] = []
        self._slots = 0
        self._ids = b""
        self._requests: list[Request] = []
        self._limits: list[Limit] = []
        self._spawners: dict[int, float] = {}
        """When the sampler last wrote each word of `_SPAWNED`."""

    def _map(self, area: mmap.mmap) -> None:
        self._area, self._words = area, memoryview(area).cast("Q")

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

    def own_io(self) -> memoryview:
        """The program holds this view for good, so an area is never closed."""
        return memoryview(self._area)[_OWN_IO : _OWN_IO + 32].cast("q")

    def switches(self) -> tuple[int, int]:
        return self._words[_SWITCHES >> 3], self._words[(_SWITCHES >> 3) + 1]

    def mark_at_open(self) -> int:
        """0 before the first task."""
        return self._words[_MARK_AT_OPEN >> 3]

    def hidden_peaks(self) -> int:
        return self._words[_HIDDEN_PEAKS >> 3]

    def spike(self, slot: int, task: int) -> int:
        """The most resident bytes that the watch for spikes has seen during this task, or 0."""
        kibibytes, tag = divmod(self._words[(slot + _SPIKE_AT) >> 3], _SPIKE_TAGS)
        return kibibytes << 10 if tag == task % _SPIKE_TAGS else 0

    def spawned(self, thread: int) -> float:
        """A running total in seconds. It starts again from 0 if the thread has lost its place to busier ones."""
        for probe in range(_PROBES):
            word = self._words[_spawner_at(thread + probe)]
            if not word or (word - thread) % _THREAD_IDS == 0:
                return word // _THREAD_IDS * _SPAWNED_UNIT
        return 0.0

    def add_spawned(self, thread: int, seconds: float) -> None:
        places = [_spawner_at(thread + probe) for probe in range(_PROBES)]
        free = [at for at in places if not self._words[at] or (self._words[at] - thread) % _THREAD_IDS == 0]
        at = free[0] if free else min([(self._spawners.get(at, 0.0), at) for at in places])[1]
        self._spawners[at] = time.monotonic()
        units = round((self.spawned(thread) + max(0.0, seconds)) / _SPAWNED_UNIT)
        set_word(self._words, at, units * _THREAD_IDS + thread % _THREAD_IDS)

    # The program's side. Its callers hold the lock of the `EdgeReader`.

    def post_switches(self, voluntary: int, involuntary: int) -> None:
        set_word(self._words, _SWITCHES >> 3, voluntary)
        set_word(self._words, (_SWITCHES >> 3) + 1, involuntary)

    def post_mark(self, mark: int) -> None:
        set_word(self._words, _MARK_AT_OPEN >> 3, mark)

    def post_hidden_peaks(self, count: int) -> None:
        set_word(self._words, _HIDDEN_PEAKS >> 3, count)

    def post(self, task: int, interval: float, per_task: bool, gpu: bytes) -> int:
        slot = self._free.pop() if self._free else self._new_slot()
        # Mostly a task gets the slot of the one before it, and asks for the same.
        if slot != self._last_slot or interval != self._last_interval or per_task or gpu:
            fitting = gpu if _REQUEST.size + len(gpu) <= _GPU_ANSWER_AT else b""
            request = _REQUEST.pack(0, interval, per_task, False, len(fitting)) + fitting
            self._last_slot = 0
            self._area[slot : slot + len(request)] = request
            self._last_interval, self._last_slot = interval, 0 if per_task or gpu else slot
        # The id last: it is what says that the slot is in use.
        set_word(self._words, slot >> 3, task)
        return slot

    def post_limit(self, identity: int, numbers: tuple[float, ...]) -> Limit:
        slot = self._free.pop() if self._free else self._new_slot()
        self._last_slot = 0
        self._area[slot : slot + _REQUEST.size] = _REQUEST.pack(0, 0.0, False, True, 0)
        self._area[slot + _LIMIT_AT : slot + _LIMIT_AT + 8 * len(numbers)] = struct.pack(f"<{len(numbers)}d", *numbers)
        set_word(self._words, slot >> 3, identity)
        return Limit(slot, identity)

    def _new_slot(self) -> int:
        slot = (self._slots + 1) * _SLOT
        if slot >= len(self._area):
            self._map(mapping.create(self._path, 2 * slot))
        self._slots += 1
        self.set_number(SLOTS, self._slots)
        return slot

    def withdraw(self, slot: int, task: int) -> Seen | None:
        words = self._words
        set_word(words, slot >> 3, 0)
        self._free.append(slot)
        # Most short tasks are never sampled.
        sampled = task in (word_at(words, (slot + _ANSWER_AT) >> 3), word_at(words, (slot + _GPU_ANSWER_AT) >> 3))
        seen = self.answered(slot, task) if sampled else None
        if word_at(words, (slot + _SPIKE_AT) >> 3):
            if spike := self.spike(slot, task):
                seen = (seen or Seen())._replace(peak_resident=spike)
            set_word(words, (slot + _SPIKE_AT) >> 3, 0)
        return seen

    def answered(self, slot: int, task: int) -> Seen | None:
        numbers, on_gpu = self._read(slot + _ANSWER_AT, task), self._read(slot + _GPU_ANSWER_AT, task)
        if not (numbers or on_gpu):
            return None
        gpu = None
        if on_gpu:
            reason, *devices = on_gpu[8 * _GPU_NUMBERS :].decode().split("\n")
            *figures, counted = format.parse_numbers(on_gpu, _GPU_NUMBERS)
            gpu = GpuSeen._make([*figures, reason or None, tuple(devices), counted])
        peak, children, threads = format.parse_numbers(numbers, 3)
        return Seen(peak, children, threads, gpu)

    def _read(self, at: int, task: int) -> bytes:
        for _ in range(100):
            found, size = _ANSWER.unpack_from(self._area, at)
            if found != task:
                break
            answer = self._area[at : at + _ANSWER.size + size + format.CHECKSUM.size]
            if crc32(answer) == format.WHOLE:
                return answer[_ANSWER.size : -format.CHECKSUM.size]
        return b""

    def is_forked(self, slot: int, task: int) -> bool:
        """Whether the task has a sampler of its own. This stays true after `withdraw`, until that one is gone."""
        return self._words[(slot + _FORKED_AT) >> 3] == task

    # The program's side of a limit that it has posted. These need no lock.

    def update_limit(self, limit: Limit, index: int, number: float) -> None:
        self.set_number(limit.slot + _LIMIT_AT + 8 * index, number)

    def withdraw_limit(self, limit: Limit) -> None:
        set_word(self._words, limit.slot >> 3, 0)
        self._free.append(limit.slot)

    def memory_past(self, limit: Limit) -> float | None:
        """The memory at which the sampler found the limit passed, if it has."""
        answer = self._read(limit.slot + _ANSWER_AT, limit.id)
        return _NUMBER.unpack(answer)[0] if answer else None

    # The sampler's side.

    def requests(self) -> list[Request]:
        """The open tasks. It is the same list for as long as they are the same."""
        self._refresh()
        return self._requests

    def limits(self) -> list[Limit]:
        self._refresh()
        return self._limits

    def _refresh(self) -> None:
        end = (int(self.number(SLOTS)) + 1) * _SLOT
        if end > len(self._area) and os.path.exists(self._path):
            self._map(mapping.attach(self._path))
        ids = self._words[_SLOT >> 3 : end >> 3 : _SLOT >> 3].tobytes()
        if ids == self._ids:
            return
        requests, limits = [], []
        for number, (identity,) in enumerate(_ID.iter_unpack(ids), 1):
            if not identity:
                continue
            slot = number * _SLOT
            _, interval, per_task, is_limit, size = _REQUEST.unpack_from(self._area, slot)
            if is_limit:
                limits.append(Limit(slot, identity))
            else:
                at = slot + _REQUEST.size
                requests.append(Request(slot, identity, interval, per_task, self._area[at : at + size]))
        self._ids, self._limits = ids, limits
        if requests != self._requests:
            self._requests = requests

    def limit_numbers(self, limit: Limit, count: int) -> tuple[float, ...] | None:
        """None once it is closed."""
        numbers = struct.unpack_from(f"<{count}d", self._area, limit.slot + _LIMIT_AT)
        # Afterwards, since the slot may have gone to another while we read it.
        return numbers if self._words[limit.slot >> 3] == limit.id else None

    def is_open(self, request: Request) -> bool:
        return self._words[request.slot >> 3] == request.task

    def answer(self, request: Request, seen: Seen) -> None:
        self._write(
            request.slot,
            request.task,
            _ANSWER_AT,
            format.pack_numbers((seen.peak_memory, seen.max_children, seen.max_threads)),
        )

    def answer_limit(self, limit: Limit, memory: float) -> None:
        self._write(limit.slot, limit.id, _ANSWER_AT, _NUMBER.pack(memory))

    def answer_spike(self, request: Request, resident: int) -> None:
        if self.is_open(request):
            word = (resident >> 10) * _SPIKE_TAGS + request.task % _SPIKE_TAGS
            set_word(self._words, (request.slot + _SPIKE_AT) >> 3, word)

    def answer_gpu(self, request: Request, seen: GpuSeen) -> None:
        # A list that is cut short ends in a name that no device has, so it is not taken for the whole.
        text = "\n".join([seen.reason or "", *seen.devices]).encode(errors="replace")
        text = text if len(text) <= _GPU_TEXT else text[: text.rfind(b"\n", 0, _GPU_TEXT - 1) + 1] + b"?"
        self._write(request.slot, request.task, _GPU_ANSWER_AT, format.pack_numbers((*seen[:6], seen.counted)) + text)

    def _write(self, slot: int, identity: int, offset: int, body: bytes) -> None:
        answer, at = format.seal(_ANSWER.pack(identity, len(body)) + body), slot + offset
        if self._words[slot >> 3] == identity:
            self._area[at : at + len(answer)] = answer

    def set_forked(self, request: Request, forked: bool = True) -> None:
        if forked or self.is_forked(request.slot, request.task):
            self._words[(request.slot + _FORKED_AT) >> 3] = request.task * forked
