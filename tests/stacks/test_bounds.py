"""However many stacks and processes a run has, writing and reading them takes little memory, and no time is lost."""

import sys

import pytest

from tests.jobs import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WRITE = """
    import random
    from instrument._journal import layout
    from instrument._stacks.log import Process, StackLog, Thread

    layout.make_run("runs/run")
    log, chance, now = StackLog("runs/run", 1 << 30, {}, "/work"), random.Random(24), time.monotonic_ns()
    frames = [("descend", "/work/job.py", line, 1) for line in (2, 3)]
    for pid in range(1, 8001):
        thread = Thread(Process(log, {"pid": pid}), pid, pid, main=True)
        for _ in range(2):
            thread.see(now, tuple(chance.choices(frames, k=100)), 100)
            now += 1_000_000
        thread.lose(now)
        thread.process.end()
        if pid % 50 == 0:
            log.flush(now)
"""
READ = """
    from instrument._recording.stacks import reader

    (journal,) = reader.stack_journals("runs/run")
    print(round(sum(sample.wall for sample in reader.samples(journal)), 3))
"""
PEAK = """
    print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) << 10)
"""


@pytest.mark.soak
def test_a_new_stack_in_every_sample_and_thousands_of_workers_take_little_memory(job):
    writing = int(job.run(WRITE + PEAK).stdout)
    seconds, reading = job.run(READ + PEAK).stdout.split()
    assert float(seconds) == 16.0
    assert max(writing, int(reading)) < 75 * MiB
