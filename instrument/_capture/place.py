"""Which run a process belongs to, and where on this host it can write."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from instrument._control import rendezvous
from instrument._control.rendezvous import Control, Member
from instrument._guard import warn_once
from instrument._journal import layout
from instrument._kernel import mounts, process
from instrument._settings import Settings, variable

joined: str | None = None
"""The folder of the run that this process was forked from, or was handed by `bind`."""
_forked_from: process.Stat | None = None


class Place(NamedTuple):
    folder: str
    local: str
    """Where the journal is mapped: `folder` itself if that is safe."""


def before_fork() -> None:
    """Workers that are forked before the first span must still end up in one run with their parent."""
    global _forked_from
    _forked_from = _forked_from or process.stat(os.getpid())


def may_have_workers() -> bool:
    """Whether this process, which is no worker itself, has forked or may have spawned."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    if _forked_from is not None:
        return _forked_from.pid == os.getpid()
    return multiprocessing is not None and multiprocessing.parent_process() is None


def run_folder(settings: Settings, base: str | None) -> str:
    if settings.run_id:
        same = joined and os.path.basename(joined) == settings.run_id and not settings.dir
        return joined if same and joined else os.path.join(settings.root, settings.run_id)
    for folder in (joined, *(member.folder for member in _recording_ancestors(base))):
        # A folder of its own means a recording of its own.
        if folder and (not settings.dir or os.path.dirname(folder) == settings.root):
            return folder
    return os.path.join(settings.root, _scheduler_run() or _own_run())


def _recording_ancestors(base: str | None) -> Iterator[Member]:
    members = {
        rendezvous.identity(name): (control, name)
        for control in (Control.all_under(base) if base else ())
        for name in control.member_names()
    }
    pid = os.getppid()
    while members and pid > 0 and (state := process.stat(pid)):
        control, name = members.get((pid, state.start), (None, ""))
        if control and (member := control.member(name)):
            yield member
        pid = state.parent if state.parent != pid else 0


def _scheduler_run() -> str | None:
    job, step = variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID")
    # An interactive shell is one long step, and the programs started from it are not one run.
    if job.isdigit() and step.isdigit() and not variable("SLURM_PTY_PORT"):
        restart = variable("SLURM_RESTART_COUNT")
        return f"slurm-{job}.{step}" + (f"-{restart}" if restart.isdigit() else "")
    return None


def _own_run() -> str:
    """An id that follows from the process that started the job, so that its workers arrive at the same one."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    spawner = multiprocessing and multiprocessing.parent_process()
    state = _forked_from
    # A fork server's workers are forked from the server, but belong with the process that asked for them.
    if spawner and (state is None or "multiprocessing.forkserver" in sys.modules):
        state = process.stat(spawner.pid) or state
    state = state or (process.stat(os.getpid()) if process.proc_is_ours() else None)
    started = process.created(state) if state else time.time()
    who = f"{process.pid_space()} {state.pid} {state.start}" if state else os.urandom(8).hex()
    return time.strftime("%Y%m%d-%H%M%S-", time.localtime(started)) + rendezvous.digest(who)[:6]


def candidates(folder: str) -> Iterator[Place]:
    """Places to record, best first. The caller goes on to the next when it cannot write to one."""
    run = os.path.basename(folder)
    if mounts.safe_to_map(folder):
        yield Place(folder, folder)
    elif _can_make(folder):
        for private in rendezvous.private_folders(memory_first=False):
            yield Place(folder, os.path.join(private, "spool", rendezvous.digest(folder)))
    for private in rendezvous.private_folders(memory_first=False):
        fallback = os.path.join(private, "runs", run)
        warn_once(
            "disk",
            f"cannot write to {os.path.dirname(folder)}, so the recording goes to {fallback}. "
            "Set INSTRUMENT_DIR to a folder that can be written.",
        )
        yield Place(fallback, fallback)


def _can_make(folder: str) -> bool:
    try:
        layout.make_run(folder)
    except OSError:
        return False
    return True
