"""A worker that runs other programs' calls records each call in the run of its caller.

While all the running calls have one caller, the process borrows that caller's settings and is simply part of its run.
Spans then take the fast path, and one on a thread that the call started finds the run too. While the calls of several
callers overlap, the process has no current recorder, and each span finds its caller in its context.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry.context import Context

from instrument import _settings
from instrument._capture.core import context, propagation
from instrument._capture.session import current
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._real import os
from instrument._settings import Settings, variable

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

CALLER_KEY = "instrument-caller"
"""In a context: the `Carrier` of the program on whose behalf this code runs."""
_OWN_RUN = ""
_DESTINATIONS = ("_ENDPOINT", "_TRACES_EXPORTER", "_METRICS_EXPORTER")


class ExportVariables(dict[str, str]):
    """A program's standard `OTEL_*` variables. They may hold tokens, so they are never printed or stored."""

    def __repr__(self) -> str:
        return f"<ExportVariables {', '.join(sorted(self))}>"


class Carrier(NamedTuple):
    """All that another process needs in order to go on with this trace and run. Plain data."""

    headers: dict[str, str]
    folder: str | None
    """The run's folder, or None if recording is off."""
    settings: dict[str, Any]
    # The sender's variables. A worker's variable beats the carrier, unless it was only inherited from the sender.
    dir_variable: str = ""
    enabled_variable: str = ""
    unexported: bool = False
    """The run is never exported, as with `testing.capture()`."""
    variables: ExportVariables | None = None
    """Only an engine sends these. A bound callable has none, since it may wait in a queue that others can read."""

    def context(self) -> Context:
        """The context in which to do the sender's work."""
        return Context({**propagation.extract(self.headers), CALLER_KEY: self})

    def as_settings(self) -> dict[str, Any]:
        if self.folder is None:
            return {"enabled": False}
        root, run = os.path.split(self.folder)
        if variable("INSTRUMENT_DIR") not in ("", self.dir_variable):
            root = _settings.parse("dir", variable("INSTRUMENT_DIR"))
        known = {name: value for name, value in self.settings.items() if name in Settings._fields}
        return known | {"dir": root, "run_id": run}


@dataclasses.dataclass
class Calls:
    """Those of one caller that are running. The caller None is this process itself."""

    caller: Carrier | None
    count: int = 0


def begin_call(caller: Carrier | None) -> None:
    """A call begins, which is recorded in the caller's run. With None, it belongs in this process's own."""
    with session.lock:
        calls = session.calls.setdefault(_run_of(caller), Calls(caller))
        calls.caller = caller
        calls.count += 1
        _follow_the_calls()


def end_call(caller: Carrier | None, *, stay: bool = True) -> None:
    """After its last call the process stays in that caller's run, since the next call is likely to be the same's.

    Without `stay`, a process that has a run of its own goes back to it, and one that was turned off comes back on.
    """
    with session.lock:
        calls = session.calls[_run_of(caller)]
        calls.count -= 1
        if calls.count:
            return
        del session.calls[_run_of(caller)]
        if session.calls:
            _follow_the_calls()
        elif not stay and (session.has_own_run or session.borrowed_settings.get("enabled") is False):
            _turn_to(None)


def forget(caller: Carrier) -> None:
    """The caller has gone and its calls have ended. Leave its run, so that its sampler and exporter can finish."""
    with guarded("leaving the caller's run"), session.lock:
        if _run_of(caller) in session.calls:
            return
        if session.caller is not None and session.caller.folder == caller.folder:
            _turn_to(None)
        recorder = _recorder_of(caller)
        if recorder is not None and not recorder.open and not _was_started_in(recorder.folder):
            recorder.leave()
            recorder.export_link.drop_credentials()


def of_this_code() -> Carrier | None:
    """The program on whose behalf the current code runs, if that is another one."""
    caller: Any = context.get().get(CALLER_KEY)
    return session.caller if caller is None and session.choose_recorder is None else caller


def _run_of(caller: Carrier | None) -> str | None:
    return _OWN_RUN if caller is None else caller.folder


def _follow_the_calls() -> None:
    if len(session.calls) == 1:
        (calls,) = session.calls.values()
        was_shared = session.choose_recorder is not None
        session.choose_recorder = None
        _turn_to(calls.caller)
        if was_shared:
            current.reconsider()
            if calls.caller is not None and _recorder_of(calls.caller) is not None:
                current.current_recorder()  # A long task may open no further span, and its stacks are wanted again.
    elif session.choose_recorder is None:
        session.choose_recorder = _RecorderByContext()
        _step_aside(session.caller)
        current.reconsider()


class _RecorderByContext:
    """Stands in for the current recorder while the calls of several callers overlap. The lock is held."""

    def __init__(self) -> None:
        self._recorders: dict[str | None, Recorder] = {}

    def __call__(self, sampled: bool) -> Recorder | None:
        caller: Any = context.get().get(CALLER_KEY)
        if caller is not None and caller.folder is None:
            return None
        recorder = self._recorders.get(_run_of(caller))
        if recorder is not None and recorder in session.recorders and recorder.unforked[0]:
            return recorder
        if session.starting:  # A signal handler or a finalizer has opened a span, and must not change the settings.
            return None
        _turn_to(caller)
        recorder = current.start_recorder(sampled)
        if recorder is not None:
            self._recorders[_run_of(caller)] = recorder
            _step_aside(caller)
        return recorder


def _turn_to(caller: Carrier | None) -> None:
    """Make the settings those of the caller's run, or with None this process's own."""
    with guarded("joining the caller's run"):
        if caller is None:
            _restore_settings()
        elif not _is_in_the_run_of(caller):
            _restore_settings()
            _borrow_settings(caller)


def _is_in_the_run_of(caller: Carrier) -> bool:
    borrowed_from = session.caller
    if borrowed_from is None:
        # As a forked pool is. It has the caller's settings already.
        active = session.started()
        return active is not None and active.folder == caller.folder and not caller.variables
    return (
        (borrowed_from.folder, borrowed_from.settings) == (caller.folder, caller.settings)
        and caller.variables in (None, borrowed_from.variables)
        and session.borrowed_settings.items() <= _settings.configured.items()
    )


def _borrow_settings(caller: Carrier) -> None:
    own = _settings.current()
    inherited = variable("INSTRUMENT_ENABLED") == caller.enabled_variable != ""
    if not own.enabled and (not inherited or "enabled" in _settings.configured):
        return
    has_own_recorder = any(not each.borrowed for each in session.recorders)
    session.has_own_run = bool(has_own_recorder or own.run_id or _settings.configured)
    wanted = caller.as_settings()
    if caller.unexported:
        session.unexported.add(wanted["dir"])
    session.caller, session.borrowed_settings = caller, wanted
    session.displaced_settings = {name: _settings.configured.get(name) for name in wanted}
    _settings.borrowed_variables = acceptable(caller.variables or {})
    _settings.update(wanted)
    current.reconsider()


def acceptable(offered: dict[str, str]) -> dict[str, str]:
    """The worker's own variables come first. With a destination of its own, it takes no token meant for another."""
    own = {name: value.strip() for name, value in os.environ.items() if name.startswith("OTEL_") and value.strip()}
    has_own_destination = any(name.endswith(_DESTINATIONS) and value.lower() != "none" for name, value in own.items())
    return {
        name: value
        for name, value in offered.items()
        if name not in own and not (has_own_destination and "_EXPORTER" in name)
    }


def _restore_settings() -> None:
    if session.caller is None:
        return
    _step_aside(session.caller)
    # Keep whatever the worker has configured since it borrowed them.
    now, borrowed = _settings.configured, session.borrowed_settings
    unchanged = {name: old for name, old in session.displaced_settings.items() if now.get(name) == borrowed[name]}
    session.caller, session.borrowed_settings = None, {}
    _settings.borrowed_variables = {}
    _settings.update(unchanged)
    current.reconsider()


def _step_aside(caller: Carrier | None) -> None:
    """Others' code is about to run here, so what this process starts from now on is no part of the caller's run."""
    if caller is not None and (recorder := _recorder_of(caller)) is not None:
        recorder.step_aside()


def _recorder_of(caller: Carrier) -> Recorder | None:
    if caller.folder is None:
        return None
    settings = caller.as_settings()
    folder = os.path.join(settings["dir"], settings["run_id"])
    return next((each for each in session.recorders if each.wanted_folder == folder and each.borrowed), None)


def _was_started_in(folder: str) -> bool:
    """Whether a process of that run started this one, as a client starts its local cluster."""
    from instrument._capture.session import run_folder
    from instrument._control import rendezvous

    ancestors = run_folder.recording_ancestors(rendezvous.control_base(), os.getppid())
    return any(member.folder == folder for member in ancestors)
