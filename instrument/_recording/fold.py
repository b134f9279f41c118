"""Folds what a run has recorded into its checkpoint, so that the size cap takes only detail."""

from __future__ import annotations

import os
import time

from instrument._journal import layout
from instrument._journal.retention import Retention
from instrument._kernel.locks import locked
from instrument._kernel.refusals import tolerated
from instrument._recording import clocks, samples
from instrument._recording.run import Run
from instrument._recording.scan import checkpoint, walk
from instrument._recording.scan.checkpoint import DETAILS, Checkpoint
from instrument._recording.scan.loss import OUTGROWN
from instrument._recording.scan.scanner import Hints
from instrument._recording.scan.walk import Walk

# Of the cap: the room that a checkpoint should keep to, and the room beyond which folding stops.
_SHARE, _MOST_SHARE = 1 / 16, 1 / 4
_LARGEST = 4 << 20
_MOST_PATHS, _MOST_MISSED = 10_000, 30_000
# Seconds. Hosts may reach the folder through a spool, and their clocks differ a little.
_LAG_ACROSS_HOSTS = 5.0
# Seconds for which a fold waits for a new segment. Its writer may have been killed.
_PATIENCE = 0.5


def fold(folder: str, retention: Retention, lag: float = 0.0) -> bool:
    """Fold all but the last `lag` seconds. False if the totals outgrew their room, as when no two names are alike."""
    with locked(os.path.join(folder, layout.FOLD_LOCK), wait=False) as held:
        if not held:
            return True  # The sampler of another host is at it.
        for name in layout.names_in(folder):
            if name.startswith((layout.FOLD, layout.FOLDED)) and name.endswith(".tmp"):
                layout.remove(os.path.join(folder, name))
        try:
            while not _fold(Run(folder), retention, lag):
                pass
        except _Outgrown:
            index = os.path.join(folder, layout.FOLDED)
            layout.write_json(index, layout.read_json(index) | {OUTGROWN: True})
            return False
        return True


class _Outgrown(Exception):
    pass


class _Enough(Exception):
    """A fold should stop at the moment in `args`, and leave the rest to the next."""


def _walk(folder: str, shifts: clocks.Shifts, before: Checkpoint | None, until: int, may_stop: bool) -> Walk:
    """The job is charged for a fold's memory, so what grows with the spans is checked at every segment."""
    walks: list[Walk] = []

    def check(*_: int) -> None:
        scanner = walks[0].scanner
        if sum(1 for _ in scanner.root.walk()) > _MOST_PATHS:
            raise _Outgrown
        if may_stop and len(scanner.found.missed) > _MOST_MISSED:
            reached = max(cursor.latest for cursor in scanner.cursors.values())
            if (before.until if before else 0) < reached < until:
                raise _Enough(reached)

    def make(hints: Hints | None) -> Walk:
        walks[:] = [Walk(folder, shifts, before, hints=hints, fold_until=until, progress=check)]
        return walks[0]

    return walk.read(make, until)


def _wait_for_new_segments(folder: str) -> None:
    """A record that waits for one can be older than the lag. Its parent's time would be settled without it."""
    for name in layout.names_in(folder):
        if name.startswith(layout.PROGRAM) and name.endswith(".seg.tmp"):
            with tolerated():  # It is gone once the segment is ready.
                while abs(time.time() - os.path.getmtime(os.path.join(folder, name))) < _PATIENCE:
                    time.sleep(0.002)


def _fold(run: Run, retention: Retention, lag: float) -> bool:
    """False if it stopped early."""
    shifts, before, now = run.shifts, run.checkpoint(), time.time_ns()
    seen = {clocks.clock_of(journal.process) for journal in run.journals(layout.PROGRAM)}
    lag = max(lag, _LAG_ACROSS_HOSTS) if len(seen) > 1 else lag
    until = wanted = max(now - round(lag * 1e9), before.until if before else 0)
    _wait_for_new_segments(run.folder)
    try:
        done = _walk(run.folder, shifts, before, until, may_stop=True)
    except _Enough as enough:
        until = enough.args[0]
    if until < wanted:
        done = _walk(run.folder, shifts, before, until, may_stop=False)
    level = before.detail if before else 0
    sampled = samples.fold(done.samplers, before.samples if before else {}, DETAILS[level].sample_bins)
    stacks = (before.stacks if before else {}) | {feed.name: feed.place() for feed in done.feeds}
    start = min((node.first_start for node in done.root.walk() if node.count), default=until)
    while True:
        journals, spans = checkpoint.save(done.scanner, DETAILS[level])
        # The shifts stay as they are from now on, since the times in the totals have them.
        saved = Checkpoint(start, until, level, dict.fromkeys(seen, 0) | shifts, journals, spans, sampled, stacks)
        data = checkpoint.encode(saved)
        if len(data) <= min(_LARGEST, max(4 * layout.BLOCK, retention.cap * _SHARE)) or level == len(DETAILS) - 1:
            break
        level += 1
        sampled = samples.thinner(sampled, DETAILS[level].sample_bins)
    if len(data) > min(4 * _LARGEST, retention.cap * _MOST_SHARE):
        raise _Outgrown
    _write(run.folder, data, retention)
    layout.write_json(os.path.join(run.folder, layout.FOLDED), _first_unfolded(done, saved))
    return until == wanted


def _write(folder: str, data: bytes, retention: Retention) -> None:
    path = os.path.join(folder, layout.FOLD)
    grown = layout.whole_blocks(len(data)) - (layout.whole_blocks(os.path.getsize(path)) if os.path.exists(path) else 0)
    layout.write_file(path, data)
    if grown > 0:
        retention.claim(folder, grown)


def _first_unfolded(done: Walk, saved: Checkpoint) -> dict[str, int]:
    """For each journal, the segments before this one can go. It only guides the sweep: the checkpoint is the truth."""
    found = {source.name: source.position[0] + bool(source.finished) for source in done.sources}
    found |= {name: each["next"] for name, each in saved.samples.items()}
    found |= {name: place[0] for name, place in saved.stacks.items()}
    return {name: number for name, number in found.items() if name in done.segments}
