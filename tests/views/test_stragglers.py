"""Who holds the others up, for programs with no edit: first on stacks that are given, and then on real jobs."""

import json
import sys
import time

import pytest

from tests.stacks.programs import need_reader
from tests.views.test_report import TIMED

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Writes what the sampler would have, for processes that each go through a list of steps.
WRITE = f"""{TIMED}
import json
from instrument._capture.session import facts
from instrument._remote.states import Cause, State
from instrument._stacks.log import Process, StackLog, Thread

given = json.load(open("scene.json"))
length = max(sum(step[0] for step in each["steps"]) for each in given)
T0, begin = time.time_ns() - length * 1_000_000, time.monotonic_ns() - length * 1_000_000
engines.record("job", at(0), at(length))
(run,) = (entry.path for entry in os.scandir(".instrument") if entry.is_dir())
identity = facts.identity()
log = StackLog(run, 1 << 30, identity, "/work")
with open(f"{{run}}/processes.{{identity['pid_space']}}.jsonl", "w") as listed:
    for each in given:
        known = dict(pid=each["pid"], parent=each["parent"], rank=each["rank"])
        thread, ms = Thread(Process(log, known), 1, each["pid"], main=True), 0
        for lasts, frames, state, share, waits_for in each["steps"]:
            stack = tuple((name, "/work/train.py", line, 1) for name, line in frames)
            thread.see(begin + ms * 1_000_000, stack, share, Cause(State(state), None, tuple(waits_for)))
            ms += lasts
        thread.see(begin + ms * 1_000_000, (), 0)
        life = dict(start=each["pid"], start_time=at(0), seen_time=at(ms), ended=True, status=0, cpu_user=1.0)
        print(json.dumps(known | life | dict(host="node", python=True, forked=each["forked"])), file=listed)
log.rounds += range(begin, begin + length * 1_000_000, 10_000_000)
log.flush(begin + length * 1_000_000)
"""
FIRST_PID = 5_000_000  # Above any real one.
LINES = {"read_shard": 10, "compute": 20, "checkpoint": 30, "exchange": 40, "next_batch": 50, "decode": 60, "idle": 70}
STATES = {
    "sleep": ("sleep", 0, []),
    "poll": ("sleep", 0, [1]),
    "cpu": ("cpu", 100, []),
    "starved": ("cpu", 33, []),
    "lock": ("lock", 0, []),
}


def step(ms, function, state):
    line = LINES[function]
    return [ms, [["<module>", line + 100], [function, line]], *STATES[state]]


def process(number, steps, *, rank=None, parent=None, times=40):
    known = {"pid": FIRST_PID + number, "rank": rank, "parent": None if parent is None else FIRST_PID + parent}
    return known | {"steps": steps * times, "forked": parent is not None}


def ranks(*each):
    return [process(rank, steps, rank=rank) for rank, steps in enumerate(each)]


def record(job, processes):
    (job.folder / "scene.json").write_text(json.dumps(processes))
    job.run(WRITE, {"INSTRUMENT_SAMPLER": "off"})


def by_rank(job, processes):
    record(job, processes)
    return json.loads(job.cli("report", "--json", "--by", "rank").stdout)["by"]


def printed(job, *arguments):
    return " ".join(job.cli("report", *arguments).stdout.split())


BLOCKED = [step(50, "compute", "cpu"), step(150, "exchange", "lock")]
SPINS = [step(50, "compute", "cpu"), step(150, "exchange", "cpu")]
READS = [step(150, "read_shard", "sleep"), step(50, "compute", "cpu")]
COMPUTES = [step(200, "compute", "cpu")]


@pytest.mark.parametrize(
    ("processes", "slow", "function", "certain"),
    [
        (ranks(BLOCKED, READS), [1], "read_shard", True),
        (ranks(COMPUTES, BLOCKED), [0], "compute", True),
        (ranks(SPINS, READS), [1], "read_shard", True),
        (ranks(SPINS, COMPUTES), [1], "compute", False),
        (ranks([step(50, "compute", "cpu"), step(150, "exchange", "poll")], COMPUTES), [1], "compute", False),
        (ranks([step(50, "compute", "cpu"), step(150, "checkpoint", "cpu")], SPINS, SPINS), [0], "checkpoint", False),
        (ranks(BLOCKED, BLOCKED, READS, READS), [2, 3], "read_shard", True),
        (ranks([step(50, "compute", "cpu")], COMPUTES), [1], "compute", True),
    ],
    ids=["blocked", "computes", "spins", "both spin", "polls", "one saves", "half are slow", "no waits"],
)
def test_the_slow_rank_is_named_and_not_those_that_wait_for_it(job, processes, slow, function, certain):
    found = by_rank(job, processes)["straggler"]
    assert (found["ranks"], found["line"]["function"], found["certain"]) == (slow, function, certain)
    assert found["share"] == pytest.approx(0.75, abs=0.02)


def test_one_of_64_ranks_opens_the_plain_report(job):
    record(job, ranks(*(READS if rank == 1 else BLOCKED for rank in range(64))))
    text = job.cli("report").stdout
    sentence = (
        "Rank 1 holds the others up: 75% of the run in read_shard (train.py:10), sleeping, "
        "while the other 63 wait in exchange (train.py:40)"
    )
    assert sentence in " ".join(" ".join(text.splitlines()[:4]).split()) and len(text.splitlines()) <= 25
    (found,) = json.loads(job.cli("report", "--json").stdout)["stragglers"]
    assert (found["key"], found["group"], found["line"]["state"]) == ("rank", "1", "sleep")
    assert (found["waiting_at"]["line"], found["waiting_at"]["state"]) == (40, "lock")
    assert "Most time of ranks 0 and 2 to 63: exchange" in printed(job, "--by", "rank")


def test_a_rank_that_waits_for_its_own_loader_is_the_slow_one_and_the_loader_is_no_rank(job):
    waits_for_data = [step(150, "next_batch", "lock"), step(50, "compute", "cpu")]
    quick = process(2, [step(20, "decode", "cpu"), step(180, "idle", "lock")], rank=0, parent=0)
    slow = process(3, [step(200, "decode", "cpu")], rank=1, parent=1)
    found = by_rank(job, [*ranks(BLOCKED, waits_for_data), quick, slow])
    assert [group["name"] for group in found["groups"]] == ["0", "1"]
    assert (found["straggler"]["group"], found["straggler"]["helpers_at"]["function"]) == ("1", "decode")


@pytest.mark.parametrize(
    "processes",
    [
        ranks(BLOCKED, BLOCKED),
        ranks([step(66, "compute", "cpu"), step(134, "exchange", "lock")], [step(200, "compute", "starved")]),
        ranks(COMPUTES, BLOCKED, COMPUTES),
    ],
    ids=["equal", "crowded", "one is quick"],
)
def test_no_rank_stands_out(job, processes):
    record(job, processes)
    text = printed(job, "--by", "rank")
    assert "No rank stands out." in text and "the others up" not in text


@pytest.mark.parametrize(
    ("processes", "why"),
    [
        (ranks([step(200, "exchange", "cpu")], COMPUTES), "nothing shows that either waits for the other"),
        ([*ranks(BLOCKED, BLOCKED), process(2, BLOCKED, rank=2, times=0)], "too few stacks were read of rank 2"),
        (ranks(BLOCKED), "the run has only one rank"),
    ],
    ids=["no evidence", "one unread", "alone"],
)
def test_what_was_not_checked_is_not_known(job, processes, why):
    record(job, processes)
    text = printed(job, "--by", "rank")
    assert "It is not known whether one rank holds the others up" in text and why in text
    assert "stands out" not in text


def test_the_name_of_a_span_does_not_make_it_a_wait(job):
    for rank, took in enumerate([10, 400]):
        code = f"""{TIMED}
T0 = int(os.environ["T0"])
engines.record("wait for data", at(0), at({took}))
engines.record("backward", at({took}), at(410))
"""
        job.run(code, {"RANK": rank, "INSTRUMENT_RUN_ID": "one", "INSTRUMENT_SAMPLER": "off", "T0": 2 * 10**18})
    assert "Rank 1 holds the others up: it spent 400 ms in wait for data" in printed(job)


def pool(*each):
    parent = process(0, [step(8000, "next_batch", "lock")], times=1)
    workers = [process(number, steps, parent=0, times=1) for number, steps in enumerate(each, 1)]
    return [parent, *workers]


SHORT = [step(1000, "decode", "cpu"), step(7000, "idle", "lock")]
TURN = [step(500, "decode", "cpu"), step(500, "idle", "lock")]


@pytest.mark.parametrize(
    ("processes", "slow"),
    [
        (pool(SHORT, [step(8000, "decode", "cpu")], SHORT), [FIRST_PID + 2]),
        (pool([step(7000, "decode", "cpu"), step(1000, "idle", "lock")], [step(8000, "decode", "cpu")]), []),
        (pool(TURN * 8, TURN[::-1] * 8), []),
        (pool([step(2640, "decode", "cpu"), step(5360, "idle", "lock")], [step(8000, "decode", "starved")]), []),
    ],
    ids=["skew", "balanced", "in turns", "crowded"],
)
def test_a_worker_that_ran_alone(job, processes, slow):
    record(job, processes)
    assert [each["pid"] for each in json.loads(job.cli("report", "--json").stdout)["stragglers"]] == slow


# Real jobs. Each is slow for longer than it took to start, however crowded the machine.

SLOW = """
import os, sys, time
def read_shard(is_slow):
    time.sleep(2 + 2 * (time.time() - float(sys.argv[1])) if is_slow else 0)
"""
RANK = f"""{SLOW}
is_slow = os.environ["RANK"] == "1"
with open("fifo", "wb" if is_slow else "rb") as fifo:
    read_shard(is_slow)
    is_slow or fifo.read()
"""
POOL = f"""{SLOW}
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    list(pool.map(read_shard, [False, True, False, False]))
"""


@pytest.mark.slow
def test_ranks_that_a_shell_loop_starts(job):
    need_reader()
    job.script(RANK, "train.py", prelude=False)
    loop = 'mkfifo fifo; for rank in 0 1; do RANK=$rank "$0" train.py "$1" & done; wait'
    job.cli("run", "--", "sh", "-c", loop, sys.executable, time.time(), timeout=300)
    assert "of the run in read_shard (train.py:4), sleeping" in printed(job).partition("Rank 1 holds the others up")[2]


@pytest.mark.slow
def test_a_real_pool_with_one_long_task(job):
    need_reader()
    job.script(POOL, "train.py", prelude=False)
    job.cli("run", "train.py", time.time(), timeout=300)
    found = json.loads(job.cli("report", "--json", "--by", "worker").stdout)
    (slow,) = found["stragglers"]
    assert (slow["key"], slow["line"]["function"], slow["line"]["state"]) == ("worker", "read_shard", "sleep")
    assert slow["group"] == max(found["by"]["groups"], key=lambda group: group["busy"])["name"]
