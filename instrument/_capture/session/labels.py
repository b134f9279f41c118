"""What the user calls a run: its name and tags, and a warning if its id is that of a run that has ended."""

from __future__ import annotations

from typing import TYPE_CHECKING

from instrument._capture.session import root_process
from instrument._guard import warn_once
from instrument._journal import layout
from instrument._real import os
from instrument._secrets import mask
from instrument._settings import Settings, variable

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

# Every process of a large run must not read the journals of all the others.
_MOST_JUDGED = 16


def record(recorder: Recorder, settings: Settings) -> None:
    """Record the name and tags of `settings`, unless those settings are for another run."""
    labels = {"run_name": settings.name and mask(settings.name), "tags": settings.tags}
    new = {key: value for key, value in labels.items() if value and value != recorder.facts.get(key)}
    if new and (settings.dir, settings.run_id) == (recorder.settings.dir, recorder.settings.run_id):
        recorder.learn(**new)


def warn_if_reused(settings: Settings, folder: str) -> None:
    """Call it before this process has a journal in `folder`."""
    # A worker or a subprocess may well start after the others have gone.
    if settings.run_id is None or variable("TRACEPARENT") or root_process.is_worker() or not _has_ended(folder):
        return
    warn_once(
        "run id",
        f"run {os.path.basename(folder)} has already ended, and this process is added to its totals. For separate "
        "runs that are compared with each other, set INSTRUMENT_NAME in place of INSTRUMENT_RUN_ID.",
    )


def _has_ended(folder: str) -> bool:
    programs = {name: numbers for name, numbers in layout.journals(folder).items() if name.startswith(layout.PROGRAM)}
    if not 0 < len(programs) <= _MOST_JUDGED:
        return os.path.exists(os.path.join(folder, layout.SUMMARY))
    from instrument._recording.journal import Journal

    found = (Journal(folder, name, numbers) for name, numbers in programs.items())
    return all(each.judge() == "dead" or each.skim().process.state == "exited" for each in found)
