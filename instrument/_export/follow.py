"""The exporter child: follows this host's journals of a live run, and sends their spans as they end."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instrument._control import fingerprint, progress, rendezvous
from instrument._control.rendezvous import Control
from instrument._errors import InstrumentError
from instrument._export import destinations, sources
from instrument._export.metrics.follow import MetricsFollower
from instrument._export.otlp import resource, variables
from instrument._export.otlp.outcome import Backoff, Outcome
from instrument._export.sources import Arrivals, Share
from instrument._export.spans.shipper import Destination, Shipper
from instrument._journal import delivery, layout
from instrument._journal.attributes import Value
from instrument._journal.model import Span
from instrument._kernel import process as kernel
from instrument._recording import inference
from instrument._recording.journal import Journal
from instrument._settings import exporters

_NAP = 0.04
_CONSOLE_BACKLOG = 32 << 20
# Seconds for which a flush waits for the sampler to note a death, and for which earlier runs may hold up the live one.
_WAIT_FOR_DEATHS, _TURN_OF_BACKLOG = 1.0, 2.0
# A journal that is being sent holds a segment in memory, so only this many take turns.
_JOURNALS_AT_ONCE = 8
_DROPPED = "the recording dropped them first; raise INSTRUMENT_MAX_SIZE or free some disk space"


class Follower:
    def __init__(self, control: Control, folder: str, route: str) -> None:
        self._control = control
        self._folder = folder
        self._share = Share(control, route)
        self._arrivals = Arrivals(folder)
        console, optional = "console" in exporters("TRACES") + exporters("METRICS"), progress.metrics_are_optional()
        earlier = progress.read(control, route)
        self._progress = earlier._replace(
            metered=0.0, waiting=0.0, metrics_waiting=0.0, console=console, metrics_optional=optional
        )
        self._reporting = threading.Lock()
        self._backoff = Backoff()
        self._delay = max(variables.duration("OTEL_BSP_SCHEDULE_DELAY", 1.0), _NAP)
        self._destinations: list[Destination] = []
        self._metrics: MetricsFollower | None = None
        self._unopened: dict[str, list[int]] = {}
        """New journals, with their segments. In an outage they wait here, where each takes little memory."""
        self._shippers: dict[str, Shipper] = {}
        self._services: set[tuple[object, ...]] = set()
        """Those of the processes that this exporter has served."""
        self._backlog = self._send_backlog()
        # The container that this one replaces may have died too recently to be taken for dead.
        self._backlog_again = time.monotonic() + inference.PATIENCE + 4
        self._request = b""
        self._flushing = False
        self._drained = 0.0

    def run(self, sampler: int) -> None:
        """Until the sampler ends us, or dies."""
        self._start_metrics()
        try:
            self._destinations = [self._timed(each) for each in destinations.for_spans(self._to_console)]
        except InstrumentError as error:
            self._report(started=time.monotonic(), refused=math.inf, reason=str(error).rstrip("."))
            while os.getppid() == sampler:
                time.sleep(5 * _NAP)
            return
        self._report(started=time.monotonic(), refused=0.0)
        due = 0.0
        while os.getppid() == sampler:
            asked = self._is_asked()
            began = time.monotonic()
            if asked:
                self._begin_flush()
                due = 0.0
            if time.monotonic() < due or self._backoff.remaining:
                time.sleep(_NAP)
            elif self._catch_up(began):
                due = time.monotonic() + self._delay

    def _timed(self, destination: Destination) -> Destination:
        """Lets a program that is exiting tell a backend that hangs from an exporter that is short of CPU."""

        def send(source: Mapping[str, Value], spans: Sequence[Span]) -> Outcome:
            self._report(waiting=self._progress.waiting or time.monotonic())
            return destination(source, spans)

        return send

    def _start_metrics(self) -> None:
        try:
            targets, problem = destinations.for_metrics(self._to_console), ""
        except InstrumentError as error:
            targets, problem = [], str(error)
        if targets:
            self._metrics = MetricsFollower(
                self._control, self._folder, self._share.route, targets, self._report_metrics
            )
        else:
            self._report(metered=math.inf, metrics_problem=problem)

    def _is_asked(self) -> bool:
        before, self._request = self._request, progress.latest_request(self._control)
        return self._request != before

    def _begin_flush(self) -> None:
        self._flushing = True
        self._wait_until_deaths_are_noted()
        if self._metrics is not None:
            self._metrics.ask()
        self._backoff.reset()
        if self._backoff.is_long:
            self._report(refused=time.monotonic())

    def _wait_until_deaths_are_noted(self) -> None:
        """A flush includes the open spans of a worker that has just died, and only the sampler knows of what."""
        dead = {name for name in self._control.member_names() if not kernel.is_alive(*rendezvous.identity(name))}
        deadline = time.monotonic() + _WAIT_FOR_DEATHS
        while dead.intersection(self._control.member_names()) and time.monotonic() < deadline and self._control.wake():
            time.sleep(0.01)

    def _catch_up(self, began: float) -> bool:
        """Send what had ended by `began`, and then what earlier runs left. False if it was cut short."""
        flushing, self._flushing = self._flushing, False
        if self._destinations and not self._send_live_run(flushing):
            self._flushing = flushing
            return False
        self._report(caught_up=began, reason="", waiting=0.0)
        if began > self._backlog_again:
            self._backlog, self._backlog_again = self._send_backlog(), math.inf
        for _ in self._backlog:
            asked = progress.latest_request(self._control) != self._request
            if asked or self._backoff.remaining or time.monotonic() > began + _TURN_OF_BACKLOG:
                return False
        self._drained = began
        self._report()
        return True

    def _send_live_run(self, flushing: bool) -> bool:
        """False if the backend wants another try later."""
        watched = progress.watched(self._control)
        for name in self._share.refresh():
            self._arrivals.forget(name)
            self._shippers.pop(name, None)
        arrived = self._arrivals.take(surely=flushing)
        self._unopened |= {name: segments for name, segments in arrived.items() if name.startswith(layout.PROGRAM)}
        waiting = self._shippers_in_turn()
        busy: deque[Shipper] = deque()
        while True:
            while len(busy) < _JOURNALS_AT_ONCE and (shipper := next(waiting, None)):
                shipper.look(alive=shipper.name in watched)
                busy.append(shipper)
            if not busy:
                return True
            # A batch at a time, so that one busy process does not hold up the others.
            if self._ship(shipper := busy.popleft()):
                busy.append(shipper)
            elif shipper.finished:
                del self._shippers[shipper.name]
            if self._backoff.remaining:
                return False

    def _shippers_in_turn(self) -> Iterator[Shipper]:
        """Those that there are, and then one for each new journal that is ours to send."""
        yield from list(self._shippers.values())
        for name in list(self._unopened):
            journal = Journal(self._folder, name, self._unopened.pop(name))
            if not journal.facts.pid_space:
                self._arrivals.forget(name)  # Its segment could not be read, and may be whole by the next time.
            elif journal.facts.pid_space == kernel.pid_space() and self._share.has(journal):
                self._services.add(resource.service(journal.process))
                if not delivery.is_copy(self._folder, name) and not delivery.load_cursor(self._folder, name).complete:
                    self._shippers[name] = Shipper(journal, self._destinations)
                    yield self._shippers[name]

    def _ship(self, shipper: Shipper, *, own: bool = True) -> bool:
        """Whether there may be more to send."""
        if self._backoff.remaining:
            return True
        began, rejected_before, dropped_before = time.monotonic(), shipper.rejected, shipper.dropped
        outcome = shipper.ship()
        if own and shipper.dropped > dropped_before:
            self._report(rejected=self._progress.rejected + shipper.dropped - dropped_before, rejection=_DROPPED)
        if outcome is None:
            return False
        if outcome.kind == "retry":
            self._backoff.failed(outcome)
            hopeless = outcome.down or self._backoff.is_long
            self._report(reason=outcome.reason, refused=began if hopeless else self._progress.refused)
            return True
        self._backoff = Backoff()
        self._report(advanced=time.monotonic(), waiting=0.0)
        if own and (rejected := shipper.rejected - rejected_before):
            resendable = self._progress.resendable or outcome.kind != "accepted"
            self._report(rejected=self._progress.rejected + rejected, rejection=outcome.reason, resendable=resendable)
        return True

    def _send_backlog(self) -> Iterator[None]:
        """What this service's earlier runs left for this destination: a container takes its exporter down with it.

        It pauses after each step, so that the live run comes first.
        """
        if not self._destinations:
            return
        destination = fingerprint.of("TRACES", self._folder)
        for folder in layout.runs(os.path.dirname(self._folder)):
            heartbeats = inference.Heartbeats(folder)
            for name, segments in layout.journals(folder).items():
                if name in self._shippers or not sources.is_meant_for(destination, folder, name):
                    continue
                if _is_unsent(folder, name) and self._is_left_to_us(journal := Journal(folder, name, segments)):
                    journal.heartbeats = heartbeats
                    shipper = Shipper(journal, self._destinations)
                    shipper.look()
                    while self._ship(shipper, own=False):
                        yield
            yield

    def _is_left_to_us(self, journal: Journal) -> bool:
        if self._share.is_anothers(journal) and journal.folder == self._folder:
            return False
        # From another pid namespace its state is unknown. The journal's lock makes it safe to try.
        over = ("dead",) if journal.folder == self._folder else ("dead", "unknown")
        return resource.service(journal.process) in self._services and journal.judge() in over

    def _to_console(self, text: str) -> bool:
        try:
            if sum(map(os.path.getsize, progress.console_files(self._folder))) > _CONSOLE_BACKLOG:
                return False
            name = f"console-{time.time_ns():020d}_{threading.get_native_id()}.txt"
            layout.write_file(os.path.join(self._folder, name), text.encode())
        except OSError:
            return False
        return True

    def _report_metrics(self, **changes: Any) -> None:
        # Metrics that get through must not keep a program waiting for spans that do not.
        if self._progress.waiting:
            changes.pop("advanced", None)
        self._report(**changes)

    def _report(self, **changes: Any) -> None:
        with self._reporting:
            new = self._progress._replace(**changes)
            self._progress = new._replace(drained=min(self._drained, new.metered))
            progress.write(self._control, self._share.route, self._progress)


def _is_unsent(folder: str, journal: str) -> bool:
    if delivery.is_copy(folder, journal):
        return False
    return not delivery.is_all_sent(folder, journal, delivery.load_cursor(folder, journal))
