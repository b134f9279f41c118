"""Measures how far another host's clock is from ours, and notes it for the readers of the run."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from instrument._journal import layout
from instrument._real import os

# Clocks that agree this well are left as they are.
_TOLERANCE = 10_000_000


class Offset(NamedTuple):
    """By how many nanoseconds a clock is ahead of another, at least and at most."""

    least: int = -(1 << 62)
    most: int = 1 << 62

    def narrow(self, sent: int, arrived: int, answered: int, received: int) -> Offset:
        """Take in one round trip: the middle two times are the other clock's."""
        return Offset(max(self.least, answered - received), min(self.most, arrived - sent))

    def less(self, other: Offset) -> Offset:
        return Offset(self.least - other.most, self.most - other.least)


def notes(folder: str) -> dict[str, dict[str, Any]]:
    """By pid space."""
    matches = (re.fullmatch(r"clock\.([0-9a-f]+)\.json", name) for name in layout.names_in(folder))
    return {match[1]: layout.read_json(layout.clock_path(folder, match[1])) for match in matches if match}


def note(folder: str, pid_space: str, ahead: Offset) -> None:
    """The first note stays, so that a span has the same times whenever it is read."""
    differs = ahead.least > _TOLERANCE or ahead.most < -_TOLERANCE
    if differs and not os.path.exists(layout.clock_path(folder, pid_space)):
        layout.write_json(layout.clock_path(folder, pid_space), {"ahead": (ahead.least + ahead.most) // 2})
