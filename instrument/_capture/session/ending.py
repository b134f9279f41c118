"""What a process records so that a reader can tell how the job ended: its place in the job, and its own end."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from instrument import _settings
from instrument._capture.session import root_process
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._real import os, time
from instrument._secrets import mask

# The second is how daemon processes are stopped at exit.
_STOPPERS = {"multiprocessing.process": "BaseProcess", "multiprocessing.popen_fork": "Popen"}
_SPAWNERS = ("multiprocessing.popen_fork", "multiprocessing.popen_spawn_win32", "joblib.externals.loky")


def facts(*, watched: bool) -> dict[str, Any]:
    from instrument._control import launch

    found: dict[str, Any] = {"notes_stops": note_stops(), "watched": watched and launch.interpreter() is not None}
    # Slurm 23.02 and later.
    if (limit := _settings.variable("SLURM_JOB_END_TIME")).isdecimal() and len(limit) < 12:
        found["time_limit_at"] = int(limit)
    if (root := root_process.find()).pid != os.getpid() and root.is_alive():
        found |= {"root_pid": root.pid, "root_start": root.start}
    if root_process.in_multiprocessing_child():
        forked = session.stoppers.get("multiprocessing.popen_fork") == root.pid
        daemon = sys.modules["multiprocessing.process"].current_process().daemon
        found |= {"lifetime": "daemon" if daemon and not forked else "noted", "root_notes_exit": forked}
    return found


def uncaught() -> dict[str, str] | None:
    """The exception that is ending the program."""
    if not hasattr(sys, "last_value"):
        return None
    from instrument._capture.session.boot import _instrument_uncaught

    failure = _instrument_uncaught.uncaught()
    return failure and {name: mask(text) for name, text in failure.items()}


def keep_interrupted() -> None:
    """Have a program that Ctrl-C ended still die by SIGINT, which is how a shell knows to stop its script.

    CPython notes whether the last source text that it ran raised `KeyboardInterrupt`. Importing a module with a
    named tuple runs such text, and the status would then be 1.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and uncaught():
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt", {})


def note_exit_for_workers() -> None:
    """Where only its workers recorded, the run still ends as this process did."""
    had_workers = session.root_process is not None or not sys.modules.keys().isdisjoint(_SPAWNERS)
    if session.recorders or not (had_workers and root_process.may_have_workers() and _settings.current().enabled):
        return
    _write_exit()
    # If multiprocessing has yet to wait for its workers, they may have yet to begin the run.
    if (util := sys.modules.get("multiprocessing.util")) and not util.is_exiting():
        util.Finalize(None, _write_exit, exitpriority=-1000)


def _write_exit() -> None:
    with guarded("noting the program's exit"):
        from instrument._capture.session import run_folder
        from instrument._journal import heartbeat, layout
        from instrument._kernel import own, process
        from instrument._kernel.refusals import tolerated

        if (settings := _settings.current()).enabled:
            root, folder = root_process.find(), run_folder.find(settings)
            note = {"time": time.time_ns(), "failure": uncaught(), "notes_stops": bool(session.stoppers)}
            path = heartbeat.exit_path(folder, process.pid_space(), root.pid, root.start)
            own.note_exit_status(path + heartbeat.STATUS)
            with tolerated():  # With no such folder, nothing was recorded.
                layout.write_json(path, note)


def note_stops() -> bool:
    """Have multiprocessing's `terminate` and `kill` leave a note in the worker's run. True if they do.

    Only a parent learns what signal ended a process. Without the note, every pool that is shut down would look
    like one that lost its workers.
    """
    for module, name in _STOPPERS.items():
        if module not in session.stoppers and (owner := getattr(sys.modules.get(module), name, None)):
            session.stoppers[module] = os.getpid()
            owner.terminate, owner.kill = _noting(owner.terminate, "SIGTERM"), _noting(owner.kill, "SIGKILL")
    return bool(session.stoppers)


def before_fork() -> None:
    if not _settings.is_enabled():
        return
    if note_stops() and session.recorders and not session.recorders[-1].facts.get("notes_stops"):
        session.recorders[-1].learn(notes_stops=True)


def _noting(stop: Callable[[Any], None], signal: str) -> Callable[[Any], None]:
    @functools.wraps(stop)
    def noted(self: Any) -> None:
        if (pid := getattr(getattr(self, "_popen", self), "pid", None)) and not sys.is_finalizing():
            with guarded("noting that a worker is stopped"):
                _note_stop(pid, signal)
        return stop(self)

    return noted


def _note_stop(pid: int, signal: str) -> None:
    from instrument._capture.session import run_folder
    from instrument._control import rendezvous
    from instrument._journal import heartbeat, layout
    from instrument._kernel import process
    from instrument._kernel.refusals import exists, tolerated

    for member in run_folder.recording_ancestors(rendezvous.control_base(), pid):
        # A broken pool also terminates the worker that it has lost.
        if member.pid != pid or not process.is_alive(pid, member.start) or _is_exiting(pid):
            return
        with tolerated():
            if not exists(path := heartbeat.stop_path(member.folder, member.journal)):
                layout.write_json(path, {"signal": signal})


def _is_exiting(pid: int) -> bool:
    """A process gives its memory back before it closes the pipe that its parent watches."""
    from instrument._kernel import process

    return (state := process.stat(pid)) is None or not state.virtual
