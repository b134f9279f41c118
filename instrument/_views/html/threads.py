"""Chooses which threads and programs get a band of their own in the timeline, puts them in order, and names them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from instrument._analysis.groups import host_names
from instrument._analysis.summary import Summary
from instrument._journal.format import THREAD_MASK
from instrument._journal.model import facts_of
from instrument._recording.processes import ProcessNode
from instrument._recording.scan.slices import OTHER_PROGRAMS, OTHER_THREADS, Lane, Slices
from instrument._recording.stacks import places
from instrument._recording.stacks.places import Stack
from instrument._stacks import origin
from instrument._views.html.text import clip

_MOST_BANDS, _MOST_SHARED_BANDS = 48, 8
_LONGEST_NAME = 60


class Band(NamedTuple):
    """As stacks.js reads it."""

    process: str
    thread: str
    """It is "" for a program, and for the main thread of a process."""
    count: int  # type: ignore[assignment]  # It hides the tuple's method.
    """How many threads or programs share it."""


def bands(summary: Summary) -> tuple[Slices, dict[int, Band]]:
    """The run's slices with a lane for each band, and the bands from the top, by the numbers of their lanes."""
    slices = summary.slices
    stacks = _longest_stacks(slices)
    shared = _shared_lanes(slices, stacks)
    if shared:
        slices = slices.regrouped(lane=lambda lane: shared.get(lane, lane))
    names, counts = _Names(summary), Counter(shared.values())
    first_seen: dict[int, int] = {}
    for cell in slices.cells:
        first_seen[cell.lane] = min(cell.slice, first_seen.get(cell.lane, cell.slice))

    def position(number: int) -> tuple[object, ...]:
        lane = slices.lanes.values[number]
        is_main = lane in stacks and _is_main(stacks[lane])
        return *names.position(lane), lane.thread is None, not is_main, first_seen[number]

    found = {}
    for number in sorted(first_seen, key=position):
        lane = slices.lanes.values[number]
        found[number] = names.band(lane, stacks.get(lane, ()), counts[lane])
    return slices, found


def _longest_stacks(slices: Slices) -> dict[Lane, Stack]:
    """For each lane, the stack that it was in for longest."""
    seconds: dict[tuple[int, int], float] = {}
    for (_, lane, doing), (wall, *_) in slices.cells.items():
        seconds[lane, doing] = seconds.get((lane, doing), 0.0) + wall
    longest_last = sorted(seconds, key=seconds.__getitem__)
    return {slices.lanes.values[lane]: slices.doings.values[doing].activity.stack for lane, doing in longest_last}


def _is_main(stack: Stack) -> bool:
    return bool(stack) and stack[-1][0] == places.MAIN


def _shared_lanes(slices: Slices, stacks: dict[Lane, Stack]) -> dict[Lane, Lane]:
    """Where lanes are too many, those that held the run up least share one: within their process, or all together."""
    if len(stacks) <= _MOST_BANDS:
        return {}
    totals = {slices.lanes.values[lane]: figures for lane, figures in slices.totals(lambda cell: cell.lane).items()}
    candidates = [lane for lane, figures in totals.items() if figures.clock or figures.cpu or _is_main(stacks[lane])]
    # A parent that waits for its workers has no share of the clock, but a reader looks for it first.
    candidates.sort(key=lambda lane: -(totals[lane].clock + totals[lane].followed * _is_main(stacks[lane])))
    own = set(candidates[: _MOST_BANDS - _MOST_SHARED_BANDS]) - {OTHER_THREADS, OTHER_PROGRAMS}
    threads = [lane for lane in totals if lane not in own and lane.program is None]
    shared = {lane: Lane(lane.pid_space, lane.pid) for lane in threads}
    if len(set(shared.values())) >= _MOST_SHARED_BANDS:
        shared = dict.fromkeys(threads, OTHER_THREADS)
    sharers = Counter(shared.values())
    shared = {lane: band for lane, band in shared.items() if sharers[band] > 1}
    return shared | {lane: OTHER_PROGRAMS for lane in totals if lane not in own and lane.program is not None}


class _Names:
    def __init__(self, summary: Summary) -> None:
        self._uses = Counter((lane.pid_space, lane.pid, lane.thread) for lane in summary.slices.lanes.values)
        names = host_names(summary.processes)
        self._hosts = {node.pid_space: node.host or "?" for node in summary.tree.nodes}
        self._hosts |= {facts_of(process).pid_space: names[process.id] for process in summary.processes}
        self._has_several_hosts = len(set(self._hosts.values())) > 1
        self._nodes: dict[object, ProcessNode] = {(node.pid_space, node.pid): node for node in summary.tree.nodes}
        self._order = {node: at for at, node in enumerate(summary.tree.nodes)}

    def position(self, lane: Lane) -> tuple[object, ...]:
        """Host by host, Python before other programs, ranks in their order, and parents before their children."""
        node = self._nodes.get((lane.pid_space, lane.pid)) if lane.program is None else None
        process = (-1 if node.rank is None else node.rank, self._order[node]) if node else (-1, -1)
        is_shared = lane in (OTHER_THREADS, OTHER_PROGRAMS)
        return is_shared, self._hosts.get(lane.pid_space, ""), lane.program is not None, process, lane.pid or 0

    def band(self, lane: Lane, stack: Stack, count: int) -> Band:
        # A lane that the walk had merged already holds a number of threads that is not known.
        if lane in (OTHER_THREADS, OTHER_PROGRAMS):
            return Band("other threads" if lane == OTHER_THREADS else "other programs", "", max(count, 2))
        host = f" · {clip(self._hosts.get(lane.pid_space, '?'), _LONGEST_NAME)}" if self._has_several_hosts else ""
        if lane.program is not None:
            return Band(clip(lane.program, _LONGEST_NAME) + host, "", 1)
        node = self._nodes.get((lane.pid_space, lane.pid))
        process = clip(_process_name(node) or f"pid {lane.pid}", _LONGEST_NAME) + host
        if lane.thread is None:
            return Band(process, f"{count:,} more", count)
        if _is_main(stack):
            return Band(process, "", 1)
        # Of the threads that had one id in turn, it is not known which had the name.
        was_reused = self._uses[lane.pid_space, lane.pid, lane.thread] > 1
        name = None if was_reused else _recorded_name(node, lane.thread)
        return Band(process, clip(name or _function_name(stack), _LONGEST_NAME), 1)


def _process_name(node: ProcessNode | None) -> str | None:
    if node is not None and node.rank is not None:
        return f"rank {node.rank}"
    return node.journal.process.worker if node is not None and node.journal is not None else None


def _recorded_name(node: ProcessNode | None, ident: int) -> str | None:
    """Only a thread that recorded spans has its name in the recording."""
    named = node.journal.process.threads if node is not None and node.journal is not None else {}
    names = {name for thread, name in named.items() if thread & THREAD_MASK == ident & THREAD_MASK}
    return names.pop() if len(names) == 1 else None


def _function_name(stack: Stack) -> str:
    """Of the function that a thread runs."""
    frames = [frame for frame in reversed(stack) if frame[1] and origin.library(frame[1]) != "threading"]
    own = [frame for frame in frames if origin.library(frame[1]) is None]
    return f"{origin.plain_name((own or frames)[0][0])}()" if frames else "thread"
