"""The exporter child: follows this host's journals of a live run, and sends their spans as they end."""

from __future__ import annotations

import os
import time
from typing import Any

from instrument._control import progress
from instrument._control.rendezvous import Control
from instrument._errors import InstrumentError
from instrument._export import cursor, destinations, resource
from instrument._export.backoff import Backoff
from instrument._export.shipper import Shipper
from instrument._journal import fate, layout, reader
from instrument._journal.model import Process
from instrument._kernel import process as kernel
from instrument._settings import variable

_NAP = 0.04
_CONSOLE_BACKLOG = 32 << 20
# A process that is waiting to exit is told at once if the backend asks for a longer pause than this.
_WORTH_WAITING = 2.2


class Follower:
    def __init__(self, control: Control, folder: str) -> None:
        self._control = control
        self._folder = folder
        self._progress = progress.read(control)._replace(started=time.monotonic())
        self._backoff = Backoff()
        self._shippers: dict[str, Shipper] = {}
        self._passed: set[str] = set()
        self._backlog: list[Shipper] | None = None
        self._request = b""
        delay = variable("OTEL_BSP_SCHEDULE_DELAY")
        self._delay = int(delay) / 1000 if delay.isdecimal() else 1.0

    def run(self, sampler: int) -> None:
        """Until the sampler ends us, or dies."""
        try:
            self._destinations = destinations.from_environment(self._to_console)
        except InstrumentError as error:
            while os.getppid() == sampler:
                self._report(refused=time.monotonic(), reason=str(error))
                time.sleep(_NAP)
            return
        self._report(started=time.monotonic())
        due = 0.0
        while os.getppid() == sampler:
            if self._is_asked():
                due = 0.0
                self._backoff.reset()
                if self._backoff.remaining > _WORTH_WAITING:
                    self._report(refused=time.monotonic())
            if time.monotonic() >= due and not self._backoff.remaining:
                due = time.monotonic() + self._delay if self._catch_up() else 0.0
            else:
                time.sleep(_NAP)

    def _is_asked(self) -> bool:
        before, self._request = self._request, progress.latest_request(self._control)
        return self._request != before

    def _catch_up(self) -> bool:
        """False if it was cut short."""
        began = time.monotonic()
        # The sampler forgets a process only after copying its journal and recording its death.
        watched = {name.rpartition(".")[2] for name in self._control.member_names()}
        self._discover()
        busy = list(self._shippers.values())
        for shipper in busy:
            shipper.look(may_be_over=shipper.name not in watched)
        # In turn, so that one busy process does not hold up the others.
        while busy:
            busy = [shipper for shipper in busy if self._ship(shipper)]
            if self._backoff.remaining:
                return False
        self._shippers = {name: shipper for name, shipper in self._shippers.items() if not shipper.finished}
        self._report(caught_up=began, reason=self._progress.reason if self._progress.rejected else "")
        if not self._send_backlog():
            return False
        self._report(drained=began)
        return True

    def _discover(self) -> None:
        journals = layout.journals(self._folder)
        self._passed &= journals.keys()
        for name, numbers in journals.items():
            if name.startswith(layout.PROGRAM) and name not in self._passed and self._destinations:
                facts = reader.first_facts(self._folder, name, numbers[-1])._facts
                if facts:
                    self._passed.add(name)
                ours = facts.get("pid_space") == kernel.pid_space() and facts.get("exports")
                if ours and not cursor.load(self._folder, name).complete:
                    self._shippers[name] = Shipper(self._folder, name, self._destinations)

    def _ship(self, shipper: Shipper, *, own: bool = True) -> bool:
        """Whether there may be more to send."""
        if self._backoff.remaining:
            return True
        began, before = time.monotonic(), shipper.rejected
        outcome = shipper.ship()
        if outcome is None:
            return False
        if outcome.kind == "retry":
            self._backoff.failed(outcome)
            hopeless = outcome.down or (self._backoff.remaining > _WORTH_WAITING and self._backoff.demanded)
            self._report(reason=outcome.reason, refused=began if hopeless else self._progress.refused)
            return True
        self._backoff.reset()
        rejected = shipper.rejected - before if own else 0
        self._report(advanced=time.monotonic(), rejected=self._progress.rejected + rejected)
        if rejected:
            self._report(reason=outcome.reason)
            later = "" if outcome.kind == "accepted" else f" Send them again with: instrument export {self._folder}"
            self._control.leave_warning(
                "export", f"{self._progress.rejected} spans were not exported: {outcome.reason}.{later}"
            )
        return True

    def _send_backlog(self) -> bool:
        """What this service's earlier runs left unsent: a container takes its exporter down with it."""
        if self._backlog is None:
            self._backlog = self._find_backlog()
        while self._backlog:
            if self._backoff.remaining or progress.latest_request(self._control) != self._request:
                return False
            if not self._ship(self._backlog[0], own=False):
                del self._backlog[0]
        return True

    def _find_backlog(self) -> list[Shipper]:
        services = {resource.service(process) for process in _exporting_processes(self._folder)}
        found = []
        for folder in layout.runs(os.path.dirname(self._folder)) if self._destinations else ():
            for process in _exporting_processes(folder, unfinished=True):
                state = fate.judge(folder, process).state
                # From another pid namespace its state is unknown. The journal's lock makes it safe to try.
                elsewhere = state == "unknown" and folder != self._folder
                if (elsewhere or (state == "dead" and process.id not in self._shippers)) and resource.service(
                    process
                ) in services:
                    found.append(shipper := Shipper(folder, process.id, self._destinations))
                    shipper.look()
        return found

    def _to_console(self, text: str) -> bool:
        try:
            if sum(map(os.path.getsize, progress.console_files(self._folder))) > _CONSOLE_BACKLOG:
                return False
            layout.write_file(os.path.join(self._folder, f"console-{time.time_ns():020d}.txt"), text.encode())
        except OSError:
            return False
        return True

    def _report(self, **changes: Any) -> None:
        self._progress = self._progress._replace(**changes)
        progress.write(self._control, self._progress)


def _exporting_processes(folder: str, *, unfinished: bool = False) -> list[Process]:
    return [
        process
        for name, numbers in layout.journals(folder).items()
        if name.startswith(layout.PROGRAM) and not (unfinished and cursor.load(folder, name).complete)
        if (process := reader.first_facts(folder, name, numbers[-1]))._facts.get("exports")
    ]
