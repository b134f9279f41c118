"""The exporter child's second thread: metrics, at their interval and at each flush.

It is a thread so that a backend that is slow with metrics never holds up spans.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence

from instrument._control import progress
from instrument._control.rendezvous import Control
from instrument._export.metrics import data, shipper
from instrument._export.metrics.data import MetricDestination
from instrument._export.otlp.outcome import Backoff, Outcome
from instrument._export.sources import Share
from instrument._kernel import process as kernel

# A task that is running should show soon, whatever the interval.
_FIRST_ROUND = 1.0


class MetricsFollower:
    def __init__(
        self,
        control: Control,
        folder: str,
        route: str,
        destinations: Sequence[MetricDestination],
        report: Callable[..., None],
    ) -> None:
        self._control = control
        self._folder = folder
        self._share = Share(control, route)
        self._meter = shipper.Meter(folder, kernel.pid_space(), list(map(self._timed, destinations)), share=self._share)
        self._report = report
        self._optional = progress.metrics_are_optional()
        self._backoff = Backoff()
        self._wake = threading.Event()
        self._asked = 0.0
        self._problem = ""
        self._is_waiting = False
        threading.Thread(target=self._run, name="metrics", daemon=True).start()

    def ask(self) -> None:
        self._asked = time.monotonic()
        self._wake.set()

    def _timed(self, destination: MetricDestination) -> MetricDestination:
        """Lets a program that is exiting tell a backend that hangs from an exporter that is short of CPU."""

        def send(groups: Sequence[data.ResourceData]) -> Outcome:
            if not self._is_waiting:
                self._is_waiting = True
                self._report(metrics_waiting=time.monotonic())
            return destination(groups)

        return send

    def _run(self) -> None:
        subject = kernel.pid_space() + ("" if self._share.has_host else self._share.route)
        try:
            while self._meter.destinations:
                with shipper.sole_sender(self._folder, subject) as held:
                    if held:
                        self._follow()
                        break
                time.sleep(0.1)
        except Exception as error:
            self._control.leave_warning("metrics", f"exporting metrics failed ({type(error).__name__}). Spans go on.")
        self._report(metered=math.inf)

    def _follow(self) -> None:
        interval, began = data.interval(), 0.0
        due = time.monotonic() + min(interval, _FIRST_ROUND)
        while self._meter.destinations:
            if self._asked <= began and (left := due - time.monotonic()) > 0:
                self._pause(left)
                continue
            flushing, began = self._asked > began, time.monotonic()
            self._round(flushing)
            self._report(metered=began, metrics_problem=self._problem)
            due = began + interval

    def _round(self, flushing: bool) -> None:
        self._meter.look(progress.watched(self._control), surely=flushing)
        while True:
            began = time.monotonic()
            if (outcome := self._meter.ship()) is None:
                return
            if outcome.kind != "retry":
                self._backoff = Backoff()
                self._problem, self._is_waiting = outcome.reason, False
                self._report(advanced=time.monotonic(), metrics_waiting=0.0)
                continue
            self._backoff.failed(outcome)
            self._report(metrics_problem=outcome.reason)
            if self._optional or outcome.down:
                self._report(metered=began)
            while self._backoff.remaining:
                if self._backoff.is_long:
                    self._report(metered=time.monotonic())
                if self._pause(self._backoff.remaining):
                    self._backoff.reset()
                    if self._optional and self._backoff.remaining:
                        self._report(metered=time.monotonic())

    def _pause(self, seconds: float) -> bool:
        """True if a flush cut it short."""
        if woken := self._wake.wait(seconds):
            self._wake.clear()
        return woken
