"""However many stacks and processes a run has, writing and reading them takes little memory, and no time is lost."""

import json
import os
import sys

import pytest

from tests.jobs import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WRITE = """
    import random, threading
    from instrument._capture.session import facts
    from instrument._stacks.log import Process, StackLog, Thread

    chance, frames = random.Random(24), [("descend", "/work/job.py", line, 1) for line in (2, 3)]
    with profile("job"):
        (run,) = (entry.path for entry in os.scandir(".instrument") if entry.is_dir())
        log, now = StackLog(run, 1 << 30, facts.identity(), "/work"), time.monotonic_ns() + 1_000_000
        for worker in range(1, 10_001):
            thread = Thread(Process(log, {"pid": os.getpid()}), threading.get_ident(), worker, main=True)
            for _ in range(2):
                thread.see(now, tuple(chance.choices(frames, k=100)), 100)
                now += 10_000
            thread.lose(now)
            thread.process.end()
            if worker % 50 == 0:
                log.flush(now)
        wait_for(lambda: time.monotonic_ns() > now)
"""
READ = """
    from instrument._recording.stacks.lookup import StackLookup

    recording = instrument.load()
    print(round(StackLookup(str(recording.path)).profile_of(recording.spans[0]).time, 3))
"""
PEAK = """
    print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) << 10)
"""


@pytest.mark.soak
def test_a_new_stack_in_every_sample_and_thousands_of_workers_take_little_memory(job):
    writing = int(job.run(WRITE + PEAK, {"INSTRUMENT_SAMPLER": "off"}).stdout)
    seconds, reading = job.run(READ + PEAK).stdout.split()
    assert float(seconds) == 0.2
    assert writing < 75 * MiB and int(reading) < 150 * MiB


WRITE_PEERS = """
    import threading
    from instrument._capture.session import facts
    from instrument._remote.states import Cause, State
    from instrument._stacks.log import Process, StackLog, Thread

    peers, stack = int(os.environ["PEERS"]), (("fetch", "/work/job.py", 7, 1),)
    with profile("job"):
        (run,) = (entry.path for entry in os.scandir(".instrument") if entry.is_dir())
        log, now = StackLog(run, 1 << 30, facts.identity(), "/work"), time.monotonic_ns() + 1_000_000
        thread = Thread(Process(log, {"pid": os.getpid()}), threading.get_ident(), os.getpid(), main=True)
        for peer in range(peers):
            is_database = peer % 100 == 0
            thread.see(now, stack, 0, Cause(State.SOCKET, "10.0.0.1:5432" if is_database else f"{'x' * 150}:{peer}"))
            now += 10_000
            if peer % 100 == 99:
                log.flush(now)
        thread.lose(now)
        log.flush(now)
        wait_for(lambda: time.monotonic_ns() > now)
"""
READ_PEERS = """
    import collections, json
    from instrument._analysis.summary import summarize
    from instrument._recording.run import Run

    seconds, root = collections.Counter(), summarize(Run(str(instrument.load().path))).root
    for node in (root, *root.walk()):
        for activity, (wall, *_) in node.stacks.items():
            peer = activity.waits_on if activity.waits_on == "10.0.0.1:5432" else "the rest"
            seconds[f"{activity.stack[0][0]} {activity.state.value} {peer}"] += wall
    print(json.dumps(seconds))
"""


@pytest.mark.soak
def test_a_new_peer_in_every_sample_takes_little_memory_and_the_line_and_the_main_peer_keep_their_time(job):
    peers = int(os.environ.get("PEERS", "26000"))
    writing = int(job.run(WRITE_PEERS + PEAK, {"INSTRUMENT_SAMPLER": "off", "PEERS": peers}).stdout)
    seconds, reading = job.run(READ_PEERS + PEAK).stdout.splitlines()
    expected = {"fetch socket 10.0.0.1:5432": 0.01 * peers / 1e5, "fetch socket the rest": 0.99 * peers / 1e5}
    assert json.loads(seconds) == pytest.approx(expected)
    assert writing < 75 * MiB and int(reading) < 150 * MiB
