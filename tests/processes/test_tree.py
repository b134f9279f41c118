"""Every process of a run is in its tree, whether it imports instrument or not."""

import json
import shutil
import sys
from collections import Counter

import pytest

from instrument._recording.processes import ProcessTree
from tests.jobs import ROOT
from tests.processes.test_endings import needs_statuses
from tests.processes.test_verdicts import RUN, opening, verdict

# An unedited process stays until the sampler has listed it.
UNTIL_LISTED = """
import glob, os, sys, time
def until_listed(pid=None):
    while not any(f'"pid":{pid or os.getpid()},' in open(path).read() for path in glob.glob(".instrument/*/*.jsonl")):
        time.sleep(0.01)
"""
POOL = """
import multiprocessing
def work(_):
    until_listed()
    end = time.process_time() + 0.3
    while time.process_time() < end:
        pass
if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        for worker in multiprocessing.active_children():
            until_listed(worker.pid)
        pool.map(work, [0, 1], 1)
"""


def roles(folder):
    return Counter((node.role.value, node.program) for node in ProcessTree.read(str(folder)).nodes)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_pool_of_two_is_three_processes_everywhere_and_all_its_cpu_counts(job, method):
    done = job.cli("run", job.script(UNTIL_LISTED + POOL, prelude=False), method)
    job.wait_until_quiet()
    report, (listed,) = (
        json.loads(job.cli("report", "--json").stdout),
        json.loads(job.cli("runs", "--json").stdout)["runs"],
    )
    job.cli("report", "--html", "page.html")
    assert report["run"]["processes"] == listed["processes"] == 3
    assert all(
        "3 processes" in text for text in (done.stderr, (job.folder / "page.html").read_text(), repr(job.load()))
    )
    assert report["spans"][0]["usage"]["cpu_time"] > 0.6 and listed["cpu_time"] > 0.6
    found = roles(job.runs()[0])
    assert (found["wrapper", "job.py"], found["main", "job.py"], found["worker", "job.py"]) == (1, 1, 2)


@pytest.mark.slow
def test_an_orphan_counts_and_stays_under_the_program_that_started_it(job):
    code = """
if not os.fork():
    until_listed()
    if os.fork():
        os._exit(0)
    until_listed()
    while time.process_time() < 0.4:
        pass
    open("done", "w").close()
    os._exit(0)
while not os.path.exists("done"):
    time.sleep(0.01)
"""
    job.command([*RUN, job.script(UNTIL_LISTED + code, prelude=False)])
    assert job.load().task("job.py").usage.cpu_time > 0.4
    (wrapper,) = ProcessTree.read(str(job.runs()[0])).roots
    assert len(wrapper.command.walk()) == 3


LAUNCHER = """
import subprocess
ranks = [subprocess.Popen([sys.executable, "rank.py"], env=os.environ | {"RANK": str(rank)}) for rank in range(2)]
ranks[1].wait()
until_listed(ranks[0].pid)
ranks[0].terminate()
ranks[0].wait()
sys.exit(1)
"""


@pytest.mark.slow
@needs_statuses
def test_an_unedited_rank_that_is_killed_is_the_runs_death(job):
    rank = "until_listed()\nos.kill(os.getpid(), 9) if os.environ['RANK'] == '1' else time.sleep(60)"
    job.script(UNTIL_LISTED + rank, "rank.py", prelude=False)
    job.script(UNTIL_LISTED + LAUNCHER, "launch.py", prelude=False)
    job.script(f'"{sys.executable}" launch.py\nexit $?', "job.sh", prelude=False)
    job.command([*RUN, "--", "sh", "job.sh"], status=1)
    job.wait_until_quiet()
    launchers = {("wrapper", "sh"): 1, ("launcher", "job.sh"): 1, ("launcher", "launch.py"): 1}
    assert roles(job.runs()[0]) == launchers | {("rank", "rank.py"): 2}
    (death,) = verdict(job, "killed")["deaths"]
    assert (death["rank"], death["program"], death["signal"]) == (1, "rank.py", "SIGKILL")
    assert opening(job).startswith("Killed in rank.py, on rank 1")


def test_a_launcher_whose_only_rank_has_its_own_number_is_still_a_launcher(job):
    is_known = """any("under_torchrun" in open(path).read() for path in glob.glob(".instrument/*/processes.*l"))"""
    job.script(f"import glob, time\nwhile not {is_known}: time.sleep(0.01)", "rank.py", prelude=False)
    given = {"RANK": "3", "TORCHELASTIC_RUN_ID": "none"}
    launcher = f"import os, subprocess, sys; subprocess.run([sys.executable, 'rank.py'], env=os.environ | {given})"
    job.command([*RUN, job.script(launcher, "launch.py", prelude=False)], {"SLURM_PROCID": 3})
    job.wait_until_quiet()
    assert sorted(role for role, _ in roles(job.runs()[0])) == ["launcher", "rank", "wrapper"]


@pytest.mark.slow
@needs_statuses
@pytest.mark.parametrize(("work", "signals"), [("os.kill(os.getpid(), 9)", ["SIGKILL"]), ("os._exit(1)", [])])
def test_an_unedited_worker_that_breaks_its_pool_is_a_death_if_it_was_killed(job, work, signals):
    pool = f"""
import concurrent.futures, multiprocessing
def work():
    until_listed()
    time.sleep(0.3)
    {work}
concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")).submit(work).result()
"""
    job.command([*RUN, job.script(UNTIL_LISTED + pool, prelude=False)], status=1)
    job.wait_until_quiet()
    assert [death["signal"] for death in verdict(job, "failed")["deaths"]] == signals
    assert ("killed" in opening(job).lower()) == bool(signals)


def test_a_recording_of_the_first_release_has_a_tree_too(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1/stored/stacks", tmp_path / "runs")
    (run,) = (path.parent for path in (tmp_path / "runs").glob("*/run.json"))
    (wrapper,) = ProcessTree.read(str(run)).roots
    assert (wrapper.role.value, wrapper.command.role.value) == ("wrapper", "main")
    assert wrapper.command.ending.status == "finished"
