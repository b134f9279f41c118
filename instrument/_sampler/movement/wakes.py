"""Whether a thread was given what it waited for.

A thread that takes an item from a queue, or bytes from a socket, may be back at the same line before any sample, and
the kernel counts neither among its I/O. But it has woken from a call that no timeout can have ended, which a poll never
does. Times are nanoseconds on the monotonic clock.
"""

from __future__ import annotations

import math
import struct
import time
from typing import TYPE_CHECKING, NamedTuple

from instrument._kernel import system_calls
from instrument._kernel.files import read
from instrument._kernel.refusals import tolerated
from instrument._kernel.system_calls import Call

if TYPE_CHECKING:
    from instrument._remote import frames
    from instrument._remote.runtime import Interpreter

# By so much a wake-up may be seen late.
_SEEN_LATE_NS = 200_000_000

_WITHOUT_A_TIMEOUT = {*("read", "readv", "write", "writev"), *("recvfrom", "recvmsg", "sendto", "sendmsg", "accept4")}
# The place of the timeout among a call's arguments.
_TIMEOUT_IN_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
_TIMEOUT_BY_POINTER = {"futex": 3, "ppoll": 2, "select": 4, "pselect6": 4}
# From <linux/futex.h>. Locks wait by this command, whose timeout is a moment on one of two clocks.
_FUTEX_COMMAND, _FUTEX_WAIT_BITSET, _FUTEX_CLOCK_REALTIME = 0x7F, 9, 0x100
_TIMESPEC = struct.Struct("qq")


class _Wait(NamedTuple):
    call: str
    timeout_at: float
    """The earliest moment at which it can end by itself."""


class WakeWatch:
    def __init__(self, interpreter: Interpreter, remote: frames.Thread) -> None:
        self._interpreter, self._remote = interpreter, remote
        self._turns, self._looked_at = -1, 0
        self._wait: _Wait | None = None

    def was_woken_early(self, looked_at: int) -> bool:
        """Since the last call. `looked_at` is the time of the latest round."""
        began_after, self._looked_at = self._looked_at - _SEEN_LATE_NS, looked_at
        if self._remote.turns == self._turns:
            return False
        self._turns = self._remote.turns
        earlier, self._wait = self._wait, self._current_wait(began_after)
        # A thread that was only passing through some call, when it was seen there, is not back in it.
        if earlier is None or self._wait is None or earlier.call != self._wait.call:
            return False
        return looked_at < earlier.timeout_at

    def forget(self) -> None:
        """Its process was stopped. That wakes every thread, and gives it nothing."""
        self._wait = None

    def _current_wait(self, began_after: int) -> _Wait | None:
        """None unless it is blocked in a call whose timeout is known."""
        call = system_calls.parse(self._remote.call)
        timeout_at = None if call is None else self._timeout_at(call, began_after)
        if call is None or timeout_at is None:
            return None
        # Had it run since its turns were counted, the end of this very turn would pass for an early wake-up.
        if timeout_at < math.inf and (timeout_at < self._looked_at or self._has_run_since()):
            timeout_at = 0
        return _Wait(call.name, timeout_at)

    def _timeout_at(self, call: Call, began_after: int) -> float | None:
        if call.name in _WITHOUT_A_TIMEOUT:
            return math.inf
        if call.name in _TIMEOUT_IN_MILLISECONDS:
            milliseconds = call.integer(_TIMEOUT_IN_MILLISECONDS[call.name])
            return math.inf if milliseconds < 0 else began_after + milliseconds * 1e6
        if call.name in _TIMEOUT_BY_POINTER and not call.arguments[_TIMEOUT_BY_POINTER[call.name]]:
            return math.inf
        if call.name == "futex" and call.integer(1) & _FUTEX_COMMAND == _FUTEX_WAIT_BITSET:
            return self._deadline_of_a_lock(call)
        return None

    def _deadline_of_a_lock(self, call: Call) -> float | None:
        data = b""
        with tolerated():
            data = self._interpreter.copy(call.arguments[3], _TIMESPEC.size) or b""
        if len(data) != _TIMESPEC.size:
            return None
        seconds, nanoseconds = _TIMESPEC.unpack(data)
        clock_ahead = time.time_ns() - time.monotonic_ns() if call.integer(1) & _FUTEX_CLOCK_REALTIME else 0
        return float(seconds * 1_000_000_000 + nanoseconds - clock_ahead - _SEEN_LATE_NS)

    def _has_run_since(self) -> bool:
        counters = (read(f"/proc/{self._interpreter.pid}/task/{self._remote.native}/schedstat") or b"").split()
        return counters[2:3] != [b"%d" % self._turns]
