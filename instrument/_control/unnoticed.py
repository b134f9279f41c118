"""Keeps the sampler out of the program's dealings with its own children.

The sampler is started through a go-between that exits at once, and so is no child of the program. But the go-between
is one, for a moment. And the first process of a container, or a subreaper, adopts the sampler: if it then waited for
all its children, each would wait for the other.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from instrument._guard import suppress
from instrument._kernel import process, tree
from instrument._kernel.files import HAS_PROC, read
from instrument._real import os, thread

_has_hidden_ours = False
_children: dict[int, bool] = {}


def run_go_between(start: Callable[[], int]) -> None:
    """Call `start` and reap the child whose pid it returns, as far as possible without a trace."""
    signal = sys.modules["_signal"]
    if not HAS_PROC:
        _reap(start())
    elif _may_ignore_children():
        # The kernel then sends no signal, and does not add the child to the program's `RUSAGE_CHILDREN`.
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            _reap(start())
        finally:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    else:
        with _blocked(signal.SIGCHLD):
            was_pending = signal.SIGCHLD in signal.sigpending()
            pid = start()
            _reap(pid)
            if not was_pending:
                _discard_signal_from(pid)


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):  # SIGCHLD is ignored, or the program has reaped it already.
        os.waitpid(pid, 0)


def _may_ignore_children() -> bool:
    """While SIGCHLD is ignored any child's exit status is lost, so the program must have none and be starting none."""
    signal = sys.modules["_signal"]
    is_only_thread = thread.get_native_id() == os.getpid() and not thread._count()
    if not is_only_thread or signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL:
        return False
    # Python does not know what native code has done with the signal.
    for line in (read("/proc/self/status") or b"").splitlines():
        if line.startswith((b"SigCgt:", b"SigIgn:")) and int(line.split()[1], 16) & 1 << (signal.SIGCHLD - 1):
            return False
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return False
    # Only the main interpreter may handle signals.
    with suppress(ValueError):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return True
    return False


@contextlib.contextmanager
def _blocked(number: int) -> Iterator[None]:
    signal = sys.modules["_signal"]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _discard_signal_from(pid: int) -> None:
    """Pending signals of one kind merge, so ours may stand for one of the program's children too."""
    signal = sys.modules["_signal"]
    taken = signal.sigtimedwait({signal.SIGCHLD}, 0)
    if taken is None:
        return
    is_owed = taken.si_pid != pid
    with suppress(ChildProcessError):
        any_change = os.WEXITED | os.WSTOPPED | os.WCONTINUED
        is_owed = is_owed or os.waitid(os.P_ALL, 0, any_change | os.WNOHANG | os.WNOWAIT) is not None
    if is_owed:
        os.kill(os.getpid(), signal.SIGCHLD)


def hide_if_adopted(sampler: int) -> None:
    state = process.stat(sampler)
    if state is not None and state.parent == os.getpid():
        hide_our_processes()


def hide_our_processes() -> None:
    """Have this process's waits for any child go as if it had adopted none of ours.

    A wait that goes around the `os` module is ended by the sampler's leaving. That cannot help a program that polls.
    """
    global _has_hidden_ours
    if _has_hidden_ours or not process.proc_is_ours():
        return
    _has_hidden_ours = True
    programs_os = sys.modules["os"]
    waits_for_any: dict[str, Callable[[tuple[Any, ...]], bool]] = {
        "wait": lambda arguments: True,
        "wait3": lambda arguments: True,
        "wait4": lambda arguments: arguments[:1] == (-1,),
        "waitpid": lambda arguments: arguments[:1] == (-1,),
        "waitid": lambda arguments: arguments[:1] == (os.P_ALL,),
    }
    for name, is_for_any in waits_for_any.items():
        if hasattr(programs_os, name):
            setattr(programs_os, name, _without_ours(getattr(programs_os, name), is_for_any))


def _without_ours(wait: Callable[..., Any], is_for_any: Callable[[tuple[Any, ...]], bool]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        if not is_for_any(arguments):
            return wait(*arguments, **options)
        while True:
            are_ours = _list_children()
            if are_ours and all(are_ours.values()):
                raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
            result = wait(*arguments, **options)
            # Every kind of result begins with the pid.
            if not (result and are_ours.get(result[0])):
                return result
            # One of ours has ended, or was stopped. The call may only have peeked at that.
            with suppress(ChildProcessError):
                os.waitpid(result[0], os.WNOHANG | os.WUNTRACED | os.WCONTINUED)

    # A partial, like the built-in function that it replaces, does not become a method when a class keeps it.
    return functools.update_wrapper(functools.partial(call), wait)


def _list_children() -> dict[int, bool]:
    """By pid, whether each is ours. A program may poll, so each is looked at only once."""
    global _children
    state, known = process.stat(os.getpid()), _children
    pids = tree.children_of(state) if state else []
    _children = {pid: known[pid] if pid in known else tree.is_ours(pid) for pid in pids}
    return _children
