"""The limits of a process's open tasks, in shared memory. The sampler holds the process to them, and answers here.

Unlike the board, the table exists only once a task has had a limit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from instrument import _settings, _units
from instrument._control.rendezvous import Control
from instrument._kernel import mapping
from instrument._real import os

GRACE = 5.0
"""Seconds between asking a task or a command to stop and killing it."""


class Limits(NamedTuple):
    max_memory: float = math.inf
    max_time: float = math.inf

    def breach(self, memory: float, seconds: float) -> Breach | None:
        if memory > self.max_memory:
            return Breach("max_memory", self.max_memory, memory)
        return Breach("max_time", self.max_time, seconds) if seconds >= self.max_time else None

    def names(self) -> str:
        return " and ".join(name for name, limit in self._asdict().items() if limit < math.inf)


class Breach(NamedTuple):
    name: str
    limit: float
    value: float

    def __str__(self) -> str:
        if self.name == "max_time":
            return f"ran for {_units.duration(self.value)}, past max_time of {_units.duration(self.limit)}"
        return f"memory reached {_units.size(self.value)}, past max_memory of {_units.size(self.limit)}"


def parse_max_memory(value: object) -> int:
    size = _settings.parse_size(value)
    if size < 1 << 20:
        raise ValueError("expected at least 1MiB, such as 512M or 2GiB. A bare number is in bytes")
    return size


def parse(max_memory: object, max_time: object) -> Limits | None:
    """As given in code. None if there is no limit."""
    found: dict[str, float] = {}
    given = ("max_memory", max_memory, parse_max_memory), ("max_time", max_time, _settings.parse_interval)
    for name, value, parser in given:
        if value is None:
            continue
        try:
            found[name] = parser(value)
        except ValueError as error:
            raise ValueError(f"{name}={value!r}: {error}") from None
    return Limits(**found) if found else None


class Posting(NamedTuple):
    """What a process tells the sampler of one open limit. Times are on the monotonic clock."""

    max_memory: float
    max_time: float
    opened_at: float
    deadline: float
    """Infinite while a debugger holds the clock."""
    thread: float
    shares_thread: float
    """Whether it is a generator or coroutine, so that its thread's new subprocesses may be another task's."""
    faults_before: float
    """The thread's count of page faults when the task began."""
    signal: float
    """The signal that makes the thread run Python code, or 0."""
    spared_until: float
    """The process is not to be killed before this time. Infinite while the task is suspended."""


class Entry(NamedTuple):
    """A posting's place in the table."""

    slot: int
    id: float


class Answer(NamedTuple):
    """The sampler's word that a task has passed its `max_memory`."""

    memory: float
    time: float


# A slot holds these numbers. The first slot holds only the count of the others, and when the process last looked.
_ID, _ANSWERED_ID, _ANSWER, _POSTING = 0, 1, 2, 4
_SLOT = _POSTING + len(Posting._fields)
_FIRST_SIZE = 4096


def table_path(control: Control, member_name: str) -> str:
    return control.file(f"{member_name}.limits")


def alarm_path(control: Control, member_name: str) -> str:
    """A pipe, through which the sampler says that it has answered."""
    return control.file(f"{member_name}.alarm")


class Table:
    def __init__(self, path: str, *, create: bool) -> None:
        self.path = path
        self._numbers = memoryview(mapping.create(path, _FIRST_SIZE) if create else mapping.attach(path)).cast("d")
        self._free: list[int] = []
        self._posted = 0

    def answer_to(self, entry: Entry) -> Answer | None:
        if self._numbers[entry.slot + _ANSWERED_ID] != entry.id:
            return None
        return Answer(*self._numbers[entry.slot + _ANSWER : entry.slot + _POSTING])

    def breach(self, entry: Entry) -> Breach | None:
        answer = self.answer_to(entry)
        return answer and Breach("max_memory", self._posting(entry).max_memory, answer.memory)

    def _posting(self, entry: Entry) -> Posting:
        return Posting(*self._numbers[entry.slot + _POSTING : entry.slot + _SLOT])

    def _write(self, at: int, numbers: tuple[float, ...]) -> None:
        for offset, number in enumerate(numbers):
            self._numbers[at + offset] = number

    @property
    def looked_at(self) -> float:
        """When the process's watcher last ran."""
        return self._numbers[1]

    @looked_at.setter
    def looked_at(self, moment: float) -> None:
        self._numbers[1] = moment

    # The program's side, for one thread at a time.

    def post(self, posting: Posting) -> Entry:
        slot = self._free.pop() if self._free else self._new_slot()
        self._posted += 1
        self._write(slot + _POSTING, posting)
        # The id last: it is what says that the slot is in use.
        self._numbers[slot + _ID] = self._posted
        return Entry(slot, self._posted)

    def _new_slot(self) -> int:
        slot = (int(self._numbers[0]) + 1) * _SLOT
        if slot + _SLOT > len(self._numbers):
            self._numbers = memoryview(mapping.create(self.path, 2 * self._numbers.nbytes)).cast("d")
        self._numbers[0] += 1
        return slot

    def update(self, entry: Entry, field: str, value: float) -> None:
        self._numbers[entry.slot + _POSTING + Posting._fields.index(field)] = value

    def withdraw(self, entry: Entry) -> None:
        self._numbers[entry.slot + _ID] = 0
        self._free.append(entry.slot)

    # The sampler's side.

    def postings(self) -> Iterator[tuple[Entry, Posting]]:
        end = (int(self._numbers[0]) + 1) * _SLOT
        if end > len(self._numbers) and os.path.exists(self.path):
            self._numbers = memoryview(mapping.attach(self.path)).cast("d")
        for slot in range(_SLOT, end, _SLOT):
            if self._numbers[slot + _ID]:
                entry = Entry(slot, self._numbers[slot + _ID])
                posting = self._posting(entry)
                # The slot may have gone to another task while we read it.
                if entry.id and self.is_open(entry):
                    yield entry, posting

    def is_open(self, entry: Entry) -> bool:
        return self._numbers[entry.slot + _ID] == entry.id

    def answer(self, entry: Entry, answer: Answer) -> None:
        self._write(entry.slot + _ANSWER, answer)
        self._numbers[entry.slot + _ANSWERED_ID] = entry.id
