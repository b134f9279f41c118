"""A loop that mostly waits for its PyTorch `DataLoader`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.advice.wording import Advice, short
from instrument._analysis.summary import Summary
from instrument._recording.stacks.places import MAIN, Place
from instrument._recording.stacks.profile import Weighted, profile
from instrument._stacks import origin

_LEAST_TIME, _LEAST_SHARE = 1.0, 0.5
# These only pass batches on, so the loop is further out.
_ITERATORS = {"__next__", "__iter__", "_next_data", "<genexpr>"}

Function = tuple[str, str, int]


def _in_loader(place: Place, *names: str) -> int | None:
    """The index of the outermost frame of PyTorch's data loading that has one of these names."""
    found = [at for at, frame in enumerate(place.frames) if frame[0] in names and "torch/utils/data/" in frame[1]]
    return found[-1] if found else None


def _loop(place: Place) -> Function | None:
    """If it is getting a batch: the user's function that holds the loop, or else the library's."""
    if place.role != MAIN or (at := _in_loader(place, "__next__", "__iter__")) is None:
        return None
    outer = [frame for frame in place.frames[at:] if frame[0] not in _ITERATORS]
    frame = next((frame for frame in outer if origin.library(frame[1]) is None), outer[-1] if outer else None)
    return frame and (frame[0], frame[1], frame[3])


def _runs(place: Place, function: Function) -> bool:
    """A script's imports are no part of its loop."""
    importing = any(origin.library(frame[1]) == "importlib" for frame in place.frames)
    return place.role == MAIN and not importing and any((f[0], f[1], f[3]) == function for f in place.frames)


def input_bound(summary: Summary) -> Iterator[Advice]:
    samples = functions.of(summary).samples
    waits: dict[Function, list[Weighted]] = defaultdict(list)
    for sample in samples:
        if loop := _loop(sample.place):
            waits[loop].append(sample)
    if not waits:
        return
    loop = max(waits, key=lambda each: sum(sample.wall for sample in waits[each]))
    waited = sum(sample.wall for sample in waits[loop])
    total = max(waited, sum(sample.wall for sample in samples if _runs(sample.place, loop)))
    if waited < _LEAST_TIME or waited < _LEAST_SHARE * total:
        return
    fetching = [sample for sample in samples if _in_loader(sample.place, "fetch") is not None]
    workers = [sample._replace(in_span=True) for sample in fetching if sample.place.role != MAIN]
    inline = [sample for sample in waits[loop] if _in_loader(sample.place, "fetch") is not None]
    alone = sum(sample.wall for sample in inline) > waited / 2
    loading = profile(inline if alone else workers, one_thread=True)
    headline = f"The loop in {short(loop[0])} waits for its DataLoader {waited / total:.0%} of the time."
    evidence = f"Getting batches took {units.duration(waited)} of {units.duration(total)}."
    figures: dict[str, object] = {"wait_time": waited, "share": waited / total, "function": None}
    if loading.time:
        hottest = loading.lines[0]
        where = f"{short(hottest.name)} ({hottest.file.rpartition('/')[2]}:{hottest.line})"
        headline += f" Speed up {where}, or {'set' if alone else 'raise'} num_workers."
        whose = "that, with no workers," if alone else "the workers' loading,"
        evidence += f" Of {whose} {hottest.self_time / loading.time:.0%} was on that line."
        figures["function"] = {"name": hottest.name, "file": hottest.file, "line": hottest.line}
    else:
        headline += " Raise num_workers, or keep the workers with persistent_workers=True."
    yield Advice("input_bound", headline, evidence, figures=figures)
