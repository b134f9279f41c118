"""Lets the sampler read the run's processes under Yama's scope 1, where only an ancestor may.

The sampler is nobody's ancestor. `instrument run` is, so it opens a descendant's memory and lends the descriptor to
the sampler's child. Without it, a process that has imported us names the sampler as its one permitted reader.
Nothing here happens under any other scope.
"""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from instrument._control import launch
from instrument._control.rendezvous import Control
from instrument._kernel import process
from instrument._kernel.refusals import exists, tolerated
from instrument._real import os, time
from instrument._remote import access

if TYPE_CHECKING:
    import socket

_PATIENCE = 2.0


def is_restricted() -> bool:
    return access.ptrace_scope() == 1 and not access.why_no_reader()


def has_lender(control: Control, ancestors: list[int]) -> bool:
    return any(exists(control.file(f"{pid}.lender")) for pid in ancestors)


def admit_sampler(control: Control, admitted: int | None) -> int | None:
    """Name the sampler as the reader of this process, unless it is `admitted` already, and return its pid."""
    deadline = time.monotonic() + 0.1
    # Another process may be just starting it.
    while not (sampler := launch.sampler_pid(control)) and launch.is_booting(control) and time.monotonic() < deadline:
        time.sleep(0.002)
    if sampler and sampler != admitted:
        access.allow_reader(sampler)
    return sampler


def _reach(control: Control, lender: int, *, bind: bool) -> socket.socket:
    import socket

    folder, end = os.open(control.path, os.O_RDONLY), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        # A socket's path may have only a hundred bytes.
        (end.bind if bind else end.connect)(f"/proc/self/fd/{folder}/{lender}.lender")
    except OSError:
        end.close()
        raise
    finally:
        os.close(folder)
    return end


def start_lending(control: Control) -> None:
    """For `instrument run`, once it has blocked the signals that it waits for."""
    import threading

    listener = _reach(control, os.getpid(), bind=True)
    listener.listen()
    threading.Thread(target=_lend, args=(control, listener), daemon=True).start()


def _lend(control: Control, listener: socket.socket) -> None:
    import socket
    import struct

    while True:
        with listener.accept()[0] as peer, tolerated():
            asker = process.stat(struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
            if asker is not None and asker.parent == launch.sampler_pid(control) and (pid := peer.recv(32)).isdigit():
                # The kernel refuses any process that is not our descendant.
                memory = access.open_memory(int(pid))
                try:
                    socket.send_fds(peer, [b"!"], [memory], socket.MSG_NOSIGNAL)
                finally:
                    os.close(memory)


def borrow(control: Control, lender: int, pid: int) -> int:
    """A descriptor of that process's memory. Raises PermissionError if none is given."""
    import contextlib
    import socket

    with contextlib.suppress(OSError), _reach(control, lender, bind=False) as end:
        end.settimeout(_PATIENCE)
        end.send(b"%d" % pid)
        for descriptor in socket.recv_fds(end, 1, 1)[1]:
            return descriptor
    raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
