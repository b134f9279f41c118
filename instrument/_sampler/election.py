"""Makes one sampler of the many that a run's processes may start at once."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

from instrument._control import launch
from instrument._control.rendezvous import Control
from instrument._journal.spool import Spool


def get_elected(control: Control) -> int | None:
    """The descriptor of the lock. Waits for a sampler that is leaving, but not for one that is serving."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and not control.wake():
        try:
            lock = os.open(control.path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), os.stat(control.path)):
                return lock
        os.close(lock)
        time.sleep(0.02)
    with contextlib.suppress(OSError):
        launch.report_ready(control)
    return None


def sweep(own: Control) -> None:
    """Clear up after runs whose sampler was killed along with them."""
    for control in Control.all_under(os.path.dirname(own.path)):
        with contextlib.suppress(OSError):
            if time.time() - os.stat(control.path).st_mtime > 60 and not (control.has_live_member() or control.wake()):
                for member in control.members():
                    if member.local != member.folder:
                        spool = Spool(member.local, member.folder, member.settings["max_size"], abandoned=True)
                        spool.forget(member.journal)
                        spool.finish()
                    control.forget(member)
                control.remove()
