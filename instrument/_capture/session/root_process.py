"""The process that began this job. Its workers find it too, so they agree on a run even before it records."""

from __future__ import annotations

import sys

from instrument._capture.session.state import session
from instrument._real import os, time

# On the command line of a worker, or fork server, that multiprocessing or joblib has spawned.
_WORKER_MARKS = (b"\0--multiprocessing-fork\0", b"from multiprocessing.forkserver import", b".popen_loky_posix\0")


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None  # It has been deleted.


_IMPORTED_BY, _IMPORTED_IN = os.getpid(), _working_directory()


class RootProcess:
    def __init__(self, pid: int) -> None:
        from instrument._kernel import process

        state = process.stat(pid) if process.proc_is_ours() else None
        self.pid = pid
        self.start = state and state.start
        self.created = process.created(state) if state else time.time()
        self.identity = f"{process.pid_space()} {pid} {state.start}" if state else os.urandom(8).hex()
        self._first_directory = self._directory()

    def is_alive(self) -> bool:
        from instrument._kernel import process

        return self.start is not None and process.is_alive(self.pid, self.start)

    def directories(self) -> list[str]:
        """Where it started, as far as this process can tell, and then where it is known to have been since."""
        imported_in = _IMPORTED_IN if self.pid == _IMPORTED_BY else None
        # multiprocessing notes the directory as it is imported, and passes it on to the workers that it spawns.
        passed_on = getattr(sys.modules.get("multiprocessing.process"), "ORIGINAL_DIR", None)
        found = (_directory_of_command(), imported_in, passed_on, self._first_directory, self._directory())
        return list(dict.fromkeys(filter(None, found)))

    def _directory(self) -> str | None:
        """Its working directory now, if that can be told."""
        from instrument._kernel.refusals import tolerated

        if self.pid == os.getpid():
            return _working_directory()
        with tolerated():
            # Seen through /proc, a deleted folder or one in another mount namespace has a name that is no use.
            link = f"/proc/{self.pid}/cwd"
            if self.is_alive() and os.path.samefile(link, path := os.readlink(link)):
                return path
        return None


def _directory_of_command() -> str | None:
    """Python puts the starting directory before a script's relative path, so it is known even after a `chdir`."""
    script = sys.argv[0] if getattr(sys, "argv", None) else None
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    if not isinstance(path, str) or not script or script not in sys.orig_argv or os.path.isabs(script):
        return None
    return os.path.abspath(path.removesuffix(script)) if path.endswith(os.sep + script) else None


def find() -> RootProcess:
    """Forked children inherit the answer, so it holds for a daemon whose parents are gone."""
    if session.root_process is None:
        session.root_process = RootProcess(_first_process())
    return session.root_process


def _first_process() -> int:
    from instrument._kernel import files, process

    pid = os.getpid()
    if not files.HAS_PROC:
        multiprocessing = sys.modules.get("multiprocessing.process")
        spawner = multiprocessing and multiprocessing.parent_process()
        return int(spawner.pid) if spawner else pid
    while process.proc_is_ours() and (state := process.stat(pid)) and _works_for(pid, state.parent):
        pid = state.parent
    return pid


def _works_for(pid: int, parent: int) -> bool:
    from instrument._kernel.files import read
    from instrument._kernel.refusals import tolerated

    # The auxiliary vector holds addresses that `exec` chose at random, and `fork` keeps them.
    if (vector := read(f"/proc/{pid}/auxv")) and vector == read(f"/proc/{parent}/auxv"):
        return True
    arguments = read(f"/proc/{pid}/cmdline") or b""
    with tolerated():
        spawned = any(mark in arguments for mark in _WORKER_MARKS)
        return spawned and os.path.samefile(f"/proc/{pid}/exe", f"/proc/{parent}/exe")
    return False


def is_worker() -> bool:
    """Whether this process works for another that is still there."""
    return bool(session.borrowed_settings) or (find().pid != os.getpid() and find().is_alive())


def in_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing.process")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def may_have_workers() -> bool:
    """Whether this process, which is no worker itself, has forked or may have spawned. It reads no file."""
    if session.root_process is not None:
        return session.root_process.pid == os.getpid()
    return "multiprocessing.process" in sys.modules and not in_multiprocessing_child()
