"""Sends the metrics of one host of a run, a batch at a time.

As for spans, the journals are the queue: after an outage the curves are sent with their own times. Metrics have
their own readers and their own state beside each journal, so that neither signal waits for the other.
"""

from __future__ import annotations

import contextlib
import heapq
import os
from collections.abc import Container, Iterator, Sequence
from typing import Any

from instrument._control.rendezvous import digest
from instrument._export.metrics import samples
from instrument._export.metrics.data import MetricDestination, ResourceData, interval
from instrument._export.metrics.samples import SampleQueue
from instrument._export.metrics.tasks import Tasks
from instrument._export.otlp import cursor, resource
from instrument._export.otlp.cursor import Scope
from instrument._export.otlp.outcome import ACCEPTED, Outcome
from instrument._export.otlp.share import Share
from instrument._journal import layout
from instrument._journal.model import Process, Reading, Sample
from instrument._kernel.locks import locked
from instrument._recording.journal import Journal, journals

_BATCH_SAMPLES, _BATCH_POINTS = 200, 2000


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

    def __init__(self, journal: Journal, afresh: bool) -> None:
        self.journal, self.is_program = journal, journal.is_program
        self.path = os.path.join(journal.folder, f"{journal.name}.metrics")
        self.state = {} if afresh else layout.read_json(self.path)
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
    ) -> None:
        """A live exporter has a `share`, and sends no more than that."""
        self.destinations = list(destinations)
        """Those that turn out to take no metrics are dropped."""
        self.accepted = 0
        self._folder = folder
        self._pid_space = pid_space
        self._scope = scope
        self._share = share
        self._interval = interval()
        self._sources: dict[str, _Source] = {}
        self._passed: set[str] = set()
        self._program: Process | None = None
        self._batches: Iterator[None] = iter(())
        self._groups: list[ResourceData] = []
        self._states: dict[str, dict[str, Any]] = {}
        self._owed: list[MetricDestination] = []
        self._outcome = ACCEPTED
        self._lost = False

    def look(self, watched: Container[str] = ()) -> None:
        """Take in what has been written, once `ship` has used up the last look. `watched` are taken to be alive."""
        self._batches = self._round(watched)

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
        for path, state in () if self._lost else self._states.items():
            with contextlib.suppress(OSError):
                layout.write_json(path, state)
        self._groups, self._states = [], {}

    def _size(self) -> int:
        return sum(len(data) for group in self._groups for data in group.metrics.values())

    def _round(self, watched: Container[str]) -> Iterator[None]:
        """Fills `_groups`, and pauses whenever they are to be sent."""
        self._discover()
        sources = list(self._sources.values())
        edges = [s.tasks.read(alive=s.journal.name in watched) if s.is_program else None for s in sources]
        samplers = (self._read(source) for source in sources if not source.is_program)
        waiting = 0
        # A process's samples may be spread over the journals of the shared sampler and of `per-task` ones.
        for source, item in heapq.merge(*samplers, key=lambda entry: entry[1].time):
            waiting += source.add(item, self._interval)
            if waiting >= _BATCH_SAMPLES:
                for each in sources:
                    self._take(each, tasks=False)
                waiting = 0
                yield
        for source, edge in zip(sources, edges, strict=True):
            facts = source.journal.facts
            # So a program that is too short to be sampled has its figures too. `instrument run` is not the job.
            if edge is not None:
                source.add(edge._replace(memory=None, threads=None) if facts.wrapper else edge, self._interval)
            self._take(source, tasks=source.is_program)
            if source.journal.liveness.state == "dead":
                del self._sources[source.journal.name]
            if self._size() >= _BATCH_POINTS:
                yield
        yield

    def _discover(self) -> None:
        self._passed &= layout.journals(self._folder).keys()
        for name in self._share.refresh() if self._share else ():
            self._passed.discard(name)
            self._sources.pop(name, None)
        for journal in journals(self._folder, skip=self._passed):
            name, process = journal.name, journal.process
            if journal.facts.pid_space:
                self._passed.add(name)
            if journal.facts.pid_space != self._pid_space:
                continue
            if self._scope == "new" and cursor.is_copy(self._folder, name):
                continue
            source = _Source(journal, afresh=self._scope == "all")
            if source.is_program:
                if self._share and not self._share.has(journal):
                    continue
                self._program = self._program or process
            if source.state.get("complete") is not True:
                self._sources[name] = source

    def _read(self, sampler: _Source) -> Iterator[tuple[_Source, Sample | Reading]]:
        for item in sampler.journal.read():
            if isinstance(item, Reading) and (self._share is None or self._share.has_host):
                yield sampler, item
            elif isinstance(item, Sample) and item.process_id in self._sources:
                yield self._sources[item.process_id], item

    def _take(self, source: _Source, *, tasks: bool) -> None:
        process, run_id = source.journal.process, os.path.basename(self._folder)
        data = [datum for curve in source.curves.values() for datum in curve.take(process)]
        state = source.state | {"curves": {subject: curve.saved() for subject, curve in source.curves.items()}}
        if tasks:
            data += source.tasks.take()
            state |= {"tasks": source.tasks.saved(), "complete": process.state in ("dead", "exited")}
        if data:
            described = resource.attributes(process, run_id) if source.is_program else None
            group = ResourceData(described or resource.of_host(process, self._program or process, run_id), {})
            for metric, datum in data:
                group.metrics.setdefault(metric, []).append(datum)
            self._groups.append(group)
            self._states[source.path] = source.state = state
