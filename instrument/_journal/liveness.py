"""Whether a journal's process is alive."""

from __future__ import annotations

import os
from typing import NamedTuple

from instrument._journal import layout
from instrument._journal.model import Process, State, facts_of
from instrument._kernel import cgroup
from instrument._kernel import process as kernel


class Liveness(NamedTuple):
    state: State
    cause: str = "killed"
    time: int = 0
    """When the sampler last saw the process alive."""
    gpu: object = None
    """The sampler's last GPU figures for each open task, as they were found in the file."""


def judge(folder: str, process: Process) -> Liveness:
    if death := layout.read_json(layout.death_path(folder, process.id)):
        time = death.get("time")
        cause = "oom_killed" if death.get("cause") == "oom_killed" else "killed"
        return Liveness("dead", cause, time if type(time) is int and 0 < time < 1 << 63 else 0, death.get("gpu"))
    facts = facts_of(process)
    if process.pid is None or facts.start is None or facts.pid_space != kernel.pid_space():
        return Liveness("unknown")
    if kernel.is_alive(process.pid, facts.start):
        return Liveness("running")
    # No sampler saw it die. In a group with a limit, the OOM killer may have taken both.
    before, group = facts.oom_kills, facts.memory_cgroup or ""
    now = cgroup.oom_kills(group) if process.memory_limit and os.path.isdir(group) else None
    return Liveness("dead", "oom_killed" if now is not None and before is not None and now > before else "killed")
