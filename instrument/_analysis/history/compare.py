"""A run against the earlier ones of its job."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
import statistics
from typing import Any, NamedTuple

from instrument import _settings
from instrument import _units as units
from instrument._analysis.advice import PastRun
from instrument._analysis.history import store
from instrument._analysis.history.digest import Digest
from instrument._analysis.line_changes import LineChange, compare, from_rows

# A run is compared with a few before it. The request looks further back, for large runs that come now and then.
_COMPARED, EARLIER_RUNS = 9, 29
_FEWEST_TO_COMPARE, _UNLIKE = 3, 1.5
# A line's change is worth naming from this many seconds, and this share of the run.
_LEAST_CHANGE, _LEAST_SHARE_OF_THE_RUN = 0.1, 0.03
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
    argument: str = ""
    """How to name this run on a command line."""

    @property
    def past(self) -> list[PastRun]:
        """What the earlier runs needed, the oldest first."""
        return [
            PastRun(run.id, run.needed_memory, run.needed_peak, run.needed_cores, run.needed_time, run.ran_out)
            for run in reversed(self.earlier)
        ]

    @property
    def usual(self) -> list[Digest]:
        """The earlier runs that this one is compared with."""
        return [run for run in self.earlier[:_COMPARED] if run.whole]

    @property
    def diff_command(self) -> str:
        return f"instrument diff --last {len(self.usual)} {shlex.quote(self.argument or self.own.id)}"

    def departures(self) -> dict[str, tuple[float, float]]:
        """The figures that are out of the ordinary, each with its usual value and this run's."""
        found = {}
        for field, (_, _, least) in _FIGURES.items() if self.own.whole else ():
            own, values = getattr(self.own, field), [value for run in self.usual if (value := getattr(run, field))]
            if own and len(values) >= _FEWEST_TO_COMPARE and not min(values) <= own <= max(values):
                median = statistics.median(values)
                if abs(own - median) >= least and max(own / median, median / own) > _UNLIKE:
                    found[field] = median, own
        return found

    def unlike(self) -> str | None:
        """One sentence, if this run is out of the ordinary."""
        parts = []
        for field, (usual, own) in self.departures().items():
            verb, show, _ = _FIGURES[field]
            parts.append(f"{verb} {show(own)} (usually {show(usual)})")
        return f"Unlike its last {len(self.usual)} runs, it {' and '.join(parts[:2])}." if parts else None

    def changed_lines(self) -> list[LineChange]:
        """Those whose time is notably not the usual, the largest change first."""
        own, *usual = (from_rows(run.lines, run.fingerprints, run.opening) for run in [self.own, *self.usual])
        changes = compare(usual, own)
        least = max(_LEAST_CHANGE, _LEAST_SHARE_OF_THE_RUN * (self.own.duration or 0.0))
        grown = [line for line in changes.lines if line.after - line.before >= max(least, changes.doubt)]
        shrunk = [line for line in changes.lines if line.before - line.after >= least]
        return sorted(grown + shrunk, key=lambda line: -abs(line.after - line.before))


def history_of(folder: str, own: Digest) -> History:
    earlier = [each.digest for each in itertools.islice(store.before(folder, own), EARLIER_RUNS)]
    return History(own, earlier, _argument_for(folder))


def _argument_for(folder: str) -> str:
    """An id finds a run only in the folder of runs that is in effect here. Any other run goes by its path."""
    runs, name = os.path.split(folder)
    if os.path.realpath(runs) == os.path.realpath(_settings.current().root):
        return name
    with contextlib.suppress(ValueError, OSError):
        return min(os.path.join(".", os.path.relpath(folder)), folder, key=len)
    return folder
