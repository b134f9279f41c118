"""Keeps an exporter child running, so that encoding and the network never delay a sample."""

from __future__ import annotations

import os
import subprocess
import sys
import time

from instrument._control import progress
from instrument._control.rendezvous import Control
from instrument._guard import Restarts
from instrument._kernel.tree import EXPORTER_MODULE

# Once the job is over: how long export may get nowhere.
_STALL = 3.0


class Exporter:
    def __init__(self, control: Control, folder: str) -> None:
        self._control = control
        self._folder = folder
        self._child: subprocess.Popen[bytes] | None = None
        self._restarts = Restarts()
        self._asked: float | None = None

    def keep_running(self) -> None:
        if (self._child is None or self._child.poll() is not None) and (now := self._restarts.due(time.monotonic())):
            self._restarts, arguments = now, [self._control.path, self._folder, str(os.getpid())]
            self._child = subprocess.Popen([sys.executable, "-S", "-m", EXPORTER_MODULE, *arguments])

    def is_drained(self, limit: float) -> bool:
        """Call this again and again once the job is over. True when there is nothing more to wait for."""
        now = time.monotonic()
        if self._asked is None:
            self._asked = now
            progress.ask_to_flush(self._control)
        seen = progress.read(self._control)
        patience = max(self._asked, seen.advanced, seen.started or now) + _STALL
        return max(seen.drained, seen.refused) >= self._asked or now > min(patience, self._asked + max(limit, _STALL))

    def carry_on(self) -> None:
        self._asked = None

    def stop(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()
