"""A loop that mostly waits for its PyTorch `DataLoader`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.advice import forks
from instrument._analysis.advice.wording import Advice, function_at, share_of_the_run, short
from instrument._analysis.summary import Summary
from instrument._recording.stacks.places import MAIN, Place
from instrument._recording.stacks.profile import Weighted
from instrument._remote.states import State
from instrument._stacks import origin

_LEAST_TIME, _LEAST_SHARE = 1.0, 0.5
# Workers that spend this share of their loading in the queue for a CPU have all that they can get.
_SHORT_OF_CORES = 0.25
# These only pass batches on, so the loop is further out.
_ITERATORS = {"__next__", "__iter__", "_next_data", "<genexpr>"}

Function = tuple[str, str, int]


def _in_loader(place: Place, *names: str) -> int | None:
    """The index of the outermost frame of PyTorch's data loading that has one of these names."""
    loaders = (at for at, frame in enumerate(place.frames) if "torch/utils/data/" in frame[1])
    found = [at for at in loaders if origin.plain_name(place.frames[at][0]) in names]
    return found[-1] if found else None


def _loop(place: Place) -> Function | None:
    """If it is getting a batch: the user's function that holds the loop, or else the library's."""
    if place.role != MAIN or (at := _in_loader(place, "__next__", "__iter__")) is None:
        return None
    outer = [frame for frame in place.frames[at:] if origin.plain_name(frame[0]) not in _ITERATORS]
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
    loop = max(waits, key=lambda each: _time(waits[each]))
    waited = _time(waits[loop])
    total = max(waited, sum(sample.wall for sample in samples if _runs(sample.place, loop)))
    if waited < _LEAST_TIME or waited < _LEAST_SHARE * total:
        return
    inline = [sample for sample in waits[loop] if _in_loader(sample.place, "fetch") is not None]
    alone = _time(inline) > waited / 2
    in_workers = (sample for sample in samples if sample.place.role != MAIN)
    loading = inline if alone else [sample for sample in in_workers if _in_loader(sample.place, "fetch") is not None]
    headline = f"The loop in {short(loop[0])} waits for its DataLoader {waited / total:.0%} of its time."
    evidence = f"Getting batches took {units.duration(waited)} of {units.duration(total)}."
    figures: dict[str, object] = {"wait_time": waited, "share": waited / total, "function": None}
    objection = None if alone else _against_more_workers(summary, loading)
    if _time(loading):
        hottest = _heaviest(loading, lambda sample: sample.place.frame)
        name, file, line, _ = hottest[0].place.frame
        remedy = f"Speed up {function_at(name, file, line)}"
        remedy += f". {objection}" if objection else f", or {'set' if alone else 'raise'} num_workers."
        whose = "that, with no workers," if alone else "the workers' loading,"
        evidence += f" Of {whose} {_time(hottest) / _time(loading):.0%} was on that line{_waiting_for(hottest)}."
        figures["function"] = {"name": name, "file": file, "line": line}
    else:
        remedy = objection or "Raise num_workers, or keep the workers with persistent_workers=True."
    # Ranks each have such a loop, and wait side by side.
    loops = max(1, len({process.rank for process in summary.processes} - {None}))
    share = min(waited / total, share_of_the_run(waited / loops, summary))
    yield Advice("input_bound", headline, evidence, remedy=remedy, share=share, figures=figures)


def _against_more_workers(summary: Summary, loading: list[Weighted]) -> str | None:
    if forks.copiers(summary):
        return "More workers would each take another copy of their parent's memory."
    queued = _time([sample for sample in loading if sample.state is State.RUNNABLE])
    if queued > _SHORT_OF_CORES * _time(loading):
        return "The workers already wait for a CPU, so a higher num_workers would not help."
    return None


def _waiting_for(samples: list[Weighted]) -> str:
    """The file, peer or child, if one has most of this time."""
    most = _heaviest(samples, lambda sample: sample.waits_on)
    return f", waiting for {most[0].waits_on}" if most[0].waits_on and _time(most) > _time(samples) / 2 else ""


def _heaviest(samples: list[Weighted], key: Callable[[Weighted], object]) -> list[Weighted]:
    """Those of the key that has most time."""
    groups: dict[object, list[Weighted]] = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return max(groups.values(), key=_time)


def _time(samples: list[Weighted]) -> float:
    return sum(sample.wall for sample in samples)
