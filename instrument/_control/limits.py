"""A task's limits, and what its process tells the sampler of them on the board."""

from __future__ import annotations

import math
from typing import NamedTuple

from instrument import _settings, _units
from instrument._control.board import Board, Limit
from instrument._control.rendezvous import Control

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
        if self.name == "max_stall":
            return f"stalled past max_stall of {_units.duration(self.limit)}"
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
    looked_at: float = 0.0
    """When the process last looked at its limits. It notes that in just one of them."""


def read_posting(board: Board, limit: Limit) -> Posting | None:
    """None once the limit is closed."""
    numbers = board.limit_numbers(limit, len(Posting._fields))
    return None if numbers is None else Posting(*numbers)


def update_posting(board: Board, limit: Limit, field: str, number: float) -> None:
    board.update_limit(limit, Posting._fields.index(field), number)


def alarm_path(control: Control, member_name: str) -> str:
    """A pipe, through which the sampler says that memory has passed a limit."""
    return control.file(f"{member_name}.alarm")
