"""The one policy for our own failures: each becomes one warning, and a child that died is started again."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

_warned: set[str] = set()
# The test suite sets this, so that a bug of ours cannot hide behind the guard.
_STRICT = bool(os.environ.get("_INSTRUMENT_STRICT"))
_relay: Callable[[str, str], None] | None = None


def relay_warnings(relay: Callable[[str, str], None]) -> None:
    """For our children, which have no terminal: `relay` passes a topic and a message on to the program."""
    global _relay
    _relay = relay


def warn_once(topic: str, message: str) -> None:
    """Log one line for each topic. `warnings.warn` would raise under `-W error`."""
    if topic not in _warned:
        _warned.add(topic)
        if _relay is None:
            logging.getLogger("instrument").warning("instrument: %s", message)
        else:
            _relay(topic, message)


def pass_on_if_the_programs(error: Exception) -> None:
    """A signal handler runs wherever the thread happens to be, and a timeout that it raises must not be lost."""
    import signal

    handlers = (signal.getsignal(number) for number in range(1, signal.NSIG))
    functions = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    codes = {getattr(each, "__code__", None) for function in functions for each in (function, type(function).__call__)}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def failed(doing: str, error: Exception) -> None:
    """Report an error that was caught while `doing` something. For hot paths, which use a bare `try`."""
    # At the recursion limit even a warning would fail, and the program is about to hear of it anyway.
    # Nor can anything be imported or safely logged once the interpreter is exiting.
    if isinstance(error, RecursionError) or sys.is_finalizing():
        return
    pass_on_if_the_programs(error)
    if _STRICT and _relay is None and not isinstance(error, OSError):
        raise error
    effect = ". The program is not affected." if _relay is None else ", so some samples are missing."
    warn_once(doing, f"{doing} failed ({type(error).__name__}: {error}){effect}")


class guarded:
    """`with guarded("starting the sampler"):` turns an error in the block into one warning."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, stack: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        failed(self._doing, error)
        return True


class Restarts(NamedTuple):
    """Paces the starts of a child. The first few replacements come at once, and then less and less often."""

    time: float = -1e9
    """Of the last start, on the monotonic clock."""
    failures: int = 0

    def due(self, now: float) -> Restarts | None:
        """The state after a start now, or None if it is too soon for one."""
        failures = self.failures + 1 if now - self.time < 60 else 0
        return None if failures > 3 and now - self.time < min(2 ** (failures - 4), 30) else Restarts(now, failures)
