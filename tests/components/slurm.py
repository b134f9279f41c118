"""A real Slurm cluster of one node, in namespaces of its own: loopback only, and every process ends with it."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.components.deadline import wait_until
from tests.components.location import need_program
from tests.missing import missing

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node NodeAddr=127.0.0.1 CPUs=8 RealMemory=4096
PartitionName=all Nodes=node Default=YES State=UP
"""

# Without a second address on loopback, no address resolves.
_START = """
set -e
hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --foreground --key-file munge.key --socket "$PWD/munge.socket" --pid-file munge.pid --seed-file seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
wait
"""


class Slurm:
    def __init__(self, init, configuration):
        self._inside = [need_program("nsenter"), f"--target={init}", "--net", "--pid", "--mount", "--uts"]
        self._variables = ["env", f"SLURM_CONF={configuration}"]

    def prefix(self, job):
        """Put this before `srun` or any other command, to run it on the node in the job's folder.

        The node has its own pids, so the test reads a recording as a login node would.
        """
        return [*self._inside, f"--wdns={job.folder}", *self._variables]

    def _is_idle(self):
        asked = [*self._inside, *self._variables, "sinfo", "--noheader", "--format=%t"]
        return subprocess.run(asked, capture_output=True, text=True).stdout.strip() == "idle"


@contextlib.contextmanager
def cluster():
    """A `Slurm` whose node is ready. It tracks a step by ancestry, so a detached sampler outlives the step."""
    for program in ("munged", "slurmctld", "slurmd", "srun", "ip"):
        need_program(program)
    if os.geteuid():
        missing("Slurm's daemons need root")
    with tempfile.TemporaryDirectory() as temporary, open(f"{temporary}/log", "w+") as log:
        folder = Path(temporary)
        (configuration := folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        unshare = [need_program("unshare"), "--net", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
        argv = [need_program("setpriv"), "--pdeathsig", "KILL", *unshare, "sh", "-c", _START]
        variables = {"PATH": os.environ["PATH"], "SLURM_CONF": str(configuration)}
        with subprocess.Popen(argv, cwd=folder, env=variables, stdout=log, stderr=log) as holder:
            try:

                def output():
                    return f"Slurm to start:\n{(folder / 'log').read_text()[-4000:]}"

                wait_until((folder / "slurmctld.pid").exists, output)
                slurm = Slurm(psutil.Process(holder.pid).children()[0].pid, configuration)
                wait_until(slurm._is_idle, output)
                yield slurm
            finally:
                holder.kill()
