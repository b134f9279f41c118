"""A run against the earlier ones of its name."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis.advice.request import Need
from instrument._analysis.advice.wording import amounts
from instrument._analysis.curves import trace
from instrument._analysis.gate import Side
from instrument._analysis.history import digest, store
from instrument._analysis.history.digest import Digest
from instrument._analysis.history.store import Stored
from instrument._analysis.summary import summarize
from instrument._errors import InstrumentError
from instrument._recording.run import Run

_LAST = 10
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
    """With `own`, the last ten runs of its name. The latest comes first."""

    def cover(self, needed: Need) -> Need:
        """Raise a request to the largest that any of the runs needed."""
        if needed.memory is None or needed.guess:
            return needed
        # A run that was killed for memory gives only a guess, which a later run that finished has put right.
        known = [run for run in self.earlier if run.needed_memory and not run.ran_out]
        largest = max(known, key=lambda run: run.needed_memory or 0, default=self.own)
        memory = max(needed.memory, largest.needed_memory or 0)
        cores = max(filter(None, [needed.cores, *(run.needed_cores for run in known)]), default=None)
        figures = {**needed.figures, "own_memory": needed.memory, "own_cores": needed.cores, "runs": len(known) + 1}
        evidence = needed.evidence
        if failed := sum(run.ran_out and (run.needed_memory or 0) / 2 >= memory for run in self.earlier):
            evidence += f" {units.plural(failed, 'earlier run')} of this name ran out of memory with at least as much."
        if (memory, cores or 1) == (needed.memory, needed.cores or 1):
            return needed._replace(figures=figures, evidence=evidence)
        which = f" ({largest.id})" if memory > needed.memory else ""
        return needed._replace(
            memory=memory,
            cores=cores,
            evidence=f"That covers the largest of the last {len(known) + 1} runs named {self.own.name}{which}. "
            f"This run alone needs {amounts(needed.memory, needed.cores)}. {evidence}",
            trivial=needed.trivial and memory < 2 * needed.memory and cores == needed.cores,
            figures=figures,
        )

    def unlike(self) -> str | None:
        """One sentence, if this run is out of the ordinary."""
        usual, parts = [run for run in self.earlier if run.whole], []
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
    return History(own, [each.digest for each in itertools.islice(store.before(folder, own), _LAST - 1)])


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
