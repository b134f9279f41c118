"""The one policy for our own failures: each becomes one warning, and a child that died is started again."""

from __future__ import annotations

import logging
import opcode
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from instrument._real import os
from instrument._secrets import mask

WRAPPER_FILE = "<instrument wrapper>"
"""The file name in the code of a decorator's wrapper, which has the globals of the function that it wraps."""
_RAISE = bytes([opcode.opmap["RAISE_VARARGS"]])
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
            logging.getLogger("instrument").warning("instrument: %s", mask(message))
        else:
            _relay(mask(topic), mask(message))


def is_our_frame(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__package__"))
    return package.partition(".")[0] == "instrument" or frame.f_code.co_filename == WRAPPER_FILE


def need_frames(count: int) -> None:
    """Raises RecursionError unless the stack has room for so many more."""
    if count:
        need_frames(count - 1)


def pass_on_if_the_programs(error: Exception) -> None:
    """A signal handler runs wherever the thread happens to be, and a timeout that it raises must not be lost."""
    entry, last, foreign = error.__traceback__, None, []
    while entry is not None:
        if not is_our_frame(entry.tb_frame):
            foreign.append(entry.tb_frame)
        entry, last = entry.tb_next, entry
    if last is not None and not error.args and _was_sent(error, last):
        raise error
    if foreign and (not _handlers().isdisjoint(frame.f_code for frame in foreign) or any(map(_interrupts, foreign))):
        raise error


def _was_sent(error: Exception, last: TracebackType) -> bool:
    """What another thread sends through `PyThreadState_SetAsyncExc` has no arguments, and no `raise` made it."""
    if type(error).__module__ == "builtins" and isinstance(error, MemoryError | NotImplementedError | StopIteration):
        return False
    return last.tb_frame.f_code.co_code[last.tb_lasti : last.tb_lasti + 1] != _RAISE


def _handled() -> dict[int, Any]:
    """The signals that have a handler in Python, each with it."""
    signal = sys.modules["_signal"]
    return {number: handler for number in range(1, signal.NSIG) if callable(handler := signal.getsignal(number))}


def _handlers() -> set[object]:
    """The code of each signal handler that is installed."""
    functions = (getattr(handler, "func", handler) for handler in _handled().values())
    return {getattr(each, "__code__", None) for function in functions for each in (function, type(function).__call__)}


def _interrupts(frame: FrameType) -> bool:
    """Whether it was given a number and the frame below it, as a handler is. That one may have removed itself."""
    given = [item for value in frame.f_locals.values() for item in (value[-2:] if type(value) is tuple else (value,))]
    return frame.f_back is not None and any(item is frame.f_back for item in given) and int in map(type, given)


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
        if kind is not RecursionError:  # Then there may be no room for the call.
            failed(self._doing, error)
        return True


class suppress:
    """As `contextlib.suppress`, but not for what the program's signal handler raises."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        pass_on_if_the_programs(error)
        return True


class signals_deferred:
    """For our imports. The import system swallows a `TimeoutError`, or any exception as it frees a lock."""

    def __enter__(self) -> None:
        signal = sys.modules["_signal"]
        self._set_mask = getattr(signal, "pthread_sigmask", lambda how, numbers: ())
        self._before = self._set_mask(getattr(signal, "SIG_BLOCK", 0), ())
        try:
            self._set_mask(getattr(signal, "SIG_BLOCK", 0), _handled())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self._set_mask(getattr(sys.modules["_signal"], "SIG_SETMASK", 0), self._before)


class Restarts(NamedTuple):
    """Paces the starts of a child. The first few replacements come at once, and then less and less often."""

    time: float = -1e9
    """Of the last start, on the monotonic clock."""
    failures: int = 0

    def due(self, now: float) -> Restarts | None:
        """The state after a start now, or None if it is too soon for one."""
        failures = self.failures + 1 if now - self.time < 60 else 0
        return None if failures > 3 and now - self.time < min(2 ** (failures - 4), 30) else Restarts(now, failures)
