"""One walk through a run: from its checkpoint if it has one, to its end or to the moment at which a fold stops."""

from __future__ import annotations

import gc
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from instrument._journal import layout
from instrument._journal.model import Span
from instrument._recording import checkpoint, clocks, inference, unended
from instrument._recording.checkpoint import Checkpoint
from instrument._recording.journal import Journal
from instrument._recording.scan import bounds, kept, restore, retired, source
from instrument._recording.scan.bounds import FOR_READERS, Bounds, PathBound, Skeleton
from instrument._recording.scan.open_spans import OpenSpan, Stage
from instrument._recording.scan.scanner import DONE, NEVER, Hints, Rows, Scanner
from instrument._recording.scan.slices import Slicer
from instrument._recording.scan.source import Listener, Source
from instrument._recording.scan.stack_feed import StackFeed
from instrument._recording.scan.totals import OTHER, Node, usage_record
from instrument._recording.stacks import reader as stack_reader
from instrument._recording.table import RowOptions, Table
from instrument._recording.window import WHOLE_RUN, Window

Progress = Callable[[int, int], None]
"""Called with the segments read so far, and all of them."""

_MOST_WALKS = 6
# A record from this far in the future has a time that its program made up.
_WRONG_TIME_NS = 60_000_000_000
# The bounds are checked each time that this many bytes have been read.
_CHECK_EVERY = 512 << 10
_LARGE = 2 << 20
_PROGRAM_JOURNAL = re.compile(layout.PROGRAM + r"-[0-9a-f]{16}")


class Options(NamedTuple):
    window: Window = WHOLE_RUN
    rows: RowOptions | None = None
    """Also collect the single calls."""
    detail_only: bool = False
    """Read every segment that is left, and stacks only for slices. A checkpoint then only tells where parents were."""
    fold_until: int | None = None
    bounds: Bounds = FOR_READERS

    @property
    def has_slices(self) -> bool:
        return self.rows is not None and self.rows.slices

    def resumes(self, saved: Checkpoint | None) -> bool:
        """Folded totals cannot be cut, so a window must hold all of their time."""
        return saved is not None and not self.detail_only and self.window.holds(saved.start, saved.until)


class Lessons(NamedTuple):
    """What earlier walks have found out for this one."""

    hints: Hints | None = None
    paths: Skeleton | None = None


def dropped_with_journals(folder: str) -> int:
    """Spans of journals that retention removed altogether, here or on a host that they were gathered from."""
    names = (name for name in layout.names_in(folder) if name.startswith(layout.DROPPED) and not name.endswith(".tmp"))
    return sum(layout.read_count(os.path.join(folder, name), "spans") for name in names)


class Walk:
    def __init__(
        self,
        folder: str,
        shifts: clocks.Shifts,
        saved: Checkpoint | None,
        options: Options,
        lessons: Lessons,
        progress: Progress | None = None,
    ) -> None:
        """Raises `checkpoint.Unusable`."""
        self.folder, self.shifts, self.saved, self.options, self.lessons = folder, shifts, saved, options, lessons
        self.resumed = options.resumes(saved)
        self.root = Node("", None)
        self.scanner = Scanner(self.root, _merged(lessons.hints), options.window.since, options.window.until)
        self.segments = layout.journals(folder)
        self.dropped_with_journals = dropped_with_journals(folder)
        """As of the listing. In a live run, journals that this walk never saw may come and go before it ends."""
        self.sources: dict[str, Source] = {}
        self.retired = retired.Retired()
        self.samplers: list[Journal] = []
        self.unended: dict[Span, Node] = {}
        """The spans that were killed or are still open. This and `table` are there after `finish`."""
        self.table = Table()
        self.bytes_read = 0
        self._progress = progress
        self._segments_read = self._segments_to_read = self._unchecked_bytes = 0
        self._heartbeats = inference.Heartbeats(folder)
        self._crossings = clocks.Crossings()
        self.scanner.on_crossing = self._crossings.add
        if options.fold_until is not None:
            self.scanner.horizon = time.time_ns() + _WRONG_TIME_NS
            self.scanner.recent_ids = restore.RECENT_IDS
        if saved is not None:
            self._restore(saved)
        if options.rows is not None:
            self.scanner.rows = Rows(options.rows)
        self.paths = PathBound(self.scanner, options.bounds, options.window)
        if lessons.paths is not None:
            self.paths.keep_only(lessons.paths)
        self._schedule_programs()
        self.feed = self._schedule_stacks()
        if options.has_slices:
            self.feed.slicer = Slicer(is_cut=self.lost_stacks)

    # Setting out

    def _restore(self, saved: Checkpoint) -> None:
        try:
            if not self.resumed:
                restore.parents(self.scanner, saved.spans)
                return
            self.retired = restore.retired(saved.retired)
            self.retired.forget_all_but(self.segments)
            for name, values in saved.journals.items():
                checkpoint.check(_PROGRAM_JOURNAL.fullmatch(name))
                restore.source(self._add_source(name), values, self.shifts)
            restore.spans(self.scanner, saved.spans)
        except checkpoint.DAMAGE:
            raise checkpoint.Unusable from None

    def _journal(self, name: str) -> Journal:
        journal = Journal(self.folder, name, list(self.segments.get(name, ())), self.shifts)
        journal.heartbeats = self._heartbeats
        return journal

    def _add_source(self, name: str) -> Source:
        listener = Listener(self._segment_read, self._grew)
        in_fold = self.options.fold_until is not None
        self.sources[name] = Source(self._journal(name), self.scanner, listener, in_fold=in_fold)
        return self.sources[name]

    def _schedule(self, each: Source) -> None:
        each.cursor.clock = self._crossings.number(each.journal.process)
        self.scanner.schedule(0 if each.place.segment else source.began(each.journal), each.cursor)

    def _schedule_programs(self) -> None:
        programs = [name for name in self.segments if name.startswith(layout.PROGRAM)]
        new = [name for name in programs if name not in self.sources and name not in self.retired.journals]
        self._segments_to_read = sum(len(self.segments[name]) for name in new)
        for each in self.sources.values():
            self._segments_to_read += sum(number > each.place.segment for number in each.journal.segments)
        most = self.options.bounds.processes
        if most is not None and len(new) > most:
            _Arrivals(self.scanner, {name: source.began(self._journal(name)) for name in new}, self._arrive)
        else:
            for name in new:
                self._add_source(name)
        for name in sorted(self.sources):
            self._schedule(self.sources[name])

    def _arrive(self, name: str) -> None:
        self._schedule(self._add_source(name))

    def _schedule_stacks(self) -> StackFeed:
        reads_stacks = self.options.has_slices or not self.options.detail_only
        names = [name for name in self.segments if name.startswith(layout.SAMPLER)] if reads_stacks else []
        journals = list(map(self._journal, names))
        self.samplers = [journal for journal in journals if not stack_reader.is_stack_journal(journal)]
        saved = self.saved if self.resumed else None
        return StackFeed(journals, self.scanner, saved, self.options.fold_until or NEVER, self._grew)

    # On the way

    def _segment_read(self) -> None:
        self._segments_read += 1
        if self._progress is not None:
            self._progress(self._segments_read, self._segments_to_read)
        most = self.options.bounds.missed_parents
        if most is not None and len(self.scanner.found.missed) > most:
            reached = max(cursor.last_time for cursor in self.scanner.cursors.values())
            if (self.saved.until if self.saved else 0) < reached < (self.options.fold_until or NEVER):
                raise bounds.TooManyMissed(reached)

    def _grew(self, size: int) -> None:
        """Totals grow by no more than a few times what is read, so that decides how often they are checked."""
        self.bytes_read += size
        self._unchecked_bytes += size
        if self._unchecked_bytes >= _CHECK_EVERY:
            self._unchecked_bytes = 0
            self.paths.enforce()
            self._enforce_other_bounds()

    def _enforce_other_bounds(self) -> None:
        bounds.enforce_on_stacks(self.root, self.options.bounds)
        most = self.options.bounds.processes
        if most is not None and len(self.ended_sources()) > most:
            self.retire_all_but(most // 2)

    def ended_sources(self) -> list[Source]:
        return [each for each in self.sources.values() if each.is_over]

    def retire_all_but(self, keep: int) -> None:
        leaving = retired.least_remarkable(self.ended_sources(), keep)
        for _ in self._close_unended(leaving):
            pass
        for each in leaving:
            self.retired.add(each)
            del self.sources[each.journal.name], self.scanner.cursors[each.journal.name]
            self.scanner.busy.pop(each.cursor, None)

    def run(self) -> None:
        """To the end, or to where the fold stops."""
        for batch in self.batches():
            self.table.extend(batch)
        self.paths.finish()
        self._enforce_other_bounds()

    def batches(self) -> Iterator[Table]:
        """Run, and give the rows of the spans that have ended, if the options ask for them."""
        has_stopped = False
        while not has_stopped:
            has_stopped = self.scanner.run(self.options.fold_until or NEVER)
            if self.scanner.rows is not None:
                yield self.scanner.rows.take()

    # Afterwards

    def lessons_for_another(self) -> Lessons | None:
        """None if another walk would give the same."""
        found, given = self.scanner.found, self.lessons.hints
        if given is None:
            has_news = bool(found.missed or found.renamed)
        else:
            has_news = bool(found.early.keys() - given.early.keys() or found.renamed)
        if has_news:
            return Lessons(_merged(found, given))
        # Only now that every span is under its parent do we know which paths matter.
        if self.paths.needs_another_walk and self.lessons.paths is None:
            return Lessons(given, self.paths.skeleton())
        return None

    @property
    def lost_stacks(self) -> bool:
        return any(host.lost for host in self.feed.hosts)

    def infer_shifts(self) -> clocks.Shifts:
        ends = ((each.journal.process, each.cursor.last_end) for each in self.sources.values())
        return self._crossings.infer(ends, self.shifts)

    def finish(self) -> Walk:
        """At the run's end, count the spans that are still open."""
        self.unended = {call.span(): node for node, call in self.scanner.killed}
        unended_rows = self.close_unended()
        self.unended.update(zip(map(unended_rows.span, range(len(unended_rows))), unended_rows.nodes, strict=True))
        if self.options.rows is not None:
            self.table.extend(unended_rows)
            if self.paths.has_lumped:
                self.table.move_to(self.counterpart, lambda process: process)
        return self

    def close_unended(self) -> Table:
        self.scanner.rows = None
        rows = Table()
        for span, was_open in self._close_unended([self.sources[name] for name in sorted(self.sources)]):
            rows.append(span, was_open.node, was_open.rare_path)
        return rows

    def _close_unended(self, sources: list[Source]) -> Iterator[tuple[Span, OpenSpan]]:
        for each in sources:
            each.journal.open = {span.id: span.call(span.start).span() for span in each.cursor.open.in_order()}
        for span in unended.spans([each.journal for each in sources], self.shifts):
            was_open = self.sources[span.process.id].cursor.open.get(span.span_id)
            if was_open is not None and self._close(was_open, span):
                yield span, was_open

    def _close(self, was_open: OpenSpan, span: Span) -> bool:
        """Count an open span with the end, fate and usage that `span` has been given. False if it does not count."""
        node, call = was_open.node, kept.Unended(span, was_open.call(0).records)
        # The scanner would take a slow or failed call from its records, which lack all that. So those are added below.
        slow_above, node.slow_above = node.slow_above, NEVER
        was_open.failed = False
        was_open.usage = None if span.usage is None else usage_record(span.usage)
        self.scanner.end(was_open, span.end_time if 0 <= span.end_time <= NEVER else -1)
        node.slow_above = slow_above
        if was_open.stage != Stage.COUNTED:
            return False
        node.add_slow(span.end_time - was_open.start, call)
        node.add_gpu_caveats(span)
        if span.killed:
            node.killed += 1
        else:
            node.open += 1
        if span.status == "error":
            node.errors += 1
            if not span.killed:
                node.add_failure(kept.error_of(span), kept.Failure(1, 1, call))
        return True

    def counterpart(self, node: Node) -> Node:
        """The node that counts here the calls of a node from another tree. If there is none, one is made apart."""
        found = self.root
        for name in node.path:
            found = found.children.get(name) or found.children.get(OTHER) or Node(name, found)
        return found


class _Arrivals:
    """Opens each of many journals only as the walk reaches its start, so that those that have ended can go first."""

    def __init__(self, scanner: Scanner, starts: dict[str, int], arrive: Callable[[str], None]) -> None:
        self._waiting = sorted(((start, name) for name, start in starts.items()), reverse=True)
        self._arrive = arrive
        scanner.schedule(self._waiting[-1][0], self)

    def advance(self, limit: int) -> int:
        self._arrive(self._waiting.pop()[1])
        return self._waiting[-1][0] if self._waiting else DONE


def _merged(*parts: Hints | None) -> Hints:
    """Always a copy, since a scanner uses its hints up."""
    hints = Hints()
    for part in filter(None, parts):
        hints.missed |= part.missed
        hints.early |= part.early
        hints.renamed |= part.renamed
    return hints


def repeat(make: Callable[[Lessons], Walk]) -> Walk:
    """Walk, and again while that teaches something new. Most runs take one walk, and few take more than two."""
    lessons = Lessons()
    for _ in range(_MOST_WALKS - 1):
        walk = make(lessons)
        walk.run()
        found = walk.lessons_for_another()
        if found is None:
            return walk
        lessons = found
        # A walk is full of cycles, and two at once would take twice the memory. Collecting takes long in a large
        # program that calls `load()`, so it is kept for the walks that are worth it.
        is_large = walk.bytes_read > _LARGE
        del walk
        if is_large:
            gc.collect()
    walk = make(lessons)
    walk.run()
    return walk
