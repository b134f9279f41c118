"""`instrument top` and `instrument runs`, beside a live job."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.components.deadline import wait_until
from tests.jobs import ROOT
from tests.views.terminal import terminal

STUCK = """
    data = hold(100)
    with monitored("train"):
        for _ in range(3000):
            with profile("done"): pass
        with profile("epoch"), profile("read shard"):
            print("stuck", flush=True)
            input()
        with profile("save"):
            input()
"""


@pytest.mark.slow
def test_top_says_what_a_job_is_stuck_in(job):
    program = job.start(STUCK)
    program.stdout.readline()
    job.record('with profile("a later run that has finished"): pass')
    row = r"train +read shard +(\d+) +[\d.]+ m?s +[\d.]+ m?s +\d\.\d +(\d+) MiB"
    found = wait_until(lambda: re.search(row, job.cli("top", "--once").stdout), "a sampled row")
    assert int(found[1]) == program.pid
    assert 100 < int(found[2]) < 150
    assert [run["status"] for run in json.loads(job.cli("runs", "--json").stdout)["runs"]] == ["running", "finished"]

    with terminal(job, "top") as (top, read):
        read(until="read shard")
        top.send_signal(signal.SIGINT)
        assert "\x1b[?1049l" in read()
        assert top.wait() == 0
    with terminal(job, "top") as (top, read):
        read(until="read shard")
        print(file=program.stdin, flush=True)
        assert "save" in read(until="save")
        program.kill()
        assert "Nothing is running" in read()
        assert top.wait() == 0

    # If the job stood for 5 s shortly before it was killed, an indented note below its row says so.
    listing = [line for line in job.cli("runs").stdout.splitlines() if not line.startswith("  nothing moved")]
    assert [line.split()[1:3] for line in listing[1:]] == [["job.py", "killed"], ["job2.py", "finished"]]
    assert {line.split()[0] for line in listing[1:]} == {run.name for run in job.runs()}


def test_a_run_that_has_ended_shows_its_last_stacks(job):
    shutil.copytree(ROOT / "tests/fixtures/format-1/stored/stacks", job.dir)
    heading, *groups = job.cli("top", "--stacks").stdout.split("\n\n")
    assert heading.endswith("last stacks") and "main thread" in groups[0] and "<module> (" in groups[0]


def test_no_runs_is_no_error(job):
    assert "instrument run" in " ".join(job.cli("runs").stdout.split())
    assert json.loads(job.cli("runs", "--json").stdout)["runs"] == []


@pytest.mark.slow
def test_runs_says_how_a_command_ended_and_keeps_its_order_in_a_copy(job):
    for script in ("true", "exit 3", "kill -9 $$"):
        job.cli("run", "-q", "--", "sh", "-c", script, status=None)
    job.wait_until_quiet()
    runs = json.loads(job.cli("runs", "--json").stdout)["runs"]
    assert [run["status"] for run in runs] == ["finished", "failed", "killed"]
    os.utime(os.path.join(runs[0]["path"], "run.json"))
    assert job.load().id == runs[-1]["id"]
