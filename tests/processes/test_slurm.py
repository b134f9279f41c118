"""Ranks and cancelled steps under a real Slurm, read from outside its node."""

import json
import sys

import pytest

import instrument
from tests.components.deadline import wait_until
from tests.components.slurm import cluster
from tests.jobs import past_any_stall
from tests.missing import need_module
from tests.processes.system import kill_the_sampler

pytestmark = pytest.mark.component
RANK = """
with monitored("train"), profile("step", {"step": 70}):
    print(os.environ["SLURM_JOB_ID"], flush=True)
    time.sleep(float(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def slurm():
    with cluster() as running:
        yield running


def report(job):
    return json.loads(job.cli("report", "--json").stdout)


def ranks(job):
    (run,) = job.runs()
    return run.name, sorted(process.rank for process in instrument.load(run).processes)


def test_the_tasks_of_srun_are_the_ranks_of_one_run(job, slurm):
    done = job.command([*slurm.prefix(job), "srun", "--ntasks=2", sys.executable, job.script(RANK), 0])
    assert ranks(job) == (f"slurm-{done.stdout.split()[0]}.0", [0, 1])
    found = report(job)
    assert (found["run"]["status"], found["deaths"]) == ("finished", [])


def test_the_ranks_of_torchrun_under_srun_are_one_run(job, slurm):
    need_module("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append("--master-port=20000")
    srun = [*slurm.prefix(job), "srun", "--ntasks=1", "--cpus-per-task=2"]
    done = job.command([*srun, *torchrun, job.script(RANK), 0], {"TMPDIR": job.folder}, timeout=120)
    name, found = ranks(job)
    assert name.startswith(f"slurm-{done.stdout[:1]}") and "torchrun" in name and found == [0, 1]
    assert report(job)["run"]["status"] == "finished"


@pytest.mark.parametrize("sampler", ["outlives it", "is killed with it"])
def test_a_cancelled_step_is_killed(job, slurm, sampler):
    step = job.spawn([*slurm.prefix(job), "srun", "--ntasks=2", sys.executable, job.script(RANK), 600])
    (number,) = {step.stdout.readline().strip() for _ in range(2)}
    wait_until(lambda: len({sample.process_id for sample in job.load().samples()}) == 2, "samples of both ranks")
    assert report(job)["run"]["status"] == "running"
    if sampler == "is killed with it":
        kill_the_sampler(job)  # As a cluster that tracks steps by cgroup would.
    job.command([*slurm.prefix(job), "scancel", number])
    step.communicate(timeout=60)
    job.wait_until_quiet()

    found = report(job)
    assert found["run"]["status"] == "killed"
    deaths = sorted((each["rank"], each["cause"], each["certain"], each["attributes"]) for each in found["deaths"])
    assert deaths == [(rank, "killed", sampler == "outlives it", {"step": 70}) for rank in (0, 1)]
    assert "in train/step, on ranks 0 and 1 (2 processes)" in past_any_stall(job.cli("report").stdout).splitlines()[0]
