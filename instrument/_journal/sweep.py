"""One look at a user's runs in the folder of runs, to delete what matters least. It touches only files that we wrote.

There are two ways to make room. *Trimming* takes a run's oldest segments, always from the run that is then the
largest. If they were folded, only detail is lost and the totals stay whole. *Removing* takes a run that is over, and
keeps its summary. `_STEPS` puts these in order, from the least loss to the greatest.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument._journal import delivery, format, layout, liveness, reader, summaries
from instrument._journal.layout import BLOCK, whole_blocks
from instrument._journal.model import State, facts_of
from instrument._journal.segments import Segment
from instrument._kernel.locks import locked
from instrument._kernel.refusals import exists, tolerated
from instrument._real import os, time
from instrument._settings import Settings

# Seconds. A run with no journal may be just starting.
_STARTING = 60
# Seconds. A journal from another host or container counts as live until it has been left alone for this long.
_ABANDONED = 24 * 3600
# The folder of runs' own small files.
_BOOKKEEPING = 3 * BLOCK


class Worth(enum.IntEnum):
    """How much a run or a segment would be missed."""

    ORDINARY = 0
    FAILED = 1
    """Of a run that failed or was killed: the kind that people come back to."""
    UNSENT = 2
    """It has spans that are waiting for a backend, or to be copied from a spool."""


class _Trim(NamedTuple):
    worth: Worth
    """This much, or less."""
    only_folded: bool = False
    runs_over: float = 0.0
    """A run is trimmed only while it holds more than this share of the cap."""
    leave: float = 0.0
    """The step stops when the runs that it takes from hold this share of the cap between them."""


class _Remove(NamedTuple):
    worth: Worth
    leave: float = 0.0


# Runs that are worth more may hold this share of the cap. Beyond it, they would leave a live run no room to be folded.
_KEPT = 0.6
_STEPS = (
    # A chatty run pays for itself.
    _Trim(Worth.ORDINARY, only_folded=True, leave=1 / 4),
    _Trim(Worth.FAILED, only_folded=True, runs_over=1 / 2),
    _Trim(Worth.ORDINARY, runs_over=1 / 2),
    # Then everything else that is ordinary.
    _Remove(Worth.ORDINARY),
    _Trim(Worth.ORDINARY, only_folded=True),
    _Trim(Worth.UNSENT, runs_over=_KEPT),
    _Remove(Worth.UNSENT, leave=_KEPT),
    _Trim(Worth.ORDINARY),
    # Only then what is worth more, and again the large before the small.
    _Trim(Worth.FAILED, runs_over=1 / 8),
    _Trim(Worth.UNSENT, runs_over=1 / 8),
    _Remove(Worth.UNSENT),
    _Trim(Worth.UNSENT),
)


class _SegmentFile(NamedTuple):
    written: float
    journal: str
    number: int
    name: str


@dataclass
class _Journal:
    segments: list[_SegmentFile] = field(default_factory=list)
    """Oldest first."""
    other_files: list[str] = field(default_factory=list)
    state: State = "dead"
    first_unsent: float = float("inf")
    """The segments from this one on have spans that are waiting for a backend."""
    first_unfolded: int = 0
    exported: bool = False
    """A backend has all of it."""


class _Run:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.sizes: dict[str, int] = {}
        self.journals: dict[str, _Journal] = {}
        self.size = BLOCK
        self.written = 0.0
        self.max_size = 0
        """The largest that any of its programs was given, or 0 if none recorded it."""
        for name in layout.names_in(folder):
            of_a_journal = layout.FILE_OF_A_JOURNAL.fullmatch(name)
            if of_a_journal or layout.FILE_OF_A_RUN.fullmatch(name):
                with tolerated():
                    self._add(name, of_a_journal[1] if of_a_journal else None)
        self.journals = {name: journal for name, journal in self.journals.items() if journal.segments}
        folded = layout.read_json(os.path.join(folder, layout.FOLDED)) if layout.FOLDED in self.sizes else {}
        for name, journal in self.journals.items():
            journal.segments.sort(key=lambda segment: segment.number)
            journal.first_unfolded = layout.count_in(folded, name)
            self._judge(name, journal)

    def _add(self, name: str, owner: str | None) -> None:
        info = os.lstat(os.path.join(self.folder, name))
        self.sizes[name] = whole_blocks(info.st_size)
        self.size += self.sizes[name]
        self.written = max(self.written, info.st_mtime)
        if owner:
            journal = self.journals.setdefault(owner, _Journal())
            if match := layout.SEGMENT.fullmatch(name):
                journal.segments.append(_SegmentFile(info.st_mtime, owner, int(match[2]), name))
            else:
                journal.other_files.append(name)

    def _judge(self, name: str, journal: _Journal) -> None:
        last = journal.segments[-1]
        process = reader.Reader(self.folder, name).peek(last.number)
        journal.state = liveness.judge(self.folder, process).state
        if journal.state == "unknown" and time.time() - last.written > _ABANDONED:
            journal.state = "dead"
        if not name.startswith(layout.PROGRAM):
            return
        self.max_size = max(self.max_size, facts_of(process).max_size or 0)
        if layout.is_spool(self.folder):
            journal.first_unsent = 0  # A segment is deleted from there once it has been copied.
            return
        if f"{name}.to" in self.sizes:
            exports = "TRACES" in delivery.destinations(self.folder, name)
        else:
            exports = bool(facts_of(process).exports) or f"{name}.sent" in self.sizes
        if exports and f"{name}.copy" not in self.sizes:
            cursor = delivery.load_cursor(self.folder, name, elsewhere=True)
            journal.exported = delivery.is_all_sent(self.folder, name, cursor)
            if not journal.exported:
                journal.first_unsent = cursor.first_unsent[0]
            if cursor.complete and journal.state == "unknown":
                journal.state = "dead"

    def states(self) -> set[State]:
        return {journal.state for journal in self.journals.values()}

    def is_live(self) -> bool:
        return "running" in self.states()

    def is_unsent(self) -> bool:
        return any(journal.first_unsent < float("inf") for journal in self.journals.values())

    def is_exported(self) -> bool:
        return any(journal.exported for journal in self.journals.values())

    @functools.cached_property
    def failed(self) -> bool:
        """Of a run that is over. Without a summary to say so, any process that did not exit well counts."""
        status = layout.read_json(os.path.join(self.folder, layout.SUMMARY)).get("status")
        if status is not None:
            return status in ("failed", "killed")
        if any(name.endswith(".status") for name in self.sizes):
            return True
        programs = (name for name in self.journals if name.startswith(layout.PROGRAM))
        return not all(map(self._exited_well, programs))

    def _exited_well(self, name: str) -> bool:
        if f"{name}.stop" in self.sizes:
            return True  # A worker that its pool shut down.
        last = reader.Reader(self.folder, name)
        deque(last.read_segments([self.journals[name].segments[-1].number]), maxlen=0)
        facts = facts_of(last.process)
        return bool(facts.exited) and not facts.failure and not facts.ending


class Sweep:
    def __init__(self, root: str, own: str, max_size: int = Settings().max_size) -> None:
        """`own` is the folder of the run that needs the room, and `max_size` is that run's setting."""
        self._root, self._own = root, own
        user = _owner(own)
        runs = [_Run(folder) for folder in layout.runs(root) if _is_ours(folder, user)]
        self.used = _BOOKKEEPING + summaries.kept_size(root) + sum(run.size for run in runs)
        self.writers = sum(journal.state == "running" for run in runs for journal in run.journals.values())
        self.live_runs = sum(run.is_live() or run.folder == own for run in runs)
        self.dropped_runs = 0
        spared = {run for run in runs if run.folder != own and _is_beyond(max_size, run)}
        self.spared = sum(run.size for run in spared)
        self._runs = [run for run in runs if run not in spared]
        self._ended: set[State] = {"dead"}
        """The states in which a journal counts as over."""

    def free(self, high: int, low: int, cap: int | None = None) -> None:
        """If more than `high` bytes are used, delete down to `low`. The shares in `_STEPS` are of `cap`."""
        cap = high if cap is None else cap
        # The journals of other hosts and containers cannot be judged from here, so they count as live if they can.
        rounds: list[set[State]] = [{"dead"}, {"dead", "unknown"}]
        for ended in rounds:
            self._ended = ended
            for step in _STEPS:
                # The room between the two marks only spares sweeps. That is not worth a greater kind of loss.
                if self.used <= high:
                    return
                if isinstance(step, _Trim):
                    self._trim(step, low, cap)
                else:
                    self._remove_runs(step, low, cap)

    def _is_over(self, run: _Run) -> bool:
        if run.folder == self._own:
            return False
        if not run.journals:
            return time.time() - run.written > _STARTING
        return run.states() <= self._ended

    def _remove_runs(self, step: _Remove, goal: int, cap: int) -> None:
        over = [run for run in self._runs if self._is_over(run)]
        over.sort(key=lambda run: (run.is_unsent(), not run.is_exported()))  # And otherwise the oldest first.
        held = sum(run.size for run in over)
        removed, kept_summaries = set(), []
        for run in over:
            if self.used <= goal or held <= step.leave * cap:
                break
            if _is_worth_at_most(run, step.worth):
                held -= run.size
                kept_summaries.append(summaries.take(run.folder))
                self._remove_run(run)
                removed.add(run)
        self._runs = [run for run in self._runs if run not in removed]
        if any(kept_summaries):
            self.used -= summaries.kept_size(self._root)
            summaries.keep(self._root, list(filter(None, kept_summaries)), cap)
            self.used += summaries.kept_size(self._root)

    def _remove_run(self, run: _Run) -> None:
        # The marker goes last, so that a sweep that is killed leaves a run for the next one.
        for name in sorted(run.sizes, key=lambda name: name == layout.MARKER):
            self._remove_file(run, name)
        layout.show_to_git(run.folder)
        with tolerated():
            os.rmdir(run.folder)
        self.used -= BLOCK
        self.dropped_runs += 1

    def _trim(self, step: _Trim, goal: int, cap: int) -> None:
        # Each segment with the size that its run will have when its turn comes. The largest goes first.
        turns: list[tuple[int, _Run, _SegmentFile]] = []
        for run in self._runs:
            if run.size > step.runs_over * cap:
                size = run.size
                for segment in self._trimmable(run, step):
                    turns.append((size, run, segment))
                    size -= run.sizes[segment.name]
        turns.sort(key=lambda turn: -turn[0])
        held = sum(run.size for run in {run for _, run, _ in turns})
        dropped: Counter[str] = Counter()
        for size, run, segment in turns:
            if self.used <= goal or size <= step.runs_over * cap or held <= step.leave * cap:
                break
            held -= run.sizes[segment.name]
            dropped[run.folder] += self._remove_segment(run, segment)
        for folder, count in (+dropped).items():
            path = os.path.join(folder, layout.DROPPED)
            # A writer that has waited too long sweeps beside the one that has the folder of runs.
            with tolerated(), locked(folder, wait=2.0):
                layout.write_json(path, {"spans": layout.read_count(path, "spans") + count})

    def _trimmable(self, run: _Run, step: _Trim) -> list[_SegmentFile]:
        """The segments that this step may take from the run, oldest first."""
        is_over, found = self._is_over(run), []
        for journal in run.journals.values():
            written = 0.0
            for segment in journal.segments:
                folded = segment.number < journal.first_unfolded
                if step.only_folded and not folded:
                    break
                if step.worth < Worth.UNSENT and segment.number >= journal.first_unsent:
                    break
                # A live process writes to its last segment. In a run that is over, that says how the process ended.
                is_last = segment is journal.segments[-1]
                if is_last and (journal.state not in self._ended or (is_over and not folded)):
                    break
                written = max(written, segment.written)  # Whatever the clock did, a journal goes in order.
                found.append(segment._replace(written=written))
        if found and is_over and step.worth < Worth.FAILED and run.failed:
            return []
        return sorted(found)

    def _remove_segment(self, run: _Run, segment: _SegmentFile) -> int:
        """Returns the number of spans whose only count went with it."""
        name, number = segment.journal, segment.number
        journal, uncounted = run.journals[name], 0
        # It may have begun another segment between our look at the folder and its end.
        if len(journal.segments) == 1 and not exists(layout.segment_path(run.folder, name, number + 1)):
            # With its last segment goes the only count of its spans. That falls to whoever removes it.
            with tolerated():
                count = Segment(run.folder, name, number).count_spans()
                os.unlink(layout.segment_path(run.folder, name, number))
                uncounted = count
            for other in journal.other_files:
                self._remove_file(run, other)
        self._remove_file(run, journal.segments.pop(0).name)
        if not journal.segments:
            del run.journals[name]
        return uncounted

    def _remove_file(self, run: _Run, name: str) -> None:
        layout.remove(os.path.join(run.folder, name))
        size = run.sizes.pop(name)
        run.size -= size
        self.used -= size


def _owner(folder: str) -> int | None:
    """By the file system, which may know this user by another number than the kernel does."""
    with tolerated():
        return os.lstat(folder).st_uid
    return None


def _is_ours(folder: str, user: int | None) -> bool:
    """Each user has a cap of their own."""
    # What a link leads to is kept elsewhere on purpose, and a newer release's runs are its own business.
    if os.path.islink(folder) or layout.version_of(folder) != format.VERSION:
        return False
    return user is None or _owner(folder) == user


def _is_beyond(max_size: int, run: _Run) -> bool:
    """A job with a small cap has no right to what another, with a larger one, has yet to send or may be writing."""
    if run.is_unsent():
        return (run.max_size or Settings().max_size) > max_size
    return run.max_size > max_size and bool(run.states() - {"dead"})


def _is_worth_at_most(run: _Run, worth: Worth) -> bool:
    if worth == Worth.UNSENT:
        return True
    return not run.is_unsent() and (worth == Worth.FAILED or not run.failed)
