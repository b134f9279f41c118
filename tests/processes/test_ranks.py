"""The ranks of one Slurm job step, or of one torchrun launch, form one run with no set-up."""

import json
import sys

import pytest

import instrument
from tests.components.network import loopback_only
from tests.jobs import ROOT
from tests.missing import need_module

RANK = "import instrument; instrument.configure(sampler='off'); instrument.mark('rank')"
# Starts its ranks as torchrun's agent does, when it is told that every node has arrived.
AGENT = f"""
import os, subprocess, sys
print("waiting", flush=True)
sys.stdin.read()
for rank in sys.argv[2:]:
    variables = dict(RANK=rank, TORCHELASTIC_RUN_ID="none", GROUP_WORLD_SIZE=sys.argv[1], MASTER_PORT="29500")
    subprocess.run([sys.executable, "-c", {RANK!r}], env=os.environ | variables, check=True)
"""
STEP = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}


def ranks(job):
    """For each run, the ranks of its processes."""
    return {run.name: sorted(process.rank for process in instrument.load(run).processes) for run in job.runs()}


@pytest.mark.slow
def test_each_slurm_step_is_a_run_and_an_interactive_shell_is_none(job):
    def task(rank, **variables):
        job.command([sys.executable, "-c", RANK], STEP | {"SLURM_PROCID": rank} | variables)

    task(0)
    task(1)
    task(2, SLURM_STEP_ID=1, SLURM_PTY_PORT=4000, SLURM_STEP_NUM_TASKS=3)  # srun from an interactive shell
    task(3, SLURM_RESTART_COUNT=1)
    task(4, INSTRUMENT_RUN_ID="named")
    expected = {"slurm-77.0": [0, 1], "slurm-77.1": [2], "slurm-77.0-1": [3], "named": [4]}
    assert ranks(job) == expected
    task(5, SLURM_PTY_PORT=4000, SLURM_STEP_NUM_TASKS=1)
    task(6, SLURM_STEP_ID=4294967290)  # salloc's shell
    task(7, SLURM_STEP_ID=None)  # the batch script
    others = {name: found for name, found in ranks(job).items() if name not in expected}
    assert sorted(others.values()) == [[5], [6], [7]] and not any("slurm" in name for name in others)


@pytest.mark.slow
@pytest.mark.parametrize("around", [{}, STEP], ids=["alone", "in slurm"])
def test_launches_with_the_same_variables_are_told_apart(job, around):
    script = job.script(AGENT, prelude=False)

    def launch(*nodes):
        agents = [job.spawn([sys.executable, script, len(nodes), *node], around) for node in nodes]
        assert all(agent.stdout.readline() == "waiting\n" for agent in agents)
        assert all(agent.communicate() == ("", "") for agent in agents)

    launch([0], [])  # The second node's ranks died before their first span.
    launch([1], [2, 3])
    launch([4, 5])
    launch([6])
    assert sorted(ranks(job).values()) == [[0], [1, 2, 3], [4, 5], [6]]


def torchrun(job, network, *arguments, env=None):
    need_module("torch")
    command = [*network.prefix, sys.executable, "-m", "torch.distributed.run", *arguments]
    return job.spawn(command, {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": job.folder} | (env or {}))


def finish(*agents):
    for agent in agents:
        _, log = agent.communicate(timeout=300)
        assert agent.returncode == 0 and "instrument:" not in log, log


@pytest.mark.component
def test_the_report_of_a_real_torchrun_names_the_straggler(job):
    with loopback_only() as network:
        options = ["--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={network.free_port()}"]
        finish(torchrun(job, network, *options, ROOT / "examples" / "torchrun_ranks.py"))
    assert list(ranks(job).values()) == [[0, 1, 2]]
    assert json.loads(job.cli("report", "--json", "--by", "rank").stdout)["by"]["straggler"]["group"] in (1, "1")


@pytest.mark.component
def test_real_torchrun_on_two_nodes_twice_in_one_slurm_step_is_two_runs(job):
    script = job.script(RANK, prelude=False)
    with loopback_only() as network:
        options = [
            "--nnodes=2",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={network.free_port()}",
        ]
        for _ in range(2):
            nodes = [([*options, f"--node-rank={n}", script], STEP | {"SLURM_PROCID": n}) for n in range(2)]
            finish(*[torchrun(job, network, *arguments, env=env) for arguments, env in nodes])
    assert list(ranks(job).values()) == [[0, 1, 2, 3]] * 2


@pytest.mark.slow
def test_an_array_job_has_the_id_that_its_user_knows(job):
    job.command([sys.executable, "-c", RANK], STEP | {"SLURM_ARRAY_JOB_ID": 70, "SLURM_ARRAY_TASK_ID": 7})
    job.command([sys.executable, "-c", RANK], STEP | {"SLURM_JOB_ID": 78})
    found = {run.name: instrument.load(run).processes[0].job_id for run in job.runs()}
    assert found == {"slurm-70_7.0": "70_7", "slurm-78.0": "78"}


@pytest.mark.parametrize("name", ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"])
def test_each_mpirun_in_a_batch_script_is_a_run_with_its_true_ranks(job, name):
    mpirun = f'for rank in "$@"; do {name}=$rank "$0" -c "{RANK}"; done'
    for launched in ([0, 1], [2]):
        job.command(["sh", "-c", mpirun, sys.executable, *launched], {"SLURM_JOB_ID": 77, "SLURM_PROCID": 0})
    assert sorted(ranks(job).values()) == [[0, 1], [2]]


@pytest.mark.slow
def test_mpirun_on_two_nodes_is_one_run_though_only_one_node_is_in_a_step(job):
    world = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 1, "PMIX_NAMESPACE": "prterun-node-9@1"}
    for rank, step in enumerate([None, 0]):
        variables = STEP | world | {"SLURM_STEP_ID": step, "SLURM_PROCID": 0, "OMPI_COMM_WORLD_RANK": rank}
        job.command([sys.executable, "-c", RANK], variables)
    assert list(ranks(job).values()) == [[0, 1]]


def test_the_ranks_of_srun_with_pmix_stay_in_their_step(job):
    for rank in 0, 1:
        job.command([sys.executable, "-c", RANK], STEP | {"SLURM_PROCID": rank, "PMIX_RANK": rank})
    assert ranks(job) == {"slurm-77.0": [0, 1]}
