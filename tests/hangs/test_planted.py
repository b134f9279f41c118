"""Twenty jobs hang in different ways, and are ended as a scheduler would. The report must name the cause of each.

A hang has to last for seconds, so they all run at once, and every test here reads the same recordings.
"""

import contextlib
import fcntl
import json
import os
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from instrument._cli import main
from instrument._recording.movement import timeline
from instrument._recording.stacks.lookup import StackLookup
from tests.components.deadline import wait_until
from tests.components.slurm import cluster
from tests.jobs import Job, past_any_stall
from tests.missing import need_module

pytestmark = [pytest.mark.component, pytest.mark.soak, pytest.mark.timeout(900)]

SEED = int(os.environ.get("HANGS_SEED", "1"))
RUN = [sys.executable, "-m", "instrument", "run", "-q", "--"]
# By name: its function in planted.py, and how its ranks are started.
HANGS = {
    "torchrun": ("training", "torchrun"),
    "stuck_loader": ("stuck_loader", None),
    "srun": ("odd_rank", "srun"),
    "srun_left": ("rank_that_left", "srun"),
    "two_ranks": ("odd_rank", 2),
    "five_ranks": ("odd_rank", 5),
    "rank_that_left": ("rank_that_left", 3),
    **{
        kind: (kind, None)
        for kind in (
            *("silent_peer", "two_locks", "joined_thread", "lock_held_over_a_call", "awaited_queue", "named_pipe"),
            *("lock_held_outside", "lock_held_by_a_child", "full_pipe", "join_before_get"),
            *("lost_worker", "stopped_worker", "stuck_worker"),
        )
    },
}
SERVERS = "idle_http_server", "idle_asyncio_server"
OTHERS = {kind: (kind, None) for kind in ("empty_queue", "slow_feed", *SERVERS)}


def command(job, slurm, kind, ranks, seed):
    program = [sys.executable, "planted.py", kind, str(seed)]
    if ranks == "srun":
        return [*slurm.prefix(job), "srun", "--ntasks=3", *RUN, *program]
    if ranks == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        # The node has a network of its own, in which this port is free.
        inside = [*RUN, sys.executable, *torchrun, "--master-port=20000", *program[1:]]
        return [*slurm.prefix(job), "SILENT_PORT=20001", "sh", "-c", f"{SILENT_PEER} & {shlex.join(inside)}; wait"]
    if ranks:
        each = f"RANK=$rank WORLD_SIZE={ranks} {shlex.join(program)} &"
        return [*RUN, "sh", "-c", f"for rank in $(seq 0 {ranks - 1}); do {each} done; wait"]
    return [*RUN, *program]


SILENT_PEER = shlex.join(
    [
        sys.executable,
        "-S",
        "-c",
        "import socket, signal; s = socket.create_server(('127.0.0.1', 20001)); signal.pause()",
    ]
)


def processes_of(job):
    """Those that it started, with ours among them.

    The oldest come first, even where pids have wrapped around. A parent that waits for its child would finish by
    itself if the child were signalled before it.
    """
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("INSTRUMENT_TEST_JOB") == str(job.folder):
                found.append((process.create_time(), process.pid, process))
    return [process for _, _, process in sorted(found)]


def signal_all(job, *numbers):
    found = processes_of(job)
    for process in found:
        with contextlib.suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)
    return found


def is_ready_to_end(name, job):
    runs = job.runs()
    if not runs:
        return False
    folder = str(runs[0])
    if (job.folder / "doomed").exists() and not (job.folder / "seen").exists():
        if any(frame[0] == "culprit" for thread in StackLookup(folder).now().threads for frame in thread.stack):
            (job.folder / "seen").touch()
        return False
    if not (job.folder / "planted").exists():
        return False
    movement, planted_at = timeline.look(folder), (job.folder / "planted").stat().st_mtime_ns
    if name == "slow_feed":
        return (movement.watched_until or 0) > planted_at + 8e9
    # With a second to spare, since the last records of a job that is killed may be lost.
    stall = movement.stall
    return stall is not None and stall.end_time > planted_at + 6e9 and stall.duration > 5 * stall.longest_earlier + 1.5


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """By name, each after it has been ended."""
    need_module("torch")
    chance = random.Random(SEED)
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(cluster())
        peer = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        started, endings = {}, {}
        for index, (name, (kind, ranks)) in enumerate((HANGS | OTHERS).items()):
            job = started[name] = stack.enter_context(Job(tmp_path_factory.mktemp(name)))
            stack.callback(signal_all, job, signal.SIGKILL)
            shutil.copy(Path(__file__).with_name("planted.py"), job.folder)
            if kind == "lock_held_outside":
                fcntl.flock(stack.enter_context(open(job.folder / "held.lock", "w")), fcntl.LOCK_EX)
            variables = {"SILENT_PORT": peer.getsockname()[1], "TMPDIR": job.folder, "OMP_NUM_THREADS": 1}
            output = stack.enter_context(open(job.folder / "output", "w"))
            argv = command(job, slurm, kind, ranks, chance.randrange(1000))
            job.spawn(argv, variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            endings[name] = (signal.SIGTERM, signal.SIGKILL)[(index + SEED) % 2]

        running, signalled = dict(started), []

        def end_those_that_are_ready():
            for name in [name for name, job in running.items() if is_ready_to_end(name, job)]:
                signalled.extend(signal_all(running.pop(name), endings[name], signal.SIGCONT))
            time.sleep(0.4)  # Looking at them all takes CPU from them.
            return not running

        def outputs():
            return str({name: (job.folder / "output").read_text()[-1000:] for name, job in running.items()})

        wait_until(end_those_that_are_ready, outputs, timeout=800)
        psutil.wait_procs(signalled, timeout=3)  # A scheduler's grace, before it sends SIGKILL.
        for job in started.values():
            wait_until(lambda job=job: not signal_all(job, signal.SIGKILL), "the job's processes to end")
    return started


@pytest.fixture
def report(jobs, capsys):
    """What `instrument report` prints, on one line. An interpreter for each would take longer than the hangs."""

    def printed(name, *options):
        assert not main(["report", str(jobs[name].runs()[0]), *options])
        return " ".join(capsys.readouterr().out.split())

    return printed


def last_stall(report, name):
    stalls = json.loads(report(name, "--json"))["stalls"]
    return stalls[-1] if stalls and not stalls[-1]["ended"] else None


def test_the_first_thread_named_is_the_cause_in_at_least_19_of_20(report):
    def names_the_cause(name):
        stall = last_stall(report, name)
        return stall and stall["threads"] and "culprit" in [frame["name"] for frame in stall["threads"][0]["stack"]]

    missed = [name for name in HANGS if not names_the_cause(name)]
    assert len(HANGS) == 20 and len(missed) <= 1, {name: report(name) for name in missed}


def test_the_report_opens_with_the_stall_and_asks_no_hung_job_for_more_time(report):
    for name in ("silent_peer", "two_locks", "five_ranks"):
        text = report(name)
        assert text.startswith("Nothing moved for the last ") and "more time" not in text, text


def test_a_queue_whose_producer_has_died_is_called_hung(report):
    assert last_stall(report, "empty_queue")["kind"] == "hung"
    assert "Another thread had just ended, last seen in" in report("empty_queue")


def test_the_death_follows_the_stall(jobs):
    assert past_any_stall(jobs["full_pipe"].cli("report").stdout).startswith(("Killed", "Probably killed"))


def test_a_job_that_was_still_moving_is_told_to_ask_for_more_time(report):
    text = report("slow_feed")
    assert last_stall(report, "slow_feed") is None and not re.search(r"\bhung\b|deadlock", text)
    # On a crowded machine its last row may be a while ago, and then that is said instead.
    assert re.search("still moving.*ask for more time|not known whether it had stalled", text), text


@pytest.mark.parametrize("name", SERVERS)
def test_an_idle_server_is_waiting(report, name):
    assert last_stall(report, name)["kind"] == "waiting"
    assert "It is an idle server, waiting for work." in report(name)
