"""The handle to a host engine, and getting it back when it is lost.

A host engine forgets a client's groups and watches with its connection. So the connection lists what
was made through it, and makes it all again, in order, before it repeats the call that failed.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref
from typing import Any, Protocol, TypeVar

from instrument.gpu.dcgm import _abi, _library
from instrument.gpu.dcgm._library import DcgmError

T = TypeVar("T")


class Owned(Protocol):
    def _create(self) -> None: ...
    def close(self) -> None: ...


class Connection:
    def __init__(self, start: Callable[[_library.Library], int], *, embedded: bool, retry_for: float) -> None:
        self.library = _library.load()
        self.lock = threading.RLock()
        self.owned: list[Owned] = []
        self._start = start
        self._embedded = embedded
        self._retry_for = retry_for
        self._pid = os.getpid()
        self._closed = False
        self._running = False
        self.library.acquire(embedding=embedded)
        try:
            self._handle: int | None = start(self.library)
        except BaseException:
            self.library.release(embedding=embedded)
            raise

    @property
    def inherited(self) -> bool:
        """DCGM's threads do not survive a fork, and the socket is still the parent's."""
        return os.getpid() != self._pid

    def run(self, action: Callable[[], T]) -> T:
        """Runs `action`, and again after a reconnection. It must look up group ids itself, as they change."""
        if self.inherited:
            raise DcgmError("this DCGM engine was opened before a fork. Use it in the parent process only.")
        with self.lock:
            if self._closed:
                raise DcgmError("this DCGM engine is closed. Use it inside its `with` block.")
            if self._running:
                return action()
            self._running = True
            try:
                return self._retry(action)
            finally:
                self._running = False

    def call(self, function: str, *arguments: object) -> None:
        self.run(lambda: self.library.call(function, self._handle, *arguments))

    def read(self, function: str, layouts: Sequence[Any], *arguments: object) -> Any:
        """Fills the newest of `layouts` that the library and the host engine both take."""
        for layout in layouts:
            raw = _abi.new(layout)
            try:
                self.call(function, *arguments, byref(raw))
                break
            except DcgmError as error:
                if error.code != _abi.ST_VER_MISMATCH or layout is layouts[-1]:
                    raise
        return raw

    def free(self, function: str, *arguments: object) -> None:
        """Never reconnects: what a lost connection held is freed already."""
        if self._handle is not None and not self.inherited:
            try:
                self.library.call(function, self._handle, *arguments)
            except DcgmError as error:
                if error.code != _abi.ST_CONNECTION_NOT_VALID:
                    raise

    def close(self) -> None:
        if self.inherited:
            return
        # The stack goes on through failures, from the last made to the first.
        with self.lock, ExitStack() as stack:
            if not self._closed:
                self._closed = True
                stack.callback(self.library.release, embedding=self._embedded)
                stack.callback(self._drop)
                for each in self.owned:
                    stack.callback(each.close)

    def _retry(self, action: Callable[[], T]) -> T:
        deadline = None
        pause = 0.05
        while True:
            reconnecting = self._handle is None
            try:
                if reconnecting:
                    self._reconnect()
                return action()
            except DcgmError as error:
                lost = error.code == _abi.ST_CONNECTION_NOT_VALID or self._handle is None
                if self._embedded or not lost:
                    raise
                self._drop()
                if deadline is None:
                    deadline = time.monotonic() + self._retry_for
                if reconnecting:
                    left = deadline - time.monotonic()
                    if left <= 0:
                        raise
                    time.sleep(min(pause, left))
                    pause = min(2 * pause, 1.0)

    def _reconnect(self) -> None:
        self._handle = self._start(self.library)
        # Only what has been made again is listed meanwhile: the ids of the rest are stale.
        wanted, self.owned = self.owned, []
        try:
            for each in wanted:
                each._create()
                self.owned.append(each)
        except BaseException:
            self.owned = wanted
            # Half restored is worse than lost: an old id could now name someone else's group.
            with suppress(DcgmError):
                self._drop()
            raise

    def _drop(self) -> None:
        try:
            self.free("dcgmStopEmbedded" if self._embedded else "dcgmDisconnect")
        finally:
            self._handle = None
