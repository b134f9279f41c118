"""Whether a journal's process is alive, where the kernel or a sampler that saw it die can say.

This is evidence only. What it means for the run is decided in `_recording/endings.py`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from instrument._journal import heartbeat, layout
from instrument._journal.causes import CAUSES
from instrument._journal.heartbeat import Vitals
from instrument._journal.model import Process, State, facts_of
from instrument._kernel import process as kernel


class Liveness(NamedTuple):
    state: State
    cause: str = "killed"
    """What the sampler knew of: an OOM kill at that moment, or a limit that it enforced. "killed" is neither."""
    time: int = 0
    """When the sampler last saw the process alive."""
    gpu: object = None
    """The sampler's last GPU figures for each open task, as they were found in the file."""
    witnessed: bool = False
    """A sampler outlived it."""
    certain: bool = True
    """False where the state is inferred from heartbeats."""
    evidence: str = ""
    """In words: the limit, or what the state is inferred from, or why it is unknown."""
    vitals: Vitals = Vitals()
    status: int | None = None
    """Its exit code, or minus the signal, if the kernel told the sampler."""
    replaced: bool = False
    """The process lives on as another program, with another journal."""


def judge(folder: str, process: Process) -> Liveness:
    if death := layout.read_json(layout.death_path(folder, process.id)):
        return _as_the_sampler_saw(death)
    facts = facts_of(process)
    if process.pid is None or facts.start is None or facts.pid_space != kernel.pid_space():
        return Liveness("unknown")
    return Liveness("running" if kernel.is_alive(process.pid, facts.start) else "dead")


def _as_the_sampler_saw(death: dict[str, Any]) -> Liveness:
    cause, time, reason = death.get("cause"), death.get("time"), death.get("reason")
    return Liveness(
        "dead",
        cause if isinstance(cause, str) and cause in CAUSES else "killed",
        time if type(time) is int and 0 < time < 1 << 63 else 0,
        death.get("gpu"),
        # A gathered journal has this file, with no time, if its own host merely found the process gone.
        witnessed="time" in death,
        evidence=reason[:1024] if isinstance(reason, str) else "",
        vitals=heartbeat.from_json(death),
        status=exit_status_in(death.get("status")),
        replaced=death.get("replaced") is True,
    )


def exit_status_in(stored: object) -> int | None:
    """A stored exit code or negative signal, or None for anything else. Windows has codes of 32 bits."""
    return stored if type(stored) is int and -128 < stored < 1 << 32 else None
