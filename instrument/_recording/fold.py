"""Folds what a run has recorded into its checkpoint, so that the size cap takes only detail."""

from __future__ import annotations

import dataclasses
import gc
import os
import time
from typing import Any

from instrument._journal import layout
from instrument._journal.retention import Retention
from instrument._kernel.locks import locked
from instrument._kernel.refusals import tolerated
from instrument._recording import checkpoint, clocks, samples
from instrument._recording.checkpoint import DETAILS, Checkpoint
from instrument._recording.run import Run
from instrument._recording.scan import bounds, save, walk
from instrument._recording.scan.walk import Options, Walk

# Of the run's share of the cap. Detail goes until a checkpoint fits the first, and rare paths until it fits the second.
_ROOM, _MOST_ROOM = 1 / 16, 1 / 4
_SMALLEST, _LARGEST = 4 * layout.BLOCK, 4 << 20
# Roughly the bytes that one of each takes in the file, and how many are kept however little room there is.
_PATH_BYTES, _STACK_BYTES, _PROCESS_BYTES = 100, 30, 500
_FEWEST_PATHS, _FEWEST_STACKS, _FEWEST_PROCESSES = 32, 64, 8
_SHARE_PER_PROCESS = 32 << 10
# With more parents that were not found, a fold is made in several steps.
_MOST_MISSED = 30_000
# Seconds. Hosts may reach the folder through a spool, and their clocks differ a little.
_LAG_ACROSS_HOSTS = 5.0
# Seconds for which a fold waits for a new segment. Its writer may have been killed.
_PATIENCE = 0.5
_BOUNDS = bounds.FOR_HELPERS._replace(missed_parents=None)


def fold(folder: str, retention: Retention, lag: float = 0.0, share: int | None = None) -> bool:
    """Fold all but the last `lag` seconds. False if the sampler of another host is at it.

    `share` is the part of the cap that this run can count on, in bytes.
    """
    with locked(os.path.join(folder, layout.FOLD_LOCK), wait=False) as held:
        if not held:
            return False
        for name in layout.names_in(folder):
            if name.startswith((layout.FOLD, layout.FOLDED)) and name.endswith(".tmp"):
                layout.remove(os.path.join(folder, name))
        share = share or retention.cap
        while not _fold(Run(folder, _bounds_for(share)), retention, lag, share):
            gc.collect()  # A walk is full of cycles.
        return True


def _bounds_for(share: int) -> bounds.Bounds:
    """Each fold loads and saves every process that is kept. Under a small cap folds come often, and must be quick."""
    processes = max(4 * _FEWEST_PROCESSES, share // _SHARE_PER_PROCESS)
    return _BOUNDS._replace(processes=min(processes, _BOUNDS.processes or processes))


def _fold(run: Run, retention: Retention, lag: float, share: int) -> bool:
    """False if it stopped early, and left the rest to another."""
    shifts, before, now = run.shifts, run.checkpoint(), time.time_ns()
    folded_until = before.until if before else 0
    del before  # So that it can be freed before the next is made.
    seen = run.clocks()
    if len(seen) > 1:
        lag = max(lag, _LAG_ACROSS_HOSTS)
    until = wanted = max(now - round(lag * 1e9), folded_until)
    _wait_for_new_segments(run.folder)
    try:
        done = _walk(run, until, _MOST_MISSED)
    except bounds.TooManyMissed as stop:
        until = stop.reached
    if until < wanted:
        done = _walk(run, until, None)
    # The shifts stay as they are from now on, since the times in the totals have them.
    draft = _Draft(done, until, dict.fromkeys(seen, 0) | shifts)
    room = min(max(_SMALLEST, share * _ROOM), _LARGEST)
    most_room = min(max(_SMALLEST, share * _MOST_ROOM), 4 * _LARGEST)
    data = draft.encode()
    while len(data) > room and draft.lower_detail():
        data = draft.encode()
    while len(data) > most_room and draft.halve_largest_part():
        data = draft.encode()
    _write(run.folder, data, retention)
    layout.write_json(os.path.join(run.folder, layout.FOLDED), draft.first_unfolded())
    return until == wanted


def _walk(run: Run, until: int, most_missed: int | None) -> Walk:
    options = Options(fold_until=until, bounds=run.bounds._replace(missed_parents=most_missed))
    return walk.repeat(lambda lessons: run.start_walk(options, lessons))


def _wait_for_new_segments(folder: str) -> None:
    """A record that waits for one can be older than the lag. Its parent's time would be settled without it."""
    for name in layout.names_in(folder):
        if name.startswith(layout.PROGRAM) and name.endswith(".seg.tmp"):
            with tolerated():  # It is gone once the segment is ready.
                while abs(time.time() - os.path.getmtime(os.path.join(folder, name))) < _PATIENCE:
                    time.sleep(0.002)


class _Draft:
    """The next checkpoint, which is made smaller until it fits."""

    def __init__(self, done: Walk, until: int, shifts: clocks.Shifts) -> None:
        before, done.saved = done.saved, None
        checkpoint.forget()
        self._walk, self._until, self._shifts = done, until, shifts
        self._level = before.detail if before else 0
        self._samples = samples.fold(done.samplers, before.samples if before else {}, self._thinning())
        self._stacks: dict[str, Any] = {host.name: host.place() for host in done.feed.hosts}
        # Of the journals that are gone, only one that lost stacks still matters.
        lossy = [(name, place) for name, place in (before.stacks if before else {}).items() if place[2]]
        self._stacks = dict(lossy[:1]) | self._stacks

    def _thinning(self) -> samples.Thinning:
        done = self._walk
        apart = done.sources.keys() | (done.segments.keys() - done.retired.journals.keys())
        return samples.Thinning(DETAILS[self._level].sample_bins, apart if done.retired.processes else None)

    def lower_detail(self) -> bool:
        if self._level == len(DETAILS) - 1:
            return False
        self._level += 1
        self._samples = samples.thinner(self._samples, self._thinning())
        return True

    def halve_largest_part(self) -> bool:
        """False if each part is as small as it can be."""
        done = self._walk
        nodes = [done.root, *done.root.walk()]
        paths, stacks, processes = len(nodes), sum(len(node.stacks) for node in nodes), len(done.ended_sources())
        by_size = {
            "paths": (paths - _FEWEST_PATHS) * _PATH_BYTES,
            "stacks": (stacks - paths - _FEWEST_STACKS) * _STACK_BYTES,
            "processes": (processes - _FEWEST_PROCESSES) * _PROCESS_BYTES,
        }
        for part in sorted((part for part in by_size if by_size[part] > 0), key=by_size.__getitem__, reverse=True):
            if part == "paths":
                done.paths.keep(paths // 2)
            elif part == "stacks":
                bounds.lump_stacks(nodes, stacks // 2)
            else:
                done.retire_all_but(processes // 2)
                self._samples = samples.thinner(self._samples, self._thinning())
            left = [done.root, *done.root.walk()]
            if len(left) + sum(len(n.stacks) for n in left) + len(done.ended_sources()) < paths + stacks + processes:
                return True
        return False

    def encode(self) -> bytes:
        done = self._walk
        saved = Checkpoint(
            start=min((node.first_start for node in done.root.walk() if node.count), default=self._until),
            until=self._until,
            detail=self._level,
            shifts=self._shifts,
            journals=save.journals(done.sources.values()),
            retired=dataclasses.asdict(done.retired),
            spans=save.spans(done.scanner, DETAILS[self._level]),
            samples=self._samples,
            stacks=self._stacks,
            sampling=done.feed.sampling(),
        )
        return checkpoint.encode(saved)

    def first_unfolded(self) -> dict[str, int]:
        """For each journal, the segments before this one can go. It only guides the sweep: the checkpoint decides."""
        done = self._walk
        found = {name: each.place.segment + bool(each.finished) for name, each in done.sources.items()}
        found |= {name: done.segments[name][-1] + 1 for name in done.retired.journals if name in done.segments}
        found |= {name: each["next"] for name, each in self._samples.items()}
        found |= {name: place[0] for name, place in self._stacks.items()}
        return {name: number for name, number in found.items() if name in done.segments}


def _write(folder: str, data: bytes, retention: Retention) -> None:
    path = os.path.join(folder, layout.FOLD)
    before = os.path.getsize(path) if os.path.exists(path) else 0
    layout.write_file(path, data)
    grown = layout.whole_blocks(len(data)) - layout.whole_blocks(before)
    if grown > 0:
        retention.claim(folder, grown)
