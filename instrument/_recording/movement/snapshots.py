"""Reads where one host's threads stood in a pause."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from instrument._recording.movement.pauses import PausedProcess, PausedThread, Snapshot
from instrument._recording.stacks.places import BACKGROUND, MAIN, OTHER, Stack
from instrument._recording.stacks.reader import HARDLY_RUNS, parse_cause, parse_text
from instrument._remote.states import Cause


class StoredWait(NamedTuple):
    """A time in which a thread did not run. Its ends are nanoseconds since the epoch, by the run's clock."""

    thread: PausedThread
    start: int
    end: int | None
    longest_earlier: float
    """Seconds."""


def parse_waits(stored: dict[str, Any], snapshot: Snapshot, clock_ahead: int) -> list[StoredWait]:
    """`snapshot` was parsed from the same values. There are none if those are missing or damaged."""
    threads = {(thread.process.pid, thread.native): thread for thread in snapshot.threads}
    try:
        return [
            StoredWait(
                threads[each["pid"], each["native"]],
                _nanoseconds(each["start"]) - clock_ahead,
                _nanoseconds(each["end"]) - clock_ahead if "end" in each else None,
                _nanoseconds(each["longest_earlier"]) / 1e9,
            )
            for each in stored["waits"]
            if (each["pid"], each["native"]) in threads
        ]
    except (TypeError, LookupError):
        return []


def _nanoseconds(value: int) -> int:
    return operator.index(value) % (1 << 62)


def parse(stored: dict[str, Any], space: str, clock_ahead: int) -> Snapshot:
    """One that is missing or damaged is empty."""
    try:
        return _parse(stored, space, clock_ahead)
    except (ValueError, TypeError, LookupError, OverflowError):
        return Snapshot()


def _parse(stored: dict[str, Any], space: str, clock_ahead: int) -> Snapshot:
    frames = [
        (parse_text(name), parse_text(file), int(line), int(first)) for name, file, line, first in stored["frames"]
    ]
    stacks = [tuple(frames[number] for number in numbers) for numbers in stored["stacks"]]
    processes, threads = [], []
    for each in stored["processes"]:
        process = PausedProcess(
            host=parse_text(stored["host"]),
            space=space,
            pid=operator.index(each["pid"]),
            parent=operator.index(each["parent"]),
            rank=None if each["rank"] is None else operator.index(each["rank"]),
            program=None if each["program"] is None else parse_text(each["program"]),
            python=bool(each["python"]),
            cores=_cores(each["cores"]),
            stopped=bool(each["stopped"]),
            cause=_cause(each["cause"]),
        )
        processes.append(process)
        threads += [_thread(thread, process, stacks, clock_ahead) for thread in each["threads"]]
    return Snapshot(tuple(processes), tuple(threads))


def _thread(stored: dict[str, Any], process: PausedProcess, stacks: Sequence[Stack], clock_ahead: int) -> PausedThread:
    role = BACKGROUND if _cores(stored["cores_in_life"]) < HARDLY_RUNS else OTHER
    outermost = MAIN if stored["main"] else role, "", 0, 0

    number, cause = stored["place"]
    return PausedThread(
        process,
        ident=operator.index(stored["ident"]),
        native=operator.index(stored["native"]),
        main=bool(stored["main"]),
        stack=(*stacks[number], outermost),
        cause=_cause(cause),
        since=_nanoseconds(stored["since"]) - clock_ahead,
        cores=_cores(stored["cores"]),
        woke=bool(stored["woke"]),
        awaits=tuple(((*stacks[number], outermost), parse_cause(cause)) for number, cause in stored["awaits"]),
    )


def _cause(stored: Sequence[Any] | None) -> Cause | None:
    return None if stored is None else parse_cause(stored)


def _cores(value: float) -> float:
    if not 0 <= value < 1e6:
        raise ValueError("no such number of cores")
    return float(value)
