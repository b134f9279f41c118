"""What a process records so that a reader can tell how the job ended: its place in the job, and its own end.

Most ways of ending run Python's exit handlers, and so `flush.finish`. `os._exit` and `exec` do not, and would look the
same as a kill, so a process that records has stand-ins for them that leave a record first.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from instrument import _settings
from instrument._capture.session import root_process
from instrument._capture.session.boot import _instrument_exits as exits
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._real import os, time
from instrument._secrets import mask

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

# The second is how daemon processes are stopped at exit.
_STOPPERS = {"multiprocessing.process": "BaseProcess", "multiprocessing.popen_fork": "Popen"}
_SPAWNERS = ("multiprocessing.popen_fork", "multiprocessing.popen_spawn_win32", "joblib.externals.loky")


def facts(*, watched: bool) -> dict[str, Any]:
    from instrument._control import launch

    found: dict[str, Any] = {"notes_stops": note_stops(), "watched": watched and launch.interpreter() is not None}
    found["notes_exits"] = _note_exits()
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


def failure() -> dict[str, Any] | None:
    """The uncaught exception, or the failing `sys.exit`, that is ending the program."""
    found = exits.failure()
    return found and masked(found)


def masked(failure: Mapping[str, Any]) -> dict[str, Any]:
    return {name: mask(value) if isinstance(value, str) else value for name, value in failure.items()}


def _note_exits() -> bool:
    """Put the stand-ins in place. True if all of them are."""
    programs_os = sys.modules["os"]
    exits.watch_sys_exit()
    installed = [_ExitAtOnce.install(programs_os, "_exit")]
    if sys.platform != "win32":
        installed += [_Exec.install(programs_os, name, _before_exec) for name in ("execv", "execve")]
    return all(installed)


class _ExitAtOnce(exits.StandIn):
    """For `os._exit`."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *named.values()]
        is_valid = len(given) == 1 and named.keys() <= {"status"} and isinstance(given[0], int)
        if not is_valid or abs(given[0]) >= 1 << 31:
            return self.__wrapped__(*arguments, **named)
        try:
            with guarded("noting the program's exit"):
                _note_exit_at_once(int(given[0]) if sys.platform == "win32" else given[0] & 0xFF)
        finally:
            # Even if a signal handler has raised: a fork that came back from here would run on as its parent.
            self.__wrapped__(given[0])


class _Exec(exits.Exec):
    """A class of its own, so that it is put around the one that `instrument run` may have installed."""


def _own_recorders() -> list[Recorder]:
    return [each for each in session.recorders if each.unforked[0]]


def _note_exit_at_once(status: int) -> None:
    for recorder in _own_recorders():
        recorder.learn(exited=True, exit_status=status)
    if not session.recorders and session.stoppers and root_process.may_have_workers():
        _write_exit(status)


def _before_exec(arguments: Any) -> tuple[Any, Callable[[], None]]:
    def note(*, replaced: bool) -> None:
        with guarded("noting an exec"):
            for recorder in _own_recorders():
                recorder.learn(replaced=replaced)

    note(replaced=True)
    return arguments, lambda: note(replaced=False)


def keep_interrupted() -> None:
    """Have a program that Ctrl-C ended still die by SIGINT, which is how a shell knows to stop its script.

    CPython notes whether the last source text that it ran raised `KeyboardInterrupt`. Importing a module with a
    named tuple runs such text, and the status would then be 1.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and exits.failure():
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


def _write_exit(status: int | None = None) -> None:
    with guarded("noting the program's exit"):
        from instrument._capture.session import run_folder
        from instrument._journal import heartbeat, layout
        from instrument._kernel import own, process
        from instrument._kernel.refusals import tolerated

        if (settings := _settings.current()).enabled:
            root, folder = root_process.find(), run_folder.find(settings)
            note = {
                "time": time.time_ns(),
                "failure": failure(),
                "status": status,
                "notes_stops": bool(session.stoppers),
            }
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
    if not note_stops():
        return
    if not session.recorders:
        _note_exits()  # Its workers will take it for killed unless it leaves a note.
    elif not session.recorders[-1].facts.get("notes_stops"):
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
