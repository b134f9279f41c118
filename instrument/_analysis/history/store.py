"""Finds the digests of the runs in a folder, and makes those that are missing."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from instrument._analysis import catalog
from instrument._analysis.curves import trace
from instrument._analysis.history import digest, job
from instrument._analysis.history.digest import Digest
from instrument._analysis.summary import summarize
from instrument._errors import InstrumentError
from instrument._journal import layout, summaries
from instrument._kernel import process as kernel
from instrument._recording import checkpoint
from instrument._recording.journal import Journal
from instrument._recording.run import Run
from instrument._recording.scan import bounds

_ENDED = ("finished", "failed", "killed")
# A host that has gone silent may only be cut off for a while.
_SILENT_FOR = 600
_CAUGHT_UP = 3


class Stored(NamedTuple):
    digest: Digest
    folder: str
    size: int | None
    """None once the size cap has removed the run, and only its summary is left."""


def _look(folder: str) -> tuple[int, int]:
    """The size of a run, and when it last gained anything that its summary depends on."""
    size = changed = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                size += (info := entry.stat()).st_size
                if entry.name.endswith((".seg", ".end", ".status")):
                    changed = max(changed, info.st_mtime_ns)
    return size, changed


def _saved(folder: str, changed: int) -> Digest | None:
    saved = layout.read_json(os.path.join(folder, layout.SUMMARY))
    fresh = type(saved.get("changed")) is int and saved["changed"] >= changed
    found = digest.parse(saved) if fresh else None
    return found and found._replace(id=os.path.basename(folder))


def _make(folder: str, changed: int) -> Digest:
    entry = catalog.describe(folder)
    brief = Digest(entry.id, entry.name, entry.tags, entry.status, entry.start_time, entry.duration, entry.processes)
    if entry.status not in _ENDED:
        return brief._replace(partial=True, job=job.keys_of_a_script(entry.script), attached=entry.attached)
    try:
        return _read_and_save(Run(folder), changed)
    except InstrumentError:
        return brief._replace(status="unreadable")


def _read_and_save(run: Run, changed: int) -> Digest:
    summary = summarize(run)
    made = digest.of(summary, trace(summary, run))
    silent = any(each.process.state == "dead" and not each.liveness.certain for each in summary.journals)
    live = any(each.process.state == "running" for each in summary.journals)
    if made.status in _ENDED and not live and not (silent and time.time() - changed / 1e9 < _SILENT_FOR):
        with contextlib.suppress(OSError):  # The folder may be another user's.
            layout.write_json(os.path.join(run.folder, layout.SUMMARY), made._asdict() | {"changed": changed})
    return made


def of_run(folder: str, name: str | None = None) -> Stored | None:
    """None if the run has another name than the one asked for."""
    size, changed = _look(folder)
    if (found := _saved(folder, changed)) is None:
        if name is not None and catalog.describe(folder).name != name:
            return None
        found = _make(folder, changed)
    return Stored(found, folder, size) if name in (None, found.name) else None


def newest_first(root: str, name: str | None = None, *, older_than: str | None = None) -> Iterator[Stored]:
    """The runs that are there, and then those of which only a summary is left."""
    folders = list(itertools.takewhile(lambda folder: folder != older_than, layout.runs(root)))
    yield from filter(None, (of_run(folder, name) for folder in reversed(folders)))
    for found in filter(None, map(digest.parse_of_removed_run, reversed(summaries.kept(root)))):
        if name in (None, found.name):
            yield Stored(found, os.path.join(root, found.id), None)


def before(folder: str, own: Digest) -> Iterator[Stored]:
    """The earlier runs of the job of the one in `folder`, the latest first."""
    if not own.name or own.job == []:
        return
    for each in newest_first(os.path.dirname(folder), own.name, older_than=folder):
        is_earlier = each.digest.start_time and each.digest.start_time < (own.start_time or 0)
        files = (function["file"] for function in each.digest.functions)
        is_a_namesake = each.digest.job is None and job.has_run_a_namesake(own.job, files)
        if is_earlier and job.is_the_same(own.job, each.digest.job) and not is_a_namesake:
            yield each


def leave_summaries(folder: str) -> None:
    """The sampler's last work. It also sees to the runs before this one, whose samplers may have died with them."""
    programs = (item for item in layout.journals(folder).items() if item[0].startswith(layout.PROGRAM))
    # The samplers of a thousand hosts must not each read the whole run. Its first reader makes the summary.
    if all(Journal(folder, *item).facts.pid_space == kernel.pid_space() for item in programs):
        for each in itertools.chain([folder], layout.runs(os.path.dirname(folder))[-1 - _CAUGHT_UP : -1]):
            _leave_summary(each)


def _leave_summary(folder: str) -> None:
    """In bounded memory, since the job may still be charged for it. What does not fit is left to the first reader."""
    _, changed = _look(folder)
    if _saved(folder, changed) is not None:
        return
    # To tell a run's status cheaply, all of its journals are held at once. With very many, the walk must tell.
    has_few_journals = len(layout.journals(folder)) <= (bounds.FOR_HELPERS.processes or 0)
    if has_few_journals and catalog.describe(folder).status not in _ENDED:
        return
    with contextlib.suppress(InstrumentError, bounds.TooManyMissed):
        _read_and_save(Run(folder, bounds.FOR_HELPERS), changed)
    checkpoint.forget()
    gc.collect()
