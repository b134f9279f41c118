"""Which recorder this process is using. The first span starts one, and a fork or new settings change it.

Every program that imports `instrument` imports this, so whatever only a recording needs is imported on starting.
"""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

from instrument import _real, _settings
from instrument._capture.core import hot, primitives
from instrument._capture.session import ending, root_process, stacks, unfinished_imports
from instrument._capture.session.state import session
from instrument._guard import Restarts, guarded, need_frames, signals_deferred
from instrument._real import os, time
from instrument._settings import Settings

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

# A long-lived worker stays in this many runs at most, so that the samplers of the older ones can leave.
_MOST_RUNS = 3
_FRAMES_TO_START = 60


def current_recorder(*, sampled: bool = True) -> Recorder | None:
    """The recorder, started if need be. None while recording is off."""
    found = session.recorder
    if found is not None and not found.unforked[0]:
        after_fork()  # A fork from native code runs no hooks.
    elif found is not None or session.off:
        return found
    with session.lock:
        if session.choose_recorder is not None:
            return session.choose_recorder(sampled)
        return session.recorder or start_recorder(sampled)


def recorder_of_this_call() -> Recorder | None:
    """For the hot path, which finds no current recorder while the calls of several callers overlap."""
    return None if session.choose_recorder is None else current_recorder()


def start_recorder(sampled: bool) -> Recorder | None:
    """That of the settings in force. Call it with the session's lock held."""
    # A signal handler or finalizer may open a span while we start, or after imports have stopped working.
    if session.starting or sys.is_finalizing():
        return None
    try:
        session.starting = True
        if (settings := _settings.current()).enabled:
            return _try_to_start(settings, sampled)
        session.off = session.choose_recorder is None
        return None
    finally:
        session.starting = False


def _try_to_start(settings: Settings, sampled: bool) -> Recorder | None:
    """What stops it may pass, such as a lack of descriptors, so later spans try again, less and less often."""
    with guarded("starting to record"):
        need_frames(_FRAMES_TO_START)
        if attempt := session.failed_starts.due(time.monotonic()):
            session.failed_starts = attempt
            recorder = _recorder_for(settings)
            start(recorder, settings, sampled=sampled)
            session.failed_starts = Restarts()
            return recorder
    return session.recorder


def _recorder_for(settings: Settings) -> Recorder:
    with signals_deferred():
        from instrument._capture.session import labels, run_folder
        from instrument._capture.session.recorder import Recorder

    if not all(each.unforked[0] for each in session.recorders):
        _disown()
    folder = run_folder.find(settings)
    for each in session.recorders:
        if folder in (each.wanted_folder, each.folder):
            each.sampler_link.renew(settings)
            return each
    if session.caller is None:
        labels.warn_if_reused(settings, folder)
    session.recorders.append(recorder := Recorder(settings))
    return recorder


def start(recorder: Recorder, settings: Settings, *, sampled: bool) -> None:
    from instrument._capture.session import facts, labels

    seed = os.urandom(32)
    primitives.reseed(seed[:16])
    hot.reseed_ids(seed[16:])
    recorder.apply(settings)
    labels.record(recorder, settings)
    if any(each.open for each in session.recorders if each is not recorder):
        recorder.edges.resets = False  # The peak mark is the process's, and a task of another run may be using it.
    session.recorders[:] = sorted(session.recorders, key=lambda each: each is recorder)
    stacks.begin(recorder)
    recorder.begin(sampled)
    with recorder.edges.aside():
        schedstat = facts.schedstat()
    recorder.learn(**ending.facts(watched=recorder.sampled and recorder.control is not None))
    recorder.learn(schedstat_at_start=schedstat)
    if session.choose_recorder is None:
        session.recorder = recorder
    for idle in [each for each in session.recorders[:-_MOST_RUNS] if not each.open]:
        idle.leave()


def reconsider() -> None:
    """The settings or the run have changed. The next span looks again; open ones end where they began."""
    with session.lock:
        session.recorder, session.off, session.failed_starts = None, False, Restarts()
        if session.recorders and not _settings.current().enabled:
            for each in session.recorders:
                each.pause()
            stacks.stop()


def application_records() -> bool:
    """Whether the application, as opposed to a library in it, has asked for a recording."""
    if session.recorders or _settings.configured or _settings.current().run_id:
        return True
    if session.parent_records is None and root_process.in_multiprocessing_child():
        session.parent_records = False
        with guarded("looking for the application's run"), session.lock:
            from instrument._capture.session import run_folder
            from instrument._control import rendezvous

            session.parent_records = any(run_folder.recording_ancestors(rendezvous.control_base(), os.getppid()))
    return bool(session.parent_records)


def _before_fork() -> None:
    session.lock.acquire(timeout=10)
    if session.recorders:
        session.recorders[-1].edges.forks += 1
    with guarded("preparing for a fork"):
        if not session.recorders:
            root_process.find()
        ending.before_fork()
        # It will adopt a sampler that its child starts, even if it records nothing itself.
        if os.getpid() == 1 and _settings.is_enabled() and not session.is_wrapper:
            from instrument._control import unnoticed

            unnoticed.hide_our_processes()


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):
        session.lock.release()


def after_fork() -> None:
    """The child gets a journal of its own, in the same run. The spans that it inherited stay its parent's."""
    session.lock, session.starting = _real.thread.RLock(), False
    unfinished_imports.forget()
    _disown()
    stacks.after_fork()


def _disown() -> None:
    for recorder in session.recorders:
        recorder.unforked[0] = 0
        session.parent_records = True
    session.recorders.clear()
    session.recorder = None


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=after_fork)
    stacks.join_if_spawned()
