"""One thing that a report tells its reader."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis.advice.wording import Spellings


class Kind(enum.Enum):
    """What a finding is about. `ranking.py` says what that means for its place in the report."""

    ENDING = "what ended the run, or one of its processes"
    STALL = "a stretch in which nothing moved"
    CAUSE = "why part of the run took as long as it did"
    ANSWER = "the line or program that took most time"
    UNUSUAL = "how the run differs from its history"
    RISK = "what may end a later run, such as memory that keeps growing"
    REQUEST = "what to ask a scheduler or an engine for"
    ADVICE = "something else to change"
    HANDLED = "a failure that the run survived"
    LINES = "the lines behind a span's time, or behind growing memory"
    CAVEAT = "something that the figures leave out, and that may change the answer"
    NOTE = "something about the recording that does not change the answer"


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str


class Finding(NamedTuple):
    """All of its text is plain, and safe to print."""

    kind: Kind
    title: str
    """What was found, in one sentence."""
    evidence: Sequence[str] = ()
    """What shows it, in a few short lines."""
    fatal: bool = False
    """The run did not survive it."""
    remedy: str = ""
    """What to do about it, where we know."""
    share: float = 0.0
    """How much of the run's wall clock it explains, from 0 to 1."""
    background: Sequence[str] = ()
    """Further evidence, for a reader who asks: `--full` prints it."""
    spellings: Spellings = ()
    """For a request, each scheduler's name and how it is written there."""
    scheduler: str = ""
    """Which of those the job ran under, if that is known."""
    lines: Sequence[SourceLine] = ()
    """The lines of code that it names."""
    is_in_a_library: bool = False
    """It names a line that is not the user's."""

    @property
    def spelling(self) -> str:
        """The request as the job's own scheduler takes it, or ""."""
        return dict(self.spellings).get(self.scheduler, "")
