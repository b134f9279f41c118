"""A stall while the job runs: the notice of `instrument run`, `--max-stall`, `top` and the gauge.

A stall takes seconds of sleep, so all the jobs start together.
"""

import contextlib
import json
import signal
import sys
import time

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.jobs import Job
from tests.receiver import Receiver
from tests.stacks.programs import line_of, need_reader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stalls are seen only on Linux")

GAUGE = "instrument.run.time_since_moved"
LIMIT = 4

SILENT_PEER = """
    import signal, socket, subprocess, sys
    def clean_up(*_):
        print("cleaning up", flush=True)
        sys.exit(0)
    def fetch():
        client.recv(1)  # here
    signal.signal(signal.SIGTERM, clean_up)
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    print(subprocess.Popen(["cat"]).pid, flush=True)
    fetch()
"""
# It writes on, always from the same line, until there is a file `enough`. Then it waits for the end of its input.
FEED = """
    import os, sys, time
    print(os.getpid(), flush=True)
    with open("rows", "wb", buffering=0) as rows:
        while not os.path.exists("enough"):
            rows.write(b"row"); time.sleep(0.05)
    sys.stdin.read()
"""
# To us, a real `srun` is the same: a program of that name that waits, while its tasks run under Slurm's daemon.
LAUNCHER = """
    import shutil, subprocess
    shutil.copy("/bin/sh", "srun")
    subprocess.run(["./srun", "-c", "read line; true"])
"""


class Wrapped:
    """An unedited script under `instrument run`."""

    def __init__(self, job, code, *options, env=None):
        self.job, self.script = job, job.script(code, prelude=False)
        self._log = self.script.with_suffix(".log")
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "instrument", "run", *options, self.script.name]
            self.wrapper = job.spawn(command, env, stderr=log)

    @property
    def said(self):
        return self._log.read_text()

    def pid_printed(self):
        return int(self.wrapper.stdout.readline())


@pytest.fixture(scope="module")
def backend():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, backend):
    need_reader()
    limit, shared = f"--max-stall={LIMIT}s", {"INSTRUMENT_RUN_ID": "shared"}
    with contextlib.ExitStack() as stack:
        unlimited, limited, suspended, ranks, elsewhere = (
            stack.enter_context(Job(tmp_path_factory.mktemp("job"))) for _ in range(5)
        )
        exported = backend.environ() | {"OTEL_METRIC_EXPORT_INTERVAL": "500"}
        started = {
            "unlimited": Wrapped(unlimited, SILENT_PEER, env=exported),
            "limited": Wrapped(limited, SILENT_PEER, limit),
            "elsewhere": Wrapped(elsewhere, LAUNCHER, "--max-stall=2s", "-q"),
            "suspended": Wrapped(suspended, FEED, limit, "-q"),
            "feeding rank": Wrapped(ranks, FEED, limit, "-q", env=shared | {"RANK": 1, "WORLD_SIZE": 2}),
        }
        started["feeding rank"].pid_printed()
        started["waiting rank"] = Wrapped(ranks, SILENT_PEER, limit, "-q", env=shared | {"RANK": 0, "WORLD_SIZE": 2})
        started["waiting rank"].pid_printed()
        stopped = psutil.Process(started["suspended"].pid_printed())
        stopped.suspend()
        time.sleep(LIMIT + 3)  # For this long, nothing may happen to the ranks or to the suspended job.
        stopped.resume()
        (suspended.folder / "enough").touch()
        started["suspended"].wrapper.stdin.close()
        yield started
        for each in started.values():
            each.wrapper.stdin.close()
            each.wrapper.terminate()
            each.wrapper.wait()


@pytest.mark.slow
def test_a_stall_is_told_once_shown_first_and_exported_and_nothing_is_stopped(jobs, backend):
    run = jobs["unlimited"]
    place = f"fetch (job.py:{line_of(run.script, '# here')})"
    run.pid_printed()
    wait_until(lambda: "instrument top" in run.said, "the notice", timeout=120)
    assert run.said.startswith("instrument: Nothing has moved for") and place in " ".join(run.said.split())
    frame = run.job.cli("top", "--once").stdout
    assert frame.startswith("Nothing has moved for") and place in " ".join(frame.split())

    def gauge():
        return [point.value for point in backend.points(GAUGE)]

    before = wait_until(lambda: gauge() and gauge()[-1] >= 5 and gauge()[-1], "the gauge to show the stall")
    wait_until(lambda: gauge()[-1] > before + 1, "the gauge to rise")
    assert {(each.WhichOneof("data"), each.unit) for each in backend.metrics if each.name == GAUGE} == {("gauge", "s")}
    assert backend.points(GAUGE)[-1].resource["instrument.run.id"] == run.job.runs()[0].name
    assert run.wrapper.poll() is None and run.said.count("Nothing has moved") == 1

    run.wrapper.send_signal(signal.SIGTERM)
    run.wrapper.stdin.close()
    assert (run.wrapper.stdout.read(), run.wrapper.wait()) == ("cleaning up\n", 0)
    # These are the stacks of the hang, and not those of the handler that ended it.
    stacks = run.job.cli("top", "--stacks").stdout
    assert "(socket: 127.0.0.1:" in stacks and f"\n  {place}\n" in stacks and "clean_up" not in stacks
    assert "nothing moved for its last" in run.job.cli("runs").stdout


@pytest.mark.slow
def test_max_stall_stops_the_whole_tree_and_every_view_says_why(jobs):
    run = jobs["limited"]
    child = run.pid_printed()
    assert run.wrapper.wait(120) == 124 and run.wrapper.stdout.read() == "cleaning up\n"
    assert not psutil.pid_exists(child)
    reason = f"stalled past max_stall of {LIMIT}.00 s"
    assert run.said.splitlines()[-1] == f"instrument: stopped job.py: {reason}"
    assert run.job.cli("report").stdout.startswith("Nothing moved for")

    report = json.loads(run.job.cli("report", "--json").stdout)
    (death,), (stall,) = report["deaths"], report["stalls"]
    assert (report["run"]["status"], death["cause"]) == ("killed", "limit_exceeded") and reason in death["evidence"]
    assert not stall["ended"] and stall["duration"] >= LIMIT
    assert "fetch" in [thread["stack"][0]["name"] for thread in stall["threads"] if thread["stack"]]
    assert reason in run.job.cli("runs").stdout
    (folder,) = run.job.runs()
    assert reason in " ".join(run.job.cli("diff", folder, folder, "--fail-over=10%", status=2).stderr.split())


@pytest.mark.slow
def test_a_job_that_was_suspended_is_not_stopped(jobs):
    run = jobs["suspended"]
    assert (run.wrapper.wait(120), run.said) == (0, "")


@pytest.mark.slow
def test_the_wrappers_of_a_shared_run_stop_together_and_only_once_no_rank_moves(jobs):
    ranks = jobs["waiting rank"], jobs["feeding rank"]
    assert [rank.wrapper.poll() for rank in ranks] == [None, None]
    (ranks[0].job.folder / "enough").touch()
    assert [rank.wrapper.wait(120) for rank in ranks] == [124, 124]
    assert all(len(rank.said.splitlines()) == 1 for rank in ranks)


@pytest.mark.slow
def test_a_job_whose_work_is_out_of_sight_is_not_stopped(jobs):
    run = jobs["elsewhere"]
    wait_until(lambda: "--max-stall is not being enforced" in run.said, "the warning", timeout=120)
    run.wrapper.stdin.close()
    assert run.wrapper.wait(120) == 0


@pytest.mark.parametrize("setting", ["INSTRUMENT_STACKS", "INSTRUMENT_ENABLED"])
def test_without_evidence_nothing_is_stopped_and_that_is_said(job, setting):
    done = job.cli(
        "run", "-q", "--max-stall", "10ms", "--", "sh", "-c", "sleep 0.3; exit 3", env={setting: "off"}, status=3
    )
    assert "--max-stall cannot be enforced" in done.stderr


def test_max_stall_takes_what_max_time_takes(job):
    errors = [job.cli("run", flag, "soon", "--", "true", status=2).stderr for flag in ("--max-stall", "--max-time")]
    assert errors[0].splitlines()[-1].replace("--max-stall", "--max-time") == errors[1].splitlines()[-1]
