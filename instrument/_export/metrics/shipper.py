"""Sends the metrics of one host of a run, a batch at a time.

As for spans, the journals are the queue: after an outage the curves are sent with their own times. Metrics have
their own readers and their own state beside each journal, so that neither signal waits for the other.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import time
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from instrument._control.rendezvous import digest
from instrument._export import sources
from instrument._export.metrics import points, samples
from instrument._export.metrics.data import Datum, MetricDestination, ResourceData, interval
from instrument._export.metrics.points import Metric
from instrument._export.metrics.samples import SampleQueue
from instrument._export.metrics.tasks import Tasks
from instrument._export.otlp import resource
from instrument._export.otlp.outcome import ACCEPTED, Outcome
from instrument._export.sources import Arrivals, Choice, Share
from instrument._journal import delivery, layout
from instrument._journal.delivery import Scope
from instrument._journal.model import Process, Reading, Sample
from instrument._kernel.locks import locked
from instrument._recording.journal import Journal
from instrument._recording.movement import timeline

_BATCH_SAMPLES, _BATCH_POINTS = 200, 2000
# These two bound the memory. After an outage, the processes that came and went are dealt with so many at a time.
_PROGRAMS_AT_ONCE = 1000
# The pairs of a task's name and an error type, over all the live processes. Further ones count as overflow.
_MOST_SERIES = 10_000


@contextlib.contextmanager
def sole_sender(folder: str, pid_space: str) -> Iterator[bool]:
    """Yields False if another exporter is sending the metrics of this host."""
    with contextlib.ExitStack() as stack:
        held = True  # A recording that is read-only can still be sent.
        with contextlib.suppress(OSError):
            path = os.path.join(folder, f"metrics-{digest(pid_space)}.lock")
            held = stack.enter_context(locked(path, wait=False))
        yield held


class _Source:
    """A program's journal with the samples of its process, or a sampler's with its readings of host and GPUs."""

    def __init__(self, journal: Journal, *, afresh: bool, elsewhere: bool) -> None:
        self.journal, self.is_program = journal, journal.is_program
        own_path = os.path.join(journal.folder, f"{journal.name}.metrics")
        self.path = f"{own_path}-elsewhere" if elsewhere else own_path
        self.state = {} if afresh else layout.read_json(self.path) or layout.read_json(own_path)
        """As of the last points that were taken."""
        try:
            self.tasks = Tasks(self.journal, self.state.get("tasks"))
            self.curves = {subject: SampleQueue(saved) for subject, saved in self.state.get("curves", {}).items()}
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            self.state, self.tasks, self.curves = {}, Tasks(self.journal), {}

    def add(self, item: Sample | Reading, interval: float) -> bool:
        if (subject := samples.subject(item)) not in self.curves:
            self.curves[subject] = SampleQueue()
        return self.curves[subject].add(item, interval)


class Meter:
    def __init__(
        self,
        folder: str,
        pid_space: str,
        destinations: Sequence[MetricDestination],
        scope: Scope = "new",
        share: Share | None = None,
        choice: Choice = Choice(),  # noqa: B008
    ) -> None:
        """A live exporter has a `share`, and `instrument export` a `choice`. It sends no more than those allow."""
        self.destinations = list(destinations)
        """Those that turn out to take no metrics are dropped."""
        self.accepted = 0
        self._folder = folder
        self._pid_space = pid_space
        self._scope = scope
        self._share = share
        self._choice = choice
        self._interval = interval()
        self._arrivals = Arrivals(folder)
        self._programs: dict[str, _Source] = {}
        self._samplers: dict[str, _Source] = {}
        self._first_program: Process | None = None
        self._batches: Iterator[None] = iter(())
        # The batch that is being filled or sent, and the states to save once it has been accepted.
        self._groups: list[ResourceData] = []
        self._states: dict[str, dict[str, Any]] = {}
        self._owed: list[MetricDestination] = []
        self._outcome = ACCEPTED
        self._lost = False

    def look(self, watched: Container[str] = (), *, surely: bool = True) -> None:
        """Take in what has been written, once `ship` has used up the last look. `watched` are taken to be alive.

        Without `surely`, a journal that is very new may be left for the next look.
        """
        self._batches = self._round(watched, surely)

    def ship(self) -> Outcome | None:
        """Send one batch, or the same one again after a `retry`. None when there is nothing left."""
        if not self._owed:
            for _ in self._batches:
                if self._groups:
                    break
                self._settle()
            else:
                return None
            self._owed, self._outcome = list(self.destinations), ACCEPTED
        while self._owed:
            outcome = self._owed[0](self._groups)
            if outcome.kind == "retry":
                return outcome
            if outcome.kind == "unsupported":
                self.destinations.remove(self._owed[0])
            self._outcome = self._outcome if outcome == ACCEPTED else outcome
            del self._owed[0]
        # What a backend rejects is left for `instrument export`, unless it accepts later values.
        self._lost = self._outcome.kind != "accepted"
        self.accepted += 0 if self._lost else max(0, self._size() - self._outcome.refused)
        self._settle()
        if not self.destinations:
            self._batches = iter(())
        return self._outcome

    def _settle(self) -> None:
        if not self._lost:
            for path, state in self._states.items():
                with contextlib.suppress(OSError):
                    layout.write_json(path, state)
        self._groups, self._states = [], {}

    def _size(self) -> int:
        return sum(len(data) for group in self._groups for data in group.metrics.values())

    def _round(self, watched: Container[str], surely: bool) -> Iterator[None]:
        """Fills `_groups`, and pauses whenever they are to be sent."""
        if self._share is not None:
            for name in self._share.refresh():
                self._arrivals.forget(name)
                self._programs.pop(name, None)
        arrived = self._arrivals.take(surely=surely).items()
        self._samplers |= self._open(each for each in arrived if each[0].startswith(layout.SAMPLER))
        new_programs = (each for each in arrived if each[0].startswith(layout.PROGRAM))
        self._programs |= self._open(itertools.islice(new_programs, _PROGRAMS_AT_ONCE))
        self._meter_movement()
        yield from self._meter_all(watched)
        while more := list(itertools.islice(new_programs, _PROGRAMS_AT_ONCE)):
            if opened := self._open(more):
                self._programs |= opened
                # The samples of these have been passed over. Those of the others are known by their times.
                for sampler in self._samplers.values():
                    sampler.journal = Journal(self._folder, sampler.journal.name, sampler.journal.segments)
                yield from self._meter_all(watched)
        self._samplers = {name: each for name, each in self._samplers.items() if each.journal.liveness.state != "dead"}

    def _open(self, journals: Iterable[tuple[str, list[int]]]) -> dict[str, _Source]:
        """Those of them that are ours to send, and have something left."""
        found = {}
        for name, segments in journals:
            journal = Journal(self._folder, name, segments)
            if not journal.facts.pid_space:
                self._arrivals.forget(name)  # Its segment could not be read, and may be whole by the next time.
            elif self._is_ours(journal):
                if journal.is_program:
                    self._note_program(journal.process)
                source = _Source(journal, afresh=self._scope == "all", elsewhere=self._choice.elsewhere)
                if source.state.get("complete") is not True:
                    found[name] = source
        return found

    def _is_ours(self, journal: Journal) -> bool:
        if journal.facts.pid_space != self._pid_space or journal.name in self._choice.withheld:
            return False
        if self._share is None:
            return True
        return not delivery.is_copy(self._folder, journal.name) and (not journal.is_program or self._share.has(journal))

    def _note_program(self, process: Process) -> None:
        first = self._first_program
        if first is None or (process.start_time or 0) < (first.start_time or 0):
            self._first_program = process

    def _meter_movement(self) -> None:
        """It is for alerts, so only a live exporter sends it. Where it is not known there is no point, and not a 0."""
        if self._share is None or not self._programs:
            return
        pause = timeline.look(self._folder).last_pause
        if pause is not None:
            live = (each.journal.process for each in self._programs.values())
            program, now = min(live, key=lambda process: process.start_time or 0), time.time_ns()
            datum = Datum({}, program.start_time or now, now, float(pause.duration))
            sender = resource.attributes(program, os.path.basename(self._folder))
            self._groups.append(ResourceData(sender, {points.TIME_SINCE_MOVED: [datum]}))

    def _meter_all(self, watched: Container[str]) -> Iterator[None]:
        programs = deque(self._programs.values())
        # Judged before the samples are read, so that we have all of those of a process that we then forget.
        journals = (each.journal for each in programs if each.journal.name not in watched)
        states = {journal.name: journal.judge() for journal in journals}
        yield from self._meter_samples()
        series = sum(each.tasks.series for each in programs)
        while programs:
            source = programs.popleft()
            state = states.get(source.journal.name, "running")
            series -= source.tasks.series
            self._meter_tasks(source, alive=state == "running", most_series=_MOST_SERIES - series)
            if source.journal.process.state in ("dead", "exited"):
                del self._programs[source.journal.name]
            else:
                series += source.tasks.series
            if self._size() >= _BATCH_POINTS:
                yield
        for source in self._samplers.values():
            self._take(source)
        yield

    def _meter_samples(self) -> Iterator[None]:
        waiting, having_samples = 0, set()
        # A process's samples may be spread over the journals of the shared sampler and of `per-task` ones.
        readers = map(self._read, self._samplers.values())
        for source, item in heapq.merge(*readers, key=lambda entry: entry[1].time):
            waiting += source.add(item, self._interval)
            having_samples.add(source)
            if waiting >= _BATCH_SAMPLES:
                for each in having_samples:
                    self._take(each)
                waiting, having_samples = 0, set()
                yield

    def _read(self, sampler: _Source) -> Iterator[tuple[_Source, Sample | Reading]]:
        for item in sampler.journal.read():
            if isinstance(item, Reading) and self._sends_reading(item):
                yield sampler, item
            elif isinstance(item, Sample) and item.process_id in self._programs:
                yield self._programs[item.process_id], item

    def _sends_reading(self, reading: Reading) -> bool:
        if self._share is None:
            return True
        # A run's id may be used again. What was read before our programs began may be meant for another backend.
        first = self._first_program
        return self._share.has_host and first is not None and reading.time >= (first.start_time or 0)

    def _meter_tasks(self, source: _Source, *, alive: bool, most_series: int) -> None:
        # So a program that is too short to be sampled has its figures too.
        if (edge := source.tasks.read(alive=alive, most_series=most_series)) is not None:
            if source.journal.facts.wrapper:  # `instrument run` is not the job.
                edge = edge._replace(memory=None, threads=None)
            source.add(edge, self._interval)
        data = list(source.tasks.take())
        self._take(source, data, tasks=source.tasks.saved(), complete=sources.end_is_known(source.journal))

    def _take(self, source: _Source, data: Sequence[tuple[Metric, Datum]] = (), **changes: object) -> None:
        """Put the source's waiting samples and `data` in the batch. `changes` go into its state."""
        process, run_id = source.journal.process, os.path.basename(self._folder)
        data = [*(datum for curve in source.curves.values() for datum in curve.take(process)), *data]
        if not data:
            return
        if source.is_program:
            group = ResourceData(resource.attributes(process, run_id), {})
        else:
            group = ResourceData(resource.of_host(process, self._first_program or process, run_id), {})
        for metric, datum in data:
            group.metrics.setdefault(metric, []).append(datum)
        self._groups.append(group)
        curves = {subject: curve.saved() for subject, curve in source.curves.items()}
        self._states[source.path] = source.state = source.state | {"curves": curves} | changes
