"""Whether a journal's process is alive, where the kernel or a sampler that saw it die can say."""

from __future__ import annotations

from typing import NamedTuple

from instrument._journal import heartbeat, layout
from instrument._journal.heartbeat import Vitals
from instrument._journal.model import Process, State, facts_of
from instrument._kernel import process as kernel

CAUSES = ("killed", "oom_killed", "limit_exceeded")


class Liveness(NamedTuple):
    state: State
    cause: str = "killed"
    time: int = 0
    """When the sampler last saw the process alive."""
    gpu: object = None
    """The sampler's last GPU figures for each open task, as they were found in the file."""
    witnessed: bool = False
    """A sampler outlived it."""
    certain: bool = True
    """False where the state or the cause is inferred."""
    evidence: str = ""
    vitals: Vitals = Vitals()


def judge(folder: str, process: Process) -> Liveness:
    if death := layout.read_json(layout.death_path(folder, process.id)):
        time, reason = death.get("time"), death.get("reason")
        return Liveness(
            "dead",
            death["cause"] if death.get("cause") in CAUSES else "killed",
            time if type(time) is int and 0 < time < 1 << 63 else 0,
            death.get("gpu"),
            # A gathered journal has this file, with no time, if its own host merely found the process gone.
            witnessed="time" in death,
            evidence=reason[:1024] if isinstance(reason, str) else "",
            vitals=heartbeat.from_json(death),
        )
    facts = facts_of(process)
    if process.pid is None or facts.start is None or facts.pid_space != kernel.pid_space():
        return Liveness("unknown")
    return Liveness("running" if kernel.is_alive(process.pid, facts.start) else "dead")
