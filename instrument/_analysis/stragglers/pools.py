"""Finds the worker of a pool that ran alone for much of the run, from the stacks of all its workers.

A pool is any set of processes with one parent, or of threads in one process, that began in the same function. That
holds for multiprocessing, concurrent.futures, joblib and `xargs -P` alike.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from instrument._analysis.stragglers import straggler
from instrument._analysis.stragglers.straggler import SLOWER, Comparison, Straggler
from instrument._recording.processes import ProcessNode, ProcessTree, Role
from instrument._recording.stacks import profile
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.tracks import Observation, Seconds, Track
from instrument._remote.states import FOR_OTHERS, WORKING, State
from instrument._stacks import origin
from instrument._stacks.origin import Frame

LEAST_OF_THE_RUN = 0.25
# Of the time in which the pool had any work. Every pool ends with one worker that is the last.
_LEAST_OF_THE_POOL = 0.5
# Workers that are given one task at a time each run alone, but none more than the rest.
_TIMES_THE_REST = 2
# Of the time in which it ran alone, the run must have been waiting for it in this much.
_HELD_UP = 0.7
_STARTS_A_WORKER = "threading", "multiprocessing"

Interval = tuple[int, int]


@dataclass(eq=False)
class Worker:
    track: Track
    node: ProcessNode

    def _is_busy(self, observation: Observation) -> bool:
        if observation.place.is_start_up:
            return False
        if observation.state in WORKING:
            return True
        # In the user's code it has a task, unless it waits there for the next one or for its turn.
        is_for_its_child = observation.state is State.CHILD or any(
            child.pid in observation.waits_for for child in self.node.children
        )
        is_for_others = observation.state in FOR_OTHERS or self._is_on_a_socket_to_its_parent(observation)
        return observation.place.own and (is_for_its_child or not is_for_others)

    def _is_on_a_socket_to_its_parent(self, observation: Observation) -> bool:
        parent = self.node.parent
        return observation.state is State.SOCKET and parent is not None and parent.pid in observation.waits_for

    @property
    def name(self) -> str:
        return f"{self.node.host or '?'} pid {self.node.pid}"

    @cached_property
    def busy_totals(self) -> list[tuple[Observation, Seconds]]:
        return [item for item in self.track.totals.items() if self._is_busy(item[0])]

    @cached_property
    def busy(self) -> list[tuple[int, int, Observation]]:
        working = {observation for observation, _ in self.busy_totals}
        return [stretch for stretch in self.track if stretch[2] in working]

    @property
    def busy_time(self) -> float:
        return sum(seconds.wall for _, seconds in self.busy_totals)

    @property
    def needed_time(self) -> float:
        """For which it would have been busy on an idle machine."""
        return self.busy_time - sum(straggler.without_a_cpu(*item) for item in self.busy_totals)


def gather(tree: ProcessTree, tracks: Iterable[Track]) -> list[list[Worker]]:
    """The pools that have several workers."""
    nodes = {(node.pid_space, node.pid): node for node in tree.nodes}
    pools: dict[object, list[Worker]] = defaultdict(list)
    for track in tracks:
        node = nodes.get(track.process)
        if node is None or node.role in (Role.WRAPPER, Role.HELPER) or (track.is_main and node.is_rank):
            continue
        owner = node.parent if track.is_main else node
        entries: dict[tuple[str, str], float] = defaultdict(float)
        for observation, seconds in track.totals.items():
            if not observation.place.is_start_up:
                entries[_entry(observation.place)[:2]] += seconds.wall
        if owner is not None and entries:
            pools[owner, track.is_main, profile.heaviest(entries)].append(Worker(track, node))
    return [pool for pool in pools.values() if len(pool) > 1]


def _entry(place: Place) -> Frame:
    """The function that its thread or process was started to run."""
    for frame in reversed(place.frames):
        if not (frame[0] in ("run", "_bootstrap", "_bootstrap_inner") and origin.library(frame[1]) in _STARTS_A_WORKER):
            return frame
    return place.frames[0]


def compare(pools: Iterable[Sequence[Worker]], held_up: Mapping[Frame, float], period: float) -> Comparison:
    """`held_up` has, for each line, the seconds in which the run was waiting for it."""
    found = [each for pool in pools if (each := _ran_alone(pool, held_up, period))]
    return Comparison(max(found, key=lambda each: each.share, default=None))


def _ran_alone(pool: Sequence[Worker], held_up: Mapping[Frame, float], period: float) -> Straggler | None:
    alone: dict[Worker, list[Interval]] = defaultdict(list)
    any_busy = 0.0
    for start, end, only in _busy_stretches(pool):
        any_busy += (end - start) / 1e9
        if only is not None:
            alone[only].append((start, end))
    seconds = {worker: sum(end - start for start, end in each) / 1e9 for worker, each in alone.items()}
    if not seconds:
        return None
    last = profile.heaviest(seconds)
    time = seconds.pop(last)
    least = max(LEAST_OF_THE_RUN * period, _LEAST_OF_THE_POOL * any_busy, straggler.noticeable(period))
    others = [worker for worker in pool if worker is not last and _overlap(worker.track, last.track)]
    if time < max(least, _TIMES_THE_REST * sum(seconds.values())) or not others:
        return None
    totals = _during(last, alone[last])
    if sum(held_up.get(line, 0.0) for line in {each.place.frame for each in totals}) < _HELD_UP * time:
        return None
    # On a crowded machine a worker may be left behind for want of a CPU, and then catch up.
    if last.needed_time < SLOWER * statistics.median(worker.needed_time for worker in others):
        return None
    return Straggler(
        by="thread" if not last.track.is_main else "worker",
        names=(last.name,),
        seconds=time,
        typical=0.0,
        share=min(1.0, time / period),
        others=len(others),
        line=straggler.main_line(totals.items()),
        pid=last.node.pid,
    )


def _busy_stretches(pool: Sequence[Worker]) -> Iterator[tuple[int, int, Worker | None]]:
    """Those in which any worker was busy, each with that worker if there was only one."""
    changes = sorted(
        change
        for index, worker in enumerate(pool)
        for start, end, _ in worker.busy
        for change in ((start, True, index), (end, False, index))
    )
    busy: set[int] = set()
    since = 0
    for moment, begins, index in changes:
        if busy and moment > since:
            yield since, moment, pool[next(iter(busy))] if len(busy) == 1 else None
        since = moment
        if begins:
            busy.add(index)
        else:
            busy.discard(index)


def _overlap(one: Track, other: Track) -> bool:
    return max(one.starts[0], other.starts[0]) < min(one.ends[-1], other.ends[-1])


def _during(worker: Worker, intervals: Sequence[Interval]) -> dict[Observation, Seconds]:
    """What it did in these intervals, which are in order, and each within one of its busy stretches."""
    found: dict[Observation, Seconds] = defaultdict(Seconds)
    stretches = iter(worker.busy)
    _, until, observation = next(stretches)
    for start, end in intervals:
        while until <= start:
            _, until, observation = next(stretches)
        whole, seconds = worker.track.totals[observation], (end - start) / 1e9
        found[observation].wall += seconds
        found[observation].cpu += seconds * whole.cpu / (whole.wall or 1.0)
        found[observation].native_wait += seconds * whole.native_wait / (whole.wall or 1.0)
    return found
