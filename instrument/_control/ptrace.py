"""Who reads the run's processes under Yama's scope 1, where only an ancestor may.

The sampler is nobody's ancestor. `instrument run` is, so it reads its descendants itself (`_cli/run/stacks.py`).
Without it, a process that has imported us names the sampler as its one permitted reader.
Nothing here happens under any other scope.
"""

from __future__ import annotations

from instrument._control import launch
from instrument._control.rendezvous import Control
from instrument._real import time
from instrument._remote import access


def is_restricted() -> bool:
    return access.ptrace_scope() == 1 and not access.why_no_reader()


def admit_sampler(control: Control, admitted: int | None) -> int | None:
    """Name the sampler as the reader of this process, unless it is `admitted` already, and return its pid."""
    deadline = time.monotonic() + 0.1
    # Another process may be just starting it.
    while not (sampler := launch.sampler_pid(control)) and launch.is_booting(control) and time.monotonic() < deadline:
        time.sleep(0.002)
    if sampler and sampler != admitted:
        access.allow_reader(sampler)
    return sampler
