"""What stacks need from inside the user's process. By default that is nothing, unless Yama restricts reading."""

from __future__ import annotations

import atexit
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from instrument._guard import guarded, signals_deferred
from instrument._real import os
from instrument._settings import is_enabled, variable

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder
    from instrument._control.rendezvous import Control
    from instrument._stacks.inside import SamplingThread

_SPAWNED = ("--multiprocessing-fork", "from multiprocessing.forkserver import", "popen_loky_posix")


class _Part(NamedTuple):
    """This process's part in a run. A fork inherits it."""

    settings: dict[str, Any]
    folder: str
    control: Control | None
    directory: str | None
    under: str
    wrapper: str | None
    hidden: bool
    """Yama hides it from the sampler."""


_part: _Part | None = None
_thread: SamplingThread | None = None
_admitted: int | None = None


def begin(recorder: Recorder) -> None:
    """The process has started to record, or has new settings."""
    with guarded("preparing for stacks"):
        if not recorder.facts.get("wrapper"):
            facts, journal = recorder.facts, recorder.writer.journal
            _take_part(recorder.settings._asdict(), recorder.local_folder, recorder.control, facts, journal, own=True)


def join_from_above() -> None:
    """For a process that may never open a span: it takes part in the run of the nearest process above it."""
    with guarded("preparing for stacks"):
        if not is_enabled():
            return
        from instrument._capture.session import run_folder
        from instrument._control import rendezvous

        base = rendezvous.control_base()
        if _part is None and base and (above := next(run_folder.recording_ancestors(base, os.getppid()), None)):
            control = rendezvous.Control.of_run(base, above.folder)
            _take_part(above.settings, above.local, control, above.facts, above.journal, own=False)


def _take_part(
    settings: dict[str, Any], folder: str, control: Control | None, facts: dict[str, Any], journal: str, *, own: bool
) -> None:
    global _part
    hidden = False
    if settings.get("stacks") == "on" and settings["sampler"] != "off" and control is not None:
        with signals_deferred():
            from instrument._control import ptrace

        hidden = ptrace.is_restricted()
    same_run = _part is not None and _part.folder == folder
    wrapper = journal if facts.get("wrapper") else _part.wrapper if _part and same_run else None
    if not (same_run and settings.get("stacks") == "thread"):
        stop()
    _part = _Part(settings, folder, control, facts.get("working_directory"), journal, wrapper, hidden)
    _start(_part, journal if own else None)


def _start(part: _Part, journal: str | None) -> None:
    if part.settings.get("stacks") == "thread" or part.settings.get("faulthandler"):
        from instrument._capture.session import facts, ranks

        known = {"pid": os.getpid(), "parent": os.getppid(), "rank": ranks.rank()}
        known_as = known | {"journal": journal, "under": part.under, "wrapper": part.wrapper}
        if part.settings["faulthandler"] and part.control is not None:
            from instrument._stacks import crash

            crash.enable(part.control.path, known_as)
        if part.settings["stacks"] == "thread":
            _start_thread(part, known_as, facts.identity())
    if journal is None:
        admit_sampler()


def _start_thread(part: _Part, known_as: dict[str, Any], identity: dict[str, Any]) -> None:
    from instrument._stacks.inside import SamplingThread
    from instrument._stacks.log import StackLog

    global _thread
    if _thread is None:
        log = StackLog(part.folder, part.settings["max_size"], identity, part.directory)
        _thread = SamplingThread(log, known_as, part.settings["stack_interval"])
        atexit.unregister(stop)
        atexit.register(stop)
    else:
        _thread.relearn(known_as)


def admit_sampler() -> None:
    """Call this when the sampler has been started, or may have been replaced."""
    global _admitted
    if _part is not None and _part.hidden and _part.control is not None:
        from instrument._control import ptrace

        with guarded("letting the sampler read stacks"):
            _admitted = ptrace.admit_sampler(_part.control, _admitted)


def stop() -> None:
    global _thread, _part
    running, _thread, _part = _thread, None, None
    if running is not None:
        running.stop()


def after_fork() -> None:
    """Neither a thread nor the right to be read is inherited."""
    global _thread, _admitted
    _thread = _admitted = None
    if _part is None:
        join_if_spawned()
    else:
        with guarded("preparing for stacks"):
            _start(_part, None)


def join_if_spawned() -> None:
    """A spawned worker imports us along with its parent's script. That is its only chance."""
    if any(mark in argument for argument in getattr(sys, "orig_argv", ()) for mark in _SPAWNED):
        with guarded("preparing for stacks"):
            from instrument._remote.access import ptrace_scope

            if ptrace_scope() == 1 or variable("INSTRUMENT_STACKS") or variable("INSTRUMENT_FAULTHANDLER"):
                join_from_above()
