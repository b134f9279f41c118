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


class Line(NamedTuple):
    function: str
    call: str | None
    states: States


class Lines(NamedTuple):
    """Of one run."""

    by_position: dict[Position, Line]
    fingerprints: dict[str, str]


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


def lines_of(
    lines: Iterable[dict[str, Any]], programs: Iterable[dict[str, Any]], duration: object, fingerprints: object
) -> Lines:
    """From the `lines` and `programs` of a report, which may have been edited."""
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
    return Lines(found, texts_in(fingerprints))


def lines_in(found: Shares) -> Lines:
    """The same from a run itself, without fingerprints."""
    programs = [
        {"file": origin.as_shown(place.frame[1]), "line": place.frame[2], "name": each.name, "share": each.share}
        for each in found.programs
        if (place := each.started_at) is not None
    ]
    lines = (
        vars(line) | {"states": {state.value: time for state, time in line.states.items()}} for line in found.lines
    )
    return lines_of(lines, programs, found.duration, {})


def as_rows(lines: Lines, most: int) -> list[dict[str, Any]]:
    """The slowest, for a run's summary."""
    slowest = sorted(lines.by_position.items(), key=lambda item: -sum(item[1].states.values()))[:most]
    return [{"file": file, "line": number, **line._asdict()} for (file, number), line in slowest]


def from_rows(rows: Iterable[dict[str, Any]], fingerprints: dict[str, str]) -> Lines:
    found = {(row["file"], row["line"]): Line(row["function"], row.get("call"), row["states"]) for row in rows}
    return Lines(found, fingerprints)


def _has_position(row: dict[str, Any]) -> bool:
    return isinstance(row.get("file"), str) and type(row.get("line")) is int


def _share_of(row: dict[str, Any]) -> float:
    return max(0.0, number_in(row, "share") or 0.0)


def compare(earlier: Sequence[Lines], after: Lines) -> list[LineChange]:
    """With the median of the earlier runs, the latest of which comes first. The largest increase comes first.

    Nothing unless both sides have stacks. A line that was deleted is not listed.
    """
    followed = [_follow(each, after) for each in earlier if each.by_position]
    if not followed or not after.by_position:
        return []
    found = []
    for position in dict.fromkeys(itertools.chain(after.by_position, *followed)):
        formerly = [each[position] for each in followed if position in each]
        line = after.by_position.get(position) or formerly[0][1]._replace(states={})
        # A line that a run lacks took next to no time in it.
        runs = [old.states for _, old in formerly] + [{}] * (len(followed) - len(formerly))
        number = formerly[0][0] if formerly else None
        change = LineChange(*position, line.function, line.call, number, _median(runs), line.states)
        if change.states_before or change.states_after:
            found.append(change)
    return sorted(found, key=lambda change: change.before - change.after)


def _median(runs: list[States]) -> States:
    """The middle run's, or the mean of the two in the middle. The medians of single states would not add up."""
    ordered = sorted(runs, key=_own_time)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    states = {state: None for run in middle for state in run}
    return {state: statistics.fmean(run.get(state, 0.0) for run in middle) for state in states}


def by_state(earlier: Sequence[Lines], after: Lines) -> dict[str, tuple[float, float]]:
    """The seconds before and after, the largest increase first."""
    runs = [_totals(each) for each in earlier if each.by_position]
    if not runs or not after.by_position:
        return {}
    old, new = _median(runs), _totals(after)
    found = {state: (old.get(state, 0.0), new.get(state, 0.0)) for state in old | new}
    return dict(sorted(found.items(), key=lambda item: item[1][0] - item[1][1]))


def _totals(lines: Lines) -> States:
    totals: States = defaultdict(float)
    for line in lines.by_position.values():
        for state, seconds in line.states.items():
            totals[state] += seconds
    return dict(totals)


def _follow(before: Lines, after: Lines) -> dict[Position, tuple[int, Line]]:
    """The lines before, each with its number then, by where they are now."""
    old_files, new_files = _by_file(before), _by_file(after)
    candidates = [*new_files, *after.fingerprints]
    found: dict[Position, tuple[int, Line]] = {}
    for old_file, old in old_files.items():
        file = old_file if old_file in candidates else _same_file(old_file, set(candidates) - old_files.keys())
        fingerprints = before.fingerprints.get(old_file), after.fingerprints.get(file)
        for number, new_number in _moves(old, new_files.get(file, {}), *fingerprints).items():
            found[file, new_number] = number, old[number]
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
