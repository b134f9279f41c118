"""Where threads stand: now, for `top`, or when their process died."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from instrument._journal.model import Process
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.stacks.places import BACKGROUND, MAIN, Place
from instrument._recording.stacks.reader import StackProcess, StackThread
from instrument._remote.states import FOR_OTHERS, WORKING, State
from instrument._stacks import origin

_POOL_LOOPS = {("worker", "multiprocessing"), ("_process_worker", "concurrent"), ("_process_worker", "joblib")}


class Position(NamedTuple):
    thread: StackThread
    place: Place
    idle: bool

    @property
    def waits_for_others(self) -> bool:
        return _state(self.thread) in FOR_OTHERS


class LastStacks(NamedTuple):
    positions: list[Position]
    """Of the busy threads, the likeliest to have mattered first."""
    age: float
    """How many seconds before the end they were seen."""
    exact: bool
    """It is the line of the crash itself."""
    held: list[tuple[Place, int]]
    """The lines that held most memory, with their bytes."""


def _state(thread: StackThread) -> State | None:
    return thread.cause.state if thread.cause else None


def _is_idle(thread: StackThread, place: Place, *, any_own: bool, is_awaited: bool) -> bool:
    """`any_own` is false for an installed application. `is_awaited` says that its main thread may be waiting for it."""
    if thread.running or _state(thread) in WORKING:
        return False
    if place.role == MAIN and (place.own or not any_own):
        return False
    if not place.own or _state(thread) in (State.LOCK, State.PIPE):
        return True
    return place.role == BACKGROUND and not is_awaited


def positions(threads: Iterable[StackThread]) -> list[Position]:
    """By rank and process, the main thread first."""
    placed = [(thread, found) for thread in threads if (found := places.place((*thread.stack, thread.role)))]
    any_own = any(found.own for _, found in placed)
    locked_out = {thread.process for thread, _ in placed if thread.main and _state(thread) is State.LOCK}
    listed = [
        Position(thread, found, _is_idle(thread, found, any_own=any_own, is_awaited=thread.process in locked_out))
        for thread, found in placed
    ]

    def order(position: Position) -> tuple[object, ...]:
        process = position.thread.process
        return process.rank is None, process.rank or 0, process.host or "", process.pid or 0, not position.thread.main

    return sorted(listed, key=order)


def alike(listed: Iterable[Position]) -> list[list[Position]]:
    """Threads with the same stack together. The rarest come first, and idle ones last."""
    groups: dict[object, list[Position]] = defaultdict(list)
    for position in listed:
        groups[position.place.frames].append(position)
    return sorted(groups.values(), key=lambda group: (all(each.idle for each in group), len(group)))


def why_unread(processes: Iterable[StackProcess], remedy: str = "") -> list[str]:
    """A sentence for each reason why stacks are missing. `remedy` follows those that have none of their own."""
    by_reason: dict[str, list[int | None]] = defaultdict(list)
    for each in processes:
        if each.unread:
            by_reason[each.unread].append(each.pid)
    notes = []
    for reason, pids in by_reason.items():
        is_the_whole_host = None in pids
        which = "" if is_the_whole_host else f" from pid {pids[0]}"
        if which and len(pids) > 1:
            which += f" and {len(pids) - 1:,} more"
        # A reason gives its remedy after a semicolon. One that holds for a whole host may take root to follow.
        needs_a_remedy = "; " not in reason or is_the_whole_host
        notes.append(f"No stacks{which}: {reason}. {remedy if needs_a_remedy else ''}".rstrip())
    return notes


def vanished_worker(gone: Iterable[StackThread], end: int) -> LastStacks | None:
    """Of those, the first worker of a pool that was last seen in the midst of the user's code."""
    listed = [
        each
        for each in positions(thread for thread in gone if not thread.process.journal)
        if each.place.own and any((frame[0], origin.library(frame[1])) in _POOL_LOOPS for frame in each.place.frames)
    ]
    if not listed:
        return None
    first = min(listed, key=lambda each: each.thread.seen)
    held = [(found, size) for stack, size in first.thread.process.held if (found := places.place(stack))]
    return LastStacks([first], (end - first.thread.seen) / 1e9, False, held)


def at_the_end(lookup: StackLookup, process: Process, moment: int) -> LastStacks | None:
    """Of a process that died at about `moment`."""
    if not (listed := positions(lookup.at_the_end(process, moment))):
        return None
    busy = [each for each in listed if not each.idle] or listed[:1]
    busy.sort(key=lambda each: (not each.thread.running, each.waits_for_others, not each.place.own))
    sampled = busy[0].thread.process
    held = [(found, size) for stack, size in sampled.held if (found := places.place(stack))]
    return LastStacks(busy, max(0, moment - busy[0].thread.seen) / 1e9, sampled.crashed, held)
