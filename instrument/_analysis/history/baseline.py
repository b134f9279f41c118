"""The median of a run's predecessors, as one side of a comparison."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from instrument._analysis import context, diff, line_changes
from instrument._analysis.curves import trace
from instrument._analysis.gate import Side
from instrument._analysis.history import digest, job, store
from instrument._analysis.history.digest import Digest
from instrument._analysis.history.store import Stored
from instrument._analysis.summary import summarize
from instrument._errors import InstrumentError
from instrument._recording.run import Run

_Row = dict[str, Any]


def baseline(folder: str, count: int, tags: Mapping[str, str]) -> Side:
    """Of the last `count` that finished and have these tags, or of as many as there are."""
    own = stored.digest if (stored := store.of_run(folder)) else Digest("")
    tagged = (each for each in store.before(folder, own) if each.digest.tags.items() >= tags.items())
    usable = (each for each in tagged if each.digest.whole and digest.comparable(each.digest))
    runs = tuple(map(_side, itertools.islice(usable, count)))
    if not runs:
        raise InstrumentError(_why_none(own, tags))
    name = f"the median of {len(runs)} runs named {own.name}" if len(runs) > 1 else runs[0].name
    spans = list(map(_median_of_a_path, _alike((run.spans for run in runs), ("path",))))
    # A function that a run lacks took next to no time in it.
    functions = _alike((run.functions for run in runs), ("name", "file", "call"))
    usual_functions = tuple(_median(rows) for rows in functions if 2 * len(rows) >= len(runs))
    flaws = next(filter(None, (run.flaws for run in runs)), ())
    return Side(name, spans, flaws, usual_functions, runs=runs)


def _why_none(own: Digest, tags: Mapping[str, str]) -> str:
    if own.job == [] and not own.partial:
        return (
            f"{own.id} has no history: it ran {own.name!r}, whose arguments decide what the job is, and those are not "
            "recorded. Give the job's runs a name, with --name or INSTRUMENT_NAME"
        )
    which = " of the same script" if job.is_a_script(own.job) else ""
    if tags:
        which += " with " + " and ".join(f"{key}={value}" for key, value in tags.items())
    return (
        f"no earlier run named {own.name!r}{which} has finished, so there is nothing to compare {own.id} with. "
        "List the runs with: instrument runs"
    )


def _side(stored: Stored) -> Side:
    run = _with_all_paths(stored)
    flaws = () if run.all_paths else (f"lacks the shorter paths of {run.id}, of which only a summary is left",)
    around = None
    if run.context is not None:
        around = context.from_json(run.context)._replace(tags=run.tags, installed=context.installed_in(stored.folder))
    lines = line_changes.from_rows(run.lines, run.fingerprints, run.opening)
    return Side(run.id, run.spans, flaws, tuple(run.functions), lines, around)


def _with_all_paths(stored: Stored) -> Digest:
    if stored.digest.all_paths or stored.size is None:
        return stored.digest
    summary = summarize(run := Run(stored.folder))
    return digest.of(summary, trace(summary, run), None)


def _alike(tables: Iterable[Sequence[_Row]], keys: Sequence[str]) -> Iterable[list[_Row]]:
    """The rows of all the tables, grouped by their keys."""
    found: dict[str, list[_Row]] = defaultdict(list)
    for row in itertools.chain.from_iterable(tables):
        found[repr([row.get(key) for key in keys])].append(row)
    return found.values()


def _median_of_a_path(rows: list[_Row]) -> _Row:
    """Figures that belong together are not taken apart: the median of a difference is no difference of medians."""
    found = _median(rows)
    if "cpu_wait" in found:
        own_time = statistics.median(row["total_time"] - (row.get("cpu_wait") or 0.0) for row in rows)
        found["cpu_wait"] = max(0.0, found["total_time"] - own_time)
    if "cpu_speed" in found:
        comparable = (row for row in rows if row.get("cpu_speed_unit") == found.get("cpu_speed_unit"))
        found["cpu_speed"] = statistics.median(row.get("cpu_speed") or 0.0 for row in comparable)
    tasks = [row for row in rows if diff.value_of(row, "memory") is not None]
    if tasks:
        found["usage"]["peak_exact"] = all(row["usage"].get("peak_exact") is not False for row in tasks)
        highest = (row["usage"]["peak_memory"] + diff.hidden_memory(row) for row in tasks)
        found["peak_at_most"] = statistics.median(highest)
    return found


def _median(rows: list[_Row]) -> _Row:
    found: _Row = {}
    for key in {key: None for row in rows for key in row}:
        values = [row[key] for row in rows if row.get(key) is not None]
        if values and all(isinstance(value, dict) for value in values):
            found[key] = _median(values)
        elif values and key != "line" and all(type(value) in (int, float) for value in values):
            found[key] = statistics.median(values)
        else:
            found[key] = next(iter(values), None)
    return found
