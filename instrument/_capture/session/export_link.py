"""A process's link to the exporter that sees what it sees."""

from __future__ import annotations

from instrument import _settings
from instrument._capture.session.state import session
from instrument._control import launch, routes
from instrument._control.rendezvous import Control
from instrument._control.routes import Offer
from instrument._real import time

_PATIENCE = 2.0


class ExportLink:
    def __init__(self, may_export: bool) -> None:
        self.offer: Offer | None = None
        """None while export is off."""
        self._may_export = may_export
        self._variables: dict[str, str] = {}
        self._patience = _PATIENCE
        self.take_up_variables()

    def take_up_variables(self, journal: str = "") -> bool:
        """True if export is now on, or has gained a variable, as when `load_dotenv()` is called inside a task.

        One that changes is not taken up: that is more likely meant for a subprocess, or for another client's run.
        """
        if not (self._may_export and _settings.exporting()):
            return False
        now = routes.settings()
        added = [name for name in now.keys() - self._variables.keys() if name.startswith("OTEL_EXPORTER_")]
        if self.offer and not (added and self._variables.items() <= now.items()):
            return False
        self._variables, self.offer = now, launch.make_offer(routes.name(now, wrapper=session.is_wrapper), journal)
        return True

    def drop_credentials(self) -> None:
        """The process has left the run, but others may hold on to its recorder."""
        self.offer, self._variables, self._may_export = None, {}, False

    def hand_over(self, control: Control, journal: str) -> None:
        """Unless the sampler has this route already, send it the offer and wait until it has taken it."""
        deadline, sent = time.monotonic() + self._patience, 0
        pieces: list[bytes] = []
        while (offer := self.offer) and not _is_known(control, offer, journal):
            pieces = pieces or offer.pieces()
            while sent < len(pieces) and control.wake(pieces[sent]):
                sent += 1
            if time.monotonic() >= deadline:
                self._patience = 0  # A sampler that has been stopped holds the program up only once.
                return
            time.sleep(0.002)


def _is_known(control: Control, offer: Offer, journal: str) -> bool:
    if launch.is_booting(control):
        return launch.route_on_its_way(control) == offer.route and not offer.journal
    table = routes.table(control)
    if offer.journal:
        return offer.route in table.routes and table.moved.get(journal) == offer.route
    return offer.route in table.routes or journal in table.moved
