"""The run that the ranks of a Slurm job step, torchrun or mpirun share. Each works it out alone."""

from __future__ import annotations

import re
from collections.abc import Mapping

from instrument._capture.session import root_process
from instrument._capture.session.root_process import RootProcess
from instrument._control.rendezvous import digest
from instrument._journal import layout
from instrument._kernel import process
from instrument._kernel.files import read
from instrument._kernel.refusals import tolerated
from instrument._real import os, time
from instrument._settings import variable

# Slurm gives ids from here up to its batch, extern and interactive steps.
_SPECIAL_STEPS = 0xFFFFFFF0
# Under mpirun in a batch script every rank inherits the same SLURM_PROCID, so these come before it.
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_LAUNCHERS = re.compile(
    rb"torchrun|torch\.distributed\.(run|launch)|accelerate|(mpirun|mpiexec)(\.\w+)?|[op]rte(d|run)?|hydra_pmi_proxy"
)


def _first_number(*names: str, of: Mapping[str, str] | None = None) -> int | None:
    values = (variable(name) if of is None else of.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def rank(variables: Mapping[str, str] | None = None) -> int | None:
    """Of this process, or of one with these variables."""
    return _first_number("RANK", *_MPI_RANKS, "SLURM_PROCID", of=variables)


def slurm_task() -> int | None:
    """The task that `--cpus-per-task` would be for. All the ranks of one torchrun are in the same one."""
    return _first_number(*_MPI_RANKS, "SLURM_PROCID")


def slurm_job() -> str:
    """The job's id as `squeue` shows it, or an empty string."""
    array, index = variable("SLURM_ARRAY_JOB_ID"), variable("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array.isdecimal() and index.isdecimal() else variable("SLURM_JOB_ID")


def launcher() -> int | None:
    """The pid of this node's torchrun or mpirun, whose memory is the job's too."""
    name = "TORCHELASTIC_RUN_ID" if variable("TORCHELASTIC_RUN_ID") else _mpirun_variable()
    if not name or (agent := _agent(name)) is None:
        return None
    # Anything can set a rank's variables, such as a shell or a test runner that does much else.
    arguments = (read(f"/proc/{agent.pid}/cmdline") or b"").split(b"\0")[:4]
    return agent.pid if any(_LAUNCHERS.fullmatch(os.path.basename(each)) for each in arguments) else None


def shared_run(root: str) -> str | None:
    """The id of the run under `root`, or None if this process is no rank."""
    step = _slurm_step()
    if not variable("TORCHELASTIC_RUN_ID"):
        return _mpirun_run(root, step) or step
    # One step may hold several launches, each with its own rank 0.
    prefix, agent = f"{step}-torchrun-" if step else "torchrun-", _agent("TORCHELASTIC_RUN_ID")
    if agent is not None and variable("GROUP_WORLD_SIZE") in ("", "1"):
        return prefix + dated(agent)
    names = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
    prefix += digest(" ".join(map(variable, names)))[:8] + "-"
    return prefix + str(_launch_number(root, prefix, agent))


def _mpirun_variable() -> str | None:
    """The variable that holds the rank, if mpirun set it. `srun --mpi` sets PMI's too."""
    by_mpirun = variable("OMPI_COMM_WORLD_RANK") or variable("MPI_LOCALRANKID") or not _slurm_step()
    return next(filter(variable, _MPI_RANKS), None) if by_mpirun else None


def _mpirun_run(root: str, step: str | None) -> str | None:
    if (name := _mpirun_variable()) is None:
        return None
    here = _first_number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    size = _first_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    agent, job, namespace = _agent(name), slurm_job(), variable("PMIX_NAMESPACE")
    # Not by the step: mpirun starts the other nodes' ranks in one, and its own node's outside it.
    prefix = f"slurm-{job}-mpirun-" if job.replace("_", "").isdecimal() else "mpirun-"
    if here is not None and here != size and (job or namespace):
        prefix += digest(f"{namespace} {size}")[:8] + "-"
        return prefix + str(_launch_number(root, prefix, agent))
    return None if agent is None or (step and here is None) else prefix + dated(agent)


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
    return f"slurm-{slurm_job()}.{step}" + (f"-{restart}" if restart.isdecimal() else "")


def _agent(name: str) -> RootProcess | None:
    """This node's launcher: the nearest process above that did not itself start with this variable of a rank."""
    pid = root_process.find().pid
    while process.proc_is_ours() and (variables := read(f"/proc/{pid}/environ")) and (state := process.stat(pid)):
        if f"\0{name}=".encode() not in b"\0" + variables:
            return RootProcess(pid)
        pid = state.parent
    return None


def _launch_number(root: str, prefix: str, agent: RootProcess | None) -> int:
    """The same command gives the same variables every time, so launches are told apart by when they began.

    No rank starts until every node's launcher has. So this launch's run is younger than this node's launcher,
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
