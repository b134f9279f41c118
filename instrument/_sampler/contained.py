"""Keeps a failure with one process, or one kind of reading, from ending the others."""

from __future__ import annotations

from types import TracebackType

from instrument._control.rendezvous import Control

_reported: set[str] = set()


class contained:
    """Like `guarded`, for a process with no terminal: the program prints the warning at `flush()` or exit."""

    def __init__(self, control: Control, what: str) -> None:
        self._control = control
        self._what = what

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        if self._what not in _reported:
            _reported.add(self._what)
            message = f"{self._what} failed ({type(error).__name__}: {error}), so some samples are missing."
            self._control.leave_warning(self._what, message)
        return True
