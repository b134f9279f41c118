"""The samplers' records. Those of segments that the size cap took are there too, thinned so as to keep their peaks.

A fold keeps whole samples. Their counters are running totals, so fewer of them give the same sums and coarser rates.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from instrument._journal import layout, model
from instrument._journal.model import SAMPLE_NUMBERS, Reading, Sample
from instrument._recording import checkpoint
from instrument._recording.clocks import Shifts
from instrument._recording.journal import Journal, journals
from instrument._recording.stacks import reader as stack_reader

_Row = list[Any]
"""The segment, the time and the series; then a sample's numbers, or a reading's kind, host and values."""
_Key = Callable[[_Row], float]
_NUMBERS_AT = 3
_AT = {name: at for at, name in enumerate(SAMPLE_NUMBERS, _NUMBERS_AT)}
_READING = "reading "
# Beyond this many series, they share the room.
_SERIES_WITH_ALL_BINS = 4
_RETIRED = "retired"
# The folded rows of the samplers' journals that are gone are kept together, under a name that no journal has.
_GONE = f"{layout.SAMPLER}-gone"


class Thinning(NamedTuple):
    bins: int
    processes: Container[str] | None = None
    """Those whose samples are a series of their own, if not all. The rest are thinned as one, for their peaks."""


def read(folder: str, shifts: Shifts | None, problems: dict[str, None] | None = None) -> Iterator[Sample | Reading]:
    """Each sampler's in order."""
    folded: dict[str, Any] = {}
    with contextlib.suppress(checkpoint.Unusable):  # A walk reports it.
        folded = saved.samples if (saved := checkpoint.load(folder)) else {}
    samplers = {journal.name: journal for journal in journals(folder, layout.SAMPLER, shifts=shifts)}
    for name in sorted(folded.keys() - samplers.keys()):
        yield from _restore(folded[name], None)
    for name, journal in samplers.items():
        if not stack_reader.is_stack_journal(journal):
            yield from _restore(folded.get(name), journal.segments[0])
            yield from (item for item in journal.read() if isinstance(item, Sample | Reading))
            if problems is not None:
                problems.update(dict.fromkeys(journal.problems))


def _restore(folded: Any, first_segment: int | None) -> Iterator[Sample | Reading]:
    with contextlib.suppress(*checkpoint.DAMAGE):
        for segment, time, series, *rest in folded["rows"] if folded else ():
            if first_segment is not None and segment >= first_segment:
                continue
            if series.startswith(_READING):
                kind, host, values = rest
                host = None if host is None else checkpoint.text(host)
                yield Reading("gpu" if kind == "gpu" else "host", host, checkpoint.whole(time), dict(values))
            else:
                numbers = [None if n is None or not abs(n) < 1e30 else n for n in rest]
                yield model.sample_from_numbers(series, checkpoint.whole(time), numbers)


def are_lost(samplers: Iterable[Journal], folded: dict[str, Any]) -> bool:
    """Whether the size cap took samples that had not been folded."""
    skipped = (each.segments[0] > folded.get(each.name, {}).get("next", 1) for each in samplers)
    return any(skipped) or any(each["lost"] for each in folded.values())


def fold(samplers: list[Journal], before: dict[str, Any], thinning: Thinning) -> dict[str, Any]:
    """Add the finished segments. For each journal: its `rows`, its `next` segment, and whether it `lost` any."""
    after = {}
    present = {journal.name for journal in samplers}
    if gone := [each for name, each in before.items() if name not in present]:
        together = sorted(([0, *row[1:]] for each in gone for row in each["rows"]), key=lambda row: row[1])
        after[_GONE] = {"rows": thin(together, *thinning), "next": 1, "lost": any(each["lost"] for each in gone)}
    for journal in samplers:
        known = before.get(journal.name) or {"rows": [], "next": 1, "lost": False}
        rows, following, lost = list(known["rows"]), known["next"], known["lost"]
        finished = journal.segments if journal.judge() == "dead" else journal.segments[:-1]
        for number in (number for number in finished if number >= known["next"]):
            rows += filter(None, (_row(number, item) for item in journal.read_segments([number])))
            lost, following = lost or number > following or journal.incomplete, number + 1
            rows = thin(rows, *thinning)
        after[journal.name] = {"rows": rows, "next": following, "lost": lost}
    return after


def _row(segment: int, item: object) -> _Row | None:
    if isinstance(item, Sample):
        return [segment, item.time, item.process_id, *model.sample_numbers(item)]
    if isinstance(item, Reading):
        return [
            segment,
            item.time,
            f"{_READING}{item.kind} {item.values.get('uuid')}",
            item.kind,
            item.host,
            item.values,
        ]
    return None


def thinner(folded: dict[str, Any], thinning: Thinning) -> dict[str, Any]:
    return {name: each | {"rows": thin(each["rows"], *thinning)} for name, each in folded.items()}


def thin(rows: list[_Row], bins: int, processes: Container[str] | None = None) -> list[_Row]:
    """The width of a bin is a power of two, so thinning again keeps the same rows, or fewer."""
    series: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        name = row[2]
        is_apart = processes is None or name in processes or name.startswith(_READING)
        series[name if is_apart else _RETIRED].append(row)
    length = max((row[1] for row in rows), default=0) - min((row[1] for row in rows), default=0)
    bins = max(1, bins * _SERIES_WITH_ALL_BINS // max(_SERIES_WITH_ALL_BINS, len(series)))
    width = (length // bins).bit_length()
    kept = []
    for name, own in series.items():
        kept += _thin_readings(own, width) if name.startswith(_READING) else _thin_samples(own, width)
    return sorted(kept, key=lambda row: row[:2])


def _number(*names: str) -> _Key:
    places = [_AT[name] for name in names]
    return lambda row: sum(row[at] or 0 for at in places if at < len(row))


_MEMORY, _CHARGE, _WAIT = _number("memory"), _number("charged_memory", "charged_spike"), _number("cpu_wait")
_PEAKS = [_CHARGE, *(_number(name) for name in SAMPLE_NUMBERS if name.endswith(("memory", "children", "threads")))]


def _choose(rows: list[_Row], width: int, in_bin: Iterable[_Key], overall: Iterable[_Key]) -> set[int]:
    """The ids of the first row, of each bin's last, and of the highest by each key. The latest wins a tie."""
    bins: dict[int, list[_Row]] = defaultdict(list)
    for row in reversed(rows):
        bins[row[1] >> width].append(row)
    chosen = [rows[0], *(max(reversed(rows), key=key) for key in overall)]
    for own in bins.values():
        chosen += [own[0], *(max(own, key=key) for key in in_bin)] if len(own) > 1 else own
    return set(map(id, chosen))


def _thin_samples(rows: list[_Row], width: int) -> list[_Row]:
    chosen = _choose(rows, width, (_MEMORY, _CHARGE, _WAIT), _PEAKS)
    return [row for row in rows if id(row) in chosen]


def _value(key: str) -> _Key:
    return lambda row: value if type(value := row[-1].get(key)) in (int, float) and abs(value) < 1e30 else 0


def _thin_readings(rows: list[_Row], width: int) -> list[_Row]:
    """A GPU's utilization is a rate, so a reading that stays takes the mean since the one before."""
    chosen, utilization = _choose(rows, width, [_value("memory_used")], ()), _value("utilization")
    kept, busy = [rows[0]], 0.0
    for before, row in pairwise(rows):
        busy += utilization(row) * (row[1] - before[1])
        if id(row) in chosen:
            if row[-1].get("utilization") is not None and row[1] > kept[-1][1]:
                row = [*row[:-1], row[-1] | {"utilization": busy / (row[1] - kept[-1][1])}]
            kept.append(row)
            busy = 0.0
    return kept
