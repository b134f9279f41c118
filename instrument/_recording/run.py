"""A whole run, read as a stream so that memory does not grow with it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

from instrument._journal import format, layout
from instrument._journal.model import Reading, Sample
from instrument._journal.segments import NewerFormat, Segment
from instrument._recording import checkpoint, samples
from instrument._recording.checkpoint import Checkpoint, Unusable
from instrument._recording.clocks import Clock, Shifts, clock_of
from instrument._recording.journal import Journal, journals
from instrument._recording.scan import walk
from instrument._recording.scan.bounds import FOR_READERS, Bounds
from instrument._recording.scan.walk import Lessons, Options, Progress, Walk

__all__ = ["Progress", "Run"]


class Run:
    def __init__(self, folder: str, bounds: Bounds = FOR_READERS) -> None:
        self.folder = folder
        self.id = os.path.basename(folder)
        self.bounds = bounds
        self._problems: dict[str, None] = {}
        self._checkpoint_is_usable = True
        self._shifts: Shifts | None = None
        self._refuse_newer(layout.journals(folder))

    def _refuse_newer(self, segments: dict[str, list[int]]) -> None:
        version = layout.version_of(self.folder) or 0
        files = (Segment(self.folder, name, n) for name, numbers in segments.items() for n in numbers)
        # One newer version among ours, in a header that is not whole, is more likely damage.
        claims = itertools.takewhile(lambda claim: claim > format.VERSION, map(Segment.claimed_version, files))
        if (newer := list(claims)) and len(newer) == sum(map(len, segments.values())):
            version = max(version, *newer)
        if version > format.VERSION:
            raise NewerFormat(self.folder, version)

    @property
    def problems(self) -> list[str]:
        """What could not be read of its checkpoint and its samples, so far."""
        return list(self._problems)

    def checkpoint(self) -> Checkpoint | None:
        """The totals that were folded before the size cap took their segments."""
        try:
            return checkpoint.load(self.folder) if self._checkpoint_is_usable else None
        except Unusable as error:
            self._do_without_checkpoint(error)
            return None

    def _do_without_checkpoint(self, error: Unusable) -> None:
        self._checkpoint_is_usable = False
        self._problems[str(error)] = None

    # Clocks

    def clocks(self) -> set[Clock]:
        """Of the programs whose journals are in the folder."""
        programs = (item for item in layout.journals(self.folder).items() if item[0].startswith(layout.PROGRAM))
        return {clock_of(Journal(self.folder, name, numbers).process) for name, numbers in programs}

    @property
    def shifts(self) -> Shifts:
        """What is added to the times of hosts whose clocks are off. With several hosts, finding out takes a walk."""
        if self._shifts is None:
            self._find_shifts(Options(bounds=self.bounds), None)
        return self._shifts or {}

    def _find_shifts(self, options: Options, progress: Progress | None) -> Walk | None:
        """Returns the walk that this took, if any, where it shows that no clock needs a new shift."""
        saved = self.checkpoint()
        self._shifts = known = saved.shifts if saved else {}
        found = self.clocks()
        if len(found | known.keys()) < 2 or found <= known.keys():
            return None
        trial = self.walk(options, progress)
        self._shifts = trial.infer_shifts()
        return trial if self._shifts == known else None

    # Reading

    def start_walk(self, options: Options, lessons: Lessons, progress: Progress | None = None) -> Walk:
        shifts = self.shifts
        try:
            return Walk(self.folder, shifts, self.checkpoint(), options, lessons, progress)
        except Unusable as error:
            self._do_without_checkpoint(error)
            return Walk(self.folder, shifts, None, options, lessons, progress)

    def walk(self, options: Options, progress: Progress | None = None) -> Walk:
        """To the run's end."""
        sees_the_whole_run = not (options.window.is_timed or options.detail_only)
        if self._shifts is None and sees_the_whole_run and (trial := self._find_shifts(options, progress)):
            return trial
        return walk.repeat(lambda lessons: self.start_walk(options, lessons, progress)).finish()

    def journals(self, role: str) -> list[Journal]:
        return journals(self.folder, role, shifts=self.shifts)

    def samples(self) -> Iterator[Sample | Reading]:
        """Everything that the samplers recorded, each sampler's in order. Past the size cap the oldest are thinned."""
        return samples.read(self.folder, self.shifts, self._problems)
