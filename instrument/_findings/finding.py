"""One thing that a report tells its reader."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis.advice.wording import Spellings


class Kind(enum.Enum):
    """What a finding is about, which tells a view where and how to draw it."""

    ENDING = "what ended the run, or one of its processes"
    ANSWER = "where the time went and what to request, in one line"
    UNUSUAL = "how the run differs from its history"
    LINES = "the lines behind a span's time, or behind growing memory"
    HANDLED = "a failure that the run survived"
    ADVICE = "something to change"
    CAVEAT = "what the figures leave out"


class Finding(NamedTuple):
    """Plain text that is safe to print."""

    kind: Kind
    title: str
    details: Sequence[str] = ()
    fatal: bool = False
    """The run did not survive it."""
    spellings: Spellings = ()
    """For a request, each scheduler's name and how it is written there."""
