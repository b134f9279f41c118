"""How fast the job's cores were during each path, from the readings of `_sampler/speed.py`."""

from __future__ import annotations

import bisect
import itertools
from typing import Any, NamedTuple

from instrument._analysis.curves import Curves
from instrument._analysis.summary import Node, Summary


class Speed(NamedTuple):
    rounds: float
    """Millions of rounds of the sampler's work in a second."""
    unit: str
    """Speeds can be compared only if this is the same."""


def as_json(speed: Speed | None) -> dict[str, Any]:
    """The fields that a path has for it in `report --json`, and in a summary."""
    return {"cpu_speed": speed and speed.rounds, "cpu_speed_unit": speed and speed.unit}


def by_path(summary: Summary, curves: Curves) -> dict[Node, Speed]:
    """The mean from each path's first call to its last. A path during which nothing computed has none."""
    measured = [each for each in curves.allocations if each.speed_unit is not None]
    units = {f"{each.speed_unit:08x}" for each in measured}
    if len(units) != 1:
        return {}
    (unit,) = units
    bins = sorted({at for each in measured for at in each.speed_readings})
    readings = [0.0, *itertools.accumulate(sum(each.speed_readings.get(at, 0.0) for each in measured) for at in bins)]
    sums = [0.0, *itertools.accumulate(sum(each.speed_sums.get(at, 0.0) for each in measured) for at in bins)]
    zero, found = summary.start_time or 0, {}
    for node in summary.root.walk():
        start = bisect.bisect_left(bins, int((node.first_start - zero) / 1e9 / curves.step))
        end = max(start, bisect.bisect_right(bins, int((node.last_end - zero) / 1e9 / curves.step)))
        if readings[end] > readings[start] and sums[end] > sums[start]:
            found[node] = Speed((sums[end] - sums[start]) / (readings[end] - readings[start]), unit)
    return found


def seconds_lost(computing: float | None, speed: float | None, usual_speed: float | None, exponent: float) -> float:
    """How much sooner these seconds of computing would have ended at the usual speed. Negative if later.

    `exponent` is one end of their `Sensitivity`.
    """
    if not computing or not speed or not usual_speed or speed < 0 or usual_speed < 0:
        return 0.0
    return computing * (1 - float((speed / usual_speed) ** exponent))
