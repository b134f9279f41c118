"""The causes of a death. Each name is stored, as the `error.type` of the spans that were open and in reports.

A new cause is a line here, and a row in the table of `_recording/endings.py` that finds it.
"""

from typing import NamedTuple


class Wording(NamedTuple):
    title: str
    """Opens a report, as in "Out of memory in train/step"."""
    clause: str
    """Follows "the process" in the status of a span."""


CAUSES = {
    "killed": Wording("killed", "died"),
    "oom_killed": Wording("out of memory", "ran out of memory"),
    "limit_exceeded": Wording("stopped at a limit", "was stopped at a limit"),
}
