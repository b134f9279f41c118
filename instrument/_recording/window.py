"""A part of a run: the spans under one path, between two moments."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

from instrument import _settings

_NEVER = (1 << 63) - 1


class Moment(NamedTuple):
    nanoseconds: int
    before_end: bool
    """It counts back from the run's end, and not from the epoch."""

    def at(self, end: int) -> int:
        return min(max(0, end - self.nanoseconds if self.before_end else self.nanoseconds), _NEVER)


def parse_moment(text: str) -> Moment:
    """A duration back from the run's end, or an ISO time, which is local unless it says otherwise."""
    text = text.strip()
    # Here "14:30" and "2025-03" look like times, so they are not taken for durations in Slurm's form.
    if not re.match(r"\d+[:-]", text):
        with contextlib.suppress(ValueError, OverflowError):
            return Moment(round(_settings.parse_duration(text.removesuffix(" ago")) * 1e9), True)
    try:
        moment = datetime.datetime.fromisoformat(text.upper().replace("Z", "+00:00"))
        return Moment(round(moment.timestamp() * 1e6) * 1000, False)
    except (ValueError, OverflowError, OSError):
        raise ValueError(
            "expected a duration back from the run's end, such as 10m, or a time such as 2025-03-01T14:30"
        ) from None


class Window(NamedTuple):
    under: str | None = None
    """Names joined by `/`."""
    since: int = 0
    until: int = _NEVER

    @property
    def is_timed(self) -> bool:
        return not self.holds(0, _NEVER)

    def holds(self, start: int, end: int) -> bool:
        return self.since <= start and end <= self.until

    def overlaps(self, start: int, end: int) -> bool:
        return start <= self.until and end >= self.since

    def names(self, path: Sequence[str], *, from_top: bool) -> bool:
        """Whether `under` is this path, or else its end. A name may hold a `/` itself."""
        wanted = self.under or ""
        joined = ""
        for depth in reversed(range(len(path))):
            joined = f"{path[depth]}/{joined}" if depth < len(path) - 1 else path[depth]
            if joined in (wanted, wanted.strip("/")) and not (from_top and depth):
                return True
            if len(joined) > len(wanted):
                break
        return False


WHOLE_RUN = Window()
