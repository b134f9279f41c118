"""The journals of a live run that one exporter sends."""

from __future__ import annotations

from instrument._control import routes
from instrument._control.rendezvous import Control
from instrument._recording.journal import Journal


class Share:
    def __init__(self, control: Control, route: str) -> None:
        self.route = route
        self._control = control
        self._table = routes.table(control)
        self.has_host = self._table.routes[:1] == [route]
        """It sends the readings of the host, too."""

    def refresh(self) -> set[str]:
        """Returns the journals that have changed their route."""
        before, self._table = self._table, routes.table(self._control)
        return {name for name, _ in self._table.moved.items() - before.moved.items()}

    def has(self, journal: Journal) -> bool:
        if route := self._table.route_of(journal.name, journal.facts.route):
            return route == self.route
        return self.has_host and bool(journal.facts.exports)

    def is_anothers(self, journal: Journal) -> bool:
        return not self.has(journal) and self._table.route_of(journal.name, journal.facts.route) in self._table.routes
