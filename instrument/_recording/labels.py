"""A run's name and tags, from those that its processes recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from instrument._journal.model import Process, facts_of
from instrument._settings import parse_tags


class Labels(NamedTuple):
    name: str | None
    tags: dict[str, str]


def of(processes: Iterable[Process]) -> Labels:
    """The earliest program decides. `instrument run` comes last, since `configure()` beats its flags."""
    by_start = sorted(processes, key=lambda process: (process.start_time or 1 << 63, process.pid or 0))
    deciding = sorted(map(facts_of, by_start), key=lambda facts: bool(facts.wrapper))
    tags: dict[str, str] = {}
    for text in reversed(dict.fromkeys(facts.tags for facts in deciding if facts.tags)):
        with contextlib.suppress(ValueError):  # Only a foreign recording has such tags.
            tags |= parse_tags(text)
    given = next((facts.run_name for facts in deciding if facts.run_name), None)
    return Labels(given or (by_start[0].name if by_start else None), tags)
