"""Which recorder this process is using. The first span starts one, and a fork or new settings change it.

Every program that imports `instrument` imports this, so whatever only a recording needs is imported on starting.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.core import hot, primitives
from instrument._capture.core.hot import state
from instrument._capture.session import root_process
from instrument._guard import guarded
from instrument._settings import Settings

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

# A long-lived worker stays in this many runs at most, so that the samplers of the older ones can leave.
_MOST_RUNS = 3

recorders: list[Recorder] = []
"""Every recorder that this process has started and not left, the one last used at the end."""
lock = threading.RLock()
"""Held while the recorder changes. A fork waits for it: a child cannot finish another thread's import."""
_starting = False
_parent_records: bool | None = None


def current(*, sampled: bool = True) -> Recorder | None:
    """The recorder, started if need be. None while recording is off."""
    found: Recorder | None = state.recorder
    if found is not None and not found.unforked[0]:
        after_fork()  # A fork from native code runs no hooks.
    elif found is not None or state.off:
        return found
    global _starting
    with lock:
        # A signal handler or finalizer may open a span while we start, or after imports have stopped working.
        if state.recorder is None and not _starting and not sys.is_finalizing():
            try:
                _starting = True
                if (settings := _settings.current()).enabled:
                    with guarded("starting to record"):
                        start(_recorder_for(settings), settings, sampled=sampled)
                state.off = state.recorder is None
            finally:
                _starting = False
        started: Recorder | None = state.recorder
    return started


def _recorder_for(settings: Settings) -> Recorder:
    from instrument._capture.session import run_folder as place
    from instrument._capture.session.recorder import Recorder

    if not all(each.unforked[0] for each in recorders):
        _disown()
    folder = place.run_folder(settings)
    for each in recorders:
        if folder in (each.wanted_folder, each.place.folder):
            recorders.remove(each)
            each.membership.renew(settings)
            return each
    return Recorder(settings)


def start(recorder: Recorder, settings: Settings, *, sampled: bool) -> None:
    seed = os.urandom(32)
    primitives.reseed(seed[:16])
    hot.reseed_ids(seed[16:])
    recorder.apply(settings)
    if any(each.open for each in recorders):
        recorder.ledger.resets = False  # The peak mark is the process's, and a task of another run may be using it.
    recorders.append(recorder)
    recorder.begin(sampled)
    state.recorder = recorder
    for idle in [each for each in recorders[:-_MOST_RUNS] if not each.open]:
        idle.leave()


def reconsider() -> None:
    """The settings or the run have changed. The next span looks again; open ones end where they began."""
    with lock:
        state.recorder, state.off = None, False
        if recorders and not _settings.current().enabled:
            for each in recorders:
                each.pause()


def application_records() -> bool:
    """Whether the application, as opposed to a library in it, has asked for a recording."""
    global _parent_records
    if recorders or _settings.configured or _settings.current().run_id:
        return True
    if _parent_records is None and root_process.in_multiprocessing_child():
        _parent_records = False
        with guarded("looking for the application's run"), lock:
            from instrument._capture.session import run_folder as place
            from instrument._control import rendezvous

            _parent_records = any(place.recording_ancestors(rendezvous.control_base(), os.getppid()))
    return bool(_parent_records)


def _before_fork() -> None:
    lock.acquire(timeout=10)
    if recorders:
        recorders[-1].ledger.forks += 1
    else:
        with guarded("preparing for a fork"):
            root_process.find()


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):
        lock.release()


def after_fork() -> None:
    """The child gets a journal of its own, in the same run. The spans that it inherited stay its parent's."""
    global lock, _starting
    lock, _starting = threading.RLock(), False
    _disown()


def _disown() -> None:
    global _parent_records
    for recorder in recorders:
        recorder.unforked[0] = 0
        _parent_records = True
    recorders.clear()
    state.recorder = None


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=after_fork)
