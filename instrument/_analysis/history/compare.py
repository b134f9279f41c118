"""A run against the earlier ones of its job."""

from __future__ import annotations

import itertools
import statistics
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis.advice import PastRun
from instrument._analysis.history import store
from instrument._analysis.history.digest import Digest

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
