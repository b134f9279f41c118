"""`ResourceMonitor`: asks the sampler for readings of the whole host."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.session import current as recorder
from instrument._guard import guarded

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

# How long to wait for the reading at each end. The first may have to wait for the sampler to start.
_FIRST_WAIT, _LAST_WAIT = 2.0, 0.5

_running: dict[ResourceMonitor, Recorder] = {}


class ResourceMonitor:
    """Records the host's CPU, memory, swap, disks, network and GPUs every `interval`, as `load().readings`.

    Use `start()` and `stop()`, or `with`. Each takes a reading, and a stopped monitor can be started again.
    """

    def __init__(self, interval: float | str = 0.1) -> None:
        self._interval: float = _settings.parse("interval", interval)

    def start(self) -> None:
        """Start taking readings. Does nothing if this monitor is running, or while recording is off."""
        with guarded("starting a ResourceMonitor"):
            before = _running.get(self)
            if (before is None or not before.unforked[0]) and (own := recorder.current()) is not None:
                _running[self] = own
                _publish(own)
                _take_reading(own, _FIRST_WAIT)

    def stop(self) -> None:
        """Take a last reading and stop. Does nothing if this monitor is not running."""
        with guarded("stopping a ResourceMonitor"):
            # In a forked child the monitor, and the board, are still the parent's.
            if (own := _running.pop(self, None)) is not None and own.unforked[0]:
                try:
                    _take_reading(own, _LAST_WAIT)
                finally:
                    _publish(own)

    def __enter__(self) -> ResourceMonitor:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def _publish(own: Recorder) -> None:
    from instrument._control import board

    if own.board is not None:
        with own.ledger.turn():
            intervals = [monitor._interval for monitor, sink in _running.copy().items() if sink is own]
            own.board.set_number(board.HOST_INTERVAL, min(intervals, default=0))


def _take_reading(own: Recorder, patience: float) -> None:
    from instrument._control import board

    if own.board is None:
        return
    own.board.set_number(board.HOST_ASKED, asked := time.monotonic())
    if own.want_sampler():
        while own.board.number(board.HOST_READ) < asked and time.monotonic() < asked + patience:
            time.sleep(0.002)
