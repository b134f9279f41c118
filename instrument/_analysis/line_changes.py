"""The change between two runs, line by line and state by state. A line is followed where an edit has moved it."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from instrument._analysis.context import texts_in
from instrument._analysis.diff import number_in
from instrument._analysis.shares import Shares
from instrument._context import sources
from instrument._remote.states import State
from instrument._stacks import origin

Position = tuple[str, int]
"""A file and a line's number."""
States = dict[str, float]
"""Seconds of the wall clock, by state."""

_UNKNOWN_STATE = "unknown"
# In place of the number of a line that is no longer there.
_DELETED = -1


class Line(NamedTuple):
    function: str
    call: str | None
    states: States


class Opening(NamedTuple):
    """One of the spans with which a run opened. See `opening.py`."""

    unsampled: float
    positions: list[Position]


class Lines(NamedTuple):
    """Of one run."""

    by_position: dict[Position, Line]
    fingerprints: dict[str, str]
    opening: dict[str, Opening]
    """By the text of each path."""


class LineChange(NamedTuple):
    file: str
    line: int
    function: str
    call: str | None
    line_before: int | None
    """None for a line that is new, or was not sampled before."""
    states_before: States
    states_after: States

    @property
    def before(self) -> float:
        return _own_time(self.states_before)

    @property
    def after(self) -> float:
        return _own_time(self.states_after)


def _own_time(states: States) -> float:
    """Without the wait for a CPU, with which a crowded machine would put the blame on whichever line computes most."""
    return sum(seconds for state, seconds in states.items() if state != State.RUNNABLE)


def of_a_report(
    lines: Iterable[dict[str, Any]], programs: Iterable[dict[str, Any]], duration: object, kept: dict[str, Any]
) -> Lines:
    """From its `lines`, `programs` and `for_diff`, which may have been edited."""
    duration = number_in(duration) or 0.0
    found: dict[Position, Line] = {}
    for row in filter(_has_position, lines):
        stored = row["states"] if isinstance(row.get("states"), dict) else {}
        weights = {state: max(0.0, number_in(seconds) or 0.0) for state, seconds in stored.items()}
        weights = weights if any(weights.values()) else {_UNKNOWN_STATE: 1.0}
        scale = _share_of(row) * duration / sum(weights.values())
        states = {state: weight * scale for state, weight in weights.items() if weight * scale}
        found[row["file"], row["line"]] = Line(str(row.get("function")), texts_in(row).get("call"), states)
    # A report gives a program the time for which a line waited on it. Here that line is the one to name.
    for row in filter(_has_position, programs):
        line = found.setdefault((row["file"], row["line"]), Line("", texts_in(row).get("name"), {}))
        line.states[State.CHILD.value] = line.states.get(State.CHILD, 0.0) + _share_of(row) * duration
    return Lines(found, texts_in(kept.get("fingerprints")), _opening(kept.get("opening")))


def of_a_run(found: Shares) -> Lines:
    """The same from a run itself, with only its lines."""
    programs = [
        {"file": origin.as_shown(place.frame[1]), "line": place.frame[2], "name": each.name, "share": each.share}
        for each in found.programs
        if (place := each.awaited_at) is not None
    ]
    lines = (
        vars(line) | {"states": {state.value: time for state, time in line.states.items()}} for line in found.lines
    )
    return of_a_report(lines, programs, found.duration, {})


def as_rows(lines: Lines, most: int) -> list[dict[str, Any]]:
    """The slowest, for a run's summary."""
    slowest = sorted(lines.by_position.items(), key=lambda item: -sum(item[1].states.values()))[:most]
    return [{"file": file, "line": number, **line._asdict()} for (file, number), line in slowest]


def from_rows(rows: Iterable[dict[str, Any]], fingerprints: dict[str, str], opening: object) -> Lines:
    found = {(row["file"], row["line"]): Line(row["function"], row.get("call"), row["states"]) for row in rows}
    return Lines(found, fingerprints, _opening(opening))


def _opening(rows: object) -> dict[str, Opening]:
    found = {}
    for row in rows if isinstance(rows, list) else ():
        if isinstance(row, dict) and isinstance(row.get("lines"), list):
            pairs = (each for each in row["lines"] if isinstance(each, list) and list(map(type, each)) == [str, int])
            unsampled = max(0.0, number_in(row, "unsampled") or 0.0)
            found[repr(row.get("path"))] = Opening(unsampled, [(file, number) for file, number in pairs])
    return found


def _has_position(row: dict[str, Any]) -> bool:
    return isinstance(row.get("file"), str) and type(row.get("line")) is int


def _share_of(row: dict[str, Any]) -> float:
    return max(0.0, number_in(row, "share") or 0.0)


class Changes(NamedTuple):
    lines: list[LineChange]
    """The largest increase first. A line that was deleted is not listed."""
    states: dict[str, tuple[float, float]]
    """The seconds before and after, in the same order."""
    doubt: float
    """By how many seconds a line can seem to have grown, because more of the start was missed before."""


def compare(earlier: Sequence[Lines], after: Lines | None) -> Changes:
    """With the median of the earlier runs, the latest of which comes first. Nothing unless both sides have stacks."""
    earlier = [each for each in earlier if each.by_position]
    if not earlier or after is None or not after.by_position:
        return Changes([], {}, 0.0)
    moves = [_follow(each, after) for each in earlier]
    moved = [_moved(each, move) for each, move in zip(earlier, moves, strict=True)]
    after, *moved = _complete([after, *moved])
    numbers_before = {new: old[1] for move in reversed(moves) for old, new in move.items()}
    found = []
    for position in dict.fromkeys(itertools.chain(after.by_position, *(each.by_position for each in moved))):
        formerly = [each.by_position[position] for each in moved if position in each.by_position]
        line = after.by_position.get(position) or formerly[0]._replace(states={})
        # A line that a run lacks took next to no time in it.
        before = _median([old.states for old in formerly] + [{}] * (len(moved) - len(formerly)))
        if position[1] != _DELETED and (before or line.states):
            number = numbers_before.get(position)
            found.append(LineChange(*position, line.function, line.call, number, before, line.states))
    doubt = statistics.median(map(_unsampled, moved)) - _unsampled(after)
    return Changes(sorted(found, key=lambda each: each.before - each.after), _by_state(moved, after), max(0.0, doubt))


def _moved(lines: Lines, move: dict[Position, Position]) -> Lines:
    """An earlier run's lines at the positions that they have now."""

    def now(position: Position) -> Position:
        return move.get(position) or (repr(position), _DELETED)

    opening = {path: Opening(each.unsampled, list(map(now, each.positions))) for path, each in lines.opening.items()}
    return Lines({now(position): line for position, line in lines.by_position.items()}, {}, opening)


def _complete(runs: list[Lines]) -> list[Lines]:
    """Where every run that sampled a span found it at one line, that line gets what each missed of the span."""
    completed = [Lines(dict(run.by_position), run.fingerprints, dict(run.opening)) for run in runs]
    for path in {path for run in runs for path in run.opening}:
        positions = {position for run in runs if path in run.opening for position in run.opening[path].positions}
        seen = [run.by_position[position] for position in positions for run in runs if position in run.by_position]
        if len(positions) != 1 or not any(_own_time(line.states) for line in seen):
            continue
        (position,) = positions
        model = max(seen, key=lambda line: _own_time(line.states))
        state = max(model.states.keys() - {State.RUNNABLE.value}, key=model.states.__getitem__)
        for run in completed:
            if path in run.opening:
                line = run.by_position.get(position) or model._replace(states={})
                seconds = line.states.get(state, 0.0) + run.opening.pop(path).unsampled
                run.by_position[position] = line._replace(states=line.states | {state: seconds})
    return completed


def was_never_sampled(path: Sequence[str], runs: Iterable[Lines]) -> bool:
    found = [each for run in runs if (each := run.opening.get(repr(list(path)))) is not None]
    return any(each.unsampled for each in found) and not any(each.positions for each in found)


def _unsampled(lines: Lines) -> float:
    return sum(each.unsampled for each in lines.opening.values())


def _median(runs: list[States]) -> States:
    """The middle run's, or the mean of the two in the middle. The medians of single states would not add up."""
    ordered = sorted(runs, key=_own_time)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    states = {state: None for run in middle for state in run}
    return {state: statistics.fmean(run.get(state, 0.0) for run in middle) for state in states}


def _by_state(earlier: Sequence[Lines], after: Lines) -> dict[str, tuple[float, float]]:
    old, new = _median(list(map(_totals, earlier))), _totals(after)
    found = {state: (old.get(state, 0.0), new.get(state, 0.0)) for state in old | new}
    return dict(sorted(found.items(), key=lambda item: item[1][0] - item[1][1]))


def _totals(lines: Lines) -> States:
    totals: States = defaultdict(float)
    for line in lines.by_position.values():
        for state, seconds in line.states.items():
            totals[state] += seconds
    return dict(totals)


def _follow(before: Lines, after: Lines) -> dict[Position, Position]:
    """Where each line that was sampled before is now."""
    old_files, new_files = _by_file(before), _by_file(after)
    candidates = [*new_files, *after.fingerprints]
    found: dict[Position, Position] = {}
    for old_file, old in old_files.items():
        file = old_file if old_file in candidates else _same_file(old_file, set(candidates) - old_files.keys())
        fingerprints = before.fingerprints.get(old_file), after.fingerprints.get(file)
        for number, new_number in _moves(old, new_files.get(file, {}), *fingerprints).items():
            found[old_file, number] = file, new_number
    return found


def _by_file(lines: Lines) -> dict[str, dict[int, Line]]:
    found: dict[str, dict[int, Line]] = defaultdict(dict)
    for (file, number), line in sorted(lines.by_position.items()):
        found[file][number] = line
    return found


def _same_file(file: str, candidates: Iterable[str]) -> str:
    """Two checkouts or environments differ in all but the end of a path, so take the longest common end."""
    names = file.replace("\\", "/").split("/")
    for start in range(len(names)):
        end = "/" + "/".join(names[start:])
        found = [each for each in candidates if ("/" + each.replace("\\", "/")).endswith(end)]
        if found:
            return found[0] if len(found) == 1 else file
    return file


def _moves(old: dict[int, Line], new: dict[int, Line], old_print: str | None, new_print: str | None) -> dict[int, int]:
    """The new numbers of the sampled lines of one file."""
    known = sources.moves(old_print, new_print) if old_print and new_print else None
    found = {number: known[number] for number in old if known and number in known}
    # The rest were rewritten, or their file has no fingerprint. Those that do the same in one function pair up.
    taken = set((known or {}).values())
    old_left = {number: line[:2] for number, line in old.items() if number not in found}
    new_left = {number: line[:2] for number, line in new.items() if number not in taken}
    old_counts, new_counts = Counter(old_left.values()), Counter(new_left.values())
    for doing in (doing for doing, count in old_counts.items() if new_counts[doing] == count):
        numbers = ([number for number, each in left.items() if each == doing] for left in (old_left, new_left))
        found.update(zip(*numbers, strict=True))
    if known is None:
        paired = set(found.values())
        found |= {number: number for number in old if number not in found and number not in paired}
    return found
