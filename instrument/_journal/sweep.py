"""One look at the folder of runs, to delete what matters least. It touches only files that we wrote."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._journal import format, layout, liveness, reader, summaries
from instrument._journal.layout import BLOCK, whole_blocks
from instrument._journal.model import State
from instrument._kernel.locks import locked
from instrument._kernel.refusals import exists, tolerated
from instrument._real import os, time

_OF_A_JOURNAL = re.compile(
    r"([ps]-[0-9a-f]{16})\.([0-9]+\.seg|end|stop|status|sent|metrics|copy|lock)(\.[0-9a-f]{8})?(\.tmp)?"
)
_OF_A_RUN = re.compile(
    r"(console-\w+\.txt|dropped\.json)(\.\w+)*|(gather|run\.json)\.[0-9a-f]+\.tmp"
    r"|exit\.\w+\.json(\.status)?|clock\.\w+\.json|metrics-[0-9a-f]+\.lock"
    r"|(totals\.fold|folded\.json|summary\.json)(\.[0-9a-f]+\.tmp)?|fold\.lock"
)
# A run with no journal may be just starting.
_STARTING = 60
# A journal from another host or container counts as live until it has been left alone for this long.
_ABANDONED = 24 * 3600


class _Segment(NamedTuple):
    number: int
    written: float
    name: str


@dataclass
class _Journal:
    segments: list[_Segment] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    state: State = "dead"
    sent: float = 0
    """The segments before this one are exported."""
    folded: int = 0
    """The segments before this one are in the run's totals."""


class _Run:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.sizes: dict[str, int] = {}
        self.journals: dict[str, _Journal] = {}
        self.written = 0.0
        for name in layout.names_in(folder):
            part = _OF_A_JOURNAL.fullmatch(name)
            if part or name == layout.MARKER or _OF_A_RUN.fullmatch(name):
                with tolerated():
                    self._note(name, os.lstat(os.path.join(folder, name)), part and part[1])
        self.size = BLOCK + sum(self.sizes.values())

    def _note(self, name: str, info: os.stat_result, owner: str | None) -> None:
        self.sizes[name] = whole_blocks(info.st_size)
        self.written = max(self.written, info.st_mtime)
        if owner:
            journal = self.journals.setdefault(owner, _Journal())
            if match := layout.SEGMENT.fullmatch(name):
                journal.segments.append(_Segment(int(match[2]), info.st_mtime, name))
            else:
                journal.others.append(name)

    def judge(self) -> None:
        exports = any(name.endswith(".sent") for name in self.sizes)
        folded = layout.read_json(os.path.join(self.folder, layout.FOLDED)) if layout.FOLDED in self.sizes else {}
        for name, journal in self.journals.items():
            journal.segments.sort()
            journal.folded = number if type(number := folded.get(name)) is int else 0
            if not journal.segments:
                continue
            last = journal.segments[-1]
            journal.state = liveness.judge(self.folder, reader.Reader(self.folder, name).peek(last.number)).state
            cursor = layout.cursor_path(self.folder, name)
            complete = exports and layout.read_json(cursor).get("complete") is True
            if journal.state == "unknown" and (complete or time.time() - last.written > _ABANDONED):
                journal.state = "dead"
            # Where spans are waiting for a backend, samples are the lesser loss.
            if complete or (exports and name.startswith(layout.SAMPLER)):
                journal.sent = float("inf")
            elif exports:
                journal.sent = layout.read_count(cursor, "segment")

    def states(self) -> set[State]:
        return {journal.state for journal in self.journals.values() if journal.segments}

    def is_exported(self) -> bool:
        return all(j.segments[-1].number < j.sent for j in self.journals.values() if j.segments)


class Sweep:
    def __init__(self, root: str, own: str) -> None:
        self._root, self._own = root, own
        # What a link leads to is kept elsewhere on purpose, and a newer release's runs are its own business.
        self._runs = [
            _Run(folder)
            for folder in layout.runs(root)
            if not os.path.islink(folder) and layout.version_of(folder) == format.VERSION
        ]
        self.used = 3 * BLOCK + summaries.kept_size(root) + sum(run.size for run in self._runs)
        self.dropped_runs = self.writers = 0

    def free(self, high: int, low: int) -> None:
        """If more than `high` bytes are used, delete down to `low`. What is folded or exported goes first.

        The steps: finished runs, the oldest segments of live ones, and only if need be the journals of other hosts
        and containers, which cannot be judged from here.
        """
        for run in self._runs:
            run.judge()
        self.writers = sum(j.state == "running" for run in self._runs for j in run.journals.values())
        overs: list[set[State]] = [{"dead"}, {"dead", "unknown"}]
        for over in overs:
            if self.used > high:
                self._remove_runs(over, low, high)
                self._remove_segments(over, low, high)

    def _remove_runs(self, over: set[State], goal: int, cap: int) -> None:
        finished = [
            run
            for run in self._runs
            if run.folder != self._own and run.states() <= over
            if run.states() or time.time() - run.written > _STARTING
        ]
        gone, kept = set(), []
        for run in sorted(finished, key=lambda run: not run.is_exported()):
            if self.used <= goal:
                break
            kept.append(summaries.take(run.folder))
            # The marker goes last, so that a sweep that is killed leaves a run for the next one.
            for name in sorted(run.sizes, key=lambda name: name == layout.MARKER):
                self._remove(run, name)
            if layout.hidden_from_git(run.folder):
                layout.remove(os.path.join(run.folder, layout.IGNORE))
            with tolerated():
                os.rmdir(run.folder)
            self.used -= BLOCK
            self.dropped_runs += 1
            gone.add(run)
        self._runs = [run for run in self._runs if run not in gone]
        if any(kept):
            self.used -= summaries.kept_size(self._root)
            summaries.keep(self._root, list(filter(None, kept)), cap)
            self.used += summaries.kept_size(self._root)

    def _remove_segments(self, over: set[State], goal: int, enough: int) -> None:
        order = []
        for index, run in enumerate(self._runs):
            for name, journal in run.journals.items():
                written = 0.0
                for segment in journal.segments if journal.state in over else journal.segments[:-1]:
                    written = max(written, segment.written)  # Whatever the clock did, a journal goes in order.
                    needed = segment.number >= journal.folded, segment.number >= journal.sent
                    order.append((needed, written, index, name, segment.number))
        dropped: Counter[str] = Counter()
        taking = False, False
        for needed, _, index, name, number in sorted(order):
            # The room between the two marks only spares sweeps. That is not worth a greater kind of loss.
            if self.used <= (goal if needed == taking else enough):
                break
            taking = needed
            run = self._runs[index]
            journal = run.journals[name]
            # It may have begun another segment between our look at the folder and its end.
            if len(journal.segments) == 1 and not exists(layout.segment_path(run.folder, name, number + 1)):
                # With its last segment goes the only count of its spans. That falls to whoever removes it.
                with tolerated():
                    count = reader.count_spans(run.folder, name, number)
                    os.unlink(layout.segment_path(run.folder, name, number))
                    dropped[run.folder] += count
                for other in journal.others:
                    self._remove(run, other)
            self._remove(run, journal.segments.pop(0).name)
        for folder, count in (+dropped).items():
            path = os.path.join(folder, layout.DROPPED)
            # A writer that has waited too long sweeps beside the one that has the folder of runs.
            with tolerated(), locked(folder, wait=2.0):
                layout.write_json(path, {"spans": layout.read_count(path, "spans") + count})

    def _remove(self, run: _Run, name: str) -> None:
        layout.remove(os.path.join(run.folder, name))
        self.used -= run.sizes.pop(name)
