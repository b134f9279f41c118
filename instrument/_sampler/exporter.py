"""Keeps an exporter child running for each route, so that encoding and the network never delay a sample."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable

from instrument._control import progress, routes
from instrument._control.rendezvous import Control, Member
from instrument._control.routes import Offer
from instrument._journal import delivery
from instrument._kernel.tree import EXPORTER_MODULE
from instrument._sampler.child import Child

# Once the job is over: how long export may get nowhere.
_STALL = 3.0


class Exporters:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._folder = ""
        self._exporters: dict[str, Exporter] = {}
        self._inbox = routes.Inbox()
        self._moved = routes.table(control).moved
        self._wrappers: dict[int, Member] = {}
        """Each `instrument run` that does not yet follow the route of its program, by pid."""
        self._newcomers: list[Member] = []
        """Programs whose route has not been offered yet."""
        self._first_users: dict[str, str] = {}
        """For each route that a program has taken, that program's journal."""
        self._published: routes.Table | None = None
        self._take(filter(None, [routes.inherited()]))

    def receive(self, data: bytes) -> None:
        """What was read from the sampler's pipe."""
        self._take(self._inbox.take(data))

    def _take(self, offers: Iterable[Offer]) -> None:
        for offer in offers:
            self._exporters.setdefault(offer.route, Exporter(self._control, offer))
            if offer.journal:
                self._moved[offer.journal] = offer.route
                self._newcomers += [member for member in self._control.members() if member.journal == offer.journal]
        self._publish()

    def admit(self, member: Member) -> None:
        self._folder = member.folder
        if not member.facts.get("wrapper"):
            self._newcomers.append(member)
        elif member.journal not in self._moved:
            self._wrappers[member.pid] = member

    def keep_running(self) -> None:
        if self._newcomers:
            self._newcomers = [member for member in self._newcomers if not self._settle(member)]
            self._publish()
        if self._folder:
            for exporter in self._exporters.values():
                exporter.keep_running(self._folder)

    def _settle(self, program: Member) -> bool:
        """The task of `instrument run` is the root of its program's trace, so it goes where that goes."""
        if (route := self._moved.get(program.journal, program.facts.get("route"))) is None:
            return True
        first = self._first_users.setdefault(route, program.journal)
        if program.facts.get("shares_route"):  # A task's subprocess goes by its worker's variables, and lacks them.
            self._copy_destinations(first, program.journal)
        if route not in self._exporters:
            return False
        for pid in self._wrappers.keys() & set(program.facts.get("ancestors", ())):
            wrapper = self._wrappers.pop(pid)
            self._moved[wrapper.journal] = route
            self._copy_destinations(program.journal, wrapper.journal)
            needed = self._first_users.keys() | {other.facts.get("route") for other in self._wrappers.values()}
            if (left := wrapper.facts.get("route")) in self._exporters and left not in needed:
                self._exporters.pop(left).stop()
        return True

    def _copy_destinations(self, source: str, target: str) -> None:
        if destinations := delivery.destinations(self._folder, source):
            delivery.note_destinations(self._folder, target, destinations)

    def _publish(self) -> None:
        if (table := routes.Table(list(self._exporters), self._moved.copy())) != self._published:
            self._published = table
            table.write(self._control)

    def are_drained(self, limit: float) -> bool:
        """Call this again and again once the job is over. True when there is nothing more to wait for."""
        drained = [exporter.is_drained(limit) for exporter in self._exporters.values()]
        return not self._folder or all(drained)

    def carry_on(self) -> None:
        for exporter in self._exporters.values():
            exporter.carry_on()

    def stop(self) -> None:
        for exporter in self._exporters.values():
            exporter.stop()


class Exporter:
    def __init__(self, control: Control, offer: Offer) -> None:
        self._control = control
        self._offer = offer
        self._child = Child()
        self._asked: float | None = None

    def keep_running(self, folder: str) -> None:
        self._child.keep_running(lambda: self._start(folder))

    def _start(self, folder: str) -> int:
        python = self._offer.python or sys.executable
        command = [python, "-S", "-m", EXPORTER_MODULE, self._control.path, folder, str(os.getpid())]
        return os.posix_spawn(python, command, self._offer.environment())

    def is_drained(self, limit: float) -> bool:
        now = time.monotonic()
        if self._asked is None:
            self._asked = now
            progress.ask_to_flush(self._control)
        seen = progress.read(self._control, self._offer.route)
        patience = max(self._asked, seen.advanced, seen.started or now) + _STALL
        return max(seen.drained, seen.refused) >= self._asked or now > min(patience, self._asked + max(limit, _STALL))

    def carry_on(self) -> None:
        self._asked = None

    def stop(self) -> None:
        self._child.stop()
