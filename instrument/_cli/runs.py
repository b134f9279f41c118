"""`instrument runs`"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from typing import Any

from rich.text import Text

from instrument import _settings
from instrument import _units as units
from instrument._analysis.history import job, store
from instrument._analysis.history.digest import Digest
from instrument._analysis.history.store import Stored
from instrument._cli import _arguments
from instrument._findings.cells import shorten
from instrument._journal import retention
from instrument._units import plural, printable
from instrument._views.progress import progress_bar
from instrument._views.screen import Cell, Screen

_STYLES = {"running": "green", "failed": "red", "killed": "red"}
_FIELDS = ("name", "tags", "status", "start_time", "duration", "processes", "peak_memory", "cpu_time", "partial")
_MARKS = ("attached", "stalled_for", "stopped_for")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", type=_arguments.checked(_settings.parse_name), help="only the runs with this name")
    _arguments.add_tags(parser, "only the runs with this tag; may be repeated")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    root, runs = _settings.current().root, []
    with progress_bar("Reading") as progress:
        for count, each in enumerate(store.newest_first(root, args.name)):
            progress(count, None)
            if each.digest.tags.items() >= set(args.tag):
                runs.append(each)
    runs.reverse()
    dropped = retention.dropped_runs(root)
    if args.json:
        print(json.dumps({"version": 1, "dropped": dropped, "runs": list(map(_as_json, runs))}, indent=1))
        return 0
    screen = Screen(sys.stdout)
    if runs:
        _show(runs, screen)
    elif args.name or args.tag:
        screen.paragraph(
            f"No run in {printable(root)} has that name and those tags. See them all with: instrument runs"
        )
    else:
        screen.paragraph(f"No runs in {printable(root)}. Make one with: instrument run your_script.py")
    if dropped:
        left = " Only the summary is left of those marked *." * any(each.size is None for each in runs)
        screen.paragraph(f"{plural(dropped, 'older run')} dropped to keep under INSTRUMENT_MAX_SIZE.{left}", "dim")
    return 0


def _as_json(run: Stored) -> dict[str, Any]:
    figures = {name: getattr(run.digest, name) for name in (*_FIELDS, *_MARKS)}
    figures["script"] = job.script_of(run.digest.job)
    return {"id": run.digest.id, "path": run.folder, **figures, "size": run.size or 0, "removed": run.size is None}


def _show(runs: list[Stored], screen: Screen) -> None:
    room = screen.width - 44 - max(len(each.digest.id) for each in runs)
    # An id that we made holds the time already.
    started = room >= 24 or not all(each.digest.id[:8].isdecimal() for each in runs)
    rows: list[list[Cell]] = []
    notes = []
    names = _names([each.digest for each in runs])
    for run, _, size in runs:
        at_least = "≥" * (run.partial and run.peak_memory is not None)
        when = time.strftime("%m-%d %H:%M", time.localtime(run.start_time)) if run.start_time else units.UNKNOWN
        rows.append(
            [
                printable(run.id) + " *" * (size is None),
                shorten(printable(names[run.id]), max(12, room - 11 * started)),
                Text(run.status, _STYLES.get(run.status, "")),
                *[when] * started,
                units.duration(run.duration),
                units.duration(run.cpu_time),
                at_least + units.size(run.peak_memory),
            ]
        )
        note = printable(_note(run))
        notes.append(Text("  " + shorten(note, screen.width - 2), "dim") if note else None)
    headings = ["run", "name", "status", *["started"] * started, "took", "CPU", "peak memory"]
    screen.table(headings, rows, left=3 + started, shrink=False, below=notes)


def _note(run: Digest) -> str:
    """The line below a run's row."""
    parts = []
    if run.attached:
        parts.append("attached to a running job")
    if run.stalled_for is not None:
        parts.append(f"nothing moved for its last {units.duration(run.stalled_for)}")
    if run.stopped_for:
        parts.append(run.stopped_for)
    if run.tags:
        parts.append(", ".join(f"{key}={value}" for key, value in run.tags.items()))
    return " · ".join(parts)


def _names(runs: list[Digest]) -> dict[str, str]:
    """By id. Different scripts with one name get as much of their paths as tells them apart: `vision/train.py`."""
    names = {run.id: run.name or units.UNKNOWN for run in runs}
    namesakes = defaultdict(list)
    for run in runs:
        if script := job.script_of(run.job):
            namesakes[run.name].append((run, script))
    for group in namesakes.values():
        if all(job.is_the_same(run.job, group[0][0].job) for run, _ in group):
            continue
        scripts = {script for _, script in group}
        ends = {script: _distinct_end(script, scripts - {script}) for script in scripts}
        names |= {run.id: ends[script] for run, script in group}
    return names


def _distinct_end(path: str, others: set[str]) -> str:
    parts = path.split(os.sep)
    for count in range(2, len(parts)):
        end = os.sep.join(parts[-count:])
        if not any(other.endswith(os.sep + end) for other in others):
            return end
    return path
