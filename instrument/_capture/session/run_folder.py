"""Which run a process belongs to, and where on this host it can write."""

from collections.abc import Iterator

from instrument import _settings
from instrument._capture.session import ranks, root_process
from instrument._capture.session.state import session
from instrument._control import rendezvous, spools
from instrument._control.rendezvous import Control, Member
from instrument._guard import warn_once
from instrument._journal import layout
from instrument._kernel import mounts, process
from instrument._kernel.refusals import tolerated
from instrument._real import os
from instrument._settings import Settings

UNEXPORTED = "_INSTRUMENT_UNEXPORTED"
"""The variable in which `environ()` names a folder whose runs are never exported."""


def find(settings: Settings) -> str:
    """The folder of the run that these settings mean."""
    named = settings.dir and (_settings.configured.get("dir") or _settings.variable("INSTRUMENT_DIR") or settings.dir)
    key = named or "", settings.run_id
    if key not in session.run_folders:
        session.run_folders[key] = _inherited(settings, key[0]) or _new(settings, key[0])
    return session.run_folders[key]


def may_export(folder: str) -> bool:
    root = os.path.dirname(folder)
    return root not in session.unexported and root != os.environ.get(UNEXPORTED)


def _inherited(settings: Settings, named: str) -> str | None:
    # Before its first answer, a process may find its own earlier self, from before an `exec`.
    for member in recording_ancestors(rendezvous.control_base(), os.getppid() if session.run_folders else os.getpid()):
        root, run = os.path.split(member.folder)
        # A folder of its own means a recording of its own. A relative one was relative to where the job began.
        same_root = not named or root == settings.root or root.endswith(os.sep + os.path.normpath(named))
        if same_root and settings.run_id in (None, run):
            if not member.may_export:
                session.unexported.add(root)
            return member.folder
    return None


def _new(settings: Settings, named: str) -> str:
    """Where the job's first process started, whichever directory it and its workers have gone to since."""
    first, relative = root_process.find(), os.path.expanduser(named or ".instrument")
    roots = [os.path.abspath(os.path.join(directory, relative)) for directory in first.directories()]
    roots = roots or [settings.root]
    # A service may start in `/`, and then go to a directory of its own.
    root = next(filter(_can_be_written, roots), roots[0])
    run = settings.run_id or ranks.shared_run(root) or ranks.dated(first)
    # A worker that knew less of where its parent has been may have begun the run already.
    begun = (folder for each in (root, *roots) if os.path.isdir(folder := os.path.join(each, run)))
    return next(begun, os.path.join(root, run))


def _can_be_written(folder: str) -> bool:
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK | os.X_OK)


def recording_ancestors(base: str | None, pid: int) -> Iterator[Member]:
    """From `pid` up. Of a process that is in several runs, the one that it turned to last comes first."""
    members: dict[tuple[int, int], list[tuple[Control, str]]] = {}
    for control in Control.all_under(base) if base else ():
        for name in control.member_names():
            members.setdefault(rendezvous.identity(name), []).append((control, name))
    while members and pid > 0 and (state := process.stat(pid)):
        found = filter(None, (control.member(name) for control, name in members.get((pid, state.start), ())))
        yield from sorted((member for member in found if not member.left), key=lambda member: -member.since)
        pid = state.parent if state.parent != pid else 0


def candidates(folder: str) -> Iterator[tuple[str, str]]:
    """Pairs of the run's folder and the folder in which to map the journal, best first."""
    run = os.path.basename(folder)
    if mounts.safe_to_map(folder):
        yield folder, folder
    elif _can_make(folder):
        for private in rendezvous.private_folders(memory_first=False):
            yield folder, spools.local_folder(private, folder)
    for private in rendezvous.private_folders(memory_first=False):
        fallback = os.path.join(private, "runs", run)
        warn_once(
            "disk",
            f"cannot write to {os.path.dirname(folder)}, so the recording goes to {fallback}. "
            "Set INSTRUMENT_DIR to a folder that can be written.",
        )
        yield fallback, fallback


def _can_make(folder: str) -> bool:
    with tolerated():
        layout.make_run(folder)
        return True
    return False
