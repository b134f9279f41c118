"""Where a run's journals wait on this host when its own folder is not safe to map."""

from __future__ import annotations

from instrument._control import rendezvous
from instrument._journal import layout
from instrument._kernel import mounts
from instrument._real import os

_NO_CAP = 1 << 60


def local_folder(private: str, folder: str) -> str:
    return os.path.join(private, layout.SPOOLS, rendezvous.digest(os.path.realpath(folder)))


def collect(folder: str) -> str:
    """Before reading a run: copy what the sampler has not, as when it died with the job. Returns `folder`."""
    if layout.is_run(folder) and not mounts.safe_to_map(folder):
        from instrument._journal.spool import Spool

        for private in rendezvous.private_folders(memory_first=False):
            # Reading must not delete other runs under a cap that is not the job's.
            Spool(local_folder(private, folder), folder, _NO_CAP).copy()
    return folder
