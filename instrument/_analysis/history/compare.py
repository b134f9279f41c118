"""A run against the earlier ones of its name."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis.advice import PastRun
from instrument._analysis.curves import trace
from instrument._analysis.gate import Side
from instrument._analysis.history import digest, store
from instrument._analysis.history.digest import Digest
from instrument._analysis.history.store import Stored
from instrument._analysis.summary import summarize
from instrument._errors import InstrumentError
from instrument._recording.run import Run

# A run is compared with a few before it. The request looks further back, for large runs that come now and then.
_COMPARED, EARLIER_RUNS = 9, 29
_FEWEST_TO_COMPARE, _UNLIKE = 3, 1.5
# For each figure: how it is said and written, and the least difference that is worth a remark.
_FIGURES: dict[str, tuple[str, Any, float]] = {
    "duration": ("took", units.duration, 1.0),
    "peak_memory": ("peaked at", units.size, 64 << 20),
    "cpu_time": ("used CPU for", units.duration, 1.0),
}


class History(NamedTuple):
    own: Digest
    earlier: list[Digest]
    """The latest comes first."""

    @property
    def past(self) -> list[PastRun]:
        """What the earlier runs needed, the oldest first."""
        return [
            PastRun(run.id, run.needed_memory, run.needed_peak, run.needed_cores, run.needed_time, run.ran_out)
            for run in reversed(self.earlier)
        ]

    def unlike(self) -> str | None:
        """One sentence, if this run is out of the ordinary."""
        usual, parts = [run for run in self.earlier[:_COMPARED] if run.whole], []
        for field, (verb, show, least) in _FIGURES.items() if self.own.whole else ():
            own, values = getattr(self.own, field), [value for run in usual if (value := getattr(run, field))]
            if own and len(values) >= _FEWEST_TO_COMPARE and not min(values) <= own <= max(values):
                median = statistics.median(values)
                if abs(own - median) >= least and max(own / median, median / own) > _UNLIKE:
                    parts.append(f"{verb} {show(own)} (usually {show(median)})")
        if not parts:
            return None
        return (
            f"Unlike its last {len(usual)} runs, it {' and '.join(parts[:2])}. See: instrument diff --last {len(usual)}"
        )


def history_of(folder: str, own: Digest) -> History:
    return History(own, [each.digest for each in itertools.islice(store.before(folder, own), EARLIER_RUNS)])


def baseline(folder: str, count: int) -> tuple[Side, int]:
    """The median of a run's `count` finished predecessors, and how many there were."""
    own = stored.digest if (stored := store.of_run(folder)) else Digest("")
    usable = (each for each in store.before(folder, own) if each.digest.whole and digest.comparable(each.digest))
    runs = list(map(_with_all_paths, itertools.islice(usable, count)))
    if not runs:
        raise InstrumentError(
            f"no earlier run named {own.name!r} has finished, so there is nothing to compare {own.id} with. "
            "List the runs with: instrument runs"
        )
    cut = [f"lacks the shorter paths of {run.id}, of which only a summary is left" for run in runs if not run.all_paths]
    name = f"the median of {len(runs)} runs named {own.name}" if len(runs) > 1 else runs[0].id
    spans = _medians((run.spans for run in runs), ("path",))
    # A function that a run lacks took next to no time in it.
    functions = _medians((run.functions for run in runs), ("name", "file", "call"), least=(len(runs) + 1) // 2)
    return Side(name, spans, tuple(cut[:1]), tuple(functions)), len(runs)


def _with_all_paths(stored: Stored) -> Digest:
    if stored.digest.all_paths or stored.size is None:
        return stored.digest
    summary = summarize(run := Run(stored.folder))
    return digest.of(summary, trace(summary, run), None)


def _medians(tables: Iterable[list[Any]], keys: Sequence[str], least: int = 1) -> list[dict[str, Any]]:
    """One row for each key that `least` of the tables have."""
    alike: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in itertools.chain.from_iterable(tables):
        if isinstance(row, dict):
            alike[repr([row.get(key) for key in keys])].append(row)
    return [_median(rows) for rows in alike.values() if len(rows) >= least]


def _median(rows: list[dict[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in {key: None for row in rows for key in row}:
        values = [row[key] for row in rows if row.get(key) is not None]
        if values and all(isinstance(value, dict) for value in values):
            found[key] = _median(values)
        elif values and key != "line" and all(type(value) in (int, float) for value in values):
            found[key] = statistics.median(values)
        else:
            found[key] = next(iter(values), None)
    return found
