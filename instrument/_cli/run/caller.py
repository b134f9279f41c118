"""Gives a command what our caller gave us, before Python changed it as it started."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from instrument._kernel import origin

# Python ignores these as it starts, and keeps no record of whether they were ignored already.
_OVERWRITTEN = ("SIGPIPE", "SIGXFSZ")
# These pass on what they ignore. Others, such as Python, Node and sshd, ignore SIGPIPE only for themselves.
_PASS_ON = {"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "busybox", "systemd", "time", "timeout", "xargs"}


def environment() -> dict[str, str]:
    """In the C locale, for one, Python adds `LC_CTYPE`."""
    return origin.environment() or dict(os.environ)


def ignored_signals() -> set[int]:
    """Call it before any handler is set."""
    overwritten = {getattr(signal, name) for name in _OVERWRITTEN}
    ignored = {number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN}
    program, by_parent = origin.parent()
    return (ignored - overwritten) | (overwritten & by_parent if program in _PASS_ON else set())


def become(command: Sequence[str], variables: Mapping[str, str], ignored: Collection[int]) -> NoReturn:
    for number in signal.valid_signals():
        if number in ignored or signal.getsignal(number) not in (signal.SIG_DFL, None):
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    path = shutil.which(command[0]) or command[0]
    try:
        os.execve(path, list(command), variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no `#!` line, which `env` and shells also give to sh.
    os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], variables)


def start(command: Sequence[str], variables: Mapping[str, str], ignored: Collection[int], mask: Collection[int]) -> int:
    """The pid of a child that has become the command. `posix_spawn` could not have it ignore what we must handle."""
    assert sys.platform != "win32"
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN if signal.SIGINT in ignored else signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            become(command, variables, ignored)
        except OSError as error:
            os.write(writing, b"%d" % (error.errno or errno.EINVAL))
        finally:
            os._exit(127)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        if failure := pipe.read(16):
            os.waitpid(pid, 0)
            raise OSError(int(failure), os.strerror(int(failure)))
    return pid
