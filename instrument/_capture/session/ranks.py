"""The run that the ranks of a Slurm job step or a torchrun launch share. Each works it out alone."""

from __future__ import annotations

import os
import time

from instrument._capture.session import root_process
from instrument._capture.session.root_process import RootProcess
from instrument._control.rendezvous import digest
from instrument._journal import layout
from instrument._kernel import process
from instrument._kernel.files import read
from instrument._kernel.refusals import tolerated
from instrument._settings import variable

# Slurm gives ids from here up to its batch, extern and interactive steps.
_SPECIAL_STEPS = 0xFFFFFFF0


def shared_run(root: str) -> str | None:
    """The id of the run under `root`, or None if this process is no rank."""
    step = _slurm_step()
    if not variable("TORCHELASTIC_RUN_ID"):
        return step
    # One step may hold several launches, each with its own rank 0.
    prefix, agent = f"{step}-torchrun-" if step else "torchrun-", _agent()
    if agent is not None and variable("GROUP_WORLD_SIZE") in ("", "1"):
        return prefix + dated(agent)
    names = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
    prefix += digest(" ".join(map(variable, names)))[:8] + "-"
    return prefix + str(_launch_number(root, prefix, agent))


def dated(first: RootProcess) -> str:
    """An id that follows from one process."""
    return time.strftime("%Y%m%d-%H%M%S-", time.localtime(first.created)) + digest(first.identity)[:6]


def _slurm_step() -> str | None:
    job, step, restart = map(variable, ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"))
    if not (job.isdecimal() and step.isdecimal()) or int(step) >= _SPECIAL_STEPS:
        return None
    # An interactive shell is one long step, and the programs started from it are not one run.
    if variable("SLURM_PTY_PORT") and variable("SLURM_STEP_NUM_TASKS") in ("", "1"):
        return None
    return f"slurm-{job}.{step}" + (f"-{restart}" if restart.isdecimal() else "")


def _agent() -> RootProcess | None:
    """This node's torchrun: the nearest process above that did not itself start with a rank's variables."""
    pid = root_process.find().pid
    while process.proc_is_ours() and (variables := read(f"/proc/{pid}/environ")) and (state := process.stat(pid)):
        if b"\0TORCHELASTIC_RUN_ID=" not in b"\0" + variables:
            return RootProcess(pid)
        pid = state.parent
    return None


def _launch_number(root: str, prefix: str, agent: RootProcess | None) -> int:
    """The same command gives the same variables every time, so launches are told apart by when they began.

    No rank starts until every node's torchrun has. So this launch's run is younger than this node's torchrun,
    and an earlier launch's is older.
    """
    suffixes = (name.removeprefix(prefix) for name in layout.names_in(root) if name.startswith(prefix))
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    if not last or agent is None or agent.start is None:
        return last or 1
    running_for = time.clock_gettime(time.CLOCK_BOOTTIME) - agent.start / os.sysconf("SC_CLK_TCK")
    return last + (_age(os.path.join(root, f"{prefix}{last}")) > running_for)


def _age(folder: str) -> float:
    """Both times are the file system's, so it does not matter whether the hosts' clocks agree."""
    probe = os.path.join(folder, f"{os.urandom(4).hex()}.tmp")
    age = 0.0  # If it has no marker, another rank is making it just now.
    with tolerated():
        began = os.stat(os.path.join(folder, layout.MARKER)).st_mtime
        layout.write_file(probe, b"")
        age = os.stat(probe).st_mtime - began
    layout.remove(probe)
    return age
