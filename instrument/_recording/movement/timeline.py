"""Joins the hosts' logs of movement. A run stood still only while all of its hosts did."""

from __future__ import annotations

from instrument._recording.movement.pauses import Movement


def look(folder: str) -> Movement:
    """For a run that is still going. The cost does not grow with its length."""
    return Movement(not_known="its movement was not recorded")
