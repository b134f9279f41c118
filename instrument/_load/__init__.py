"""`load`, apart from the recording's classes so that importing `instrument` does not import the reader."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.session import flush
from instrument._capture.session.state import session

if TYPE_CHECKING:
    from instrument._load.recording import Recording


def load(path: str | os.PathLike[str] | None = None) -> Recording:
    """A recording, by its run's id or folder. By default this process's, or else the latest."""
    from instrument._control import spools
    from instrument._journal import layout
    from instrument._load.recording import Recording

    if path is None and session.recorders:
        flush.copy_spool(recorder := session.recorders[-1])
        return Recording(recorder.folder)
    root = _settings.current().root
    if session.recorders and not os.path.isdir(root):
        root = os.path.dirname(session.recorders[-1].folder)  # The program has changed its directory.
    return Recording(spools.collect(layout.find_run(root, None if path is None else os.fspath(path))))
