"""`--max-memory`, `--max-time` and `--max-stall`.

The wrapper enforces them itself, so the first two hold with no sampler and no recording.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import time
from collections.abc import Callable

from instrument._cli.run.stalls import StallWatch
from instrument._control.limits import GRACE, Breach, Limits
from instrument._guard import warn_once
from instrument._kernel import process, runaway
from instrument._kernel.process import Stat
from instrument._kernel.tree import Tree

STATUS = 124
"""As `timeout` exits."""
_WHILE_STOPPING = 0.02


def enforceable(max_memory: int | None, max_time: float | None, max_stall: float | None) -> Limits | None:
    """None unless there is a limit to enforce. `StallWatch` keeps `max_stall` itself."""
    given = {"--max-memory": max_memory, "--max-time": max_time, "--max-stall": max_stall}
    flags = " and ".join(flag for flag, limit in given.items() if limit is not None)
    if not flags:
        return None
    if sys.platform == "linux" and process.stat(os.getpid()) and process.proc_is_ours():
        return Limits(max_memory or math.inf, max_time or math.inf)
    warn_once("limits", f"{flags} cannot be enforced: that needs Linux, with the /proc of this pid namespace.")
    return None


class CommandLimits:
    """Make it just before the command starts."""

    def __init__(self, limits: Limits, stalls: StallWatch, stopping: Callable[[Breach], None]) -> None:
        """`stopping` is called before the first signal."""
        self.breach: Breach | None = None
        self.last_signal = ""
        self._limits, self._stalls, self._stopping = limits, stalls, stopping
        self._began, self._kill_at = time.monotonic(), math.inf
        self._gauge = runaway.Gauge(time.time(), None)
        # The shared memory that the first reading finds in the cgroup is not the command's.
        self._read_memory()

    def check(self) -> float:
        """Stop the command if it is time to. Returns the seconds until the next check."""
        assert sys.platform != "win32"
        now, limits = time.monotonic(), self._limits
        if now >= self._kill_at:
            self._send(signal.SIGKILL)
        elif self.breach is None:
            memory = self._read_memory() if now >= self._gauge.due else 0
            self.breach = limits.breach(memory, now - self._began) or self._stalls.breach
            if self.breach is None:
                due = min(self._began + limits.max_time, self._gauge.due or math.inf, now + 3600)
                return max(0.0, due - time.monotonic())
            self._stopping(self.breach)
            self._kill_at = now + GRACE
            self._send(signal.SIGTERM)
        return _WHILE_STOPPING

    def finish(self) -> None:
        """The command has ended. If it was stopped, so is all that it started."""
        last, give_up_at = self.last_signal, self._kill_at + GRACE
        while self.breach is not None and _descendants() and time.monotonic() < give_up_at:
            time.sleep(self.check())
        self.last_signal = last

    def _read_memory(self) -> int:
        limit = self._limits.max_memory
        root = process.stat(os.getpid()) if limit < math.inf else None
        return self._gauge.read(root, limit, descendants_only=True) if root else 0

    def _send(self, number: signal.Signals) -> None:
        self.last_signal = number.name
        runaway.send(_descendants(), number)


def _descendants() -> tuple[Stat, ...]:
    root = process.stat(os.getpid())
    return Tree().descendants(root).alive if root else ()
