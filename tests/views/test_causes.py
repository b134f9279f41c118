"""Advice on the GIL, the collector and too many threads, each beside a like job that must not get it."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from instrument._analysis.advice.cores import without_spinning
from instrument._recording.stacks.places import place
from instrument._recording.stacks.profile import Weighted
from instrument._remote import access
from instrument._remote.states import State
from tests.jobs import Job

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(access.why_no_reader()), reason="states are read from outside")]
has_gil = pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="free-threaded")


def advice_on(job, code, *arguments, prefix=()):
    script = job.script(code, "job.py", prelude=False)
    job.command(
        [*prefix, sys.executable, "-m", "instrument", "run", "-q", "--name", len(job.runs()), script, *arguments]
    )
    job.wait_until_quiet()
    return {advice["kind"]: advice for advice in json.loads(job.cli("report", "--json").stdout)["advice"]}


def line_of(code, text):
    return next(number for number, line in enumerate(code.split("\n"), 1) if text in line)


THREADS = """
import hashlib, sys, threading, time
held, data, end = b"x" * 110_000_000, bytes(1 << 22), time.monotonic() + 2.5
def python():
    while time.monotonic() < end:
        sum(range(100_000))
def native():
    while time.monotonic() < end:
        hashlib.sha512(data)
def ticker():
    while time.monotonic() < end:
        time.sleep(0.002)
for name in sys.argv[2:]:
    threading.Thread(target=globals()[name]).start()
globals()[sys.argv[1]]()
"""


@has_gil
def test_only_threads_that_fight_for_the_gil_are_bound_by_it_and_they_get_one_core(tmp_path):
    def with_threads(names):
        (folder := tmp_path / names.replace(" ", "-")).mkdir()
        with Job(folder) as job:
            return advice_on(job, THREADS, *names.split())

    with ThreadPoolExecutor() as pool:
        fighting, released, timer = pool.map(with_threads, ["python " * 6, "native " * 4, "python ticker"])
    assert fighting["gil_bound"]["function"]["line"] == line_of(THREADS, "sum(range")
    assert "ProcessPoolExecutor" in fighting["gil_bound"]["text"]
    assert fighting["request"]["cores"] == 1 and "oversubscribed" not in fighting
    assert not {"gil_bound", "oversubscribed"} & set(released) and released["request"]["cores"] in (3, 4)
    assert "gil_bound" not in timer


COLLECTOR = """
import gc, sys, time
if sys.argv[1] == "remedied":
    gc.set_threshold(1_000_000)
index = [{"id": number, "tags": [number]} for number in range(100_000)]
while time.process_time() < 1.5:
    batch = [[number] for number in range(150_000)]
"""


def test_the_collector_is_named_until_its_remedy_is_followed(job):
    advice = advice_on(job, COLLECTOR, "as it is")["gc_heavy"]
    assert (
        advice["function"]["line"] == line_of(COLLECTOR, "batch =") and "gc.set_threshold(1_000_000)" in advice["text"]
    )
    assert "gc_heavy" not in advice_on(job, COLLECTOR, "remedied")


BLAS = """
import multiprocessing, sys, time
def solve(threads):
    import numpy
    from threadpoolctl import threadpool_limits
    with threadpool_limits(threads):
        matrix, end = numpy.ones((300, 300)), time.monotonic() + 3
        while time.monotonic() < end:
            matrix @ matrix
if __name__ == "__main__":
    held = b"x" * 110_000_000
    with multiprocessing.Pool(2) as pool:
        pool.map(solve, [int(sys.argv[1])] * 2)
"""


def test_spinning_threads_are_no_demand_for_cores(job):
    pytest.importorskip("threadpoolctl")
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    found = advice_on(job, BLAS, 8, prefix=["taskset", "-c", cores])
    assert 4 <= found["oversubscribed"]["threads"] <= 20 and "threadpool_limits(1)" in found["oversubscribed"]["text"]
    assert found["request"]["cores"] <= 2 and "starved" not in found


def test_two_workers_among_busy_neighbours_get_two_cores_and_are_not_oversubscribed(job):
    pytest.importorskip("threadpoolctl")
    core = str(max(os.sched_getaffinity(0)))
    for _ in range(3):
        job.spawn(["taskset", "-c", core, sys.executable, "-c", "while True: pass"])
    found = advice_on(job, BLAS, 1, prefix=["taskset", "-c", core])
    assert found["request"]["cores"] == 2 and "oversubscribed" not in found
    assert "other work had its cores" in found["starved"]["text"]


@pytest.mark.parametrize(
    ("in_the_call", "cpu_of_the_call", "expected"),
    [(0.05, 150, 1), (2, 150, 11), (9, 140, None)],
    ids=["a tiny call", "a larger one", "no spinning"],
)
def test_threads_that_spin_between_calls_on_cores_that_are_free_are_not_counted(in_the_call, cpu_of_the_call, expected):
    """Ten seconds on 16 cores, which a test cannot count on having."""

    def line(number, wall, cpu):
        return Weighted(place((("f", "job.py", number, 1),)), wall, cpu, 0, False, State.CPU, clock=wall)

    samples = [line(2, in_the_call, cpu_of_the_call), line(3, 10 - in_the_call, 10 - in_the_call)]
    assert without_spinning(samples, 16, sum(sample.cpu for sample in samples)) == expected
