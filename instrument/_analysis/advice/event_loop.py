"""A coroutine that holds up its event loop with a synchronous call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.advice.wording import Advice, function_at, share_of_the_run
from instrument._analysis.summary import Summary
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.profile import Weighted
from instrument._remote.states import State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

_LEAST_TIME, _LEAST_SHARE = 0.5, 0.2
_LEAST_IDLE = 0.02
# In these a thread of its own would let the loop go on. It would not in Python code that computes, which needs the GIL.
_BLOCKED = {State.SLEEP, State.SOCKET, State.PIPE, State.CHILD, State.DISK, State.LOCK}
# What starts a loop. A compiled one has no frames of its own, so its coroutines come straight after these.
_STARTER_FILES = ("asyncio/base_events.py", "asyncio/runners.py", "uvloop/__init__.py")
_STARTER_NAMES = {"run", "run_until_complete", "run_forever", "_run_once"}


def loop_blocked(summary: Summary) -> Iterator[Advice]:
    in_loops = [sample for sample in functions.of(summary).samples if _starter(sample.place) is not None]
    by_line: dict[Frame, list[Weighted]] = defaultdict(list)
    for sample in in_loops:
        if _blocks_its_loop(sample):
            by_line[sample.place.frame].append(sample)
    if not by_line:
        return
    worst = max(by_line.values(), key=_time)
    blocked = sum(map(_time, by_line.values()))
    # Other loops, such as one that idles on a thread of a library's, say nothing of this one.
    started_by = _started_by(worst[0].place)
    same_loop = [sample for sample in in_loops if _started_by(sample.place) == started_by]
    total = max(blocked, _time(same_loop))
    if blocked < _LEAST_TIME or blocked < _LEAST_SHARE * total or not _is_asynchronous(worst[0].place, same_loop):
        return
    heaviest = max(worst, key=lambda sample: sample.wall)
    name, file, line, _ = heaviest.place.frame
    call = f" in {heaviest.place.call}" if heaviest.place.call else ""
    yield Advice(
        "loop_blocked",
        f"{function_at(name, file, line)} blocks its event loop{call}.",
        f"The loop was blocked for {units.duration(blocked)} of its {units.duration(total)}, "
        f"on {units.plural(len(by_line), 'line')}.",
        remedy=_remedy(heaviest),
        background="No other task can run during a synchronous call.",
        share=share_of_the_run(sum(sample.clock for samples in by_line.values() for sample in samples), summary),
        figures={
            "blocked_time": blocked,
            "share": blocked / total,
            "function": {"name": name, "file": file, "line": line},
        },
    )


def _time(samples: list[Weighted]) -> float:
    return sum(sample.wall for sample in samples)


def _starter(place: Place) -> int | None:
    """The index of the innermost frame that runs a loop."""
    return next((at for at, frame in enumerate(place.frames) if _runs_a_loop(frame)), None)


def _runs_a_loop(frame: Frame) -> bool:
    is_asyncios = frame[1].endswith(_STARTER_FILES) or (origin.library(frame[1]) or "").startswith("nest_asyncio")
    return is_asyncios and origin.plain_name(frame[0]) in _STARTER_NAMES


def _started_by(place: Place) -> tuple[Frame, ...]:
    """The frames outside its loop."""
    return place.frames[max(at for at, frame in enumerate(place.frames) if _runs_a_loop(frame)) + 1 :]


def _blocks_its_loop(sample: Weighted) -> bool:
    """The user's code must be inside the loop, since only that can be changed."""
    inside = sample.place.frames[: _starter(sample.place)]
    # An import blocks only once. A notebook's cell runs as a module, inside a loop that has nothing else to do.
    runs_a_module = any(frame[0] == "<module>" or origin.library(frame[1]) == "importlib" for frame in inside)
    is_the_users = sample.place.own and sample.place.frame in inside
    return sample.state in _BLOCKED and is_the_users and not runs_a_module


def _is_asynchronous(place: Place, same_loop: list[Weighted]) -> bool:
    """The task is the user's, or its loop also waits for others, as a server's does.

    Some libraries, such as Snakemake, make a loop only to call one synchronous function of the user's.
    """
    inside = place.frames[: _starter(place)]
    task = next(frame for frame in reversed(inside) if origin.library(frame[1]) != "asyncio")
    idle = _time([sample for sample in same_loop if sample.state is State.AWAIT])
    return task == place.frame or origin.library(task[1]) is None or idle > _LEAST_IDLE * _time(same_loop)


def _remedy(sample: Weighted) -> str:
    if sample.state is State.SLEEP and not sample.place.call:
        return "Use await asyncio.sleep(…), or await asyncio.to_thread(…)."
    return "Use await asyncio.to_thread(…), or a library that is asynchronous."
