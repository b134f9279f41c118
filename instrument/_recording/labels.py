"""A run's name, tags and script, from those that its processes recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from instrument._journal.model import Process, facts_of
from instrument._settings import parse_tags


class Labels(NamedTuple):
    name: str | None
    tags: dict[str, str]


class Script(NamedTuple):
    """As `_context/script.py` recorded it. With no paths, the run is of no script."""

    paths: list[str]
    name: str | None
    installed: bool


def _by_start(processes: Iterable[Process]) -> list[Process]:
    return sorted(processes, key=lambda process: (process.start_time or 1 << 63, process.pid or 0))


def script_of(processes: Iterable[Process]) -> Script | None:
    """Of the earliest process that is no engine's worker. None in a recording of the first release."""
    first = min(_by_start(processes), key=lambda process: process.worker is not None, default=None)
    stored = facts_of(first).script if first else None
    if stored is None:
        return None
    paths, name = stored.get("paths"), stored.get("name")
    return Script(
        [path for path in paths if isinstance(path, str)] if isinstance(paths, list) else [],
        name.encode(errors="backslashreplace").decode() if isinstance(name, str) else None,
        stored.get("installed") is True,
    )


def of(processes: Iterable[Process]) -> Labels:
    """The earliest program decides. `instrument run` comes last, since `configure()` beats its flags."""
    by_start = _by_start(processes)
    deciding = sorted(map(facts_of, by_start), key=lambda facts: bool(facts.wrapper))
    tags: dict[str, str] = {}
    for text in reversed(dict.fromkeys(facts.tags for facts in deciding if facts.tags)):
        with contextlib.suppress(ValueError):  # Only a foreign recording has such tags.
            tags |= parse_tags(text)
    given = next((facts.run_name for facts in deciding if facts.run_name), None)
    if given or not by_start:
        return Labels(given, tags)
    # `instrument run` has its command's name, which may be that of a launcher.
    script = script_of(by_start) if facts_of(by_start[0]).wrapper else None
    return Labels((script and script.name) or by_start[0].name, tags)
