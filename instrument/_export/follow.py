"""The exporter child: follows this host's journals of a live run, and sends their spans as they end."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instrument._control import progress, rendezvous
from instrument._control.rendezvous import Control
from instrument._errors import InstrumentError
from instrument._export import destinations
from instrument._export.metrics.follow import MetricsFollower
from instrument._export.otlp import cursor, resource
from instrument._export.otlp.outcome import Outcome
from instrument._export.otlp.retry import Backoff
from instrument._export.otlp.share import Share
from instrument._export.spans.shipper import Destination, Shipper
from instrument._journal import layout
from instrument._journal.attributes import Value
from instrument._journal.model import Span
from instrument._kernel import process as kernel
from instrument._recording import inference
from instrument._recording.journal import Journal, journals
from instrument._settings import exporters, variable

_NAP = 0.04
_CONSOLE_BACKLOG = 32 << 20
_BURIAL = 1.0
_DROPPED = "the recording dropped them first; raise INSTRUMENT_MAX_SIZE or free some disk space"


class Follower:
    def __init__(self, control: Control, folder: str, route: str) -> None:
        self._control = control
        self._folder = folder
        self._share = Share(control, route)
        console, optional = "console" in exporters("TRACES") + exporters("METRICS"), progress.metrics_are_optional()
        earlier = progress.read(control, route)
        self._progress = earlier._replace(metered=0.0, waiting=0.0, console=console, metrics_optional=optional)
        self._reporting = threading.Lock()
        self._backoff = Backoff()
        self._shippers: dict[str, Shipper] = {}
        self._passed: set[str] = set()
        self._backlog = self._send_backlog()
        # The container that this one replaces may have died too recently to be taken for dead.
        self._backlog_again = time.monotonic() + inference.PATIENCE + 4
        self._request = b""
        self._drained = 0.0
        self._metrics: MetricsFollower | None = None
        delay = variable("OTEL_BSP_SCHEDULE_DELAY")
        self._delay = max(int(delay) / 1000, _NAP) if delay.isdecimal() else 1.0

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
            began = time.monotonic()
            if self._is_asked():
                began, due = time.monotonic(), 0.0
                self._await_burials()
                if self._metrics is not None:
                    self._metrics.ask()
                self._backoff.reset()
                if self._backoff.is_long:
                    self._report(refused=time.monotonic())
            if time.monotonic() >= due and not self._backoff.remaining:
                due = time.monotonic() + self._delay if self._catch_up(began) else 0.0
            else:
                time.sleep(_NAP)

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

    def _await_burials(self) -> None:
        """A flush includes the open spans of a worker that has just died, and only the sampler knows of what."""
        dead = {name for name in self._control.member_names() if not kernel.is_alive(*rendezvous.identity(name))}
        deadline = time.monotonic() + _BURIAL
        while dead.intersection(self._control.member_names()) and time.monotonic() < deadline and self._control.wake():
            time.sleep(0.01)

    def _catch_up(self, began: float) -> bool:
        """Send what had ended by `began`. False if it was cut short."""
        watched = progress.watched(self._control)
        self._discover()
        busy = list(self._shippers.values())
        for shipper in busy:
            shipper.look(alive=shipper.name in watched)
        # In turn, so that one busy process does not hold up the others.
        while busy:
            busy = [shipper for shipper in busy if self._ship(shipper)]
            if self._backoff.remaining:
                return False
        self._shippers = {name: shipper for name, shipper in self._shippers.items() if not shipper.finished}
        self._report(caught_up=began, reason="", waiting=0.0)
        if began > self._backlog_again:
            self._backlog, self._backlog_again = self._send_backlog(), math.inf
        for _ in self._backlog:
            asked = progress.latest_request(self._control) != self._request
            if asked or self._backoff.remaining or time.monotonic() > began + 2:
                return False
        self._drained = began
        self._report()
        return True

    def _discover(self) -> None:
        self._passed &= layout.journals(self._folder).keys()
        for name in self._share.refresh():
            self._passed.discard(name)
            self._shippers.pop(name, None)
        here = kernel.pid_space()
        for journal in journals(self._folder, layout.PROGRAM, skip=self._passed) if self._destinations else ():
            if journal.facts.pid_space:
                self._passed.add(journal.name)
            if journal.facts.pid_space == here and self._share.has(journal) and _is_unsent(journal):
                self._shippers[journal.name] = Shipper(journal, self._destinations)

    def _ship(self, shipper: Shipper, *, own: bool = True) -> bool:
        """Whether there may be more to send."""
        if self._backoff.remaining:
            return True
        began, before, dropped = time.monotonic(), shipper.rejected, shipper.dropped
        outcome = shipper.ship()
        if own and shipper.dropped > dropped:
            self._report(rejected=self._progress.rejected + shipper.dropped - dropped, rejection=_DROPPED)
        if outcome is None:
            return False
        if outcome.kind == "retry":
            self._backoff.failed(outcome)
            hopeless = outcome.down or self._backoff.is_long
            self._report(reason=outcome.reason, refused=began if hopeless else self._progress.refused)
            return True
        self._backoff = Backoff()
        self._report(advanced=time.monotonic(), waiting=0.0)
        if own and (rejected := shipper.rejected - before):
            resendable = self._progress.resendable or outcome.kind != "accepted"
            self._report(rejected=self._progress.rejected + rejected, rejection=outcome.reason, resendable=resendable)
        return True

    def _send_backlog(self) -> Iterator[None]:
        """What this service's earlier runs left unsent: a container takes its exporter down with it.

        It pauses after each step, so that the live run comes first.
        """
        programs = journals(self._folder, layout.PROGRAM)
        services = {resource.service(journal.process) for journal in programs if self._share.has(journal)}
        for folder in layout.runs(os.path.dirname(self._folder)) if self._destinations else ():
            for journal in journals(folder, layout.PROGRAM, skip=self._shippers.keys()):
                if not journal.facts.exports or self._share.is_anothers(journal) or not _is_unsent(journal):
                    continue
                # From another pid namespace its state is unknown. The journal's lock makes it safe to try.
                over = ("dead",) if folder == self._folder else ("dead", "unknown")
                if resource.service(journal.process) in services and journal.judge() in over:
                    shipper = Shipper(journal, self._destinations)
                    shipper.look()
                    while self._ship(shipper, own=False):
                        yield
            yield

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


def _is_unsent(journal: Journal) -> bool:
    where = journal.folder, journal.name
    return not cursor.is_copy(*where) and not cursor.load(*where).complete
