"""`ResourceMonitor`: asks the sampler for readings of the whole host."""

from __future__ import annotations

from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.session.current import current_recorder
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._real import time

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

# How long to wait for the reading at each end. The first may have to wait for the sampler to start.
_FIRST_WAIT, _LAST_WAIT = 2.0, 0.5


class ResourceMonitor:
    """Records the host's CPU, memory, swap, disks, network and GPUs every `interval`, as `load().readings`.

    Use `start()` and `stop()`, or `with`. Each takes a reading, and a stopped monitor can be started again.
    """

    def __init__(self, interval: float | str = 0.1) -> None:
        self._interval: float = _settings.parse("interval", interval)

    def start(self) -> None:
        """Start taking readings. Does nothing if this monitor is running, or while recording is off."""
        with guarded("starting a ResourceMonitor"):
            before = session.monitors.get(self)
            if (before is None or not before.unforked[0]) and (recorder := current_recorder()) is not None:
                session.monitors[self] = recorder
                _publish(recorder)
                _take_reading(recorder, _FIRST_WAIT)

    def stop(self) -> None:
        """Take a last reading and stop. Does nothing if this monitor is not running."""
        with guarded("stopping a ResourceMonitor"):
            # In a forked child the monitor, and the board, are still the parent's.
            if (recorder := session.monitors.pop(self, None)) is not None and recorder.unforked[0]:
                try:
                    _take_reading(recorder, _LAST_WAIT)
                finally:
                    _publish(recorder)

    def __enter__(self) -> ResourceMonitor:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def _publish(recorder: Recorder) -> None:
    from instrument._control import board

    if recorder.board is not None:
        with recorder.edges.turn():
            intervals = [monitor._interval for monitor, each in session.monitors.copy().items() if each is recorder]
            recorder.board.set_number(board.HOST_INTERVAL, min(intervals, default=0))


def _take_reading(recorder: Recorder, patience: float) -> None:
    from instrument._control import board

    if recorder.board is None:
        return
    recorder.board.set_number(board.HOST_ASKED, asked := time.monotonic())
    if recorder.want_sampler():
        while recorder.board.number(board.HOST_READ) < asked and time.monotonic() < asked + patience:
            time.sleep(0.002)
