"""When one rank or worker dies and others follow, the report opens with the cause. None of these programs is edited."""

import json
import shutil
import sys

import pytest

from tests.jobs import Job, past_any_stall
from tests.missing import need_module
from tests.processes.test_exit_status import pidfds_keep_the_status
from tests.stacks.programs import need_reader

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def need_exit_statuses():
    if not pidfds_keep_the_status():
        pytest.skip("Linux tells others a status from 6.15")


LISTED = """
import glob, os, time
def wait_until_listed():
    listed = lambda: [line for name in glob.glob(".instrument/*/processes.*l") for line in open(name)]
    while not any(f'"pid":{os.getpid()},' in line and '"python":true' in line for line in listed()):
        time.sleep(0.05)
"""
# Rank 1 dies with data unread, which resets the connection of every other rank.
RANK = f"""{LISTED}
import ctypes, socket, sys
rank, world, how = int(os.environ["RANK"]), int(sys.argv[1]), sys.argv[2]
wait_until_listed()
if rank == 1:
    server = socket.create_server(("127.0.0.1", 0), backlog=world)
    with open("port.new", "w") as file:
        file.write(str(server.getsockname()[1]))
    os.rename("port.new", "port")
    peers = [server.accept()[0] for _ in range(world - 1)]
    for peer in peers:
        peer.recv(1, socket.MSG_PEEK)
    if how == "raises":
        raise ValueError("bad shard")
    ctypes.string_at(0) if how == "segfaults" else os.kill(os.getpid(), 9)
while not os.path.exists("port"):
    time.sleep(0.05)
peer = socket.create_connection(("127.0.0.1", int(open("port").read())))
peer.send(b"x")
peer.recv(1)
"""
LOOP = 'for rank in $(seq 0 $(($1 - 1))); do RANK=$rank "$0" train.py "$@" & done; wait'


def run_ranks(job, world, how):
    job.script(RANK, "train.py", prelude=False)
    job.cli("run", "--", "sh", "-c", LOOP, sys.executable, world, how, timeout=300)


def opening(job):
    """The first finding, as one line."""
    text = job.cli("report").stdout
    assert len(text.splitlines()) <= 25, text
    return " ".join(past_any_stall(text).partition("\nRun ")[0].split())


def test_a_rank_that_raises_comes_before_its_many_victims_which_take_one_line(job):
    need_exit_statuses()
    run_ranks(job, 20, "raises")
    text = opening(job)
    assert text.startswith("Failed, on rank 1 ValueError: bad shard")
    assert "also ranks 0 and 2 to 19 failed" in text and text.count("ConnectionResetError") == 1
    assert "the command still exited with status 0" in text
    assert json.loads(job.cli("report", "--json").stdout)["failures"][0]["type"] == "ValueError"


def test_so_does_a_rank_that_is_killed(job):
    need_exit_statuses()
    run_ranks(job, 3, "is killed")
    text = opening(job)
    assert text.startswith("Killed in train.py, on rank 1") and "also ranks 0 and 2 failed" in text


@pytest.fixture(scope="module")
def segfault(tmp_path_factory):
    need_exit_statuses()
    with Job(tmp_path_factory.mktemp("segfault")) as job:
        run_ranks(job, 3, "segfaults")
        job.wait_until_quiet()
        yield job


def with_rank_1_changed(segfault, job, change):
    shutil.copytree(segfault.dir, job.dir)
    (listed,) = job.dir.glob("*/processes.*.jsonl")
    records = [json.loads(line) for line in listed.read_text().splitlines()]
    for record in records:
        if record.get("rank") == 1 and record.get("ended"):
            change(record)
    listed.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_a_crash_comes_first_even_if_it_was_noted_after_its_victims(segfault, job):
    assert opening(segfault).startswith("Killed by SIGSEGV in train.py, on rank 1")

    def note_it_late(record):
        record["seen_time"] += 500_000_000

    with_rank_1_changed(segfault, job, note_it_late)
    text = opening(job)
    assert text.startswith("Killed by SIGSEGV in train.py, on rank 1") and "also ranks 0 and 2 failed" in text


def test_where_the_kernel_keeps_no_exit_status_the_rank_that_left_no_word_comes_first(segfault, job):
    with_rank_1_changed(segfault, job, lambda record: record.pop("status"))
    text = opening(job)
    assert text.startswith("Probably killed in train.py, on rank 1") and "exit status is not known" in text


def test_an_exception_is_the_cause_though_the_launcher_terminates_its_rank_as_it_exits(job):
    # This runs after the exception has been noted, as a slow shutdown does.
    code = """
        import os
        class Terminated:
            def __del__(self, kill=os.kill, pid=os.getpid()):
                kill(pid, 15)
        at_exit = Terminated()
        raise ValueError("bad shard")
    """
    job.cli("run", job.script(code, prelude=False), status=None)
    text = opening(job)
    assert text.startswith("Failed") and "ValueError: bad shard" in text


WORKER = f"""{LISTED}
import ctypes, multiprocessing
def decode():
    wait_until_listed()
    ctypes.string_at(0)
"""
PLAIN = """
reader, writer = multiprocessing.Pipe(duplex=False)
multiprocessing.get_context("fork").Process(target=decode).start()
writer.close()
for batch in iter(reader.recv, None):
    pass
"""
LOADER = """
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return decode()
for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    pass
"""


@pytest.mark.parametrize(
    ("parent", "exact"),
    [
        (PLAIN, False),
        (PLAIN, True),
        pytest.param(LOADER, True, marks=pytest.mark.component),
    ],
    ids=["sampled", "exact", "DataLoader"],
)
def test_a_worker_that_segfaults_comes_before_the_loop_of_its_parent(job, parent, exact):
    need_reader()
    need_exit_statuses()
    if parent is LOADER:
        need_module("torch")
    script = job.script(WORKER + parent, "train.py", prelude=False)
    job.cli("run", script, env={"INSTRUMENT_FAULTHANDLER": 1 if exact else None}, status=1, timeout=300)
    text = opening(job)
    assert text.startswith("A worker of train.py was killed by SIGSEGV")
    assert "also train.py failed at train.py:" in text
    assert ("SIGSEGV crashed in decode (train.py:11)" in text) == exact
    assert "vanished" not in text
