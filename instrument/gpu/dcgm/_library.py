"""Finds libdcgm, calls it, and turns its status codes into one exception."""

import ctypes
import os
import threading
from typing import Any

from instrument._errors import InstrumentError
from instrument.gpu.dcgm import _abi

_VARIABLE = "INSTRUMENT_DCGM_LIBRARY"
_NAMES = ("libdcgm.so.4", "libdcgm.so.3", "libdcgm.so")


class DcgmError(InstrumentError):
    """Any failure of DCGM. `code` is its `DCGM_ST_*` status, or None where the refusal is ours."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Library:
    """One loaded libdcgm. Its start and shutdown are global and not counted, so they are counted here."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._dll = ctypes.CDLL(name)
        self._lock = threading.Lock()
        self._users = 0
        self._embedding = False
        for function, (result, *arguments) in _abi.FUNCTIONS.items():
            if hasattr(self._dll, function):
                symbol = getattr(self._dll, function)
                symbol.restype, symbol.argtypes = result, arguments

    def function(self, name: str) -> Any:
        try:
            return getattr(self._dll, name)
        except AttributeError:
            message = f"{self._name} has no {name}. Install a newer DCGM."
            raise DcgmError(message, _abi.ST_FUNCTION_NOT_FOUND) from None

    def call(self, name: str, *arguments: object) -> None:
        code = self.function(name)(*arguments)
        if code != 0:
            # NULL for a code that a newer host engine knows and this library does not.
            text = self.function("errorString")(code) or b"Unknown error"
            raise DcgmError(f"{name}: {text.decode(errors='replace')} (DCGM status {code})", code)

    def acquire(self, *, embedding: bool) -> None:
        with self._lock:
            if embedding and self._embedding:
                # DCGM would hand out the same engine again, and the first close would stop it for both.
                raise DcgmError("this process already runs an embedded DCGM engine. Share that one.")
            if self._users == 0:
                self.call("dcgmInit")
            self._users += 1
            self._embedding |= embedding

    def release(self, *, embedding: bool) -> None:
        with self._lock:
            self._users -= 1
            self._embedding &= not embedding
            if self._users == 0:
                self.call("dcgmShutdown")


_loaded: dict[str, Library] = {}


def load() -> Library:
    chosen = os.environ.get(_VARIABLE, "").strip()
    failures = []
    for name in (chosen,) if chosen else _NAMES:
        try:
            return _loaded.get(name) or _loaded.setdefault(name, Library(name))
        except OSError as error:
            failures.append(str(error))
    # A library that is there and fails to load says more than one that is absent.
    cause = min(failures, key=lambda failure: failure.startswith(_NAMES) and "No such file" in failure)
    raise DcgmError(
        f"cannot load libdcgm ({cause}). Install DCGM 4 or 3, or set {_VARIABLE} to the library's path.",
        _abi.ST_LIBRARY_NOT_FOUND,
    )
