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
# The numbers of a slot. The first slot holds only the count of the others.
_ID, _MAX_MEMORY, _MAX_TIME, _BEGAN, _THREAD, _RUNNING_SINCE, _ANSWERED, _IS_TIME, _FIGURE, _PASSED_AT = range(10)
_SLOT = 10
_FIRST_SIZE = 4096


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
    if (size := _settings.parse_size(value)) < 1 << 20:
        raise ValueError("expected at least 1MiB, such as 512M or 2GiB. A bare number is in bytes")
    return size


def parse(max_memory: object, max_time: object) -> Limits | None:
    """As given in code. None if there is no limit."""
    found: dict[str, float] = {}
    given = ("max_memory", max_memory, parse_max_memory), ("max_time", max_time, _settings.parse_interval)
    for name, value, parser in given:
        try:
            found |= {} if value is None else {name: parser(value)}
        except ValueError as error:
            raise ValueError(f"{name}={value!r}: {error}") from None
    return Limits(**found) if found else None


class Entry(NamedTuple):
    """An open task. Times are on the monotonic clock."""

    slot: int
    id: float
    limits: Limits
    began: float
    thread: int
    """The thread whose new subprocesses are all the task's, or 0."""
    running_since: float
    """Infinite while it is a generator or coroutine that is suspended."""


def table_path(control: Control, member_name: str) -> str:
    return control.file(f"{member_name}.limits")


def alarm_path(table: str) -> str:
    """A pipe, through which the sampler says that the table has an answer."""
    return f"{table}.alarm"


class Table:
    def __init__(self, path: str, *, create: bool) -> None:
        self.path = path
        self._numbers = memoryview(mapping.create(path, _FIRST_SIZE) if create else mapping.attach(path)).cast("d")
        self._free: list[int] = []
        self._posted = 0

    def answered(self, entry: Entry) -> tuple[Breach, float] | None:
        """The limit that the task has passed, and when the sampler saw that."""
        numbers, at = self._numbers, entry.slot
        if numbers[at + _ANSWERED] != entry.id:
            return None
        index = int(numbers[at + _IS_TIME])
        return Breach(Limits._fields[index], entry.limits[index], numbers[at + _FIGURE]), numbers[at + _PASSED_AT]

    # The program's side, for one thread at a time.

    def post(self, limits: Limits, began: float, thread: int) -> Entry:
        slot = self._free.pop() if self._free else self._new_slot()
        self._posted += 1
        for offset, number in enumerate((*limits, began, thread, began), _MAX_MEMORY):
            self._numbers[slot + offset] = number
        # The id last: it is what says that the slot is in use.
        self._numbers[slot] = self._posted
        return Entry(slot, self._posted, limits, began, thread, began)

    def _new_slot(self) -> int:
        slot = (int(self._numbers[0]) + 1) * _SLOT
        if slot + _SLOT > len(self._numbers):
            self._numbers = memoryview(mapping.create(self.path, 2 * self._numbers.nbytes)).cast("d")
        self._numbers[0] += 1
        return slot

    def set_running_since(self, entry: Entry, moment: float) -> None:
        self._numbers[entry.slot + _RUNNING_SINCE] = moment

    def withdraw(self, entry: Entry) -> None:
        self._numbers[entry.slot] = 0
        self._free.append(entry.slot)

    # The sampler's side.

    def entries(self) -> Iterator[Entry]:
        end = (int(self._numbers[0]) + 1) * _SLOT
        if end > len(self._numbers) and os.path.exists(self.path):
            self._numbers = memoryview(mapping.attach(self.path)).cast("d")
        for slot in range(_SLOT, end, _SLOT):
            if task := self._numbers[slot]:
                max_memory, max_time, began, thread, since = self._numbers[slot + _MAX_MEMORY : slot + _ANSWERED]
                entry = Entry(slot, task, Limits(max_memory, max_time), began, int(thread), since)
                if self.is_open(entry):
                    yield entry

    def is_open(self, entry: Entry) -> bool:
        return self._numbers[entry.slot] == entry.id

    def answer(self, entry: Entry, breach: Breach, now: float) -> None:
        for offset, number in enumerate((breach.name == "max_time", breach.value, now), _IS_TIME):
            self._numbers[entry.slot + offset] = number
        self._numbers[entry.slot + _ANSWERED] = entry.id
