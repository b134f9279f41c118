"""Foresees the moment at which a cgroup reaches its memory limit, so that the sampler can keep out of the way.

A sample walks the pages of the job's processes, and while it does, a process cannot give its pages back. If the OOM
killer takes a process just then, the kernel finds the cgroup still full once the victim has gone, and kills a second.
"""

from __future__ import annotations

import math

_SECONDS_TO_WALK_A_BYTE = 0.01 / (1 << 30)
# The kill may come this many seconds sooner or later than foreseen.
_SOONER, _LATER = 0.05, 0.2
# As a share of the limit. A smaller fall is noise, such as the kernel's last attempts to reclaim memory.
_RELIEF = 0.02


class FillForecast:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._noted_at: float | None = None
        self._used = 0
        self._full_at = math.inf

    def note(self, now: float, used: int) -> None:
        """Expect it to go on growing as it has since the reading before."""
        growth = used - self._used
        if growth > 0 and self._noted_at is not None:
            self._full_at = now + (now - self._noted_at) * (self._limit - used) / growth
        elif growth < -_RELIEF * self._limit:
            self._full_at = math.inf
        self._noted_at, self._used = now, used

    def is_about_to_fill(self, now: float) -> bool:
        """Whether a sample that began now might still be under way at the kill."""
        return -_LATER < self._full_at - now < _SOONER + _SECONDS_TO_WALK_A_BYTE * self._used
