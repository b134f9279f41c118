"""The memory that a process tree has asked for, which tells a leak from the filling of an array.

That is its virtual memory, less the part of its allocators' arenas that is still untouched. An allocator such as
Arrow's maps gibibytes ahead and hands them out bit by bit, so a leak there would not show in the virtual memory alone.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from instrument._kernel import process
from instrument._kernel.allowance import Allowance
from instrument._kernel.process import Stat

# Measuring takes some 10 ms a gigabyte, so it is repeated only when a process has grown by both of these.
_LEAST_GROWTH, _LEAST_FACTOR = 16 << 20, 1.04
_SHARE_OF_A_CORE, _SAVED_SECONDS = 0.002, 0.1


class _Measured(NamedTuple):
    resident: int = 0
    untouched: int = 0


class AllocatedMemory:
    _allowance = Allowance(_SAVED_SECONDS)
    """One for all the trees of this sampler."""

    def __init__(self) -> None:
        self._measured: dict[int, _Measured] = {}

    @classmethod
    def cpu_spent(cls) -> float:
        """The seconds that measuring has taken so far. They have an allowance of their own."""
        return cls._allowance.spent

    def read(self, members: Sequence[Stat]) -> int:
        self._measured = {member.pid: self._measure(member) for member in members}
        return sum(max(0, member.virtual - self._measured[member.pid].untouched) for member in members)

    def _measure(self, member: Stat) -> _Measured:
        last = self._measured.get(member.pid, _Measured())
        has_grown = member.resident > max(last.resident + _LEAST_GROWTH, last.resident * _LEAST_FACTOR)
        if not has_grown or not self._allowance.is_open(_SHARE_OF_A_CORE):
            return last
        began = time.thread_time()
        untouched = process.untouched_in_arenas(member.pid)
        self._allowance.spend(time.thread_time() - began)
        return _Measured(member.resident, untouched)
