"""What became of a batch."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    kind: Literal["accepted", "retry", "too_large", "unsupported", "rejected"]
    reason: str = ""
    """Safe to print: never a header, nor the path or credentials of a URL."""
    retry_after: float | None = None
    refused: int = 0
    """Items of an accepted batch that the backend did not keep."""
    down: bool = False
    """Nothing is listening, so there is no point in waiting at exit."""
    size: int = 0
    """The bytes of a request that was too large."""


ACCEPTED = Outcome("accepted")
